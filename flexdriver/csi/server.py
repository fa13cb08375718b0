"""gRPC on a Unix socket. One thread reads all sockets, and each call that can wait gets its own."""

import asyncio
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError
from grpclib.server import Server, Stream
from pure_protobuf.message import BaseMessage

from flexdriver import errors
from flexdriver._util.files import socket_address
from flexdriver._util.threads import spawn

MAX_REQUEST = 256 * 1024

_CODES = {
    errors.InputError: Status.INVALID_ARGUMENT,
    errors.AbsentError: Status.NOT_FOUND,
    errors.ExistsError: Status.ALREADY_EXISTS,
    errors.UnsupportedError: Status.UNIMPLEMENTED,
    errors.RefusedError: Status.FAILED_PRECONDITION,
    errors.ThrottledError: Status.RESOURCE_EXHAUSTED,
    errors.BusyError: Status.ABORTED,
    errors.UnreachableError: Status.UNAVAILABLE,
}
"""The narrower kinds come first. After the last three, kubelet takes a call's outcome for unknown."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    path: str
    """Such as /csi.v1.Node/NodeGetInfo."""
    answer: Callable[[Any], BaseMessage]
    """Its one argument is named request, and its annotation says how to read it."""
    subject: Callable[[Any], str] | None = None
    """For a change: what it is made to. It is logged, and a second call about that is turned away."""
    is_instant: bool = False


class Codec(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: BaseMessage, message_type: object) -> bytes:
        return bytes(message)

    def decode(self, data: bytes, message_type: type[BaseMessage]) -> BaseMessage:
        if len(data) > MAX_REQUEST:
            raise GRPCError(
                Status.INVALID_ARGUMENT, f"the request is over the limit of {MAX_REQUEST // 1024} KiB"
            )
        try:
            return message_type.loads(data)
        except (ValueError, EOFError, KeyError) as error:  # Its text could quote a secret.
            raise GRPCError(
                Status.INVALID_ARGUMENT, f"the request is malformed ({type(error).__name__})"
            ) from None


class GrpcSocket:
    def __init__(self, path: Path, methods: Iterable[Method]) -> None:
        self.path = path
        self._methods = list(methods)
        self._server: Server | None = None
        self._bound: os.stat_result | None = None
        self._lock = threading.Lock()
        self._running: set[Hashable] = set()

    def __mapping__(self) -> dict[str, Handler]:
        return {
            each.path: Handler(
                functools.partial(self._serve, each),
                Cardinality.UNARY_UNARY,
                get_type_hints(each.answer)["request"],
                BaseMessage,
            )
            for each in self._methods
        }

    def listen(self) -> None:
        """Bind the socket, unless it is bound. kubelet registers a plugin whenever its socket is made."""
        with suppress(OSError):
            if self._bound and os.path.samestat(self._bound, self.path.stat()):
                return
        # Kubelet overlooks a name with a leading dot, so it never finds a socket that is not yet listening.
        draft = self.path.with_name(f".{self.path.name}")
        with socket_address(draft) as address, socket.socket(socket.AF_UNIX) as listener:
            draft.unlink(missing_ok=True)
            listener.bind(address)
            draft.chmod(0o600)
            asyncio.run_coroutine_threadsafe(self._start(listener.dup()), _loop()).result()
        self.path.unlink(missing_ok=True)
        draft.rename(self.path)
        self._bound = self.path.stat()
        log.info("listening on %s", self.path)

    def close(self) -> None:
        """Let nobody new find the socket. Calls in progress go on."""
        with suppress(OSError):
            if self._bound and os.path.samestat(self._bound, self.path.stat()):
                self.path.unlink()
        self._bound = None

    async def _start(self, listener: socket.socket) -> None:
        if self._server:
            self._server.close()
        self._server = Server([self], codec=Codec())
        await self._server.start(sock=listener)

    async def _serve(self, method: Method, stream: Stream[BaseMessage, BaseMessage]) -> None:
        if (request := await stream.recv_message()) is None:
            raise GRPCError(Status.INVALID_ARGUMENT, "the call has no request")
        outcome: Future[BaseMessage] = Future()
        outcome.set_running_or_notify_cancel()  # So mkfs and fsck outlive a call that is cancelled.
        work = functools.partial(self._answer, method, request, outcome)
        if method.is_instant:
            work()
        else:
            try:
                spawn("grpc call", work)
            except RuntimeError:
                raise GRPCError(Status.RESOURCE_EXHAUSTED, "no thread is to be had; try again") from None
        await stream.send_message(await asyncio.wrap_future(outcome))

    def _answer(self, method: Method, request: BaseMessage, outcome: Future[BaseMessage]) -> None:
        name, started = method.path.rpartition("/")[2], time.monotonic()
        subject = method.subject(request) if method.subject else ""
        try:
            reply = self._alone(subject, lambda: method.answer(request))
        except Exception as error:
            failure = _failure(error)
            log.warning("%s %r -> %s: %s", name, subject[:300], failure.status.name, failure.message)
            outcome.set_exception(failure)
        else:
            if subject:
                log.info("%s %r -> OK in %.3f s", name, subject[:300], time.monotonic() - started)
            outcome.set_result(reply)

    def _alone(self, subject: str, answer: Callable[[], BaseMessage]) -> BaseMessage:
        if not subject:
            return answer()
        with self._lock:
            if subject in self._running:
                raise errors.BusyError(f"an earlier call about {subject[:300]} is still at work; try again")
            self._running.add(subject)
        try:
            return answer()
        finally:
            self._running.remove(subject)


def _failure(error: Exception) -> GRPCError:
    if isinstance(error, GRPCError):
        return error
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), Status.INTERNAL)
    return GRPCError(code, errors.describe(error).encode(errors="backslashreplace").decode())


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    spawn("grpc", loop.run_forever)
    return loop
