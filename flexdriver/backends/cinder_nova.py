"""Cinder volumes on Nova servers. Only a detach that Nova has finished counts as one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from msgspec import Struct

from flexdriver.backends.base import Access, Holder, Host, Node
from flexdriver.backends.cinder_api import (
    SERVER,
    UUID,
    Cinder,
    Record,
    State,
    checked,
    field,
    is_absent,
    polls,
    reason,
    refuse_others,
    server_holder,
)
from flexdriver.backends.http import Http, Reply, path
from flexdriver.backends.openstack_login import OpenStack
from flexdriver.errors import AbsentError, BusyError, DriverError, InputError, RefusedError
from flexdriver.locator import Locator
from flexdriver.units import GIB

_SHUT_DOWN = 4  # Nova's power state.
_HYPERVISOR_DOWN = (
    "If its hypervisor is down, Nova can neither detach from the server nor stop it: an administrator must "
    "power the hypervisor off, force its compute service down and evacuate the server"
)


class _Server(Struct, rename={"task": "OS-EXT-STS:task_state", "power": "OS-EXT-STS:power_state"}):
    status: str
    task: str | None = None
    power: int = 0

    @property
    def is_off(self) -> bool:
        """A paused or suspended server wakes with its writes, and a task may be starting this one."""
        stopped = self.status in ("SHUTOFF", "SHELVED") and self.power == _SHUT_DOWN
        return (stopped or self.status == "SHELVED_OFFLOADED") and not self.task


class _Named(Struct):
    id: str
    name: str


class _Disk(Struct, rename="camel"):
    volume_id: str


class NovaAttacher:
    def __init__(
        self, cloud: OpenStack, servers: Mapping[str, str], wait: float, detach_wait: float, fences: bool
    ) -> None:
        self._cloud = cloud
        self._cinder = Cinder(cloud)
        self._servers = servers
        self._wait = wait
        self._detach_wait = detach_wait
        self._cinder_fences = fences

    @property
    def _nova(self) -> Http:
        return self._cloud.service("Nova")

    def host(self, node: Node) -> Host:
        if node.name in self._servers:
            return Host(self._servers[node.name], node.name, node)
        if match := re.fullmatch(f"openstack://[^/]*/({UUID})", node.provider_id.lower()):
            return Host(match[1], node.name, node)
        # Nova takes the name as a regular expression, and dots are all that a node's name adds to one.
        reply = self._nova.request("GET", "servers", params={"name": f"^{node.name.replace('.', '[.]')}$"})
        found = [
            each for each in field(reply, "servers", list[_Named]) if each.name.lower() == node.name.lower()
        ]
        remedy = "give the Node a providerID, or put its server's id in the backend's `servers` table"
        if not found:
            raise AbsentError(f"Nova has no server named {node.name}; {remedy}")
        if len(found) > 1:
            raise InputError(f"Nova has {len(found)} servers named {node.name}; {remedy}")
        return Host(found[0].id, node.name, node)

    def holders(self, state: State) -> list[Holder]:
        return self.holders_of([state])[0]

    def holders_of(self, states: list[State]) -> list[list[Holder]]:
        """Cinder's records can be edited by hand, so Nova is asked about the servers that we attached to."""
        disks_of, found = cache(self._disks), []
        for state in states:
            holders = state.holders()
            for server in state.record.tagged(SERVER).keys() - {holder.id for holder in holders}:
                if state.record.id in (disks_of(server) or ()):
                    holders.append(server_holder(state.record, server))
            found.append(holders)
        return found

    def locator(self, state: State, host: Host) -> Locator | None:
        return Locator("virtio", state.record.id, state.record.size * GIB)

    def access(self, state: State, host: Host) -> Access:
        if not _is_attached(state, host):
            raise BusyError(f"the volume {state.record.label} is {state.record.status}; try again")
        return Access(Locator("virtio", state.record.id, state.record.size * GIB))

    def map(self, volume_id: str, host: Host) -> None:
        asked = False
        for _ in polls(self._wait):
            state = self._cinder.state(volume_id)
            holders = self.holders(state)
            refuse_others(state.record, holders, host)
            if _is_attached(state, host) and volume_id in (self._disks(host.id) or ()):
                # Nova has just said that these lack it: they were deleted, or it was detached by hand.
                for earlier in state.record.tagged(SERVER).keys() - {host.id}:
                    self._forget(state.record, earlier)
                return
            if holders or state.is_unexplained:
                continue
            if not asked:
                asked = self._ask_to_attach(state.record, host)
            elif volume_id not in (self._disks(host.id) or ()):
                raise RefusedError(
                    f"Nova accepted the volume {state.record.label} for {host.name} and then gave up; "
                    f"`openstack server event list {host.id}` and the log of nova-compute say why"
                )
        if state.is_unexplained:
            raise state.unexplained()
        raise BusyError(
            f"the volume {state.record.label} is {state.record.status}, and Nova has not attached it to "
            f"{host.name} within {self._wait:g} s; try again, or detach it and attach it anew"
        )

    def unmap(self, volume_id: str, host: Host) -> None:
        refusal, ever_in_nova = "", False
        for _ in polls(self._detach_wait):
            state = self._cinder.state(volume_id)
            disks = self._disks(host.id)
            in_nova = volume_id in (disks or ())
            ever_in_nova |= in_nova
            if not (in_nova or state.held_by(host) or state.is_unexplained):
                self._forget(state.record, host.id)
                return
            if in_nova and state.held_by(host) and state.record.status not in ("attaching", "detaching"):
                refusal = self._ask_to_detach(state.record, host)
        if state.is_unexplained:
            raise state.unexplained()
        if ever_in_nova:
            raise self._stuck(state, host, refusal)
        self._delete_leftovers(state, host, server_exists=disks is not None)

    def is_off(self, host: Host) -> bool:
        """A server that Nova has lost may run on, on a hypervisor that was cut off when it was deleted."""
        server = self._server(host)
        return bool(server and server.is_off)

    def power_off(self, host: Host) -> None:
        """Nova asks the guest first, and cuts the power after its shutdown_timeout."""
        target = path("servers", host.id, "action")
        reply = self._nova.request("POST", target, json={"os-stop": None}, repeatable=True)
        if reply.status != 409:
            checked(reply)
        elif not ((server := self._server(host)) and (server.is_off or server.task == "powering-off")):
            raise RefusedError(f"Nova will not stop {host.name}: {reason(reply)}")

    def check(self) -> None:
        field(self._nova.request("GET", "servers", params={"limit": 1}), "servers", list[_Named])

    def _server(self, host: Host) -> _Server | None:
        reply = self._nova.request("GET", path("servers", host.id))
        return None if is_absent(reply) else field(reply, "server", _Server)

    def _disks(self, server: str) -> list[str] | None:
        """Return the ids of a server's volumes, or None if Nova has no such server."""
        reply = self._nova.request("GET", path("servers", server, "os-volume_attachments"))
        if is_absent(reply):
            return None
        return [disk.volume_id for disk in field(reply, "volumeAttachments", list[_Disk])]

    def _ask_to_attach(self, record: Record, host: Host) -> bool:
        self._cinder.tag(record.id, {SERVER + host.id: host.name})
        target = path("servers", host.id, "os-volume_attachments")
        body = {"volumeAttachment": {"volumeId": record.id}}
        reply = self._nova.request("POST", target, json=body, repeatable=True)
        if reply.ok:
            return True
        # Nova refuses a repetition of a request that it has accepted.
        if reply.status == 400 and record.id in (self._disks(host.id) or ()):
            return True
        if reply.status < 500:
            with suppress(DriverError):
                self._cinder.untag(record.id, SERVER + host.id)
        raise _attach_error(reply, record, host)

    def _ask_to_detach(self, record: Record, host: Host) -> str:
        """Return Nova's reason if it declines for now."""
        target = path("servers", host.id, "os-volume_attachments", record.id)
        reply = self._nova.request("DELETE", target, repeatable=True)
        if reply.status == 400 or is_absent(reply):
            return reason(reply)
        if reply.status == 409:
            said = f"Nova cannot detach {record.label} from {host.name}: {reason(reply)}"
            raise BusyError(
                f"{said} {_HYPERVISOR_DOWN}" if "unavailable" in said else _with_unlock(said, host)
            )
        checked(reply)
        return ""

    def _stuck(self, state: State, host: Host, refusal: str) -> DriverError:
        record = state.record
        if not state.held_by(host):
            return RefusedError(
                f"the volume {record.label} was detached in Cinder's records only: Nova still has it on "
                f"{host.name}, which can write. Have an administrator run "
                f"`openstack volume set --state in-use --attached {record.id}`, then run "
                f"`openstack server remove volume {host.id} {record.id}`"
            )
        if refusal:
            return BusyError(f"Nova will not detach {record.label} from {host.name}: {refusal}")
        return BusyError(
            f"Nova has not detached {record.label} from {host.name} within {self._detach_wait:g} s; it is "
            f"{record.status}. A hung guest never lets go of a disk: `openstack server stop {host.id}` "
            f"frees it. {_HYPERVISOR_DOWN}"
        )

    def _delete_leftovers(self, state: State, host: Host, *, server_exists: bool) -> None:
        """Remove attachments that Nova has disowned for a whole detach_timeout."""
        for attachment in state.held_by(host):
            if not (server_exists or self._cinder_fences or attachment.status == "reserved"):
                raise RefusedError(
                    f"the volume {state.record.label} is attached to {host.name}, a server that Nova does "
                    "not know, so nothing proves that it has stopped. Once that is certain, run "
                    f"`openstack volume attachment delete {attachment.id}`"
                )
            self._cinder.remove("attachments", attachment.id)
        if self._cinder.state(state.record.id).held_by(host):
            raise BusyError(f"Cinder still lists {state.record.label} on {host.name}; try again")
        self._forget(state.record, host.id)

    def _forget(self, record: Record, server: str) -> None:
        if SERVER + server in record.metadata:
            with suppress(DriverError):  # A tag that stays costs one request to Nova per look.
                self._cinder.untag(record.id, SERVER + server)


def _is_attached(state: State, host: Host) -> bool:
    finished = any(each.status == "attached" for each in state.held_by(host))
    return finished and state.record.status not in ("attaching", "detaching")


def _attach_error(reply: Reply, record: Record, host: Host) -> DriverError:
    said = f"Nova will not attach {record.label} to {host.name}: {reason(reply)}"
    if reply.status == 400 and "availability_zone" in said:
        return RefusedError(
            f"{said} Run the pod in the zone {record.availability_zone}; with zones = true in the backend's "
            "config, new volumes are made in their pod's zone and keep it there"
        )
    if reply.status == 403 and "disk devices" in said:
        return RefusedError(f"{said} Move some pods with volumes to another node")
    if reply.status == 409:
        return BusyError(_with_unlock(said, host))
    return RefusedError(said) if reply.status == 400 or is_absent(reply) else reply.error()


def _with_unlock(said: str, host: Host) -> str:
    return f"{said}; run `openstack server unlock {host.id}`" if "locked" in said else said
