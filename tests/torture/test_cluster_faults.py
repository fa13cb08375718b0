"""Random, overlapping faults against recording writers on a real cluster.

TORTURE_FAULTS sets the long run's count, and TORTURE_SEED its seed.
"""

import os
import random
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from tests.failover.scene import Scene, start_fast_lab
from tests.lab.driver_cluster import DriverCluster
from tests.lab.fixtures import pytest_runtest_makereport  # noqa: F401
from tests.lab.waiting import holds, wait_until

BETWEEN_CHECKS = 20
# On both sides of the 4 s after which a node is dead, so that nodes also return in mid-failover.
LASTS = (1, 12)
GAP = (1, 5)


class Faults:
    """Each method starts a fault on a node, a volume or the API server, and returns what ends it."""

    def __init__(self, scene, apps, seed):
        self.scene = scene
        self.cluster = scene.cluster
        self.apps = apps
        self.random = random.Random(seed)
        self.counts = Counter()
        self._running = {}

    def power_off(self, node):
        node.power_off()
        return node.power_on

    def cut(self, node):
        node.cut()
        return node.heal

    def freeze(self, node):
        node.freeze()
        return node.thaw

    def skewed_clock(self, node):
        """The machines share one clock, so the node dies with its Lease stamped as a wrong clock would."""
        undo = self.power_off(node)
        if self.cluster.is_ready():
            stamp = datetime.now(UTC) + timedelta(hours=self.random.choice([-24, -1, 1, 24]))
            spec = {"renewTime": f"{stamp:%Y-%m-%dT%H:%M:%S.%fZ}"}
            self.cluster.patch("lease", node.name, {"spec": spec}, "kube-node-lease")
        return undo

    def kubelet(self, node):
        node.stop("kubelet")
        return lambda: node.start("kubelet")

    def agent(self, node):
        self.scene.kill_agent(node)
        return lambda: None

    def controller(self, master):
        self.scene.kill_controller(master)
        return lambda: None

    def controller_manager(self, master):
        master.stop("controller-manager")
        return lambda: master.start("controller-manager")

    def api_server(self, _):
        self.cluster.stop_api_server()
        return self.cluster.start_api_server

    def storage_error(self, app):
        self.scene.break_storage(app)
        return lambda: self.scene.mend_storage(app)

    def unmap_by_hand(self, app):
        self.scene.unmap_by_hand(app)
        return lambda: None

    def start_one(self):
        workers, masters = self.cluster.workers, self.cluster.masters
        kinds = [
            *3 * [(self.power_off, workers), (self.cut, workers)],
            *2 * [(self.freeze, workers), (self.storage_error, self.apps)],
            *((fault, workers) for fault in (self.skewed_clock, self.kubelet, self.agent)),
            *(
                (fault, masters)
                for fault in (self.power_off, self.cut, self.controller, self.controller_manager)
            ),
            (self.api_server, ["api"]),
            (self.unmap_by_hand, self.apps),
        ]
        fault, targets = self.random.choice(kinds)
        target, lasts = self.random.choice(targets), self.random.uniform(*LASTS)
        self._end(target)  # Not drawing again, so that a seed gives the same faults at any speed.
        print(f"{datetime.now(UTC):%H:%M:%S} {fault.__name__} {target} for {lasts:.1f} s", flush=True)
        undo = fault(target)
        self._running[target] = time.monotonic() + lasts, undo
        self.counts[fault.__name__] += 1

    def let_time_pass(self):
        holds(self._has_one_holder_each, "no volume has two holders", self.random.uniform(*GAP), interval=0.5)

    def run_out(self):
        while self._running:
            holds(self._has_one_holder_each, "no volume has two holders", 1, interval=0.5)

    def _has_one_holder_each(self):
        for target, (end, _) in list(self._running.items()):
            if end <= time.monotonic():
                self._end(target)
        return all(len(self.scene.holders(app)) <= 1 for app in self.apps)

    def _end(self, target):
        if target in self._running:
            self._running.pop(target)[1]()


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
    [
        pytest.param(6, 1, id="quick"),
        pytest.param(
            int(os.environ.get("TORTURE_FAULTS", 200)),
            int(os.environ.get("TORTURE_SEED", 2)),
            id="long",
            marks=pytest.mark.long,
        ),
    ],
)
def test_writers_survive_random_faults(cluster, count, seed):
    scene = Scene(cluster)
    kinds = [("deployment", "ext4"), ("stateful_set", "ext4"), ("deployment", "xfs"), ("stateful_set", "xfs")]
    apps = [
        scene.add_writer(n, kind, fs_type, prefer=None, pause=0.5) for n, (kind, fs_type) in enumerate(kinds)
    ]
    expect_order(scene, apps)
    faults = Faults(scene, apps, seed)

    for number in range(1, count + 1):
        faults.start_one()
        faults.let_time_pass()
        if number % BETWEEN_CHECKS == 0 or number == count:
            faults.run_out()
            records = expect_order(scene, apps)
            writers = {record.writer for app in apps for record in scene.recorder.acknowledged(app)}
            print(
                f"after {number} faults: {records} records of {len(writers)} writers are intact", flush=True
            )

    print(dict(faults.counts))
    scene.mend()
    wait_until(lambda: not any(map(cluster.devices, apps)), "every device to go", timeout=300)


def expect_order(scene, apps):
    """Fail unless the cluster comes to rest by itself with nothing lost. Return the number of records."""
    cluster = scene.cluster

    def is_at_rest(app):
        pods = cluster.list("pods", labels=f"app={app}")
        staged = [node.name for node in cluster.mounted_on(app)]
        places = [pod["spec"].get("nodeName") for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return len(pods) == len(cluster.devices(app)) == 1 and places == staged == scene.holders(app)

    for app in apps:
        scene.recorder.wait_for_writes(app, timeout=420)
        wait_until(
            lambda app=app: is_at_rest(app), f"{app} to have one pod, mount and device", 420, interval=1
        )
    for node in cluster.nodes.values():
        wait_until(lambda node=node: not scene.is_quarantined(node), f"{node.name} to leave quarantine", 420)
    return sum(map(scene.recorder.check, apps))
