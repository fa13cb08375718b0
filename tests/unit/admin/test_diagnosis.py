"""status, explain and doctor, over a cluster that is given as values."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

from flexdriver import __version__
from flexdriver.admin.cluster_state import ClusterState
from flexdriver.admin.doctor import cluster_findings
from flexdriver.admin.drill import Drill
from flexdriver.admin.explain import look_up, obstacles
from flexdriver.admin.status import status_rows
from flexdriver.admin.storage import Storage, StorageReport
from flexdriver.admin.volumes import VolumeRow
from flexdriver.controller.failover.outlook import Outlook
from flexdriver.errors import AbsentError, RefusedError
from flexdriver.kube.objects import Node, PersistentVolume, PersistentVolumeClaim, Pod, StorageClass
from flexdriver.kube.records import NodeRecord
from tests.unit.controller.failover import objects
from tests.unit.controller.failover.objects import DRIVER


def by_key(kind, *bodies):
    return {each.key: each for each in (msgspec.convert(body, kind) for body in bodies)}


def cluster_with(holders=("a",), attached="a", pods=None, down="", error="", kind="loop", iqns=None):
    """The pod ns/db runs on the node a, with the claim, the PV and the volume `data`."""

    def node(name):
        body = objects.node(name, attached=["data"] * (name in attached))
        body["status"]["conditions"] = [{"type": "Ready", "status": "Unknown" if name in down else "True"}]
        return body

    def record(name):
        return {
            "metadata": {"name": name},
            "status": {"version": __version__, "iqns": iqns or [f"iqn.{name}"]},
        }

    pv = objects.pv("data")
    pv["spec"]["claimRef"] = {"namespace": "ns", "name": "data"}
    claim = {"metadata": pv["spec"]["claimRef"], "spec": {"volumeName": "data"}, "status": {"phase": "Bound"}}
    volumes = {} if holders is None else {"data": VolumeRow("array", DRIVER, "data", "1", 1, list(holders))}
    return ClusterState(
        nodes=by_key(Node, *map(node, "ab")),
        records=by_key(NodeRecord, *map(record, "ab")),
        pods=by_key(Pod, *(pods or [objects.pod("db", "data")])),
        claims=by_key(PersistentVolumeClaim, claim),
        pvs=by_key(PersistentVolume, pv),
        report=StorageReport(__version__, {DRIVER: Storage("array", kind, volumes, error)}),
    )


def faults(cluster):
    return [f"{each.subject}: {each.message}" for each in cluster_findings(cluster) if each.level != "ok"]


def test_a_healthy_cluster_has_nothing_wrong():
    cluster = cluster_with()
    (row,) = status_rows(cluster)
    assert (row.claim, row.pods, row.nodes, row.holders, row.problem) == (
        "ns/data",
        ["db"],
        ["a"],
        ["a"],
        None,
    )
    assert faults(cluster) == []
    assert [obstacles(cluster, look_up(cluster, name, "ns")) for name in ("db", "pvc/data", "pv/data")] == [
        []
    ] * 3


@pytest.mark.parametrize(
    ("state", "problem", "cause"),
    [
        ({"holders": None}, "missing on the storage", "does not exist on the storage"),
        ({"holders": ()}, "Kubernetes and the storage disagree", "was unmapped from a"),
        ({"down": "a"}, "its holder is down", "its node a is down"),
        ({"error": "wrong password"}, "pod ns/db: wrong password", "wrong password"),
    ],
)
def test_status_and_explain_name_the_fault_of_a_running_pod(state, problem, cause):
    cluster = cluster_with(**state)
    assert [row.problem for row in status_rows(cluster)] == [problem]
    (obstacle,) = obstacles(cluster, cluster.pods["ns/db"])
    assert (obstacle.step, cause in obstacle.cause) == ("run", True)


@pytest.mark.parametrize(
    ("state", "step", "cause"),
    [
        ({"down": "a"}, "attach", "held by a, which is down"),
        ({}, "attach", "in use by the pod db on a"),
        ({"holders": ["backup-server"]}, "attach", "not a node of this cluster"),
        ({"holders": (), "attached": ""}, "attach", "has not attached data to b"),
        ({"holders": "b", "attached": "b"}, "mount", "has not mounted data"),
    ],
)
def test_explain_names_the_step_at_which_a_new_pod_waits(state, step, cause):
    pods = [objects.pod("db", "data"), objects.pod("next", "data", on="b", phase="Pending")]
    cluster = cluster_with(pods=pods, **state)
    (obstacle,) = obstacles(cluster, cluster.pods["ns/next"])
    assert (obstacle.step, cause in obstacle.cause) == (step, True)


def test_a_wrong_name_or_kind_is_named():
    with pytest.raises(AbsentError, match="no pod or claim or pv named 'web'"):
        look_up(cluster_with(), "web", "ns")
    with pytest.raises(AbsentError, match="namespace shop"):
        look_up(cluster_with(), "shop/db", "ns")
    assert look_up(cluster_with(), "ns/db", "default").key == "ns/db"


def test_a_volume_with_no_pv_is_an_orphan():
    cluster = cluster_with()
    cluster.pvs.clear()
    assert [(row.volume, row.problem) for row in status_rows(cluster)] == [("data", "orphan: no PV")]


def test_a_controller_that_does_not_answer_is_an_error_and_the_holders_are_unknown():
    cluster = cluster_with()
    cluster.report = None
    assert faults(cluster) == ["controller: no flexdriver controller answers from the master"]
    assert [row.holders for row in status_rows(cluster)] == [None]


@pytest.mark.parametrize(
    "kind", ["ibm-svc", "ibm-connect", "targetd", "gluster-block", "loop", "ebs", "acme"]
)
def test_two_nodes_with_one_initiator_matter_only_on_a_san(kind):
    expected = ["node b: has the initiator iqn.same, as a has"] * (kind not in ("loop", "ebs", "acme"))
    assert faults(cluster_with(kind=kind, iqns=["iqn.same"])) == expected


def test_the_controllers_verdict_counts_before_kubernetes_has_noticed():
    cluster = cluster_with()
    outlook = Outlook("ns/db", "a", ["data"])
    cluster.report = replace(cluster.report, verdicts={"a": "dead"}, outlooks=[outlook])
    assert "node a: is dead, with the pods ns/db" in faults(cluster)
    assert [each.cause for each in obstacles(cluster, cluster.pods["ns/db"])] == ["its node a is down"]
    assert [row.problem for row in status_rows(cluster)] == ["its holder is down"]


@pytest.mark.parametrize(("minutes", "message"), [(1, "is still starting"), (5, "is not Ready")])
def test_the_driver_pod_of_a_node_that_boots_is_given_time(minutes, message):
    labels = {"app.kubernetes.io/name": "flexdriver", "app.kubernetes.io/component": "node"}
    pods = [objects.pod(f"agent-{node}", on=node, labels=labels) for node in "ab"]
    since = datetime.now(UTC) - timedelta(minutes=minutes)
    for pod, ready in zip(pods, ("False", "True"), strict=True):
        pod["status"]["conditions"] = [{"type": "Ready", "status": ready, "lastTransitionTime": since}]
    assert faults(cluster_with(pods=pods)) == [f"node a: its flexdriver pod {message}"]


def test_the_drill_says_that_storage_cannot_fence_and_makes_nothing():
    cluster = cluster_with()
    cluster.classes = by_key(StorageClass, {"metadata": {"name": "fast"}, "provisioner": DRIVER})
    cluster.report.drivers[DRIVER] = Storage("gluster", "gluster-block", can_fence=False)
    with pytest.raises(RefusedError, match="the backend gluster cannot fence"):
        Drill(None, cluster, "", 1, ("", ""))


def test_a_claim_in_another_namespace_is_pointed_out():
    cluster = cluster_with(pods=[objects.pod("db", "data", namespace="shop")])
    (obstacle,) = obstacles(cluster, cluster.pods["shop/db"])
    assert obstacle.cause == "there is no claim shop/data, but ns/data"
