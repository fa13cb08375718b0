"""Locks and state files that survive a kill at any instruction."""

import errno
import fcntl
import os
import signal
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from flexdriver._util.deadline import attempts
from flexdriver._util.names import shorten
from flexdriver.errors import BusyError

_MAX_STEM = 200  # Leaves room for suffixes within a file name's 255 bytes.
_UNWRITABLE = {errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EACCES, errno.EPERM}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_FLOCK = struct.Struct("hhqqi0q")  # struct flock: type, whence, start, length, pid.

_one_thread = threading.Lock()


def file_for(folder: Path, name: str, suffix: str) -> Path:
    """Return the file in folder that belongs to a checked name, however long that is."""
    return folder / f"{shorten(name, _MAX_STEM)}{suffix}"


@contextmanager
def locked(path: Path, what: str, seconds: float = 60, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock that excludes other threads and processes, and dies with its holder.

    It needs no writable disk: the lock is a range of bytes of path's folder. The file itself is locked
    too, where it can be made, because the previous release locks nothing else.
    """
    with _if_writable():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = path.parent.resolve() / path.name
    home = next(folder for folder in path.parents if folder.exists())
    with opened(home, _FOLDER) as descriptor:
        for _ in attempts(seconds, pause=0.02):
            with ExitStack() as held:
                try:
                    held.enter_context(_range_locked(descriptor, home, path, shared))
                    held.enter_context(_file_locked(path, shared))
                except BlockingIOError:
                    continue
                yield
                return
    raise BusyError(f"another operation on {what} has not ended within {seconds:g} s; try again")


@contextmanager
def _range_locked(descriptor: int, home: Path, path: Path, shared: bool) -> Iterator[None]:
    """A folder takes only read locks. So take one, then look for a rival's: of two, one sees the other.

    Every holder locks the first of the path's two bytes, and an exclusive one the second too.
    """
    # Each folder from home up, with path's first byte in it. Bytes, as pathlib is slow for this.
    parts = bytes(path).split(b"/")
    (_, own), *above = (
        (b"/".join(parts[:depth]) or b"/", _first_byte(b"/".join(parts[depth:])))
        for depth in range(len(home.parts), 0, -1)
    )
    length = 1 if shared else 2

    def give_way(descriptor: int, first: int) -> None:
        if _lock_range(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first + shared, 1) != fcntl.F_UNLCK:
            raise BlockingIOError

    with _one_thread:  # Or a crowd of threads could give way to each other again and again.
        give_way(descriptor, own)
        _lock_range(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, own, length)
    try:
        give_way(descriptor, own)
        # One who could not make the folder has locked the nearest that there was.
        for folder, first in above:
            with suppress(FileNotFoundError, PermissionError), opened(folder, _FOLDER) as other:
                give_way(other, first)
        yield
    finally:
        _lock_range(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, own, length)


def _first_byte(relative: bytes) -> int:
    """From the path relative to the folder, which a container may see under another name."""
    # Not hashlib, which would load OpenSSL into every call-out. Two paths with one sum only share a lock.
    return zlib.crc32(relative) * 2


def _lock_range(descriptor: int, command: int, kind: int, start: int, length: int) -> int:
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    return int(_FLOCK.unpack(answer)[0])


@contextmanager
def _file_locked(path: Path, shared: bool) -> Iterator[None]:
    with ExitStack() as held:
        for flags in os.O_RDWR | os.O_CREAT, os.O_RDONLY:
            with suppress(FileNotFoundError), _if_writable():
                descriptor = held.enter_context(opened(path, flags))
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                if not os.fstat(descriptor).st_nlink:
                    raise BlockingIOError
                held.callback(_remove_unless_open, path, descriptor)
                break
        yield


def _remove_unless_open(path: Path, descriptor: int) -> None:
    """One who waits with the file open would go on to lock a file that nobody else can find."""
    with suppress(OSError):
        # Only a file's sole user gets a lease. An open then signals it, by default with a fatal SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        path.unlink()
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


@contextmanager
def _if_writable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a root-only file so that a power cut leaves the old contents or the new.

    Writers of one path must hold a lock: they share the temporary file.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the creation, renaming and removal of files in folder durable."""
    with opened(folder, _FOLDER) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from None


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield a short name for path, because a Unix socket's address holds only 107 bytes."""
    with opened(path.parent, _FOLDER) as folder:
        yield f"/proc/self/fd/{folder}/{path.name}"


@contextmanager
def opened(path: Path | bytes, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def raise_file_limit() -> int:
    """Return the new limit. The usual 1,024 are fewer than a lost rack's detaches and probes need."""
    import resource  # Call-outs have no use for it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 65536))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft
