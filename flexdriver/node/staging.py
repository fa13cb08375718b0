"""A volume's one mount on the node, which pods' mounts are bound to. Callers hold the volume's lock."""

import logging
from contextlib import suppress
from pathlib import Path

from flexdriver.errors import BusyError, DriverError, RefusedError
from flexdriver.locator import Locator
from flexdriver.node import filesystem, fs_options, mountinfo, mounts, probe
from flexdriver.node.connect import clear_dead_mounts
from flexdriver.node.mountinfo import Mount
from flexdriver.node.state import StateFile, VolumeState
from flexdriver.protocol import Options, describe

log = logging.getLogger(__name__)


def wants_read_only(options: Options) -> bool:
    return options.read_only or fs_options.forces_read_only(options)


def stage(file: StateFile, state: VolumeState, device: Path, path: Path, options: Options) -> None:
    """Mount a verified device at path, formatting or checking it first."""
    ours = file.transport(state).device_numbers()
    if state.staging not in ("", str(path)) and _mounted_at_staging(state, {device.stat().st_rdev}):
        raise RefusedError(f"{state.pv} is already staged at {state.staging}; use mount for a second path")
    staged = clear_dead_mounts(path, device, ours)
    if staged:
        filesystem.require_type(device, staged.fs_type, options.fs_type)
    elif found := probe.mounted_type(device):
        # A container still has it: join that mount, which must be neither checked nor formatted.
        filesystem.require_type(device, found, options.fs_type)
    else:
        state = _prepare(file, state, device, options)
    just_made = state.formatting
    file.write(state, staging=str(path), formatting=False, used=True)
    if not staged:
        staged = mounts.mount_file_system(
            device, path, options.fs_type, options.mount_options, read_only=wants_read_only(options)
        )
    if mounts.has_failed(staged):
        mounts.unmount_dead(staged)
        raise BusyError(f"the file system of {state.pv} has failed; delete the pods that still use it")
    if not staged.read_only and not just_made:
        fill_device(device, staged)


def _prepare(file: StateFile, state: VolumeState, device: Path, options: Options) -> VolumeState:
    probe.wait_until_unclaimed(device)
    locator = Locator.parse(state.locator)
    unused = state.formatting or (locator.unused and not state.used)
    if not filesystem.is_empty(device, options.fs_type, unused=unused):
        if not wants_read_only(options):
            filesystem.check(device, options.fs_type)
        return state
    if locator.keep:
        raise RefusedError(
            f"{state.pv} has no file system, and an adopted or cloned volume is never formatted; "
            "check that it is the right volume, or run mkfs by hand"
        )
    if wants_read_only(options):
        raise RefusedError(
            f"{state.pv} has no file system, and a read-only claim cannot make one; mount it read-write once"
        )
    state = file.write(state, formatting=True)
    filesystem.make(device, options)
    return state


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
    release(file, state)


def flush_and_unmount(path: Path) -> None:
    if mountinfo.mount_at(path):
        mounts.flush(path)
        mounts.unmount(path)


def release(file: StateFile, state: VolumeState) -> None:
    """Remove an unmounted volume's devices. Its locator stays until a sweep: kubelet may not resend it."""
    file.transport(state).release()
    with suppress(OSError):  # A full disk must not keep a pod from leaving. The old state does no harm.
        file.write(state, phase="released", staging="")


def _mounted_at_staging(state: VolumeState, devices: set[int]) -> Mount | None:
    mounted = mountinfo.mount_at(Path(state.staging)) if state.staging else None
    return mounted if mounted and mounted.device in devices else None
