"""The call-outs that kubelet makes."""

import logging
from pathlib import Path

from flexdriver.config import BackendConfig, Config
from flexdriver.errors import DriverError, RefusedError
from flexdriver.node import filesystem, fs_options, mountinfo, mounts, ubiquity
from flexdriver.node import staging as stages
from flexdriver.node.connect import clear_dead_mounts, connect, given_locator
from flexdriver.node.state import StateFile, VolumeState, readable_states
from flexdriver.protocol import Options, describe
from flexdriver.units import MIB, format_size

UNMOUNT_LOCK_SECONDS = 20

# A file system leaves out a last block group that is too small to be of use.
_UNUSABLE_TAIL = 32 * MIB

log = logging.getLogger(__name__)


def wait_for_attach(config: Config, backend: BackendConfig, device: str, options: Options) -> Path:
    fs_options.check(options)
    locator = given_locator(config, device)
    file = StateFile.of(config.state_dir, backend.name, options.pv)
    with file.lock():
        stages.expect_restaging(file)
        return connect(file, options, locator or ubiquity.listed_locator(file, options))[1]


def mount_device(
    config: Config, backend: BackendConfig, staging: Path, device: str, options: Options
) -> None:
    fs_options.check(options)
    locator = given_locator(config, device)
    file = StateFile.of(config.state_dir, backend.name, options.pv)
    with file.lock():
        state = file.read()
        try:
            if state and state.phase == "connected" and device.startswith("/"):
                path = Path(device)
                file.transport(state).verify(path)
            else:
                state, path = connect(file, options, locator or ubiquity.listed_locator(file, options))
            stages.stage(file, state, path, mountinfo.canonical(staging), options)
        except Exception:
            _release_if_unmounted(file)
            raise


def _release_if_unmounted(file: StateFile) -> None:
    """Clean up after a failed mountdevice, since no unmountdevice will follow it."""
    try:
        state = file.read()
        if not state or state.phase != "connected":
            return
        if not mountinfo.mounts_of(file.transport(state).device_numbers()):
            stages.release(file, state)
    except (DriverError, OSError) as error:
        log.warning("leaving the device of %s for the next sweep: %s", file.path.stem, describe(error))


def mount(config: Config, backend: BackendConfig, target: Path, options: Options) -> None:
    target = mountinfo.canonical(target)
    read_only = stages.wants_read_only(options)
    file = StateFile.of(config.state_dir, backend.name, options.pv)
    if staging := ubiquity.skipped_staging(file, target, options):
        mount_device(config, backend, staging, "", options)
    with file.lock():
        if (state := file.read()) and state.restage and state.phase == "connected":
            state, device = connect(file, options, None)
            stages.stage(file, state, device, Path(state.staging), options)
        stages.expect_restaging(file)
        state, staged, device = stages.find_staged(file, options.pv)
        if str(target) == staged.path:
            raise RefusedError(f"{target} is where {options.pv} is staged; give the pod's own folder")
        ubiquity.drop_link(target)
        clear_dead_mounts(target, device, file.transport(state).device_numbers())
        if staged.read_only and not read_only:
            # The first pod's claim decided how it was staged.
            if mountinfo.mounts_of({staged.device}, besides=Path(staged.path)):
                staged = stages.admit_writer(device, staged)
            else:
                state = file.write(state, restage=True)
                stages.stage(file, state, device, Path(staged.path), options)
                staged = stages.find_staged(file, options.pv)[1]
        mounts.bind(staged, target, read_only=read_only)


def unmount(config: Config, target: Path) -> None:
    target = mountinfo.canonical(target)
    ubiquity.unmount(config, target)
    mounts.unmount(target)


def unmount_device(config: Config, staging: Path) -> None:
    staging = mountinfo.canonical(staging)
    for file, state in readable_states(config.state_dir):
        if state.staging == str(staging):
            with file.lock(UNMOUNT_LOCK_SECONDS):
                _unstage(file, file.read(), staging)
    # With a broken config the state may not be found. The sweep that follows detach removes the device.
    stages.flush_and_unmount(staging)


def _unstage(file: StateFile, state: VolumeState | None, staging: Path) -> None:
    if not state or state.staging != str(staging):
        return
    if state.phase == "cut":
        from flexdriver.node.sweep import finish_if_unused

        finish_if_unused(file, state)
    else:
        stages.unstage(file, state)


def expand(
    config: Config, backend: BackendConfig, options: Options, device: str, path: Path, size: int
) -> None:
    """Grow a staged volume's device and file system to at least size, once the storage has grown.

    kubelet's device and path are passed over: the first is a hint, and the second may be read-only.
    """
    file = StateFile.of(config.state_dir, backend.name, options.pv)
    with file.lock():
        state, staged, verified = stages.find_staged(file, options.pv)
        file.transport(state).grow(size)
        if filesystem.size_of(verified, staged) >= size:
            return
        if staged.read_only:
            raise RefusedError(f"{options.pv} is mounted read-only; it grows when a pod mounts it read-write")
        filesystem.grow(verified, staged)
        reached = filesystem.size_of(verified, staged)
        if reached < size - _UNUSABLE_TAIL:
            raise DriverError(
                f"the file system of {options.pv} has {format_size(reached)}, not {format_size(size)}"
            )
