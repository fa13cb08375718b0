"""A queue of keys to reconcile."""

import heapq
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from flexdriver._util.deadline import attempts
from flexdriver._util.threads import spawn
from flexdriver.errors import describe

_FIRST_RETRY = 0.5
_FIRST_WORKERS = 8
"""More are started only as they are needed."""

log = logging.getLogger(__name__)


class WorkQueue:
    """Handles keys side by side, never one key twice at once, and repeats a failure with back-off."""

    def __init__(self, name: str, handle: Callable[[str], None], workers: int, max_retry: float = 60) -> None:
        self._name = name
        self._handle = handle
        self._workers = workers
        self._started = 0
        self._is_draining = False
        self._max_retry = max_retry
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        self._timeline: list[tuple[float, str]] = []
        self._running: set[str] = set()
        self._retry: dict[str, float] = {}

    def start(self) -> None:
        with self._changed:
            while self._started < min(self._workers, _FIRST_WORKERS):
                self._add_worker()

    def drain(self, seconds: float) -> None:
        """Begin no more keys, and give those in hand some time to end."""
        with self._changed:
            self._is_draining = True
        for _ in attempts(seconds):
            if not self._running:
                return

    def failing(self) -> int:
        """Return how many keys failed at their last try."""
        return len(self._retry)

    def _add_worker(self) -> None:
        spawn(f"{self._name} {self._started}", self._work)
        self._started += 1

    def add(self, key: str, after: float = 0) -> None:
        with self._changed:
            when = time.monotonic() + after
            if when < self._due.get(key, float("inf")):
                self._due[key] = when
                self._schedule(key)

    def _schedule(self, key: str) -> None:
        if key in self._due and key not in self._running:
            heapq.heappush(self._timeline, (self._due[key], key))
            self._changed.notify()

    def _take(self) -> str:
        with self._changed:
            while True:
                if self._is_draining or not self._timeline:
                    self._changed.wait()
                elif (left := self._timeline[0][0] - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    when, key = heapq.heappop(self._timeline)
                    if self._due.get(key) == when and key not in self._running:
                        del self._due[key]
                        self._running.add(key)
                        if self._started == len(self._running) < self._workers:
                            with suppress(RuntimeError):  # With no thread to be had, the next key waits.
                                self._add_worker()
                        self._changed.notify()  # Another worker takes over the wait for the next key.
                        return key

    def _work(self) -> None:
        while True:
            key = self._take()
            try:
                self._handle(key)
                self._retry.pop(key, None)
            except Exception as error:
                pause = self._retry[key] = min(self._retry.get(key, _FIRST_RETRY / 2) * 2, self._max_retry)
                log.warning("%s %s: %s; trying again in %g s", self._name, key, describe(error), pause)
                self.add(key, pause)
            with self._changed:
                self._running.remove(key)
                self._schedule(key)
