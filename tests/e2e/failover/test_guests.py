"""Failover with real kubelets in guests, on iSCSI and multipath that queues for ever."""

import pytest

from tests.e2e.cluster.scenario import evict, wait_until_back
from tests.e2e.failover.recording import NetworkRecorder
from tests.e2e.san.san_cluster import SanCluster
from tests.e2e.san.scenario import leftovers
from tests.lab.waiting import wait_until

pytestmark = pytest.mark.long

PATIENCE = 400


@pytest.fixture(scope="module")
def cluster():
    with SanCluster.running() as cluster:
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
