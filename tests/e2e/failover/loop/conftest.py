"""A cluster with the fast profile for each front end, or the kept lab that LAB names."""

import os

import pytest

from tests.e2e.failover.scene import Scene, on_masters, start_fast_lab
from tests.lab.driver_cluster import DriverCluster
from tests.lab.fixtures import EITHER_FRONT_END


@pytest.fixture(scope="package", params=EITHER_FRONT_END)
def cluster(request):
    if kept := os.environ.get("LAB"):
        yield DriverCluster(kept)
        return
    with start_fast_lab(workers=2, masters=2, **on_masters(request.param)) as cluster:
        yield cluster


@pytest.fixture
def scene(cluster):
    scene = Scene(cluster)
    scene.wait_until_all_alive()
    yield scene
    scene.mend()
