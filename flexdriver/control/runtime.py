"""What the controller's services share."""

from functools import partial
from typing import TYPE_CHECKING

from flexdriver.backends import open_backend
from flexdriver.config import ClusterConfig, Config
from flexdriver.control.attacher import Attacher
from flexdriver.control.failover.pause import paused_until
from flexdriver.control.in_cluster import InCluster
from flexdriver.control.leadership import Leadership
from flexdriver.errors import InputError
from flexdriver.findings import Finding
from flexdriver.kube.api import Api
from flexdriver.kube.events import Events
from flexdriver.kube.objects import Secret
from flexdriver.kube.view import View

if TYPE_CHECKING:
    from flexdriver.control.drift import Drift
    from flexdriver.control.failover.failover import Failover


class Runtime:
    def __init__(self, config: Config, api: Api, node: str) -> None:
        self.cluster = config.cluster or ClusterConfig()
        self.node = node
        """The master that this controller runs on."""
        self.api = api
        self.view = View(api)
        self.events = Events(api, node)
        self.leadership = Leadership(api, self.cluster.leader_lease, node)
        self.failover: Failover | None = None
        self.drift: Drift | None = None
        self.config_findings: list[Finding] = []
        self.open_backends(config)

    def open_backends(self, config: Config) -> None:
        self.config = config
        self.sites: dict[str, InCluster] = {}
        """By the backend's name."""
        self.attachers: dict[str, Attacher] = {}
        """By the driver's name, which is what a PV and a StorageClass give."""
        for backend in config.all_backends():
            site = self.sites[backend.name] = InCluster(
                backend.name, config, self.api, self.view, self.leadership
            )
            site.is_paused = partial(paused_until, self)
            self.attachers[backend.driver] = Attacher(open_backend(config, backend, self.read_secret), site)

    def read_secret(self, name: str) -> dict[str, str]:
        secret = self.api.get(Secret, name, self.cluster.namespace)
        if secret is None:
            raise InputError(f"there is no Secret {name} in the namespace {self.cluster.namespace}")
        return {key: value.decode("utf-8-sig") for key, value in secret.data.items()}
