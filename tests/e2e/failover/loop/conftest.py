"""One cluster with the fast profile for this folder's tests, or the kept lab that LAB names."""

import os

import pytest

from tests.e2e.failover.scene import Scene, start_fast_lab
from tests.lab.driver_cluster import DriverCluster
from tests.lab.fixtures import pytest_runtest_makereport  # noqa: F401


@pytest.fixture(scope="package")
def cluster():
    if kept := os.environ.get("LAB"):
        yield DriverCluster(kept)
        return
    with start_fast_lab(workers=2, masters=2) as cluster:
        yield cluster


@pytest.fixture
def scene(cluster):
    scene = Scene(cluster)
    for master in cluster.masters:
        scene.wait_for_verdict("alive", len(cluster.nodes), master)
    yield scene
    scene.mend()
