"""Each wrong call gets one Failure that names the cause, and changes nothing."""

import json
import os

import pytest

from tests.host.node.machine import sh

NOBODY = 65534


def snapshot(machine):
    files = {path: path.read_bytes() for path in machine.state_dir.rglob("*.json")}
    return files, machine.mounts(), machine.devices()


@pytest.mark.parametrize(
    ("fs_type", "options"),
    [
        *(("ext4", each) for each in ["-F", "-qF", "-S", "-n", "-t ext2", "-d folder", "-z undo", "--force"]),
        *(
            ("ext4", each)
            for each in ["image", "-- image", "-J device=LABEL=j", "-Eoffset=1", "-O journal_dev"]
        ),
        *(("xfs", each) for each in ["-f", "-Kf", "-N", "-d name=image", "-l logdev=log", "-d file", "-r x"]),
    ],
)
def test_mkfs_options_that_force_or_name_a_device_are_refused(machine, monkeypatch, fs_type, options):
    monkeypatch.chdir(machine.root)
    volume = machine.volume(fs_type=fs_type, mkfsOptions=options).attach()
    before = snapshot(machine)
    assert "mkfsOptions" in machine.refusal("waitforattach", volume.locator, volume.options())
    assert "mkfsOptions" in machine.refusal("mountdevice", volume.staging, volume.locator, volume.options())
    assert snapshot(machine) == before
    assert volume.image.stat().st_blocks == 0


@pytest.mark.parametrize("options", ["bind", "noatime,remount", "loop", "logdev=log", "X-mount.subdir=a"])
def test_mount_options_that_reach_beyond_the_volume_are_refused(machine, options):
    volume = machine.volume(mountOptions=options).attach()
    message = machine.refusal("mountdevice", volume.staging, volume.locator, volume.options())
    assert "mountOptions may not hold" in message


def test_wrong_arguments_change_nothing(machine):
    volume = machine.volume()
    pod, good = volume.up(), volume.options()
    before = snapshot(machine)
    (machine.root / "link").symlink_to(machine.images)
    wrong_options = {
        "{": "JSON object",
        "[" * 50_000: "JSON object",
        " " * 70_000: "the limit is",
        '{"volume": 7}': "strings",
        '{"volume": "../data"}': "not a valid",
        '{"volume": "-data"}': "not a valid",
        '{"volume": "da\\nta"}': "not a valid",
        '{"volume": "data", "kubernetes.io/fsType": "ntfs"}': "not supported",
    }
    for options, cause in wrong_options.items():
        assert cause in machine.refusal("waitforattach", volume.locator, options)
        assert cause in machine.refusal("mountdevice", volume.staging, volume.device, options)
        assert cause in machine.refusal("mount", volume.pod("new"), options)
        assert cause in machine.refusal("expandfs", options, volume.device, pod, 1, 1)
    for path in ("", "/", "relative", "-l", f"{pod}/../data", f"{pod}\n"):
        for call in ("unmount", path), ("unmountdevice", path), ("mount", path, good):
            assert "not a usable folder" in machine.refusal(*call)
    wrong_locators = {
        "nonsense": "not a locator",
        "x" * 5000: "not a locator",
        "loop:a?v=2&size=1": "upgrade",
        "pigeon:a?v=1&size=1": "no transport",
        "loop:a?v=1&size=1": "exactly one host",
        "loop:..%2Fa?v=1&size=1&host=node-a": "not the id",
    }
    for locator, cause in wrong_locators.items():
        for options in (good, '{"volume": "new"}'):
            assert cause in machine.refusal("waitforattach", locator, options)
    assert "takes STAGING_DIR DEVICE OPTIONS" in machine.refusal("mountdevice", volume.staging)
    assert "number of bytes" in machine.refusal("expandfs", good, volume.device, pod, "-1", 1)
    assert "symbolic link" in machine.refusal("mount", machine.root / "link", good)
    assert "where data is staged" in machine.refusal("mount", volume.staging, volume.options("ro"))
    assert "already staged" in machine.refusal("mountdevice", machine.root / "x", volume.device, good)
    assert snapshot(machine) == before


def test_the_longest_name_works(machine):
    name = "n" * 253
    locator = machine.volume("short").attach().locator
    options = json.dumps({"kubernetes.io/pvOrVolumeName": name, "volume": "short"})
    device = machine.call("waitforattach", locator, options)["device"]
    machine.call("mountdevice", machine.root / name, device, options)
    machine.call("unmountdevice", machine.root / name)
    assert machine.mounts() == []


def test_without_root_every_call_says_so(machine):
    volume = machine.volume()
    pod = volume.up()
    for folder in machine.root, machine.config:
        folder.chmod(0o755)
    os.seteuid(NOBODY)
    try:
        messages = [machine.refusal("unmount", pod), machine.refusal("unmountdevice", volume.staging)]
    finally:
        os.seteuid(0)
    assert messages == ["unmount needs root", "unmountdevice needs root"]
    assert len(machine.mounts()) == 2


def test_a_full_state_folder_stops_a_mount_but_not_an_unmount(machine):
    machine.state_dir.mkdir()
    sh("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", machine.state_dir)
    old, new = machine.volume("old"), machine.volume("new").attach()
    old.up()
    with pytest.raises(OSError, match="No space"):
        (machine.state_dir / "filler").write_bytes(bytes(2**17))
    assert "No space left" in machine.refusal("waitforattach", new.locator, new.options())
    machine.call("unmount", old.pod())
    machine.call("unmountdevice", old.staging)
    assert [mount.path for mount in machine.mounts()] == [str(machine.state_dir)]
