"""Turns the parts of a request into the core's terms. What is wrong is an InputError that names the field."""

from typing import TypeVar

from flexdriver._util.names import check_name
from flexdriver.csi import messages as m
from flexdriver.csi.contexts import LOCATOR
from flexdriver.errors import InputError
from flexdriver.locator import Locator
from flexdriver.model import MountSpec, check_file_system, mkfs_options_in, printable_option

T = TypeVar("T")


def required(value: T | None, field: str) -> T:
    if not value:
        raise InputError(f"the request has no {field}")
    return value


def volume_name(volume_id: str) -> str:
    return check_name(required(volume_id, "volume_id"), "volume")


def mount_spec(
    volume_id: str, capability: m.VolumeCapability | None, context: list[m.Pair], read_only: bool = False
) -> MountSpec:
    name, capability = volume_name(volume_id), required(capability, "volume_capability")
    if (capability.block is None) == (capability.mount is None):
        raise InputError("a volume_capability must have either block or mount")
    mode = required(capability.access_mode, "access_mode in its volume_capability").value
    if mode not in set(m.Mode):
        raise InputError(
            "a volume serves one node, so its access mode must be ReadWriteOnce or ReadWriteOncePod"
        )
    mount, attributes = capability.mount or m.MountVolume(), m.as_dict(context)
    flags = ",".join(filter(None, [*mount.mount_flags, attributes.get("mountOptions")]))
    return MountSpec(
        pv=name,
        volume=name,
        wwn=attributes.get("Wwn", ""),
        fs_type=check_file_system(mount.fs_type),
        read_only=read_only or mode == m.Mode.READER_ONLY,
        mount_options=printable_option({"mountOptions": flags}, "mountOptions"),
        mkfs_options=mkfs_options_in(attributes),
        block=capability.block is not None,
        single_pod=mode == m.Mode.SINGLE_WRITER,
    )


def locator_in(publish_context: list[m.Pair]) -> Locator | None:
    text = m.as_dict(publish_context).get(LOCATOR)
    return Locator.parse(text) if text else None
