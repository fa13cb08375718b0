"""Requests that got no answer, and so may still take effect."""

import threading
from collections.abc import Callable
from typing import Literal

from flexdriver.errors import BusyError

Change = Literal["map", "unmap"]


class InFlight:
    def __init__(self, settle_time: float, reuses_addresses: bool, clock: Callable[[], float]) -> None:
        self._settle_time = settle_time
        self._reuses_addresses = reuses_addresses
        self._clock = clock
        self._lock = threading.Lock()
        self._until: dict[tuple[Change, str, str], float] = {}

    def add(self, change: Change, volume: str, host_id: str) -> None:
        with self._lock:
            self._until[change, volume, host_id] = self._clock() + self._settle_time

    def check(self, volume: str, host_id: str, new_map: bool) -> None:
        """Raise if a late request could give the volume a second holder, or pull a disk from the host."""
        now = self._clock()
        with self._lock:
            self._until = {key: until for key, until in self._until.items() if until > now}
            pending = list(self._until.items())
        for (change, its_volume, its_host), until in pending:
            if change == "map":
                clash = its_volume == volume and its_host != host_id
            else:
                clash = its_host == host_id and (its_volume == volume or (new_map and self._reuses_addresses))
            if clash:
                raise BusyError(
                    f"the storage never answered a request to {change} {its_volume}, which may still "
                    f"take effect; try again in {until - now:.0f} s"
                )
