"""Could the scheduler put a pod's successor on a node? It judges labels and taints, not free resources."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flexdriver.kube.cache import Cache
from flexdriver.kube.objects import Node, PersistentVolume, Pod

Term = Mapping[str, Any]


PodsIn = Callable[[str, str], list[Pod]]
"""Takes a namespace and a selector of labels. The cache lacks pods that have no volume."""


def has_another_place(pod: Pod, pvs: Iterable[PersistentVolume], cache: Cache, pods_in: PodsIn) -> bool:
    rules = [
        pod.spec.affinity.node_affinity.rule,
        *((pv.spec.node_affinity or {}).get("required") for pv in pvs),
    ]
    taken = _taken_domains(pod, cache, pods_in)
    return any(
        node.name != pod.spec.node_name
        and _admits(node, pod)
        and all(any(_selects(term, node) for term in rule["nodeSelectorTerms"]) for rule in rules if rule)
        and taken.isdisjoint(node.metadata.labels.items())
        and (record := cache.records.get(node.name)) is not None
        and bool(record.status.version)
        for node in cache.nodes.values()
    )


def _admits(node: Node, pod: Pod) -> bool:
    taints = (taint for taint in node.spec.taints if taint.effect != "PreferNoSchedule")
    return (
        node.is_ready
        and not node.spec.unschedulable
        and all(map(pod.tolerates, taints))
        and (pod.spec.node_selector or {}).items() <= node.metadata.labels.items()
    )


def _selects(term: Term, node: Node) -> bool:
    return _matches(term.get("matchExpressions"), node.metadata.labels) and _matches(
        term.get("matchFields"), {"metadata.name": node.name}
    )


def _taken_domains(pod: Pod, cache: Cache, pods_in: PodsIn) -> set[tuple[str, str]]:
    """Return the labels of the places where a pod runs that this one must keep away from."""
    taken = set()
    for term in pod.spec.affinity.pod_anti_affinity.rule or ():
        selector, key = term.get("labelSelector"), term["topologyKey"]
        if selector is None:
            continue
        wanted = ",".join(f"{name}={value}" for name, value in (selector.get("matchLabels") or {}).items())
        namespaces = term.get("namespaces") or [pod.metadata.namespace]
        for other in (each for namespace in namespaces for each in pods_in(namespace, wanted)):
            labels, node = other.metadata.labels, cache.nodes.get(other.spec.node_name)
            if (
                node
                and node.name != pod.spec.node_name
                and other.status.phase in ("Pending", "Running")
                and _matches(selector.get("matchExpressions"), labels)
                and key in node.metadata.labels
            ):
                taken.add((key, node.metadata.labels[key]))
    return taken


def _matches(requirements: Iterable[Term] | None, labels: Mapping[str, str]) -> bool:
    def holds(requirement: Term) -> bool:
        value, values = labels.get(requirement["key"]), requirement.get("values") or ()
        outcomes = {"In": value in values, "NotIn": value not in values, "DoesNotExist": value is None}
        return outcomes.get(requirement["operator"], value is not None)  # Gt and Lt count as Exists.

    return all(map(holds, requirements or ()))
