"""A machine's kernel in memory, under the real agent and the real code that connects and releases volumes.

A device whose LUN is unmapped queues its writes, and they land on whatever appears at that number.
"""

import hashlib
import itertools
import os
from base64 import b64encode
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from flexdriver._util import files, locks, sealing
from flexdriver._util.threads import one_after_another
from flexdriver.csi import messages, node_service
from flexdriver.csi.node_plugins import NodePlugins
from flexdriver.errors import AbsentError, BusyError, DriverError, RefusedError, UnreachableError
from flexdriver.flex.protocol import Options
from flexdriver.kube.workqueue import WorkQueue
from flexdriver.locator import Locator
from flexdriver.node import connect, health, holder, identity, service, stack, sweep, ubiquity
from flexdriver.node.agent import config as agent_config
from flexdriver.node.agent import holder as agent_holder
from flexdriver.node.agent import process as agent
from flexdriver.node.agent import volumes as agent_volumes
from flexdriver.node.linux import mountinfo, mounts
from flexdriver.node.transport import Transport, transport_for
from tests.memory_cluster.api import MemoryApi
from tests.memory_cluster.objects import CSI_DRIVER, DRIVER
from tests.memory_cluster.watch import Watcher
from tests.torture.kubernetes_model import Source
from tests.torture.memory_files import MemoryPath
from tests.torture.seams import SEAMS, TurnQueue

STATES = ("up", "no kubelet", "cut", "frozen", "off")
"""cut: from Kubernetes, not from the storage."""
_REVIEW_EVERY = 10


class PowerLoss(BaseException):
    """The machine dies in mid-call."""


@dataclass(eq=False)
class Device:
    volume: str
    disk: str
    host: str
    lun: int
    number: int
    generation: int = 0
    """How often its volume had been mounted anywhere, this mount included. 0 until it is mounted."""
    queued: bool = False
    cut: bool = False

    def __str__(self):
        return f"the device of {self.volume}"

    def stat(self):
        return SimpleNamespace(st_rdev=self.number)


class Mount(mountinfo.Mount, frozen=True):
    def device_path(self):
        return next(item for item in Machine.current.devices.values() if item.number == self.device)


class Machine:
    current = None
    """The one whose code is running."""

    def __init__(self, world, name, iqn=""):
        self.world, self.name = world, name
        self.address = f"192.0.2.{world.nodes.index(name) + 1}"
        self.iqn = self.first_iqn = iqn
        self.own_config = None
        """One that the machine has in place of the cluster's."""
        self.private_key = b64encode(hashlib.sha256(f"{name} {iqn}".encode()).digest()).decode()
        self.public_key = sealing.public_key(self.private_key)
        self.state = "up"
        self.well_since = None
        """Since when both witnesses have been able to see that it is alive."""
        self.devices = {}
        """By volume."""
        self.mounts = {}
        """By path."""
        self.pods = {}
        """kubelet's own idea: a PV to the key of the pod that it is for, or to None while it unmounts."""
        self.sources = {}
        """What kubelet has read from each of those PVs."""
        self.dies_in_mkfs = False
        self.last_seen = world.now
        """When kubelet last renewed its Lease."""
        self.fenced = set()
        """Volumes whose pods flexdriver has taken from it, while it still has their devices."""
        self.files = {}
        self.state_dir = MemoryPath(self.files, "/state")
        self.numbers = itertools.count(1)
        self.boot_id = f"boot-{next(world.numbers)}"
        self.agent = None

    @property
    def host(self):
        """What the storage takes a new login for."""
        return self.iqn or self.name

    @property
    def config(self):
        return replace(self.own_config or self.world.config, state_dir=self.state_dir)

    @property
    def is_reachable(self):
        return self.state in ("up", "no kubelet")

    def set_state(self, state):
        was, self.state = self.state, state
        if not self.is_reachable:
            self.well_since = None
        if state == "off":
            for lost in self.devices, self.mounts, self.fenced:
                lost.clear()
            self.agent = None
        elif was == "off":
            self.boot_id = f"boot-{next(self.world.numbers)}"
            self.run_agent()
            for pv in self.pods:  # Leftover pod directories: kubelet mounts without asking.
                if self.state != "off" and self.sources[pv].driver == DRIVER:
                    self.mount(pv, None)
        self.world.invariants.land_queued_writes()

    def running(self):
        return SEAMS.within(Machine, self)

    def run_agent(self):
        if self.is_reachable:
            with self.running():
                self.agent = self.agent or AgentProcess(self)
                self.agent.run()

    def target_of(self, device):
        """Return the volume that a device's I/O reaches now."""
        if device.cut:
            return None
        array = self.world.array
        if self.world.admits_any_host or (array.revokes_nothing and device.generation):
            exists = device.volume in array.sizes and array.disk_of(device.volume) == device.disk
            return device.volume if exists else None
        return array.at(device.host, device.lun)

    def write(self):
        for device in self.devices.values():
            device.queued = bool(device.generation) and not device.cut

    # kubelet's call-outs

    def has_mounted(self, pv):
        return f"/pods/{pv}" in self.mounts

    def mount(self, pv, locator, size=0):
        """Stage a volume, grow it if a size is given, and give it to its pod. Return whether all worked."""
        source = self._source(pv)
        with self.running():
            try:
                (self._mount_flex if source.driver == DRIVER else self._mount_csi)(pv, source, locator, size)
            except DriverError as error:
                self.world.log(f"  {self.name}: {error}")
            except PowerLoss:
                self.world.log(f"  {self.name} loses its power")
                self.set_state("off")
            else:
                return True
        return False

    def unmount(self, pv):
        """Take a volume from its pod, and unstage it. Return whether both worked."""
        with self.running():
            try:
                if self._source(pv).driver == CSI_DRIVER:
                    self._call_plugin("NodeUnpublishVolume", messages.VolumeAtPath(pv, f"/pods/{pv}"))
                    self._call_plugin("NodeUnstageVolume", messages.VolumeAtPath(pv, _csi_staging(pv)))
                else:
                    service.unpublish(Path(f"/pods/{pv}"))
                    if f"/staging/{pv}" in self.mounts:
                        service.unstage(self.config, Path(f"/staging/{pv}"))
            except DriverError as error:
                self.world.log(f"  {self.name}: {error}")
                return False
        return True

    def _source(self, pv):
        return self.sources.get(pv) or Source(self.world.volume_of(pv))

    def _mount_flex(self, pv, source, locator, size):
        """waitforattach, mountdevice, expandfs and mount."""
        config, options = self.config, Options(pv, source.volume, fs_type=source.fs_type)
        backend = next((item for item in config.all_backends() if item.driver == DRIVER), None)
        if not backend:
            raise AbsentError(f"the driver {DRIVER} is not installed")
        service.connect(config, backend, options, locator and Locator.parse(locator))
        service.stage(config, backend, options, Path(f"/staging/{pv}"), None)
        if size:
            service.expand(config, backend, options, size)
        service.publish(config, backend, options, Path(f"/pods/{pv}"))

    def _mount_csi(self, pv, source, locator, size):
        kind = (
            {"block": messages.Empty()}
            if source.is_block
            else {"mount": messages.MountVolume(source.fs_type)}
        )
        given = {
            "volume_id": pv,
            "publish_context": messages.pairs({"locator": locator}),
            "staging_target_path": _csi_staging(pv),
            "volume_capability": messages.VolumeCapability(**kind, access_mode=messages.Number(1)),
        }
        self._call_plugin("NodeStageVolume", messages.StageRequest(**given))
        self._call_plugin("NodePublishVolume", messages.PublishRequest(**given, target_path=f"/pods/{pv}"))

    def _call_plugin(self, method, request):
        if not (plugin := self.agent and self.agent.plugins.get(CSI_DRIVER)):
            raise UnreachableError(f"the driver {CSI_DRIVER} is not registered")
        plugin[method](request)

    def add_mount(self, path, device, fs_type):
        mount = Mount(next(self.numbers), 0, device.number, "/", str(path), ("rw",), fs_type, "", ())
        self.mounts[mount.path] = mount
        return mount

    def hand_to_pod(self, staged, path):
        device = staged.device_path()
        if not device.generation:
            device.generation = self.world.invariants.count_mount(device.volume)
        self.world.array.contents_of(device.volume).was_handed_out = True
        self.add_mount(path, device, staged.fs_type)


def _csi_staging(pv):
    return f"/kubelet/plugins/kubernetes.io/csi/{pv}"


class ModelTransport(Transport):
    def __init__(self, locator, state_dir):
        super().__init__(locator, state_dir)
        self._machine = Machine.current
        self._volume = locator.one("volume")

    @property
    def _device(self):
        device = self._machine.devices.get(self._volume)
        return device if device and device.disk == self.locator.id else None

    def connect(self, login):
        machine = self._machine
        lun, number = int(self.locator.one("lun")), os.makedev(8, next(machine.numbers))
        device = self._device or Device(self._volume, self.locator.id, machine.host, lun, number)
        self.verify(device)
        machine.devices[self._volume] = device
        return device

    def verify(self, device):
        target = isinstance(device, Device) and self._machine.target_of(device)
        if not target or self._machine.world.array.disk_of(target) != self.locator.id:
            raise RefusedError(f"the device is not {self._volume}")

    def device_numbers(self):
        return {self._device.number} if self._device else set()

    def release(self):
        if self._device:
            _require_flushed(self._device)
            self.remove()

    def cut_off(self):
        if device := self._device:
            self._machine.world.invariants.before_cut(self._machine, device)
            device.cut, device.queued = True, False
            self._machine.fenced.discard(self._volume)

    def remove(self):
        if any(mount.device in self.device_numbers() for mount in self._machine.mounts.values()):
            raise BusyError(f"the device of {self._volume} is open")
        if self._device:
            del self._machine.devices[self._volume]
            self._machine.fenced.discard(self._volume)

    def grow(self, size):
        if self._machine.world.array.sizes[self._volume] < size:
            raise BusyError(f"{self._volume} has not grown")


class AgentProcess:
    """The real agent. Its queues are worked off, and its watch is read, only when it is given a turn."""

    def __init__(self, machine):
        self._machine, self.world = machine, machine.world
        self.queues = []
        self.answer = None
        """Answers a call-out's question, once the socket is open."""
        self.plugins = {}
        """By driver: the CSI methods that it offers to kubelet."""
        self._mounts, self._next_review = None, 0
        machine.agent = self
        self.api = MemoryApi(machine.world.store, self._request)
        self._agent = agent.Agent(None, checks=(), front_end=NodePlugins)
        self._agent._records.start = lambda: None
        self._agent._watch_machine = lambda upkeep: setattr(self, "_upkeep", upkeep)
        self._agent.run()
        self._watcher = Watcher(machine.world.store, [self._agent._records])

    def run(self):
        machine = self._machine
        self._watcher.catch_up()
        if is_due := self._next_review <= self.world.now:
            self._next_review = self.world.now + _REVIEW_EVERY
            self._agent._follow_config()
        if is_due or self._mounts != machine.mounts:
            self._mounts = machine.mounts.copy()
            self._agent._review(self._upkeep, in_full=is_due)
        for queue in reversed(self.queues):  # The one that publishes was made first.
            queue.work_off()

    def report(self):
        """Give a turn to the one thread that writes the node's record."""
        self._watcher.catch_up()
        self._agent._publishing.work_off()

    def _request(self, request, carry_out):
        if not self._machine.is_reachable:
            raise UnreachableError("no route to the API server")
        return carry_out()


def _device_or_path(text):
    """The node's state names a device by its text."""
    return next((device for device in Machine.current.devices.values() if str(device) == text), Path(text))


def _require_flushed(device):
    if device.queued:
        raise BusyError(f"the writes to {device.volume} have not reached the storage")


def _serve_questions(state_dir, api, node, key, report, watching_since=None):
    Machine.current.agent.answer = partial(agent_holder.answer, api, node, key, report)


def _ask_agent(state_dir, question):
    process = Machine.current.agent
    if not (process and process.answer):
        raise ConnectionRefusedError
    return process.answer(question)


def _await_record(seconds, pause):
    yield
    Machine.current.agent.report()
    Machine.current.world.await_record()
    yield


class ModelSocket:
    """A gRPC socket that kubelet finds at once."""

    def __init__(self, path, methods):
        self.path = path
        self._methods = {method.path.rpartition("/")[2]: method.answer for method in methods}
        self._plugins = Machine.current.agent.plugins

    def listen(self):
        if self._plugins.get(self.path.stem) is not self._methods:
            self._plugins[self.path.stem] = self._methods
            self._methods["NotifyRegistrationStatus"](messages.RegistrationStatus(plugin_registered=True))

    def close(self):
        self._plugins.pop(self.path.stem, None)


SEAMS.put_throughout("flexdriver.node", files.write_atomically, MemoryPath.write_bytes)
SEAMS.put_throughout("flexdriver.node", locks.locked, lambda *_, **__: nullcontext())
SEAMS.put_throughout("flexdriver.node", files.sync_folder, lambda folder: None)
SEAMS.put_throughout("flexdriver.node", transport_for, ModelTransport)
SEAMS.put_throughout(
    "flexdriver.node", WorkQueue, lambda *given, **named: TurnQueue(Machine.current.agent, *given, **named)
)
SEAMS.put(
    agent,
    Api=lambda *_: Machine.current.agent.api,
    has_dm_crypt=lambda: True,
    running_daemons=list,
    serve_questions=_serve_questions,
    signal=SimpleNamespace(signal=lambda *_: None, SIGTERM=0, SIGINT=0),
    this_node=lambda: Machine.current.name,
)
SEAMS.put(agent_config, load_config=lambda: Machine.current.config)
SEAMS.put(agent_volumes, Path=lambda text: MemoryPath(Machine.current.files, text))
SEAMS.put(connect, Path=_device_or_path)
SEAMS.put(health, os=SimpleNamespace(statvfs=lambda path: None))
SEAMS.put(node_service, GrpcSocket=ModelSocket)
SEAMS.put(agent_holder, attempts=_await_record)
SEAMS.put(holder, _ask=_ask_agent)
SEAMS.put(
    identity,
    boot_id=lambda: Machine.current.boot_id,
    iqns=lambda: (Machine.current.iqn,) if Machine.current.iqn else (),
    wwpns=tuple,
)
SEAMS.put(
    mountinfo,
    _lines=list,
    _id_at=lambda path: (mount := Machine.current.mounts.get(str(path))) and mount.id,
    _parse_lines_with=lambda *_: list(Machine.current.mounts.values()),
    canonical=lambda path: path,
    path_of_device=lambda number: number,
)
SEAMS.put(
    mounts,
    flush=lambda path: _require_flushed(Machine.current.mounts[str(path)].device_path()),
    has_failed=lambda mounted: mounted.device_path().cut,
    unmount=lambda path, **_: Machine.current.mounts.pop(str(path), None),
    unmount_dead=lambda mounted: Machine.current.mounts.pop(mounted.path),
)
SEAMS.put(stack, _is_mounted_in_container=lambda device: False)
SEAMS.put(sweep, on_each=one_after_another)
SEAMS.put(sealing, new_private_key=lambda: Machine.current.private_key)
SEAMS.put(ubiquity, sweep=lambda *_: None)
