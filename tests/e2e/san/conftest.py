"""One lab for the whole run: an array, and two nodes with the bundle installed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.san.scenario import San, reset
from tests.lab.guest_driver import Driver
from tests.lab.guests import Lab
from tests.lab.storage import Storage
from tests.standins.targetd import Targetd


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.boot("node1", "node2", "array")
        yield lab


@pytest.fixture(scope="session")
def storage(lab):
    return Storage(lab.guests["array"])


@pytest.fixture(scope="session")
def drivers(lab):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(Driver, (lab.guests["node1"], lab.guests["node2"])))


@pytest.fixture
def node1(drivers, storage):
    """A Driver on a guest that is as it was after the install."""
    reset(drivers[0].guest, storage)
    return drivers[0]


@pytest.fixture
def node2(drivers, storage):
    reset(drivers[1].guest, storage)
    return drivers[1]


@pytest.fixture
def san(lab, storage, node1, node2):
    """Both nodes, configured for an empty targetd."""
    with lab.inside():
        server = Targetd(storage, host=lab.address)
    with server:
        yield San(server, node1, node2)
