"""Why a pod, a claim or a PV is stuck."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct

from flexdriver.admin import doctor
from flexdriver.admin.cluster_state import ClusterState, condition
from flexdriver.admin.storage import BACKEND_REMEDY
from flexdriver.errors import AbsentError, InputError
from flexdriver.findings import Finding
from flexdriver.kube.objects import Object, PersistentVolume, PersistentVolumeClaim, Pod

_KINDS = {
    "pod": ("pod", "pods", "po"),
    "claim": ("claim", "pvc", "persistentvolumeclaim"),
    "pv": ("pv", "persistentvolume"),
}


class Obstacle(Struct, frozen=True):
    subject: str
    step: str
    """provision, bind, schedule, attach, mount, run, grow or delete."""
    since: datetime | None
    cause: str
    remedy: str


class _Cause(Struct, frozen=True):
    text: str
    remedy: str

    def at(self, step: str, subject: Object, since: datetime | None = None) -> Obstacle:
        meta = subject.metadata
        return Obstacle(title(subject), step, since or meta.creation_timestamp, self.text, self.remedy)


def title(subject: Object) -> str:
    kind = "pod" if isinstance(subject, Pod) else "PV" if isinstance(subject, PersistentVolume) else "claim"
    return f"{kind} {subject.key}"


def look_up(cluster: ClusterState, reference: str, namespace: str) -> Object:
    """reference is NAME or KIND/NAME. A bare name means a pod, else a claim, else a PV."""
    kind, _, name = reference.rpartition("/")
    found: dict[str, Object | None] = {
        "pod": cluster.pods.get(f"{namespace}/{name}"),
        "claim": cluster.claims.get(f"{namespace}/{name}"),
        "pv": cluster.pvs.get(name),
    }
    kinds = [each for each, spellings in _KINDS.items() if not kind or kind.lower() in spellings]
    if not kinds:
        raise InputError(f"{kind!r} is not pod, pvc or pv; give a namespace with --namespace")
    for each in kinds:
        if subject := found[each]:
            return subject
    raise AbsentError(f"there is no {' or '.join(kinds)} named {name!r} (namespace {namespace})")


def obstacles(cluster: ClusterState, subject: Object) -> list[Obstacle]:
    """Return what is in the way of the subject, and of whatever uses it."""
    if isinstance(subject, Pod):
        return list(_of_pod(cluster, subject))
    claim = cluster.claim_of(subject) if isinstance(subject, PersistentVolume) else subject
    if not isinstance(claim, PersistentVolumeClaim):
        assert isinstance(subject, PersistentVolume)
        return list(_of_unclaimed(cluster, subject))
    if found := [each for pod in cluster.users(claim) for each in _of_pod(cluster, pod, only=claim.key)]:
        return list(dict.fromkeys(found))
    pv = cluster.pv_of(claim)
    if pv and (cause := _volume_fault(cluster, pv)):
        return [cause.at("attach", pv)]
    return list(_of_claim(cluster, claim))


def _of_pod(cluster: ClusterState, pod: Pod, only: str = "") -> Iterator[Obstacle]:
    if pod.status.phase in ("Succeeded", "Failed"):
        return
    bound = []
    for key in [only] if only else pod.claims:
        claim = cluster.claims.get(key)
        if claim is None:
            yield _Cause(f"the claim {key} does not exist", "create it, or correct the pod").at("bind", pod)
            return
        found = list(_of_claim(cluster, claim))
        yield from found
        if pv := cluster.pv_of(claim):
            bound.append(pv)
        elif found:
            return
    scheduled = condition(pod.status.conditions, "PodScheduled")
    since = scheduled.last_transition_time if scheduled else None
    if not pod.spec.node_name:
        yield _unscheduled(cluster, scheduled.message if scheduled else "").at("schedule", pod, since)
        return
    for pv in bound:
        if cluster.is_ours(pv.driver) and (obstacle := _of_use(cluster, pod, pv, since)):
            yield obstacle


def _unscheduled(cluster: ClusterState, message: str) -> _Cause:
    quarantined = [node for node in cluster.nodes if cluster.is_quarantined(node)]
    if quarantined and "taint" in message:
        finding = doctor.quarantine(cluster, quarantined[0])
        return _Cause(f"{quarantined[0]} {finding.message}; the scheduler says: {message}", finding.remedy)
    return _Cause(message or "the scheduler has not placed it", "kubectl get nodes; kubectl describe the pod")


def _of_use(cluster: ClusterState, pod: Pod, pv: PersistentVolume, since: datetime | None) -> Obstacle | None:
    """Follow one volume to the pod, step by step."""
    node, started = pod.spec.node_name, pod.status.phase == "Running"
    if cluster.is_down(node):
        return _dead_node(cluster, node, f"its node {node} is down", pod).at(
            "run", pod, _down_since(cluster, node)
        )
    if cause := _volume_fault(cluster, pv):
        return cause.at("run" if started else "attach", pod, since)
    holders = _holders(cluster, pv)
    if started:
        if holders is None or node in holders:
            return None
        remedy = f"kubectl delete pod -n {pod.metadata.namespace} {pod.name}"
        return _Cause(f"{pv.volume} was unmapped from {node} under the pod", remedy).at("run", pod, since)
    others = [each for each in (cluster.attached_to(pv) if holders is None else holders) if each != node]
    if others:
        return _held_elsewhere(cluster, pv, others[0]).at("attach", pod, since)
    if node not in cluster.attached_to(pv):
        return _not_attached(cluster, pod, pv).at("attach", pod, since)
    if cause := _not_mounted(cluster, pod, pv):
        return cause.at("mount", pod, since)
    return None


def _volume_fault(cluster: ClusterState, pv: PersistentVolume) -> _Cause | None:
    if not cluster.is_ours(pv.driver):
        return None
    if fault := next(doctor.pv_faults(cluster, pv), None):
        return _Cause(f"the {fault.subject} {fault.message}", fault.remedy)
    storage = cluster.storage_of(pv.driver)
    return _Cause(storage.error, BACKEND_REMEDY) if storage and storage.error else None


def _holders(cluster: ClusterState, pv: PersistentVolume) -> list[str] | None:
    return storage.volumes[pv.volume].holders if (storage := cluster.storage_of(pv.driver)) else None


def _held_elsewhere(cluster: ClusterState, pv: PersistentVolume, holder: str) -> _Cause:
    old = next((pod for pod in cluster.users(cluster.claim_of(pv)) if pod.spec.node_name == holder), None)
    if holder not in cluster.nodes and holder not in cluster.records:
        remedy = "stop whatever uses it there, and unmap it on the storage"
        return _Cause(f"{pv.volume} is mapped to {holder}, which is not a node of this cluster", remedy)
    if cluster.is_down(holder):
        return _dead_node(cluster, holder, f"{pv.volume} is held by {holder}, which is down", old)
    if old:
        remedy = f"kubectl delete pod -n {old.metadata.namespace} {old.name}, or run both pods on one node"
        return _Cause(f"{pv.volume} is in use by the pod {old.name} on {holder}; it serves one node", remedy)
    return _Cause(f"{pv.volume} has not been detached from {holder} yet", _logs("controller"))


def _dead_node(cluster: ClusterState, node: str, text: str, pod: Pod | None) -> _Cause:
    subjects = [each for each in (pod, cluster.nodes.get(node)) if each]
    said = (cluster.last_warning(each, prefix=("Failover", "Fence")) for each in subjects)
    if why := next(filter(None, said), ""):
        text += f"; failover says: {why}"
    return _Cause(text, f"flexdriver fence {node}")


def _not_attached(cluster: ClusterState, pod: Pod, pv: PersistentVolume) -> _Cause:
    node = pod.spec.node_name
    for finding in (*doctor.master_faults(cluster), *doctor.node_faults(cluster, node)):
        if finding.level == "error":
            return _from_finding(finding)
    if message := cluster.last_warning(pod, prefix=("FailedAttachVolume",), mentioning=pv.name):
        return _Cause(message, f"do as the message says; {_logs('controller')}")
    return _Cause(
        f"Kubernetes has not attached {pv.name} to {node} yet", "wait a few seconds; flexdriver doctor"
    )


def _not_mounted(cluster: ClusterState, pod: Pod, pv: PersistentVolume) -> _Cause | None:
    node = pod.spec.node_name
    staged = _is_mounted(cluster, node, pv)
    # Once it is staged, only a failure to show it in the pod's folder can still hold.
    about = f'{"SetUp failed for " if staged else ""}volume "{pv.name}"'
    if message := cluster.last_warning(pod, prefix=("FailedMount",), mentioning=about):
        return _Cause(message, f"do as the message says; {_logs('node')}")
    if staged:
        return None
    for finding in doctor.node_faults(cluster, node):
        if finding.level == "error":
            return _from_finding(finding)
    return _Cause(f"kubelet on {node} has not mounted {pv.name} yet", "wait a few seconds; flexdriver doctor")


def _is_mounted(cluster: ClusterState, node: str, pv: PersistentVolume) -> bool:
    volumes = cluster.records[node].status.volumes.values() if node in cluster.records else ()
    return any(
        each.pv == pv.handle and each.mounted and not each.dead for listed in volumes for each in listed
    )


def _of_claim(cluster: ClusterState, claim: PersistentVolumeClaim) -> Iterator[Obstacle]:
    if claim.status.phase == "Bound":
        failure = cluster.last_warning(claim, prefix=("VolumeResizeFailed", "FileSystemResizeFailed"))
        if failure and claim.status.conditions:
            since = claim.status.conditions[0].last_transition_time
            yield _Cause(failure, f"do as the message says; {_logs('controller')}").at("grow", claim, since)
        return
    name, wanted = claim.class_name, claim.spec.volume_name
    storage_class = cluster.classes.get(name)
    if claim.status.phase == "Lost":
        remedy = f"if `flexdriver migrate` was interrupted, run it again; else make the PV {wanted} anew"
        yield _Cause(f"its PV {wanted} has gone, or belongs to another claim", remedy).at("bind", claim)
    elif wanted or not name:
        lacking = f"the PV {wanted} does not exist or is taken" if wanted else "no PV fits it"
        why = cluster.last_warning(claim) or lacking
        yield _Cause(why, "kubectl get pv; create one that fits, or name a StorageClass").at("bind", claim)
    elif storage_class is None:
        yield _Cause(f"the StorageClass {name} does not exist", "kubectl get storageclass").at(
            "provision", claim
        )
    elif cluster.report is None:
        yield _from_finding(next(doctor.master_faults(cluster))).at("provision", claim)
    elif fault := next(doctor.class_faults(cluster, storage_class), None):
        yield _from_finding(fault).at("provision", claim)
    elif failure := cluster.last_warning(claim, prefix=("ProvisioningFailed",)):
        remedy = "do as the message says; a claim or a class is corrected by making it anew"
        yield _Cause(failure, remedy).at("provision", claim)
    elif storage_class.volume_binding_mode == "Immediate":
        yield _Cause(f"{storage_class.provisioner} has not made it yet", _logs("controller")).at(
            "provision", claim
        )


def _of_unclaimed(cluster: ClusterState, pv: PersistentVolume) -> Iterator[Obstacle]:
    deleting = pv.spec.persistent_volume_reclaim_policy == "Delete" and pv.status.phase in (
        "Released",
        "Failed",
    )
    if deleting and (
        failure := cluster.last_warning(pv, prefix=("VolumeFailedDelete",)) or pv.status.message
    ):
        remedy = f"do as the message says, or keep the volume: set the policy of the PV {pv.name} to Retain"
        yield _Cause(failure, remedy).at("delete", pv, pv.metadata.deletion_timestamp)
    elif not deleting and (cause := _volume_fault(cluster, pv)):
        yield cause.at("attach", pv)


def _down_since(cluster: ClusterState, node: str) -> datetime | None:
    ready = condition(cluster.nodes[node].status.conditions, "Ready") if node in cluster.nodes else None
    return ready.last_transition_time if ready else None


def _from_finding(finding: Finding) -> _Cause:
    return _Cause(f"{finding.subject}: {finding.message}", finding.remedy)


def _logs(component: str) -> str:
    return f"kubectl logs -n flexdriver -l app.kubernetes.io/component={component}"
