"""The names that a Cinder volume gains after it was made: by adoption, and as aliases."""

import re
from contextlib import suppress

from flexdriver.backends.base import Volume
from flexdriver.backends.cinder_api import ADOPTED, ALIAS, INSTALLATION, NAME, UUID, Cinder, Record
from flexdriver.backends.cinder_records import Records
from flexdriver.errors import AbsentError, InputError, RefusedError
from flexdriver.names import digest


class VolumeNames:
    def __init__(self, cinder: Cinder, volumes: Records, installation: str) -> None:
        self._cinder = cinder
        self._volumes = volumes
        self._installation = installation

    def find(self, name: str) -> Record:
        record = self._volumes.find(name) or next(iter(self._aliased(name)), None)
        if not record:
            raise AbsentError(f"Cinder has no volume {name} of the installation {self._installation}")
        return record

    def adopt(self, reference: str, name: str) -> Record:
        record = self._look_up(reference)
        tags = {INSTALLATION: self._installation, NAME: name}
        if any(record.metadata.get(key, value) != value for key, value in tags.items()):
            owner = record.metadata.get(INSTALLATION)
            raise RefusedError(f"the volume {record.label} already belongs to the installation {owner}")
        if (namesake := self._volumes.find(name)) and namesake.id != record.id:
            raise RefusedError(
                f"another volume, {namesake.id}, is already called {name}; choose another name"
            )
        self._cinder.tag(record.id, tags | {ADOPTED: "true"})
        record.metadata |= tags
        return record

    def alias(self, volume: Volume, name: str) -> None:
        if (namesake := self._volumes.find(name)) and namesake.id != volume.id:
            raise RefusedError(
                f"the PV {name} names the volume {volume.name}, but a volume {name} exists too"
            )
        earlier = {record.id for record in self._aliased(name)}
        for id in earlier - {volume.id}:
            self._cinder.untag(id, _alias_key(name))
        if volume.id not in earlier:
            self._cinder.tag(volume.id, {_alias_key(name): name})

    def _aliased(self, name: str) -> list[Record]:
        return self._volumes.search({_alias_key(name): name})

    def _look_up(self, reference: str) -> Record:
        if re.fullmatch(UUID, reference.lower()):
            with suppress(AbsentError):
                return self._cinder.get("volume", reference.lower())
        found = self._cinder.named(reference)
        if not found:
            raise AbsentError(f"the project has no volume with the name or id {reference!r}")
        if len(found) > 1:
            ids = ", ".join(record.id for record in found)
            raise InputError(f"several volumes are named {reference!r}; give one's id: {ids}")
        return found[0]


def _alias_key(name: str) -> str:
    return ALIAS + digest(name, 16)
