"""Remembers the volumes that targetd shows only while they are exported.

vol_list leaves out the origin of an LVM snapshot that is not thin. Such a volume can still be exported
by name, so with this memory it can go to another node after its detach.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from flexdriver._util.files import write_atomically
from flexdriver._util.names import digest
from flexdriver.backends.arrays.names import Disk
from flexdriver.backends.base import Context
from flexdriver.errors import RefusedError

WHY_HIDDEN = "it hides a volume that has an LVM snapshot, until that is removed with lvremove"
IF_DAMAGED = "remove its volume's LVM snapshot or, if that volume is gone, delete the file"

log = logging.getLogger(__name__)


class HiddenVolumes:
    def __init__(self, context: Context, pool: str) -> None:
        self._folder = context.state_dir / "hidden" / context.name / digest(pool, 16)
        self._unsaved: dict[str, Disk | None] = {}
        """By label, the changes that the folder did not take. A master's bad disk must not stop a fence."""

    def file(self, label: str) -> Path:
        return self._folder / f"{digest(label, 32)}.json"

    def has(self, disk: Disk) -> bool:
        return any(each.label == disk.label for each in self.recall())

    def recall(self) -> list[Disk]:
        saved = {disk.label: disk for _, disk in self._read() if disk}
        return [each for each in (saved | self._unsaved).values() if each]

    def damaged(self) -> list[Path]:
        return [file for file, disk in self._read() if not disk]

    def doubt_absence(self, label: str) -> None:
        if self.file(label) in self.damaged():
            raise RefusedError(
                f"cannot tell whether targetd hides {label}: {self.file(label)} is damaged; {IF_DAMAGED}"
            )

    def remember(self, disks: Iterable[Disk]) -> None:
        for disk in set(disks) - set(self.recall()):
            try:
                write_atomically(self.file(disk.label), msgspec.json.encode(disk))
                self._unsaved.pop(disk.label, None)
            except OSError as error:
                self._unsaved[disk.label] = disk
                log.warning("cannot save %s: %s", self.file(disk.label), error.strerror)

    def forget(self, listed: Iterable[Disk]) -> None:
        labels = {disk.label for disk in listed}
        if damaged := self.damaged():
            for file in set(damaged).intersection(map(self.file, labels)):
                with suppress(OSError):
                    file.unlink()
        for disk in self.recall():
            if disk.label in labels:
                try:
                    self.file(disk.label).unlink(missing_ok=True)
                    self._unsaved.pop(disk.label, None)
                except OSError as error:
                    self._unsaved[disk.label] = None
                    log.warning("cannot remove %s: %s", self.file(disk.label), error.strerror)

    def _read(self) -> Iterator[tuple[Path, Disk | None]]:
        for file in self._folder.glob("[!.]*.json"):
            try:
                yield file, msgspec.json.decode(file.read_bytes(), type=Disk)
            except FileNotFoundError:
                continue
            except msgspec.DecodeError:
                yield file, None
