import random
import signal

import pytest

from tests.e2e.cluster.test_provisioning import bound, claim, provisioned, storage_class
from tests.lab.cluster import Cluster
from tests.lab.plain_controller import PlainController
from tests.lab.waiting import wait_until

pytestmark = pytest.mark.long

KILLS = 20
STEPS = {"create": 22, "delete": 9}  # About how many external steps each takes.


@pytest.fixture(scope="module")
def controller():
    with Cluster.start(workers=0) as cluster:
        backend = f'[backends.loop]\ntype = "loop"\npath = "{cluster.volumes}"'
        with PlainController(cluster, backend) as controller:
            cluster.apply(storage_class("fast"))
            yield controller


def crash(controller, step, is_done):
    """Run the controller until that step. False if it got the work done without reaching it."""
    controller.start(["-m", "tests.e2e.cluster.mortal_controller", str(step)])
    wait_until(lambda: controller.process.poll() is not None or is_done(), "a crash or the end", interval=0.1)
    crashed = controller.process.poll() == -signal.SIGKILL
    controller.kill()
    return crashed


def test_crashes_leave_no_twin_no_orphan_and_no_failed_pv(controller):
    cluster, dice = controller.cluster, random.Random(5)
    kills = dict.fromkeys(STEPS, 0)

    def is_empty():
        phases = [pv["status"]["phase"] for pv in cluster.list("persistentvolumes")]
        assert "Failed" not in phases
        return not provisioned(cluster)

    def is_made():
        notes = cluster.list("volumerecords")
        return cluster.list("persistentvolumes") and not any("forClaim" in note["spec"] for note in notes)

    def recover(is_done):
        controller.start()
        wait_until(is_done, "the next controller to finish the work")
        controller.kill()

    for number in range(5 * KILLS):
        if min(kills.values()) >= KILLS:
            break
        name = f"claim-{number}"
        cluster.apply(claim(name, "fast"))
        kills["create"] += crash(controller, dice.randint(1, STEPS["create"]), is_made)
        if number % 4:  # Else the claim goes while no controller runs.
            recover(is_made)
            pv = bound(cluster, name)
            assert provisioned(cluster) == {pv, f"{pv}.img"}
        cluster.delete("persistentvolumeclaim", name)
        wait_until(lambda name=name: not cluster.get("persistentvolumeclaim", name), "the claim to go")
        kills["delete"] += crash(controller, dice.randint(1, STEPS["delete"]), is_empty)
        recover(is_empty)
    assert min(kills.values()) >= KILLS
