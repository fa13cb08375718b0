"""It needs a lab of its own."""

import pytest

from tests.e2e.admin.asking import all_say, says, wait_until_cured
from tests.e2e.failover.scene import start_fast_lab
from tests.lab import manifests

pytestmark = pytest.mark.long


@pytest.fixture
def cluster(private_mounts):
    with start_fast_lab(pool=True) as cluster:
        yield cluster


def test_a_full_pool_and_the_file_system_that_it_shut_down_are_named(cluster):
    cluster.add_volume("db")
    cluster.apply(manifests.deployment("db", ["db"], terminationGracePeriodSeconds=1))
    pod = cluster.wait_for_pod("db")
    cluster.exec(pod.name, "echo kept >/data/file; sync")

    cluster.fill_pool()
    # ext4 shuts down at the write after the one that broke its journal.
    cluster.exec(pod.name, "set +e; for n in $(seq 300); do mkdir /data/$n; sync -f /data; done", check=False)

    assert says(cluster, ["doctor"], "is full, so writes fail", "make room")
    assert all_say(cluster, pod.name, "has shut down", "delete the pods")["step"] == "run"
    cluster.make_room_in_pool()
    cluster.delete("pod", pod.name)
    assert cluster.exec(cluster.wait_for_pod("db", other_than=pod).name, "cat /data/file").stdout == "kept\n"
    wait_until_cured(cluster, "error")
