"""A real controller with no threads: its loops and queues run when it is given a turn."""

import json
import time
from contextlib import nullcontext
from functools import cache, lru_cache
from types import SimpleNamespace

import msgspec

from flexdriver._util.names import digest
from flexdriver.admin.dispatch import run_task
from flexdriver.backends import open_backend
from flexdriver.backends.memory import FileMemory, Memory
from flexdriver.controller import capacity, config_watch, reconciler, services
from flexdriver.controller.availability import Availability
from flexdriver.controller.config_check import check_text
from flexdriver.controller.drift import Drift
from flexdriver.controller.failover import failover as failover_loop
from flexdriver.controller.failover import prober
from flexdriver.controller.failover.failover import Failover
from flexdriver.controller.leadership import Candidate
from flexdriver.controller.setup import Setup
from flexdriver.csi import attachments
from flexdriver.errors import DriverError, describe
from flexdriver.kube.informer import Informer
from flexdriver.kube.workqueue import WorkQueue
from flexdriver.locator import Locator
from flexdriver.units import Duration
from tests.memory_cluster.api import MemoryApi
from tests.memory_cluster.controller import build_runtime
from tests.memory_cluster.watch import Watcher
from tests.torture.seams import SEAMS, TurnQueue
from tests.torture.storage_model import UnreliableBackend
from tests.torture.violation import Violation

NAMESPACE = "flexdriver"
_LONGEST_TURN = 10
"""A loop that is due more often than this runs at every turn."""


class Crash(BaseException):
    """The controller's process dies."""


class _FailoverJobs(WorkQueue):
    """Jobs that get no thread wait for failover's next step."""

    def run_due(self):
        if not (self._due and _world().faults.pop("thread", None)):
            super().run_due()


class Controller:
    current = None
    """The one whose code is running."""

    def __init__(self, world, master):
        """Start a process in the master's pod. That pod's disk is world.disks[master]."""
        self.world, self.master = world, master
        self.disk = world.disks.setdefault(master, Memory())
        self.queues, self.backlog, self.informers, self.loops = [], [], [], {}
        self._due = {}
        self._has_started = False
        with self.running():
            self._start()
        self._has_started = True

    def running(self):
        return SEAMS.within(Controller, self)

    def _start(self):
        """What controller/process.py does."""
        world = self.world
        api = MemoryApi(world.store, self._request)
        setup = Setup(api, NAMESPACE, workload="DaemonSet" if world.has_flexvolume else "Deployment")
        try:
            text = config_watch.config_in_force(setup)
            config, _ = setup.load(text)
        except DriverError as error:
            raise Violation(f"the controller on {self.master} does not start: {error}") from error
        world.invariants.before_taking_up(config)
        own = self.runtime = build_runtime(config, api, self.master, world.clock, self._on_event)
        self.config = config_watch.ConfigWatch(own, setup, text, world.clock)
        own.cache.records.wait = self._wait_for_record
        if config.serves("flexvolume"):
            own.leadership._informer.start()
        (self.attacher,) = own.attachers.values()
        self.attacher.environment.later = self.backlog.append
        self.attacher.environment.lock_volume = lambda name: nullcontext()
        own.cache.start()
        self.watcher = Watcher(world.store, self.informers)
        self.watcher.list_again()
        started = services.start_services(own, run_task)
        self.failover, self.drift = started.failover, started.drift
        for front_end in own.front_ends:
            front_end.start()
        self.watcher.catch_up()
        self._probe, _ = self.loops.pop("probes")

    def run(self, fresh):
        if fresh:
            self.watcher.catch_up()
        if self.config.has_changed():
            raise Crash
        if isinstance(self.runtime.leadership, Candidate):
            self.runtime.leadership.campaign()
        while self.backlog:
            self.backlog.pop()()
        for queue in self.queues:
            queue.work_off()
        for name, (step, seconds) in self.loops.items():
            if seconds <= _LONGEST_TURN or self._due.get(name, 0) <= self.world.now:
                self._due[name] = self.world.now + seconds
                step()

    def keep_volume_records(self):
        """Give a turn to the one thread for which a node's first mount waits."""
        self.watcher.catch_up()
        next(queue for queue in self.queues if queue.name == "volume record of").work_off()

    def probe(self, seconds):
        """One round of probes stands for all that those seconds would have had."""
        self.failover.prober.period = seconds
        with self.running():
            self._probe()

    def _request(self, request, carry_out):
        def check_and_carry_out():
            if (request.method, request.plural) == ("DELETE", "pods"):
                self._check_pod_deletion(request)
            return carry_out()

        return self.world.step("api", check_and_carry_out) if self._has_started else carry_out()

    def _check_pod_deletion(self, request):
        pod = self.world.store.get("pods", request.key)
        if pod["metadata"]["uid"] == request.body["preconditions"]["uid"]:
            self.world.invariants.before_pod_deletion(request.key, request.body["gracePeriodSeconds"])

    def _on_event(self, subject, reason, message):
        self.world.log(f"  {reason} {subject.key}: {message}")
        self.world.invariants.on_event(subject, reason, message)

    def _wait_for_record(self, node, ready, seconds):
        self.world.step("wait", lambda: self.world.run_agent(node))
        self.watcher.catch_up()
        record = self.runtime.cache.records.get(node)
        return record if record and ready(record) else None


def text_of(config):
    """Write a config as TOML."""

    def lines(table, prefix):
        for key, value in table.items():
            if isinstance(value, dict):
                yield from lines(value, f"{prefix}{key}.")
            elif value is not None:
                yield f"{prefix}{key} = {json.dumps(value)}\n"

    return "".join(lines(msgspec.to_builtins(config, enc_hook=_plain), ""))


def _plain(value):
    return f"{value:g}s" if isinstance(value, Duration) else str(value)


def _world():
    return Controller.current.world


def _describe_unless_a_bug(error):
    """The driver logs a job that fails, and repeats it. One that fails for a bug must end the run."""
    if not isinstance(error, DriverError):
        raise Violation(f"a bug: {error!r}") from error
    return str(error)


def _repeat(name, step, seconds):
    Controller.current.loops[name] = step, seconds
    return lambda: None


def _knock(targets, seconds):
    reachable = {machine.address for machine in _world().machines.values() if machine.is_reachable}
    return {target: target[0] in reachable for target in targets}


_TIME = SimpleNamespace(monotonic=lambda: _world().now, time=time.time)

SEAMS.put_throughout("flexdriver.", describe, _describe_unless_a_bug)
# These three give the same answer each time, and would take a good part of a run's time.
SEAMS.put_throughout("flexdriver.controller", check_text, cache(check_text))
SEAMS.put_throughout("flexdriver.", digest, lru_cache(4096)(digest))
SEAMS.put(Locator, parse=lru_cache(4096)(Locator.parse))
SEAMS.put_throughout("flexdriver.controller", FileMemory, lambda state_dir: Controller.current.disk)
SEAMS.put_throughout(
    "flexdriver.controller",
    open_backend,
    lambda config, *_: UnreliableBackend(_world(), config, **_world().traits),
)
for _package in "provisioning", "failover.prober", "failover.failover":
    SEAMS.put_throughout(f"flexdriver.controller.{_package}", time, _TIME)
SEAMS.put(capacity, repeat=lambda *_: None)
SEAMS.put(attachments, attempts=lambda *_, **__: [None])
SEAMS.put(Informer, start=lambda informer: Controller.current.informers.append(informer))
SEAMS.put(prober, probe_all=_knock, _HEALTHY_EVERY=1)
SEAMS.put(failover_loop, WorkQueue=_FailoverJobs)
SEAMS.put(reconciler, WorkQueue=lambda *given: TurnQueue(Controller.current, *given))
SEAMS.put(
    services,
    repeat=_repeat,
    Availability=lambda own: Availability(own, _world().clock),
    Failover=lambda own, threaded: Failover(own, _world().clock),
    Drift=lambda failover, threaded: Drift(failover),
)
