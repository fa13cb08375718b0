"""Lets threads share one piece of work, done for one group at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from flexdriver.errors import BusyError

Item = TypeVar("Item")

_LONGEST_GATHERING = 4  # In windows, so that a steady trickle cannot hold a batch back for ever.


class _Batch(Generic[Item]):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.opened = self.grew = time.monotonic()
        self.started = False
        self.results: Mapping[Item, Exception | None] | None = None


class Batches(Generic[Item]):
    """A batch starts when the one before has ended and nobody has joined for `window` seconds.

    So the work always starts after a caller has asked for it. It runs in one of the callers' threads.
    """

    def __init__(
        self,
        what: str,
        work: Callable[[list[Item]], Mapping[Item, Exception | None]],
        window: float,
        patience: float,
    ) -> None:
        self._what = what
        self._work = work
        self._window = window
        self._patience = patience
        self._changed = threading.Condition()
        self._open: _Batch[Item] | None = None
        self._running = False

    def submit(self, item: Item) -> None:
        with self._changed:
            batch = self._open = self._open or _Batch()
            batch.items.append(item)
            batch.grew = time.monotonic()
            leads = self._wait_for_turn(batch, item)
        if leads:
            self._run(batch)
        with self._changed:
            # The work has deadlines of its own, and to leave early would hide a change that goes on.
            self._changed.wait_for(lambda: batch.results is not None)
        if error := (batch.results or {}).get(item, BusyError(f"the work on {self._what} was interrupted")):
            raise error

    def _wait_for_turn(self, batch: _Batch[Item], item: Item) -> bool:
        """Return whether this thread is the one to run the batch."""
        end = time.monotonic() + self._patience
        while not batch.started:
            now = time.monotonic()
            due = min(batch.grew + self._window, batch.opened + self._window * _LONGEST_GATHERING)
            if not self._running and now >= due:
                batch.started, self._running, self._open = True, True, None
                self._changed.notify_all()
                return True
            if self._running and now >= end:
                batch.items.remove(item)
                raise BusyError(f"an earlier operation on {self._what} has not ended; try again")
            self._changed.wait((end if self._running else due) - now)
        return False

    def _run(self, batch: _Batch[Item]) -> None:
        results: Mapping[Item, Exception | None] = {}
        try:
            results = self._work(list(dict.fromkeys(batch.items)))
        except Exception as error:
            results = dict.fromkeys(batch.items, error)
        finally:
            with self._changed:
                batch.results, self._running = results, False
                self._changed.notify_all()
