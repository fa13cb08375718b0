"""Only what is proven empty is formatted, and only what is sound is mounted."""

import os
import random
import shutil

import pytest

from flexdriver.node.fs import probe
from flexdriver.units import MIB
from tests.host.node.machine import sh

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


def fill_with_noise(volume, size=32 * MIB):
    noise = random.Random(1)
    os.truncate(volume.image, size)
    volume.scribble(0, noise.randbytes(4 * MIB))
    volume.scribble(-4 * MIB, noise.randbytes(4 * MIB))


def seen_by_blkid(volume):
    return probe.signature(volume.image)


# What noise must hold by chance, at which offsets.
CHANCES = {
    "dos": {446: b"\0", 462: b"\0", 478: b"\x80", 494: b"\0", 510: b"\x55\xaa"},
    "ext4": {SUPERBLOCK + 56: b"\x53\xef", SUPERBLOCK + 96: b"\xc2", SUPERBLOCK + 101: b"\0", 1376: b"\0"},
    "atari": {450: b"\0\x01\x02\x03\x01XYZ\0\0\x11\x22\0\0\x33\x44", 502: b"\0\0\x01\x02\0\0\x03\x04"},
    "sysv": {1016: b"\x20\x7e\x18\xfd"},
    "bfs": {0: b"\xce\xfa\xad\x1b"},
}
CHANCES["several"] = CHANCES["ext4"] | CHANCES["bfs"]


@pytest.mark.parametrize(
    ("chance", "fs_type"), [*((chance, "ext4") for chance in CHANCES), ("dos", "xfs"), ("ext4", "xfs")]
)
def test_a_signature_that_is_only_noise_does_not_keep_a_new_volume_from_use(machine, chance, fs_type):
    volume = machine.volume(fs_type=fs_type)
    fill_with_noise(volume, 320 * MIB)
    for offset, data in CHANCES[chance].items():
        volume.scribble(offset, data)
    assert chance in seen_by_blkid(volume)
    volume.attach("&unused=1").connect().stage()
    assert seen_by_blkid(volume) == fs_type


def test_noise_beside_a_real_file_system_does_not_keep_it_from_use(machine):
    volume = machine.volume().filled()
    volume.scribble(0, CHANCES["bfs"][0] + random.Random(1).randbytes(508))
    assert "several" in seen_by_blkid(volume)
    assert (volume.up() / "file").read_text() == "kept"


def test_noise_is_not_formatted_on_a_volume_that_may_have_been_used(machine):
    volume = machine.volume()
    fill_with_noise(volume)
    for offset, data in CHANCES["dos"].items():
        volume.scribble(offset, data)
    assert "data of an unknown kind" in refusal_that_changes_nothing(volume)


@pytest.mark.parametrize(
    ("command", "name"),
    [("mkfs.minix", "minix"), ("mkfs.bfs", "bfs"), ("mkfs.ext2", "ext2"), ("mkswap", "swap")],
)
def test_what_somebody_made_on_top_of_noise_is_refused(machine, command, name):
    volume = machine.volume()
    fill_with_noise(volume)
    sh(command, volume.image)
    assert f"holds {name}" in refusal_that_changes_nothing(volume, "&unused=1")


def test_a_full_partition_table_on_top_of_noise_is_refused(machine):
    volume = machine.volume()
    fill_with_noise(volume)
    starts = (2049, 12049, 22049, 32049)
    entries = (
        b"\0abc\x83def" + start.to_bytes(4, "little") + (9999).to_bytes(4, "little") for start in starts
    )
    volume.scribble(446, b"".join(entries) + b"\x55\xaa")
    assert "dos partition table" in refusal_that_changes_nothing(volume, "&unused=1")


@pytest.mark.parametrize("fs_type", ["ext4", "xfs"])
@pytest.mark.parametrize("start", [bytes(4096), random.Random(1).randbytes(4096)], ids=["zeros", "noise"])
def test_a_damaged_file_system_is_not_formatted_though_no_mount_was_seen(machine, fs_type, start):
    volume = machine.volume(fs_type=fs_type).filled()
    shutil.rmtree(machine.state_dir / "node" / "volumes")  # As on another node.
    volume.scribble(0, start)
    assert f"damaged {fs_type}" in refusal_that_changes_nothing(volume, "&unused=1")


@pytest.mark.parametrize("fs_type", ["ext4", "xfs"])
def test_a_damaged_file_system_that_was_made_by_hand_is_not_formatted(machine, fs_type):
    volume = machine.volume(fs_type=fs_type)
    sh(f"mkfs.{fs_type}", volume.image)
    volume.scribble(SUPERBLOCK + 56 if fs_type == "ext4" else 0, b"??")
    assert f"damaged {fs_type}" in refusal_that_changes_nothing(volume, "&unused=1")


def test_an_xfs_that_has_been_mounted_is_not_taken_for_half_made(machine):
    volume = machine.volume(fs_type="xfs").filled()
    shutil.rmtree(machine.state_dir / "node" / "volumes")
    volume.scribble(126, b"\1")
    refusal_that_changes_nothing(volume, "&unused=1")


def test_a_signature_that_shows_only_at_the_last_look_is_not_wiped(machine):
    volume = machine.volume()
    sh("mkswap", volume.image)
    machine.shim(
        "blkid", f'echo >>{machine.root}/asked; [ $(wc -l <{machine.root}/asked) -lt 3 ] || $REAL "$@"'
    )
    assert "holds swap" in refusal_that_changes_nothing(volume, "&unused=1")


def test_a_file_system_whose_ends_were_zeroed_is_not_formatted(machine):
    volume = machine.volume().filled()
    volume.scribble(0, bytes(probe.EDGE))
    volume.scribble(-probe.EDGE, bytes(probe.EDGE))
    assert "damaged ext4" in refusal_that_changes_nothing(volume)


@pytest.mark.parametrize("fs_type", ["ext4", "xfs"])
def test_a_new_volume_in_the_place_of_a_deleted_one_is_formatted(machine, fs_type):
    volume = machine.volume(fs_type=fs_type)
    sh(f"mkfs.{fs_type}", volume.image)
    volume.scribble(0, bytes(4096))  # As lvcreate does.
    volume.attach("&unused=1").connect().stage()
    assert machine.mounts()[0].fs_type == fs_type


@pytest.mark.parametrize(("options", "reserved"), [("", 0), ("-L data", 0), ("-m 25", 8192)])
def test_ext4_keeps_blocks_for_root_only_if_asked(machine, options, reserved):
    volume = machine.volume(mkfsOptions=options).attach().connect().stage()
    assert f"Reserved block count: {reserved} " in " ".join(sh("dumpe2fs", "-h", volume.device).split())


@pytest.mark.parametrize(("fs_type", "flag"), [("ext4", "-U "), ("xfs", "-m crc=1,uuid=")])
def test_mkfs_options_may_choose_the_uuid(machine, fs_type, flag):
    uuid = "11111111-2222-4333-8444-555555555555"
    volume = machine.volume(fs_type=fs_type, mkfsOptions=flag + uuid).attach().connect().stage()
    assert uuid in sh("blkid", "-p", volume.device)


@pytest.mark.parametrize(
    ("fs_type", "size", "options", "cause"),
    [
        ("xfs", 64, "-K", "must be larger than 300MB"),
        ("xfs", 320, "-m crx=1", "unknown option -m crx=1"),
        ("ext4", 32, "-E nonesuch", "Bad option(s) specified: nonesuch"),
    ],
)
def test_a_failure_of_mkfs_names_its_cause_and_the_options(machine, fs_type, size, options, cause):
    volume = machine.volume(fs_type=fs_type, mkfsOptions=options)
    os.truncate(volume.image, size * MIB)
    message = machine.refusal(*volume.attach().connect().mountdevice())
    assert cause in message
    assert options in message.partition("ran: ")[2]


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


def test_fsck_makes_the_repairs_that_need_no_person(machine):
    volume = machine.volume().filled()
    volume.damage("sif /file links_count 5")
    assert (volume.up() / "file").stat().st_nlink == 1
    assert "e2fsck repaired" in machine.log.read_text()


def test_a_file_system_that_needs_a_person_is_not_mounted(machine):
    volume = machine.volume().filled()
    volume.damage("unlink /file")
    assert "run e2fsck by hand" in machine.refusal(*volume.attach().connect().mountdevice())
    assert machine.mounts() == []


def test_a_file_system_that_a_container_still_has_is_not_checked(machine):
    volume = machine.volume()
    (volume.up() / "file").write_text("kept")
    sh("umount", volume.staging)
    machine.shim("e2fsck", "exit 8")
    volume.connect().stage()
    assert (volume.staging / "file").read_text() == "kept"
