"""Random faults against recording writers on the cluster lab, with three workers and two masters."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from tests.failover.scene import Scene, start_fast_lab
from tests.lab.driver_cluster import DriverCluster
from tests.lab.fixtures import pytest_runtest_makereport  # noqa: F401
from tests.lab.waiting import wait_until
from tests.torture.faults import Faults, long_run

pytestmark = pytest.mark.host


class ClusterFaults(Faults):
    # On both sides of the 4 s after which a node is dead, so that nodes also return in mid-failover.
    lasts = (1, 12)
    gap = (1, 5)
    between_checks = 20

    def __init__(self, scene, apps, seed):
        super().__init__(scene.cluster, scene.recorder, apps, seed)
        self.scene = scene

    def kinds(self):
        workers, masters = self.cluster.workers, self.cluster.masters
        return [
            *3 * [(self.power_off, workers), (self.cut, workers)],
            *2 * [(self.freeze, workers), (self.storage_error, self.apps)],
            *((fault, workers) for fault in (self.skewed_clock, self.kubelet, self.agent)),
            *((fault, masters) for fault in (self.power_off, self.cut)),
            *((fault, masters) for fault in (self.controller, self.controller_manager)),
            (self.api_server, ["api"]),
            (self.unmap_by_hand, self.apps),
        ]

    def holders(self, app):
        return self.scene.holders(app)

    def devices_are_tidy(self, places):
        return all(
            len(self.cluster.devices(app)) == 1
            and [node.name for node in self.cluster.mounted_on(app)] == [place]
            for app, place in places.items()
        )

    def skewed_clock(self, node):
        """The machines share one clock, so the node dies with its Lease stamped as a wrong clock would."""
        undo = self.power_off(node)
        stamp = datetime.now(UTC) + timedelta(hours=self.random.choice([-24, -1, 1, 24]))
        if self.cluster.is_ready():
            spec = {"renewTime": f"{stamp:%Y-%m-%dT%H:%M:%S.%fZ}"}
            self.cluster.patch("lease", node.name, {"spec": spec}, "kube-node-lease")
        return undo

    def kubelet(self, node):
        node.stop("kubelet")
        return lambda: node.start("kubelet")

    def controller_manager(self, master):
        master.stop("controller-manager")
        return lambda: master.start("controller-manager")

    def storage_error(self, app):
        self.scene.break_storage(app)
        return lambda: self.scene.mend_storage(app)

    def unmap_by_hand(self, app):
        self.scene.unmap_by_hand(app)


@pytest.fixture(scope="module")
def cluster():
    if kept := os.environ.get("LAB"):
        yield DriverCluster(kept)
        return
    with start_fast_lab(workers=3, masters=2) as cluster:
        yield cluster


@pytest.mark.timeout(4 * 3600)
@pytest.mark.parametrize(
    ("count", "seed"),
    [pytest.param(6, 1, id="quick"), pytest.param(*long_run(200), id="long", marks=pytest.mark.long)],
)
def test_writers_survive_random_faults(cluster, count, seed):
    scene = Scene(cluster)
    kinds = [("deployment", "ext4"), ("stateful_set", "ext4"), ("deployment", "xfs"), ("stateful_set", "xfs")]
    apps = [
        scene.add_writer(n, kind, fs_type, prefer=None, pause=0.5) for n, (kind, fs_type) in enumerate(kinds)
    ]

    ClusterFaults(scene, apps, seed).strike(count)

    scene.mend()
    wait_until(lambda: not any(map(cluster.devices, apps)), "every device to go", timeout=300)
