"""Steps that several scenarios share."""

from contextlib import contextmanager

from tests.lab import manifests
from tests.lab.kube import is_ready, restarts
from tests.lab.waiting import wait_until

OPT_OUT = "flexdriver.io/failover"

# Appends "POD NUMBER" to /data/log, and exits at the first error.
WRITER = """
trap exit TERM
while echo "$POD $((n += 1))" >>/data/log && sync /data/log; do
    sleep 0.5
done
exit 1
"""


def start_writer(cluster, name, **volume):
    """Return the pod of a new Deployment that writes to a new volume, on the first worker."""
    cluster.add_volume(name, **volume)
    cluster.apply(manifests.deployment(name, [name], WRITER, prefer=cluster.workers[0].name))
    pod = cluster.wait_for_pod(name)
    assert pod.node is cluster.workers[0]
    wait_for_a_write(cluster, pod)
    return pod


def lines(cluster, pod):
    """The log, as a pod reads it."""
    return cluster.exec(pod.name, "[ ! -e /data/log ] || cat /data/log").stdout.splitlines()


def wait_for_a_write(cluster, pod):
    """Return the log once this pod has added to it."""
    before = len(lines(cluster, pod))

    def grown():
        log = lines(cluster, pod)
        return len(log) > before and log[-1].startswith(pod.name) and log

    return wait_until(grown, f"{pod.name} to write")


def assert_undisturbed(cluster, name, pod, devices):
    """The same container goes on writing, through the same device, and has lost nothing."""
    log = wait_for_a_write(cluster, pod)
    assert log == [f"{pod.name} {n + 1}" for n in range(len(log))]
    assert cluster.wait_for_pod(name) == pod
    assert restarts(cluster.get("pod", pod.name)) == 0
    assert cluster.devices(name) == devices


def assert_taken_over(cluster, pod, earlier):
    """The pod finds the earlier log, and since its first line nobody else has added one."""
    log = wait_for_a_write(cluster, pod)
    assert log[: len(earlier)] == earlier
    writers = [line.split()[0] for line in log]
    assert set(writers[writers.index(pod.name) :]) == {pod.name}


def evict(cluster, name, pod):
    """Delete a Deployment's pod, and return its successor on another node."""
    with cordoned(cluster, pod.node):
        cluster.delete("pod", pod.name)
        return cluster.wait_for_pod(name, other_than=pod)


def force_off(cluster, pod):
    """Make Kubernetes give up on a pod whose node does not answer, and detach its volumes."""
    cluster.delete("pod", pod.name, force=True)
    cluster.patch("node", f"{pod.node.name}/status", {"status": {"volumesInUse": None}})


def wait_until_back(cluster, node):
    """Wait until a node that was off or cut is as usable as before."""
    node.wait_until_ready()
    wait_until(
        lambda: (
            not cluster.get("node", node.name)["spec"].get("taints")
            and is_ready(cluster.get("pod", cluster.driver_pod("node", node), "flexdriver"))
        ),
        f"{node.name} to be untainted, with its agent running",
        timeout=400,  # An emulated guest has just booted.
    )


@contextmanager
def cordoned(cluster, node):
    cluster.patch("node", node.name, {"spec": {"unschedulable": True}})
    try:
        yield
    finally:
        cluster.patch("node", node.name, {"spec": {"unschedulable": None}})


@contextmanager
def without_failover(cluster, node):
    """Leave a node's faults to Kubernetes and the test. Afterwards it is on and connected."""
    cluster.annotate("node", node.name, {OPT_OUT: "false"})
    try:
        yield
    finally:
        if not node.pid:
            node.power_on()
        node.heal()
        wait_until_back(cluster, node)
        cluster.annotate("node", node.name, {OPT_OUT: None})
