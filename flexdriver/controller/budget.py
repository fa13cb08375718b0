"""Repairs that nobody ordered stop when they would touch more than a few nodes."""

import threading
from collections.abc import Callable, Set

MOST_NODES = 3
WINDOW = 10 * 60


class Budget:
    """When many nodes look wrong at once, the likelier fault is in the one who looks."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._touched: dict[str, float] = {}
        self._refused: dict[str, float] = {}
        self._approved: dict[str, float] = {}

    def allows(self, nodes: Set[str]) -> bool:
        """Rule 12: say whether all of these may be repaired now, and count them if so."""
        with self._lock:
            now = self._clock()
            self._touched, self._refused, self._approved = (
                {node: when for node, when in times.items() if now - when < WINDOW}
                for times in (self._touched, self._refused, self._approved)
            )
            asked = dict.fromkeys(nodes - self._approved.keys(), now)
            allowed = not asked or len(self._touched | asked) <= MOST_NODES
            (self._touched if allowed else self._refused).update(asked)
            return allowed

    def approve(self) -> None:
        """Take an admin's word for the repairs that were refused, and for no others."""
        with self._lock:
            self._approved |= dict.fromkeys(self._refused, self._clock())
            self._refused = {}
