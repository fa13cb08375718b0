"""Lets callers that come together share one request."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = 1
"""Rule 14: a batch that takes longer than this many seconds is overtaken by the next."""
_LINGER = 0.025
"""Two batches in a row are the start of a crowd, so the second gathers for at least so many seconds."""


class _Batch(Generic[T, R]):
    def __init__(self) -> None:
        self.items: list[T] = []
        self.outcome: Future[R] = Future()
        self.leader = threading.get_ident()


class Batcher(Generic[T, R]):
    """While one batch of a key is at work, the next gathers.

    The work begins after all of its callers have asked, so what it reads is fresh for each of them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gathering: dict[Hashable, _Batch[T, R]] = {}
        self._latest: dict[Hashable, _Batch[T, R]] = {}

    def submit(self, key: Hashable, item: T, work: Callable[[list[T]], R], delay: float = 0) -> R:
        """Return or raise what work(items) does. The first caller's work and delay serve the whole batch."""
        with self._lock:
            earlier, leads = self._latest.get(key), key not in self._gathering
            if leads:
                self._gathering[key] = self._latest[key] = _Batch()
            batch = self._gathering[key]
            batch.items.append(item)
        if not leads:
            return batch.outcome.result()
        try:
            try:
                if earlier and earlier.leader != batch.leader:
                    time.sleep(max(delay, _LINGER))
                    wait([earlier.outcome], _PATIENCE)
                elif delay:
                    time.sleep(delay)
            finally:
                with self._lock:
                    del self._gathering[key]
            result = work(batch.items)
        except BaseException as error:
            batch.outcome.set_exception(error)
            raise
        else:
            batch.outcome.set_result(result)
            return result
        finally:
            with self._lock:
                if self._latest.get(key) is batch:
                    del self._latest[key]
