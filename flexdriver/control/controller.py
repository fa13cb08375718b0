"""The controller's process: starts the services, serves the sockets and follows the config."""

import logging
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

from prometheus_client import Counter, Gauge, Histogram

from flexdriver import __version__, callouts
from flexdriver.config_check import check_config
from flexdriver.control.config_watch import ConfigWatch
from flexdriver.control.endpoints import count_unreadable, serve_endpoints
from flexdriver.control.runtime import Runtime
from flexdriver.control.server import CallServer
from flexdriver.control.services import start_services
from flexdriver.errors import BusyError
from flexdriver.kube.api import Api
from flexdriver.kube.work import WorkQueue
from flexdriver.names import this_node
from flexdriver.plugin_dir import driver_folder
from flexdriver.protocol import Reply
from flexdriver.tools import start_again

_TICK = 0.5
_CONFIG_EVERY = 2
_DRAIN_SECONDS = 20
# Once a minute for each volume: these are counted, since their lines would bury the rest of the log.
_STILL_ATTACHED: Reply = {"status": "Success", "attached": True}

CALLS = Counter("flexdriver_calls", "Call-outs answered.", ["backend", "call", "status"])
CALL_SECONDS = Histogram(
    "flexdriver_call_seconds", "Time to answer.", ["backend", "call"], buckets=[0.01, 0.1, 1, 3, 10, 30, 120]
)
ACTING = Gauge("flexdriver_acting", "1 on the controller that acts, 0 on standby.")
READY = Gauge("flexdriver_ready", "1 while /readyz answers ok.")
CONFIG_VALID = Gauge(
    "flexdriver_config_valid", "0 while the config file is refused and the last good one is in use."
)

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, plugin_dir: Path) -> None:
        config, _ = check_config(needs_cluster=True)
        assert config.cluster
        self._runtime = Runtime(config, Api(config.cluster.kubeconfig), this_node())
        self._config = ConfigWatch(self._runtime)
        # A thread of its own: judging a new config waits for the storage.
        self._following = WorkQueue("the", self._follow_config, workers=1)
        self._has_new_config = False
        self._serving = False
        self._servers = {
            driver: CallServer(driver_folder(plugin_dir, driver), partial(self._answer, driver))
            for driver in self._runtime.attachers
        }

    def run(self) -> NoReturn:
        runtime, stop = self._runtime, threading.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: stop.set())
        log.info("flexdriver %s controller on %s", __version__, runtime.node)
        ACTING.set_function(lambda: runtime.leadership.acting)
        READY.set_function(lambda: not self._why_not_ready())
        CONFIG_VALID.set_function(lambda: all(each.level != "error" for each in runtime.config_findings))
        count_unreadable(runtime.view.mirrors)
        serve_endpoints(runtime.cluster.http_port, self._why_not_ready)
        runtime.view.start()
        runtime.leadership.start()
        self._following.add("config")
        self._following.start()
        while not stop.wait(_TICK if self._serving else 0.05):
            if not self._serving and runtime.view.synced and runtime.leadership.synced:
                self._config.restore_names()
                start_services(runtime)
                self._serving = True
            for server in self._servers.values():
                server.listen()
            if self._has_new_config:
                self._drain()
                log.info("the config has changed; starting again")
                start_again()
        self._drain()
        os._exit(0)  # Not waiting for threads that talk to storage: all that they do can be repeated.

    def _follow_config(self, key: str) -> None:
        self._has_new_config = self._config.has_changed()
        self._following.add(key, after=_CONFIG_EVERY)

    def _answer(self, driver: str, call: callouts.Call) -> Reply:
        def run() -> Reply:
            if not self._serving:
                raise BusyError("the flexdriver controller has not read the cluster yet; see its log")
            attacher = self._runtime.attachers[driver]
            if call.name == "isattached":
                attacher.census.refresh()
            return callouts.control(call, attacher)

        backend = self._runtime.attachers[driver].site.backend
        with CALL_SECONDS.labels(backend, call.name).time():
            reply = callouts.logged(call, run, unless=_STILL_ATTACHED)
        CALLS.labels(backend, call.name, reply["status"]).inc()
        return reply

    def _why_not_ready(self) -> str:
        if not (self._serving and self._runtime.view.watching):
            return "not watching the API server"
        if why := self._runtime.failover and self._runtime.failover.why_not_working():
            return why
        missing = [driver for driver, server in self._servers.items() if not server.listening]
        return f"not installed in the plugin directory: {', '.join(missing)}" if missing else ""

    def _drain(self) -> None:
        end = time.monotonic() + _DRAIN_SECONDS
        for server in self._servers.values():
            server.close(end - time.monotonic())
