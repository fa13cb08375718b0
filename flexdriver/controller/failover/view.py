"""One node at one moment, with its pods and volumes, for the decisions to work on."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from flexdriver.controller.failover.keys import is_deleted
from flexdriver.controller.front_end import Use
from flexdriver.controller.runtime import Runtime
from flexdriver.kube.objects import Node, PersistentVolume, Pod
from flexdriver.kube.records import NodeRecord


class NodeView(Struct, frozen=True):
    node: Node
    drivers: frozenset[str]
    pods: tuple[Pod, ...] = ()
    """Those that have not finished."""
    pvs: dict[str, PersistentVolume] = {}
    """By the key of the claim. A claim that is unknown or unbound is missing."""
    evicted: frozenset[str] = frozenset()
    """The UIDs of deleted pods whose grace period is over."""
    mounted: frozenset[Use] = frozenset()
    dead_mounts: frozenset[Use] = frozenset()
    """Both as the agent last reported."""
    listed_pvs: tuple[PersistentVolume, ...] = ()
    """Those in the Node's lists, whether a pod has them or not."""
    unreadable_pods: tuple[str, ...] = ()
    unreadable_pvs: frozenset[str] = frozenset()
    ended: tuple[Pod, ...] = ()
    """Those that have finished and been deleted, and that a finalizer keeps."""

    @property
    def deleted(self) -> bool:
        return is_deleted(self.node)

    @property
    def attached(self) -> set[Use]:
        return parse_uses((each.name for each in self.node.status.volumes_attached), self.drivers)

    @property
    def listed(self) -> set[Use]:
        return listed_in(self.node, self.drivers)

    def uses(self, pod: Pod) -> set[Use]:
        pvs = (self.pvs[claim] for claim in pod.claims if claim in self.pvs)
        inline = (volume for volume in pod.spec.volumes if "flexVolume" in volume)
        found = {Use(pv.driver, pv.name) for pv in pvs}
        found |= {Use(volume["flexVolume"]["driver"], volume["name"]) for volume in inline}
        return {use for use in found if use.driver in self.drivers}

    def unknown_claims(self, pod: Pod) -> list[str]:
        """Any of the node's volumes could be behind one of these."""
        return [claim for claim in pod.claims if claim not in self.pvs]

    def volume_of(self, use: Use) -> str:
        """Return its name on the storage, which two PVs may share."""
        known = (*self.pvs.values(), *self.listed_pvs)
        return next((pv.volume for pv in known if pv.name == use.pv), use.pv)


def parse_uses(attachments: Iterable[str], drivers: Collection[str]) -> set[Use]:
    split = (name.rpartition("/") for name in attachments)
    return {Use(driver, pv) for driver, _, pv in split if driver in drivers}


def listed_in(node: Node, drivers: Collection[str]) -> set[Use]:
    """Return what is in either of the Node's lists."""
    attached = (each.name for each in node.status.volumes_attached)
    return parse_uses((*attached, *node.status.volumes_in_use), drivers)


def lists_ours(node: Node, drivers: Collection[str]) -> bool:
    """The same as bool(listed_in(...)), and quick enough to ask of every node all the time."""
    prefixes = tuple(f"{driver}/" for driver in drivers)
    return any(name.startswith(prefixes) for name in node.status.volumes_in_use) or any(
        each.name.startswith(prefixes) for each in node.status.volumes_attached
    )


def is_unfinished(pod: Pod) -> bool:
    return pod.status.phase not in ("Succeeded", "Failed")


def view_of(
    runtime: Runtime,
    node: Node,
    pods: Collection[Pod],
    record: NodeRecord | None,
    evicted: frozenset[str] = frozenset(),
    unreadable_pods: Iterable[str] = (),
) -> NodeView:
    unfinished = tuple(sorted(filter(is_unfinished, pods), key=lambda pod: pod.key))
    pvs = {claim: runtime.cache.pv_of(claim) for pod in unfinished for claim in pod.claims}
    reported = [
        (Use(driver, volume.pv), volume)
        for driver, attacher in runtime.attachers.items()
        for volume in (record.status.volumes.get(attacher.ports.backend, ()) if record else ())
    ]
    listed = (runtime.cache.pvs.get(use.pv) for use in listed_in(node, runtime.attachers))
    # No mount survives a boot. The record is older than that until the agent has run, or after a restore.
    boots = {node.status.node_info.boot_id, record.status.boot_id if record else ""} - {""}
    return NodeView(
        node,
        frozenset(runtime.attachers),
        unfinished,
        {claim: pv for claim, pv in pvs.items() if pv},
        evicted,
        mounted=frozenset(use for use, volume in reported if volume.mounted),
        dead_mounts=frozenset(use for use, volume in reported if volume.dead and len(boots) < 2),
        listed_pvs=tuple(filter(None, listed)),
        unreadable_pods=tuple(unreadable_pods),
        unreadable_pvs=runtime.cache.pvs.unreadable,
        ended=tuple(pod for pod in pods if pod.metadata.deletion_timestamp and not is_unfinished(pod)),
    )
