"""Claims whose first wish cannot be met, against Kubernetes' own controllers."""

import pytest

from tests.e2e.cluster.test_provisioning import bound, claim, provisioned, size_of_data, storage_class
from tests.lab import manifests
from tests.lab.tools import MINOR
from tests.lab.waiting import wait_until

SELECTED_NODE = "volume.kubernetes.io/selected-node"


def clear_away(cluster, name):
    cluster.delete("pod", name)
    cluster.delete("persistentvolumeclaim", name)
    wait_until(lambda: not provisioned(cluster), "the storage to be empty")


@pytest.mark.skipif(MINOR < 32, reason="before 1.32 a claim's request cannot be lowered")
def test_a_refused_request_holds_up_no_pod_and_can_be_lowered(cluster, name):
    def status():
        return cluster.get("persistentvolumeclaim", name)["status"]

    def request(size):
        cluster.patch("persistentvolumeclaim", name, {"spec": {"resources": {"requests": {"storage": size}}}})

    cluster.apply(storage_class(name, parameters={"fsType": "xfs"}), claim(name, name, "64Mi"))
    pv = bound(cluster, name)
    assert status()["capacity"] == {"storage": "300Mi"}
    request("100Ti")
    wait_until(lambda: "no room for 100Ti" in str(status().get("conditions")), "the claim to say why")
    cluster.apply(manifests.pod(name, [name]))
    cluster.wait_for_pod(name)
    before = size_of_data(cluster, name)
    assert [each["type"] for each in status()["conditions"]] == ["ControllerResizeError"]

    request("500Mi")
    wait_until(lambda: status()["capacity"] == {"storage": "500Mi"}, "the growth")
    assert not status().get("conditions")
    assert cluster.get("persistentvolume", pv)["spec"]["capacity"] == {"storage": "500Mi"}
    assert size_of_data(cluster, name) - before > 180
    clear_away(cluster, name)


def test_a_claim_for_a_deleted_node_is_scheduled_again_and_its_pv_keeps_its_finalizer(cluster, name):
    stranded = claim(name, name)
    stranded["metadata"]["annotations"] = {SELECTED_NODE: "deleted"}
    cluster.apply(storage_class(name, volumeBindingMode="WaitForFirstConsumer"), stranded)
    # The pod comes later: a scheduler that retries it on a stale copy of the claim waits five minutes.
    wait_until(
        lambda: (
            SELECTED_NODE not in cluster.get("persistentvolumeclaim", name)["metadata"].get("annotations", {})
        ),
        "the claim to be handed back",
    )
    cluster.apply(manifests.pod(name, [name]))
    cluster.wait_for_pod(name)
    pv = bound(cluster, name)
    assert pv in cluster.flexdriver("failover", "clean-up").stdout
    wait_until(
        lambda: "flexdriver.io/reclaim" in cluster.get("persistentvolume", pv)["metadata"]["finalizers"],
        "the finalizer",
    )
    clear_away(cluster, name)
