"""The ways in which a SAN loses data, each set up for real."""

import functools
import hashlib

import pytest

from tests.e2e.san.scenario import (
    QUEUE_FOR_EVER,
    Writer,
    leftovers,
    paths_of,
    records,
    rescan_everything,
    set_multipath_conf,
    stage_on_both_paths,
    stop_daemon,
)
from tests.lab.guest_driver import options, staging
from tests.lab.waiting import holds, wait_until

# multipathd reinstates a path within its 5 s between checks, and then the queued writes land.
LANDING_SECONDS = 7


@pytest.fixture
def queueing(node1):
    set_multipath_conf(node1.guest, QUEUE_FOR_EVER)


@pytest.fixture
def spoilable(storage, monkeypatch):
    monkeypatch.setattr(storage, "create", functools.partial(storage.create, slow=True))


def wait_until_queued(node):
    def is_queued():
        return "2" in node.guest.sh("multipathd show paths format %t | grep -c failed || true")

    wait_until(is_queued, "both paths to fail")


def stays_unchanged(volume, checksum):
    holds(lambda: volume.checksum() == checksum, "the volume is unchanged", LANDING_SECONDS, interval=2)


@pytest.mark.parametrize("fs_type", ["ext4", pytest.param("xfs", marks=pytest.mark.long)])
def test_a_volume_is_unmapped_under_a_writer_with_queueing_on(san, node1, queueing, fs_type, monkeypatch):
    volume = san.mount_on_both_paths(node1, "lost", "320Mi" if fs_type == "xfs" else "64Mi", fs_type)
    san.mount_on_both_paths(node1, "kept")
    writer, other = Writer(node1, "lost"), Writer(node1, "kept")
    unmap, at_unmap = san.storage.unmap, []

    def unmap_and_let_writes_queue(*mapping):
        unmap(*mapping)
        monkeypatch.undo()
        wait_until_queued(node1)
        at_unmap.append((volume.checksum(), writer.error))

    monkeypatch.setattr(san.storage, "unmap", unmap_and_let_writes_queue)
    node1.detach("lost")
    writer.wait_for_error()
    writer.stop()
    node1.unstage("lost")

    other.wait_for_progress()
    assert len(node1.guest.glob("/sys/block/dm-*")) == 1
    assert len(node1.guest.glob("/sys/class/scsi_device/*")) == 2
    assert at_unmap == [(volume.checksum(), "")]


@pytest.mark.long
def test_with_all_paths_down_unmountdevice_answers_and_discards_nothing(san, node1, queueing):
    san.mount(node1, "stuck")
    san.mount(node1, "kept")
    node1.guest.write(f"{staging('stuck')}/unflushed", "precious")
    lun = san.unmap_by_hand(node1, "stuck")

    assert "restore its paths" in node1.failure("unmountdevice", staging("stuck"))
    Writer(node1, "kept").stop()
    node1.unstage("kept")

    san.map_by_hand(node1, "stuck", lun)
    wait_until(lambda: node1.reply("unmountdevice", staging("stuck"))["status"] == "Success", "the unmount")
    node1.stage("stuck", node1.attach("stuck"))
    assert node1.guest.read(f"{staging('stuck')}/unflushed") == "precious"


@pytest.mark.parametrize("with_multipathd", [True, pytest.param(False, marks=pytest.mark.long)])
def test_old_writes_never_land_on_a_volume_that_is_mapped_back(san, node1, node2, queueing, with_multipathd):
    volume = san.mount_on_both_paths(node1, "data")
    writer = Writer(node1, "data")
    san.unmap_by_hand(node1, "data")
    wait_until_queued(node1)
    node2.guest.write(f"{node2.stage('data', node2.attach('data'))}/new", "the next owner's")
    node2.unstage("data")
    node2.detach("data")
    handed_back = volume.checksum()
    if not with_multipathd:
        stop_daemon(node1.guest, "multipathd")

    locator = node1.attach("data")
    writer.wait_for_error()
    if not with_multipathd:
        node1.guest.run("multipathd")
        wait_until(lambda: not node1.guest.run("multipathd", "show", "daemon", check=False).returncode, "it")
    node1.guest.run("iscsiadm", "-m", "node", "--login", check=False)
    wait_until(lambda: rescan_everything(node1.guest) or node1.guest.glob("/sys/block/sd*"), "new paths")
    node1.guest.run("sync", check=False)
    assert node1.guest.sh("dmsetup table").split()[3:] == ["error"]
    assert "delete the pods" in node1.failure("waitforattach", locator, options("data"))
    assert volume.checksum() == handed_back

    acknowledged = writer.acknowledged
    writer.stop()
    assert node1.guest.read(f"{node1.stage('data', locator)}/new") == "the next owner's"
    assert str(acknowledged) in records(node1, "data")
    assert "stale" not in records(node1, "data")


def test_old_writes_never_land_on_another_volume_at_the_same_lun(san, node1, queueing):
    san.mount_on_both_paths(node1, "old")
    volume = san.create("new")
    writer = Writer(node1, "old")
    lun = san.unmap_by_hand(node1, "old")
    wait_until_queued(node1)
    blank = volume.checksum()

    # The array, not the driver, chooses the number here.
    node1.attach("new")
    san.unmap_by_hand(node1, "new")
    san.map_by_hand(node1, "new", lun)
    stays_unchanged(volume, blank)
    assert writer.error


@pytest.mark.parametrize("rescanned", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_stale_device_is_never_used_for_the_volume_that_took_its_lun(san, node1, rescanned):
    san.create("old")
    new = san.create("new")
    stale = node1.call("waitforattach", node1.attach("old"), options("old"))["device"]
    san.map_by_hand(node1, "new", san.unmap_by_hand(node1, "old"))
    if rescanned:
        node1.guest.sh("for disk in /sys/block/sd*; do echo 1 >$disk/device/rescan; done")
    blank = new.checksum()

    assert "now leads to the disk" in node1.failure("mountdevice", staging("old"), stale, options("old"))
    assert new.checksum() == blank

    stage_on_both_paths(node1, "new", node1.attach("new"))
    assert new.wwn in node1.guest.sh(f"findmnt -no SOURCE {staging('new')}")
    node1.unstage("new")


@pytest.mark.long
@pytest.mark.parametrize("rescanned", [False, True])
def test_waitforattach_alone_replaces_the_stale_devices_at_its_lun(san, node1, rescanned):
    san.create("old")
    new = san.create("new")
    locator = node1.attach("new")
    lun = san.unmap_by_hand(node1, "new")
    san.map_by_hand(node1, "old", lun)
    node1.call("waitforattach", node1.attach("old"), options("old"))
    san.map_by_hand(node1, "new", san.unmap_by_hand(node1, "old"))
    if rescanned:
        node1.guest.sh("for disk in /sys/block/sd*; do echo 1 >$disk/device/rescan; done")

    mount = stage_on_both_paths(node1, "new", locator)
    assert new.wwn in node1.guest.sh(f"findmnt -no SOURCE {mount}")
    assert len(node1.guest.glob("/sys/block/dm-*/slaves/*")) == 2


@pytest.mark.long
def test_detach_returns_only_once_a_slow_write_has_landed(san, storage, node1, spoilable):
    volume = san.mount(node1, "data")
    storage.spoil(volume.name, write_seconds=4)
    disk = paths_of(node1.guest, staging("data"))[0]
    node1.guest.start(
        "dd", "if=/dev/urandom", f"of=/dev/{disk}", "bs=4k", "count=1", "seek=9000", "oflag=direct"
    )
    wait_until(lambda: storage.writes_in_flight(volume.name), "the write to reach the array", interval=0.05)

    san.nodes[1].call("detach", "data", "node1")
    assert storage.writes_in_flight(volume.name) == 0
    with volume.file.open("rb") as data:
        data.seek(9000 * 4096)
        assert any(data.read(4096))


@pytest.mark.long
def test_a_disk_that_cannot_be_read_is_not_taken_for_blank(san, storage, node1, spoilable):
    # With one path and no map, a failed read does not also stop the writes of a mkfs.
    stop_daemon(node1.guest, "multipathd")
    san.configure(portals=storage.portals[:1])
    volume = san.mount(node1, "data")
    assert node1.guest.sh(f"findmnt -no SOURCE {staging('data')}").startswith("/dev/sd")
    node1.guest.write(f"{staging('data')}/file", "precious")
    node1.unstage("data")
    node1.guest.run("rm", "-r", "/var/lib/flexdriver")  # As on a node that has never had it.
    before = volume.checksum()

    locator = node1.attach("data")
    device = node1.call("waitforattach", locator, options("data"))["device"]
    storage.spoil(volume.name, reads_fail=True)
    assert "read" in node1.failure("mountdevice", staging("data"), device, options("data"))
    storage.spoil(volume.name)
    assert volume.checksum() == before
    assert node1.guest.read(f"{node1.stage('data', locator)}/file") == "precious"


@pytest.mark.long
def test_a_volume_with_no_map_is_cut_off_too(san, storage, node1):
    stop_daemon(node1.guest, "multipathd")
    san.configure(portals=storage.portals[:1])
    volume = san.mount(node1, "data")
    node1.guest.write(f"{staging('data')}/dirty", "old")
    lun = san.unmap_by_hand(node1, "data")
    at_unmap = volume.checksum()

    # Only at the same number could the old device reach it.
    node1.attach("data")
    san.unmap_by_hand(node1, "data")
    san.map_by_hand(node1, "data", lun)
    node1.guest.run("sync")
    assert volume.checksum() == at_unmap
    assert not node1.guest.exists(f"{node1.stage('data', node1.attach('data'))}/dirty")


@pytest.mark.long
def test_a_node_that_wakes_after_the_fence_cannot_write_or_get_back_in(san, node1, node2, queueing):
    volume = san.mount(node1, "data")
    san.mount(node1, "other")  # Keeps its host on the array, and so its sessions.
    writer = Writer(node1, "data")
    disk = paths_of(node1.guest, staging("data"))[0]
    node1.guest.cut()
    node2.call("detach", "data", "node1")
    node2.stage("data", node2.attach("data"))
    assert str(writer.acknowledged) in records(node2, "data")
    node2.unstage("data")
    after_move = volume.checksum()

    node1.guest.heal()
    wait_until(
        lambda: node1.guest.read(f"/sys/block/{disk}/device/state").strip() == "running", "its session"
    )
    # A preempted reservation could be undone like this.
    register = ("sg_persist", "--out", "--register-ignore", "--param-sark=1", f"/dev/{disk}")
    write = ("dd", "if=/dev/urandom", f"of=/dev/{disk}", "bs=4k", "count=1", "oflag=direct")
    assert node1.guest.run(*register, check=False).returncode
    assert node1.guest.run(*write, check=False).returncode
    node2.detach("data")
    assert "only node1 can discard them" in node2.failure("attach", options("data"), "node1")
    assert volume.checksum() == after_move


@pytest.mark.parametrize("fs_type", ["ext4", pytest.param("xfs", marks=pytest.mark.long)])
def test_the_loop_fence_holds_on_the_guests_kernel(node1, fs_type):
    guest, image = node1.guest, f"/share/loop-{fs_type}/data.img"
    assert guest.sh("uname -r").startswith("6.1.")
    guest.run("mkdir", f"/share/loop-{fs_type}")
    node1.configure(f'[backends.loop]\ntype = "loop"\npath = "/share/loop-{fs_type}"\n')
    node1.cli("volume", "create", "data", "--size", "320Mi" if fs_type == "xfs" else "64Mi")
    mount = node1.stage("data", node1.attach("data"), fs_type)
    writer = Writer(node1, "data")
    guest.write(f"{mount}/dirty", b"x" * 2**20)

    def checksum():
        with (guest.lab.share / image.removeprefix("/share/")).open("rb") as file:
            return hashlib.file_digest(file, "blake2b").digest()

    node1.detach("data")
    at_fence = checksum()
    writer.wait_for_error()
    acknowledged = writer.acknowledged
    writer.stop()
    guest.run("sync", check=False)
    node1.unstage("data")
    assert checksum() == at_fence

    node1.stage("data", node1.attach("data"), fs_type)
    assert str(acknowledged) in records(node1, "data")
    node1.unstage("data")
    node1.detach("data")
    assert leftovers(guest) == []
