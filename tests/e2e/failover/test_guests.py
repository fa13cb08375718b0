"""Failover with real kubelets in guests, on iSCSI and multipath that queues for ever."""

import pytest

from tests.e2e.cluster.scenario import evict, wait_until_back
from tests.e2e.failover.recording import NetworkRecorder
from tests.e2e.san.san_cluster import SanCluster
from tests.e2e.san.scenario import CHAP_SECRET, LOGIN, leftovers
from tests.lab import manifests
from tests.lab.fixtures import EITHER_FRONT_END
from tests.lab.waiting import wait_until

pytestmark = pytest.mark.long

PATIENCE = 400


@pytest.fixture(scope="module", params=EITHER_FRONT_END)
def cluster(request):
    with SanCluster.running(front_ends=[request.param]) as cluster:
        yield cluster


@pytest.fixture
def recorder(cluster):
    """The Deployment "db" writes to the claim "db" on node1."""
    recorder = NetworkRecorder(cluster, cluster.lab.address, cluster.inside)
    cluster.add_volume("db")
    cluster.apply(recorder.deployment("db", ["db"], prefer="node1", pause=0.5))
    recorder.wait_for_writes("db", "node1", timeout=PATIENCE)
    yield recorder
    cluster.remove("db")
    recorder.close()


def expect_move(cluster, recorder):
    new = cluster.workers[1]
    recorder.wait_for_writes("db", new.name, timeout=PATIENCE)
    assert cluster.holders("db") == [new]
    assert len(cluster.paths(new, "db")) == 2
    recorder.check("db")


def expect_return(cluster, recorder):
    """With no help, the old node is cleaned, and can have the very same volume again."""
    old, new = cluster.workers
    wait_until_back(cluster, old)
    wait_until(lambda: not old.glob("/sys/class/scsi_device/*"), "the old node to lose its paths")
    evict(cluster, "db", cluster.wait_for_pod("db", new))
    recorder.wait_for_writes("db", old.name, timeout=PATIENCE)
    recorder.check("db")
    assert cluster.holders("db") == [old]
    assert leftovers(new) == []


def test_a_node_loses_its_power_and_returns(cluster, recorder):
    old = cluster.workers[0]
    old.power_off()
    expect_move(cluster, recorder)
    old.power_on()
    expect_return(cluster, recorder)


def test_a_node_is_cut_off_with_writes_queued_and_returns(cluster, recorder):
    old = cluster.workers[0]
    old.cut()
    expect_move(cluster, recorder)
    assert "queue_if_no_path" in old.sh("dmsetup table")
    assert not recorder.refused("db")
    old.heal()
    expect_return(cluster, recorder)


def test_a_raw_block_volume_is_fenced_with_a_write_queued(cluster):
    if cluster.front_ends != ["csi"]:
        pytest.skip("FlexVolume has no raw block volumes")
    old, new = cluster.workers
    cluster.add_volume("raw", volumeMode="Block")
    cluster.apply(manifests.as_raw_block(manifests.deployment("raw", ["raw"], prefer=old.name)))
    pod = cluster.wait_for_pod("raw", old)
    cluster.exec(pod.name, "echo first | dd of=/dev/data conv=fsync")
    (published,) = (path for path in old.mounts() if "/publish/" in path and pod.uid in path)

    old.cut()
    old.start(
        "sh", "-c", 'echo late | dd of="$0" conv=fsync; echo $? >/run/late', published, log="/run/dd.log"
    )
    moved = cluster.wait_for_pod("raw", new)
    old.heal()
    wait_until_back(cluster, old)

    assert int(wait_until(lambda: old.exists("/run/late") and old.read("/run/late"), "the late write to end"))
    evict(cluster, "raw", moved)
    back = cluster.wait_for_pod("raw", old)
    assert cluster.exec(back.name, "head -c 5 /dev/data").stdout == "first"
    cluster.remove("raw")


def test_the_drill_passes(cluster):
    report = cluster.flexdriver("drill", "--class", "san", "--size", "64Mi").stdout
    assert report.endswith("The drill passed.\n")
    assert not [each for each in (CHAP_SECRET, LOGIN["password"], cluster.server.url) if each in report]
    cluster.remove()
    assert not any(map(cluster.is_quarantined, cluster.workers))


def test_the_drill_fails_on_an_array_that_acknowledges_an_unmap_and_does_not_fence(cluster, monkeypatch):
    def catch_up_and_remove(disk):
        monkeypatch.undo()
        for name, arguments in owed:
            getattr(cluster.storage, name)(*arguments)
        cluster.server.remove_disk(disk)

    owed = []
    for name in "unmap", "remove_host":
        monkeypatch.setattr(
            cluster.storage, name, lambda *arguments, name=name: owed.append((name, arguments))
        )
    monkeypatch.setattr(cluster.server, "remove_disk", catch_up_and_remove)
    result = cluster.flexdriver("drill", "--class", "san", "--size", "64Mi", check=False)
    assert result.returncode == 1
    assert "see its writes refused: THE STORAGE DOES NOT FENCE" in result.stdout
    assert "nothing is left" in result.stdout
