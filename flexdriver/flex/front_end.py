"""FlexVolume in the controller: the call-outs' sockets, and the volume lists in a Node's status."""

import threading
import time
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from prometheus_client import Counter, Histogram

from flexdriver.control.attacher import Attacher
from flexdriver.controller.failover.edits import Patch, edit_node
from flexdriver.controller.front_end import FrontEnd, Use
from flexdriver.errors import BusyError
from flexdriver.flex import callouts
from flexdriver.flex.paths import DEFAULT_PLUGIN_DIR, driver_folder
from flexdriver.flex.protocol import Reply
from flexdriver.flex.server import CallServer
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Node
from flexdriver.locator import Locator

# Once a minute for each volume: these are counted, since their lines would bury the rest of the log.
_STILL_ATTACHED: Reply = {"status": "Success", "attached": True}

CALLS = Counter("flexdriver_calls", "Call-outs answered.", ["backend", "call", "status"])
CALL_SECONDS = Histogram(
    "flexdriver_call_seconds", "Time to answer.", ["backend", "call"], buckets=[0.01, 0.1, 1, 3, 10, 30, 120]
)


class FlexFrontEnd(FrontEnd):
    def __init__(self, plugin_dir: Path = DEFAULT_PLUGIN_DIR) -> None:
        self._plugin_dir = plugin_dir
        self._servers: dict[str, CallServer] = {}

    def open(self, attachers: Mapping[str, Attacher], synced: threading.Event) -> None:
        for driver in attachers:
            answer = partial(_answer, attachers, synced, driver)
            self._servers[driver] = CallServer(driver_folder(self._plugin_dir, driver), answer)

    def listen(self) -> None:
        for server in self._servers.values():
            server.listen()

    def why_not_ready(self) -> str:
        missing = [driver for driver, server in self._servers.items() if not server.listening]
        return f"not installed in the plugin directory: {', '.join(missing)}" if missing else ""

    def close(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        for server in self._servers.values():
            server.close(end - time.monotonic())

    def release(self, api: Api, node: str, uid: str, uses: Collection[Use]) -> None:
        """The controller-manager detaches a volume once it is no longer in the Node's volumesInUse."""
        attachments = {use.attachment for use in uses}

        def change(found: Node) -> Patch:
            kept = [each for each in found.status.volumes_in_use if each not in attachments]
            return {"status": {"volumesInUse": kept}} if len(kept) < len(found.status.volumes_in_use) else {}

        edit_node(api, node, change, uid)

    def report_attached(self, api: Api, node: str, use: Use, locator: Locator) -> None:
        def change(found: Node) -> Patch:
            listed = {each.name: each.device_path for each in found.status.volumes_attached}
            if use.attachment in listed:
                return {}
            listed[use.attachment] = str(locator)
            # The API server demands devicePath, even where it is empty.
            entries = [{"name": name, "devicePath": path} for name, path in listed.items()]
            return {"status": {"volumesAttached": entries}}

        edit_node(api, node, change)

    def volume_source(self, driver: str, fs_type: str, options: dict[str, str]) -> dict[str, object]:
        return {"flexVolume": {"driver": driver, "fsType": fs_type, "options": options}}


def _answer(
    attachers: Mapping[str, Attacher], synced: threading.Event, driver: str, call: callouts.Call
) -> Reply:
    def run() -> Reply:
        if not synced.is_set():
            raise BusyError("the flexdriver controller has not read the cluster yet; see its log")
        if call.name == "isattached":
            attachers[driver].holder_cache.refresh()
        return callouts.control(call, attachers[driver])

    backend = attachers[driver].ports.backend
    with CALL_SECONDS.labels(backend, call.name).time():
        reply = callouts.logged(call, run, unless=_STILL_ATTACHED)
    CALLS.labels(backend, call.name, reply["status"]).inc()
    return reply
