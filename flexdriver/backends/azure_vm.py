"""One VM's data disks. Azure runs one operation on a VM at a time, and allows few of them."""

import logging
import re
import time
from typing import Literal, NamedTuple

from flexdriver.backends.azure_api import UNMANAGED_REMEDY, Arm, AzureError
from flexdriver.backends.azure_batches import Batches
from flexdriver.backends.azure_models import Disk, Machine, machine_name
from flexdriver.backends.base import Context
from flexdriver.backends.cloud import Slots
from flexdriver.errors import AbsentError, BusyError, DriverError, RefusedError, ThrottledError
from flexdriver.files import locked
from flexdriver.names import digest

_LUNS = [str(lun) for lun in range(64)]
_LUN_MEMORY = 10  # Seconds: enough for the callers of one batch to ask.

log = logging.getLogger(__name__)


class Request(NamedTuple):
    action: Literal["attach", "detach"]
    disk: str
    """Its id, in lower case."""
    name: str
    zones: tuple[str, ...] = ()


Failures = dict[Request, Exception]


class Vm:
    def __init__(self, context: Context, arm: Arm, id: str) -> None:
        self.id = id
        self.name = machine_name(id)
        self._unsettled: set[str] = set()
        """Disks that it may be able to write to, whatever their managedBy says."""
        self._is_changing = False
        self._arm = arm
        self._settings = settings = arm.settings
        self._slots = Slots(context, id)
        self._lock_file = context.state_dir / "locks" / f"azure-{digest(id, 32)}.lock"
        self._luns: dict[tuple[str, str], tuple[int, float]] = {}
        patience = settings.operation_timeout * 2
        self._changes = Batches[Request, None](self.name, self._apply, settings.batch_window, patience)
        self._reads = Batches[None, Machine | None](self.name, self._read_for_all, 0, patience)

    @property
    def is_unsettled(self) -> bool:
        return bool(self._unsettled)

    def read(self) -> Machine | None:
        """Read afresh. Callers that wait together share one request."""
        return self._reads.submit(None)

    def submit(self, request: Request) -> None:
        self._changes.submit(request)

    def may_hold(self, disk_id: str) -> bool:
        """Say whether a change of ours to this disk is under way, or has failed half-way."""
        if disk_id not in self._unsettled:
            return False
        if self._is_changing:
            return True
        machine = self.read()
        if machine and machine.entry(disk_id):
            return True
        if not self._is_changing:
            self._unsettled.discard(disk_id)
        return False

    def lun_of(self, disk: Disk, name: str) -> int:
        """Return where a disk that was just read is attached."""
        lun, until = self._luns.get(_ownership(disk), (0, 0))
        if disk.properties.owned_since and time.monotonic() < until:
            return lun
        machine = self.read()
        entry = machine and machine.entry(disk.id.lower())
        state = machine.state_of(disk.id.lower()) if machine else "absent"
        if not entry or state != "attached":
            raise BusyError(f"the attachment of {name} to {self.name} is {state}")
        return entry.lun

    def is_off(self) -> bool:
        machine = self.read()
        if not machine:
            return True
        view = machine.properties.instance_view
        # A hibernated VM keeps its unwritten pages, and writes them when it wakes.
        stopped = any(each.code in ("PowerState/stopped", "PowerState/deallocated") for each in view.statuses)
        return stopped and not view.says("HibernationState/Hibernated")

    def power_off(self) -> None:
        """This does not wait its turn: it is the cure for a detach that hangs."""
        if not self.is_off():
            self._arm.change("POST", f"{self.id}/powerOff", skipShutdown="true")

    def _read_for_all(self, _: list[None]) -> dict[None, Machine | None]:
        return {None: self._arm.get(self.id, Machine, **{"$expand": "instanceView"})}

    def _apply(self, requests: list[Request]) -> dict[Request, Exception | None]:
        failures: Failures = {}
        # By hand, each call is a process of its own.
        with locked(self._lock_file, self.name, self._settings.operation_timeout):
            self._luns = {}
            # Apart and first, so that a disk that cannot be attached never holds up a fence.
            for action, step in (("detach", self._detach), ("attach", self._attach)):
                group = [each for each in requests if each.action == action]
                try:
                    failures |= step(group) if group else {}
                except DriverError as error:
                    failures |= dict.fromkeys(group, error)
        return {each: failures.get(each) for each in requests}

    def _when_idle(self) -> Machine | None:
        """Give someone else's operation a while to end: ours would cancel it."""
        for _ in self._arm.attempts(self._settings.operation_timeout / 2):
            machine = self.read()
            if not (machine and machine.is_changing):
                break
        return machine

    def _detach(self, requests: list[Request]) -> Failures:
        machine = self._when_idle()
        for request in requests:
            if entry := machine and machine.entry(request.disk):
                self._slots.free(str(entry.lun))
                self._unsettled.add(request.disk)
        left, cause = self._try_detach(requests, machine, {})
        # Azure allows ForceDetach only as a last resort, after an ordinary detach has failed.
        machine = self.read() if left else None
        stuck = [each for each in left if machine and machine.state_of(each.disk) == "detaching"]
        if stuck and self._settings.force_detach:
            log.warning("forcing %s off %s: %s", ", ".join(each.name for each in stuck), self.name, cause)
            still, cause = self._try_detach(stuck, machine, {"detachOption": "ForceDetach"})
            left = [each for each in left if each not in stuck] + still
        self._unsettled -= {each.disk for each in requests if each not in left}
        # A detach that hangs is BusyError, which lets failover stop the VM.
        hangs = stuck and not isinstance(cause, ThrottledError)
        kind = BusyError if hangs or not cause else type(cause)
        reason = cause or "Azure still lists it there; try again, or stop the VM"
        return {each: kind(f"{self.name} may still write to {each.name}: {reason}") for each in left}

    def _try_detach(
        self, requests: list[Request], machine: Machine | None, options: dict[str, str]
    ) -> tuple[list[Request], DriverError | None]:
        """Return those that either the VM or the disk itself still shows as attached, and why."""
        cause = None
        if listed := [each for each in requests if machine and machine.entry(each.disk)]:
            try:
                self._post("dataDisksToDetach", [{"diskId": each.disk, **options} for each in listed])
            except DriverError as error:
                cause = error
            machine = self.read()
        left = [each for each in requests if machine and machine.entry(each.disk)]
        # managedBy clears a little later, even when the VM has been deleted.
        owned = [each for each in requests if each not in left]
        for _ in self._arm.attempts(self._settings.operation_timeout / 4):
            owned = [each for each in owned if self._owns(each)]
            if not owned:
                break
        return left + owned, cause

    def _owns(self, request: Request) -> bool:
        disk = self._arm.get(request.disk, Disk)
        return disk is not None and self.id in disk.machines

    def _attach(self, requests: list[Request]) -> Failures:
        machine = self._when_idle()
        if not machine:
            raise AbsentError(f"Azure has no VM {self.id}; check the Node's spec.providerID")
        if machine.properties.storage_profile.os_disk.vhd:
            raise RefusedError(
                f"{self.name} has unmanaged disks and takes no managed one; {UNMANAGED_REMEDY}"
            )
        # Azure would take no notice of a disk that the VM lists already.
        if broken := [each for each in requests if machine.state_of(each.disk) in ("failed", "detaching")]:
            self._detach(broken)
            machine = self.read() or machine
        failures = self._misplaced(requests, machine)
        wanted = [each for each in requests if each not in failures and not machine.entry(each.disk)]
        failures |= self._send_attach(wanted, machine)
        return self._confirm(requests, failures)

    def _misplaced(self, requests: list[Request], machine: Machine) -> Failures:
        where = f"zone {machine.zones[0]}" if machine.zones else "no zone"
        return {
            each: RefusedError(
                f"{each.name} is in zone {each.zones[0]} and {self.name} is in {where}; "
                "a disk attaches only in its own zone: give the PV a node affinity"
            )
            for each in requests
            if each.zones and each.zones[0] not in machine.zones
        }

    def _send_attach(self, wanted: list[Request], machine: Machine) -> Failures:
        failures: Failures = {}
        in_use = {str(each.lun) for each in machine.data_disks}
        luns: dict[Request, int] = {}
        for request in wanted:
            if lun := self._slots.take(_LUNS, in_use):
                luns[request] = int(lun)
                in_use.add(lun)
            else:
                failures[request] = RefusedError(f"{self.name} has too many disks: all 64 LUNs are in use")
        while luns:
            # With no host cache, a write that was acknowledged is on the disk when the VM dies.
            disks = [{"diskId": each.disk, "lun": lun, "caching": "None"} for each, lun in luns.items()]
            self._unsettled |= {each.disk for each in luns}
            try:
                self._post("dataDisksToAttach", disks)
                break
            except DriverError as error:
                blamed = _blamed(error, list(luns), machine)
                failures |= dict.fromkeys(blamed, error)
                luns = {each: lun for each, lun in luns.items() if each not in blamed}
        return failures

    def _confirm(self, requests: list[Request], failures: Failures) -> Failures:
        """Judge each disk by what Azure shows now, whatever the operation said."""
        # The disks first: a LUN that is read afterwards is then no older than the disk's ownership.
        disks = {each: self._arm.get(each.disk, Disk) for each in requests}
        machine = self.read()
        confirmed: Failures = {}
        for request, disk in disks.items():
            state = machine.state_of(request.disk) if machine else "absent"
            entry = machine and machine.entry(request.disk)
            owned = disk is not None and self.id in disk.machines
            if owned or not entry:
                self._unsettled.discard(request.disk)
            if disk and entry and owned and state == "attached":
                self._luns[_ownership(disk)] = (entry.lun, time.monotonic() + _LUN_MEMORY)
            else:
                unfinished = BusyError(
                    f"the attachment of {request.name} to {self.name} is {state}; try again"
                )
                confirmed[request] = failures.get(request, unfinished)
        return confirmed

    def _post(self, key: str, disks: object) -> None:
        self._is_changing = True
        try:
            self._arm.change("POST", f"{self.id}/attachDetachDataDisks", {key: disks})
        finally:
            self._is_changing = False


def _ownership(disk: Disk) -> tuple[str, str]:
    """This changes whenever the disk is attached anew, and so whenever its LUN can have."""
    return disk.id.lower(), disk.properties.owned_since


def _blamed(error: DriverError, batch: list[Request], machine: Machine) -> list[Request]:
    """Azure refuses a batch as a whole. Return the requests that it objects to."""
    if not isinstance(error, AzureError):
        return batch
    text = str(error).lower()
    if limit := re.search(r"maximum number of data disks.* is (\d+)", text):
        return batch[max(0, int(limit[1]) - len(machine.data_disks)) :] or batch
    words = set(re.findall(r"[\w-]+", text))
    return [each for each in batch if each.disk.rpartition("/")[2] in words] or batch
