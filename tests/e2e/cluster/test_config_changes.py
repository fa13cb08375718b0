"""The machines follow the ConfigMap, unless it is wrong."""

import pytest

from tests.e2e.cluster import scenario
from tests.lab import installation
from tests.lab.installation import NAMESPACE
from tests.lab.kube import is_ready
from tests.lab.waiting import wait_until


@pytest.fixture
def good_config(cluster):
    config = cluster.current_config()
    yield config
    cluster.configure(config)
    installation.wait_until_rolled_out(cluster)


def test_a_wrong_config_is_passed_over_and_the_next_good_one_is_followed(cluster, name, good_config):
    def has_complained(node):
        installation.hurry_config(cluster)
        return "state_dir" in cluster.logs(cluster.driver_pod("node", node), NAMESPACE, "installer")

    cluster.configure(f"state_dir = 7\n{good_config}", wait=False)
    wait_until(lambda: all(map(has_complained, cluster.nodes.values())), "each installer", interval=1)

    assert {cluster.installed_config(node) for node in cluster.nodes.values()} == {good_config}
    pod = scenario.start_writer(cluster, name)
    wait_until(lambda: not any(map(is_ready, installation.pods(cluster, "node"))), "no installer Ready")

    cluster.configure(f'log_file = "/var/log/{name}.log"\n{good_config}')
    moved = scenario.evict(cluster, name, pod)
    assert "mountdevice" in moved.node.log(name)
