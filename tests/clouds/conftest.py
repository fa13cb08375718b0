"""For the test modules that define the fixtures `backend` and `host`."""

import pytest

from flexdriver.backends.base import NewVolume
from flexdriver.units import GIB


@pytest.fixture
def volume(backend):
    return backend.create(NewVolume("pv-a", GIB))


@pytest.fixture
def attached(backend, volume, host):
    backend.map(volume, host)
    return volume
