"""Lets the steps of one attach or detach share what their thread has read from the storage.

A backend marks the reads that may be shared. Outside an attach or a detach every read is fresh, and nothing
that was read before a change serves after it.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_MAX_AGE = 5
_NEVER = float("-inf"), None

_Readings = dict[Hashable, tuple[float, Any]]


class _Local(threading.local):
    def __init__(self) -> None:
        self.made: _Readings | None = None
        self.offered: _Readings = {}


_thread = _Local()


def reusable(read: Callable[P, R]) -> Callable[P, R]:
    """Mark a read of who holds what. In a `next_step` it is spared once, so a wait still sees changes.

    Its arguments must be hashable, and its callers must leave the result as it is.
    """
    return _shared(read, lambda key: _thread.offered.pop(key, _NEVER))


def lasting(read: Callable[P, R]) -> Callable[P, R]:
    """Mark a read of what exists, which no map or unmap changes. It serves until the change is sent."""
    return _shared(read, lambda key: (_thread.made or {}).get(key, _NEVER))


@contextmanager
def operation() -> Iterator[None]:
    before, _thread.made = _thread.made, {}
    try:
        yield
    finally:
        _thread.made = before


@contextmanager
def next_step() -> Iterator[None]:
    """Start from the readings so far. Rule 7: none of them, and none made here, outlasts this step."""
    _thread.offered = dict(_thread.made or {})
    try:
        yield
    finally:
        _thread.offered = {}
        if _thread.made:
            _thread.made.clear()


def _shared(read: Callable[P, R], earlier: Callable[[Hashable], tuple[float, Any]]) -> Callable[P, R]:
    @wraps(read)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        key, now = (read, arguments, *options.items()), time.monotonic()
        result: R
        when, result = earlier(key)
        if now - when > _MAX_AGE:
            when, result = now, read(*arguments, **options)
        if _thread.made is not None:
            _thread.made[key] = when, result
        return result

    return wrapper
