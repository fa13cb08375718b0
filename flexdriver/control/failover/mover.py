"""Carries out a plan: quarantine, fence, delete, release. Any step can be killed and repeated."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from flexdriver.control.attacher import Attacher
from flexdriver.control.failover import metrics, node_edits
from flexdriver.control.failover.keys import opted_out
from flexdriver.control.failover.nudges import Nudges
from flexdriver.control.failover.plan import Move
from flexdriver.control.failover.proofs import Proofs
from flexdriver.control.failover.situation import Situation, Use
from flexdriver.control.failover.threads import InTurn
from flexdriver.control.failover.verdict import State
from flexdriver.control.runtime import Runtime
from flexdriver.errors import BusyError, DriverError, ThrottledError
from flexdriver.kube.objects import Node
from flexdriver.protocol import describe


class Order(Struct, frozen=True):
    situation: Situation
    moves: Sequence[Move]
    state: State
    why: str

    @property
    def node(self) -> Node:
        return self.situation.node

    @property
    def may_power_off(self) -> bool:
        """That ends every pod on the machine: it takes both witnesses, and no pod's objection."""
        return self.state == "dead" and not any(map(opted_out, self.situation.pods))


class Mover:
    def __init__(
        self, runtime: Runtime, proofs: Proofs, nudges: Nudges, threads: InTurn, clock: Callable[[], float]
    ) -> None:
        self._runtime = runtime
        self._events = runtime.events
        self._proofs = proofs
        self._nudges = nudges
        self._threads = threads
        self._clock = clock
        self._releasing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._to_release: defaultdict[str, set[str]] = defaultdict(set)

    def carry_out(self, order: Order) -> dict[Use, str]:
        """Return why each volume that did not move did not. One that is stuck holds up only its pods."""
        self.quarantine(order.node, order.why)
        failures: dict[Use, str] = {}
        self._threads.each(partial(self._move, order, failures), order.moves)
        return failures

    def quarantine(self, node: Node, why: str) -> None:
        self._runtime.leadership.check()
        if node_edits.quarantine(self._runtime.api, node.name):
            self._events.warning(node, "Quarantined", f"{why}; it gets no new pods until it is clean")

    def _move(self, order: Order, failures: dict[Use, str], move: Move) -> None:
        started, node = self._clock(), order.node
        self._threads.each(partial(self._try_fence, order, move, failures), move.volumes)
        if not failures.keys().isdisjoint(move.volumes):
            return
        try:
            self._hand_back(node, move)
        except DriverError as error:
            failures |= dict.fromkeys(move.volumes, f"fenced, but not released: {describe(error)}")
            for subject in node, *move.pods:
                self._events.warning(subject, "FailoverFailed", failures[move.volumes[0]])
            return
        metrics.MOVE_SECONDS.observe(self._clock() - started)
        self._nudges.expect(order.situation, move)

    def _hand_back(self, node: Node, move: Move) -> None:
        names = ", ".join(use.pv for use in move.volumes)
        for subject in node, *move.pods:
            self._events.normal(subject, "Fenced", f"{node.name} can no longer write to {names}")
        for pod in move.pods:
            self._runtime.leadership.check()
            self._runtime.api.delete(pod, grace=0)
            metrics.PODS_DELETED.labels("failover").inc()
            for subject in node, pod:
                self._events.normal(subject, "FailedOver", f"deleted the pod {pod.key}, so that it can move")
        self._release(node.name, move.volumes)
        self._events.normal(node, "Released", f"Kubernetes may now attach {names} elsewhere")

    def _try_fence(self, order: Order, move: Move, failures: dict[Use, str], use: Use) -> None:
        attacher = self._runtime.attachers[use.driver]
        try:
            result = "fenced" if self._fence(order, attacher, use) else "already"
        except (DriverError, OSError) as error:
            result, failures[use] = "failed", describe(error)
            for subject in order.node, *move.pods:
                self._events.warning(
                    subject, "FenceFailed", f"{use.pv} stays on {order.node.name}: {failures[use]}"
                )
        metrics.FENCES.labels(attacher.site.backend, result).inc()

    def _fence(self, order: Order, attacher: Attacher, use: Use) -> bool:
        node = order.node.name
        # On a live node the agent stands in for a fence that the storage lacks.
        if not attacher.backend.can_fence and order.state != "alive":
            if not attacher.is_attached(order.situation.volume_of(use), node):
                return False
            self._proofs.require(
                attacher.backend, attacher.host(node), order.node if order.may_power_off else None
            )
        try:
            return attacher.detach(use.pv, node)
        except BusyError as error:
            if isinstance(error, ThrottledError) or not order.may_power_off:
                raise
            # A hypervisor may wait for ever for a hung guest to give a disk back.
            host = attacher.host(node)
            if self._proofs.is_off(attacher.backend, host):
                raise
            if not self._proofs.power_off(attacher.backend, host, order.node):
                raise BusyError(
                    f"{error}; if the storage is waiting for the machine, power it off, or let flexdriver "
                    "do so with failover.power_off or failover.fence_agents"
                ) from None
            return attacher.detach(use.pv, node)

    def _release(self, node: str, volumes: Sequence[Use]) -> None:
        """Whoever gets the lock releases for all who wait, so that twenty patches do not collide."""
        mine, waiting = {use.attachment for use in volumes}, self._to_release[node]
        waiting |= mine
        with self._releasing[node]:
            if mine.isdisjoint(waiting):
                return
            batch = waiting.copy()
            try:
                self._runtime.leadership.check()
                node_edits.release(self._runtime.api, node, batch)
            except DriverError:
                waiting -= mine  # By a later batch it may be mapped and in use again.
                raise
            waiting -= batch
