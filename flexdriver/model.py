"""What a front end tells the core: which volume, and how to mount it."""

from msgspec import Struct

FILE_SYSTEMS = ("ext4", "xfs")


class _Identified(Struct, frozen=True, kw_only=True):
    wwn: str = ""
    """Where the PV states one, as Ubiquity's do, a volume with another is refused."""


class VolumeRef(_Identified, frozen=True):
    pv: str
    volume: str
    """Its name on the storage. Two PVs may name one volume."""


class MountSpec(VolumeRef, frozen=True):
    fs_type: str = "ext4"
    read_only: bool = False
    mount_options: str = ""
    """As typed: the value of mount's -o."""
    mkfs_options: tuple[str, ...] = ()
