"""The socket on which the launcher hands over attach, detach and isattached.

A request is "1" and the call's arguments, each ended by a NUL. The reply is the exit code as one
digit, then the JSON object.
"""

import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flexdriver._util.files import raise_file_limit, socket_address
from flexdriver._util.threads import spawn
from flexdriver.errors import InputError
from flexdriver.flex.callouts import CONTROLLER_SIDE, Call
from flexdriver.flex.paths import SOCKET_NAME
from flexdriver.flex.protocol import Reply, answer, encode, exit_code

MAX_REQUEST = 256 * 1024
_MAX_CALLS = 512  # Kubernetes has one call at a time per volume; threads are made only as needed.
_FILES_PER_CALL = 8  # Its socket, locks and connections, and as many again for failover and the watches.
_CLIENT_SECONDS = 10
_PEER = struct.Struct("3i")  # struct ucred

log = logging.getLogger(__name__)


def parse_request(data: bytes) -> Call:
    if len(data) > MAX_REQUEST:
        raise InputError(f"the call's arguments are over the limit of {MAX_REQUEST // 1024} KiB")
    version, *words = os.fsdecode(data).split("\0")
    if version != "1" or len(words) < 2 or words[-1] or words[0] not in CONTROLLER_SIDE:
        raise InputError(
            "the controller does not understand this request; upgrade it to the driver's version"
        )
    return Call(words[0], words[1:-1])


class CallServer:
    """Serves one driver's folder, and follows it if it is made late or made again."""

    def __init__(self, folder: Path, handle: Callable[[Call], Reply]) -> None:
        self._folder = folder
        self._handle = handle
        self._calls = 0
        self._threads = 0
        self._most_calls = min(_MAX_CALLS, raise_file_limit() // _FILES_PER_CALL)
        """The rest wait in the socket's backlog, where they take no file."""
        self._call_ended = threading.Condition()
        self._listener: socket.socket | None = None
        self._bound: os.stat_result | None = None

    @property
    def listening(self) -> bool:
        with suppress(OSError):
            return self._bound is not None and os.path.samestat(
                self._bound, (self._folder / SOCKET_NAME).stat()
            )
        return False

    def listen(self) -> None:
        """Bind the socket, unless it is bound or the installer has not made the folder yet."""
        if self.listening or not self._folder.is_dir():
            return
        self._stop_listening()
        listener = socket.socket(socket.AF_UNIX)
        with socket_address(self._folder / SOCKET_NAME) as address:
            path = Path(address)
            path.unlink(missing_ok=True)
            listener.bind(address)
            path.chmod(0o600)
            listener.listen(socket.SOMAXCONN)
            self._listener, self._bound = listener, path.stat()
        with self._call_ended:
            self._threads = 0
            self._add_thread(listener)
        if self._threads:
            log.info("listening in %s", self._folder)
        else:  # Nobody would answer. The next call tries again.
            self._stop_listening()

    def close(self, seconds: float) -> None:
        """Take no more calls, and give those in progress some time to end."""
        self._stop_listening()
        with self._call_ended:
            self._call_ended.wait_for(lambda: not self._calls, seconds)

    def _stop_listening(self) -> None:
        listener, self._listener, self._bound = self._listener, None, None
        if listener:
            listener.shutdown(socket.SHUT_RDWR)  # Wakes accept().
            listener.close()

    def _add_thread(self, listener: socket.socket) -> None:
        with suppress(RuntimeError):  # With no thread to be had, calls wait for those that there are.
            spawn("call", lambda: self._accept(listener))
            self._threads += 1

    def _accept(self, listener: socket.socket) -> None:
        """Each thread serves what it accepts: handing a call over costs as much as answering it."""
        while self._listener is listener:
            try:
                client = listener.accept()[0]
            except OSError as error:
                if self._listener is listener:
                    log.warning("cannot take a call: %s", error)
                    time.sleep(0.1)
                continue
            with self._call_ended:
                self._calls += 1
                if self._listener is listener and self._threads <= self._calls < self._most_calls:
                    self._add_thread(listener)
            try:
                self._serve(client)
            finally:
                with self._call_ended:
                    self._calls -= 1
                    self._call_ended.notify_all()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            _, user, _ = _PEER.unpack(client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
            if user != os.geteuid():
                return
            client.settimeout(_CLIENT_SECONDS)
            data = b""
            while len(data) <= MAX_REQUEST and (chunk := client.recv(8192)):
                data += chunk
            reply = answer(lambda: self._handle(parse_request(data)))
            client.sendall(b"%d%s" % (exit_code(reply), encode(reply)))
