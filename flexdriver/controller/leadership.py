"""Which controller acts.

With FlexVolume it is the one beside the leading controller-manager, whose calls reach no other. With CSI
alone the controllers elect one, on a Lease of their own. Both kinds read that Lease before each change, so
there is one leader while a cluster moves from one way to the other.
"""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from flexdriver._util.threads import repeat, spawn
from flexdriver.config import ClusterConfig
from flexdriver.errors import DriverError, RefusedError
from flexdriver.kube.api import Api, ConflictError
from flexdriver.kube.cache import Cache
from flexdriver.kube.informer import Informer
from flexdriver.kube.objects import Lease, LeaseSpec

OWN_LEASE = "flexdriver-controller"
TERM = 8
"""Seconds. Less than it takes to call a node dead, so the leader's own node costs a failover no time."""
_RENEW_EVERY = 2
_MARGIN = 1
"""A leader stops this long before another may start, for clocks that run at different rates."""

log = logging.getLogger(__name__)


class Leadership(ABC):
    def __init__(self, api: Api, namespace: str, clock: Callable[[], float]) -> None:
        self._api = api
        self._namespace = namespace
        self._clock = clock
        self._seen: tuple[LeaseSpec, float] | None = None

    @abstractmethod
    def start(self) -> None: ...

    @property
    @abstractmethod
    def synced(self) -> bool: ...

    @property
    @abstractmethod
    def acting(self) -> bool:
        """A hint, for deciding whether to look for work. `check` comes before each change."""

    @abstractmethod
    def check(self) -> None:
        """Raise unless the API server says, now, that this controller leads."""

    @abstractmethod
    def on_takeover(self, listener: Callable[[], None]) -> None:
        """Call listener whenever this controller becomes the leader. It must not block."""

    def obstacle(self) -> str:
        """Say what keeps this controller from leading even if no other does."""
        return ""

    def resign(self) -> None:  # noqa: B027 - a follower holds nothing
        """Called before the process ends."""

    def _read_own_lease(self) -> tuple[Lease | None, str]:
        """Return it, and its holder unless that has been seen not to renew it for a whole term."""
        lease = self._api.get(Lease, OWN_LEASE, self._namespace)
        if lease is None:
            return None, ""
        if not (seen := self._seen) or seen[0] != lease.spec:
            seen = self._seen = lease.spec, self._clock()
        return lease, lease.spec.holder_identity if self._clock() - seen[1] <= TERM else ""


class Follower(Leadership):
    """Leads beside the leading controller-manager, unless an elected controller still does."""

    def __init__(
        self, api: Api, cluster: ClusterConfig, node: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(api, cluster.namespace, clock)
        self._key = cluster.leader_lease
        self._managers_namespace, _, self._name = self._key.partition("/")
        self._own_names = {node.lower(), os.uname().nodename.lower()}
        self._informer = Informer(api, Lease, self._managers_namespace, fields=f"metadata.name={self._name}")

    def start(self) -> None:
        def look() -> None:
            """So that a Lease that was left behind has run out before a fence asks."""
            with suppress(DriverError):
                self._read_own_lease()

        spawn("lease", look)
        if self._key:
            self._informer.start()

    @property
    def synced(self) -> bool:
        return not self._key or self._informer.synced.is_set()

    @property
    def acting(self) -> bool:
        return self.synced and self._is_ours(self._informer.get(self._key))

    def check(self) -> None:
        lease = self._api.get(Lease, self._name, self._managers_namespace) if self._key else None
        if lease and not self._is_ours(lease):
            raise RefusedError(
                f"this controller is on standby: the controller-manager on {master_of(lease) or 'no master'} "
                'leads; where there is no election, set cluster.leader_lease = ""'
            )
        own, holder = self._read_own_lease()
        if own and holder:
            raise RefusedError(
                f"this controller is on standby: the elected one on {master_of(own)} leads; delete the "
                "Deployment flexdriver-controller, which is for CSI alone"
            )

    def on_takeover(self, listener: Callable[[], None]) -> None:
        def changed(old: Lease | None, new: Lease | None) -> None:
            if self._is_ours(new) and not (old and self._is_ours(old)):
                listener()

        self._informer.subscribe(changed)

    def _is_ours(self, lease: Lease | None) -> bool:
        """With no Lease there is no election, and so one master."""
        return lease is None or master_of(lease) in self._own_names


class Candidate(Leadership):
    """Leads while it holds the controllers' own Lease."""

    def __init__(
        self, api: Api, namespace: str, node: str, cache: Cache, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(api, namespace, clock)
        self._cache = cache
        self._controllers = cache.pods.index(
            lambda pod: [pod.metadata.namespace] * (pod.component == "controller")
        )
        self._identity = f"{node}_{os.urandom(8).hex()}"
        self._until = float("-inf")
        self._writing = threading.Lock()
        self._has_resigned = False
        self._listeners: list[Callable[[], None]] = []

    def start(self) -> None:
        repeat("election", self.campaign, _RENEW_EVERY)

    @property
    def synced(self) -> bool:
        return True

    @property
    def acting(self) -> bool:
        return self._clock() < self._until

    def check(self) -> None:
        lease, holder = self._read_own_lease()
        # The term is looked at last: after it, a follower would not wait for this Lease.
        if not (holder == self._identity and self.acting):
            other = master_of(lease) if lease and holder not in ("", self._identity) else ""
            raise RefusedError(
                f"this controller is on standby: {f'the one on {other}' if other else 'none'} leads"
            )

    def on_takeover(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def obstacle(self) -> str:
        """The masters' controllers go first, as those before release 1.2 do not know this Lease."""
        for pod in self._controllers[self._namespace]:
            node = self._cache.nodes.get(pod.spec.node_name)
            is_gone = pod.metadata.deletion_timestamp and not (node and node.is_ready)
            if not is_gone and any(owner.kind == "DaemonSet" for owner in pod.metadata.owner_references):
                return (
                    f"the pod {pod.name} is a controller for FlexVolume; with CSI alone, delete its DaemonSet"
                )
        return ""

    def campaign(self) -> None:
        """Take or renew the Lease, or give it up."""
        if not self._cache.synced:
            return
        with self._writing:
            began, wanted = self._clock(), not (self._has_resigned or self.obstacle())
            lease, holder = self._read_own_lease()
            if not wanted or holder not in ("", self._identity):
                self._until = float("-inf")
                if holder == self._identity:
                    self._write(lease, "")
            elif self._write(lease, self._identity):
                was_acting, self._until = self.acting, began + TERM - _MARGIN
                if not was_acting:
                    log.info("this controller leads")
                    for listener in self._listeners:
                        listener()

    def resign(self) -> None:
        self._has_resigned = True
        with suppress(DriverError):  # Then the term runs out.
            self.campaign()

    def _write(self, lease: Lease | None, holder: str) -> bool:
        """Return False if another has written first."""
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": holder, "renewTime": now, "leaseDurationSeconds": TERM}
        try:
            if lease is None:
                self._api.create(Lease, {"metadata": {"name": OWN_LEASE}, "spec": spec}, self._namespace)
            else:
                version = {"resourceVersion": lease.metadata.resource_version}
                self._api.patch(Lease, OWN_LEASE, {"metadata": version, "spec": spec}, self._namespace)
        except ConflictError:
            return False
        return True


def master_of(lease: Lease) -> str:
    """Return where the holder of a Lease runs. It calls itself HOSTNAME_UUID."""
    return lease.spec.holder_identity.rpartition("_")[0].lower()
