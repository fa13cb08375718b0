"""The steps of docs/ubiquity.md, under real kubelets, with a pod that goes on writing."""

import pytest

from flexdriver.backends.base import Node
from flexdriver.units import MIB
from tests.e2e.cluster.scenario import WRITER, assert_taken_over, cordoned, evict, wait_for_a_write
from tests.lab import manifests
from tests.lab.guest_cluster import GuestCluster
from tests.lab.installation import NAMESPACE
from tests.lab.kube import restarts
from tests.lab.storage import Storage
from tests.lab.waiting import wait_until
from tests.standins import ubiquity
from tests.standins.disks import PASSWORD, USERNAME
from tests.unit.backends.arrays import Bench, toml

pytestmark = pytest.mark.long


@pytest.fixture
def cluster():
    with GuestCluster.start("node1", "node2") as cluster:
        yield cluster


@pytest.fixture
def bench(cluster, tmp_path):
    storage = Storage(*cluster.lab.boot("array", services=()))
    nodes = [Node(node.name, (node.initiator,)) for node in cluster.workers]
    with cluster.inside():
        bench = Bench("ibm-connect", tmp_path, storage, nodes, host=cluster.lab.address)
    with bench:
        for node in cluster.workers:
            ubiquity.log_in(node, storage)
        yield bench


def take_over(cluster, bench):
    backend = {"type": "ibm-connect", "driver": ubiquity.DRIVER, "url": bench.array.url}
    backend |= {"credentials_secret": "ibm", "service": "gold"}
    metadata = {"name": "ibm", "namespace": NAMESPACE}
    login = {"username": USERNAME, "password": PASSWORD}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": login},
    )
    cluster.install(f'installation = "one"\n[cluster]\n[backends.ibm]\n{toml(backend)}')


def test_a_running_pod_is_taken_over_restarted_moved_and_deleted(cluster, bench, tmp_path):
    first, second = cluster.workers
    disk = bench.array.add_disk("u_one_db", 64 * MIB)
    bench.array.map(disk, first.name, 1)
    ubiquity.install(cluster, disk.id, tmp_path)
    pv = manifests.volume(
        "db", fs_type="", options=ubiquity.pv_options("db", disk.id), driver=ubiquity.DRIVER
    )
    pv["metadata"]["annotations"] = {"pv.kubernetes.io/provisioned-by": "ubiquity/flex"}
    pv["spec"]["persistentVolumeReclaimPolicy"] = "Delete"
    cluster.apply(pv, manifests.claim("db"), manifests.deployment("db", ["db"], WRITER, prefer=first.name))
    old = cluster.wait_for_pod("db", first, timeout=400)
    wait_for_a_write(cluster, old)
    assert f"/ubiquity/{disk.id}" in first.mounts()

    take_over(cluster, bench)
    wait_until(lambda: first.glob("/var/lib/flexdriver/node/ubiquity-*"), "the node's first list")
    earlier = wait_for_a_write(cluster, old)
    assert restarts(cluster.get("pod", old.name)) == 0

    with cordoned(cluster, second):
        cluster.delete("pod", old.name)
        restarted = cluster.wait_for_pod("db", first, other_than=old, timeout=400)
    wait_until(lambda: not first.glob("/ubiquity/*"), "Ubiquity's mount to go")
    assert wait_for_a_write(cluster, restarted)[: len(earlier)] == earlier

    assert_taken_over(cluster, evict(cluster, "db", restarted), earlier)
    assert list(disk.luns) == [second.name]
    assert first.glob("/sys/block/dm-*") == []

    cluster.delete("deployment", "db")
    cluster.delete("persistentvolumeclaim", "db")
    wait_until(lambda: not bench.array.disks, "the volume to be deleted", timeout=300)
