"""What only the controller can see: the storage."""

from collections.abc import Iterator

from msgspec import Struct

from flexdriver import __version__
from flexdriver.control.attacher import Attacher
from flexdriver.errors import DriverError
from flexdriver.findings import Finding
from flexdriver.operations import Desk, Operation
from flexdriver.operations.volumes import VolumeRow, list_volumes
from flexdriver.protocol import describe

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


class Survey(Operation[StorageReport], frozen=True):
    NAME = "survey"

    check: bool = False
    """Also look at each storage's settings."""

    def run(self, desk: Desk) -> StorageReport:
        types = {backend.driver: backend.type for backend in desk.config.all_backends()}
        drivers = {
            driver: self._survey(driver, types[driver], each) for driver, each in desk.attachers.items()
        }
        return StorageReport(__version__, drivers, list(_own_findings(desk)))

    def _survey(self, driver: str, kind: str, attacher: Attacher) -> Storage:
        try:
            findings = attacher.backend.check() if self.check else []
            volumes = {row.name: row for row in list_volumes(driver, attacher)}
        except Exception as error:
            return Storage(attacher.site.backend, kind, error=describe(error))
        return Storage(attacher.site.backend, kind, volumes, findings=findings)


def _own_findings(desk: Desk) -> Iterator[Finding]:
    if (runtime := desk.controller) is None:
        return
    yield from runtime.config_findings
    yield from runtime.drift.findings() if runtime.drift else ()
    for record in runtime.view.volume_records.values():
        try:
            note = record.note
        except DriverError as error:
            yield Finding("error", "volume records", str(error))
            continue
        holder = runtime.view.records.get(note.holder)
        if holder and note.is_held_by_namesake(holder.name, holder.status.public_key):
            yield Finding("error", f"volume {note.volume}", *note.namesake_complaint())
