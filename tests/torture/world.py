"""A model of storage, nodes and Kubernetes around two real controllers.

The storage admits any number of hosts and reuses LUN numbers at once. A node whose LUN is unmapped
queues its writes, and they land on whatever appears at that number. Kubernetes attaches the next
node even if a detach failed. The assertions here are the invariants.
"""

import itertools
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

from flexdriver.config import ClusterConfig, Config
from flexdriver.control.attacher import Attacher
from flexdriver.control.drift import Drift
from flexdriver.control.failover.failover import Failover
from flexdriver.control.failover.keys import QUARANTINED
from flexdriver.control.registrar import Registrar
from flexdriver.control.runtime import Runtime
from flexdriver.errors import DriverError, UnreachableError
from flexdriver.locator import Locator
from tests.backends.conformance import options
from tests.control.model import Array, ArrayBackend
from tests.torture.api_model import ModelApi, Store, Watcher

DRIVER = "flexdriver/array"
NODES = ("a", "b", "c")
VOLUMES = ("v0", "v1", "v2")
MASTERS = ("m0", "m1")
LEASE = "kube-system/kube-controller-manager"
SETTLE_TIME = 30
REQUESTS = ("find", "holders", "held_by", "access", "map", "unmap")
CONFIG = Config(Path("/nowhere"), cluster=ClusterConfig(), backends={"array": {"type": "loop"}})


class Crash(BaseException):
    """The controller's process dies."""


@dataclass
class Device:
    lun: int
    generation: int
    """How often its volume had been mounted anywhere, this mount included."""
    queued: bool = False
    cut: bool = False


@dataclass
class Machine:
    state: str = "up"
    """up; cut (from Kubernetes, not from the storage); frozen; off."""
    devices: dict = field(default_factory=dict)
    saved: dict = field(default_factory=dict)
    """Locators by volume. They survive a reboot."""
    pods: dict = field(default_factory=dict)
    """kubelet's own idea: a volume to the key of the pod that it is for."""
    fenced: set = field(default_factory=set)
    """Volumes whose pods flexdriver has taken from it, while it still has their devices."""


class Events:
    def normal(self, *_):
        pass

    warning = normal


class Controller:
    def __init__(self, world, master):
        api = ModelApi(world.store, world.step, world.delete_pod)
        runtime = self.runtime = Runtime(CONFIG, api, master)
        site = runtime.sites["array"]
        backend = ArrayBackend(world.array, CONFIG.state_dir, settle_time=SETTLE_TIME, **world.traits)
        self.attacher = runtime.attachers[DRIVER] = Attacher(backend, site, lambda: world.now)
        self.watcher = Watcher(world.store, [*runtime.view.mirrors, runtime.leadership._mirror])
        self.backlog = []
        runtime.events = Events()
        site.later = self.backlog.append
        site.lock_volume = lambda name: nullcontext()

        def wait_for_record(node, ready, seconds):
            world.step("wait", lambda: world.run_agent(node))
            self.watcher.catch_up()
            record = runtime.view.records.get(node)
            return record if record and ready(record) else None

        runtime.view.records.wait = wait_for_record
        self.watcher.catch_up()
        self.registrar = Registrar(runtime)
        self.failover = Failover(runtime, lambda: world.now)
        self.drift = Drift(self.failover)


class World:
    def __init__(self, **traits):
        self.traits = traits
        """The backend's."""
        self.now = 0.0
        self.store = Store()
        self.array = Array(sizes=dict.fromkeys(VOLUMES, 1))
        self.array.hooks = {name: partial(self.step, name) for name in REQUESTS}
        self.machines = {name: Machine() for name in NODES}
        self.generations = dict.fromkeys(VOLUMES, 0)
        self.late = []
        self.faults = {}
        """By the kind of step: how many of them to let pass, and what happens to the next."""
        self.uncertain = set()
        """(volume, node) pairs that Kubernetes will send a detach for."""
        self._running = []
        """The masters that are in a call. One thread plays both, so neither may be entered twice."""
        self._numbers = itertools.count()
        self._populate()
        self.controllers = {master: Controller(self, master) for master in MASTERS}
        for _ in range(3):
            self.round()

    def _populate(self):
        self.store.create("leases", LEASE, {"spec": {"holderIdentity": "m0_x"}})
        for name in NODES:
            self.store.create("nodes", name, {"spec": {}, "status": {}})
            self.store.create("leases", f"kube-node-lease/{name}", {"spec": {"leaseDurationSeconds": 40}})
        for name in VOLUMES:
            self.store.create("persistentvolumes", name, {"spec": {"flexVolume": {"driver": DRIVER}}})
            self.store.create("persistentvolumeclaims", f"default/{name}", {"spec": {"volumeName": name}})

    # The controllers, and what befalls their requests

    @property
    def leader(self):
        return self.store.get("leases", LEASE)["spec"]["holderIdentity"][:2]

    def elect_the_other(self):
        (other,) = set(MASTERS) - {self.leader}
        self.store.patch("leases", LEASE, {"spec": {"holderIdentity": f"{other}_x"}})
        self.controllers[other].watcher.catch_up()

    def step(self, kind, carry_out):
        to_pass, what = self.faults.pop(kind, (0, None))
        if to_pass:
            self.faults[kind], what = (to_pass - 1, what), None
        is_change = kind in ("map", "unmap")
        if what == "ignored" and is_change:
            return None
        if what in ("late", "late and crash") and is_change:
            self.late.append((self.now + SETTLE_TIME - 1, carry_out))
        if what == "second leader" and self._running == [self.leader]:
            self.elect_the_other()
            self.run_controller(self.leader)
            self.run_controller_manager()
        if what in (None, "second leader", "reply lost", "crash after"):
            result = carry_out()
            self.land_queued_writes()
        if what and "crash" in what:
            raise Crash
        if what not in (None, "second leader"):
            raise UnreachableError("no answer")
        return result

    def call(self, master, action):
        """Return action(controller), or None if it failed."""
        self._running.append(master)
        try:
            return action(self.controllers[master])
        except DriverError:
            return None
        except Crash:
            self.controllers[master] = Controller(self, master)
            return None
        finally:
            self._running.pop()

    def run_controller(self, master, fresh=True):
        def work(controller):
            if fresh:
                controller.watcher.catch_up()
            while controller.backlog:
                controller.backlog.pop()()
            for node in NODES if controller.runtime.leadership.acting else ():
                with suppress(DriverError):
                    controller.registrar.reconcile(node)
            controller.failover.step()
            controller.drift.step()

        # A job that fails is logged and repeated. One that fails an invariant must end the run.
        with (
            mock.patch("flexdriver.control.failover.jobs.describe", _reraise_bugs),
            mock.patch("flexdriver.control.failover.mover.describe", _reraise_bugs),
        ):
            self.call(master, work)

    def pass_time(self, seconds):
        self.now += seconds
        for name, machine in self.machines.items():
            if machine.state == "up":
                self.store.patch("leases", f"kube-node-lease/{name}", {"spec": {"renewTime": str(self.now)}})
            for controller in self.controllers.values():
                controller.failover.witnesses.see_probe(name, machine.state == "up", seconds)
        self.land_late_requests(lambda due: due <= self.now)

    def land_late_requests(self, is_due):
        for due, carry_out in [each for each in self.late if is_due(each[0])]:
            self.late.remove((due, carry_out))
            carry_out()
            self.land_queued_writes()

    def delete_pod(self, key, grace):
        pod = self.store.get("pods", key)
        node, volume = pod["spec"]["nodeName"], _volume(pod)
        if grace != 0:
            return self.evict(key)
        device = self.machines[node].devices.get(volume)
        if device and not device.cut:
            assert node not in self.array.holders(volume), "a pod was deleted while it could still write"
            self.machines[node].fenced.add(volume)
        return self.store.all("pods").pop(key)

    # Kubernetes

    def pods(self, node=None):
        return {
            key: pod for key, pod in self.store.all("pods").items() if node in (None, pod["spec"]["nodeName"])
        }

    def evict(self, key):
        ending = {"deletionTimestamp": "2000-01-01T00:00:00Z", "deletionGracePeriodSeconds": 30}
        return self.store.patch("pods", key, {"metadata": ending})

    def is_quarantined(self, node):
        return any(taint["key"] == QUARANTINED for taint in self._node(node)["spec"].get("taints", []))

    def run_scheduler(self, preferred=NODES[0]):
        """It has not yet noticed that any node is down."""
        open_nodes = sorted((node for node in NODES if not self.is_quarantined(node)), key=preferred.__ne__)
        served = {_volume(pod) for pod in self.pods().values()}
        for volume in [each for each in VOLUMES if each not in served and open_nodes]:
            assert not self.machines[open_nodes[0]].fenced, "a pod was put on a fenced node that is not clean"
            owner = {"kind": "ReplicaSet", "name": volume, "uid": volume, "controller": True}
            source = {"name": "data", "persistentVolumeClaim": {"claimName": volume}}
            pod = {
                "metadata": {"ownerReferences": [owner]},
                "spec": {"nodeName": open_nodes[0], "volumes": [source]},
                "status": {"phase": "Pending"},
            }
            self.store.create("pods", f"default/{volume}-{next(self._numbers)}", pod)

    def run_controller_manager(self, verify=False):
        master = self.leader
        for node, volume in itertools.product(NODES, VOLUMES):
            wanted = any(_volume(pod) == volume for pod in self.pods(node).values())
            in_use = _attachment(volume) in self._node(node)["status"].get("volumesInUse", [])
            attached = volume in self._attached(node)
            if not wanted and not in_use and (attached or (volume, node) in self.uncertain):
                self._report(node, volume, None)
                self.uncertain.add((volume, node))
                if self.call(master, lambda each: (each.attacher.detach(volume, node),)):  # noqa: B023
                    self.uncertain.discard((volume, node))
            elif attached and verify:
                if self.call(master, lambda each: each.attacher.is_attached(volume, node)) is False:  # noqa: B023
                    self._report(node, volume, None)
            elif wanted and not any(volume in self._attached(each) for each in NODES):
                self.uncertain.add((volume, node))
                if locator := self.call(master, lambda each: each.attacher.attach(options(volume), node)):  # noqa: B023
                    self._report(node, volume, locator)
            if master != self.leader:
                return

    def _node(self, name):
        return self.store.get("nodes", name)

    def _attached(self, node):
        entries = self._node(node)["status"].get("volumesAttached", [])
        return {each["name"].rpartition("/")[2]: each["devicePath"] for each in entries}

    def _report(self, node, volume, locator):
        paths = {**self._attached(node), volume: locator}
        entries = [
            {"name": _attachment(name), "devicePath": str(path)} for name, path in paths.items() if path
        ]
        self.store.patch("nodes", node, {"status": {"volumesAttached": entries}})

    # Nodes

    def set_state(self, node, state):
        machine = self.machines[node]
        if state == "off":
            machine.devices.clear()
            machine.fenced.clear()
        elif machine.state == "off":
            for volume in machine.pods:  # Leftover pod directories: kubelet mounts without asking.
                self._mount(node, volume, machine.saved.get(volume))
        machine.state = state
        self.land_queued_writes()

    def run_kubelet(self, node):
        machine = self.machines[node]
        if machine.state != "up":
            return
        for key, pod in self.pods(node).items():
            if "deletionTimestamp" in pod["metadata"]:
                del self.store.all("pods")[key]
        wanted = {_volume(pod): key for key, pod in self.pods(node).items()}
        for volume in [each for each, key in machine.pods.items() if wanted.get(each) != key]:
            machine.devices.pop(volume, None)
            machine.fenced.discard(volume)
            machine.saved.pop(volume, None)
        machine.pods = wanted
        self.store.patch("nodes", node, {"status": {"volumesInUse": [_attachment(each) for each in wanted]}})
        for volume, key in wanted.items():
            if volume in self._attached(node) and volume not in machine.devices:
                self._mount(node, volume, Locator.parse(self._attached(node)[volume]))
            if volume in machine.devices:
                self.store.patch("pods", key, {"status": {"phase": "Running"}})

    def _mount(self, node, volume, locator):
        machine = self.machines[node]
        if locator and self.array.at(node, lun := int(locator.one("lun"))) == volume:  # The live inquiry.
            self.generations[volume] += 1
            machine.saved[volume] = locator
            machine.devices[volume] = Device(lun, self.generations[volume])

    def run_agent(self, node):
        machine, record = self.machines[node], self.store.all("noderecords").get(node)
        if machine.state != "up" or record is None:
            return
        status = {"version": "model"}
        sent = record["spec"].get("lists", {}).get("array")
        if sent and sent["token"] != record.get("status", {}).get("answers", {}).get("array", {}).get(
            "token"
        ):
            listed = {Locator.parse(each).id.removeprefix("naa.") for each in sent["locators"]}
            for volume in machine.saved.keys() - listed:
                del machine.saved[volume]
                machine.fenced.discard(volume)
                if device := machine.devices.get(volume):
                    device.cut, device.queued = True, False
            status["answers"] = {"array": {"token": sent["token"]}}
        volumes = [{"pv": name, "mounted": True, "dead": each.cut} for name, each in machine.devices.items()]
        self.store.patch("noderecords", node, {"status": {**status, "volumes": {"array": volumes}}})

    def write(self):
        for machine in self.machines.values():
            for device in machine.devices.values():
                device.queued = not device.cut
        self.land_queued_writes()

    def land_queued_writes(self):
        for node, machine in self.machines.items():
            for volume, device in machine.devices.items() if machine.state != "frozen" else ():
                if device.queued and (target := self.array.at(node, device.lun)):
                    assert target == volume, f"{node}'s writes for {volume} landed on {target}"
                    assert device.generation == self.generations[volume], f"{volume} has a second writer"
                    assert volume not in machine.fenced, f"{node} wrote to {volume} after the fence"
                    device.queued = False

    # All of it

    def round(self, seconds=1, preferred=NODES[0], verify=False):
        self.pass_time(seconds)
        for master in MASTERS:
            self.run_controller(master)
        self.run_scheduler(preferred)
        self.run_controller_manager(verify)
        for node in NODES:
            self.run_kubelet(node)
            self.run_agent(node)
        self.write()

    def troubles(self):
        """What is not as it should be in a healthy cluster."""
        found = [f"{node} is in quarantine" for node in NODES if self.is_quarantined(node)]
        for volume in VOLUMES:
            nodes = [pod["spec"]["nodeName"] for pod in self.pods().values() if _volume(pod) == volume]
            mounts = {
                name: each.devices[volume] for name, each in self.machines.items() if volume in each.devices
            }
            works = all(not device.cut and not device.queued for device in mounts.values())
            if not (len(nodes) == 1 and nodes == list(mounts) == self.array.holders(volume) and works):
                found.append(
                    f"{volume}: pods on {nodes}, mounts {mounts}, held by {self.array.holders(volume)}"
                )
        return found


def _reraise_bugs(error):
    if not isinstance(error, DriverError):
        raise error
    return str(error)


def _volume(pod):
    return pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]


def _attachment(volume):
    return f"{DRIVER}/{volume}"
