"""Changes to a Node. Each replaces a whole list that others also write, so each is a compare-and-swap."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime

from flexdriver.control.failover.keys import FINALIZER, QUARANTINED, quarantine_of
from flexdriver.control.in_cluster import compare_and_swap
from flexdriver.errors import AbsentError, RefusedError
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Node, Taint

Patch = dict[str, dict[str, object]]


def quarantine(api: Api, name: str, uid: str = "") -> bool:
    """Like the others, return whether anything changed. With a uid, raise if another Node has the name."""
    taint = Taint(QUARANTINED, "NoSchedule", time_added=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    return _edit(
        api, name, lambda node: {} if quarantine_of(node) else _taints([*node.spec.taints, taint]), uid
    )


def lift_quarantine(api: Api, name: str, uid: str = "") -> bool:
    def change(node: Node) -> Patch:
        others = [taint for taint in node.spec.taints if taint.key != QUARANTINED]
        return _taints(others) if quarantine_of(node) else {}

    return _edit(api, name, change, uid)


def release(api: Api, name: str, attachments: Collection[str], uid: str = "") -> bool:
    """Tell Kubernetes that the node has let go of these volumes."""

    def change(node: Node) -> Patch:
        kept = [each for each in node.status.volumes_in_use if each not in attachments]
        return {"status": {"volumesInUse": kept}} if len(kept) < len(node.status.volumes_in_use) else {}

    return _edit(api, name, change, uid)


def report_attached(api: Api, name: str, attachment: str, device: str) -> bool:
    def change(node: Node) -> Patch:
        # The API server demands devicePath, even where it is empty.
        listed = {each.name: each.device_path for each in node.status.volumes_attached}
        entries = [{"name": key, "devicePath": path} for key, path in {**listed, attachment: device}.items()]
        return {} if attachment in listed else {"status": {"volumesAttached": entries}}

    return _edit(api, name, change)


def set_finalizer(api: Api, name: str, wanted: Callable[[Node], bool]) -> bool:
    def change(node: Node) -> Patch:
        others = [each for each in node.metadata.finalizers if each != FINALIZER]
        if wanted(node) == (FINALIZER in node.metadata.finalizers):
            return {}
        return {"metadata": {"finalizers": [*others, FINALIZER] if wanted(node) else others}}

    return _edit(api, name, change)


def _taints(taints: list[Taint]) -> Patch:
    return {"spec": {"taints": taints}}


@compare_and_swap
def _edit(api: Api, name: str, change: Callable[[Node], Patch], uid: str = "") -> bool:
    node = api.get(Node, name)
    if node and uid and node.metadata.uid != uid:
        raise RefusedError(f"the Node {name} has been replaced by another of that name")
    if node is None or not (patch := change(node)):
        return False
    patch.setdefault("metadata", {})["resourceVersion"] = node.metadata.resource_version
    try:
        api.patch(Node, name, patch, status="status" in patch)
    except AbsentError:
        return False
    return True
