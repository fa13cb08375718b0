"""What this controller has seen of each node. No other machine's clock is ever read."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from flexdriver.control.failover.verdict import Signs, lease_limit
from flexdriver.kube.objects import Lease, Pod


@dataclass(slots=True)
class _LeaseHistory:
    renew_time: str | None
    since: float
    limit: float = lease_limit(0)
    renewed: bool = False


class Witnesses:
    def __init__(self, clock: Callable[[], float] = time.monotonic, probes_last: float = 5) -> None:
        """An unanswered probe says nothing about the time more than probes_last seconds later."""
        self._clock = clock
        self._probes_last = probes_last
        self._asked: dict[str, float] = {}
        self._leases: dict[str, _LeaseHistory] = {}
        self._silence: dict[str, float] = {}
        self._lock = threading.Lock()
        self._terminating: dict[str, dict[str, float]] = {}

    def see_lease(self, node: str, lease: Lease | None, now: float) -> Signs:
        renew_time = lease.spec.renew_time if lease else None
        history = self._leases.get(node)
        if history is None:
            history = self._leases[node] = _LeaseHistory(renew_time, now)
        elif renew_time not in (None, history.renew_time):  # A deleted Lease is no sign of life.
            history.renew_time, history.since, history.renewed = renew_time, now, True
        if lease:
            history.limit = lease_limit(lease.spec.lease_duration_seconds)
        return self.signs(node, now)

    def lose_sight(self) -> None:
        """While the API server is away no kubelet can renew, so each gets its whole time again."""
        self._leases.clear()

    def see_probe(self, node: str, answered: bool, seconds: float = 0) -> None:
        """An unanswered probe stands for so many seconds. Time in which nobody asked is no silence."""
        if answered:
            self._silence[node] = 0
        elif (silence := self._silence.get(node)) is not None:
            self._silence[node] = silence + seconds
            self._asked[node] = self._clock()

    def miss_probe(self, node: str) -> None:
        """This machine could not ask."""
        self._asked.pop(node, None)

    def distrust_probes(self, node: str) -> None:
        self._silence.pop(node, None)

    def silence(self, node: str) -> float | None:
        return self._silence.get(node)

    def signs(self, node: str, now: float) -> Signs:
        history = self._leases.get(node) or _LeaseHistory(None, now)
        silence = self._silence.get(node)
        probed = not silence or now - self._asked.get(node, float("-inf")) <= self._probes_last
        return Signs(now - history.since, history.limit, history.renewed, silence, probed)

    def renew_time(self, node: str) -> str | None:
        history = self._leases.get(node)
        return history.renew_time if history else None

    def evicted(self, node: str, pods: Collection[Pod], now: float) -> frozenset[str]:
        """Return the UIDs of a node's pods that were deleted, and whose grace period is over."""
        leaving = {pod.metadata.uid: pod.metadata for pod in pods if pod.metadata.deletion_timestamp}
        with self._lock:
            known = self._terminating.get(node, {})
            since = self._terminating[node] = {uid: known.get(uid, now) for uid in leaving}
        return frozenset(
            uid
            for uid, meta in leaving.items()
            if now - since[uid] >= (meta.deletion_grace_period_seconds or 0)
        )

    def forget(self, node: str) -> None:
        for history in self._leases, self._silence, self._asked, self._terminating:
            history.pop(node, None)
