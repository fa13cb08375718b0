import pytest

from flexdriver.control.attacher import Attacher
from tests.control.model import Array, ArrayBackend, MemorySite


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def array():
    return Array(sizes={"db": 100, "logs": 100})


@pytest.fixture
def site(tmp_path):
    return MemorySite(tmp_path)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def attacher(array, site, clock, tmp_path):
    return Attacher(ArrayBackend(array, tmp_path), site, clock)
