"""Every volume, as Kubernetes and the storage each see it."""

from msgspec import Struct

from flexdriver.admin.cluster_state import ClusterState
from flexdriver.kube.objects import PersistentVolume


class StatusRow(Struct, frozen=True):
    volume: str
    driver: str
    pv: str | None
    claim: str | None
    pods: list[str]
    nodes: list[str]
    """According to Kubernetes."""
    holders: list[str] | None
    """According to the storage; None if it did not answer."""
    problem: str | None


def status_rows(cluster: ClusterState) -> list[StatusRow]:
    rows = [_of_pv(cluster, pv) for pv in cluster.pvs.values() if cluster.is_ours(pv.driver)]
    known = {(cluster.drivers.of(row.driver), row.volume) for row in rows}
    for driver, storage in cluster.report.drivers.items() if cluster.report else ():
        rows += [
            StatusRow(volume.name, driver, None, None, [], [], volume.holders, "orphan: no PV")
            for volume in storage.volumes.values()
            if (driver, volume.name) not in known
        ]
    return sorted(rows, key=lambda row: (row.driver, row.volume))


def _of_pv(cluster: ClusterState, pv: PersistentVolume) -> StatusRow:
    claim, nodes = cluster.claim_of(pv), cluster.attached_to(pv)
    holders, problem = _on_storage(cluster, pv, nodes)
    pods = [pod.name for pod in cluster.users(claim)]
    return StatusRow(
        pv.volume, pv.driver, pv.name, claim.key if claim else None, pods, nodes, holders, problem
    )


def _on_storage(
    cluster: ClusterState, pv: PersistentVolume, nodes: list[str]
) -> tuple[list[str] | None, str | None]:
    if cluster.report is None:
        return None, None
    storage = cluster.storage_of(pv.driver)
    if storage is None:
        return None, "no backend has this driver name"
    if storage.error:
        return None, None
    volume = storage.volumes.get(pv.volume)
    if volume is None:
        return [], "missing on the storage"
    if sorted(volume.holders) != sorted(nodes):
        return volume.holders, "Kubernetes and the storage disagree"
    if any(map(cluster.is_down, volume.holders)):
        return volume.holders, "its holder is down"
    return volume.holders, None
