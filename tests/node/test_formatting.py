"""Only what is proven empty is formatted, and only what is sound is mounted."""

import os

import pytest

from flexdriver.node import probe
from flexdriver.units import MIB
from tests.node.machine import sh

JUNK = b"someone's data" * 100
SUPERBLOCK = 1024


def refusal_that_changes_nothing(volume, flags="", access="rw"):
    before = volume.fingerprint()
    message = volume.machine.refusal(*volume.attach(flags).connect().mountdevice(access))
    assert (volume.fingerprint(), volume.machine.mounts()) == (before, [])
    return message


@pytest.mark.parametrize("offset", [0, MIB + 7, -len(JUNK)])
def test_unknown_data_at_either_end_is_not_formatted(machine, offset):
    volume = machine.volume()
    volume.scribble(offset, JUNK)
    assert "data of an unknown kind" in refusal_that_changes_nothing(volume)


@pytest.mark.parametrize("fs_type", ["ext4", "xfs"])
def test_a_new_volume_that_was_not_zeroed_is_formatted(machine, fs_type):
    volume = machine.volume(fs_type=fs_type)
    volume.scribble(0, JUNK)
    volume.attach("&unused=1").connect().stage()
    assert machine.mounts()[0].fs_type == fs_type


def test_a_volume_is_no_longer_unused_once_it_has_been_mounted(machine):
    volume = machine.volume().attach("&unused=1").connect().stage()
    machine.call("unmountdevice", volume.staging)
    volume.detach()
    volume.scribble(SUPERBLOCK, JUNK)
    assert "data of an unknown kind" in refusal_that_changes_nothing(volume, "&unused=1")


@pytest.mark.parametrize(
    ("command", "name"), [(["mkfs.xfs"], "xfs"), (["mkfs.ext3"], "ext3"), (["mkswap"], "swap")]
)
def test_another_signature_is_refused_by_name(machine, command, name):
    volume = machine.volume()
    os.truncate(volume.image, 320 * MIB)
    sh(*command, volume.image)
    assert f"holds {name}, not ext4" in refusal_that_changes_nothing(volume, "&unused=1")


def test_a_partition_table_is_refused_by_name(machine):
    volume = machine.volume()
    partition = bytes([0, 0, 0, 0, 0x83, 0, 0, 0]) + (2048).to_bytes(4, "little") * 2
    volume.scribble(446, partition + bytes(48) + b"\x55\xaa")
    assert "dos partition table" in refusal_that_changes_nothing(volume, "&unused=1")


def test_an_adopted_volume_is_not_formatted_however_empty_it_looks(machine):
    assert "never formatted" in refusal_that_changes_nothing(machine.volume(), "&keep=1")


def test_a_read_only_claim_does_not_format(machine):
    assert "read-only claim" in refusal_that_changes_nothing(machine.volume(), access="ro")


@pytest.mark.parametrize(("dd", "cause"), [("exit 1", "cannot be read"), ("exit 0", "read in full")])
def test_a_disk_that_cannot_be_read_for_the_probe_is_not_formatted(machine, dd, cause):
    volume = machine.volume()
    sh("mkfs.ext4", volume.image)
    machine.shim("blkid", "exit 2")
    machine.shim("dd", dd)
    assert cause in refusal_that_changes_nothing(volume, "&unused=1")


def test_a_disk_that_only_blkid_could_not_read_is_not_formatted(machine):
    volume = machine.volume()
    sh("mkfs.ext4", "-L", "precious", volume.image)
    machine.shim("blkid", 'case "$*" in */dev/*) exit 2;; esac; exec $REAL "$@"')
    volume.attach("&unused=1").connect().stage()
    assert sh("e2label", volume.device) == "precious\n"


@pytest.mark.parametrize(
    ("fs_type", "undo"),
    [
        ("ext4", "head -c 4096 /dev/zero | dd of=$device conv=fsync"),
        ("xfs", r"printf '\1' | dd of=$device bs=1 seek=126 conv=fsync"),
    ],
)
def test_an_interrupted_mkfs_is_started_again(machine, fs_type, undo):
    """Each mkfs is taken back to where it is just before its last write."""
    volume = machine.volume(fs_type=fs_type).attach().connect()
    machine.shim(f"mkfs.{fs_type}", f'$REAL "$@"; for device; do :; done; {undo}; exit 1')
    machine.refusal(*volume.mountdevice())
    machine.unshim(f"mkfs.{fs_type}")
    volume.connect().stage()
    assert machine.mounts()[0].fs_type == fs_type


def test_a_file_system_made_elsewhere_after_an_interrupted_mkfs_is_kept(machine):
    volume = machine.volume(fs_type="xfs").attach().connect()
    machine.shim("mkfs.xfs", "exit 1")
    machine.refusal(*volume.mountdevice())
    volume.detach()
    machine.unshim("mkfs.xfs")
    sh("mkfs.xfs", "-L", "precious", volume.image)
    volume.attach().connect().stage()
    assert sh("blkid", "-p", "-o", "value", "-s", "LABEL", volume.device) == "precious\n"


def test_a_device_that_something_else_has_claimed_is_left_alone(machine, monkeypatch):
    volume = machine.volume().attach().connect()
    monkeypatch.setattr(probe, "BUSY_SECONDS", 0.1)
    with open(os.open(volume.device, os.O_RDONLY | os.O_EXCL)):
        assert "in use by something else" in machine.refusal(*volume.mountdevice())


@pytest.mark.parametrize(("fs_type", "options"), [("ext4", "-m 0 -L 'a $(b)'"), ("xfs", "-K -L 'a $(b)'")])
def test_mkfs_options_are_passed_as_words(machine, fs_type, options):
    volume = machine.volume(fs_type=fs_type, mkfsOptions=options).attach().connect().stage()
    assert sh("blkid", "-p", "-o", "value", "-s", "LABEL", volume.device) == "a $(b)\n"


def damage(volume, *requests):
    for request in (*requests, "ssv state 2"):
        sh("debugfs", "-w", "-R", request, volume.image)


def test_fsck_makes_the_repairs_that_need_no_person(machine):
    volume = machine.volume().filled()
    damage(volume, "sif /file links_count 5")
    assert (volume.up() / "file").stat().st_nlink == 1
    assert "e2fsck repaired" in machine.log.read_text()


def test_a_file_system_that_needs_a_person_is_not_mounted(machine):
    volume = machine.volume().filled()
    damage(volume, "unlink /file")
    assert "run e2fsck by hand" in machine.refusal(*volume.attach().connect().mountdevice())
    assert machine.mounts() == []


def test_a_file_system_that_a_container_still_has_is_not_checked(machine):
    volume = machine.volume()
    (volume.up() / "file").write_text("kept")
    sh("umount", volume.staging)
    machine.shim("e2fsck", "exit 8")
    volume.connect().stage()
    assert (volume.staging / "file").read_text() == "kept"
