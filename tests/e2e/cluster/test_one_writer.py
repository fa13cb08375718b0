"""The ways in which Kubernetes alone would let a volume have two writers."""

import shutil
from contextlib import contextmanager

from tests.e2e.cluster import scenario
from tests.lab import manifests, tools
from tests.lab.driver_cluster import DRIVER_DIR
from tests.lab.kube import is_ready, restarts
from tests.lab.nodes import CONTROLLER_MANAGER_ROOT
from tests.lab.waiting import wait_until

HIDDEN = "/.private/flexdriver~loop"
FAILING_DETACH = f"""#!{HIDDEN}/busybox sh
[ "$1" = detach ] || exec {HIDDEN}/loop "$@"
echo '{{"status": "Failure", "message": "the storage did not answer"}}'
exit 1
"""


@contextmanager
def failing_detach(master):
    """Fail each detach before it reaches the driver, and pass on every other call."""
    folder, hidden = master.path(DRIVER_DIR), master.path(CONTROLLER_MANAGER_ROOT + HIDDEN)
    hidden.mkdir()
    shutil.copy(tools.runtime() / "busybox", hidden)
    shutil.copy(folder / "loop", hidden)
    (hidden / ".controller.sock").symlink_to(f"{DRIVER_DIR}/.controller.sock")
    master.write(f"{DRIVER_DIR}/.failing", FAILING_DETACH, 0o755)
    (folder / ".failing").replace(folder / "loop")
    try:
        yield
    finally:
        shutil.copy(hidden / "loop", folder / ".real")
        (folder / ".real").replace(folder / "loop")
        shutil.rmtree(hidden)


def wait_for_refusal(cluster, pod, text):
    """Wait for an event that says why a pod cannot have its volume."""

    def is_refused():
        assert not is_ready(cluster.get("pod", pod)), f"{pod} is a second writer"
        return any(text in event for event in cluster.events(pod))

    wait_until(is_refused, f"an event of {pod} with {text!r}")


def test_a_failing_detach_gives_no_second_writer(cluster, name):
    old = scenario.start_writer(cluster, name)
    devices, earlier = cluster.devices(name), scenario.lines(cluster, old)

    with scenario.without_failover(cluster, old.node), scenario.cordoned(cluster, old.node):
        with failing_detach(cluster.masters[0]):
            old.node.cut()
            scenario.force_off(cluster, old)
            (waiting,) = wait_until(lambda: cluster.list("pods", labels=f"app={name}"), "a new pod")
            # Old versions of Kubernetes do not go on to attach after a detach that failed.
            refusal = f"is attached to {old.node.name}" if tools.MINOR > 26 else "Multi-Attach"
            wait_for_refusal(cluster, waiting["metadata"]["name"], refusal)
            assert cluster.devices(name) == devices
            assert cluster.mounted_on(name) == [old.node]

        new = cluster.wait_for_pod(name, node=cluster.workers[1])
        # The old node has heard nothing and still has its mount, which now takes no write.
        (mount,) = (path for path in old.node.mounts() if old.uid in path and path.endswith(name))
        late = old.node.run("dd", f"of={mount}/late", "conv=fsync", input="late", check=False)
        assert late.returncode
        scenario.assert_taken_over(cluster, new, earlier)

    wait_until(lambda: cluster.mounted_on(name) == [new.node], "the old node to unmount")
    wait_until(lambda: len(cluster.devices(name)) == 1, "the fenced device to go")


def test_a_rebooted_node_with_leftover_pod_directories_is_no_second_writer(cluster, name):
    old = scenario.start_writer(cluster, name)
    earlier = scenario.lines(cluster, old)

    with scenario.without_failover(cluster, old.node), scenario.cordoned(cluster, old.node):
        old.node.power_off()
        scenario.force_off(cluster, old)
        new = cluster.wait_for_pod(name, node=cluster.workers[1])
        assert old.node.path(f"/var/lib/kubelet/pods/{old.uid}/volumes/flexdriver~loop/{name}").is_dir()

        # Because of that directory, kubelet takes the volume as attached, and asks to mount it.
        rival = f"{name}-rival"
        cluster.apply(manifests.pod(rival, [name], scenario.WRITER, nodeName=old.node.name))
        old.node.power_on()
        if tools.MINOR > 26:
            wait_for_refusal(cluster, rival, "WaitForAttach failed")
        else:
            wait_until(lambda: "not attached" in old.node.log("kubelet"), "kubelet to try")

        assert cluster.mounted_on(name) == [new.node]
        assert not is_ready(cluster.get("pod", rival))
        scenario.assert_taken_over(cluster, new, earlier)
        cluster.delete("pod", rival)


def test_a_rebooted_holder_gets_its_volume_back(cluster, name):
    pod = scenario.start_writer(cluster, name)
    devices, earlier = cluster.devices(name), scenario.lines(cluster, pod)

    with scenario.without_failover(cluster, pod.node):
        pod.node.power_off()
        pod.node.power_on()
        assert cluster.mounted_on(name) == []
        wait_until(lambda: restarts(cluster.get("pod", pod.name)), "the container to restart")

    assert cluster.wait_for_pod(name) == pod
    scenario.assert_taken_over(cluster, pod, earlier)
    assert cluster.mounted_on(name) == [pod.node]
    assert cluster.devices(name) == devices
