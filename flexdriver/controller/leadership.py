"""Which master's controller acts: the one beside the leading controller-manager."""

import os
from collections.abc import Callable

from flexdriver.errors import RefusedError
from flexdriver.kube.api import Api
from flexdriver.kube.informer import Informer
from flexdriver.kube.objects import Lease


class Leadership:
    def __init__(self, api: Api, lease: str, node: str) -> None:
        self._api = api
        self._key = lease
        self._namespace, _, self._name = lease.partition("/")
        self._own_names = {node.lower(), os.uname().nodename.lower()}
        self._informer = Informer(api, Lease, self._namespace, fields=f"metadata.name={self._name}")

    def start(self) -> None:
        if self._key:
            self._informer.start()

    @property
    def synced(self) -> bool:
        return not self._key or self._informer.synced.is_set()

    @property
    def acting(self) -> bool:
        """A hint, for deciding whether to look for work. `check` comes before each change."""
        return self.synced and self._is_ours(self._informer.get(self._key))

    def check(self) -> None:
        """Raise unless the API server says, now, that this master leads."""
        lease = self._api.get(Lease, self._name, self._namespace) if self._key else None
        if lease and not self._is_ours(lease):
            raise RefusedError(
                f"this controller is on standby: the controller-manager on {master_of(lease) or 'no master'} "
                'leads; where there is no election, set cluster.leader_lease = ""'
            )

    def on_takeover(self, listener: Callable[[], None]) -> None:
        """Call listener whenever this master becomes the leader. It must not block."""

        def changed(old: Lease | None, new: Lease | None) -> None:
            if self._is_ours(new) and not (old and self._is_ours(old)):
                listener()

        self._informer.subscribe(changed)

    def _is_ours(self, lease: Lease | None) -> bool:
        """With no Lease there is no election, and so one master."""
        return lease is None or master_of(lease) in self._own_names


def master_of(lease: Lease) -> str:
    """Return where the controller-manager that holds a Lease runs. It calls itself HOSTNAME_UUID."""
    return lease.spec.holder_identity.rpartition("_")[0].lower()
