"""volume and snapshot"""

from msgspec import Struct

from flexdriver._util.names import check_name
from flexdriver.admin.operation import Operation, OperationContext
from flexdriver.backends.base import NewVolume, Snapshot, Volume
from flexdriver.control.attacher import Attacher
from flexdriver.control.volumes import Volumes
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

    def run(self, context: OperationContext) -> VolumeRow:
        volumes = Volumes(context.attacher)
        source = volumes.source(self.source) if self.source else None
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

    def run(self, context: OperationContext) -> VolumeRow:
        before = context.attacher.backend.find(check_name(self.name, "volume"))
        # A repeat asks for less than the storage rounded up to.
        if before.size > round_up(self.size, GIB if before.size % GIB == 0 else MIB):
            raise RefusedError(f"the volume {self.name} has {format_size(before.size)}, and never shrinks")
        return _row(context, Volumes(context.attacher).grow(self.name, self.size))


class DeleteVolume(Operation[bool], frozen=True):
    NAME = "volume-delete"

    name: str

    def run(self, context: OperationContext) -> bool:
        driver = context.config.backend(context.backend).driver
        if context.controller and (users := context.controller.runtime.cache.pvs_of(driver, self.name)):
            raise RefusedError(f"the volume {self.name} belongs to the PV {users[0].name}; delete that first")
        return Volumes(context.attacher).delete(self.name)


class ListVolumes(Operation[list[VolumeRow]], frozen=True):
    NAME = "volume-list"

    def run(self, context: OperationContext) -> list[VolumeRow]:
        return [row for driver, attacher in context.chosen.items() for row in list_volumes(driver, attacher)]


class CreateSnapshot(Operation[Snapshot], frozen=True):
    NAME = "snapshot-create"

    volume: str
    name: str

    def run(self, context: OperationContext) -> Snapshot:
        driver = context.config.backend(context.backend).driver
        pvs = context.controller.runtime.cache.pvs_of(driver, self.volume) if context.controller else []
        facts = identity.snapshot_facts(context.attacher, pvs)
        return Volumes(context.attacher).create_snapshot(self.volume, self.name, facts)


class ListSnapshots(Operation[list[Snapshot]], frozen=True):
    NAME = "snapshot-list"

    def run(self, context: OperationContext) -> list[Snapshot]:
        return sorted(context.attacher.backend.snapshots(), key=lambda each: each.name)


class DeleteSnapshot(Operation[bool], frozen=True):
    NAME = "snapshot-delete"

    name: str

    def run(self, context: OperationContext) -> bool:
        return Volumes(context.attacher).delete_snapshot(self.name)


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
