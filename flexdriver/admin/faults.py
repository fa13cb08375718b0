"""What is wrong with a cluster's parts: the controller, a node, the storage, a class or a PV."""

from collections.abc import Iterator
from datetime import timedelta

from flexdriver.admin.cluster_state import ClusterState, condition
from flexdriver.admin.storage import BACKEND_REMEDY, StorageReport
from flexdriver.backends import uses_san
from flexdriver.errors import DisputedError
from flexdriver.findings import Finding
from flexdriver.kube.objects import Node, PersistentVolume, Pod, StorageClass, front_end_of

MASTER_SUBJECTS = ("kube-controller-manager", "controller")
"""An agent's findings about these concern every node."""
_INSTALL_FAILED = "could not be installed: "
_STARTING = timedelta(minutes=2)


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
        remedy = f"see why: kubectl get pods -n {cluster.namespace} -o wide"
        yield Finding("error", "controller", "no flexdriver controller answers", remedy)
    elif cluster.report is None:
        where = f"the leading master, {cluster.leader}" if cluster.leader else "the master"
        yield Finding(
            "error",
            "controller",
            f"no flexdriver controller answers from {where}",
            "masters need the label node-role.kubernetes.io/control-plane, or the systemd unit "
            f"flexdriver-controller; see which pods run: kubectl get pods -n {cluster.namespace} -o wide",
        )


def node_faults(cluster: ClusterState, node: str) -> Iterator[Finding]:
    subject, record = f"node {node}", cluster.records.get(node)
    if cluster.is_quarantined(node):
        yield quarantine(cluster, node)
    if cluster.is_down(node):
        yield _down(cluster, node)
        return
    pods = cluster.driver_pods.get("node", [])
    own = [pod for pod in pods if pod.spec.node_name == node]
    if (pods and not own) or (cluster.report and not (record and record.status.version)):
        remedy = f"see why: kubectl describe daemonset -n {cluster.namespace} flexdriver-node"
        if is_master(cluster.nodes[node]) and "flexvolume" not in cluster.front_ends:
            remedy = "it is a master: set the chart's node.onMasters, or remove the DaemonSet's affinity"
        yield Finding("error", subject, "runs no flexdriver installer and agent", remedy)
        return
    for pod in own:
        if not is_ready(pod):
            yield _not_ready(cluster, pod)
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
        remedy = (
            f"wait for the upgrade: kubectl rollout status -n {cluster.namespace} daemonset/flexdriver-node"
        )
        yield Finding("warning", subject, message, remedy)


def is_master(node: Node) -> bool:
    return any(
        f"node-role.kubernetes.io/{role}" in node.metadata.labels for role in ("control-plane", "master")
    )


def _down(cluster: ClusterState, node: str) -> Finding:
    stranded = [each.pod for each in cluster.outlooks.values() if each.node == node]
    state = {"dead": "is dead", "overdue": "has a silent kubelet"}.get(cluster.verdict(node), "is not Ready")
    message = f"{state}, with the pods {', '.join(stranded)}" if stranded else state
    remedy = "start kubelet there" if cluster.verdict(node) == "overdue" else "bring it back"
    return Finding("error" if stranded else "warning", f"node {node}", message, remedy)


def _not_ready(cluster: ClusterState, pod: Pod) -> Finding:
    """The installer's probe says why it has failed, and kubelet puts that into an event."""
    subject, ready = f"node {pod.spec.node_name}", condition(pod.status.conditions, "Ready")
    since = (ready and ready.last_transition_time) or pod.metadata.creation_timestamp
    if said := cluster.last_warning(pod, ("Unhealthy",), _INSTALL_FAILED, since and since - _STARTING):
        cause = " ".join(said.partition(_INSTALL_FAILED)[2].split())
        remedy = "correct that; until then the node keeps the driver and the config that it had"
        return Finding("error", subject, f"the driver or its config is not installed: {cause}", remedy)
    failure = cluster.last_warning(pod, ("Failed", "BackOff"), since=since)
    node_ready = condition(cluster.nodes[pod.spec.node_name].status.conditions, "Ready")
    began = max(filter(None, [since, node_ready.last_transition_time if node_ready else None]), default=None)
    if began and cluster.read_at - began < _STARTING and "image" not in failure.lower():
        return Finding("warning", subject, "its flexdriver pod is still starting", "wait a minute")
    remedy = f"see why: kubectl describe pod -n {pod.metadata.namespace} {pod.name}"
    return Finding(
        "error", subject, f"its flexdriver pod is not Ready{f': {failure}' if failure else ''}", remedy
    )


def quarantine(cluster: ClusterState, node: str) -> Finding:
    if cluster.is_down(node):
        message = "is in quarantine: it was fenced, and has not come back"
        remedy = f"bring it back, which ends the quarantine; if it never returns: kubectl delete node {node}"
    else:
        message = "is back, and in quarantine until its agent has cut off its stale devices"
        said = cluster.last_warning(cluster.nodes[node], ("StillQuarantined",))
        remedy = f"mend this, or reboot it: {said}" if said else "wait a minute"
    return Finding("error", f"node {node}", message, remedy)


def class_faults(cluster: ClusterState, storage_class: StorageClass) -> Iterator[Finding]:
    yield from _unknown_driver(cluster, f"StorageClass {storage_class.name}", storage_class.provisioner)
    if cluster.report and (error := cluster.report.class_errors.get(storage_class.name)):
        remedy = "a class cannot be edited: delete it and make it anew, which leaves its volumes as they are"
        yield Finding("error", f"StorageClass {storage_class.name}", error, remedy)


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
            f"to restore a snapshot under it: flexdriver volume create {pv.volume} --from SNAPSHOT",
        )


def served_drivers(cluster: ClusterState) -> str:
    names = (
        name
        for each in (cluster.report.drivers if cluster.report else ())
        for name in cluster.drivers.names(each)
    )
    served = dict.fromkeys(name for name in names if front_end_of(name) in cluster.front_ends)
    return f"use one of {', '.join(served)}"


def _unknown_driver(cluster: ClusterState, subject: str, driver: str) -> Iterator[Finding]:
    if not (cluster.report and cluster.is_ours(driver)):
        return
    if driver not in cluster.drivers:
        remedy = f"{served_drivers(cluster)}, or add the backend to the config"
        yield Finding("error", subject, f"names the driver {driver}, which no backend has", remedy)
    elif (front_end := front_end_of(driver)) not in cluster.front_ends:
        remedy = f'add "{front_end}" to cluster.front_ends, with its manifests'
        yield Finding("error", subject, f"names the driver {driver}, whose front end is not served", remedy)


def shared_initiators(cluster: ClusterState) -> Iterator[Finding]:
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


def is_ready(pod: Pod) -> bool:
    ready = condition(pod.status.conditions, "Ready")
    return ready is not None and ready.status == "True"
