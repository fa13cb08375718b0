"""Is this node dead? May anything move? Pure functions of what the witnesses have seen."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

State = Literal["alive", "unknown", "overdue", "dead"]
"""unknown: no renewal of the Lease has been seen yet. overdue: only the Lease speaks against it."""
HoldName = Literal["stale", "majority", "paused", "opted-out", "observe", "off"]

_DEFAULT_LEASE_SECONDS = 40
_LEAST_PATIENCE = 4
_CLEARLY_MISSED = 0.8
"""Of the Lease's limit: 12 s by default, where kubelet renews every 10 to 10.4 s."""
_PROBE_ERROR = 1
"""Silence is counted in whole rounds of probes, so it can be this many seconds too long."""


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


class Hold(Struct, frozen=True):
    name: HoldName
    why: str


def lease_limit(duration: int) -> float:
    """kubelet renews four times per duration, so this is a renewal missed by half: 15 s by default."""
    return max(_LEAST_PATIENCE, 1.5 * (duration or _DEFAULT_LEASE_SECONDS) / 4)


def judge(signs: Signs, after: float) -> State:
    is_overdue = signs.lease_age >= signs.lease_limit
    is_silent = signs.probed and signs.silence is not None and signs.silence >= after
    if is_silent and (is_overdue or _fell_silent_at_once(signs)):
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


def holds(guards: Guards, node_opted_out: bool = False) -> list[Hold]:
    """Return every reason why flexdriver does not move a node's volumes of its own accord."""
    majority = (
        f"{guards.suspects} of {guards.nodes} nodes look dead, so the fault may be in the network or "
        "in this master; `flexdriver fence NODE` overrules this"
    )
    reasons = [
        (guards.stale, Hold("stale", "the controller's view of the API server is stale")),
        (guards.mode == "off", Hold("off", 'failover.mode is "off"')),
        (node_opted_out, Hold("opted-out", 'the node has the annotation flexdriver.io/failover: "false"')),
        (guards.majority_lost, Hold("majority", majority)),
        (guards.paused, Hold("paused", "failover is paused; `flexdriver failover resume` ends that")),
        (guards.mode == "observe", Hold("observe", 'failover.mode is "observe"')),
    ]
    return [hold for applies, hold in reasons if applies]
