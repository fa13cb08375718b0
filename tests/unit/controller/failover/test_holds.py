"""The table of holds, and what overrules each."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flexdriver.admin.failover import PauseFailover
from flexdriver.controller.failover.holds import HOLDS, Facts, Step, all_holds, first_hold
from flexdriver.controller.failover.markers import FINALIZER
from flexdriver.controller.failover.monitor import ClusterHealth
from flexdriver.kube.objects import Node
from tests.memory_cluster import objects


@pytest.mark.parametrize(
    ("mode", "is_paused", "cluster", "names"),
    [
        ("on", False, ClusterHealth(suspects=1, nodes=2), []),
        ("on", False, ClusterHealth(suspects=2, nodes=4), []),
        ("on", False, ClusterHealth(suspects=2, nodes=3), ["majority"]),
        ("on", False, ClusterHealth(is_stale=True), ["stale"]),
        ("off", False, ClusterHealth(), ["off"]),
        ("observe", True, ClusterHealth(), ["paused", "observe"]),
    ],
)
def test_the_holds_on_the_whole_cluster(make_world, mode, is_paused, cluster, names):
    world = make_world({"mode": mode})
    if is_paused:
        world.perform(PauseFailover(600))
    world.failover.monitor.cluster = cluster
    assert [hold.name for hold in all_holds(Step.START, Facts(world.failover.monitor))] == names


@pytest.mark.parametrize(
    ("step", "usually", "for_a_deleted_node"),
    [
        (Step.START, "opted-out", None),
        (Step.RESTART, "opted-out", "paused"),
        (Step.CHECK_MOUNT, "opted-out", "opted-out"),
        (Step.REPAIR, "opted-out", "opted-out"),
        (Step.CLEAN, "paused", "paused"),
    ],
)
def test_what_a_deleted_node_overrules(world, step, usually, for_a_deleted_node):
    def hold_for(metadata):
        hold = first_hold(
            step, Facts(world.failover.monitor, world.api.edit(Node, "a", {"metadata": metadata}))
        )
        return hold and hold.name

    world.perform(PauseFailover(600))
    assert hold_for({"annotations": {"flexdriver.io/failover": "false"}}) == usually
    assert hold_for({**objects.DELETED, "finalizers": [FINALIZER]}) == for_a_deleted_node


def test_only_a_stale_view_keeps_an_operator_from_starting(make_world):
    world = make_world({"mode": "off"})
    world.perform(PauseFailover(600))
    monitor = world.failover.monitor
    monitor.cluster = ClusterHealth(suspects=5, nodes=5)
    assert first_hold(Step.START, Facts(monitor, by_operator=True)) is None
    monitor.cluster = ClusterHealth(is_stale=True)
    assert first_hold(Step.START, Facts(monitor, by_operator=True)).name == "stale"


@pytest.mark.parametrize(("by_operator", "why"), [(False, "stale"), (True, "not known to be dead")])
def test_a_stale_view_holds_only_an_automatic_power_off(world, by_operator, why):
    monitor = world.failover.monitor
    monitor.cluster = ClusterHealth(is_stale=True)
    assert why in first_hold(Step.POWER_OFF, Facts(monitor, by_operator=by_operator)).why


@pytest.mark.parametrize("hold", HOLDS, ids=lambda hold: hold.name)
def test_a_row_is_complete(world, hold):
    facts = Facts(world.failover.monitor, world.api.get(Node, "a"))
    assert "{" not in hold.why.format(facts=facts) + hold.remedy.format(facts=facts)
    assert hold.deleted_node_overrules <= hold.steps
    assert bool(hold.remedy) == (Step.START in hold.steps)


def test_a_slow_read_of_the_pause_holds_up_no_other_failover(world):
    monitor = world.failover.monitor
    both_are_reading = threading.Barrier(2, timeout=60)

    def is_paused():
        both_are_reading.wait()
        return True

    monitor.is_paused = is_paused
    with ThreadPoolExecutor(2) as threads:
        holds = [threads.submit(first_hold, Step.CLEAN, Facts(monitor)) for _ in range(2)]
    assert [hold.result().name for hold in holds] == ["paused", "paused"]
