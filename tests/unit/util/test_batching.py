import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from flexdriver._util import batching
from flexdriver._util.batching import Batcher
from tests.lab.waiting import wait_until


@pytest.fixture
def busy(request):
    """A batcher whose first batch of the key "a" hangs until `go` is set."""
    batcher = Batcher(overtake_after=getattr(request, "param", 3600))
    began, go = threading.Event(), threading.Event()
    with ThreadPoolExecutor(8) as batcher.pool:
        batcher.go = go
        batcher.pool.submit(batcher.submit, "a", 0, lambda _: (began.set(), go.wait()))
        began.wait()
        yield batcher
        go.set()


def join(batcher, work, items):
    futures = [batcher.pool.submit(batcher.submit, "a", item, work) for item in items]
    wait_until(lambda: len(getattr(batcher._open.get("a"), "items", ())) == len(items), "all", 60, 0.01)
    batcher.go.set()
    return futures


def test_those_who_come_late_share_the_next_batch_and_never_the_running_one(busy):
    assert [each.result() for each in join(busy, sorted, [1, 2, 3])] == [[1, 2, 3]] * 3


def test_a_failure_reaches_every_caller_and_no_later_one(busy):
    futures = join(busy, lambda _: 1 / 0, [1, 2])
    assert [type(each.exception()) for each in futures] == [ZeroDivisionError] * 2
    assert busy.submit("a", 3, list) == [3]
    assert busy._open == busy._latest == {}


@pytest.mark.parametrize(("busy", "key"), [(0.01, "a"), (3600, "b")], indirect=["busy"])
def test_a_batch_that_hangs_holds_up_no_other(busy, key):
    assert busy.submit(key, 1, list) == [1]


@pytest.mark.parametrize(("arrivals", "start"), [([], 10), ([3, 12], 22), (range(5, 100, 5), 40)])
def test_a_batch_starts_after_a_quiet_window_or_after_four_windows(monkeypatch, arrivals, start):
    batcher = Batcher(window=10)
    clock = SimpleNamespace(now=0)

    def sleep(seconds):
        clock.now += seconds
        batcher._open["a"].last_joined_at = max((time for time in arrivals if time <= clock.now), default=0)

    monkeypatch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    assert batcher.submit("a", 1, lambda items: clock.now) == start


@pytest.mark.parametrize(("callers", "seconds"), [(1, 0.025), (20, 0.06), (500, 0.1)])
def test_the_more_callers_wait_the_longer_a_batch_stays_open(busy, callers, seconds):
    busy._latest["a"].items *= callers
    assert busy._delay_under_load() == pytest.approx(seconds)
