import itertools
import threading
from types import SimpleNamespace

import pytest

from flexdriver.backends import readings


@pytest.fixture
def holders():
    counter = itertools.count(1)
    return readings.reusable(lambda volume="db": next(counter))


@pytest.fixture
def hosts():
    counter = itertools.count(1)
    return readings.lasting(lambda: next(counter))


def test_outside_an_operation_every_read_is_fresh(holders, hosts):
    with readings.operation():
        holders(), hosts()
    with readings.next_step():
        assert [holders(), hosts(), hosts()] == [2, 2, 3]


def test_only_a_steps_first_look_at_the_same_thing_is_spared(holders):
    with readings.operation():
        assert [holders(), holders()] == [1, 2]
        with readings.next_step():
            assert [holders("other"), holders(), holders()] == [3, 2, 4]


def test_nothing_that_was_read_before_a_change_serves_after_it(holders, hosts):
    with readings.operation():
        assert [holders(), hosts(), hosts()] == [1, 1, 1]
        with readings.next_step():
            assert [holders(), hosts()] == [1, 1]
        with readings.next_step():
            assert [holders(), hosts()] == [2, 2]


def test_an_old_reading_is_not_reused(holders, monkeypatch):
    times = iter([0, 6])
    monkeypatch.setattr(readings, "time", SimpleNamespace(monotonic=lambda: next(times)))
    with readings.operation():
        holders()
        with readings.next_step():
            assert holders() == 2


def test_another_threads_reading_is_not_reused(hosts):
    seen = []
    with readings.operation():
        hosts()
        (thread := threading.Thread(target=lambda: seen.append(hosts()))).start()
        thread.join()
    assert seen == [2]
