"""The agent's side of flexdriver.node.holder."""

import os
import socketserver
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from flexdriver.errors import DriverError
from flexdriver.files import socket_address
from flexdriver.kube.api import Api
from flexdriver.kube.records import VolumeRecord, volume_record_name
from flexdriver.locator import Locator
from flexdriver.node.holder import ANSWER_SECONDS, MAX_LINE, Answer, Question, socket_path
from flexdriver.protocol import describe


def serve_questions(state_dir: Path, api: Api, node: str) -> None:
    """Start answering. Hold the agent's lock: any socket that is there is taken for a leftover."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = ANSWER_SECONDS

        def handle(self) -> None:
            with suppress(OSError, ValueError):  # The asker takes silence for a no.
                question = msgspec.json.decode(self.rfile.readline(MAX_LINE), type=Question)
                self.wfile.write(msgspec.json.encode(_answer(api, node, question)) + b"\n")

    with socket_address(socket_path(state_dir)) as address:
        Path(address).unlink(missing_ok=True)
        server = socketserver.ThreadingUnixStreamServer(address, Handler, bind_and_activate=False)
        server.daemon_threads = True
        server.request_queue_size = 256
        server.server_bind()
        os.chmod(address, 0o600)  # Nobody can connect before the next line.
        server.server_activate()
    threading.Thread(target=server.serve_forever, args=(None,), name="questions", daemon=True).start()


def _answer(api: Api, node: str, question: Question) -> Answer:
    """Judge by a live read: a copy could still name this node after the volume has moved."""
    try:
        record = api.get(VolumeRecord, volume_record_name(question.backend, question.volume))
        if record is None or not record.admits(node):
            holder = record.spec.get("holder") if record else None
            where = f"is attached to {holder}" if holder and holder != node else f"is not attached to {node}"
            return Answer(False, f"the volume {question.volume} {where}")
        if (locator := record.spec.get("locator")) and Locator.parse(locator).disk != question.disk:
            return Answer(False, f"the volume {question.volume} is no longer the disk {question.disk}")
    except DriverError as error:
        return Answer(False, f"cannot tell who holds the volume {question.volume}: {describe(error)}")
    return Answer(True)
