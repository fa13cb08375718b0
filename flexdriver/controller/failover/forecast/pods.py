"""Would each pod run again elsewhere if its node died now? Every command gets its answer from here.

A pod moves only if all of this is true: failover's plan includes it, no hold applies, a controller survives
the node, the fence can work, the scheduler has another node for it, and that node can attach and mount.

A remedy that has a command ends with it, ready to be pasted.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from flexdriver.controller.encrypted_volumes import cached_pv_objection
from flexdriver.controller.failover.failover import Failover
from flexdriver.controller.failover.fences.survey import Reading, StorageSurvey
from flexdriver.controller.failover.forecast.attachers import Attachers
from flexdriver.controller.failover.forecast.control_plane import ControlPlane
from flexdriver.controller.failover.forecast.destinations import Destinations
from flexdriver.controller.failover.forecast.placement import Aftermath, Layout, ReplacementPod
from flexdriver.controller.failover.forecast.selectors import selects_pod
from flexdriver.controller.failover.holds import Facts, Step, all_holds
from flexdriver.controller.failover.markers import FAILOVER, opted_out
from flexdriver.controller.failover.plan import (
    Stay,
    plan_moves,
    reason_to_stay,
    why_it_stays,
    why_replacement_is_blocked,
)
from flexdriver.controller.failover.view import NodeView
from flexdriver.controller.provisioning.claims import bytes_in
from flexdriver.errors import RefusedError
from flexdriver.findings import Cause, Finding
from flexdriver.kube.objects import CsiNode, Node, PersistentVolume, Pod
from flexdriver.units import GIB, format_size

_MAX_NODES_NAMED = 3
_LARGE_VOLUME = 10 * GIB
"""From this size on, applying an fsGroup to every file is worth a warning."""
_WHY_BY_HOLD = {"majority": "most nodes would then look dead", "paused": "failover is paused"}
"""The forecast's wording for the holds whose own text describes the present, or includes a remedy."""


class PodForecast(Struct, frozen=True):
    """What would happen to one pod if its node died. It is sent and printed as JSON."""

    pod: str
    node: str
    pvs: list[str]
    moves: bool = True
    opted_out: bool = False
    why: str = ""
    """Why it would stay. Empty if it moves."""
    remedy: str = ""
    """What would let it move. If its node is dead already, this says how to get the pod off it."""
    is_general: bool = False
    """The cause is the same for every pod, such as a pause, so `doctor` reports it once and not per pod."""
    warnings: list[Finding] = []
    stops_failover_now: bool = False
    """That cause applies now, with no node dead. `doctor` has its own finding for it, and skips this one."""

    @property
    def verdict(self) -> str:
        if self.moves:
            return "moves"
        return "opted out" if self.opted_out else "stays"

    @property
    def is_at_risk(self) -> bool:
        """Whether the pod would stay although nobody has asked for that."""
        return not (self.moves or self.opted_out)


def forecast(failover: Failover, readings: Mapping[str, Reading]) -> list[PodForecast]:
    """Rule 19: return a forecast for each pod. It says "moves" only if the replacement pod would run.

    `readings` has what each backend's storage has answered, by the backend's name.
    """
    runtime = failover.runtime
    csi_nodes = []
    # The cache lacks the pods that have no volume, but they use a node's resources too.
    pods = runtime.api.all(Pod, on_unreadable=lambda _: None)
    if "csi" in runtime.cluster.front_ends or runtime.config.other_drivers:
        with suppress(RefusedError):  # `doctor` names the missing permission.
            csi_nodes = runtime.api.all(CsiNode, on_unreadable=lambda _: None)
    layout = Layout(runtime.cache, pods, {node.name: node for node in csi_nodes}, is_complete=True)
    return _Forecaster(failover, layout, readings, failover.why_not_working()).forecasts()


def count_at_risk(failover: Failover, unreadable: Mapping[str, str], nodes: Iterable[str]) -> dict[str, int]:
    """Count the pods that would stay on each of these nodes, from the cache alone. That may miss some.

    `unreadable` has the error of each backend whose storage did not answer when it was last asked.
    """
    cache = failover.runtime.cache
    layout = Layout(cache, cache.pods.values(), {}, is_complete=False)
    readings = {backend: Reading(error) for backend, error in unreadable.items()}
    forecaster = _Forecaster(failover, layout, readings)
    return {name: sum(row.is_at_risk for row in forecaster.forecasts_on(name)) for name in nodes}


class _Forecaster:
    """Makes the forecasts for one moment. It assumes the death of each node, one at a time."""

    def __init__(
        self, failover: Failover, layout: Layout, readings: Mapping[str, Reading], why_not_working: str = ""
    ) -> None:
        monitor = failover.monitor
        self._monitor = monitor
        self._fences = failover.fences
        self._layout = layout
        self._why_not_working = why_not_working
        self._cluster = monitor.cluster
        self._is_paused = monitor.is_paused()
        self._live_nodes = {
            name: node
            for name, node in sorted(layout.nodes.items())
            if node.is_ready and monitor.state(name) in ("alive", "unknown")
        }
        self._survey = StorageSurvey(monitor.runtime, readings)
        self._control_plane = ControlPlane(monitor.runtime, layout, self._live_nodes)
        self._attachers = Attachers(monitor.runtime, layout, self._live_nodes)
        self._destinations = Destinations(monitor.runtime, layout, self._survey)
        self._usable_by_drivers: dict[tuple[str, ...], list[Node]] = {}

    def forecasts(self) -> list[PodForecast]:
        rows = (row for name in self._layout.nodes for row in self.forecasts_on(name))
        return sorted(rows, key=lambda row: row.pod)

    def forecasts_on(self, name: str) -> Iterator[PodForecast]:
        """Yield a forecast for each of a node's pods whose volumes might move, except a drill's."""
        view = self._monitor.view(name) if name in self._layout.nodes else None
        if view is None:
            return
        pods = [
            pod
            for pod in view.pods
            if (view.volumes_of(pod) or _unnamed_drivers(pod, view)) and not pod.component
        ]
        if not pods:
            return
        stays = {stay.pod.key: stay for stay in plan_moves(view).stays}
        for pod in pods:
            if not view.volumes_of(pod):  # The plan does not mention such a pod.
                stays[pod.key] = Stay(pod, why_it_stays(pod, view))
        is_dead = self._monitor.state(view.node.name) == "dead"
        for_all_pods = self._what_keeps_all_pods(view.node)
        rows = {}
        for pod in pods:
            pvs = [view.pvs[claim].name for claim in pod.claims if claim in view.pvs]
            warnings = [*_warnings(pod, view), *self._attacher_warnings(pod, view)]
            row = PodForecast(pod.key, view.node.name, pvs, warnings=warnings)
            if stay := stays.get(pod.key):
                remedy = _remedy_for_stay(stay, view, is_dead=is_dead)
                row = replace(row, moves=False, opted_out=opted_out(pod), why=stay.why, remedy=remedy)
            elif for_all_pods:
                row = replace(for_all_pods, pod=row.pod, pvs=row.pvs, warnings=row.warnings)
            elif cause := next(self._obstacles(pod, view), None):
                row = _staying(row, cause)
            rows[pod.key] = row
        movable = [pod for pod in pods if rows[pod.key].moves]
        for key, cause in self._pods_without_place(movable, view).items():
            rows[key] = _staying(rows[key], cause)
        yield from rows.values()

    def _what_keeps_all_pods(self, node: Node) -> PodForecast | None:
        """Return what would keep every pod on this node, as a forecast with no pod's name, or None."""
        state = self._monitor.state(node.name)
        stuck = PodForecast("", node.name, [], moves=False)
        facts = Facts(self._monitor, node, is_paused=self._is_paused)
        facts.cluster = self._cluster
        if state in ("alive", "unknown"):  # Its own death would count towards a lost majority.
            facts.cluster = replace(self._cluster, suspects=self._cluster.suspects + 1)
        if hold := next(all_holds(Step.START, facts), None):
            why = _WHY_BY_HOLD.get(hold.name, hold.why)
            can_overrule = state == "dead" and hold.operator_overrules
            remedy = f"flexdriver fence {node.name}" if can_overrule else hold.remedy
            is_opt_out = hold.name == "opted-out"
            return replace(
                stuck,
                opted_out=is_opt_out,
                why=why,
                remedy=remedy,
                is_general=not is_opt_out,
                stops_failover_now=hold.name not in ("opted-out", "majority"),
            )
        if self._why_not_working:
            remedy = "read the controller's log, then restart it"
            return replace(
                stuck, why=self._why_not_working, remedy=remedy, is_general=True, stops_failover_now=True
            )
        if state != "dead" and (cause := self._control_plane.objection(node.name)):
            return _staying(stuck, cause)
        if self._monitor.signals.silence(node.name) is None:
            why = f"{node.name} has never answered a probe, so it would move only once evicted"
            return replace(stuck, why=why, remedy="let the controllers reach kubelet's port on that node")
        return None

    def _obstacles(self, pod: Pod, view: NodeView) -> Iterator[Cause]:
        """Yield what would stop the fence, or would stop the replacement pod on any node."""
        runtime = self._monitor.runtime
        neighbours = self._layout.by_node[view.node.name]
        for volume_key in sorted(view.volumes_of(pod)):
            yield from self._fences[volume_key.backend].obstacles(volume_key, view, neighbours, self._survey)
        for attacher, cause in self._lost_attachers(pod, view):
            if not _is_replaced_once_evicted(attacher):
                yield Cause(f"{cause.why}, and nothing would replace it", cause.remedy)
        for pv in _lasting_pvs(pod, view):
            if pv.driver in runtime.cache.drivers and (fault := cached_pv_objection(runtime.cache, pv)):
                yield Cause(f"its PV {pv.name} {fault.why}", fault.remedy)
        if pod.is_pinned:
            why = "its template sets nodeName, so its successor would come to the same node"
            yield Cause(
                why, "take nodeName out of its template; a preferred node affinity can stand in for it"
            )
        for key in _lasting_claims(pod):
            claim = runtime.cache.claims.get(key)
            if claim and claim.metadata.deletion_timestamp:
                why = f"its claim {key} has been deleted, and no new pod can have it"
                yield Cause(why, f"see how to keep its data: flexdriver explain {key}")

    def _attacher_warnings(self, pod: Pod, view: NodeView) -> Iterator[Finding]:
        for attacher, cause in self._lost_attachers(pod, view):
            if _is_replaced_once_evicted(attacher):
                message = f"{cause.why}: the move would wait for its eviction, by default five minutes"
                yield Finding("warning", f"pod {pod.key}", message, cause.remedy)

    def _lost_attachers(self, pod: Pod, view: NodeView) -> Iterator[tuple[Pod, Cause]]:
        """Yield the controllers of the pod's other drivers that have no replica off its node."""
        node = view.node.name
        for driver in sorted(view.drivers.others.intersection(_fenceable_drivers(pod, view))):
            if attacher := self._attachers.last_one_on(node, driver):
                why = f"the only working controller of {driver}, {attacher.key}, would die with {node}"
                yield attacher, Cause(why, "run a second replica of it on another node")

    def _pods_without_place(self, pods: list[Pod], view: NodeView) -> dict[str, Cause]:
        """Find a node for each pod's replacement. Return why there is none, by the key of each such pod.

        The pods compete for resources, so the most important and the largest go first. A pod may have an
        affinity to one that is placed after it, so the rest are tried again while that places any.
        """
        aftermath = Aftermath(self._layout, view.node.name, pods)
        waiting = sorted(pods, key=lambda pod: (-pod.spec.priority, -self._layout.requests(pod)["memory"]))
        while True:
            causes = {}
            for pod in waiting:
                if cause := self._try_to_place(pod, view, aftermath):
                    causes[pod.key] = cause
            if not causes or len(causes) == len(waiting):
                return causes
            waiting = [pod for pod in waiting if pod.key in causes]

    def _usable_nodes(self, drivers: list[str]) -> list[Node]:
        """Return the live nodes that could use the volumes of all these drivers."""
        key = tuple(drivers)
        if key not in self._usable_by_drivers:
            self._usable_by_drivers[key] = [
                node
                for name, node in self._layout.nodes.items()
                if name in self._live_nodes
                and not any(self._destinations.objection(node, driver) for driver in drivers)
            ]
        return self._usable_by_drivers[key]

    def _try_to_place(self, pod: Pod, view: NodeView, aftermath: Aftermath) -> Cause | None:
        """Place the pod's replacement in `aftermath` and return None, or return why it might not run."""
        replacement = ReplacementPod(pod, _lasting_pvs(pod, view), aftermath)
        drivers = _fenceable_drivers(pod, view)
        is_encrypted = _has_encrypted_volume(pod, view)

        def objections(node: Node) -> Iterator[Cause]:
            if node.name not in self._live_nodes:
                yield Cause("is down", f"bring {node.name} back, or add a node")
                return
            yield from filter(None, (self._destinations.objection(node, driver) for driver in drivers))
            if is_encrypted and (cause := self._destinations.encryption_objection(node)):
                yield cause
            yield from replacement.objections(node)

        def first_suitable(nodes: Iterable[Node]) -> Node | None:
            others = (node for node in nodes if node.name != view.node.name)
            return next((node for node in others if next(objections(node), None) is None), None)

        usable = self._usable_nodes(drivers)
        target = first_suitable(usable)
        if target is None:
            if not self._layout.is_complete:  # Only the count is wanted, so no node is asked for its reasons.
                return Cause("no other node could take it", "add a node")
            others = (node for node in self._layout.nodes.values() if node.name != view.node.name)
            return _why_no_node({node.name: list(objections(node)) for node in others}, self._layout.nodes)

        # One suitable node is not enough, if the scheduler may as well choose one that cannot mount.
        broken = [node for driver in drivers for node in self._destinations.broken(driver)]
        if is_encrypted:
            broken += self._destinations.without_encryption
        for node in broken:
            is_eligible = node.name in self._live_nodes and node.name != view.node.name
            if is_eligible and next(replacement.objections(node), None) is None:
                cause = next(objections(node))
                return Cause(
                    f"the scheduler could send it to {node.name}, which {cause.why}",
                    f"{cause.remedy}; or: kubectl cordon {node.name}",
                )

        # Only one node can have a volume, but the scheduler does not keep its pods together by itself.
        partners = _pods_sharing_a_volume(pod, view) if self._layout.is_complete else ()
        for partner, pv in partners:
            partners_node = aftermath.node_of(partner)
            if partners_node is None or partners_node.name == view.node.name:
                continue  # The partner has not been placed elsewhere.
            if _must_share_node(partner, pod):
                continue
            if elsewhere := first_suitable(node for node in usable if node.name != partners_node.name):
                return Cause(
                    f"it shares {pv.name} with {partner.key}, and the scheduler could part them by "
                    f"sending it to {elsewhere.name}",
                    "give it a required pod affinity to that pod, on kubernetes.io/hostname",
                )
        aftermath.place(pod, target)
        return None


def _staying(row: PodForecast, cause: Cause) -> PodForecast:
    """Return the forecast, changed to say that the pod stays for this cause."""
    return replace(row, moves=False, why=cause.why, remedy=cause.remedy)


def _why_no_node(objections: dict[str, list[Cause]], nodes: Mapping[str, Node]) -> Cause:
    """Sum up the objections to all other nodes. Name those that come closest, with the first one's remedy."""
    if not objections:
        return Cause("no other node could take it: there is none", "add a node")

    def distance(name: str) -> tuple[bool, int, bool]:
        """Rank workers before masters, then by the number of objections, then untainted nodes first."""
        node = nodes[name]
        return node.is_master, len(objections[name]), node.spec.unschedulable or bool(node.spec.taints)

    closest = sorted(sorted(objections), key=distance)
    reasons = [f"{name} {objections[name][0].why}" for name in closest[:_MAX_NODES_NAMED]]
    if len(closest) > _MAX_NODES_NAMED:
        reasons.append(f"and {len(closest) - _MAX_NODES_NAMED} more")
    return Cause(f"no other node could take it: {', '.join(reasons)}", objections[closest[0]][0].remedy)


def _lasting_claims(pod: Pod) -> list[str]:
    """Return the claims that outlive the pod, which are all except those of generic ephemeral volumes."""
    volumes = (volume for volume in pod.spec.volumes if "persistentVolumeClaim" in volume)
    return [f"{pod.metadata.namespace}/{volume['persistentVolumeClaim']['claimName']}" for volume in volumes]


def _lasting_pvs(pod: Pod, view: NodeView) -> list[PersistentVolume]:
    """Return the PVs of the claims that outlive the pod. Its replacement needs those."""
    return [view.pvs[claim] for claim in _lasting_claims(pod) if claim in view.pvs]


def _has_encrypted_volume(pod: Pod, view: NodeView) -> bool:
    """Say whether one of our PVs of the pod asks for encryption. Another driver's attributes do not count."""
    pvs = (view.pvs[claim] for claim in pod.claims if claim in view.pvs)
    return any(
        pv.encryption and pv.driver not in view.drivers.others for pv in pvs if pv.driver in view.drivers
    )


def _pods_sharing_a_volume(pod: Pod, view: NodeView) -> Iterator[tuple[Pod, PersistentVolume]]:
    """Yield the node's other pods that have one of its volumes, each with that volume."""
    for claim in _lasting_claims(pod):
        pv = view.pvs.get(claim)
        if pv and pv.driver in view.drivers:
            yield from ((other, pv) for other in view.pods if other.key != pod.key and claim in other.claims)


def _must_share_node(pod: Pod, other: Pod) -> bool:
    """Say whether `pod` has a required affinity to the node of `other`."""
    terms = pod.spec.affinity.pod_affinity.rule or ()
    return any(
        term["topologyKey"] == "kubernetes.io/hostname" and selects_pod(term, pod, other) for term in terms
    )


def _is_replaced_once_evicted(pod: Pod) -> bool:
    """Say whether a pod on a dead node gets a replacement. A StatefulSet waits for the old pod to end."""
    return pod.owner is not None and pod.owner.kind == "ReplicaSet"


def _unnamed_drivers(pod: Pod, view: NodeView) -> list[str]:
    """Return the CSI drivers that have attached a volume of the pod, and are missing from failover.drivers.

    A cluster that names no driver there does not expect such volumes to move, so it gets none.
    """
    if not view.drivers.others:
        return []
    attached = {volume.name for volume in view.node.status.volumes_attached}
    pvs = (view.pvs[claim] for claim in pod.claims if claim in view.pvs)
    drivers = {pv.driver for pv in pvs if pv.spec.csi and pv.attachment in attached}
    return sorted(driver for driver in drivers if driver not in view.drivers)


def _fenceable_drivers(pod: Pod, view: NodeView) -> list[str]:
    """Return those drivers of the pod's volumes that are ours, or that failover.drivers names."""
    names = {view.pvs[claim].driver for claim in pod.claims if claim in view.pvs}
    names |= {volume["flexVolume"]["driver"] for volume in pod.spec.volumes if "flexVolume" in volume}
    return sorted(name for name in names if name in view.drivers)


def _remedy_for_stay(stay: Stay, view: NodeView, *, is_dead: bool) -> str:
    """Return what would let a pod move that the plan leaves alone. It may concern the pod that keeps it."""
    pod = stay.kept_by or stay.pod
    reason = reason_to_stay(pod, view)
    name = f"pod -n {pod.metadata.namespace} {pod.name}"
    annotate = f"kubectl annotate --overwrite {name} {FAILOVER}"
    delete = f"kubectl delete {name} --force"
    otherwise = f"; or, if it is meant to stay: {annotate}=false"
    match reason.kind if reason else "unbound":
        case "opted-out":
            return f"to let it move: {annotate}-"
        case "host-path":
            return f"mount it read-only; or, if any node will do, here and in its template: {annotate}=true"
        case "foreign" if is_dead:
            return f"once its other volumes are safe to move: {delete}"
        case "foreign" if unnamed := _unnamed_drivers(pod, view):
            return f"add {', '.join(unnamed)} to failover.drivers, and drill its class{otherwise}"
        case "foreign":
            return f"keep all of its data on flexdriver's volumes{otherwise}"
        case "unowned" | "tolerant" if is_dead and view.drivers.others & set(_fenceable_drivers(pod, view)):
            # Kubernetes frees the volume of a deleted pod in the end, even if its driver has not fenced it.
            return f"make sure that {view.node.name} is off, and only then: {delete}"
        case "unowned" if is_dead:
            return f"free its volumes, and start it anew yourself: {delete}"
        case "unowned":
            return f"run it from a StatefulSet or a Deployment{otherwise}"
        case "tolerant" if is_dead:
            return f"take that toleration out of its template, then: {delete}"
        case "tolerant":
            return f"have it tolerate only the taints that it needs, by their keys{otherwise}"
    return "bind or delete the claim that is not bound to a known volume"


def _warnings(pod: Pod, view: NodeView) -> Iterator[Finding]:
    """Yield what would not stop the pod's move, but would make it slow or lose data."""
    subject = f"pod {pod.key}"
    if not opted_out(pod):
        for volume in pod.spec.volumes:
            if "ephemeral" in volume:
                message = f"its volume {volume['name']} is ephemeral: its successor gets a new, empty one"
                remedy = (
                    "if that data must survive, keep it in a claim, or a StatefulSet's volumeClaimTemplates"
                )
                yield Finding("warning", subject, message, remedy)
        if why_replacement_is_blocked(pod):
            message = f"its successor would wait for the finalizer {', '.join(pod.metadata.finalizers)} to go"
            yield Finding(
                "warning", subject, message, "make sure that its owner removes it on a dead node too"
            )
    security = pod.spec.security_context
    if security.fs_group is None or security.fs_group_change_policy == "OnRootMismatch":
        return
    for pv in _lasting_pvs(pod, view):
        size = bytes_in(pv.spec.capacity)
        if pv.driver in view.drivers and pv.spec.volume_mode != "Block" and size >= _LARGE_VOLUME:
            message = f"at each start, its fsGroup goes onto every file of {pv.name} ({format_size(size)})"
            remedy = "set fsGroupChangePolicy: OnRootMismatch beside fsGroup"
            yield Finding("warning", subject, message, remedy)
