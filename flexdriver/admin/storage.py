"""What only the controller can see: the storage."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from flexdriver import __version__
from flexdriver.admin.operation import Operation, OperationContext
from flexdriver.admin.volumes import VolumeRow, list_volumes
from flexdriver.config import BackendConfig, ClusterConfig
from flexdriver.control.attacher import Attacher
from flexdriver.errors import DriverError, describe
from flexdriver.findings import Finding

BACKEND_REMEDY = "mend the backend's settings or credentials; new credentials need no restart"


class Storage(Struct, frozen=True):
    backend: str
    type: str
    volumes: dict[str, VolumeRow] = {}
    error: str = ""
    """Why the volumes are unknown."""
    findings: list[Finding] = []
    csi_driver: str = ""
    lacks: list[str] = []


class StorageReport(Struct, frozen=True):
    version: str
    drivers: dict[str, Storage]
    findings: list[Finding] = []
    """The controller's own: what it has refused or stopped."""
    front_ends: tuple[str, ...] = ("flexvolume",)
    namespace: str = "flexdriver"


class InspectStorage(Operation[StorageReport], frozen=True):
    NAME = "survey"

    check: bool = False
    """Also look at each storage's settings."""

    def run(self, context: OperationContext) -> StorageReport:
        cluster = context.config.cluster or ClusterConfig()
        drivers = {
            each.driver: self._inspect(each, context.attachers[each.driver])
            for each in context.config.all_backends()
        }
        findings = list(_own_findings(context))
        return StorageReport(__version__, drivers, findings, cluster.front_ends, cluster.namespace)

    def _inspect(self, backend: BackendConfig, attacher: Attacher) -> Storage:
        known = Storage(
            backend.name, backend.type, csi_driver=backend.csi_driver, lacks=sorted(attacher.backend.lacks)
        )
        try:
            findings = attacher.backend.check() if self.check else []
            volumes = {row.name: row for row in list_volumes(backend.driver, attacher)}
        except Exception as error:
            return replace(known, error=describe(error))
        return replace(known, volumes=volumes, findings=findings)


def _own_findings(context: OperationContext) -> Iterator[Finding]:
    if context.controller is None:
        return
    runtime = context.controller.runtime
    yield from runtime.config_findings
    yield from context.controller.drift.findings()
    for record in runtime.cache.volume_records.values():
        try:
            note = record.note
        except DriverError as error:
            yield Finding("error", "volume records", str(error))
            continue
        holder = runtime.cache.records.get(note.holder)
        if holder and note.is_held_by_namesake(holder.name, holder.status.public_key):
            yield Finding("error", f"volume {note.volume}", *note.namesake_complaint())
