"""An admin's slip harms no writer, and an event names it."""

import json

import pytest

from tests.lab import manifests
from tests.lab.waiting import wait_until


@pytest.fixture
def good_config(cluster, scene):
    config = cluster.current_config()
    yield config
    cluster.configure(config)


def test_a_wrong_path_in_the_config_cuts_nothing_off(cluster, scene, good_config):
    def expect_only_a_warning(node, reason, subject):
        def warnings():
            return [each for each in cluster.events(node.name) if each.startswith(reason) and app in each]

        wait_until(lambda: scene.recorder.refused(app) or warnings(), f"{reason} on {node.name}")
        assert not scene.recorder.refused(app)
        assert subject in warnings()[0]
        scene.recorder.check(app)
        assert (cluster.wait_for_pod(app), scene.holders(app)) == (pod, [scene.old.name])

    def is_seen_as_held():
        rows = json.loads(cluster.flexdriver("status", "--json").stdout)
        return [row["holders"] for row in rows if row["pv"] == app] == [[scene.old.name]]

    app, pod = scene.start_writer()

    cluster.configure(cluster.config_with_wrong_path())
    expect_only_a_warning(cluster.leader(), "ConfigRefused", "backends.loop.path")
    assert is_seen_as_held()

    for machine in cluster.controllers:  # They have no other config to start on.
        assert cluster.kill_controller(machine)
    expect_only_a_warning(scene.old, "StorageDisagrees", "nothing was cut off")

    cluster.configure(good_config)
    wait_until(is_seen_as_held, "the controller to take up the right path again", interval=1)
    scene.recorder.check(app)
    assert not scene.recorder.refused(app)
    assert cluster.wait_for_pod(app) == pod


def test_a_growth_that_is_refused_keeps_no_pod_from_starting(cluster, scene):
    app = scene.name("db")
    cluster.apply(manifests.storage_class(app, cluster.driver))
    cluster.apply(manifests.claim(app, "64Mi", app))
    cluster.apply(scene.recorder.stateful_set(app, [app], prefer=scene.old.name))
    scene.running(app)

    cluster.patch("persistentvolumeclaim", app, {"spec": {"resources": {"requests": {"storage": "100Ti"}}}})
    cluster.wait_for_event(app, "no room for 100Ti")
    scene.old.power_off()

    scene.expect_move(app)
    status = cluster.get("persistentvolumeclaim", app)["status"]
    assert status["capacity"] == {"storage": "64Mi"}
    assert "no room for 100Ti" in str(status["conditions"])
    pod = cluster.wait_for_pod(app, scene.new)
    cluster.delete("pod", pod.name)
    cluster.wait_for_pod(app, other_than=pod)
    scene.recorder.check(app)
