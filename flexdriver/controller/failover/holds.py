"""The policies that hold a failover back: `HOLDS`. Code that is about to take a step asks `first_hold`.

A hold is about a node or the whole cluster. `plan.reason_to_stay` has the reasons why a single pod stays.
A failover also needs an acting controller whose loop runs (`failover.py`), and a fence that succeeds.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from msgspec import Struct

from flexdriver.backends.base import Host
from flexdriver.controller.failover.markers import is_deleted, opted_out
from flexdriver.controller.failover.monitor import ClusterHealth, NodeMonitor
from flexdriver.controller.failover.request import FailoverRequest
from flexdriver.controller.failover.view import NodeView
from flexdriver.errors import BusyError
from flexdriver.kube.objects import Node


class Step(Enum):
    """Something that flexdriver is about to do, and that a hold can stop."""

    START = auto()
    """Quarantine a node, and begin to fence its volumes."""
    UNMAP = auto()
    """Take one volume, after the fence has waited for its locks and for the storage."""
    POWER_OFF = auto()
    RELEASE = auto()
    """Delete the pods whose volumes are fenced, and release those volumes."""
    RESTART = auto()
    """Delete a live node's pods gracefully, because a mount is dead or the Node has been deleted."""
    CHECK_MOUNT = auto()
    """Clean a node to find out whether its report of a dead mount is still true."""
    CLEAN = auto()
    """Clean a node that has returned, or that disagrees with the storage."""
    REPAIR = auto()
    """Repair drift."""
    DRILL = auto()
    """Fence the volume of `flexdriver drill`."""


@dataclass
class Facts:
    """What the holds are tested against. A fact that costs a request is read only if a hold needs it."""

    monitor: NodeMonitor
    node: Node | None = None
    """With none, only the holds on the whole cluster can apply."""
    by_operator: bool = False
    request: FailoverRequest | None = None
    """For the steps of a failover that has started."""
    view: NodeView | None = None
    """Only for a power-off: the node as the API server has it now."""
    host: Host | None = None
    """Only for a power-off: the machine to power off, as a backend knows it."""
    is_paused: bool | None = None
    """None until the API server has been asked."""

    @classmethod
    def of_request(cls, monitor: NodeMonitor, request: FailoverRequest) -> "Facts":
        return cls(monitor, request.node, request.by_operator, request)

    @cached_property
    def cluster(self) -> ClusterHealth:
        return self.monitor.cluster

    @property
    def node_name(self) -> str:
        return self.node.name if self.node else ""

    @property
    def opted_out_pod(self) -> str | None:
        pods = self.view.pods if self.view else ()
        return next((pod.key for pod in pods if opted_out(pod)), None)

    @property
    def unreadable_pod(self) -> str | None:
        return self.view.unreadable_pods[0] if self.view and self.view.unreadable_pods else None

    def read_pause(self) -> bool:
        # Before Python 3.12, a cached_property would make all threads take turns to ask the API server.
        if self.is_paused is None:
            self.is_paused = self.monitor.is_paused()
        return self.is_paused

    def has_renewed(self) -> bool:
        """Ask the API server whether kubelet has renewed its Lease since the request was made."""
        assert self.request
        return self.monitor.has_renewed(self.request.node.name, self.request.renew_time)

    def is_same_boot(self) -> bool:
        """Say whether the node is still the Node, the machine and the boot that the request is about."""
        assert self.request
        return self.node is not None and _boot_of(self.node) == _boot_of(self.request.node)

    def host_is_other_machine(self) -> bool:
        """Say whether the host to power off has another provider id than the Node."""
        if self.node is None or self.host is None:
            return False
        return self.host.node.provider_id not in ("", self.node.spec.provider_id)


def _boot_of(node: Node) -> tuple[str, str, str]:
    """Return what identifies one boot of one machine under one Node."""
    return node.metadata.uid, node.spec.provider_id, node.status.node_info.boot_id


@dataclass(frozen=True)
class Hold:
    """One row of the table. `why` and `remedy` are templates, in which `facts` is the Facts."""

    name: str
    """Users see the names of those that hold START: in `failover status`, and as a metric's label."""
    applies: Callable[[Facts], bool]
    why: str
    steps: Set[Step]
    operator_overrules: Set[Step] = frozenset()
    """The steps that go ahead for `flexdriver fence`."""
    deleted_node_overrules: Set[Step] = frozenset()
    """The steps that go ahead for a deleted Node, whose pods Kubernetes would have deleted by now."""
    remedy: str = ""
    """How to end it. Only holds on START have one: `failover status` and the forecast report no others."""


_INTERVENTIONS = {Step.START, Step.POWER_OFF, Step.RESTART, Step.CHECK_MOUNT, Step.REPAIR}
"""The steps that interfere with a node or its pods, which the mode and an opt-out forbid."""
_EVERY_STEP = frozenset(Step)

HOLDS = (
    Hold(
        "stale",
        applies=lambda facts: facts.cluster.is_stale,
        why="the controller's view of the API server is stale",
        remedy="wait for the API server, or read the controller's log",
        steps=_INTERVENTIONS,
        operator_overrules={Step.POWER_OFF},
    ),
    Hold(
        "off",
        applies=lambda facts: facts.monitor.settings.mode == "off",
        why='failover.mode is "off"',
        remedy='set failover.mode to "on"',
        steps=_INTERVENTIONS,
        operator_overrules=_EVERY_STEP,
        deleted_node_overrules={Step.POWER_OFF, Step.RESTART},
    ),
    Hold(
        "opted-out",
        applies=lambda facts: facts.node is not None and opted_out(facts.node),
        why='the node has the annotation flexdriver.io/failover: "false"',
        remedy="kubectl annotate node {facts.node_name} flexdriver.io/failover-",
        steps=_INTERVENTIONS,
        operator_overrules=_EVERY_STEP,
        deleted_node_overrules={Step.START, Step.POWER_OFF, Step.RESTART},
    ),
    Hold(
        "majority",
        applies=lambda facts: facts.cluster.has_lost_majority,
        why="{facts.cluster.suspects} of {facts.cluster.nodes} nodes look dead, so the fault may be in the "
        "network or in this master; `flexdriver fence NODE` overrules this",
        remedy="bring back or delete the nodes that are down, or add a node",
        steps={Step.START, Step.POWER_OFF, Step.REPAIR},
        operator_overrules=_EVERY_STEP,
        deleted_node_overrules={Step.START, Step.POWER_OFF},
    ),
    Hold(
        "paused",
        applies=Facts.read_pause,
        why="failover is paused; `flexdriver failover resume` ends that",
        remedy="flexdriver failover resume",
        steps=_INTERVENTIONS | {Step.RELEASE, Step.CLEAN, Step.DRILL},
        operator_overrules=_EVERY_STEP,
        deleted_node_overrules={Step.START, Step.RELEASE},
    ),
    Hold(
        "observe",
        applies=lambda facts: facts.monitor.settings.mode == "observe",
        why='failover.mode is "observe"',
        remedy='set failover.mode to "on"',
        steps=_INTERVENTIONS,
        operator_overrules=_EVERY_STEP,
        deleted_node_overrules={Step.START, Step.POWER_OFF, Step.RESTART},
    ),
    # A fence can take minutes, in which the node may come back. It keeps each volume whose unmap has not
    # been sent yet, and its kubelet gets to stop the pods whose volumes are gone.
    Hold(
        "alive",
        applies=lambda facts: facts.monitor.state(facts.node_name) == "alive",
        why="its kubelet is back",
        steps={Step.UNMAP},
        operator_overrules=_EVERY_STEP,
        deleted_node_overrules={Step.UNMAP},
    ),
    Hold(
        "renewed",
        applies=Facts.has_renewed,
        why="its kubelet is back",
        steps={Step.RELEASE},
        operator_overrules=_EVERY_STEP,
    ),
    # A power-off ends every pod on the machine, so nothing overrules these.
    Hold(
        "not-dead-when-decided",
        applies=lambda facts: facts.request is None or facts.request.state != "dead",
        why="it is not known to be dead",
        steps={Step.POWER_OFF},
    ),
    Hold(
        "other-boot",
        applies=lambda facts: not facts.is_same_boot(),
        why="it has booted, or its Node has been deleted or replaced",
        steps={Step.POWER_OFF},
    ),
    Hold(
        "other-machine",
        applies=Facts.host_is_other_machine,
        why="its record names another machine than its Node does",
        steps={Step.POWER_OFF},
    ),
    Hold(
        "pod-opted-out",
        applies=lambda facts: facts.opted_out_pod is not None,
        why="the pod {facts.opted_out_pod} has opted out",
        steps={Step.POWER_OFF},
    ),
    Hold(
        "pod-unreadable",
        applies=lambda facts: facts.unreadable_pod is not None,
        why="the pod {facts.unreadable_pod} cannot be read, and may have opted out",
        steps={Step.POWER_OFF},
    ),
    # This row is the last, so that the Lease is the last thing that is read before a power-off.
    Hold(
        "not-dead-now",
        applies=lambda facts: facts.has_renewed() or facts.monitor.state(facts.node_name) != "dead",
        why="it is no longer known to be dead",
        steps={Step.POWER_OFF},
    ),
)


class ActiveHold(Struct, frozen=True):
    """A hold that applies now, with its texts filled in."""

    name: str
    why: str
    remedy: str
    operator_overrules: bool


def first_hold(step: Step, facts: Facts) -> ActiveHold | None:
    """Return what holds the step back, or None if it may go ahead."""
    for hold in HOLDS:
        if step in hold.steps and not _is_overruled(hold, step, facts) and hold.applies(facts):
            return _fill_in(hold, step, facts)
    return None


def require_no_hold(step: Step, facts: Facts) -> None:
    """Rule 13: raise if the step is held back at this moment, whatever was true when it was decided on."""
    if hold := first_hold(step, facts):
        raise BusyError(hold.why)


def all_holds(step: Step, facts: Facts) -> Iterator[ActiveHold]:
    """Yield every hold on the step for a report, including those that would be overruled."""
    return (_fill_in(hold, step, facts) for hold in HOLDS if step in hold.steps and hold.applies(facts))


def why_not_power_off(monitor: NodeMonitor, request: FailoverRequest, host: Host | None) -> str | None:
    """Rule 13: return what holds a power-off back, from the node and its pods as they are at this moment."""
    view = monitor.fresh_view(request.node.name, skip_unreadable=True)
    facts = Facts(monitor, view.node if view else None, request.by_operator, request, view, host)
    hold = first_hold(Step.POWER_OFF, facts)
    return hold.why if hold else None


def _is_overruled(hold: Hold, step: Step, facts: Facts) -> bool:
    if facts.by_operator and step in hold.operator_overrules:
        return True
    return facts.node is not None and is_deleted(facts.node) and step in hold.deleted_node_overrules


def _fill_in(hold: Hold, step: Step, facts: Facts) -> ActiveHold:
    why = hold.why.format(facts=facts)
    remedy = hold.remedy.format(facts=facts)
    return ActiveHold(hold.name, why, remedy, step in hold.operator_overrules)
