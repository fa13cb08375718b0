"""A volume's one mount on the node, which pods' mounts are bound to. Callers hold the volume's lock."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flexdriver.errors import BusyError, DriverError, RefusedError, describe
from flexdriver.locator import Locator
from flexdriver.model import MountSpec
from flexdriver.node.connect import clear_dead_mounts
from flexdriver.node.fs import ext4, filesystem, probe
from flexdriver.node.fs.options import forces_read_only
from flexdriver.node.linux import mountinfo, mounts
from flexdriver.node.linux.mountinfo import Mount
from flexdriver.node.state import StateFile, VolumeState

_UNWRITABLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EPERM)

log = logging.getLogger(__name__)


def wants_read_only(spec: MountSpec) -> bool:
    return spec.read_only or forces_read_only(spec)


def stage(file: StateFile, state: VolumeState, device: Path, path: Path, spec: MountSpec) -> None:
    """Mount a verified device at path, formatting or checking it first."""
    ours = file.transport(state).device_numbers()
    if state.staging not in ("", str(path)) and _mounted_at_staging(state, {device.stat().st_rdev}):
        raise RefusedError(f"{state.pv} is already staged at {state.staging}; use mount for a second path")
    if others := [
        each for each in mountinfo.mounts_of({device.stat().st_rdev}) if each.is_block != spec.block
    ]:
        how = "a raw block device" if others[0].is_block else "a file system"
        raise RefusedError(f"{state.pv} is in use as {how} at {others[0].path}; it cannot be used both ways")
    staged = clear_dead_mounts(path, device, ours)
    if spec.block:
        _stage_block(file, state, device, path, is_bound=staged is not None)
        return
    read_only = wants_read_only(spec)
    if staged and staged.read_only and not read_only and not mountinfo.mounts_of(ours, besides=path):
        # No reader has it, so it can have all of a first writer's checks.
        mounts.unmount(path)
        staged = None
    if staged:
        filesystem.require_type(device, staged.fs_type, spec.fs_type)
    elif found := probe.mounted_type(device):
        # A container still has it: join that mount, which must be neither checked nor formatted.
        filesystem.require_type(device, found, spec.fs_type)
    else:
        state = _prepare(file, state, device, path, spec)
    just_made = state.formatting
    file.write(state, staging=str(path), formatting=False, used=True)
    if not staged:
        staged = mounts.mount_file_system(device, path, spec.fs_type, spec.mount_options, read_only=read_only)
    if mounts.has_failed(staged):
        mounts.unmount_dead(staged)
        raise BusyError(f"the file system of {state.pv} has failed; delete the pods that still use it")
    if not staged.read_only and not just_made:
        fill_device(device, staged)
    if state.restage:
        file.write(file.read() or state, restage=False)


def _stage_block(file: StateFile, state: VolumeState, device: Path, path: Path, *, is_bound: bool) -> None:
    if probe.mounted_type(device):
        raise RefusedError(f"a container still has a file system of {state.pv} mounted; stop it first")
    state = file.write(state, staging=str(path), formatting=False, used=True)
    if not is_bound:
        mounts.bind_device(device, path)
    file.write(state, restage=False)


def _prepare(file: StateFile, state: VolumeState, device: Path, path: Path, spec: MountSpec) -> VolumeState:
    """Check or format the device. Rule 8: mkfs is noted first, so that a repeat may start it again."""
    probe.wait_until_free(device)
    if not wants_read_only(spec):
        probe.require_writable(device)
    locator = Locator.parse(state.locator)
    unused = locator.unused and not state.used
    if not filesystem.is_empty(device, spec.fs_type, locator, unused=unused, unfinished=state.formatting):
        # xfs makes its own checks as it mounts.
        if spec.fs_type == "ext4" and not wants_read_only(spec):
            ext4.check(device, path)
        return state
    if locator.keep:
        raise RefusedError(
            f"{state.pv} has no file system, and an adopted or cloned volume is never formatted; "
            "check that it is the right volume, or run mkfs by hand"
        )
    if wants_read_only(spec):
        raise RefusedError(
            f"{state.pv} has no file system, and a read-only claim cannot make one; mount it read-write once"
        )
    state = file.write(state, formatting=True)
    filesystem.make(device, spec, locator)
    return state


def admit_writer(device: Path, staged: Mount) -> Mount:
    """Make a readers' mount writable, unless it needs what can only be done unmounted."""
    probe.require_writable(device)
    # The kernel lists ext4's noload as norecovery too.
    if "norecovery" in staged.fs_flags:
        obstacle = "it was mounted without its journal, as mountOptions asks"
    else:
        obstacle = ext4.obstacle_to_writing(device) if staged.fs_type == "ext4" else ""
    if obstacle:
        raise RefusedError(
            f"{device} is mounted read-only and cannot become writable: {obstacle}; "
            "stop the pods that read it on this node, and the writer then starts"
        )
    staged = mounts.make_writable(staged)
    fill_device(device, staged)
    return staged


def expect_restaging(file: StateFile) -> None:
    """Note a dead staging mount before it is removed. kubelet takes it for alive and does not stage again."""
    state = file.read()
    staged = mountinfo.mount_at(Path(state.staging)) if state and state.staging else None
    if state and staged and (state.phase == "cut" or mounts.has_failed(staged)):
        file.write(state, restage=True)


def fill_device(device: Path, staged: Mount) -> None:
    """Grow a file system that is smaller than its volume, as that of a clone may be."""
    try:
        filesystem.grow(device, staged)
    except DriverError as error:
        # The data is all there, so the pod may as well start.
        log.warning("cannot make the file system on %s fill it: %s", device, describe(error))


def find_staged(file: StateFile, pv: str) -> tuple[VolumeState, Mount, Path]:
    """Return a volume's state, its working staging mount and its verified device."""
    state = file.read()
    if state and state.phase == "connected":
        transport = file.transport(state)
        if staged := _mounted_at_staging(state, transport.device_numbers()):
            device = staged.device_path()
            transport.verify(device)
            if mounts.has_failed(staged):
                raise RefusedError(f"the mount of {pv} at {staged.path} is dead; delete the pods that use it")
            return state, staged, device
    raise RefusedError(f"{pv} is not staged on this node; waitforattach and mountdevice must come first")


def unstage(file: StateFile, state: VolumeState) -> None:
    """Unmount a volume that has not been cut, and remove its devices."""
    path = Path(state.staging)
    ours = file.transport(state).device_numbers()
    if users := mountinfo.mounts_of(ours, besides=path):
        raise BusyError(f"{state.pv} is still mounted at {users[0].path}; unmount that first")
    flush_and_unmount(path)
    disconnect(file, state)


def flush_and_unmount(path: Path) -> None:
    if mountinfo.id_at(path) is not None:
        mounts.flush(path)
        mounts.unmount(path, is_flushed=True)


def disconnect(file: StateFile, state: VolumeState) -> None:
    """Remove an unmounted volume's devices. Its locator stays until a sweep: kubelet may not resend it."""
    with despite_unwritable_state(state.pv):
        file.transport(state).release()
        file.write(state, phase="released", staging="", restage=False)


@contextmanager
def despite_unwritable_state(pv: str) -> Iterator[None]:
    """Let a pod leave all the same. The old state does no harm, and a sweep follows the detach."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        log.warning("cannot record that %s is unmounted: %s", pv, describe(error))


def _mounted_at_staging(state: VolumeState, devices: set[int]) -> Mount | None:
    mounted = mountinfo.mount_at(Path(state.staging)) if state.staging else None
    return mounted if mounted and mounted.device in devices else None
