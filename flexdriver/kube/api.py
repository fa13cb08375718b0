"""Requests to the API server.

lightkube supplies the kubeconfig, TLS and authentication. Its typed layer is left out: it has no
preconditions on a delete and no deadline on a watch, and it keeps every field of every object.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar
from urllib.parse import quote

import httpx2
import msgspec
from lightkube import ConfigError, KubeConfig
from lightkube.config.client_adapter import Client, ConnectionParams
from msgspec import Raw, Struct
from yaml import YAMLError

from flexdriver.errors import (
    AbsentError,
    BusyError,
    DriverError,
    InputError,
    RefusedError,
    ThrottledError,
    UnreachableError,
)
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


class _ListMeta(Struct):
    version: str = msgspec.field(default="", name="resourceVersion")
    more: str = msgspec.field(default="", name="continue")


class _Page(Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None


class _Change(Struct):
    type: str
    object: Raw


class _Bookmark(Struct):
    metadata: _ListMeta


class _Status(Struct):
    message: str = ""
    code: int = 500


class Api:
    """Safe to share between threads. Failures are flexdriver.errors."""

    def __init__(
        self, kubeconfig: Path | None = None, service_account: Path | None = None, context: str | None = None
    ) -> None:
        try:
            config = _kubeconfig(kubeconfig, service_account).get(context)
            assert config is not None
            self._http = Client(config, ConnectionParams(timeout=httpx2.Timeout(TIMEOUT)))
        except (ConfigError, KeyError, AssertionError) as error:
            raise InputError(
                f"cannot reach Kubernetes: {error}; set KUBECONFIG or pass --kubeconfig"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot read the kubeconfig, or a certificate or key that it names: {error}"
            ) from None
        except (YAMLError, ValueError, AttributeError, TypeError, httpx2.InvalidURL):
            # Their text may quote a token.
            raise InputError("the kubeconfig is malformed; check it with `kubectl config view`") from None
        self.namespace: str = config.namespace

    def get(self, kind: type[T], name: str, namespace: str = "") -> T | None:
        try:
            return _decode(self.request("GET", _path(kind, namespace, name)), kind)
        except AbsentError:
            return None

    def all(self, kind: type[T], namespace: str = "", *, fields: str = "", labels: str = "") -> list[T]:
        return self.list_at_version(kind, namespace, fields=fields, labels=labels)[0]

    def list_at_version(
        self, kind: type[T], namespace: str = "", *, fields: str = "", labels: str = ""
    ) -> tuple[list[T], str]:
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": str(_PAGE)}
        page_type: Any = _Page[kind]  # type: ignore[valid-type]
        found: list[T] = []
        while True:
            page = _decode(self.request("GET", _path(kind, namespace), query=query), page_type)
            found += page.items or []
            if not page.metadata.more:
                return found, page.metadata.version
            query["continue"] = page.metadata.more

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
    ) -> Iterator[tuple[str, T | None, str]]:
        """Yield (type, object, version) for WATCH_SECONDS. A bookmark has no object."""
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
            if reply.is_error:
                raise _failure(reply.status_code, reply.read())
            yield "BOOKMARK", None, version
            for line in reply.iter_lines():
                change = msgspec.json.decode(line, type=_Change)
                if change.type == "ERROR":
                    raise _failure(
                        msgspec.json.decode(change.object, type=_Status).code, bytes(change.object)
                    )
                if change.type == "BOOKMARK":
                    yield (
                        change.type,
                        None,
                        msgspec.json.decode(change.object, type=_Bookmark).metadata.version,
                    )
                else:
                    item = msgspec.json.decode(change.object, type=kind)
                    yield change.type, item, item.metadata.resource_version

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        with _translated():
            reply = self._http.request(
                method, path, params=query, content=content, headers={"Content-Type": content_type}
            )
        if not reply.is_success:
            raise _failure(reply.status_code, reply.content)
        return reply.content


def _kubeconfig(path: Path | None, service_account: Path | None) -> KubeConfig:
    if path:
        return KubeConfig.from_file(path)
    if service_account:
        return KubeConfig.from_service_account(service_account)
    named = os.environ.get("KUBECONFIG", "").strip(":")
    if ":" in named:
        raise InputError("KUBECONFIG lists several files, and flexdriver reads one; pass --kubeconfig FILE")
    # In a pod, from_env would ignore KUBECONFIG and choose the pod's own cluster. kubectl does not.
    return KubeConfig.from_file(named) if named else KubeConfig.from_env()


def _path(kind: type[Object], namespace: str, name: str = "") -> str:
    parts = ["apis" if "/" in kind.API else "api", kind.API]
    if namespace:
        parts += ["namespaces", quote(namespace, safe="")]
    parts.append(kind.PLURAL)
    if name:
        parts.append(quote(name, safe=""))
    return "/" + "/".join(parts)


def _decode(data: bytes, kind: type[S]) -> S:
    with _translated():
        return msgspec.json.decode(data, type=kind)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, msgspec.DecodeError, ConfigError) as error:
        cause = str(error) or type(error).__name__
        raise UnreachableError(f"no usable answer from the Kubernetes API server: {cause}") from None


def _failure(code: int, body: bytes) -> DriverError:
    try:
        message = msgspec.json.decode(body, type=_Status).message
    except msgspec.DecodeError:
        if code == 404:
            return UnknownKindError(
                "Kubernetes does not know this kind of object; apply flexdriver's manifests"
            )
        message = f"HTTP {code}"
    kinds = {404: AbsentError, 409: ConflictError, 410: ConflictError, 429: ThrottledError}
    return kinds.get(code, UnreachableError if code >= 500 else RefusedError)(f"Kubernetes: {message}")
