"""How failover runs things at once. A test may pass plain loops instead."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from flexdriver.protocol import describe

T = TypeVar("T")
Job = Callable[[], None]

_WIDTH = 64

log = logging.getLogger(__name__)


class InTurn:
    """Does each thing at once, in the caller's thread."""

    def start(self, job: Job) -> None:
        job()

    def each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        for item in items:
            work(item)


class SideBySide(InTurn):
    def start(self, job: Job) -> None:
        threading.Thread(target=job, name="failover", daemon=True).start()

    def each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        """Return when all have ended, and raise the first failure."""
        with ThreadPoolExecutor(_WIDTH, "fence") as pool:
            started = [pool.submit(work, item) for item in items]
        for future in started:
            future.result()


def repeat(name: str, job: Job, period: float) -> Job:
    """Start a thread that runs job once per period, whatever it raises. Return what ends its pause."""
    hurry = threading.Event()

    def loop() -> None:
        while True:
            started = time.monotonic()
            hurry.clear()
            try:
                job()
            except Exception as error:
                log.warning("%s: %s", name, describe(error))
            hurry.wait(max(0, started + period - time.monotonic()))

    threading.Thread(target=loop, name=name, daemon=True).start()
    return hurry.set
