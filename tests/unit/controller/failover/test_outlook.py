"""`failover check`, held to what failover then does."""

import json

import pytest

from flexdriver.controller.failover import metrics
from flexdriver.kube.objects import Node, PersistentVolume, Pod
from flexdriver.kube.records import NodeRecord
from tests.e2e.admin.asking import command_of
from tests.unit.controller.failover.test_plan import HOST_PATH, OPT_OUT

HOST = "kubernetes.io/hostname"


@pytest.fixture
def check(world, run):
    for name in "abcde":
        world.api.edit(NodeRecord, name, {"status": {"version": "1"}})
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        world.api.edit(Node, name, {"metadata": {"labels": {HOST: name}}, "status": ready})

    def check():
        result = run("failover", "check", "--json")
        return result.exit_code, {row["pod"].removeprefix("ns/"): row for row in json.loads(result.stdout)}

    return check


def warnings(check):
    code, rows = check()
    assert code == 0
    return [each["message"] for each in rows["db"]["warnings"]]


@pytest.mark.parametrize(
    ("options", "code", "why"),
    [
        ({}, 0, ""),
        ({"annotations": OPT_OUT}, 0, "annotation"),
        ({"owner": None}, 1, "nothing would recreate"),
        ({"tolerations": [{"operator": "Exists"}]}, 1, "tolerates"),
        ({"volumes": [HOST_PATH]}, 1, "folder of the node"),
        ({"volumes": [{"name": "x", "iscsi": {}}]}, 1, "another driver"),
    ],
)
def test_the_forecast_is_what_then_happens(world, check, options, code, why):
    extra = options.get("volumes", [])
    world.add_pod("other", "second", **{key: value for key, value in options.items() if key != "volumes"})
    world.api.edit(Pod, "ns/other", {"spec": {"volumes": [*world.pod("other").spec.volumes, *extra]}})
    world.run(31)

    exit_code, rows = check()

    assert (exit_code, metrics.AT_RISK._value.get(), why in rows["other"]["why"]) == (code, code, True)
    world.power_off("a")
    world.run(30)
    assert (rows["db"]["moves"], rows["other"]["moves"]) == (True, not why)
    assert (world.has_moved(), world.has_moved("other", "second")) == (True, not why)


def test_a_pod_that_shares_a_volume_gets_the_remedy_of_the_pod_that_keeps_it(world, check):
    world.add_pod("bare", "data", owner=None)
    row = check()[1]["db"]
    assert "shares a volume with ns/bare" in row["why"]
    assert "bare" in command_of(row["remedy"])


def test_it_counts_the_node_that_would_die_towards_the_majority(world, check):
    world.power_off("b", "c")
    world.run(30)
    assert "most nodes would then look dead" in check()[1]["db"]["why"]


def test_a_node_that_was_never_probed_is_named(world, check):
    world.failover.witnesses.distrust_probes("a")
    assert "never answered a probe" in check()[1]["db"]["why"]


@pytest.mark.parametrize("world", [{"can_fence": False}], indirect=True)
def test_storage_that_cannot_fence_is_named_and_its_remedy_moves_the_pod(world, check, run):
    assert "cannot fence" in check()[1]["db"]["why"]
    world.power_off("a")
    world.run(30)
    assert world.is_untouched()
    run(*command_of(check()[1]["db"]["remedy"])[1:], input="y\n")
    assert world.has_moved()


def _only(*nodes):
    return {"nodeSelectorTerms": [{"matchExpressions": [{"key": HOST, "operator": "In", "values": nodes}]}]}


@pytest.mark.parametrize(("nodes", "is_alone"), [("a", True), ("ab", False)])
@pytest.mark.parametrize("rule", ["selector", "affinity", "zone", "cordon", "taint", "agent", "neighbour"])
def test_a_pod_that_no_other_node_could_take_is_warned_of(world, check, rule, nodes, is_alone):
    required, edit = "requiredDuringSchedulingIgnoredDuringExecution", world.api.edit
    apart = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": "db"}}}
    for name in set("abcde") - set(nodes):
        if rule == "cordon":
            edit(Node, name, {"spec": {"unschedulable": True}})
        elif rule == "taint":
            edit(Node, name, {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}})
        elif rule == "agent":
            edit(NodeRecord, name, {"status": {"version": None}})
        elif rule == "neighbour":
            world.add_pod(f"db-{name}", on=name, labels={"app": "db"})
    for name in nodes:
        edit(Node, name, {"metadata": {"labels": {"disk": "ssd"}}})
    specs = {
        "selector": {"nodeSelector": {"disk": "ssd"}},
        "affinity": {"affinity": {"nodeAffinity": {required: _only(*nodes)}}},
        "neighbour": {"affinity": {"podAntiAffinity": {required: [apart]}}},
    }
    edit(Pod, "ns/db", {"spec": specs.get(rule, {})})
    if rule == "zone":
        edit(PersistentVolume, "data", {"spec": {"nodeAffinity": {"required": _only(*nodes)}}})
    assert warnings(check) == ["no other node could take it"] * is_alone


@pytest.mark.parametrize(
    ("size", "security", "warns"),
    [
        ("500Gi", {"fsGroup": 0}, True),
        ("500Gi", {"fsGroup": 999, "fsGroupChangePolicy": "Always"}, True),
        ("500Gi", {"fsGroup": 999, "fsGroupChangePolicy": "OnRootMismatch"}, False),
        ("500Gi", {}, False),
        ("1Gi", {"fsGroup": 999}, False),
    ],
)
def test_a_large_volume_whose_every_file_gets_the_fs_group_is_warned_of(world, check, size, security, warns):
    world.api.edit(Pod, "ns/db", {"spec": {"securityContext": security}})
    world.api.edit(PersistentVolume, "data", {"spec": {"capacity": {"storage": size}}})
    assert ["fsGroup" in each for each in warnings(check)] == [True] * warns
