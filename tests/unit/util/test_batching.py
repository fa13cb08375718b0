import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flexdriver._util import batching
from flexdriver._util.batching import Batcher
from tests.lab.waiting import wait_until


@pytest.fixture
def busy():
    """A batcher whose first batch of the key "a" hangs until `go` is set."""
    batcher, began, go = Batcher(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(8) as batcher.pool:
        batcher.go = go
        batcher.pool.submit(batcher.submit, "a", 0, lambda _: (began.set(), go.wait()))
        began.wait()
        yield batcher
        go.set()


def join(batcher, work, items):
    futures = [batcher.pool.submit(batcher.submit, "a", item, work) for item in items]
    wait_until(lambda: len(getattr(batcher._gathering.get("a"), "items", ())) == len(items), "all", 60, 0.01)
    batcher.go.set()
    return futures


def test_those_who_come_late_share_the_next_batch_and_never_the_running_one(busy, monkeypatch):
    monkeypatch.setattr(batching, "_PATIENCE", 60)
    assert [each.result() for each in join(busy, sorted, [1, 2, 3])] == [[1, 2, 3]] * 3


def test_a_failure_reaches_every_caller_and_no_later_one(busy, monkeypatch):
    monkeypatch.setattr(batching, "_PATIENCE", 60)
    futures = join(busy, lambda _: 1 / 0, [1, 2])
    assert [type(each.exception()) for each in futures] == [ZeroDivisionError] * 2
    assert busy.submit("a", 3, list) == [3]
    assert busy._gathering == busy._latest == {}


@pytest.mark.parametrize("key", ["a", "b"])
def test_a_batch_that_hangs_holds_up_no_other(busy, monkeypatch, key):
    monkeypatch.setattr(batching, "_PATIENCE", 0.01 if key == "a" else 3600)
    assert busy.submit(key, 1, list) == [1]
