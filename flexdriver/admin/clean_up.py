"""Removes what would outlast an uninstall, with no controller to remove it."""

from collections.abc import Iterator

from flexdriver.controller.failover import edits
from flexdriver.controller.failover.keys import FINALIZER, QUARANTINED
from flexdriver.controller.provisioning import claims
from flexdriver.kube.api import Api, compare_and_swap
from flexdriver.kube.objects import Node, PersistentVolume


def clean_up(api: Api) -> Iterator[str]:
    """Yield a line for each change. A controller that still runs puts back what it needs."""
    for node in api.all(Node):
        if edits.lift_quarantine(api, node.name):
            yield f"node/{node.name}: removed the taint {QUARANTINED}"
        if edits.set_finalizer(api, node.name, lambda _: False):
            yield f"node/{node.name}: removed the finalizer {FINALIZER}"
    for pv in api.all(PersistentVolume):
        if claims.FINALIZER in pv.metadata.finalizers:
            _free(api, pv.name)
            yield f"persistentvolume/{pv.name}: removed the finalizer {claims.FINALIZER}"


@compare_and_swap
def _free(api: Api, name: str) -> None:
    if pv := api.get(PersistentVolume, name):
        others = [each for each in pv.metadata.finalizers if each != claims.FINALIZER]
        metadata = {"resourceVersion": pv.metadata.resource_version, "finalizers": others}
        api.patch(PersistentVolume, name, {"metadata": metadata})
