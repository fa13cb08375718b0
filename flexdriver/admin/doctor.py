"""All that is wrong with a cluster: the faults of its parts, and whatever explain would say of anything."""

from collections.abc import Iterator

from flexdriver.admin import faults
from flexdriver.admin.cluster_state import ClusterState
from flexdriver.admin.explain import FAILOVER_STEP, obstacles
from flexdriver.findings import Finding
from flexdriver.kube.objects import Object


def cluster_findings(cluster: ClusterState) -> Iterator[Finding]:
    yield from faults.master_faults(cluster)
    for error in cluster.unreadable:
        yield Finding("error", "cluster", *str(error).rsplit("; ", 1))
    claims = [claim for claim in cluster.claims.values() if cluster.is_our_claim(claim)]
    busy = {pod.spec.node_name for claim in claims for pod in cluster.users(claim)}
    busy |= {pod.spec.node_name for pod in cluster.driver_pods.get("node", [])}
    for name, node in sorted(cluster.nodes.items()):
        # With CSI alone, a master gets no agent, and needs none until it runs a pod with one of our volumes.
        if name in busy or "flexvolume" in cluster.front_ends or not faults.is_master(node):
            yield from faults.node_faults(cluster, name)
    yield from faults.shared_initiators(cluster)
    yield from faults.storage_findings(cluster.report) if cluster.report else ()
    for storage_class in cluster.classes.values():
        yield from faults.class_faults(cluster, storage_class)
    pvs = [pv for pv in cluster.pvs.values() if cluster.is_ours(pv.driver)]
    for pv in pvs:
        yield from faults.pv_faults(cluster, pv)
    yield from _stuck(cluster, [*claims, *(pv for pv in pvs if not cluster.claim_of(pv))])
    for outlook in cluster.outlooks.values():
        yield from outlook.warnings


def _stuck(cluster: ClusterState, subjects: list[Object]) -> Iterator[Finding]:
    for each in dict.fromkeys(each for subject in subjects for each in obstacles(cluster, subject)):
        if each.step == FAILOVER_STEP:
            if not cluster.outlooks[each.subject.removeprefix("pod ")].is_general:  # That is said once.
                yield Finding(each.level, each.subject, each.cause, each.remedy)
        elif not (each.subject.startswith("PV ") and each.step == "attach"):  # That is among its faults.
            yield Finding(
                each.level, each.subject, f"is stuck at the step '{each.step}': {each.cause}", each.remedy
            )
