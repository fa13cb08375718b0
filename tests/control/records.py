"""A real controller over records in memory. The test says what the nodes report, and how they answer."""

from collections import defaultdict
from types import SimpleNamespace

from msgspec import Struct

from flexdriver.config import ClusterConfig, Config
from flexdriver.control.drift import Drift
from flexdriver.control.failover.failover import Failover
from flexdriver.control.runtime import Runtime
from flexdriver.kube.objects import Lease, Node, PersistentVolume, PersistentVolumeClaim, Pod
from flexdriver.kube.records import NodeRecord
from flexdriver.operations import Desk
from flexdriver.protocol import Options
from tests.control.failover import objects
from tests.control.failover.objects import DRIVER
from tests.control.failover.world import WatchedApi
from tests.control.model import Array, ArrayBackend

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
        runtime.events = SimpleNamespace(normal=self._say, warning=self._say)
        self.api.view = runtime.view
        for mirror in runtime.view.mirrors:
            mirror.watching_since = 1
        for plural, stored in list(self.api.store.objects.items()):
            for key in stored:
                self.api._show(plural, key)
        runtime.view.records.wait = self._let_agent_answer
        self.attacher.site.later = lambda job: job()
        runtime.failover = Failover(runtime, lambda: self.now)
        runtime.drift = Drift(runtime.failover)

    @property
    def attacher(self):
        return self.runtime.attachers[DRIVER]

    def run(self, seconds):
        for _ in range(0, seconds, 5):
            self.now += 5
            for name in NODES:
                metadata = {"name": name, "namespace": "kube-node-lease"}
                self.api.put(Lease, {"metadata": metadata, "spec": {"renewTime": str(self.now)}})
            self.runtime.failover.step()
            self.runtime.drift.step()

    def perform(self, operation):
        return operation.run(Desk(self.runtime.config, self.runtime.attachers, None, print, self.runtime))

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
