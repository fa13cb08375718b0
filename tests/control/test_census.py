import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from flexdriver.backends.base import Holder
from flexdriver.callouts import Call
from flexdriver.control.census import MAX_AGE, Census
from flexdriver.control.controller import Controller
from flexdriver.errors import BusyError, ThrottledError

HOLDERS = {"db": [Holder("a", "a")]}


def test_callers_share_one_reading_until_it_is_old(clock):
    census = Census(read := Mock(return_value=HOLDERS), clock)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: census.refresh(), range(50)))
    assert (read.call_count, census.holder_of("db")) == (1, "a")
    clock.now += MAX_AGE
    census.refresh()
    assert read.call_count == 2


def test_storage_that_fails_is_not_asked_again_for_each_volume(clock):
    census = Census(read := Mock(side_effect=[ThrottledError("too many requests"), HOLDERS]), clock)
    for _ in range(3):
        with pytest.raises(BusyError, match="too many requests"):
            census.refresh()
    assert read.call_count == 1
    clock.now += 10
    census.refresh()
    assert census.holder_of("db") == "a"


def test_a_reading_that_is_old_when_it_ends_fails(clock):
    def read():
        clock.now += MAX_AGE
        return HOLDERS

    with pytest.raises(BusyError, match="took over"):
        Census(read, clock).refresh()


def test_the_controller_answers_isattached_from_one_list(attacher, array, site):
    site.claimant = lambda host: host
    array.maps = {("db", "a"): 0, ("logs", "a"): 1}
    controller = Mock(_runtime=Mock(attachers={"driver": attacher}))
    for name in "db", "logs":
        call = Call("isattached", [json.dumps({"volume": name}), "a"])
        assert Controller._answer(controller, "driver", call) == {"status": "Success", "attached": True}
        array.hooks["find"] = Mock(side_effect=ThrottledError("too many requests"))


def test_a_controller_whose_failover_has_stalled_is_not_ready():
    controller = Mock(_servers={})
    controller._runtime.failover.why_not_working.return_value = ""
    assert Controller._why_not_ready(controller) == ""
    controller._runtime.failover.why_not_working.return_value = "it has not judged the nodes"
    assert Controller._why_not_ready(controller) == "it has not judged the nodes"
