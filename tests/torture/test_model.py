"""Hypothesis drives the real control/ and failover code through faults; world.py has the invariants."""

import logging
import sys
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from flexdriver.control.attacher import Attacher
from flexdriver.control.failover.mover import Mover
from flexdriver.control.host_queue import HostQueue
from flexdriver.control.in_flight import InFlight
from tests.torture.world import MASTERS, NODES, VOLUMES, Controller, World

NODE, MASTER = st.sampled_from(NODES), st.sampled_from(MASTERS)
CHANGE = st.sampled_from(["map", "unmap"])
STEPS = {"api": 25, "find": 2, "holders": 3, "held_by": 1, "wait": 1, "map": 0, "unmap": 0}
FAULTS = [
    "request lost",
    "reply lost",
    "ignored",
    "late",
    "late and crash",
    "crash",
    "crash after",
    "second leader",
]


class Cluster(RuleBasedStateMachine):
    steps = 0

    def __init__(self):
        super().__init__()
        self.world = World()

    def check_invariants(self, *arguments, **options):
        Cluster.steps += 1
        super().check_invariants(*arguments, **options)

    @rule(count=st.integers(1, 5), seconds=st.sampled_from([1, 4]), preferred=NODE, verify=st.booleans())
    def everything_runs(self, count, seconds, preferred, verify):
        for _ in range(count):
            self.world.round(seconds, preferred, verify)

    @rule(node=NODE, state=st.sampled_from(["up", "cut", "frozen", "off"]), rounds=st.sampled_from([0, 0, 5]))
    def a_node_changes(self, node, state, rounds):
        self.world.set_state(node, state)
        for _ in range(rounds):
            self.world.round(4, node)

    @rule(volume=st.sampled_from(VOLUMES), step=CHANGE, fault=st.sampled_from(FAULTS))
    def a_writer_is_cut_off_while_the_storage_is_unwell(self, volume, step, fault):
        self.world.faults[step] = 0, fault
        for node in self.world.array.holders(volume):
            self.a_node_changes(node, "cut", 5)

    @rule(data=st.data(), step=st.sampled_from(list(STEPS)), fault=st.sampled_from(FAULTS))
    def a_fault_lies_in_wait(self, data, step, fault):
        self.world.faults[step] = data.draw(st.integers(0, STEPS[step])), fault

    @rule(step=CHANGE, fault=st.sampled_from(["ignored", "late", "late and crash"]))
    def the_storage_misbehaves(self, step, fault):
        self.world.faults[step] = 0, fault

    @rule(master=MASTER, fresh=st.booleans(), seconds=st.sampled_from([0, 4]))
    def only_a_controller_runs(self, master, fresh, seconds):
        self.world.pass_time(seconds)
        self.world.run_controller(master, fresh)

    @rule(node=NODE, part=st.sampled_from(["run_kubelet", "run_agent", "run_scheduler"]))
    def only_one_part_runs(self, node, part):
        getattr(self.world, part)(node)
        self.world.run_controller_manager()

    @rule(index=st.integers(0, 2), force=st.booleans())
    def an_admin_deletes_a_pod(self, index, force):
        for key, pod in list(self.world.pods().items())[index : index + 1]:
            self.world.evict(key)
            if force:  # As the out-of-service taint does.
                del self.world.store.all("pods")[key]
                self.world.store.patch("nodes", pod["spec"]["nodeName"], {"status": {"volumesInUse": []}})

    @rule(volume=st.sampled_from(VOLUMES))
    def an_admin_unmaps_by_hand(self, volume):
        if not self.world.late:
            for node in NODES:
                self.world.array.maps.pop((volume, node), None)

    @rule()
    def late_requests_land(self):
        self.world.land_late_requests(lambda due: True)

    @rule(master=MASTER, election=st.booleans())
    def a_master_falters(self, master, election):
        if election:
            self.world.elect_the_other()
        else:
            self.world.controllers[master] = Controller(self.world, master)

    def teardown(self):
        """Once the faults stop, everything mends itself."""
        if sys.exc_info()[0]:
            return
        world = self.world
        world.faults.clear()
        for node in NODES:
            world.set_state(node, "up")
        for number in range(100):
            world.round(4, verify=number % 15 == 0)
            if not world.late and not world.troubles():
                return
        raise AssertionError(f"stuck: {world.troubles()}")


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def run(examples):
    Cluster.steps = 0
    quick = {
        "phases": [Phase.generate],
        "suppress_health_check": list(HealthCheck),
        "report_multiple_bugs": False,
    }
    run_state_machine_as_test(
        Cluster, settings=settings(max_examples=examples, stateful_step_count=50, **quick)
    )
    return Cluster.steps


@pytest.mark.parametrize("steps", [3000, pytest.param(100_000, marks=pytest.mark.long)])
def test_no_invariant_is_broken(steps):
    assert run(steps // 40) >= steps


def test_a_deposed_leader_is_not_entered_again_in_mid_call():
    world = World()
    world.set_state("a", "off")
    world.faults = {"held_by": (0, "second leader"), "map": (0, "second leader")}
    for _ in range(30):
        world.round(4, "b")
    assert world.faults == {}
    assert [world.array.holders(volume) for volume in VOLUMES] == [["b"]] * len(VOLUMES)


def _trust_the_storage(self, change, volume, host):
    getattr(self.storage, change)(volume, host)
    return [host] if change == "map" else []


@pytest.mark.parametrize(
    ("owner", "guard", "without", "fault"),
    [
        (Mover, "_fence", lambda *_: True, "could still write"),
        (
            Attacher,
            "_change",
            _trust_the_storage,
            "could still write|second writer|landed on|after the fence",
        ),
        (Mover, "quarantine", lambda *_: None, "fenced node"),
        (HostQueue, "mapping", lambda *_: nullcontext(), "landed on|second writer|after the fence"),
        pytest.param(
            InFlight, "check", lambda *_, **__: None, "landed on|writer|fence", marks=pytest.mark.long
        ),
    ],
    ids=["fence", "read-back", "quarantine", "clean before map", "late requests"],
)
def test_the_fault_is_found_without(monkeypatch, owner, guard, without, fault):
    monkeypatch.setattr(owner, guard, without)
    with pytest.raises(AssertionError, match=fault):
        run(2500)
