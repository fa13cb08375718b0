"""Locks and state files that survive a kill at any instruction."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flexdriver.deadline import attempts
from flexdriver.errors import BusyError
from flexdriver.names import shorten

_MAX_STEM = 200  # Leaves room for suffixes within a file name's 255 bytes.


def file_for(folder: Path, name: str, suffix: str) -> Path:
    """Return the file in folder that belongs to a checked name, however long that is."""
    return folder / f"{shorten(name, _MAX_STEM)}{suffix}"


@contextmanager
def locked(path: Path, what: str, seconds: float = 60, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock that excludes other threads and processes, and dies with its holder."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "ab") as file:
        for _ in attempts(seconds, pause=0.02):
            with suppress(BlockingIOError):
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
        else:
            raise BusyError(f"another operation on {what} has not ended within {seconds:g} s; try again")
        yield


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a root-only file so that a power cut leaves the old contents or the new.

    Writers of one path must hold a lock: they share the temporary file.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the creation, renaming and removal of files in folder durable."""
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        os.fsync(descriptor)


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield a short name for path, because a Unix socket's address holds only 107 bytes."""
    with opened(path.parent, os.O_RDONLY | os.O_DIRECTORY) as folder:
        yield f"/proc/self/fd/{folder}/{path.name}"


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
