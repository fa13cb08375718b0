"""What the controller's services share."""

from flexdriver.backends import open_backend
from flexdriver.config import ClusterConfig, Config
from flexdriver.control.attacher import Attacher
from flexdriver.controller.front_end import FrontEnd
from flexdriver.controller.leadership import Leadership
from flexdriver.controller.pause import Pause
from flexdriver.controller.ports import ClusterPorts
from flexdriver.errors import InputError
from flexdriver.findings import Finding
from flexdriver.kube.api import Api
from flexdriver.kube.cache import Cache
from flexdriver.kube.events import Events
from flexdriver.kube.objects import Secret


class Runtime:
    def __init__(self, config: Config, api: Api, node: str, front_end: FrontEnd) -> None:
        self.cluster = config.cluster or ClusterConfig()
        self.node = node
        """The master that this controller runs on."""
        self.api = api
        self.cache = Cache(api)
        self.events = Events(api, node)
        self.leadership = Leadership(api, self.cluster.leader_lease, node)
        self.pause = Pause(api, self.cluster.namespace)
        self.front_end = front_end
        self.config_findings: list[Finding] = []
        self.attachers: dict[str, Attacher] = {}
        """By the driver's name, which is what a PV and a StorageClass give."""
        self.ports: dict[str, ClusterPorts] = {}
        """Each attacher's, by the same name."""
        self.open_backends(config)

    def open_backends(self, config: Config) -> None:
        self.config = config
        for backend in config.all_backends():
            ports = ClusterPorts(backend.name, config, self.api, self.cache, self.leadership, self.pause)
            self.ports[backend.driver] = ports
            self.attachers[backend.driver] = Attacher(open_backend(config, backend, self.read_secret), ports)

    def read_secret(self, name: str) -> dict[str, str]:
        secret = self.api.get(Secret, name, self.cluster.namespace)
        if secret is None:
            raise InputError(f"there is no Secret {name} in the namespace {self.cluster.namespace}")
        return {key: value.decode("utf-8-sig") for key, value in secret.data.items()}
