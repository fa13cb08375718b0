"""The agent's heartbeat, with kubelets as they come."""

import pytest

from tests.e2e.failover.scene import HEARTBEAT_CONFIG, Scene
from tests.lab.driver_cluster import DriverCluster
from tests.lab.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def cluster():
    with DriverCluster.start(extra_config=HEARTBEAT_CONFIG) as cluster:
        yield cluster


def test_only_a_node_with_a_volume_beats_and_only_its_death_moves_it(cluster):
    def beat():
        return (cluster.get("heartbeat", scene.old.name) or {}).get("spec")

    def wait_for_beats():
        for _ in range(3):
            last = beat()
            wait_until(lambda last=last: beat() != last, "a beat")

    scene = Scene(cluster)
    app, pod = scene.start_writer()
    wait_for_beats()
    assert [each["metadata"]["name"] for each in cluster.list("heartbeats")] == [scene.old.name]

    (agent,) = scene.old.running("agent", "--service-account")
    scene.old.run("kill", "-STOP", agent)
    scene.expect_no_move(app, pod, seconds=8)
    cluster.kill_agent(scene.old)
    wait_for_beats()
    scene.expect_no_move(app, pod, seconds=1)

    scene.old.power_off()
    cluster.wait_for_event(scene.old.name, "the agent's heartbeat has stopped")
    scene.expect_move(app)
