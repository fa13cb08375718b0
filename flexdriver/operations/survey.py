"""What only the controller can see: the storage."""

from msgspec import Struct

from flexdriver import __version__
from flexdriver.control.attacher import Attacher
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


class Survey(Operation[StorageReport], frozen=True):
    NAME = "survey"

    check: bool = False
    """Also look at each storage's settings."""

    def run(self, desk: Desk) -> StorageReport:
        types = {backend.driver: backend.type for backend in desk.config.all_backends()}
        drivers = {
            driver: self._survey(driver, types[driver], each) for driver, each in desk.attachers.items()
        }
        return StorageReport(__version__, drivers)

    def _survey(self, driver: str, kind: str, attacher: Attacher) -> Storage:
        try:
            findings = attacher.backend.check() if self.check else []
            volumes = {row.name: row for row in list_volumes(driver, attacher)}
        except Exception as error:
            return Storage(attacher.site.backend, kind, error=describe(error))
        return Storage(attacher.site.backend, kind, volumes, findings=findings)
