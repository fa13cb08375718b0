import fcntl
import os
import subprocess
from contextlib import contextmanager

import pytest

from flexdriver._util import loopdev
from flexdriver.backends.base import NewVolume, Node
from flexdriver.errors import RefusedError, UnreachableError
from flexdriver.testing import Conformance, Rig, make_backend
from flexdriver.units import MIB


def open_loop(loop_folder, installation="one"):
    folder = loop_folder / installation
    folder.mkdir(exist_ok=True)
    return make_backend(loop_folder / "state", {"type": "loop", "path": str(folder)})


class TestConformance(Conformance):
    @pytest.fixture
    def rig(self, loop_folder):
        @contextmanager
        def outage():
            (loop_folder / "one").rename(loop_folder / "away")
            yield
            (loop_folder / "away").rename(loop_folder / "one")

        def foreign():
            (loop_folder / "one" / "old.raw").write_bytes(bytes(MIB))
            return "old.raw"

        def clutter():
            folder = loop_folder / "one"
            for name in "x" * 250, os.fsdecode(b"caf\xe9"), "copy of db", ".snapshots/stray":
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / f"{name}.img").write_bytes(b"")
            (folder / "folder.img").mkdir()
            (folder / ".aliases/lost+found").mkdir(parents=True)
            (folder / ".aliases/junk").write_bytes(b"\xff")

        return Rig(
            lambda installation: open_loop(loop_folder, installation),
            Node("node-a"),
            Node("node-b." + "long." * 20 + "example"),
            size=4 * MIB,
            outage=outage,
            foreign=foreign,
            clutter=clutter,
            spoilers=[lambda volume: os.truncate(loop_folder / "one" / f"{volume.name}.img", 0)],
            gaps=[lambda volume: outage()],
        )


@pytest.fixture
def backend(loop_folder):
    return open_loop(loop_folder)


@pytest.fixture
def volume(backend):
    return backend.create(NewVolume("db", 4 * MIB))


def test_unmap_fences_a_writer_that_has_the_device_open(backend, volume):
    host, image = backend.host(Node("a")), backend.folder / "db.img"
    backend.map(volume, host)
    (device,) = [each for each in loopdev.scan() if each.label == loopdev.label(volume.id, "a")]
    with open(device.path, "r+b", buffering=0) as disk:
        disk.write(b"before")
        os.fsync(disk.fileno())
        backend.unmap(volume, host)
        fenced = image.read_bytes()
        with pytest.raises(OSError, match=r"No space|Input/output"):  # noqa: PT012
            os.pwrite(disk.fileno(), b"after!", 0)
            os.fsync(disk.fileno())
    loopdev.discard(device.number)
    assert fenced.startswith(b"before")
    assert image.read_bytes() == fenced
    assert backend.holders(volume) == []


def test_an_admins_own_loop_device_counts_as_a_holder(backend, volume):
    device = subprocess.check_output(
        ["losetup", "--find", "--show", backend.folder / "db.img"], text=True
    ).strip()
    try:
        with pytest.raises(RefusedError, match=f"{device}, which flexdriver did not make"):
            backend.map(volume, backend.host(Node("a")))
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def test_a_holder_on_another_kernel_is_not_taken_for_none(backend, volume):
    with open(backend.folder / "db.img", "rb") as image:
        fcntl.flock(image, fcntl.LOCK_SH)
        with pytest.raises(UnreachableError, match="cannot reach"):
            backend.holders(volume)


def test_copies_have_the_data_and_stay_sparse(backend, volume):
    with open(backend.folder / "db.img", "r+b") as image:
        image.write(b"monday")
        image.flush()
        snapshot = backend.create_snapshot(volume, "monday")
        os.pwrite(image.fileno(), b"friday", 0)
    backend.create(NewVolume("restored", 8 * MIB, source=snapshot))
    backend.create(NewVolume("clone", 1, source=volume))
    restored, clone = backend.folder / "restored.img", backend.folder / "clone.img"
    assert (restored.read_bytes()[:6], clone.read_bytes()[:6]) == (b"monday", b"friday")
    assert (restored.stat().st_size, clone.stat().st_size) == (8 * MIB, 4 * MIB)
    assert restored.stat().st_blocks * 512 < MIB


def test_a_volume_larger_than_the_disk_leaves_nothing(backend):
    with pytest.raises(RefusedError, match="no room for 512Pi"):
        backend.create(NewVolume("huge", 2**59))
    assert [path.name for path in backend.folder.iterdir() if "huge" in path.name] == []


def test_an_unmap_that_was_killed_after_its_fence_leaves_no_device(backend, volume):
    label = loopdev.label(volume.id, "a")
    backend.map(volume, backend.host(Node("a")))
    loopdev.fence(next(each for each in loopdev.scan() if each.label == label))
    assert backend.holders(volume) == []
    assert label not in [each.label for each in loopdev.scan()]


def test_a_volume_that_is_deleted_during_a_list_is_left_out(backend, volume, monkeypatch):
    backend.delete(volume)
    monkeypatch.setattr(backend, "volumes", lambda: [volume])
    assert backend.all_holders() == {}


def test_a_snapshot_whose_origin_is_forgotten_hides_no_other(backend, volume):
    for name in "monday", "tuesday":
        backend.create_snapshot(volume, name)
    (backend.folder / ".snapshots/monday.of").unlink()
    assert [(each.name, each.volume) for each in backend.snapshots()] == [("monday", ""), ("tuesday", "db")]
