"""What is wrong with a cluster, judged from its state at one moment."""

from collections.abc import Iterator

from flexdriver.admin.cluster_state import ClusterState, condition
from flexdriver.admin.storage import BACKEND_REMEDY, StorageReport
from flexdriver.backends import uses_san
from flexdriver.controller.provisioning.grower import OWED
from flexdriver.errors import DisputedError
from flexdriver.findings import Finding
from flexdriver.kube.objects import PersistentVolume, Pod, StorageClass, front_end_of

MASTER_SUBJECTS = ("kube-controller-manager", "controller")
"""An agent's findings about these concern every node."""
_MASTER_LABELS = frozenset(f"node-role.kubernetes.io/{role}" for role in ("control-plane", "master"))


def cluster_findings(cluster: ClusterState) -> Iterator[Finding]:
    yield from master_faults(cluster)
    for error in cluster.unreadable:
        yield Finding("error", "cluster", *str(error).rsplit("; ", 1))
    for node in sorted(cluster.nodes):
        yield from node_faults(cluster, node) if _may_need_driver(cluster, node) else ()
    yield from _shared_initiators(cluster)
    yield from storage_findings(cluster.report) if cluster.report else ()
    for storage_class in cluster.classes.values():
        yield from class_faults(cluster, storage_class)
    for pv in cluster.pvs.values():
        yield from pv_faults(cluster, pv)
        yield from _refused_changes(cluster, pv) if cluster.is_ours(pv.driver) else ()


def _may_need_driver(cluster: ClusterState, node: str) -> bool:
    """With CSI alone, a master gets no agent, and needs none until it runs a pod with one of our volumes."""
    if "flexvolume" in cluster.front_ends or _MASTER_LABELS.isdisjoint(cluster.nodes[node].metadata.labels):
        return True
    pods = [pod for pod in cluster.pods.values() if pod.spec.node_name == node]
    pvs = (cluster.pv_of(claim) for pod in pods for claim in map(cluster.claims.get, pod.claims) if claim)
    return any(pod.component == "node" for pod in pods) or any(
        pv and cluster.is_ours(pv.driver) for pv in pvs
    )


def storage_findings(report: StorageReport) -> Iterator[Finding]:
    yield from report.findings
    for storage in report.drivers.values():
        subject = f"backend {storage.backend}"
        if storage.error:
            yield Finding("error", subject, storage.error, BACKEND_REMEDY)
        else:
            yield Finding("ok", subject, f"answers; volumes: {len(storage.volumes)}")
        yield from storage.findings


def master_faults(cluster: ClusterState) -> Iterator[Finding]:
    """What keeps the controller-manager's calls from reaching a controller."""
    for node in sorted(cluster.records, key=lambda name: name != cluster.leader):
        if not cluster.is_down(node):
            for finding in cluster.agent_findings(node):
                if finding.subject in MASTER_SUBJECTS:
                    yield _on(node, finding)
    if cluster.report is None and "flexvolume" not in cluster.front_ends:
        remedy = "kubectl logs -n flexdriver deployment/flexdriver-controller"
        yield Finding("error", "controller", "no flexdriver controller answers", remedy)
    elif cluster.report is None:
        where = f"the leading master, {cluster.leader}" if cluster.leader else "the master"
        yield Finding(
            "error",
            "controller",
            f"no flexdriver controller answers from {where}",
            "kubectl get pods -n flexdriver -o wide; masters need the label "
            "node-role.kubernetes.io/control-plane, or the systemd unit flexdriver-controller",
        )


def node_faults(cluster: ClusterState, node: str) -> Iterator[Finding]:
    subject, record = f"node {node}", cluster.records.get(node)
    if cluster.is_quarantined(node):
        yield quarantine(cluster, node)
    if cluster.is_down(node):
        yield Finding(
            "warning", subject, "is not Ready", f"if it is dead and has volumes: flexdriver fence {node}"
        )
        return
    pods = cluster.driver_pods.get("node", [])
    own = [pod for pod in pods if pod.spec.node_name == node]
    if (pods and not own) or (cluster.report and not (record and record.status.version)):
        remedy = "kubectl describe daemonset -n flexdriver flexdriver-node"
        yield Finding("error", subject, "runs no flexdriver installer and agent", remedy)
        return
    for pod in own:
        if not _is_ready(pod):
            remedy = f"kubectl logs -n {pod.metadata.namespace} {pod.name} --all-containers"
            yield Finding(
                "error", subject, "its flexdriver pod is not Ready: the install or the config failed", remedy
            )
    if record is None:
        return
    yield from (
        _on(node, each) for each in cluster.agent_findings(node) if each.subject not in MASTER_SUBJECTS
    )
    if change := record.initiator_change():
        yield Finding("error", subject, *change)
    for backend, answer in record.status.answers.items():
        if answer.kept:
            finding = Finding("error", subject, *str(DisputedError(node, answer.kept)).split("; "))
            if not (cluster.report and finding in cluster.report.findings):
                yield finding
        elif answer.error:
            message = f"cannot cut off its stale devices of {backend}, so it gets no volume: {answer.error}"
            yield Finding("error", subject, message, f"mend that, or reboot {node}")
    if cluster.report and record.status.version != cluster.report.version:
        message = f"has flexdriver {record.status.version}, and the controller {cluster.report.version}"
        yield Finding(
            "warning", subject, message, "kubectl rollout status -n flexdriver daemonset/flexdriver-node"
        )


def quarantine(cluster: ClusterState, node: str) -> Finding:
    if cluster.is_down(node):
        message = "is in quarantine: it was fenced, and has not come back"
        remedy = f"bring it back, which ends the quarantine; if it never returns: kubectl delete node {node}"
    else:
        message = "is in quarantine until its agent has cut off its stale devices"
        remedy = (
            f"kubectl get pods -n flexdriver --field-selector spec.nodeName={node}, and read that pod's log"
        )
    return Finding("error", f"node {node}", message, remedy)


def class_faults(cluster: ClusterState, storage_class: StorageClass) -> Iterator[Finding]:
    yield from _unknown_driver(cluster, f"StorageClass {storage_class.name}", storage_class.provisioner)


def pv_faults(cluster: ClusterState, pv: PersistentVolume) -> Iterator[Finding]:
    subject = f"PV {pv.name}"
    yield from _unknown_driver(cluster, subject, pv.driver)
    if cluster.is_ours(pv.driver) and pv.spec.flex_volume and pv.spec.mount_options:
        remedy = "make the PV anew, with them in flexVolume.options.mountOptions"
        yield Finding("error", subject, "has spec.mountOptions, which kubelet refuses for FlexVolume", remedy)
    storage = cluster.storage_of(pv.driver)
    if storage and not storage.error and pv.volume not in storage.volumes:
        yield Finding(
            "warning" if pv.status.phase == "Released" else "error",
            subject,
            f"names the volume {pv.volume}, which does not exist on the storage",
            "check the backend's installation, address and pool; "
            f"if it is there under another name: flexdriver volume adopt REFERENCE {pv.volume}; "
            f"to restore a snapshot: flexdriver volume create {pv.volume} --from SNAPSHOT",
        )


def _refused_changes(cluster: ClusterState, pv: PersistentVolume) -> Iterator[Finding]:
    claim = cluster.claim_of(pv)
    if claim and (owed := condition(claim.status.conditions, OWED)):
        remedy = "mend that, or lower the claim's request; its pods run at the size that there is"
        yield Finding("warning", f"claim {claim.key}", owed.message, remedy)
    if not claim and (refusal := cluster.last_warning(pv, prefix=("VolumeFailedDelete",))):
        yield Finding(
            "warning", f"PV {pv.name}", f"is not deleted: {refusal}", f"flexdriver explain pv/{pv.name}"
        )


def _unknown_driver(cluster: ClusterState, subject: str, driver: str) -> Iterator[Finding]:
    if not (cluster.report and cluster.is_ours(driver)):
        return
    if driver not in cluster.drivers:
        names = (name for each in cluster.report.drivers for name in cluster.drivers.names(each))
        served = dict.fromkeys(name for name in names if front_end_of(name) in cluster.front_ends)
        remedy = f"use one of {', '.join(served)}, or add the backend to the config"
        yield Finding("error", subject, f"names the driver {driver}, which no backend has", remedy)
    elif (front_end := front_end_of(driver)) not in cluster.front_ends:
        remedy = f'add "{front_end}" to cluster.front_ends, with its manifests'
        yield Finding("error", subject, f"names the driver {driver}, whose front end is not served", remedy)


def _shared_initiators(cluster: ClusterState) -> Iterator[Finding]:
    if not (cluster.report and any(uses_san(each.type) for each in cluster.report.drivers.values())):
        return
    first: dict[str, str] = {}
    for node, record in sorted(cluster.records.items()):
        for initiator in record.status.initiators if node in cluster.nodes else ():
            if (owner := first.setdefault(initiator, node)) != node:
                remedy = "give it its own in /etc/iscsi/initiatorname.iscsi, and restart iscsid"
                yield Finding(
                    "error", f"node {node}", f"has the initiator {initiator}, as {owner} has", remedy
                )


def _on(node: str, finding: Finding) -> Finding:
    return Finding(finding.level, f"{finding.subject} on {node}", finding.message, finding.remedy)


def _is_ready(pod: Pod) -> bool:
    ready = condition(pod.status.conditions, "Ready")
    return ready is not None and ready.status == "True"
