"""The kernel's loop devices, as the loop backend and the loop transport both see them."""

import errno
import fcntl
import os
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from flexdriver._util.deadline import attempts
from flexdriver._util.files import opened
from flexdriver.errors import RefusedError

# An offset merely past the end is no fence: on Linux 6.1 fsync still succeeds, and the file grows.
FENCE_OFFSET = 2**63 - 1
MAX_HOST = 43  # What a label's 63 bytes leave.

_CONTROL = Path("/dev/loop-control")
_DISCARD_SECONDS = 1
_CLR_FD, _SET_STATUS64, _GET_STATUS64, _SET_CAPACITY, _CONFIGURE = 0x4C01, 0x4C04, 0x4C05, 0x4C07, 0x4C0A
_CTL_ADD, _CTL_REMOVE = 0x4C80, 0x4C81
_INFO = struct.Struct("=5Q4I64s112x")  # struct loop_info64
_OFFSET_FIELD = slice(24, 32)
_GONE = (errno.ENOENT, errno.ENXIO, errno.ENODEV)
# Far above what losetup hands out, and drawn at random, so that a path seldom changes its meaning.
_NUMBERS = range(10_000, 1_000_000)


class LoopDevice(Struct, frozen=True):
    number: int
    file: tuple[int, int]
    """st_dev and st_ino of the image."""
    label: str
    fenced: bool

    @property
    def path(self) -> Path:
        return _path(self.number)

    @property
    def host(self) -> str | None:
        """The host that it was made for; None if flexdriver did not make it."""
        prefix, _, rest = self.label.partition(":")
        return rest.partition(":")[2] if prefix == "fd" else None


def label(volume_id: str, host: str) -> str:
    """Return the name under which the kernel remembers whose device this is."""
    return f"fd:{volume_id}:{host}"


def inspect(number: int) -> LoopDevice | None:
    """Ask a device what it is. None if it is not in use, or not in this /dev."""
    with _unless_gone(), opened(_path(number)) as descriptor:
        return _describe(number, _status(descriptor))
    return None


def scan() -> list[LoopDevice]:
    numbers = [int(name[4:]) for name in os.listdir("/sys/block") if name.startswith("loop")]
    bound = (number for number in numbers if os.path.exists(f"/sys/block/loop{number}/loop"))
    return [device for number in bound if (device := inspect(number))]


def require() -> None:
    """Raise unless this process may make loop devices."""
    try:
        os.close(os.open(_CONTROL, os.O_RDONLY))
    except OSError as error:
        raise RefusedError(
            f"no loop devices: cannot open {_CONTROL} ({error.strerror}); as root, run `modprobe loop`, "
            "and give a container privilege and the host's /dev"
        ) from None


def create(image: int, name: str) -> None:
    """Make a new device for an open image. It appears with its label or not at all."""
    info = _INFO.pack(*[0] * 9, name.encode())
    require()
    with opened(_CONTROL) as control:
        while True:
            with suppress(FileExistsError):
                number = fcntl.ioctl(control, _CTL_ADD, random.choice(_NUMBERS))
                break
    try:
        with opened(_path(number), os.O_RDWR) as descriptor:
            fcntl.ioctl(descriptor, _CONFIGURE, struct.pack("=II", image, 0) + info + bytes(64))
    except OSError as error:
        discard(number)
        raise RefusedError(
            f"cannot set up {_path(number)} ({error.strerror}); loop needs Linux 5.8 and the host's own /dev"
        ) from None


def fence(device: LoopDevice) -> None:
    """Fail every later read and write. The kernel first waits for those that are in flight."""
    with _unless_gone(), opened(device.path) as descriptor:
        status = _status(descriptor)
        if _describe(device.number, status) == device:  # Not if the number has a new owner.
            status[_OFFSET_FIELD] = struct.pack("=Q", FENCE_OFFSET)
            fcntl.ioctl(descriptor, _SET_STATUS64, bytes(status))


def free(device: LoopDevice) -> None:
    """Let go of a fenced device's image: now, or when its last user closes it."""
    with _unless_gone(), opened(device.path) as descriptor:
        now = _describe(device.number, _status(descriptor))
        if not (now.fenced and now.label == device.label):
            return
        fcntl.ioctl(descriptor, _CLR_FD)
    discard(device.number)


def discard(number: int) -> None:
    """Remove a freed device's node, unless it is mounted or stays open.

    The kernel refuses while anything has it open, as udev and every scan do for a moment.
    """
    with suppress(OSError), opened(_CONTROL) as control:
        for _ in attempts(_DISCARD_SECONDS, pause=0.005):
            with suppress(OSError):
                fcntl.ioctl(control, _CTL_REMOVE, number)
                return
            os.close(os.open(_path(number), os.O_RDONLY | os.O_EXCL))  # Raises if it is mounted, or gone.


def refresh_size(device: LoopDevice) -> None:
    with opened(device.path) as descriptor:
        fcntl.ioctl(descriptor, _SET_CAPACITY)


def _path(number: int) -> Path:
    return Path(f"/dev/loop{number}")


def _status(descriptor: int) -> bytearray:
    status = bytearray(_INFO.size)
    fcntl.ioctl(descriptor, _GET_STATUS64, status)
    return status


def _describe(number: int, status: bytearray) -> LoopDevice:
    device, inode, _, offset, *_, name = _INFO.unpack(status)
    return LoopDevice(number, (device, inode), os.fsdecode(name.partition(b"\0")[0]), offset == FENCE_OFFSET)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise
