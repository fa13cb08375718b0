"""`volume` and `attached` are for the test modules that define the fixtures `backend` and `host`."""

import pytest

from flexdriver.backends.base import NewVolume
from flexdriver.units import GIB


@pytest.fixture(autouse=True)
def _short_deadlines_do_not_count_work(request):
    """The labs keep real time: their other side is not in this process."""
    if not {"host", "long"} & {marker.name for marker in request.node.iter_markers()}:
        request.getfixturevalue("waiting_clock")


@pytest.fixture
def volume(backend):
    return backend.create(NewVolume("pv-a", GIB))


@pytest.fixture
def attached(backend, volume, host):
    backend.map(volume, host)
    return volume
