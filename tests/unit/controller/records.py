"""A real controller over records in memory. The test says what the nodes report, and how they answer."""

from collections import defaultdict
from types import SimpleNamespace

from msgspec import Struct

from flexdriver.admin.operation import OperationContext
from flexdriver.config import ClusterConfig, Config
from flexdriver.controller.drift import Drift
from flexdriver.controller.failover.failover import Failover
from flexdriver.controller.runtime import Runtime
from flexdriver.controller.services import Services
from flexdriver.flex.front_end import FlexFrontEnd
from flexdriver.flex.protocol import Options
from flexdriver.kube.objects import Lease, Node, PersistentVolume, PersistentVolumeClaim, Pod
from flexdriver.kube.records import NodeRecord
from tests.unit.control.model import Array, ArrayBackend
from tests.unit.controller.failover import objects
from tests.unit.controller.failover.objects import DRIVER
from tests.unit.controller.failover.world import WatchedApi

NODES = "abcde"


class Settings(Struct):
    path: str | None = None


class Records:
    def __init__(self, folder, monkeypatch, **traits):
        self.now = 0.0
        self.arrays = defaultdict(Array)
        """By installation and `path`."""
        self.array = self.arrays["prod", None]
        self.silent, self.keeps, self.lists = set(), {}, []
        """The agents that do not answer, the volumes that each keeps against a list, and who got a list."""
        self.events = []
        self.api = WatchedApi()
        self.config = Config(
            folder,
            installation="prod",
            cluster=ClusterConfig(leader_lease=""),
            backends={"array": {"type": "loop", "driver": DRIVER}},
        )

        def backend(context, settings):
            array = self.arrays[context.installation, settings.path]
            return ArrayBackend(array, folder, Settings=Settings, **traits)

        backend.shared, backend.Settings = True, Settings
        monkeypatch.setattr("flexdriver.backends.backend_class", lambda _: backend)
        for name in NODES:
            self.api.put(Node, objects.node(name))
            self.api.put(NodeRecord, {"metadata": {"name": name}, "status": {"publicKey": f"key-{name}"}})
        self.start(self.config)

    def start(self, config):
        runtime = self.runtime = Runtime(config, self.api, "a")
        runtime.front_ends.append(FlexFrontEnd({}))
        runtime.events = SimpleNamespace(normal=self._say, warning=self._say)
        self.api.cache = runtime.cache
        for informer in runtime.cache.informers:
            informer.watching_since = 1
        for plural, stored in list(self.api.store.objects.items()):
            for key in stored:
                self.api._show(plural, key)
        runtime.cache.records.wait = self._let_agent_answer
        self.attacher.ports.later = lambda job: job()
        self.failover = Failover(runtime, lambda: self.now)
        self.drift = Drift(self.failover)

    @property
    def attacher(self):
        return self.runtime.attachers[DRIVER]

    def run(self, seconds):
        for _ in range(0, seconds, 5):
            self.now += 5
            for name in NODES:
                metadata = {"name": name, "namespace": "kube-node-lease"}
                self.api.put(Lease, {"metadata": metadata, "spec": {"renewTime": str(self.now)}})
            self.failover.step()
            self.drift.step()

    def perform(self, operation):
        services = Services(self.runtime, self.failover, self.drift)
        return operation.run(
            OperationContext(self.runtime.config, self.runtime.attachers, None, print, services)
        )

    def add_pv(self, name, volume=None):
        self.array.sizes.setdefault(volume or name, 100)
        self.api.put(PersistentVolume, objects.pv(name, volume))
        claim = {"metadata": {"name": name, "namespace": "ns"}, "spec": {"volumeName": name}}
        self.api.put(PersistentVolumeClaim, claim)

    def attach(self, name, node):
        return self.attacher.attach(Options(name, name), node)

    def use(self, name, node):
        """Give a node a running pod with one volume, which is all that the node has."""
        self.add_pv(name)
        locator = self.attach(name, node)
        self.api.put(Pod, objects.pod(name, name, on=node))
        self.list_attached(node, name)
        self.report(node, name, generation=int(next(iter(locator.all("generation")), 0)))
        return locator

    def list_attached(self, node, *pvs):
        self.api.edit(Node, node, {"status": objects.node(node, pvs, pvs)["status"]})

    def report(self, node, *pvs, **fields):
        volumes = [{"pv": pv, "mounted": True, **fields} for pv in pvs]
        self.api.edit(NodeRecord, node, {"status": {"volumes": {"array": volumes}}})

    def record(self, node):
        return self.api.get(NodeRecord, node)

    def said(self, subject, text):
        return any(name == subject and text in event for name, event in self.events)

    def _say(self, subject, reason, message):
        self.events.append((subject.name, f"{reason}: {message}"))

    def _let_agent_answer(self, node, ready, seconds):
        record = self.record(node)
        if (pending := record.unanswered("array")) and node not in self.silent:
            self.lists.append(node)
            kept = self.keeps.get(node)
            answer = {"seen": pending.token} if kept else {"token": pending.token, "seen": None}
            record = self.api.edit(
                NodeRecord, node, {"status": {"answers": {"array": {**answer, "kept": kept}}}}
            )
        return record if ready(record) else None
