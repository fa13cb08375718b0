"""A new leader carries on wherever the old one died."""

import pytest

from tests.lab.waiting import holds, wait_until

pytestmark = pytest.mark.long


def test_the_leader_is_killed_before_each_step(cluster, scene):
    """The step is made impossible until the leader that reached it is dead."""
    app, pod = scene.start_writer()
    old = scene.old

    scene.forbid("nodes", "patch")
    scene.break_storage(app)
    scene.forbid("pods", "delete")
    scene.forbid("nodes/status", "patch")

    old.cut()
    scene.wait_for_verdict("dead")
    scene.expect_no_move(app, pod, seconds=2)
    kill_leader(scene)
    scene.allow("nodes", "patch")

    cluster.wait_for_event(pod.name, "FenceFailed: ")
    assert scene.cluster.is_quarantined(old)
    kill_leader(scene)
    scene.mend_storage()

    wait_until(lambda: not scene.holders(app), "the fence")
    holds(lambda: scene.exists(pod), "the pod stays", 2)
    kill_leader(scene)
    scene.allow("pods", "delete")

    wait_until(lambda: not scene.exists(pod), "the pod's deletion")
    holds(lambda: scene.in_use(old), "the volume stays in use", 2)
    kill_leader(scene)
    scene.allow("nodes/status", "patch")

    scene.expect_move(app)
    scene.forbid("nodes", "patch")
    old.heal()
    wait_until(lambda: old not in cluster.mounted_on(app), "the old node to unmount")
    holds(lambda: scene.cluster.is_quarantined(old), "the quarantine", 2)
    kill_leader(scene)
    scene.allow("nodes", "patch")

    scene.expect_return()
    scene.recorder.check(app)


def test_the_machine_of_the_leader_dies_with_a_volume_on_it(cluster, scene):
    leader = cluster.leader()
    role = {"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}
    standby = next(master for master in cluster.masters if master is not leader)
    with scene.cordoned(scene.old), scene.cordoned(scene.new):
        cluster.patch("node", standby.name, {"spec": {"unschedulable": True}})
        app = scene.add_writer(prefer=scene.new.name, tolerations=[role])
        scene.running(app, leader)

    leader.power_off()

    scene.expect_move(app)
    assert cluster.leader() is standby
    leader.power_on()
    scene.expect_return(leader)


def test_a_controller_that_starts_after_the_node_died_still_has_both_witnesses(cluster, scene):
    app, _ = scene.start_writer()
    scene.forbid("nodes", "patch")
    scene.old.power_off()
    assert cluster.kill_controller(cluster.leader())
    scene.allow("nodes", "patch")

    scene.expect_move(app)


def kill_leader(scene):
    cluster = scene.cluster
    leader, holder = cluster.leader(), cluster.lease_holder()
    leader.stop("controller-manager")
    assert cluster.kill_controller(leader)
    wait_until(lambda: cluster.lease_holder() not in (holder, ""), "another leader")
    leader.start("controller-manager")
