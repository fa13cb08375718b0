"""`volume` and `attached` are for the test modules that define the fixtures `backend` and `host`."""

import pytest

from flexdriver.backends.base import NewVolume
from flexdriver.units import GIB


@pytest.fixture(autouse=True)
def _short_deadlines_do_not_count_work(waiting_clock):
    pass


@pytest.fixture
def volume(backend):
    return backend.create(NewVolume("pv-a", GIB))


@pytest.fixture
def attached(backend, volume, host):
    backend.map(volume, host)
    return volume
