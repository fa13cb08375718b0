"""Is this node dead? May anything move? Judged from what the witnesses have seen, on this machine's clock."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from flexdriver.kube.objects import Lease, LeaseSpec, Pod

State = Literal["alive", "unknown", "overdue", "dead"]
"""unknown: no renewal of the Lease has been seen yet. overdue: only the Lease speaks against it."""
VetoName = Literal["stale", "majority", "paused", "opted-out", "observe", "off"]

_DEFAULT_LEASE_SECONDS = 40
_LEAST_PATIENCE = 4
_CLEARLY_MISSED = 0.8
"""Of the Lease's limit: 12 s by default, where kubelet renews every 10 to 10.4 s."""
_PROBE_ERROR = 1
"""Silence is counted in whole rounds of probes, so it can be this many seconds too long."""
_BEAT_LIMIT = 3
"""An agent's heartbeat comes every second."""
_AT_ONCE = 2
"""The last heartbeat, answer and renewal of a machine that lost its power are seen within so many seconds."""


class Signs(Struct, frozen=True, gc=False):
    """A node's signs of life, in seconds on this controller's clock."""

    lease_age: float
    """Since the Lease last changed, or since it could last be watched."""
    lease_limit: float
    renewed: bool
    silence: float | None
    """Of unanswered probes. None if no probe has ever worked, which makes them no witness."""
    probed: bool = True
    """False if this machine has lately been unable to ask, which also makes the silence no witness."""
    heart_stopped: bool = False
    """The agent's heartbeat ended when the probes' answers did, and kubelet has not been heard since."""


class Guards(Struct, frozen=True):
    """What can hold back every node's failover."""

    mode: Literal["on", "observe", "off"] = "on"
    paused: bool = False
    stale: bool = False
    suspects: int = 0
    nodes: int = 0

    @property
    def majority_lost(self) -> bool:
        return 2 * self.suspects > self.nodes


class Veto(Struct, frozen=True):
    name: VetoName
    why: str


def lease_limit(duration: int) -> float:
    """kubelet renews four times per duration, so this is a renewal missed by half: 15 s by default."""
    return max(_LEAST_PATIENCE, 1.5 * (duration or _DEFAULT_LEASE_SECONDS) / 4)


def judge(signs: Signs, after: float) -> State:
    is_overdue = signs.lease_age >= signs.lease_limit
    is_silent = signs.probed and signs.silence is not None and signs.silence >= after
    if is_silent and (is_overdue or signs.heart_stopped or _fell_silent_at_once(signs)):
        return "dead"
    if is_overdue:
        return "overdue"
    return "alive" if signs.renewed else "unknown"


def _fell_silent_at_once(signs: Signs) -> bool:
    """Say whether the probes stopped with the renewals, as at a power loss, and a renewal is clearly missed.

    A node that renewed its Lease while it was deaf to probes has only that witness, and gets the whole limit.
    """
    together = signs.renewed and (signs.silence or 0) <= signs.lease_age + _PROBE_ERROR
    return together and signs.lease_age >= _CLEARLY_MISSED * signs.lease_limit


def is_suspect(signs: Signs, after: float) -> bool:
    """Wider than dead: when the first node of a lost rack is dead, the others must already count."""
    return signs.lease_age >= signs.lease_limit or (signs.silence or 0) >= after / 2


def count_suspects(all_signs: Collection[Signs], after: float) -> int:
    return sum(is_suspect(signs, after) for signs in all_signs)


def vetoes(guards: Guards, node_opted_out: bool = False) -> list[Veto]:
    """Return every reason why flexdriver does not move a node's volumes of its own accord."""
    majority = (
        f"{guards.suspects} of {guards.nodes} nodes look dead, so the fault may be in the network or "
        "in this master; `flexdriver fence NODE` overrules this"
    )
    reasons = [
        (guards.stale, Veto("stale", "the controller's view of the API server is stale")),
        (guards.mode == "off", Veto("off", 'failover.mode is "off"')),
        (node_opted_out, Veto("opted-out", 'the node has the annotation flexdriver.io/failover: "false"')),
        (guards.majority_lost, Veto("majority", majority)),
        (guards.paused, Veto("paused", "failover is paused; `flexdriver failover resume` ends that")),
        (guards.mode == "observe", Veto("observe", 'failover.mode is "observe"')),
    ]
    return [veto for applies, veto in reasons if applies]


@dataclass(slots=True)
class _LeaseHistory:
    renew_time: str | None
    since: float
    limit: float = lease_limit(0)
    renewed: bool = False


class Witnesses:
    def __init__(self, clock: Callable[[], float] = time.monotonic, probes_last: float = 5) -> None:
        """An unanswered probe says nothing about the time more than probes_last seconds later."""
        self._clock = clock
        self._probes_last = probes_last
        self._asked: dict[str, float] = {}
        self._leases: dict[str, _LeaseHistory] = {}
        self._silence: dict[str, float] = {}
        self._answered: dict[str, float] = {}
        self._beats: dict[str, tuple[str | None, float]] = {}
        self._lock = threading.Lock()
        self._terminating: dict[str, dict[str, float]] = {}

    def knows_lease(self, node: str) -> bool:
        return node in self._leases

    def find_lease(self, node: str, lease: Lease | None, now: float) -> _LeaseHistory:
        """Begin a node's history, unless it has one: the watch may just have shown a newer Lease."""
        spec = lease.spec if lease else LeaseSpec()
        found = _LeaseHistory(spec.renew_time, now, lease_limit(spec.lease_duration_seconds))
        return self._leases.setdefault(node, found)

    def see_lease(self, node: str, lease: Lease, now: float) -> None:
        history = self._leases.get(node) or self.find_lease(node, lease, now)
        if lease.spec.renew_time not in (None, history.renew_time):
            history.since, history.renew_time, history.renewed = now, lease.spec.renew_time, True
        history.limit = lease_limit(lease.spec.lease_duration_seconds)

    def see_beat(self, node: str, renew_time: str | None) -> None:
        """None says that the heartbeat cannot be read, which makes it no witness."""
        if renew_time is None:
            self._beats.pop(node, None)
        elif renew_time != self._beats.get(node, (None,))[0]:
            self._beats[node] = renew_time, self._clock()

    def lose_sight(self) -> None:
        """While the API server is away no kubelet can renew, so each gets its whole time again."""
        self._leases.clear()
        self._beats.clear()

    def see_probe(self, node: str, answered: bool, seconds: float = 0) -> None:
        """An unanswered probe stands for so many seconds. Time in which nobody asked is no silence."""
        if answered:
            self._silence[node], self._answered[node] = 0, self._clock()
        elif (silence := self._silence.get(node)) is not None:
            self._silence[node] = silence + seconds
            self._asked[node] = self._clock()

    def miss_probe(self, node: str) -> None:
        """This machine could not ask."""
        self._asked.pop(node, None)

    def distrust_probes(self, node: str) -> None:
        self._silence.pop(node, None)

    def silence(self, node: str) -> float | None:
        return self._silence.get(node)

    def signs(self, node: str, now: float) -> Signs:
        history = self._leases.get(node) or _LeaseHistory(None, now)
        silence = self._silence.get(node)
        probed = not silence or now - self._asked.get(node, float("-inf")) <= self._probes_last
        stopped = bool(silence) and self._heart_stopped(node, history, now)
        return Signs(now - history.since, history.limit, history.renewed, silence, probed, stopped)

    def _heart_stopped(self, node: str, lease: _LeaseHistory, now: float) -> bool:
        """An agent that ended before the probes failed, or after, says nothing about its machine."""
        beat, answered = self._beats.get(node), self._answered.get(node)
        if beat is None or answered is None:
            return False
        is_together = abs(beat[1] - answered) <= _AT_ONCE and lease.since <= answered + _AT_ONCE
        return is_together and now - beat[1] >= _BEAT_LIMIT

    def renew_time(self, node: str) -> str | None:
        history = self._leases.get(node)
        return history.renew_time if history else None

    def evicted(self, node: str, pods: Collection[Pod], now: float) -> frozenset[str]:
        """Return the UIDs of a node's pods that were deleted, and whose grace period is over."""
        leaving = {pod.metadata.uid: pod.metadata for pod in pods if pod.metadata.deletion_timestamp}
        with self._lock:
            known = self._terminating.get(node, {})
            since = self._terminating[node] = {uid: known.get(uid, now) for uid in leaving}
        return frozenset(
            uid
            for uid, meta in leaving.items()
            if now - since[uid] >= (meta.deletion_grace_period_seconds or 0)
        )

    def forget(self, node: str) -> None:
        for history in (
            self._leases,
            self._silence,
            self._asked,
            self._answered,
            self._beats,
            self._terminating,
        ):
            history.pop(node, None)
