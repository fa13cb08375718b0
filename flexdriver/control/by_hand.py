"""Keeps the names of release 1.0 importable."""

from flexdriver.admin.standalone import Standalone
from flexdriver.backends.base import Host


class ByHand(Standalone):
    """Standalone, with three methods that a subclass may override under their old names."""

    def claim(self, host: Host) -> None:
        super().register_host(host)

    def claimant(self, host_id: str) -> str | None:
        return super().node_of_host(host_id)

    def claimed_host(self, node: str) -> str | None:
        return super().host_of_node(node)

    def register_host(self, host: Host) -> None:
        self.claim(host)

    def node_of_host(self, host_id: str) -> str | None:
        return self.claimant(host_id)

    def host_of_node(self, node: str) -> str | None:
        return self.claimed_host(node)
