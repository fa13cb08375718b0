"""OpenStack Cinder, for Nova servers and for bare metal."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from flexdriver.backends.base import Access, Backend, Context, Holder, Host, NewVolume, Node, Snapshot, Volume
from flexdriver.backends.cinder_api import (
    NAME,
    SOURCE,
    UUID,
    Attachment,
    Cinder,
    Record,
    State,
    checked,
    field,
    polls,
)
from flexdriver.backends.cinder_iscsi import IscsiAttacher
from flexdriver.backends.cinder_names import VolumeNames
from flexdriver.backends.cinder_nova import NovaAttacher
from flexdriver.backends.cinder_records import Records
from flexdriver.backends.cloud import ZONE_LABEL
from flexdriver.backends.http import HttpSettings, path
from flexdriver.backends.openstack_login import OpenStack
from flexdriver.errors import AbsentError, BusyError, InputError, RefusedError
from flexdriver.findings import Finding
from flexdriver.locator import Locator
from flexdriver.units import GIB, Duration, round_up


class CinderSettings(HttpSettings, frozen=True, kw_only=True):
    cloud: str = ""
    attach: Literal["nova", "iscsi"] = "nova"
    detach_fences: bool = False
    """The operator vouches that deleting an attachment in Cinder ends that host's access."""
    zones: bool = False
    servers: dict[str, Annotated[str, Meta(pattern=rf"^{UUID}\Z")]] = {}
    timeout: Duration = Duration(90)
    """Cinder answers a connect or a disconnect only once its driver has finished."""
    operation_timeout: Duration = Duration(180)
    detach_timeout: Duration = Duration(45)


class _Zone(Struct, rename="camel"):
    zone_name: str


class CinderBackend(Backend[CinderSettings]):
    Settings = CinderSettings
    parameters = frozenset({"type", "availability"})
    settle_time = 60  # Cinder's and Nova's own rpc_response_timeout.

    def __init__(self, context: Context, settings: CinderSettings) -> None:
        super().__init__(context, settings)
        wait, detach_wait = settings.operation_timeout, settings.detach_timeout
        self._cloud = OpenStack(context, settings, settings.cloud)
        self._cinder = Cinder(self._cloud)
        self._volumes = Records(self._cinder, "volume", context, wait, min(wait, self.settle_time))
        self._snapshots = Records(self._cinder, "snapshot", context, wait, min(wait, self.settle_time))
        self._names = VolumeNames(self._cinder, self._volumes, context.installation)
        self._mapped: dict[str, str] = {}
        self._attacher: NovaAttacher | IscsiAttacher
        if settings.attach == "nova":
            self._attacher = NovaAttacher(
                self._cloud, settings.servers, wait, detach_wait, settings.detach_fences
            )
            self.reuses_addresses = self.stale_devices_revive = False  # The hypervisor unplugs devices.
        else:
            self._attacher = IscsiAttacher(self._cinder, wait, detach_wait)
            self.can_fence = settings.detach_fences

    # Volumes

    def find(self, name: str) -> Volume:
        return self._volume(self._names.find(name))

    def volumes(self) -> list[Volume]:
        return [self._volume(record) for record in self._volumes.all()]

    def create(self, new: NewVolume) -> Volume:
        self.check_parameters(new.parameters)
        size = max(new.size, new.source.size if new.source else 0)
        body: dict[str, Any] = {"size": _gibibytes(size)}
        if new.source:
            body["source_volid" if isinstance(new.source, Volume) else "snapshot_id"] = new.source.id
        if volume_type := new.parameters.get("type"):
            body["volume_type"] = volume_type
        if zone := self._zone(new):
            body["availability_zone"] = zone
        return self._volume(self._volumes.create(new.name, body, {}))

    def delete(self, volume: Volume) -> None:
        with suppress(AbsentError):
            if holders := self.holders(volume):
                raise RefusedError(
                    f"the volume {volume.name} is attached to {holders[0].name}; detach it first"
                )
            if taken := [each.name for each in self.snapshots() if each.volume == volume.name]:
                raise RefusedError(
                    f"Cinder keeps the volume {volume.name} while it has snapshots; delete {', '.join(taken)}"
                )
            for nobodys in self._cinder.state(volume.id).attachments:
                if nobodys.status == "reserved" and not nobodys.instance:
                    self._cinder.remove("attachments", nobodys.id)
        self._volumes.delete(volume.id, volume.name)

    def grow(self, volume: Volume, size: int) -> Volume:
        wanted = _gibibytes(size)
        record = self._volumes.settled(volume.id)
        if record.size < wanted:
            body = {"os-extend": {"new_size": wanted}}
            checked(self._cinder.http.request("POST", path("volumes", volume.id, "action"), json=body))
        for _ in polls(self.settings.operation_timeout):
            record = self._cinder.get("volume", volume.id)
            if record.status == "error_extending":
                raise RefusedError(
                    f"Cinder failed to grow the volume {record.label}: {self._cinder.why_failed(record.id)} "
                    "An administrator must reset its state"
                )
            if record.size >= wanted and record.status != "extending":
                return self._volume(record)
        raise BusyError(f"the volume {record.label} has not grown yet; it is {record.status}. Try again")

    def adopt(self, reference: str, name: str) -> Volume:
        return self._volume(self._names.adopt(reference, name))

    def alias(self, volume: Volume, name: str) -> None:
        self._names.alias(volume, name)

    # Snapshots

    def snapshots(self) -> list[Snapshot]:
        return [_snapshot(record) for record in self._snapshots.all()]

    def create_snapshot(self, volume: Volume, name: str) -> Snapshot:
        body = {"volume_id": volume.id, "force": True}  # Here force only means "even if attached".
        return _snapshot(self._snapshots.create(name, body, {SOURCE: volume.name}))

    def delete_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshots.delete(snapshot.id, snapshot.name)

    # Hosts

    def host(self, node: Node) -> Host:
        return self._attacher.host(node)

    def holders(self, volume: Volume) -> list[Holder]:
        return self._holders(self._cinder.state(volume.id))

    def held_by(self, host: Host) -> dict[str, Locator]:
        """A node cuts off what is missing here, so what we mapped is not dropped on a list's word."""
        held = {}
        doubtful = {id for id, holder in self._mapped.copy().items() if holder == host.id}
        for state, holders in self._listed():
            if locator := self._locator(state, holders, host):
                held[state.record.metadata[NAME]] = locator
                doubtful.discard(state.record.id)
            elif state.held_by(host) or state.is_unexplained:
                doubtful.add(state.record.id)
        for id in doubtful:
            with suppress(AbsentError):
                state = self._cinder.state(id)
                if locator := self._locator(state, self._attacher.holders(state), host):
                    held[state.record.metadata.get(NAME, id)] = locator
        return held

    def all_holders(self) -> dict[str, list[Holder]]:
        unknown = [Holder("an unknown host", "an unknown host")]
        return {
            state.record.metadata[NAME]: unknown if state.is_unexplained else holders
            for state, holders in self._listed()
        }

    def map(self, volume: Volume, host: Host) -> None:
        self._attacher.map(volume.id, host)
        self._mapped[volume.id] = host.id

    def access(self, volume: Volume, host: Host) -> Access:
        state = self._cinder.state(volume.id)
        if not any(holder.id == host.id for holder in self._holders(state)):
            raise RefusedError(f"the volume {volume.name} is not attached to {host.name}")
        access = self._attacher.access(state, host)
        return replace(access, locator=replace(access.locator, keep=state.record.came_with_data))

    def unmap(self, volume: Volume, host: Host) -> None:
        with suppress(AbsentError):
            self._attacher.unmap(volume.id, host)
        if self._mapped.get(volume.id) == host.id:
            self._mapped.pop(volume.id, None)

    # Machines

    def is_off(self, host: Host) -> bool:
        return self._attacher.is_off(host)

    def power_off(self, host: Host) -> None:
        self._attacher.power_off(host)

    def check(self) -> list[Finding]:
        self._cloud.login.check()
        self._attacher.check()
        subject = f"backend {self.context.name}"
        findings = [
            Finding(
                "error",
                f"volume {record.metadata[NAME]}",
                f"its status in Cinder is {record.status}: {self._cinder.why_failed(record.id)}",
                "have the cloud's administrator repair it and reset its state",
            )
            for record in self._volumes.all()
            if record.status.startswith("error")
        ]
        if not self.can_fence:
            message = "a detach is not trusted as a fence, so a dead node keeps its volumes until proven off"
            remedy = (
                "set detach_fences = true if Cinder's driver revokes access, as LIO does and tgt does not"
            )
            findings.append(Finding("warning", subject, message, remedy))
        if not self.settings.zones and len(zones := self._zones()) > 1:
            message = f"Cinder has the zones {', '.join(zones)}, and volumes are made without regard to them"
            remedy = "set zones = true, unless every node can reach the volumes of every zone"
            findings.append(Finding("warning", subject, message, remedy))
        return findings

    def _holders(self, state: State) -> list[Holder]:
        if state.is_unexplained:  # Its two reads may have straddled a change.
            state = self._cinder.state(state.record.id)
        if state.is_unexplained:
            raise state.unexplained()
        return self._attacher.holders(state)

    def _locator(self, state: State, holders: list[Holder], host: Host) -> Locator | None:
        holds = any(holder.id == host.id for holder in holders)
        return self._attacher.locator(state, host) if holds else None

    def _listed(self) -> list[tuple[State, list[Holder]]]:
        by_volume: dict[str, list[Attachment]] = {}
        for attachment in self._cinder.attachments():
            by_volume.setdefault(attachment.volume_id, []).append(attachment)
        states = [State.of(record, by_volume.get(record.id, [])) for record in self._volumes.all()]
        return list(zip(states, self._attacher.holders_of(states), strict=True))

    def _zone(self, new: NewVolume) -> str | None:
        chosen = new.parameters.get("availability")
        needed = new.topology.get(ZONE_LABEL) if self.settings.zones else None
        if chosen and needed and chosen != needed:
            raise InputError(
                f"the class asks for the zone {chosen} and the pod's node is in {needed}; "
                "drop the parameter availability, or limit the class with allowedTopologies"
            )
        return chosen or needed

    def _zones(self) -> list[str]:
        reply = self._cinder.http.request("GET", "os-availability-zone")
        return sorted(zone.zone_name for zone in field(reply, "availabilityZoneInfo", list[_Zone]))

    def _volume(self, record: Record) -> Volume:
        zone = record.availability_zone if self.settings.zones else None
        return Volume(record.metadata[NAME], record.id, record.size * GIB, {ZONE_LABEL: zone} if zone else {})


def _snapshot(record: Record) -> Snapshot:
    return Snapshot(record.metadata[NAME], record.id, record.metadata.get(SOURCE, ""), record.size * GIB)


def _gibibytes(size: int) -> int:
    return round_up(size, GIB) // GIB
