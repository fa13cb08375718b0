"""Every machine is short of CPU and the API server stalls, but none is dead. Nothing may move."""

import os
import random
import time

import pytest

from tests.e2e.failover.scene import FAST_KUBELET, HEARTBEAT_CONFIG, Scene
from tests.lab.driver_cluster import DriverCluster
from tests.lab.waiting import holds
from tests.torture.footprints import Footprints

SECONDS = int(os.environ.get("TORTURE_SECONDS", 300))
NODE_SHARE, API_SHARE = 0.05, 0.08
LONGEST_STALL = 25

pytestmark = [pytest.mark.host, pytest.mark.long]


@pytest.fixture(params=["default", "tuned"])
def cluster(request):
    """Tuned has the heartbeat, and on one of the two workers the fast profile's kubelet."""
    with DriverCluster.start(extra_config=HEARTBEAT_CONFIG * (request.param == "tuned")) as cluster:
        if request.param == "tuned":
            cluster.workers[0].configure_kubelet(FAST_KUBELET)
            cluster.workers[0].restart("kubelet")
            cluster.workers[0].wait_until_ready()
        yield cluster


@pytest.mark.timeout(SECONDS + 1800)
def test_a_starved_cluster_moves_nothing(cluster):
    scene, chance, footprints = Scene(cluster), random.Random(0), Footprints(cluster.nodes.values())
    apps = {scene.add_writer(node.name, prefer=node.name, pause=2): node for node in cluster.workers}
    pods = {app: scene.running(app, node) for app, node in apps.items()}
    machines = [cluster.api, *cluster.nodes.values()]
    for machine in machines:
        machine.define("hog", "nice", "-n", "10", "sh", "-c", "while :; do :; done")
        machine.start("hog")
        machine.limit_cpu(API_SHARE if machine is cluster.api else NODE_SHARE)

    def nothing_moves(seconds):
        holds(lambda: all(scene.holders(app) == [apps[app].name] for app in apps), "no fence", seconds, 2)

    stalls, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        stalled = chance.choice([cluster.api, *machines])
        stalled.set_frozen(True)  # Its kernel still answers, as that of a starved machine does.
        try:
            nothing_moves(chance.uniform(1, LONGEST_STALL))
        finally:
            stalled.set_frozen(False)
        nothing_moves(chance.uniform(5, 30))
        footprints.sample()
        stalls += 1

    for machine in machines:
        machine.limit_cpu(None)
        machine.stop("hog")
    print(f"{stalls} stalls in {SECONDS} s")
    for app, pod in pods.items():
        scene.recorder.check(app)
        assert (scene.exists(pod), scene.recorder.refused(app)) == (True, [])
        assert not [event for event in cluster.events(pod.node.name) if event.startswith("Quarantined")]
    footprints.expect_flat()
