import os

import pytest
from hypothesis import settings

from flexdriver import loopdev
from tests.driver import Driver

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """Keep the developer's driver and cluster out of reach."""
    for name in "FLEXDRIVER_CONFIG", "FLEXDRIVER_DRIVER", "FLEXDRIVER_NODE", "KUBECONFIG":
        os.environ.pop(name, None)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture
def loop_folder(tmp_path):
    """A folder for images. Whatever loop devices are left on them are removed afterwards."""
    yield tmp_path
    images = {(status.st_dev, status.st_ino) for status in map(os.stat, tmp_path.rglob("*.img"))}
    for device in loopdev.scan():
        if device.file in images:
            loopdev.fence(device)
            loopdev.free(device)


@pytest.fixture
def driver(loop_folder):
    return Driver(loop_folder)
