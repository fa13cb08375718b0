"""Changes behind Kubernetes' back are put right, with no restart of kubelet or the controller-manager."""

import pytest

from tests.lab.waiting import wait_until

pytestmark = pytest.mark.long


def test_three_kinds_of_drift_are_repaired(cluster, scene):
    """Together, because two of them must last for a minute."""
    services = [(scene.old, "kubelet"), *((master, "controller-manager") for master in cluster.masters)]
    pids = [node.service_pid(service) for node, service in services]
    unmapped, pod = scene.start_writer("unmapped")
    forgotten = scene.name("forgotten")
    cluster.add_volume(forgotten)

    scene.map_by_hand(forgotten, scene.old)
    assert scene.holders(forgotten) == [scene.old.name]
    unreported = hide_attachment(scene)
    scene.unmap_by_hand(unmapped)

    cluster.wait_for_pod(unmapped, other_than=pod)
    scene.recorder.check(unmapped)
    wait_until(lambda: not scene.holders(forgotten), "the forgotten mapping to go")
    cluster.wait_for_event(forgotten, "where nothing uses it; unmapped it")
    cluster.wait_for_event(unreported, "missing from its volumesAttached; added it there")
    scene.recorder.check(unreported)
    assert [node.service_pid(service) for node, service in services] == pids


def hide_attachment(scene):
    """Start a pod on a master, whose status nothing else changes, and take its volume off that status."""
    cluster = scene.cluster
    node = cluster.masters[1]
    node.stop("kubelet")
    app = scene.add_writer("unreported", nodeName=node.name)
    wait_until(lambda: cluster.get("node", node.name)["status"].get("volumesAttached"), "the attachment")
    cluster.patch("node", f"{node.name}/status", {"status": {"volumesAttached": None}})
    node.start("kubelet")
    return app
