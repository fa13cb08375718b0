"""Making, checking and growing ext4 and xfs."""

import logging
import os
import re
import struct
from pathlib import Path

from flexdriver.errors import DriverError, RefusedError
from flexdriver.node import probe
from flexdriver.node.mountinfo import Mount
from flexdriver.protocol import Options
from flexdriver.tools import ToolError, run

GROW_SECONDS = 600

# s_blocks_count_lo, s_log_block_size, s_feature_incompat and s_blocks_count_hi
_EXT4_SIZE = struct.Struct("<4xI16xI68xI236xI")
_EXT4_64BIT = 0x80

log = logging.getLogger(__name__)


def is_empty(device: Path, fs_type: str, *, unused: bool) -> bool:
    """Return True if the device is proven empty and False if it holds fs_type. Refuse anything else.

    unused says that whatever is on it is known to be nobody's data.
    """
    found = probe.signature(device)
    if found is None or (found == "xfs" and unused):
        edges = probe.read_edges(device)
        if unused and edges.half_made_xfs:
            return True
        found = found or edges.signature
        if found is None:
            if edges.all_zeros or unused:
                return True
            raise RefusedError(
                f"not formatting {device}: it holds data of an unknown kind, perhaps a damaged file system; "
                "repair it, or run mkfs by hand if it is of no value"
            )
    require_type(device, found, fs_type)
    return False


def require_type(device: Path, found: str, fs_type: str) -> None:
    if found != fs_type:
        raise RefusedError(
            f"{device} holds {found}, not {fs_type}, and was left as it is; check the PV's fsType and volume"
        )


def make(device: Path, options: Options) -> None:
    """Format a device that is proven empty."""
    log.info("formatting %s as %s for %s", device, options.fs_type, options.pv)
    if probe.signature(device) == "xfs" and probe.read_edges(device).half_made_xfs:
        run("wipefs", "--all", "--types", "xfs", device)
    run(f"mkfs.{options.fs_type}", "-q", *options.mkfs_options, device, timeout=None)


def check(device: Path, fs_type: str) -> None:
    """Make the repairs that need no person, on an unmounted device. xfs makes its own as it mounts."""
    if fs_type != "ext4":
        return
    try:
        result = run("e2fsck", "-p", device, timeout=None, accept=(0, 1, 2, 3))
    except ToolError as error:
        raise RefusedError(
            f"the file system on {device} was not mounted, as it needs a person: take a snapshot, then run "
            f"e2fsck by hand ({error})"
        ) from None
    if result.returncode:
        log.warning("e2fsck repaired %s: %s", device, result.stdout.strip())


def grow(device: Path, mounted: Mount) -> None:
    """Make a file system fill its device. It is grown mounted, which the journal makes safe to interrupt."""
    if mounted.fs_type == "xfs":
        run("xfs_growfs", "-d", mounted.path, timeout=GROW_SECONDS)
    elif _ext4_size(device) < probe.size_of(device):  # Asked at every mount, and seldom so.
        run("resize2fs", device, timeout=GROW_SECONDS)


def size_of(device: Path, mounted: Mount) -> int:
    """Return the bytes that a file system spans, its own overhead included."""
    if mounted.fs_type == "ext4":
        return _ext4_size(device)
    report = run("xfs_growfs", "-n", mounted.path).stdout
    match = re.search(r"^data\s+=\s+bsize=(\d+)\s+blocks=(\d+)", report, re.MULTILINE)
    if not match:
        raise DriverError(f"cannot read the size of the file system on {device}")
    return int(match[1]) * int(match[2])


def _ext4_size(device: Path) -> int:
    """Read the superblock, which the kernel keeps in the device's cache for as long as it is mounted."""
    with device.open("rb", buffering=0) as file:
        low, shift, features, high = _EXT4_SIZE.unpack(os.pread(file.fileno(), _EXT4_SIZE.size, 1024))
    blocks: int = low + (high << 32 if features & _EXT4_64BIT else 0)
    return blocks << int(10 + shift)
