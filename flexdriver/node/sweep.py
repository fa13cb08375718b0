"""Cuts off and removes the devices of volumes that this machine no longer holds."""

import logging
import threading
from contextlib import ExitStack
from pathlib import Path

from flexdriver.errors import BusyError, DriverError
from flexdriver.locator import Locator
from flexdriver.node import logins, mountinfo, mounts, ubiquity
from flexdriver.node.state import StateFile, VolumeState, state_files
from flexdriver.protocol import describe

LOCK_SECONDS = 45

log = logging.getLogger(__name__)


def sweep(state_dir: Path, backend: str, listed: list[Locator]) -> None:
    """Cut off each of a backend's volumes that is not listed, even if it is in use.

    Raise unless every cut is sure. What cannot be removed yet is left for the agent, or the next call-out.
    """
    disks = {locator.disk for locator in listed}
    failures: list[str] = []

    def sweep_one(file: StateFile) -> None:
        try:
            _sweep_one(file, disks)
        except Exception as error:
            failures.append(f"{file.path.stem}: {describe(error)}")

    threads = [
        threading.Thread(target=sweep_one, args=(file,), daemon=True)
        for file in state_files(state_dir, backend)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    try:
        ubiquity.sweep(state_dir, backend, listed)
    except Exception as error:
        failures.append(f"Ubiquity's mounts: {describe(error)}")
    logins.forget_others(state_dir, backend, disks)
    if failures:
        raise DriverError(f"cannot cut off stale devices on this node: {'; '.join(sorted(failures))}")


def _sweep_one(file: StateFile, disks: set[str]) -> None:
    def stale() -> VolumeState | None:
        state = file.read()
        return state if state and Locator.parse(state.locator).disk not in disks else None

    if not (state := stale()):
        return
    with ExitStack() as held:
        try:
            held.enter_context(file.lock(seconds=0.5))
        except BusyError:
            # The lock's holder may be waiting for the very I/O that the cut will fail.
            file.transport(state).cut_off()
            held.enter_context(file.lock(LOCK_SECONDS))
        if state := stale():
            finish_if_unused(file, cut(file, state))


def cut(file: StateFile, state: VolumeState) -> VolumeState:
    """Fail a volume's I/O for good, and make its saved locator unusable. Hold its lock."""
    if state.phase == "cut":
        return state
    file.transport(state).cut_off()
    if state.phase == "connected":
        log.warning("cut off %s, which this node no longer holds", state.pv)
    return file.write(state, phase="cut")


def remove(file: StateFile, state: VolumeState) -> None:
    """Remove the staging mount and the devices of a volume that was cut. Hold its lock."""
    transport = file.transport(state)
    staged = mountinfo.mount_at(Path(state.staging)) if state.staging else None
    if staged and staged.device in transport.device_numbers():
        mounts.unmount_dead(staged)
    transport.remove()


def finish_if_unused(file: StateFile, state: VolumeState) -> None:
    """Remove and forget a volume that was cut, unless something still uses it. Hold its lock."""
    try:
        # A pod's mount waits for kubelet. Without it, a restarted container would write to the root disk.
        if not mountinfo.mounts_of(file.transport(state).device_numbers(), besides=Path(state.staging)):
            remove(file, state)
            file.delete()
    except BusyError as error:
        log.debug("%s is still in use: %s", state.pv, error)
    except (DriverError, OSError) as error:
        log.warning("cannot yet remove what is left of %s: %s", state.pv, describe(error))


def attached(state_dir: Path) -> list[str]:
    """Return the PVs that have devices on this machine."""
    states = [(file, file.read()) for file in state_files(state_dir)]
    return sorted({state.pv for file, state in states if state and file.transport(state).device_numbers()})
