"""Lets threads that ask for the same thing at about the same time share one request."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SHORTEST_DELAY_UNDER_LOAD = 0.025
"""A batch that opens while another runs is a sign of many callers, so it waits at least this many seconds."""
_DELAY_PER_CALLER = 0.003
"""Many callers are bound by the CPU that their requests cost, so the more there are, the longer it waits."""
_LONGEST_DELAY_UNDER_LOAD = 0.1
_MAX_WINDOWS = 4
"""A batch is extended for at most this many windows, so that a trickle of callers cannot delay it forever."""


class _Batch(Generic[T, R]):
    """The items of the callers that share one run of the work. The first caller's thread runs it."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.outcome: Future[R] = Future()
        self.thread = threading.get_ident()
        self.opened_at = time.monotonic()
        self.last_joined_at = self.opened_at


class Batcher(Generic[T, R]):
    """Runs one batch for each key, and meanwhile collects the callers of the next.

    The work begins after all of its callers have asked, so what it reads is fresh for each of them.

    A batch stays open until nobody has joined it for `window` seconds. It waits up to `overtake_after`
    seconds for the batch before it, and then runs in parallel with it, so that one request that hangs does
    not stall all later ones (rule 14). Work that must never overlap takes a lock of its own.
    """

    def __init__(self, *, window: float = 0, overtake_after: float = 1) -> None:
        self._window = window
        self._overtake_after = overtake_after
        self._lock = threading.Lock()
        self._open: dict[Hashable, _Batch[T, R]] = {}
        """The batch that a new caller joins, by key."""
        self._latest: dict[Hashable, _Batch[T, R]] = {}
        """The newest batch that has not ended, by key. It may be open or running."""

    def submit(self, key: Hashable, item: T, work: Callable[[list[T]], R], delay: float = 0) -> R:
        """Add the item to the key's open batch, and return or raise what `work(items)` does.

        The `work` and the `delay` of the first caller apply to the whole batch.
        """
        with self._lock:
            previous = self._latest.get(key)
            is_first = key not in self._open
            if is_first:
                self._open[key] = self._latest[key] = _Batch()
            batch = self._open[key]
            batch.items.append(item)
            batch.last_joined_at = time.monotonic()
        if not is_first:
            return batch.outcome.result()
        try:
            self._collect(key, batch, previous, delay)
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

    def _collect(
        self, key: Hashable, batch: _Batch[T, R], previous: _Batch[T, R] | None, delay: float
    ) -> None:
        """Keep the batch open for other callers until it is due, and then close it."""
        try:
            # If the previous batch's work has called submit, waiting for it would be waiting for ourselves.
            if previous and previous.thread != batch.thread:
                time.sleep(max(delay, self._delay_under_load()))
                wait([previous.outcome], self._overtake_after)
            elif delay:
                time.sleep(delay)
            while (seconds := self._rest_of_window(batch)) > 0:
                time.sleep(seconds)
        finally:
            with self._lock:
                del self._open[key]

    def _delay_under_load(self) -> float:
        with self._lock:
            callers = sum(len(batch.items) for batch in self._latest.values())
        return min(max(callers * _DELAY_PER_CALLER, _SHORTEST_DELAY_UNDER_LOAD), _LONGEST_DELAY_UNDER_LOAD)

    def _rest_of_window(self, batch: _Batch[T, R]) -> float:
        end = min(batch.last_joined_at + self._window, batch.opened_at + self._window * _MAX_WINDOWS)
        return end - time.monotonic()
