"""Runs each named job at most once at a time, and less often while it keeps being needed."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from flexdriver._util.threads import InTurn, Job
from flexdriver.errors import describe

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 5

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Slot:
    cause: Hashable
    running: bool = False
    got_no_thread: bool = False
    not_before: float = float("-inf")
    pause: float = _FIRST_PAUSE


class Jobs:
    """`want` and `drop_others` belong to one thread."""

    def __init__(self, threads: InTurn, clock: Callable[[], float]) -> None:
        self._threads = threads
        self._clock = clock
        self._slots: dict[str, _Slot] = {}
        self._wanted: set[str] = set()
        self.starved = False
        """Whether a job that is wanted got no thread at its last try."""

    def want(self, name: str, cause: Hashable, job: Job) -> None:
        """Start the job unless it is running or resting. A new cause ends its rest."""
        self._wanted.add(name)
        slot = self._slots.get(name)
        if slot is None or (slot.cause != cause and not slot.running):
            slot = self._slots[name] = _Slot(cause)
        if not slot.running and slot.not_before <= self._clock():
            slot.running, slot.got_no_thread = True, False
            try:
                self._threads.start(lambda: self._run(name, slot, job))
            except RuntimeError as error:
                log.warning("%s: %s", name, error)
                slot.got_no_thread = True
                self._rest(slot)

    def drop_others(self) -> None:
        """Forget the jobs that nobody has wanted since the last call."""
        self._slots = {
            name: slot for name, slot in self._slots.items() if slot.running or name in self._wanted
        }
        self._wanted = set()
        self.starved = any(slot.got_no_thread for slot in self._slots.values())

    def _run(self, name: str, slot: _Slot, job: Job) -> None:
        try:
            job()
        except Exception as error:
            log.warning("%s: %s", name, describe(error))
        finally:
            self._rest(slot)

    def _rest(self, slot: _Slot) -> None:
        slot.not_before = self._clock() + slot.pause
        slot.pause = min(2 * slot.pause, _LONGEST_PAUSE)
        slot.running = False
