"""One cluster for all of this folder's tests. Each leaves its nodes on and its config as found."""

import os
import secrets

import pytest

from tests.lab.driver_cluster import DriverCluster

# A kubelet learns that a volume is attached at its next status update, by default every 10 s.
KUBELET = {"nodeStatusUpdateFrequency": "2s"}
# A restarted controller-manager waits for its own old Lease to run out, by default for 15 s.
CONTROLLER_MANAGER = ("--leader-elect-lease-duration=8s", "--leader-elect-renew-deadline=7s")


@pytest.fixture(scope="session")
def cluster():
    """One master and two workers, with flexdriver installed; or the kept lab that LAB names."""
    if kept := os.environ.get("LAB"):
        yield DriverCluster(kept)
        return
    with DriverCluster.start(kubelet=KUBELET, controller_manager=CONTROLLER_MANAGER) as cluster:
        yield cluster


@pytest.fixture
def name(cluster):
    """A new name. Workloads, claims and PVs whose names start with it are deleted afterwards."""
    name = f"t{secrets.token_hex(3)}"
    yield name
    for kind in ("deployments", "statefulsets", "pods", "persistentvolumeclaims", "persistentvolumes"):
        for item in cluster.list(kind):
            if item["metadata"]["name"].startswith(name):
                cluster.delete(kind, item["metadata"]["name"])
