"""A node fails, its volumes move with every acknowledged write, and it comes back by itself."""

import pytest

from tests.lab.waiting import holds, wait_until


def test_power_off_moves_a_deployment_and_a_stateful_set_and_the_node_returns(cluster, scene):
    apps = scene.add_writer("web"), scene.add_writer("db", "stateful_set", fs_type="xfs")
    pods = [scene.running(app) for app in apps]

    scene.old.power_off()

    for app in apps:
        scene.expect_move(app)
    assert scene.cluster.is_quarantined(scene.old)
    assert scene.in_use(scene.old) == []
    for reason in "Quarantined", "Fenced", "FailedOver", "Released":
        cluster.wait_for_event(scene.old.name, f"{reason}: ")
    for pod in pods:
        cluster.wait_for_event(pod.name, "FailedOver: ")

    scene.old.power_on()
    scene.expect_return()
    cluster.wait_for_event(scene.old.name, "QuarantineLifted: ")
    move_back(scene, apps[0])


def test_a_node_that_is_cut_off_loses_its_disk_while_it_writes(scene):
    app, _ = scene.start_writer()

    scene.old.cut()

    scene.recorder.wait_for_writes(app, scene.old.name)
    scene.running(app, scene.new)
    scene.recorder.wait_for_writes(app, scene.new.name, count=10)
    scene.recorder.check(app)
    expect_old_writer_is_refused(scene, app)
    scene.old.heal()
    scene.expect_return()
    move_back(scene, app)


def test_a_jobs_pod_moves_though_it_has_a_finalizer_and_its_job_allows_no_retry(cluster, scene):
    app, pod = scene.start_writer("batch", "job")

    scene.old.power_off()

    scene.expect_move(app)
    assert not scene.exists(pod)
    assert not cluster.get("job", app)["status"].get("failed")


def test_line_breaks_of_unicode_in_an_annotation_do_not_stop_failover(cluster, scene):
    app, pod = scene.start_writer()
    cluster.annotate("pod", pod.name, {"note": "one\x85two\u2028three\u2029four"})

    scene.old.power_off()

    scene.expect_move(app)


@pytest.mark.long
def test_a_frozen_node_that_wakes_later_cannot_write(scene):
    app, _ = scene.start_writer()
    scene.old.freeze()
    scene.expect_move(app)

    scene.old.set_frozen(False)  # Still cut off, so that its kubelet cannot stop the writer.

    expect_old_writer_is_refused(scene, app)
    scene.old.heal()
    scene.expect_return()
    scene.recorder.check(app)


@pytest.mark.long
def test_twenty_pods_move(scene):
    with scene.cordoned(scene.new):
        apps = [scene.add_writer(f"db{number}", pause=1) for number in range(20)]
        for app in apps:
            scene.recorder.wait_for_writes(app, scene.old.name, count=1, timeout=400)

    scene.old.power_off()

    for app in apps:
        scene.recorder.wait_for_writes(app, scene.new.name, count=1, timeout=400)
        scene.recorder.check(app)


@pytest.mark.long
def test_a_pod_is_replaced_when_its_node_returns_between_the_fence_and_the_deletion(scene):
    app, pod = scene.start_writer()
    scene.forbid("pods", "delete")
    scene.old.cut()
    wait_until(lambda: not scene.holders(app), "the fence")
    scene.old.heal()
    scene.wait_for_verdict("alive", 4)
    holds(lambda: scene.exists(pod) and scene.cluster.is_quarantined(scene.old), "the quarantine", 5)
    scene.allow("pods", "delete")

    scene.cluster.wait_for_pod(app, other_than=pod)
    scene.recorder.check(app)
    wait_until(lambda: not scene.cluster.is_quarantined(scene.old), "the end of the quarantine")


@pytest.mark.long
def test_an_evicted_pod_moves_off_a_node_that_only_lost_its_kubelet(cluster, scene):
    app, pod = scene.start_writer()
    scene.old.stop("kubelet")
    scene.wait_for_verdict("overdue")
    scene.expect_no_move(app, pod)

    cluster.delete("pod", pod.name)

    scene.expect_move(app)
    expect_old_writer_is_refused(scene, app)


@pytest.mark.long
def test_a_deleted_node_is_kept_until_its_volumes_have_moved(cluster, scene):
    app, _ = scene.start_writer()
    wait_until(lambda: cluster.get("node", scene.old.name)["metadata"].get("finalizers"), "the finalizer")
    scene.old.cut()

    cluster.delete("node", scene.old.name)

    scene.expect_move(app)  # Without the finalizer, this takes six minutes.
    wait_until(lambda: not cluster.get("node", scene.old.name), "the Node to go")
    expect_old_writer_is_refused(scene, app)
    scene.old.power_off()


@pytest.mark.long
@pytest.mark.parametrize("way", ["force-delete", "out-of-service"])
def test_kubernetes_own_forced_paths_are_fenced_too(cluster, scene, way):
    app, pod = scene.start_writer()
    if way == "force-delete":
        scene.old.stop("kubelet")  # Its container writes on.
        cluster.kubectl("cordon", scene.old.name)
        cluster.delete("pod", pod.name, force=True)
        scene.expect_move(app)
    else:
        cluster.annotate("node", scene.old.name, {"flexdriver.io/failover": "false"})
        scene.old.cut()
        taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
        cluster.kubectl("taint", "node", scene.old.name, taint)
        try:
            scene.expect_move(app)
        finally:
            cluster.kubectl("taint", "node", scene.old.name, f"{taint}-")
    expect_old_writer_is_refused(scene, app)
    scene.recorder.check(app)


def expect_old_writer_is_refused(scene, app):
    """The old pod runs on and keeps trying, and none of its writes is acknowledged any more."""
    recorder, old = scene.recorder, scene.old.name
    wait_until(lambda: recorder.refused(app, old), "a refused write")
    last, tries = recorder.acknowledged(app, old)[-1], len(recorder.refused(app, old))
    wait_until(lambda: len(recorder.refused(app, old)) >= tries + 2, "more refused writes")
    assert recorder.acknowledged(app, old)[-1] == last
    assert last.number < recorder.acknowledged(app, scene.new.name)[0].number


def move_back(scene, app):
    with scene.cordoned(scene.new):
        scene.cluster.delete("pod", scene.cluster.wait_for_pod(app, scene.new).name)
        scene.running(app)
    scene.recorder.check(app)
