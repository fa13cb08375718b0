"""A copy of some objects that a watch keeps current."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from flexdriver.errors import DriverError
from flexdriver.kube.api import Api, ConflictError
from flexdriver.kube.objects import Object
from flexdriver.protocol import describe

T = TypeVar("T", bound=Object)

_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class Mirror(Generic[T]):
    def __init__(self, api: Api, kind: type[T], namespace: str = "", *, fields: str = "") -> None:
        self._api = api
        self._kind = kind
        self._namespace = namespace
        self._fields = fields
        self._changed = threading.Condition()
        self._objects: dict[str, T] = {}
        self._listeners: list[Callable[[T | None, T | None], None]] = []
        self._indexes: list[Index[T]] = []
        self.synced = threading.Event()
        """Set for good once the first list has been read."""
        self.watching_since: float | None = None
        """When, on the monotonic clock, the present unbroken watch began. None while there is none."""

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"watch {self._kind.PLURAL}", daemon=True).start()

    def get(self, key: str) -> T | None:
        """key is NAME or NAMESPACE/NAME."""
        return self._objects.get(key)

    def values(self) -> list[T]:
        with self._changed:
            return list(self._objects.values())

    def subscribe(self, listener: Callable[[T | None, T | None], None]) -> None:
        """Call listener(old, new) for what is there and after each change. It must not block."""
        with self._changed:
            self._listeners.append(listener)
            for item in self._objects.values():
                listener(None, item)

    def index(self, terms: Callable[[T], Iterable[str]]) -> "Index[T]":
        index = Index(terms)
        with self._changed:
            self._indexes.append(index)
            for item in self._objects.values():
                index.update(None, item)
        return index

    def wait(self, key: str, ready: Callable[[T], bool], seconds: float) -> T | None:
        """Return the object once it is ready, or None when the time is up."""
        with self._changed:
            return self._changed.wait_for(
                lambda: item if (item := self._objects.get(key)) and ready(item) else None, seconds
            )

    def _run(self) -> None:
        version, complaint = "", ""
        while True:
            try:
                version = version or self._relist()
                changes = self._api.watch(self._kind, version, self._namespace, fields=self._fields)
                for change, item, reached in changes:
                    self.watching_since = self.watching_since or time.monotonic()
                    complaint = ""
                    if item is not None:
                        self._apply(item.key, None if change == "DELETED" else item)
                    version = reached
            except Exception as error:
                self.watching_since = None
                if isinstance(error, ConflictError) or not isinstance(error, DriverError):
                    version = ""
                if complaint != (complaint := describe(error)):
                    log.warning("cannot watch %s: %s", self._kind.PLURAL, complaint)
                time.sleep(_RETRY_SECONDS)

    def _relist(self) -> str:
        items, version = self._api.list_at_version(self._kind, self._namespace, fields=self._fields)
        found = {item.key: item for item in items}
        for key in self._objects.keys() | found.keys():
            self._apply(key, found.get(key))
        self.synced.set()
        return version

    def _apply(self, key: str, new: T | None) -> None:
        with self._changed:
            old = self._objects.get(key)
            if old == new:
                return
            if new is None:
                del self._objects[key]
            else:
                self._objects[key] = new
            for index in self._indexes:
                index.update(old, new)
            for listener in self._listeners:
                listener(old, new)
            self._changed.notify_all()


class Index(Generic[T]):
    """A mirror's objects by some other term than their key, such as pods by node."""

    def __init__(self, terms: Callable[[T], Iterable[str]]) -> None:
        self._terms = terms
        self._lock = threading.Lock()
        self._by_term: dict[str, dict[str, T]] = {}

    def __getitem__(self, term: str) -> list[T]:
        with self._lock:
            return list(self._by_term.get(term, {}).values())

    def update(self, old: T | None, new: T | None) -> None:
        with self._lock:
            if old is not None:
                for term in set(self._terms(old)):
                    del self._by_term[term][old.key]
                    if not self._by_term[term]:
                        del self._by_term[term]
            if new is not None:
                for term in self._terms(new):
                    self._by_term.setdefault(term, {})[new.key] = new
