from functools import partial

import pytest

from tests.unit.control.conftest import array, attacher, clock, ports
from tests.unit.controller.records import Records

__all__ = ["array", "attacher", "clock", "ports"]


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
