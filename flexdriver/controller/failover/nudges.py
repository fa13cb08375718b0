"""Hurries the successors of moved pods.

A kubelet that asks for a new pod's claim before the API server's authorizer has heard of the pod is
refused, and backs off for 10 to 15 s. Any change to the pod ends that wait.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from flexdriver.controller.failover.keys import NUDGED
from flexdriver.controller.failover.plan import Move
from flexdriver.controller.failover.view import NodeView
from flexdriver.controller.runtime import Runtime
from flexdriver.errors import DriverError
from flexdriver.kube.objects import Node, Pod

_FOR_SECONDS = 120
_EVERY = 2
_MOST = 3


def is_overlooked(pod: Pod, node: Node, attachment: str) -> bool:
    """Say whether a volume is attached for a pod whose kubelet has not yet asked for it."""
    attached = any(each.name == attachment for each in node.status.volumes_attached)
    return pod.status.phase == "Pending" and attached and attachment not in node.status.volumes_in_use


class Nudges:
    def __init__(self, runtime: Runtime, clock: Callable[[], float]) -> None:
        self._runtime = runtime
        self._clock = clock
        self._lock = threading.Lock()
        self._claims: dict[str, tuple[str, float]] = {}
        """Each moved claim's name in a Node's status, and until when to care."""
        self._due: dict[str, tuple[float, int]] = {}
        """By a pod's UID: when to nudge it, and how often that was done."""

    def expect(self, view: NodeView, move: Move) -> None:
        end = self._clock() + _FOR_SECONDS
        with self._lock:
            for claim, pv in view.pvs.items():
                if view.drivers.use_of(pv) in move.volumes:
                    self._claims[claim] = pv.attachment, end

    @property
    def pending(self) -> bool:
        return bool(self._claims)

    def step(self) -> None:
        now, cache = self._clock(), self._runtime.cache
        with self._lock:
            claims = self._claims = {claim: entry for claim, entry in self._claims.items() if entry[1] > now}
            claims = claims.copy()
        overlooked = {
            pod.metadata.uid: pod
            for claim, (attachment, _) in claims.items()
            for pod in cache.pods_by_claim[claim]
            if (node := cache.nodes.get(pod.spec.node_name)) and is_overlooked(pod, node, attachment)
        }
        self._due = {uid: self._due.get(uid, (now + _EVERY / 2, 0)) for uid in overlooked}
        for uid, (when, count) in self._due.items():
            if when <= now and count < _MOST:
                self._due[uid] = now + _EVERY, count + 1
                self._nudge(overlooked[uid], count + 1)

    def _nudge(self, pod: Pod, count: int) -> None:
        metadata = {"uid": pod.metadata.uid, "annotations": {NUDGED: str(count)}}
        with suppress(DriverError):  # The pod starts without it, only later.
            self._runtime.leadership.check()
            self._runtime.api.patch(Pod, pod.name, {"metadata": metadata}, pod.metadata.namespace)
