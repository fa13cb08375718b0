"""Each node call-out is killed at every external step and repeated. It must end as a clean run does."""

import itertools
import os
import signal
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from flexdriver.node import sweep
from flexdriver.node.state import StateFile
from tests.host.node.machine import SIZES, machine, sh, write_durably

__all__ = ["machine"]

CHANGES = {"subprocess.Popen", "os.rename", "os.remove", "os.mkdir", "os.utime", "fcntl.flock", "fcntl.ioctl"}
LOOP_GET_STATUS64 = 0x4C05


def first_waitforattach(volume):
    return "waitforattach", volume.attach().locator, volume.options()


def waitforattach_over_a_dead_mount(volume):
    volume.filled().up()
    volume.detach()
    sweep.sweep(volume.machine.state_dir, "local", [])
    return first_waitforattach(volume)


def mountdevice_that_formats(volume):
    return volume.attach().connect().mountdevice()


def mountdevice_that_checks_and_grows(volume):
    volume.filled()
    if volume.fs_type == "xfs":
        os.truncate(volume.image, 2 * SIZES["xfs"])
    return volume.attach().connect().mountdevice()


def mountdevice_after_a_crash(volume):
    write_durably(volume.up() / "file", "kept")
    return volume.crash().attach().connect().mountdevice()


def mount_after_a_shutdown(volume):
    sh("xfs_io", "-xc", "shutdown", volume.filled().attach().connect().stage().staging)
    return "mount", volume.connect().pod(), volume.options()


def mount_for_a_writer_after_the_readers_have_left(volume):
    volume.filled().attach().connect().stage("ro")
    return "mount", volume.pod(), volume.options()


def mount_for_a_reader(volume):
    volume.filled().attach().connect().stage()
    return "mount", volume.pod(), volume.options("ro")


def mount_for_a_writer_after_a_reader(volume):
    volume.filled().up("ro")
    return "mount", volume.pod("writer"), volume.options()


def unmount(volume):
    return "unmount", volume.up()


def unmountdevice(volume):
    (volume.attach().connect().stage().staging / "file").write_text("kept")
    return "unmountdevice", volume.staging


def unmountdevice_after_a_cut(volume):
    volume.filled().up()
    sweep.sweep(volume.machine.state_dir, "local", [])
    volume.machine.call("unmount", volume.pod())
    return "unmountdevice", volume.staging


def expandfs(volume):
    pod, size = volume.filled().up(), SIZES[volume.fs_type]
    os.truncate(volume.image, 2 * size)
    return "expandfs", volume.options(), volume.device, pod, 2 * size, size


def dies_at(step, machine, argv):
    """Make the call in a child that is killed at its step-th step. Return False if it had fewer.

    The steps are just before each change, and twice while each program runs, which dies too.
    """
    if child := os.fork():
        return os.waitpid(child, 0)[1] == signal.SIGKILL
    steps = itertools.count()
    communicate = subprocess.Popen.communicate

    def before_a_change(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        only_asks = event == "fcntl.ioctl" and arguments[1] == LOOP_GET_STATUS64
        if (writes or event in CHANGES) and not only_asks and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def while_a_program_runs(process, *arguments):
        for pause in (0.002, 0.015):
            if next(steps) == step:
                time.sleep(pause)
                process.kill()
                process.wait()
                os.kill(os.getpid(), signal.SIGKILL)
        return communicate(process, *arguments)

    try:
        subprocess.Popen.communicate = while_a_program_runs
        sys.addaudithook(before_a_change)
        machine.reply(*argv)
    finally:
        os._exit(0)


def end_state(volume):
    """Describe the node, then take the volume down and see what a new pod finds on it."""
    machine = volume.machine
    mounts = [(mount.path, mount.flags, mount.fs_type) for mount in machine.mounts()]
    state = StateFile.of(machine.state_dir, "local", volume.name).read()
    seen = mounts, state and replace(state, locator=""), sweep.attached(machine.state_dir)
    machine.call("unmount", volume.pod("writer"))
    volume.down()
    pod = volume.up()
    files = {path.name: path.read_text() for path in pod.glob("file")}
    blocks = os.statvfs(pod).f_blocks
    volume.down()
    sweep.sweep(machine.state_dir, "local", [])
    volume.image.unlink()
    return seen, files, blocks


SCENARIOS = [
    first_waitforattach,
    waitforattach_over_a_dead_mount,
    mountdevice_that_formats,
    mountdevice_that_checks_and_grows,
    mount_for_a_reader,
    mount_for_a_writer_after_a_reader,
    unmount,
    unmountdevice,
    unmountdevice_after_a_cut,
]
CASES = [
    *itertools.product(SCENARIOS, ["ext4", "xfs"]),
    (expandfs, "xfs"),
    (mountdevice_after_a_crash, "ext4"),
    (mount_after_a_shutdown, "xfs"),
    (mount_for_a_writer_after_the_readers_have_left, "ext4"),
]
IN_CI = [(mountdevice_that_formats, "ext4"), (unmountdevice, "ext4")]


@pytest.mark.parametrize(
    ("scenario", "fs_type"),
    [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.long) for case in CASES],
)
def test_a_call_that_is_killed_and_repeated_ends_as_a_clean_run(machine, scenario, fs_type):
    volume = machine.volume(fs_type=fs_type)
    machine.call(*scenario(volume))
    clean = end_state(volume)
    for step in itertools.count():
        volume = machine.volume(fs_type=fs_type)
        argv = scenario(volume)
        killed = dies_at(step, machine, argv)
        machine.call(*argv)
        assert end_state(volume) == clean, f"killed at step {step}"
        if not killed:
            break
    assert step >= 3
