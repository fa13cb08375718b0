import os
import threading
import time

import pytest

from flexdriver._util import loopdev


@pytest.fixture
def fenced(loop_folder):
    label = loopdev.label(os.urandom(8).hex(), "a")
    with (loop_folder / "data.img").open("w+b") as image:
        image.truncate(2**20)
        loopdev.create(image.fileno(), label)
    (device,) = [each for each in loopdev.scan() if each.label == label]
    loopdev.fence(device)
    yield device
    loopdev.discard(device.number)


def test_a_device_that_is_open_for_a_moment_leaves_no_node_behind(fenced, monkeypatch):
    monkeypatch.setattr(loopdev, "_DISCARD_SECONDS", 60)  # However busy the machine is.
    scanner = threading.Timer(0.05, os.close, [os.open(fenced.path, os.O_RDONLY)])
    scanner.start()
    loopdev.free(fenced)
    scanner.join()
    assert not fenced.path.exists()


def test_a_device_that_is_claimed_as_by_a_mount_is_not_waited_for(fenced, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    with open(os.open(fenced.path, os.O_RDONLY | os.O_EXCL)):
        loopdev.free(fenced)
        assert (pauses, fenced.path.exists()) == ([], True)
