"""What must not move a volume. Each test waits until the controller has seen the fault."""

import json

import pytest

from tests.lab import manifests
from tests.lab.waiting import holds, wait_until


def test_a_kubelet_restart_moves_nothing(cluster, scene):
    app, pod = scene.start_writer()

    scene.old.stop("kubelet")

    scene.wait_for_verdict("overdue")
    scene.expect_no_move(app, pod)
    scene.old.start("kubelet")
    expect_undisturbed(scene, app, pod)


@pytest.mark.long
def test_an_api_server_outage_moves_nothing(cluster, scene):
    app, pod = scene.start_writer()

    cluster.stop_api_server()
    holds(lambda: scene.holders(app) == [scene.old.name], "the volume stays", 15)
    cluster.start_api_server()

    expect_undisturbed(scene, app, pod)


@pytest.mark.long
def test_a_controller_that_cannot_reach_the_nodes_moves_nothing(cluster, scene):
    app, pod = scene.start_writer()

    for master in cluster.masters:
        master.cut_from(*cluster.workers)

    def is_silent():
        nodes = json.loads(cluster.flexdriver("failover", "status", "--json").stdout)["nodes"]
        return any(node["name"] == scene.old.name and node["silence"] > 6 for node in nodes)

    wait_until(is_silent, "the probes to fail", interval=2)
    expect_undisturbed(scene, app, pod)


@pytest.mark.long
def test_nothing_moves_while_most_nodes_are_unreachable_until_an_operator_says_so(cluster, scene):
    app, pod = scene.start_writer()
    others = [node for node in cluster.nodes.values() if node not in (cluster.leader(), scene.old)]

    for node in *others, scene.old:
        node.cut()

    cluster.wait_for_event(pod.name, "3 of 4 nodes look dead")
    scene.expect_no_move(app, pod)
    assert scene.metric('flexdriver_failover_held{reason="majority"}') == 1

    plan = cluster.flexdriver("fence", scene.old.name, "--dry-run").stdout
    assert f"fence {app}, then delete default/{pod.name}" in plan
    assert "This overrules: 3 of 4 nodes look dead" in plan
    assert cluster.flexdriver("fence", scene.old.name, input="n\n", check=False).returncode == 1
    scene.expect_no_move(app, pod, seconds=1)

    assert f"{app}: fenced and released" in cluster.flexdriver("fence", scene.old.name, input="y\n").stdout
    assert scene.holders(app) == []
    for node in others:
        node.heal()
    scene.recorder.wait_for_writes(app, scene.new.name)
    scene.recorder.check(app)


@pytest.mark.long
def test_a_drain_and_a_shutdown_are_left_to_kubernetes(cluster, scene):
    app, _ = scene.start_writer()
    fences = scene.metric('flexdriver_fences_total{backend="loop",result="fenced"}')

    cluster.kubectl("drain", scene.old.name, "--ignore-daemonsets")
    scene.expect_move(app)
    scene.old.power_off()

    scene.wait_for_verdict("dead")
    holds(lambda: not scene.cluster.is_quarantined(scene.old), "no quarantine", 4)
    assert scene.metric('flexdriver_fences_total{backend="loop",result="fenced"}') == fences
    assert scene.recorder.refused(app) == []


@pytest.mark.long
def test_a_pause_holds_until_it_runs_out(cluster, scene):
    app, pod = scene.start_writer()
    assert "paused until" in cluster.flexdriver("failover", "pause", "--for", "1h").stdout
    try:
        scene.old.cut()

        cluster.wait_for_event(pod.name, "failover is paused")
        scene.expect_no_move(app, pod)
        cluster.flexdriver("failover", "pause", "--for", "2s")
        scene.expect_move(app)
    finally:
        cluster.flexdriver("failover", "resume")
    assert not cluster.get("lease", "failover-pause", "flexdriver")


def test_a_volume_whose_fence_fails_moves_once_the_storage_answers_and_holds_up_no_other(cluster, scene):
    other = scene.add_writer("other")
    app, pod = scene.start_writer()
    scene.running(other)

    scene.break_storage(app)
    scene.old.cut()
    cluster.wait_for_event(pod.name, "FenceFailed: ")
    scene.expect_move(other)
    scene.expect_no_move(app, pod, seconds=1)
    assert scene.in_use(scene.old) == [app]
    scene.mend_storage()

    scene.expect_move(app)


@pytest.mark.long
def test_each_kind_of_pod_that_is_left_alone_says_why(cluster, scene):
    here = {"prefer": scene.old.name, "terminationGracePeriodSeconds": 1}
    names = {kind: scene.name(kind) for kind in ("bare", "daemon", "out", "tolerant", "local", "sharer")}
    for kind in "bare", "daemon", "out", "tolerant", "local":
        cluster.add_volume(names[kind])
    foreign = manifests.volume(scene.name("foreign"))
    foreign["spec"] |= {"flexVolume": None, "hostPath": {"path": "/tmp"}}
    daemon = manifests.deployment(names["daemon"], [names["daemon"]], node=scene.old.name)
    daemon |= {"kind": "DaemonSet", "spec": {key: daemon["spec"][key] for key in ("selector", "template")}}
    with scene.cordoned(scene.new):
        cluster.apply(
            foreign,
            manifests.claim(scene.name("foreign")),
            daemon,
            manifests.pod(names["bare"], [names["bare"]], **here),
            manifests.deployment(
                names["out"], [names["out"]], annotations={"flexdriver.io/failover": "false"}, **here
            ),
            manifests.deployment(names["sharer"], [names["out"]], **here),
            manifests.deployment(
                names["tolerant"],
                [names["tolerant"]],
                node=scene.old.name,
                tolerations=[{"operator": "Exists"}],
            ),
            manifests.deployment(names["local"], [names["local"], scene.name("foreign")], **here),
        )
        pods = {kind: cluster.wait_for_pod(name, scene.old) for kind, name in names.items()}
        ordinary, _ = scene.start_writer()

    scene.old.cut()

    scene.expect_move(ordinary)
    for kind, why in {
        "bare": "nothing would recreate it",
        "daemon": "nothing would recreate it",
        "out": "it has the annotation",
        "tolerant": "it tolerates the taint",
        "local": "belongs to another driver",
        "sharer": "it shares a volume with",
    }.items():
        cluster.wait_for_event(pods[kind].name, why)
        scene.expect_no_move(names["out" if kind == "sharer" else kind], pods[kind], seconds=0.3)


@pytest.mark.long
def test_observe_mode_only_says_what_it_would_do(cluster, scene):
    app, pod = scene.start_writer()
    config = cluster.current_config()
    cluster.configure(config + 'mode = "observe"\n')
    try:
        wait_until(
            lambda: not cluster.get("node", scene.old.name)["metadata"].get("finalizers"), "the new mode"
        )
        scene.old.cut()

        cluster.wait_for_event(pod.name, f"FailoverObserved: would fence {app} from {scene.old.name}")
        scene.expect_no_move(app, pod)
        assert not scene.cluster.is_quarantined(scene.old)
    finally:
        scene.old.heal()
        scene.wait_for_verdict("alive", 4)
        cluster.configure(config)
    wait_until(lambda: cluster.get("node", scene.old.name)["metadata"].get("finalizers"), "the old mode")


def expect_undisturbed(scene, app, pod):
    scene.wait_until_all_alive()
    scene.expect_no_move(app, pod)
    scene.recorder.wait_for_writes(app, scene.old.name)
    assert not scene.cluster.is_quarantined(scene.old)
    assert scene.recorder.refused(app) == []
    assert len({record.writer for record in scene.recorder.acknowledged(app)}) == 1
