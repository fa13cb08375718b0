"""Staging and pods' mounts, on real loop devices and file systems."""

import errno
import json
import os
import shutil

import pytest

from flexdriver.node import sweep
from flexdriver.node.linux import mountinfo, mounts
from flexdriver.units import MIB
from tests.host.node.machine import SIZES, sh, write_durably

both_file_systems = pytest.mark.parametrize("fs_type", ["ext4", "xfs"])


def capacity(path):
    status = os.statvfs(path)
    return status.f_blocks * status.f_frsize


def assert_read_only(folder):
    with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
        (folder / "new").touch()


@both_file_systems
def test_data_outlives_its_mounts_and_every_call_can_be_repeated(machine, fs_type):
    volume = machine.volume(fs_type=fs_type).filled()
    assert machine.mounts() == []
    volume.attach().connect().connect().stage().stage().mount()
    assert (volume.mount() / "file").read_text() == "kept"
    assert [mount.fs_type for mount in machine.mounts()] == [fs_type, fs_type]
    assert sweep.attached(machine.state_dir) == ["data"]
    assert "WARNING" not in machine.log.read_text()
    volume.down()
    volume.down()
    assert machine.mounts() == sweep.attached(machine.state_dir) == []


def test_two_pods_share_a_volume_and_one_may_leave(machine):
    volume = machine.volume()
    (volume.up() / "file").write_text("shared")
    assert machine.call("waitforattach", volume.device, volume.options())["device"] == volume.device
    second = volume.mount("second")
    machine.call("unmount", volume.pod())
    assert (second / "file").read_text() == "shared"
    assert str(second) in machine.refusal("unmountdevice", volume.staging)
    assert mountinfo.mount_at(volume.staging)


@both_file_systems
def test_a_read_only_claim_leaves_the_volume_unchanged(machine, fs_type):
    volume = machine.volume(fs_type=fs_type).filled()
    machine.shim("e2fsck", "exit 8")
    pod = volume.up("ro")
    assert (pod / "file").read_text() == "kept"
    assert_read_only(pod)
    assert_read_only(volume.staging)


@both_file_systems
@pytest.mark.parametrize("first", ["ro", "rw"])
def test_a_reader_and_a_writer_share_a_node(machine, fs_type, first):
    volume = machine.volume(fs_type=fs_type, mountOptions="nosuid,noatime").filled()
    volume.up(first)
    reader, writer = volume.mount("reader", "ro"), volume.mount("writer", "rw")
    (writer / "file").write_text("changed")
    assert (reader / "file").read_text() == "changed"
    assert_read_only(reader)
    assert mountinfo.mount_at(volume.pod()).read_only == (first == "ro")
    assert all({"nosuid", "noatime"} <= set(mount.flags) for mount in machine.mounts())


def test_mount_options_can_forbid_writing_but_not_allow_it(machine):
    machine.volume().filled()
    volume = machine.volume(mountOptions="ro")
    assert_read_only(volume.up("rw"))
    volume.down()
    assert_read_only(machine.volume(mountOptions="rw").up("ro"))


def test_mount_refuses_a_volume_that_is_not_staged(machine):
    volume = machine.volume()
    assert "not staged" in machine.refusal("mount", volume.pod(), volume.options())
    volume.attach().connect().stage()
    sh("umount", volume.staging)
    assert "not staged" in machine.refusal("mount", volume.pod(), volume.options())
    sh("mount", "-t", "tmpfs", "other", volume.staging)
    assert "not staged" in machine.refusal("mount", volume.pod(), volume.options())
    assert not volume.pod().exists()


def test_a_mount_that_only_claims_success_is_a_failure(machine):
    volume = machine.volume().attach().connect()
    machine.shim("mount", "exit 0")
    assert "mount table does not show" in machine.refusal(*volume.mountdevice())
    machine.unshim("mount")
    volume.connect().stage()
    machine.shim("mount", "exit 0")
    assert "mount table does not show" in machine.refusal("mount", volume.pod(), volume.options())


def test_an_unmount_that_only_claims_success_is_a_failure(machine):
    pod = machine.volume().up()
    machine.shim("umount", "exit 0")
    assert "still mounted" in machine.refusal("unmount", pod)


def test_a_busy_mount_stays(machine):
    pod = machine.volume().up()
    with (pod / "file").open("w"):
        assert "busy" in machine.refusal("unmount", pod)
    machine.call("unmount", pod)


def test_a_failed_mountdevice_leaves_no_device_and_can_be_retried(machine):
    volume = machine.volume(mountOptions="no_such_option").attach().connect()
    assert "mount failed" in machine.refusal(*volume.mountdevice())
    assert machine.mounts() == sweep.attached(machine.state_dir) == []
    mended = machine.volume()
    mended.device = machine.call("waitforattach", "", mended.options())["device"]
    write_durably(mended.stage().mount() / "file")


@pytest.mark.parametrize(
    ("fs_type", "options", "complaint"),
    [
        ("ext4", "nodev,noatme", "Unknown parameter 'noatme'"),
        ("xfs", "nobarrier", "Unknown parameter 'nobarrier'"),
        ("ext4", "commit=soon", "Bad value for 'commit'"),
        ("xfs", "logbufs=99", "invalid logbufs value"),
    ],
)
def test_a_wrong_mount_option_is_named_with_the_kernels_complaint(machine, fs_type, options, complaint):
    volume = machine.volume(fs_type=fs_type, mountOptions=options).attach().connect()
    message = machine.refusal(*volume.mountdevice())
    assert complaint in message
    assert options in message


@pytest.mark.parametrize("fault", ["ro", "no inode"])
def test_pods_can_stop_though_the_state_folder_takes_no_write(machine, fault):
    machine.state_dir.mkdir()
    sh("mount", "-t", "tmpfs", "-o", "nr_inodes=64", "state", machine.state_dir)
    volume = machine.volume()
    pod = volume.up()
    if fault == "ro":
        sh("mount", "-o", "remount,ro", machine.state_dir)
    with pytest.raises(OSError, match=r"Read-only|No space"):  # noqa: PT012
        for number in range(64):
            (machine.state_dir / str(number)).touch()
    for _ in range(2):
        machine.call("unmount", pod)
        machine.call("unmountdevice", volume.staging)
    assert [mount.fs_type for mount in machine.mounts()] == ["tmpfs"]


def test_mountdevice_asks_the_device_who_it_is(machine):
    mine, other = machine.volume("mine").attach().connect(), machine.volume("other").attach().connect()
    before = other.fingerprint()
    for wrong in (other.device, "/dev/null", "/dev/no-such-device"):
        mine.connect()
        assert "is not the device" in machine.refusal("mountdevice", mine.staging, wrong, mine.options())
    assert (machine.mounts(), other.fingerprint()) == ([], before)


def test_another_volumes_mount_is_neither_used_nor_removed(machine):
    first, second = machine.volume("first"), machine.volume("second").attach().connect()
    first.up()
    assert "not this volume" in machine.refusal("mountdevice", first.staging, second.device, second.options())
    second.connect().stage()
    assert "not this volume" in machine.refusal("mount", first.pod(), second.options())
    assert len(machine.mounts()) == 3


@pytest.mark.parametrize("damage", ["missing", "broken"])
def test_pods_can_stop_whatever_happened_to_the_config(machine, damage):
    volume = machine.volume()
    pod = volume.up()
    machine.config.unlink() if damage == "missing" else machine.config.write_text("[[[")
    machine.call("unmount", pod)
    machine.call("unmountdevice", volume.staging)
    assert machine.mounts() == []


def test_unmounting_deletes_nothing(machine):
    folder = machine.root / "not mounted"
    folder.mkdir()
    (folder / "file").touch()
    for call_out in ("unmount", "unmountdevice"):
        machine.call(call_out, folder)
        machine.call(call_out, machine.root / "absent" / "folder")
    assert os.listdir(folder) == ["file"]


def test_kubelets_folder_may_be_a_link(machine):
    (machine.root / "real").mkdir()
    (machine.root / "pods").symlink_to("real")
    volume = machine.volume()
    write_durably(volume.up() / "file")
    volume.down()
    assert machine.mounts() == []


def test_writes_that_are_queued_keep_their_mount_and_hold_up_no_other_volume(machine, monkeypatch):
    stuck, other = machine.volume("stuck").attach().connect().stage(), machine.volume("other")
    monkeypatch.setattr(mounts, "FLUSH_SECONDS", 2)
    machine.shim("sync", 'case "$*" in *stuck) exec sleep 60;; esac; exec $REAL "$@"')
    assert "did not reach the storage" in machine.refusal("unmountdevice", stuck.staging)
    assert mountinfo.mount_at(stuck.staging)
    assert not machine.devices()[0].fenced
    monkeypatch.setattr(mounts, "FLUSH_SECONDS", 60)
    other.filled()


def test_a_noisy_tool_does_not_spoil_the_reply(machine):
    volume = machine.volume().attach().connect()
    machine.shim("mkfs.ext4", 'echo noise; echo more noise >&2; exec $REAL "$@"')
    output, _ = machine.spawn(*volume.mountdevice()).communicate()
    assert json.loads(output) == {"status": "Success"}


def test_a_bigger_xfs_clone_mounts_beside_its_original_and_is_filled(machine):
    original = machine.volume("original", "xfs").filled()
    sh("cp", "--sparse=always", original.image, machine.images / "clone.img")
    clone = machine.volume("clone", "xfs")
    os.truncate(clone.image, 2 * SIZES["xfs"])
    first, second = original.up(), clone.attach("&keep=1").connect().stage().mount()
    assert (second / "file").read_text() == "kept"
    assert capacity(second) > capacity(first) + 300 * MIB


def test_expandfs_follows_the_storage_and_never_shrinks(machine):
    volume = machine.volume(fs_type="xfs")
    pod, old, new = volume.up(), SIZES["xfs"], 2 * SIZES["xfs"]
    before = capacity(pod)
    expandfs = ("expandfs", volume.options(), volume.device, pod)
    assert "grow it on the storage first" in machine.refusal(*expandfs, new, old)
    os.truncate(volume.image, new)
    machine.shim("xfs_growfs", '[ "$1" = -n ] && exec $REAL "$@"; exit 0')
    assert "has 320Mi, not 640Mi" in machine.refusal(*expandfs, new, old)
    machine.unshim("xfs_growfs")
    for size in (new, new, old):
        machine.call(*expandfs, size, old)
        assert capacity(pod) == before + new - old


def test_expandfs_of_an_ext4_that_is_big_enough_changes_nothing(machine):
    volume = machine.volume()
    pod = volume.up()
    machine.shim("resize2fs", "exit 1")
    machine.call("expandfs", volume.options(), "", pod, SIZES["ext4"], MIB)


def test_a_missing_tool_is_named_with_its_package(machine, monkeypatch):
    volume = machine.volume(fs_type="xfs").attach().connect()
    for program in ("blkid", "dd", "sync"):
        (machine.shims / program).symlink_to(shutil.which(program, path="/usr/sbin:/usr/bin:/sbin:/bin"))
    with monkeypatch.context() as patch:
        patch.setattr("flexdriver._util.tools.search_path", lambda: str(machine.shims))
        assert "mkfs.xfs is not installed on this machine; install xfsprogs" in machine.refusal(
            *volume.mountdevice()
        )
    volume.connect().stage()
