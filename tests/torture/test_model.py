"""The real controller and agent go through random faults in memory; invariants.py says what must hold.

To see one run again, with its story: Run(SEED).play(), or the same with LifeRun or PromiseRun.
"""

import itertools
import os
import re
from contextlib import nullcontext

import pytest

from flexdriver.controller import config_review
from flexdriver.controller.budget import Budget
from flexdriver.controller.environment import ClusterEnvironment
from flexdriver.controller.failover import api_writes, mover
from flexdriver.controller.failover.mover import Mover
from flexdriver.controller.failover.progress import Attempt
from flexdriver.core.attacher import Attacher
from flexdriver.core.host_queue import HostQueue
from flexdriver.node import sweep
from flexdriver.volume_record import VolumeRecord
from tests.torture.endurance import print_counts
from tests.torture.life_run import LifeRun
from tests.torture.promise_run import PromiseRun
from tests.torture.random_run import Run
from tests.torture.world import World

PARTS = 10

pytestmark = pytest.mark.usefixtures("quiet")


def play(kind, steps, first_seed):
    """Return the runs that it took."""
    seeds, runs, violations = itertools.count(first_seed), [], []
    while steps > 0:
        runs.append(run := kind(next(seeds)))
        violations += filter(None, [_violation(run)])
        run.steps = run.world.steps
        steps -= run.steps
        run.world = None
    assert not violations, "\n".join(violations)
    return runs


def test_no_invariant_is_broken():
    play(Run, 16_000, first_seed=0)


def test_no_invariant_is_broken_as_claims_come_and_go():
    play(LifeRun, 10_000, first_seed=0)


def test_pods_move_where_failover_check_says_so():
    runs = play(PromiseRun, 4_000, first_seed=0)
    assert sum(run.has_moved for run in runs) >= len(runs) // 5


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)  # It gets only the CPU that the labs leave.
@pytest.mark.parametrize("part", range(1, PARTS + 1))
def test_no_invariant_is_broken_in_a_million_steps(part):
    first_seed = (int(os.environ.get("TORTURE_SEED", 0)) * PARTS + part) * 1000
    for kind, steps in (Run, 600_000), (LifeRun, 350_000), (PromiseRun, 50_000):
        runs = play(kind, steps // PARTS, first_seed)
        print_counts({f"steps of {kind.__name__}": sum(run.steps for run in runs)})


ONCE_FAILED = {
    "deleted and unmapped": (Run, 11173),
    "restored twice": (Run, 12043),
    "back with a broken volume": (Run, 25197),
    "running with an old LUN": (Run, 36054),
    "restored with a dead mount": (Run, 98135),
    # These meet known limits of the driver, which the invariants allow.
    "a PV is deleted before it is bound": (LifeRun, 21077),
    "a creation gets no answer": (LifeRun, 22057),
    "a snapshot is deleted with CSI turned off": (LifeRun, 26078),
}


@pytest.mark.parametrize(("kind", "seed"), ONCE_FAILED.values(), ids=ONCE_FAILED)
def test_a_run_that_once_failed(kind, seed):
    assert kind(seed).play()


def test_a_deposed_leader_is_not_entered_again_in_mid_call():
    world = World()
    world.machines["a"].set_state("off")
    world.faults = {"held_by": (0, "second leader"), "map": (0, "second leader")}
    for _ in range(30):
        world.round(4, "b")
    assert world.faults == {}
    assert [world.array.holders(volume) for volume in world.volumes] == [["b"]] * len(world.volumes)


def _trust_the_storage(self, change, volume, host, readings, resuming=False):
    getattr(self.storage, change)(volume, host)
    return [host] if change == "map" else []


def _give_up_at_the_first_failure(self, request, steps):
    """Takes away both walls between volumes: `_try_fence`, and the job that each move gets."""
    self._try_fence = self._fence
    progress = self.progress.of(request.node)
    for move in request.moves:
        attempt = Attempt(request, move, progress)
        with progress.locking_volumes(attempt):
            steps(attempt)
    return {}


def _returns(value):
    return lambda *_, **__: value


FALSE_FENCE = "false event: Fenced"
SECOND_WRITER = "landed on|second writer|after the fence"
ANY_HOST = "admits any host"
# A guard and what takes its place; the fault that follows; a seed, a theme and a storage that show it.
GUARDS = {
    "fence": ((Mover, "_fence", _returns(True)), FALSE_FENCE, (0, "restarts", "array")),
    "read-back": ((Attacher, "_change", _trust_the_storage), FALSE_FENCE, (5, "late requests", "array")),
    "quarantine": ((Mover, "quarantine", _returns(None)), "fenced node", (21, "restarts", "array")),
    "clean before map": (
        (HostQueue, "mapping", _returns(nullcontext())),
        SECOND_WRITER,
        (2, "unmaps by hand", "array"),
    ),
    "rule 11: asking the device": (
        (sweep, "_must_stay", _returns(False)),
        "healthy pod lost",
        (6, "wrong answers", "array"),
    ),
    "rule 11: doubting an absence": (
        (Attacher, "_raise_if_still_mounted", _returns(None)),
        FALSE_FENCE,
        (3, "wrong answers", "array"),
    ),
    "rule 12: the budget": (
        (Budget, "allows", _returns(True)),
        "nobody ordered",
        (9, "unmaps by hand", "array"),
    ),
    "rule 12: judging a config": (
        (config_review, "objections", _returns([])),
        "orphans",
        (0, "configs", "array"),
    ),
    "rule 13: a last look": (
        (mover, "why_not_power_off", _returns(None)),
        "lost its power",
        (0, "hung calls", ANY_HOST),
    ),
    "rule 13: the machine behind a name": (
        (VolumeRecord, "is_held_by_earlier_machine", _returns(False)),
        f"{SECOND_WRITER}|{FALSE_FENCE}",
        (1, "reused names", ANY_HOST),
    ),
    "rule 14: each volume for itself": (
        (Mover, "_for_each_move", _give_up_at_the_first_failure),
        "stuck",
        (55, "stalls", "array"),
    ),
    "rule 15: unknown holders": (
        (ClusterEnvironment, "is_another_known_node", _returns(True)),
        FALSE_FENCE,
        (8, "renamed hosts", "array"),
    ),
    "rule 15: finalizers": (
        (api_writes, "force_delete", lambda api, pod: api.delete(pod, grace=0)),
        "false event: FailedOver",
        (0, "finalizers", "array"),
    ),
}


@pytest.mark.parametrize(("removal", "fault", "run"), GUARDS.values(), ids=GUARDS)
def test_the_fault_is_found_without(monkeypatch, removal, fault, run):
    """The seed only saves time: if a change to the driver makes it miss the fault, the next is tried."""
    first_seed, theme, storage = run
    with monkeypatch.context() as patch:
        patch.setattr(*removal)
        seeds = range(first_seed, first_seed + 500)
        seed = next(
            (seed for seed in seeds if re.search(fault, _violation(Run(seed, [theme], storage)))), None
        )
    assert seed is not None
    Run(seed, [theme], storage).play()  # With the guard, the same run is sound.


def _violation(run):
    try:
        run.play()
    except AssertionError as error:
        return str(error)
    return ""
