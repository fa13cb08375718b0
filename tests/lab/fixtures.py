"""What pytest needs in a conftest.py whose tests use a cluster lab: import them there."""

import pytest

from tests.lab.cluster import Cluster

EITHER_FRONT_END = ["flexvolume", pytest.param("csi", marks=pytest.mark.csi)]
"""The params of a fixture whose tests are to run once for each."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Add the lab's logs and events to a failure, before any fixture tidies up."""
    report = yield
    if report.failed and report.when == "call":
        for value in item.funcargs.values():
            if isinstance(value, Cluster):
                report.sections.append(("the lab", value.report()))
    return report
