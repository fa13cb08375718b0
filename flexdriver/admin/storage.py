"""What only the controller can see: the storage."""

from collections.abc import Iterator

from msgspec import Struct

from flexdriver import __version__
from flexdriver.admin.operation import Operation, OperationContext
from flexdriver.admin.volumes import VolumeRow, list_volumes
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


class StorageReport(Struct, frozen=True):
    version: str
    drivers: dict[str, Storage]
    findings: list[Finding] = []
    """The controller's own: what it has refused or stopped."""


class InspectStorage(Operation[StorageReport], frozen=True):
    NAME = "survey"

    check: bool = False
    """Also look at each storage's settings."""

    def run(self, context: OperationContext) -> StorageReport:
        types = {backend.driver: backend.type for backend in context.config.all_backends()}
        drivers = {
            driver: self._inspect(driver, types[driver], each) for driver, each in context.attachers.items()
        }
        return StorageReport(__version__, drivers, list(_own_findings(context)))

    def _inspect(self, driver: str, kind: str, attacher: Attacher) -> Storage:
        try:
            findings = attacher.backend.check() if self.check else []
            volumes = {row.name: row for row in list_volumes(driver, attacher)}
        except Exception as error:
            return Storage(attacher.ports.backend, kind, error=describe(error))
        return Storage(attacher.ports.backend, kind, volumes, findings=findings)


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
