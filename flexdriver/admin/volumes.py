"""volume and snapshot"""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict

from flexdriver.admin.operation import Operation, OperationContext
from flexdriver.backends.base import NewVolume, Snapshot, Volume
from flexdriver.control.attacher import Attacher
from flexdriver.control.volumes import SnapshotFacts, Volumes
from flexdriver.controller.provisioning import identity
from flexdriver.errors import InputError, RefusedError
from flexdriver.units import GIB, MIB, format_size, round_up


class VolumeRow(Struct, frozen=True):
    backend: str
    driver: str
    name: str
    id: str
    size: int
    holders: list[str] = []
    """Nodes where they are known, else the storage's own names for its hosts."""
    topology: dict[str, str] = {}


class CreateVolume(Operation[VolumeRow], frozen=True):
    NAME = "volume-create"

    name: str
    size: int | None = None
    source: str | None = None
    parameters: dict[str, str] = {}
    topology: dict[str, str] = {}
    namespace: str = ""

    def run(self, context: OperationContext) -> VolumeRow:
        reference = self.source
        if reference and "/" in reference and not reference.startswith(("volume/", "snapshot/")):
            context, name = context.locate(reference, self.namespace)
            reference = f"volume/{name}"
        volumes = Volumes(context.attacher)
        source = volumes.source(reference) if reference else None
        size = self.size or (source.size if source else None)
        if size is None:
            raise InputError("give --size, or --from to copy a volume or a snapshot")
        return _row(
            context, volumes.create(NewVolume(self.name, size, self.parameters, self.topology, source))
        )


class AdoptVolume(Operation[VolumeRow], frozen=True):
    NAME = "volume-adopt"

    reference: str
    name: str

    def run(self, context: OperationContext) -> VolumeRow:
        return _row(context, Volumes(context.attacher).adopt(self.reference, self.name))


class ExpandVolume(Operation[VolumeRow], frozen=True):
    NAME = "volume-expand"

    name: str
    size: int
    namespace: str = ""

    def run(self, context: OperationContext) -> VolumeRow:
        context, name = context.locate(self.name, self.namespace)
        before = context.attacher.backend.find(name)
        # A repeat asks for less than the storage rounded up to.
        if before.size > round_up(self.size, GIB if before.size % GIB == 0 else MIB):
            raise RefusedError(f"the volume {name} has {format_size(before.size)}, and never shrinks")
        return _row(context, Volumes(context.attacher).grow(name, self.size))


class DeleteVolume(Operation[bool], frozen=True):
    NAME = "volume-delete"

    name: str
    namespace: str = ""

    def run(self, context: OperationContext) -> bool:
        # A bare name never means a claim here: a repeat must find that the volume has gone.
        context, name = context.locate(self.name, self.namespace if "/" in self.name else "")
        if context.controller and (users := context.controller.runtime.cache.pvs_of(context.driver, name)):
            raise RefusedError(f"the volume {name} belongs to the PV {users[0].name}; delete that first")
        return Volumes(context.attacher).delete(name)


class ListVolumes(Operation[list[VolumeRow]], frozen=True):
    NAME = "volume-list"

    def run(self, context: OperationContext) -> list[VolumeRow]:
        return [row for driver, attacher in context.chosen.items() for row in list_volumes(driver, attacher)]


class SnapshotRow(Snapshot, frozen=True):
    backend: str = ""
    time: datetime | None = None
    claim: str | None = None
    """Both are unknown for a snapshot that an earlier release took."""


class CreateSnapshot(Operation[SnapshotRow], frozen=True):
    NAME = "snapshot-create"

    volume: str
    name: str
    namespace: str = ""

    def run(self, context: OperationContext) -> SnapshotRow:
        context, volume = context.locate(self.volume, self.namespace)
        pvs = context.controller.runtime.cache.pvs_of(context.driver, volume) if context.controller else []
        volumes = Volumes(context.attacher)
        snapshot = volumes.create_snapshot(volume, self.name, identity.snapshot_facts(context.attacher, pvs))
        return _snapshot_row(context.attacher, snapshot, volumes.facts_of(snapshot))


class ListSnapshots(Operation[list[SnapshotRow]], frozen=True):
    NAME = "snapshot-list"

    def run(self, context: OperationContext) -> list[SnapshotRow]:
        able = [each for each in context.chosen.values() if "snapshot" not in each.backend.lacks]
        return [
            _snapshot_row(attacher, *each)
            for attacher in able or context.chosen.values()
            for each in Volumes(attacher).snapshots()
        ]


class DeleteSnapshot(Operation[bool], frozen=True):
    NAME = "snapshot-delete"

    name: str

    def run(self, context: OperationContext) -> bool:
        return Volumes(context.attacher).delete_snapshot(self.name)


def _snapshot_row(attacher: Attacher, snapshot: Snapshot, facts: SnapshotFacts) -> SnapshotRow:
    return SnapshotRow(
        **asdict(snapshot), backend=attacher.ports.backend, time=facts.time, claim=facts.claim or None
    )


def list_volumes(driver: str, attacher: Attacher) -> list[VolumeRow]:
    ports, holders = attacher.ports, attacher.holder_cache.take()
    rows = []
    for volume in sorted(attacher.backend.volumes(), key=lambda each: each.name):
        names = [ports.node_of_host(each.id) or each.name for each in holders.get(volume.name, [])]
        rows.append(
            VolumeRow(ports.backend, driver, volume.name, volume.id, volume.size, names, volume.topology)
        )
    return rows


def _row(context: OperationContext, volume: Volume) -> VolumeRow:
    backend = context.config.backend(context.backend)
    return VolumeRow(
        backend.name, backend.driver, volume.name, volume.id, volume.size, topology=volume.topology
    )
