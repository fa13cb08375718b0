"""Works on a volume's paths side by side, so that a dead one holds up no other."""

import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from flexdriver.errors import DriverError, UnreachableError

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_GRACE_SECONDS = 1


def side_by_side(
    work: Callable[[K], V], items: Iterable[K], enough: Callable[[V], bool] | None = None
) -> tuple[dict[K, V], dict[K, DriverError]]:
    """Return the results and the failures of work, which must have a deadline of its own.

    Once a result is enough, the others get as long again as it took, and a second. That tells a
    dead path from a busy machine.
    """
    outcomes: queue.SimpleQueue[tuple[K, V | Exception]] = queue.SimpleQueue()

    def attempt(item: K) -> None:
        try:
            outcomes.put((item, work(item)))
        except Exception as error:
            outcomes.put((item, error))

    pending = dict.fromkeys(items)
    started = time.monotonic()
    for item in pending:
        threading.Thread(target=attempt, args=(item,), daemon=True).start()

    results: dict[K, V] = {}
    failures: dict[K, DriverError] = {}
    end = None
    while pending:
        try:
            item, outcome = outcomes.get(timeout=None if end is None else max(0, end - time.monotonic()))
        except queue.Empty:
            break
        del pending[item]
        if isinstance(outcome, DriverError):
            failures[item] = outcome
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            results[item] = outcome
            if end is None and enough and enough(outcome):
                end = 2 * time.monotonic() - started + _GRACE_SECONDS
    return results, failures | dict.fromkeys(pending, UnreachableError("no answer"))


def on_each(work: Callable[[K], object], items: Iterable[K]) -> None:
    """Do all of it, then raise the first failure."""
    for failure in side_by_side(work, items)[1].values():
        raise failure
