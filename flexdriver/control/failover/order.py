"""A decision to move volumes, and the last look before each step of it that cannot be undone."""

from collections.abc import Sequence

from msgspec import Struct

from flexdriver.backends.base import Host
from flexdriver.control.failover.keys import opted_out
from flexdriver.control.failover.plan import Move
from flexdriver.control.failover.situation import Situation
from flexdriver.control.failover.survey import Survey
from flexdriver.control.failover.verdict import State
from flexdriver.kube.objects import Node


class Order(Struct, frozen=True):
    situation: Situation
    moves: Sequence[Move]
    state: State
    why: str
    renew_time: str | None
    """Of the node's Lease, when it was judged."""
    by_operator: bool = False
    """Then no hold applies."""

    @property
    def node(self) -> Node:
        return self.situation.node


def why_not_hand_back(order: Order, survey: Survey) -> str:
    """A fence can take minutes. Say what now speaks against force-deleting pods and releasing volumes."""
    if order.by_operator:
        return ""
    if survey.has_renewed(order.node.name, order.renew_time):
        return "its kubelet is back"
    return "failover is paused" if not order.situation.deleted and survey.guards_now().paused else ""


def why_not_power_off(order: Order, host: Host, survey: Survey) -> str:
    """That ends every pod on the machine: it takes both witnesses, now, and nobody's objection."""
    name = order.node.name
    if order.state != "dead":
        return "it is not known to be dead"
    now = survey.fresh_situation(name, pass_over=True)
    if now is None or _machine(now.node) != _machine(order.node):
        return "it has booted, or its Node has been deleted or replaced"
    if host.node.provider_id not in ("", now.node.spec.provider_id):
        return "its record names another machine than its Node does"
    if objector := next((pod.key for pod in now.pods if opted_out(pod)), ""):
        return f"the pod {objector} has opted out"
    if now.unreadable_pods:
        return f"the pod {now.unreadable_pods[0]} cannot be read, and may have opted out"
    for hold in [] if order.by_operator else survey.holds(now.node):
        if not now.deleted or hold.name == "paused":
            return hold.why
    if survey.has_renewed(name, order.renew_time) or survey.state(name) != "dead":
        return "it is no longer known to be dead"
    return ""


def _machine(node: Node) -> tuple[str, str, str]:
    return node.metadata.uid, node.spec.provider_id, node.status.node_info.boot_id
