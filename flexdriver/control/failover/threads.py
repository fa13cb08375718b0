"""How failover runs things at once. A test may pass plain loops instead."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from flexdriver.protocol import describe

T = TypeVar("T")
Job = Callable[[], None]

log = logging.getLogger(__name__)


class InTurn:
    """Does each thing at once, in the caller's thread."""

    def start(self, job: Job) -> None:
        """Raise RuntimeError if no thread is to be had."""
        job()

    def start_or_run(self, job: Job) -> None:
        self.start_each(lambda each: each(), [job])

    def start_each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        """Whatever gets no thread is done in the caller's, once the rest has been started."""
        for item in items:
            work(item)

    def each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        for item in items:
            work(item)


class SideBySide(InTurn):
    def start(self, job: Job) -> None:
        threading.Thread(target=job, name="failover", daemon=True).start()

    def start_each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        left = []
        for item in items:
            try:
                self.start(partial(work, item))
            except RuntimeError:
                left.append(item)
        super().start_each(work, left)

    def each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        """Return when all have ended, and raise the first failure."""
        if len(items) == 1:
            return work(items[0])
        ended, errors = threading.Semaphore(0), []

        def run(item: T) -> None:
            try:
                work(item)
            except Exception as error:
                errors.append(error)
            finally:
                ended.release()

        self.start_each(run, items)
        for _ in items:
            ended.acquire()
        if errors:
            raise errors[0]
        return None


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
