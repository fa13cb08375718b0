"""Requests to the API server.

These are ours, and not lightkube's client's, for three reasons. Its delete takes no UID, so it could hit a
pod's successor. Its watch has no read deadline, and hangs on a connection that dies in silence. And it keeps
every field, which takes over ten times the memory for each cached pod.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import quote, unquote

import httpx2
import msgspec
from msgspec import Raw, Struct
from socksio import SOCKSError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random

from flexdriver._util.batching import Batcher
from flexdriver.errors import (
    AbsentError,
    BusyError,
    DriverError,
    RefusedError,
    ThrottledError,
    UnreachableError,
)
from flexdriver.kube.connection import Connection
from flexdriver.kube.kubeconfig import find_target
from flexdriver.kube.objects import Object

T = TypeVar("T", bound=Object)
S = TypeVar("S", bound=Struct)

TIMEOUT = 10
WATCH_SECONDS = 30  # Also bounds how long a connection that died in silence goes unnoticed.
_PAGE = 500
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "json": "application/json-patch+json",
    "strategic": "application/strategic-merge-patch+json",
}


class ConflictError(BusyError):
    """The object exists already, or has changed since it was read."""


class UnknownKindError(RefusedError):
    """Not AbsentError: that a CRD is missing says nothing about any object."""


class UnreadableError(UnreachableError):
    """An object exists, and has a field that flexdriver cannot read."""

    def __init__(self, kind: type[Object], key: str, cause: Exception) -> None:
        super().__init__(f"cannot read the {kind.KIND or kind.__name__} {key}: {cause}; correct or delete it")
        self.key = key
        """Empty if not even its name can be read."""


PassOver = Callable[[UnreadableError], None]

compare_and_swap = retry(
    retry=retry_if_exception_type(ConflictError),
    stop=stop_after_attempt(20),
    wait=wait_random(0, 0.05),
    reraise=True,
)


class _Meta(Struct):
    version: str = msgspec.field(default="", name="resourceVersion")
    more: str = msgspec.field(default="", name="continue")
    name: str = ""
    namespace: str = ""


class _Page(Struct):
    metadata: _Meta
    items: list[Raw] | None = None


class _Change(Struct):
    type: str
    object: Raw


class _Header(Struct):
    metadata: _Meta


class _Status(Struct):
    message: str = ""
    code: int = 500
    details: _Meta | None = None


class Api:
    """Safe to share between threads. Failures are flexdriver.errors."""

    def __init__(
        self, kubeconfig: Path | None = None, service_account: Path | None = None, context: str | None = None
    ) -> None:
        cluster, user, self.namespace = find_target(kubeconfig, service_account, context)
        self._http = Connection(cluster, user)
        self._reads = Batcher[None, bytes]()

    def log_in(self) -> None:
        """Run the kubeconfig's plugin now, and not at the first request: it may need the terminal."""
        self._http.log_in()

    def get(self, kind: type[T], name: str, namespace: str = "") -> T | None:
        try:
            return _object(self.request("GET", _path(kind, namespace, name)), kind)
        except AbsentError:
            return None

    def all(
        self,
        kind: type[T],
        namespace: str = "",
        *,
        fields: str = "",
        labels: str = "",
        pass_over: PassOver | None = None,
    ) -> list[T]:
        """An object that cannot be read goes to pass_over. Without that it is an error, never an absence."""
        pages = self.pages(kind, namespace, fields=fields, labels=labels, pass_over=pass_over)
        return [item for items, _ in pages for item in items]

    def pages(
        self,
        kind: type[T],
        namespace: str = "",
        *,
        fields: str = "",
        labels: str = "",
        pass_over: PassOver | None = None,
    ) -> Iterator[tuple[list[T], str]]:
        """Yield each page of a list, with the version of the whole."""
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": str(_PAGE)}
        while True:
            found: list[T] = []
            page = _decode(self.request("GET", _path(kind, namespace), query=query), _Page)
            for item in page.items or []:
                try:
                    found.append(_object(item, kind))
                except UnreadableError as error:
                    if not pass_over:
                        raise
                    pass_over(error)
            yield found, page.metadata.version
            if not page.metadata.more:
                return
            query["continue"] = page.metadata.more

    def has_reached(self, kind: type[T], version: str, namespace: str = "", *, fields: str = "") -> bool:
        """False if version lies in the future, as it does after etcd is restored."""
        reply = self.request("GET", _path(kind, namespace), query={"fieldSelector": fields, "limit": "1"})
        now = _decode(reply, _Header).metadata.version
        return (len(now), now) >= (len(version), version)

    def create(self, kind: type[T], body: Mapping[str, object], namespace: str = "") -> T:
        whole = {"apiVersion": kind.API, "kind": kind.KIND or kind.__name__, **body}
        return _decode(self.request("POST", _path(kind, namespace), whole), kind)

    def patch(
        self,
        kind: type[T],
        name: str,
        body: object,
        namespace: str = "",
        *,
        status: bool = False,
        style: Literal["merge", "json", "strategic"] = "merge",
    ) -> T:
        """A merge patch that has metadata.resourceVersion is a compare-and-swap."""
        path = _path(kind, namespace, name) + ("/status" if status else "")
        return _decode(self.request("PATCH", path, body, content_type=_PATCH_TYPES[style]), kind)

    def delete(self, target: Object, grace: int | None = None) -> None:
        """Delete this very object. One that is gone, or has a successor of its name, counts as deleted."""
        meta = target.metadata
        options = {"preconditions": {"uid": meta.uid}, "gracePeriodSeconds": grace}
        try:
            self.request("DELETE", _path(type(target), meta.namespace, meta.name), options)
        except (AbsentError, ConflictError):
            return

    def watch(
        self, kind: type[T], version: str, namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> Iterator[tuple[str, T | UnreadableError | None, str]]:
        """Yield (type, object, version) for WATCH_SECONDS. A bookmark has no object.

        The last version is the one to go on from. It is empty if the server ended the watch early.
        """
        end = time.monotonic() + WATCH_SECONDS * 0.95
        query = {
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
            "fieldSelector": fields,
            "labelSelector": labels,
        }
        timeout = httpx2.Timeout(TIMEOUT, read=WATCH_SECONDS + 5)
        with (
            _translated(),
            self._http.stream("GET", _path(kind, namespace), params=query, timeout=timeout) as reply,
        ):
            if not reply.is_success:
                raise _failure(reply.status_code, reply.read())
            yield "BOOKMARK", None, version
            for frame in _frames(reply.iter_bytes()):
                change = _decode(frame, _Change)
                if change.type == "ERROR":
                    raise _failure(_decode(change.object, _Status).code, bytes(change.object))
                try:
                    item = None if change.type == "BOOKMARK" else _object(change.object, kind)
                except UnreadableError as error:
                    yield change.type, error, _meta(change.object).version
                else:
                    yield (
                        change.type,
                        item,
                        item.metadata.resource_version if item else _meta(change.object).version,
                    )
        if time.monotonic() < end:
            yield "BOOKMARK", None, ""

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        """Threads that read one object together share a request, which is sent after all have asked."""
        if method == "GET" and query is None:
            return self._reads.submit(path, None, lambda _: self._send(method, path))
        return self._send(method, path, body, query, content_type)

    def _send(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        options = {"params": query, "content": content, "headers": {"Content-Type": content_type}}
        with _translated(), self._http.stream(method, path, timeout=TIMEOUT, **options) as reply:
            data = reply.read()
        if not reply.is_success:
            raise _failure(reply.status_code, data, path)
        return data


def _path(kind: type[Object], namespace: str, name: str = "") -> str:
    parts = ["apis" if "/" in kind.API else "api", kind.API]
    if namespace:
        parts += ["namespaces", quote(namespace, safe="")]
    parts.append(kind.PLURAL)
    if name:
        parts.append(quote(name, safe=""))
    return "/" + "/".join(parts)


def _frames(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Only a line feed ends a frame. Python's lines also end at U+0085, which JSON leaves as it is."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from filter(bytes.strip, whole)


def _object(data: bytes | Raw, kind: type[T]) -> T:
    with _translated():
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            meta = _meta(data)
            raise UnreadableError(kind, f"{meta.namespace}/{meta.name}".lstrip("/"), error) from None


def _meta(data: bytes | Raw) -> _Meta:
    try:
        return msgspec.json.decode(data, type=_Header).metadata
    except (msgspec.ValidationError, UnicodeError):
        return _Meta()


def _decode(data: bytes | Raw, kind: type[S]) -> S:
    with _translated():
        return msgspec.json.decode(data, type=kind)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, msgspec.DecodeError, OSError, UnicodeError, SOCKSError) as error:
        cause = str(error) or type(error).__name__
        raise UnreachableError(f"no usable answer from the Kubernetes API server: {cause}") from None


def _failure(code: int, body: bytes, path: str = "") -> DriverError:
    try:
        status = msgspec.json.decode(body, type=_Status)
    except ValueError:
        status = _Status()
    # A kind that is missing gets a 404 too: as plain text, and from Kubernetes 1.38 as a Status.
    name = status.details.name if status.details else ""
    if code == 404 and not (name and name in map(unquote, path.split("/"))):
        return UnknownKindError("Kubernetes does not know this kind of object; apply flexdriver's manifests")
    message = status.message or f"HTTP {code}"
    kinds = {404: AbsentError, 409: ConflictError, 410: ConflictError, 429: ThrottledError}
    return kinds.get(code, UnreachableError if code >= 500 else RefusedError)(f"Kubernetes: {message}")
