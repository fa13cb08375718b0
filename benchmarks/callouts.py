"""What a call-out costs, and the bundle's size. Needs root, go and jq.

Each pair of contestants takes turns, so that a change in the machine's load hits both.
"""

import ctypes
import os
import resource
import statistics
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from benchmarks import results
from tests.host.packaging.bare_master import NODE, running_controller
from tests.host.packaging.bundles import PROJECT, Machine, build, call, clean_environment, options, succeed

BASELINES = Path(__file__).with_name("baselines")
OPTIONS = options("data")
ROUNDS = 30
CALLS_PER_ROUND = 50
OTHER_MOUNTS = 10_000
_MS_BIND = 4096


def report(title, ours, baseline, baseline_name):
    """Print the medians, and return the median of each round's ratio."""
    ours_ms, baseline_ms = statistics.median(ours) * 1000, statistics.median(baseline) * 1000
    print(
        f"{title}, median of {len(ours)}: {ours_ms:.2f} ms against {baseline_ms:.2f} ms for {baseline_name}"
    )
    return statistics.median(a / b for a, b in zip(ours, baseline, strict=True))


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_of_process(pid):
    """Seconds of CPU time in all its threads, ended ones too. /proc counts only in ticks."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def cpu_per_isattached(program):
    before = cpu_of_children()
    for _ in range(CALLS_PER_ROUND):
        assert call(program, "isattached", OPTIONS, NODE)["attached"]
    return (cpu_of_children() - before) / CALLS_PER_ROUND


@contextmanager
def attached(machine, node):
    """Yield the locator of a new volume."""
    machine.add_volume("data")
    reply = call(machine.driver, "attach", OPTIONS, node)
    assert "device" in reply, reply
    try:
        yield reply["device"]
    finally:
        call(machine.driver, "detach", "data", node)


def measure_isattached(machine, bundle):
    go_program = machine.root / "print_reply"
    succeed("go", "build", "-o", go_program, BASELINES / "print_reply.go")
    ours, shares, baseline = [], [], []
    with running_controller(machine, bundle) as controller, attached(machine, NODE):
        for _ in range(ROUNDS):
            before = cpu_of_process(controller.pid)
            launcher = cpu_per_isattached(machine.driver)
            shares.append((cpu_of_process(controller.pid) - before) / CALLS_PER_ROUND)
            ours.append(launcher + shares[-1])
            baseline.append(cpu_per_isattached(go_program))
    print(f"isattached, the controller's share: {statistics.median(shares) * 1000:.2f} ms")
    return report("isattached, CPU time", ours, baseline, "Go")


def time_to_mount(driver, device, root):
    """Return the wall time of waitforattach, mountdevice and mount, and the device that they used."""
    staging, pod = root / "mounts/data", root / "pods/uid/data"
    environment = clean_environment(STAGING_ROOT=staging.parent)
    try:
        started = time.perf_counter()
        device = call(driver, "waitforattach", device, OPTIONS, env=environment)["device"]
        call(driver, "mountdevice", staging, device, OPTIONS, env=environment)
        call(driver, "mount", pod, OPTIONS, env=environment)
        elapsed = time.perf_counter() - started
        assert pod.is_mount()
    finally:
        call(driver, "unmount", pod)
        call(driver, "unmountdevice", staging)
    return elapsed, device


def measure_mounting(machine):
    ours, baseline = [], []
    with attached(machine, os.uname().nodename) as locator:
        _, device = time_to_mount(machine.driver, locator, machine.root)  # Formats the volume.
        for _ in range(ROUNDS):
            ours.append(time_to_mount(machine.driver, locator, machine.root)[0])
            baseline.append(time_to_mount(BASELINES / "bash_driver.sh", device, machine.root)[0])
    return report("waitforattach + mountdevice + mount, wall time", ours, baseline, "bash and jq")


def time_two_calls(machine):
    """Return the wall time of mount and unmountdevice."""
    staging, pod, spent = machine.root / "mounts/data", machine.root / "pods/uid/data", 0
    with attached(machine, os.uname().nodename) as locator:
        device = call(machine.driver, "waitforattach", locator, OPTIONS)["device"]
        call(machine.driver, "mountdevice", staging, device, OPTIONS)
        for arguments in ("mount", pod, OPTIONS), ("unmount", pod), ("unmountdevice", staging):
            started = time.perf_counter()
            assert call(machine.driver, *arguments)["status"] == "Success"
            spent += (time.perf_counter() - started) * (arguments[0] != "unmount")
    return spent


def measure_crowding(machine):
    """The other mounts have paths as long as kubelet's, and go with their parent."""
    libc, crowd, crowded, alone = ctypes.CDLL(None), machine.root / "crowd", [], []
    crowd.mkdir()
    for _ in range(ROUNDS // 3):
        alone.append(time_two_calls(machine))
        succeed("mount", "--make-private", "-t", "tmpfs", "crowd", crowd)
        try:
            for _ in range(OTHER_MOUNTS):
                (path := crowd / f"{uuid.uuid4()}-volumes-kubernetes.io~projected-kube-api-access").mkdir()
                assert libc.mount(bytes(path), bytes(path), None, _MS_BIND, None) == 0
            crowded.append(time_two_calls(machine))
        finally:
            succeed("umount", "--lazy", crowd)
    return report("mount + unmountdevice among other mounts, wall time", crowded, alone, "none")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        bundle = build(PROJECT, Path(scratch, "bundle"))
        node = Machine(Path(scratch, "node"))
        node.install(bundle)
        size = int(succeed("du", "--summarize", "--block-size=1", node.folder).split()[0])
        runs = [measure_isattached(Machine(Path(scratch, f"master{run}")), bundle) for run in range(3)]
        targets = {
            "Node call-outs / bash and jq": (measure_mounting(node), 1),
            "10,000 other mounts / none": (measure_crowding(node), 2),
            "isattached / Go, the worst of three runs": (max(runs), 0.8),
            "Bundle on disk, MiB": (size / 2**20, 40),
        }
    results.save("callouts", targets, isattached=runs)


if __name__ == "__main__":
    main()
