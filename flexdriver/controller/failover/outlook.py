"""Would each pod move if its node died now? Failover's own planner and vetoes say.

A remedy that has a command ends with it, ready to be pasted.
"""

from collections.abc import Iterator, Mapping
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from flexdriver.controller.failover.keys import FAILOVER, opted_out
from flexdriver.controller.failover.monitor import NodeMonitor
from flexdriver.controller.failover.placement import PodsIn, has_another_place
from flexdriver.controller.failover.plan import Stay, plan_moves, reason_to_stay
from flexdriver.controller.failover.verdict import Guards, Veto, vetoes
from flexdriver.controller.failover.view import NodeView
from flexdriver.controller.provisioning.claims import amount
from flexdriver.findings import Finding
from flexdriver.kube.objects import Pod
from flexdriver.units import GIB, format_size

LARGE = 10 * GIB


class Outlook(Struct, frozen=True):
    pod: str
    node: str
    pvs: list[str]
    moves: bool = True
    opted_out: bool = False
    why: str = ""
    remedy: str = ""
    """What lets it move. On a dead node, that is what gets it off."""
    is_general: bool = False
    """The cause is the same for every pod."""
    warnings: list[Finding] = []

    @property
    def verdict(self) -> str:
        return "moves" if self.moves else "opted out" if self.opted_out else "stays"

    @property
    def is_at_risk(self) -> bool:
        return not (self.moves or self.opted_out)


def outlooks(monitor: NodeMonitor, unreadable: Mapping[str, str], *, warn: bool = True) -> list[Outlook]:
    """unreadable has the error of each driver whose storage did not answer when it was last asked."""
    guards, found = monitor.guards_now(), []

    @cache
    def pods_in(namespace: str, labels: str) -> list[Pod]:
        return monitor.runtime.api.all(Pod, namespace, labels=labels, pass_over=lambda _: None)

    for node in monitor.runtime.cache.nodes.values():
        if (view := monitor.view(node.name)) is None:
            continue
        pods = [pod for pod in view.pods if view.uses(pod) and not pod.component]  # Not a drill's.
        stays = {stay.pod.key: stay for stay in plan_moves(view).stays} if pods else {}
        for pod in pods:
            pvs = [view.pvs[claim].name for claim in pod.claims if claim in view.pvs]
            row = Outlook(
                pod.key, node.name, pvs, warnings=list(_warnings(pod, view, monitor, pods_in)) if warn else []
            )
            if stay := stays.get(pod.key):
                remedy = _pods_remedy(stay, view, is_dead=monitor.state(node.name) == "dead")
                row = replace(row, moves=False, opted_out=opted_out(pod), why=stay.why, remedy=remedy)
            else:
                row = _held_back(row, pod, view, monitor, guards, unreadable)
            found.append(row)
    return sorted(found, key=lambda each: each.pod)


def _pods_remedy(stay: Stay, view: NodeView, *, is_dead: bool) -> str:
    pod = stay.behind or stay.pod
    reason, name = reason_to_stay(pod, view), f"pod -n {pod.metadata.namespace} {pod.name}"
    annotate, delete = f"kubectl annotate --overwrite {name} {FAILOVER}", f"kubectl delete {name} --force"
    otherwise = f"; or, if it is meant to stay: {annotate}=false"
    match reason.kind if reason else "unbound":
        case "opted-out":
            return f"to let it move: {annotate}-"
        case "host-path":
            return f"mount it read-only; or, if any node's will do, here and in its template: {annotate}=true"
        case "foreign" if is_dead:
            return f"once its other volumes are safe to move: {delete}"
        case "foreign":
            return f"keep all of its data on flexdriver's volumes{otherwise}"
        case "unowned" if is_dead:
            return f"free its volumes, and start it anew yourself: {delete}"
        case "unowned":
            return f"run it from a StatefulSet or a Deployment{otherwise}"
        case "tolerant" if is_dead:
            return f"take that toleration out of its template, then: {delete}"
        case "tolerant":
            return f"have it tolerate only the taints that it needs, by their keys{otherwise}"
    return "bind or delete the claim that is not bound to a known volume"


def _held_back(
    row: Outlook,
    pod: Pod,
    view: NodeView,
    monitor: NodeMonitor,
    guards: Guards,
    unreadable: Mapping[str, str],
) -> Outlook:
    node, settings, state = view.node, monitor.settings, monitor.state(view.node.name)
    stuck = replace(row, moves=False)
    if state in ("alive", "unknown"):
        guards = replace(guards, suspects=guards.suspects + 1)
    for veto in vetoes(guards, opted_out(node)):
        why = veto.why.partition(";")[0] if veto.name != "majority" else "most nodes would then look dead"
        remedy = _vetos_remedy(veto, node.name, is_dead=state == "dead")
        is_opt_out = veto.name == "opted-out"
        return replace(stuck, opted_out=is_opt_out, why=why, remedy=remedy, is_general=not is_opt_out)
    if monitor.witnesses.silence(node.name) is None:
        why = f"{node.name} has never answered a probe, so it would move only once evicted"
        return replace(stuck, why=why, remedy="let the controllers reach kubelet's port on that node")
    for driver in sorted({use.driver for use in view.uses(pod)}):
        backend = monitor.runtime.attachers[driver].backend
        if error := unreadable.get(driver):
            why = f"the backend {backend.context.name} does not answer: {error}"
            return replace(
                stuck, why=why, remedy="mend the storage's API, or the backend's settings or credentials"
            )
        if not (backend.can_fence or settings.power_off or node.name in settings.fence_agents):
            why = f"the backend {backend.context.name} cannot fence, and nothing would prove {node.name} off"
            vouch = f"once the machine is off: flexdriver fence {node.name} --confirm-off"
            return replace(
                stuck,
                why=why,
                remedy=vouch if state == "dead" else f"set up failover.fence_agents.{node.name}",
            )
    return row


def _vetos_remedy(veto: Veto, node: str, *, is_dead: bool) -> str:
    if veto.name == "stale":
        return "wait for the API server, or read the controller's log"
    if is_dead:
        return f"flexdriver fence {node}"
    return {
        "paused": "flexdriver failover resume",
        "opted-out": f"kubectl annotate node {node} {FAILOVER}-",
        "majority": "bring back or delete the nodes that are down, or add a node",
    }.get(veto.name, 'set failover.mode to "on"')


def _warnings(pod: Pod, view: NodeView, monitor: NodeMonitor, pods_in: PodsIn) -> Iterator[Finding]:
    subject, pvs = f"pod {pod.key}", [view.pvs[claim] for claim in pod.claims if claim in view.pvs]
    if not (opted_out(pod) or has_another_place(pod, pvs, monitor.runtime.cache, pods_in)):
        remedy = "add or uncordon a node that fits its selector, affinity, tolerations and volumes' zone"
        yield Finding("warning", subject, "no other node could take it", remedy)
    security = pod.spec.security_context
    if security.fs_group is None or security.fs_group_change_policy == "OnRootMismatch":
        return
    for pv in pvs:
        size = amount(pv.spec.capacity)
        if pv.driver in view.drivers and pv.spec.volume_mode != "Block" and size >= LARGE:
            message = f"at each start, its fsGroup goes onto every file of {pv.name} ({format_size(size)})"
            remedy = "set fsGroupChangePolicy: OnRootMismatch beside fsGroup"
            yield Finding("warning", subject, message, remedy)
