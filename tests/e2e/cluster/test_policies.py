"""What the shipped RBAC and admission policies refuse."""

import pytest

from tests.lab import manifests
from tests.lab.installation import HAS_POLICIES, NAMESPACE
from tests.lab.kube import ApiError
from tests.lab.waiting import wait_until

needs_policies = pytest.mark.skipif(not HAS_POLICIES, reason="admission policies need Kubernetes 1.30")


@pytest.fixture
def agent(cluster):
    """The API server, as the first worker's agent sees it."""
    pod = cluster.driver_pod("node", cluster.workers[0])
    token = cluster.exec(pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/token", NAMESPACE, "agent")
    for node in cluster.workers:
        wait_until(lambda node=node: cluster.get("noderecord", node.name), f"the record of {node.name}")
    return cluster.with_token(token.stdout)


@needs_policies
def test_an_inline_volume_is_refused(cluster, name):
    pod = manifests.pod(name)
    pod["spec"]["volumes"] = [{"name": "data", "flexVolume": {"driver": manifests.DRIVER}}]

    with pytest.raises(ApiError, match="use a PersistentVolumeClaim"):
        cluster.apply(pod)
    assert cluster.get("pod", name) is None


@needs_policies
def test_an_agent_can_write_its_own_record_and_no_other(cluster, agent):
    own, other = (node.name for node in cluster.workers)

    assert agent.patch("noderecord", f"{own}/status", {"status": {"note": "mine"}})["status"]["note"]
    agent.patch("noderecord", f"{own}/status", {"status": {"note": None}})

    with pytest.raises(ApiError, match="only the record of its own node"):
        agent.patch("noderecord", f"{other}/status", {"status": {"note": "theirs"}})


@needs_policies
def test_an_agent_cannot_beat_for_another_node(cluster, agent):
    beat = {
        "apiVersion": "flexdriver.io/v1",
        "kind": "Heartbeat",
        "metadata": {"name": cluster.workers[1].name},
    }
    with pytest.raises(ApiError, match="only the record of its own node"):
        agent.request("POST", "/apis/flexdriver.io/v1/heartbeats", json=beat)


def test_an_agent_can_change_no_list_and_no_node_and_read_no_secret(cluster, agent):
    own = cluster.workers[0].name
    for attempt in (
        lambda: agent.patch("noderecord", own, {"spec": {"note": "mine"}}),
        lambda: agent.patch("node", f"{own}/status", {"status": {"volumesInUse": None}}),
        lambda: agent.list("secrets", NAMESPACE),
    ):
        with pytest.raises(ApiError, match="forbidden"):
            attempt()
