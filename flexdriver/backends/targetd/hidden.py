"""Remembers the volumes that targetd shows only while they are exported.

vol_list leaves out the origin of an LVM snapshot that is not thin. Such a volume can still be exported
by name, so with this memory it can go to another node after its detach.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from flexdriver._util.files import write_atomically
from flexdriver._util.names import digest
from flexdriver.backends.arrays.names import Disk
from flexdriver.backends.base import Context

WHY_HIDDEN = "it hides a volume that has an LVM snapshot, until that is removed with lvremove"

log = logging.getLogger(__name__)


class HiddenVolumes:
    def __init__(self, context: Context, pool: str) -> None:
        self._folder = context.state_dir / "hidden" / context.name / digest(pool, 16)
        self._unsaved: dict[str, Disk | None] = {}
        """By label, the changes that the folder did not take. A master's bad disk must not stop a fence."""

    def file(self, disk: Disk) -> Path:
        return self._folder / f"{digest(disk.label, 32)}.json"

    def has(self, disk: Disk) -> bool:
        return any(each.label == disk.label for each in self.recall())

    def recall(self) -> list[Disk]:
        saved = {}
        for file in self._folder.glob("[!.]*.json"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                disk = msgspec.json.decode(file.read_bytes(), type=Disk)
                saved[disk.label] = disk
        return [each for each in (saved | self._unsaved).values() if each]

    def remember(self, disks: Iterable[Disk]) -> None:
        for disk in set(disks) - set(self.recall()):
            try:
                write_atomically(self.file(disk), msgspec.json.encode(disk))
                self._unsaved.pop(disk.label, None)
            except OSError as error:
                self._unsaved[disk.label] = disk
                log.warning("cannot save %s: %s", self.file(disk), error.strerror)

    def forget(self, listed: Iterable[Disk]) -> None:
        labels = {disk.label for disk in listed}
        for disk in self.recall():
            if disk.label in labels:
                try:
                    self.file(disk).unlink(missing_ok=True)
                    self._unsaved.pop(disk.label, None)
                except OSError as error:
                    self._unsaved[disk.label] = None
                    log.warning("cannot remove %s: %s", self.file(disk), error.strerror)
