"""One cluster that serves both front ends, or the kept lab that LAB names."""

import os

import pytest

from tests.e2e.failover.scene import Scene, start_fast_lab
from tests.lab.driver_cluster import DriverCluster

FRONT_ENDS = ["flexvolume", "csi"]


@pytest.fixture(scope="package")
def cluster():
    if kept := os.environ.get("LAB"):
        yield DriverCluster(kept)
        return
    with start_fast_lab(front_ends=FRONT_ENDS) as cluster:
        yield cluster


@pytest.fixture(params=[pytest.param("flexvolume", marks=pytest.mark.long), "csi"])
def scene(cluster, request):
    """Its volumes and classes name one front end."""
    cluster.front_ends.sort(key=lambda each: each != request.param)
    scene = Scene(cluster)
    scene.wait_until_all_alive()
    yield scene
    cluster.front_ends = list(FRONT_ENDS)
    cluster.flexdriver("failover", "resume")
    scene.mend()
