"""Files that remember which LUN numbers and device names a machine has used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from flexdriver._util.files import write_atomically

T = TypeVar("T")

log = logging.getLogger(__name__)


@contextmanager
def remembered(file: Path, kind: type[T]) -> Iterator[T]:
    """Yield the file's contents, and save them afterwards. The caller holds a lock.

    A history is only a precaution, so one that is lost starts again empty.
    """
    try:
        history = msgspec.json.decode(file.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        history = kind()
    yield history
    try:
        write_atomically(file, msgspec.json.encode(history))
    except OSError as error:  # A master's full disk must not stop a failover.
        log.warning("cannot save %s: %s", file, error.strerror)
