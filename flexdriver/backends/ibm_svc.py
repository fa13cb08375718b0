"""IBM Storage Virtualize: SAN Volume Controller, FlashSystem and Storwize."""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from flexdriver.backends import ibm_protection
from flexdriver.backends.array_luns import (
    LunNumbers,
    access_by,
    already_mapped,
    held_elsewhere,
    not_held,
    with_login,
)
from flexdriver.backends.array_names import Names
from flexdriver.backends.base import Access, Backend, Context, Holder, Host, NewVolume, Node, Snapshot, Volume
from flexdriver.backends.ibm_svc_api import NAME_EXISTS, NO_SUCH_OBJECT, SvcApi, tolerating
from flexdriver.backends.ibm_svc_hosts import SvcHosts, SvcSettings
from flexdriver.backends.ibm_svc_snapshots import SvcSnapshots
from flexdriver.backends.ibm_svc_volumes import SvcVolumes
from flexdriver.errors import AbsentError, BusyError, InputError, RefusedError
from flexdriver.findings import Finding
from flexdriver.locator import Locator
from flexdriver.units import MIB, round_up

_MAX_LABEL = 63
_NOT_MAPPED = "5842"
_SCAFFOLD_MINUTES = 5  # The array removes the snapshot behind a clone even if this process dies.
_PROVISIONING: dict[str, dict[str, bool]] = {
    "pool": {},
    "thin": {"thin": True},
    "compressed": {"compressed": True},
}


class _Protection(Struct):
    vdisk_protection_enabled: str = ""
    vdisk_protection_time: str = ""


class SvcBackend(Backend[SvcSettings]):
    """The array reuses its object numbers, so commands go by name and identity by UID."""

    Settings = SvcSettings
    parameters = frozenset({"pool", "provisioning"})
    lacks = frozenset({"alias"})

    def __init__(self, context: Context, settings: SvcSettings) -> None:
        super().__init__(context, settings)
        self._api = SvcApi(context, settings.url, settings)
        self._volumes = SvcVolumes(self._api, context)
        self._hosts = SvcHosts(self._api, context.name, settings)
        self._snapshots = SvcSnapshots(self._api)
        self._names = Names(context, _MAX_LABEL)
        self._luns = LunNumbers(context)

    # Volumes

    def find(self, name: str) -> Volume:
        if name in self.context.adopted:
            return self._names.find(name, self._volumes.disks())
        try:
            label = self._names.label(name)
        except InputError:  # No volume can have that name.
            return self._names.find(name, [])
        return self._names.find(name, self._volumes.disks(filtervalue=f"name={label}"))

    def volumes(self) -> list[Volume]:
        return self._names.ours(row.disk for row in self._volumes.our_rows())

    def create(self, new: NewVolume) -> Volume:
        flags = self._placement(new)
        try:
            volume = self.find(new.name)
        except AbsentError:
            flags["name"] = self._names.new_label(new.name)
            with tolerating(NAME_EXISTS):
                if new.source:
                    self._clone(new.source, new.name, flags)
                else:
                    self._api.run("mkvolume", **flags, **_size(round_up(new.size, MIB)))
            volume = self.find(new.name)
        if isinstance(new.source, Volume):
            self._snapshots.remove(self._names.label(new.name, kind="t"))
        return self.grow(volume, new.size) if new.source else volume

    def delete(self, volume: Volume) -> None:
        with suppress(AbsentError):
            if holders := self.holders(volume):
                raise held_elsewhere(volume, holders)
            self._api.run("rmvolume", self._volumes.disk(volume).label)

    def grow(self, volume: Volume, size: int) -> Volume:
        # The command takes the increase, so two that overlap would both count.
        with self._luns.lock(volume):
            disk = self._volumes.disk(volume)
            if disk.size < size:
                self._api.run("expandvdisksize", disk.label, **_size(round_up(size, MIB) - disk.size))
                disk = self._volumes.disk(volume)
        return disk.as_volume(volume.name)

    def adopt(self, reference: str, name: str) -> Volume:
        disks = self._volumes.disks()
        if not any(disk.is_called(reference) for disk in disks):
            with suppress(AbsentError):  # An earlier call has renamed it.
                return self._names.find(name, disks)
        disk = self._names.to_adopt(reference, name, disks)
        if self._names.name_of(disk) != name:
            self._api.run("chvdisk", disk.label, name=self._names.new_label(name))
        return self.find(name)

    # Snapshots

    def snapshots(self) -> list[Snapshot]:
        sources = {volume.details["label"]: volume for volume in self.volumes()}
        found = []
        for row in self._snapshots.rows():
            if names := self._names.parse(row.snapshot_name, kind="s"):
                # The array does not say how large a snapshot is. Its volume is at least as large.
                source = sources.get(row.volume_name, Volume("", "", 0))
                found.append(Snapshot(names[0], row.snapshot_name, source.name, source.size))
        return found

    def create_snapshot(self, volume: Volume, name: str) -> Snapshot:
        self._snapshots.take(self._names.label(name, kind="s"), self._volumes.disk(volume).label)
        for snapshot in self.snapshots():
            if snapshot.name == name:
                return snapshot
        raise BusyError(
            f"the array is still deleting an earlier snapshot {name}; wait, or choose another name"
        )

    def delete_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshots.remove(snapshot.id)

    # Hosts

    def host(self, node: Node) -> Host:
        return self._hosts.find(node)

    def holders(self, volume: Volume) -> list[Holder]:
        return _holders([row.host_name for row in self._volumes.mappings(volume)])

    def all_holders(self) -> dict[str, list[Holder]]:
        names: dict[str, list[str]] = {}
        for row in self._volumes.all_mappings():
            names.setdefault(row.uid, []).append(row.name)
        return {volume.name: _holders(names.get(volume.id, [])) for volume in self.volumes()}

    def held_by(self, host: Host) -> dict[str, Locator]:
        luns: dict[str, dict[str, int]] = {}
        for row in self._volumes.mappings_to(host):
            luns.setdefault(row.uid, {})[row.io_group] = row.lun
        ours = self.volumes() if luns else []
        return {each.name: self._locator(each, host, luns[each.id]) for each in ours if each.id in luns}

    def map(self, volume: Volume, host: Host) -> None:
        with self._luns.lock(host):
            if already_mapped(volume, host, self.holders(volume)):
                return
            self._hosts.check_is_the_node(host)
            taken = {row.lun for row in self._volumes.mappings_to(host)}
            # Without `force`, the array itself refuses a second host.
            lun = self._luns.choose(host, taken)
            self._api.run("mkvdiskhostmap", volume.details["label"], host=host.name, scsi=lun)

    def access(self, volume: Volume, host: Host) -> Access:
        luns = {row.io_group: row.lun for row in self._volumes.mappings(volume) if row.host_name == host.id}
        if not luns:
            raise not_held(volume, host)
        return access_by(self._locator(volume, host, luns), self.context)

    def unmap(self, volume: Volume, host: Host) -> None:
        with self._luns.lock(host), suppress(AbsentError):
            rows = [row for row in self._volumes.mappings(volume) if row.host_name == host.id]
            if not rows:
                return
            if cluster := rows[0].host_cluster_name:
                raise RefusedError(
                    f"the volume {volume.name} is mapped to the whole host cluster {cluster}; once no "
                    "member uses it, remove that mapping with rmvolumehostclustermap"
                )
            self._luns.freed(host, {row.lun for row in rows})
            with tolerating(_NOT_MAPPED):
                self._api.run("rmvdiskhostmap", rows[0].name, host=host.name)

    def check(self) -> list[Finding]:
        self._api.login.check()
        subject, findings = f"backend {self.context.name}", []
        system = self._api.one(_Protection, "lssystem")
        pools = {
            self.settings.pool,
            *(row.mdisk_grp_name for row in self._volumes.our_rows() if self._names.name_of(row.disk)),
        }
        for name in sorted(pools - {"", "many"}):
            pool = None
            with tolerating(*NO_SUCH_OBJECT):
                pool = self._api.one(_Protection, "lsmdiskgrp", name)
            if not pool:
                findings.append(
                    Finding("error", subject, f"the array has no pool {name!r}", "correct pool in the config")
                )
            # Older firmware has no setting for each pool.
            elif system.vdisk_protection_enabled == "yes" and pool.vdisk_protection_enabled != "no":
                message = (
                    f"volume protection is on for the pool {name}: every drain and failover waits until "
                    f"the volume has been idle for {system.vdisk_protection_time} minutes"
                )
                findings.append(Finding("error", subject, message, ibm_protection.REMEDY))
        return findings

    def _locator(self, volume: Volume, host: Host, luns: dict[str, int]) -> Locator:
        ports = self._hosts.ports(host, luns)
        if self.settings.transport == "fc":  # Its locator has room for one number.
            ports = [port for port in ports if luns[port.io_group] == luns[ports[0].io_group]]
        numbers = [luns[port.io_group] for port in ports]
        where: dict[str, Any] = {
            "portal": [port.portal for port in ports if port.portal],
            "target": [port.target for port in ports],
            "lun": numbers if len(set(numbers)) > 1 else numbers[0],
        }
        locator = Locator.of(self.settings.transport, f"naa.{volume.id.lower()}", volume.size, **where)
        return with_login(locator, self.settings)

    def _placement(self, new: NewVolume) -> dict[str, Any]:
        self.check_parameters(new.parameters)
        pool = new.parameters.get("pool") or self.settings.pool
        # A colon would ask for a mirror across two pools, and the value reaches a command line.
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9._ -]{0,62}", pool):
            raise InputError(f"{pool[:80]!r} is not a pool's name; set pool in the class or the config")
        provisioning = new.parameters.get("provisioning", "pool")
        if provisioning not in _PROVISIONING:
            raise InputError(f"provisioning: {provisioning[:40]!r} is unknown; use pool, thin or compressed")
        return {"pool": pool, **_PROVISIONING[provisioning]}

    def _clone(self, source: Volume | Snapshot, name: str, flags: dict[str, Any]) -> None:
        label = source.id
        if isinstance(source, Volume):  # The array clones snapshots only.
            label = self._names.label(name, kind="t")
            self._snapshots.remove(label)  # One that an interrupted call left may be of another volume.
            self._snapshots.take(label, self._volumes.disk(source).label, retentionminutes=_SCAFFOLD_MINUTES)
        self._api.run("mkvolume", **flags, **self._snapshots.clone_flags(label))


def _size(size: int) -> dict[str, Any]:
    return {"size": size, "unit": "b"}


def _holders(names: list[str]) -> list[Holder]:
    return [Holder(name, name) for name in dict.fromkeys(names)]
