"""What is wrong with the files in this machine's state_dir."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from flexdriver.errors import DriverError
from flexdriver.findings import Finding
from flexdriver.node.latest import read_locator
from flexdriver.node.state import state_files
from flexdriver.notes import read_note


def state_findings(state_dir: Path) -> Iterator[Finding]:
    with suppress(FileNotFoundError, PermissionError):
        room = os.statvfs(state_dir)
        is_full = not room.f_bfree or (room.f_files and not room.f_ffree)
        if is_full or room.f_flag & os.ST_RDONLY:
            message = f"{state_dir} is {'full' if is_full else 'read-only'}, so no volume can be mounted here"
            yield Finding("error", "state_dir", message, "make it writable; mounted volumes are not affected")
    for read in _readers(state_dir):
        try:
            with suppress(FileNotFoundError, PermissionError):
                read()
        except DriverError as error:
            message, _, remedy = str(error).rpartition("; ")
            yield Finding("error", "state_dir", message, remedy)


def _readers(state_dir: Path) -> Iterator[Callable[[], object]]:
    yield from (file.read for file in state_files(state_dir))
    yield from (partial(read_locator, path) for path in state_dir.glob("node/locators/*/*.locator"))
    yield from (partial(read_note, path) for path in state_dir.glob("control/*/notes-v1/*.json"))
