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
from flexdriver.config import Config
from flexdriver.config_check import check_config
from flexdriver.control.attacher import Attacher
from flexdriver.control.endpoints import count_unreadable, serve_endpoints
from flexdriver.control.runtime import Runtime
from flexdriver.control.server import CallServer
from flexdriver.control.services import start_services
from flexdriver.errors import BusyError, InputError
from flexdriver.kube.api import Api
from flexdriver.names import this_node
from flexdriver.plugin_dir import driver_folder
from flexdriver.protocol import Reply, describe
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
CONFIG_VALID = Gauge(
    "flexdriver_config_valid", "0 while the config file is wrong and the last good one is in use."
)

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, plugin_dir: Path) -> None:
        self._complaint = ""
        self._config = _checked_config()
        assert self._config.cluster
        self._runtime = Runtime(self._config, Api(self._config.cluster.kubeconfig), this_node())
        self._serving = False
        self._servers = {
            driver: CallServer(driver_folder(plugin_dir, driver), partial(self._answer, attacher))
            for driver, attacher in self._runtime.attachers.items()
        }

    def run(self) -> NoReturn:
        runtime, stop = self._runtime, threading.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: stop.set())
        log.info("flexdriver %s controller on %s", __version__, runtime.node)
        ACTING.set_function(lambda: runtime.leadership.acting)
        CONFIG_VALID.set_function(lambda: not self._complaint)
        count_unreadable(runtime.view.mirrors)
        serve_endpoints(runtime.cluster.http_port, self._why_not_ready)
        runtime.view.start()
        runtime.leadership.start()
        config_read = time.monotonic()
        while not stop.wait(_TICK if self._serving else 0.05):
            if not self._serving and runtime.view.synced and runtime.leadership.synced:
                start_services(runtime)
                self._serving = True
            for server in self._servers.values():
                server.listen()
            if time.monotonic() - config_read > _CONFIG_EVERY:
                config_read = time.monotonic()
                if self._config_changed():
                    self._drain()
                    log.info("the config has changed; starting again")
                    start_again()
        self._drain()
        os._exit(0)  # Not waiting for threads that talk to storage: all that they do can be repeated.

    def _answer(self, attacher: Attacher, call: callouts.Call) -> Reply:
        def run() -> Reply:
            if not self._serving:
                raise BusyError("the flexdriver controller has not read the cluster yet; see its log")
            if call.name == "isattached":
                attacher.census.refresh()
            return callouts.control(call, attacher)

        backend = attacher.site.backend
        with CALL_SECONDS.labels(backend, call.name).time():
            reply = callouts.logged(call, run, unless=_STILL_ATTACHED)
        CALLS.labels(backend, call.name, reply["status"]).inc()
        return reply

    def _why_not_ready(self) -> str:
        if not (self._serving and self._runtime.view.watching):
            return "not watching the API server"
        missing = [driver for driver, server in self._servers.items() if not server.listening]
        return f"not installed in the plugin directory: {', '.join(missing)}" if missing else ""

    def _config_changed(self) -> bool:
        try:
            changed = check_config(needs_cluster=True)[0] != self._config
        except InputError as error:
            if self._complaint != str(error):
                log.error("keeping the last good config: %s", describe(error))
            self._complaint = str(error)
            return False
        self._complaint = ""
        return changed

    def _drain(self) -> None:
        end = time.monotonic() + _DRAIN_SECONDS
        for server in self._servers.values():
            server.close(end - time.monotonic())


def _checked_config() -> Config:
    config, warnings = check_config(needs_cluster=True)
    for warning in warnings:
        log.warning("%s", warning)
    return config
