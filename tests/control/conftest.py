from functools import partial

import pytest

from flexdriver.control.attacher import Attacher
from tests.control.model import Array, ArrayBackend, MemoryPorts
from tests.control.records import Records


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def array():
    return Array(sizes={"db": 100, "logs": 100})


@pytest.fixture
def ports(tmp_path):
    return MemoryPorts(tmp_path)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def attacher(array, ports, clock, tmp_path):
    return Attacher(ArrayBackend(array, tmp_path), ports, clock)


@pytest.fixture
def make_cluster(tmp_path, monkeypatch):
    return partial(Records, tmp_path, monkeypatch)


@pytest.fixture
def cluster(make_cluster):
    """The pod `db` runs on the node `a` with the volume `db`."""
    made = make_cluster()
    made.use("db", "a")
    made.lists.clear()
    return made
