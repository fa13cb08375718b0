"""A clock on which work takes no time, so that a short deadline means the same on every machine."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_real_sleep, _real_wait = time.sleep, threading.Condition.wait
_TICK = 1e-6  # No two readings are equal.


class WaitingClock:
    """Takes the place of time.monotonic. It moves only by the sleeps and waits that run out.

    They still take their real time, so other threads get their turn.
    """

    def __init__(self, monkeypatch):
        self._now = time.monotonic()
        self._lock = threading.Lock()
        self._strangers = set(threading.enumerate()) - {threading.current_thread()}
        self._working = 0
        self._alarms = []
        self._thread = threading.local()
        monkeypatch.setattr(time, "monotonic", self.now)
        monkeypatch.setattr(time, "sleep", self._sleep)
        monkeypatch.setattr(threading.Condition, "wait", lambda on, timeout=None: self._wait(on, timeout))

    def now(self):
        with self._lock:
            self._now += _TICK
            return self._now

    def together(self, function, items):
        """Return, for each item, the result of a call in a thread of its own, or what it raised.

        The clock stands still while any of them works, so all that could join a batch do, and
        sleepers wake in order. None may sleep while it holds a plain lock that another needs.
        """

        def call(item):
            self._thread.counts = True
            try:
                return function(item)
            finally:
                self._thread.counts = False
                with self._lock:
                    self._working -= 1

        self._working = len(items)
        with ThreadPoolExecutor(len(items)) as threads:
            futures = [threads.submit(call, item) for item in items]
        return [future.exception() or future.result() for future in futures]

    def _sleep(self, seconds):
        end = self.now() + seconds
        with self._resting(end):
            _real_sleep(seconds)
            while not self._move_to(end):
                _real_sleep(0.001)

    def _wait(self, condition, timeout):
        start = self.now()
        with self._resting(math.inf):
            notified = _real_wait(condition, timeout)
            if not notified:
                self._move_to(start + timeout)
        return notified

    def _move_to(self, moment):
        if threading.current_thread() in self._strangers:  # Left by an earlier test.
            return True
        with self._lock:
            if not self._working and all(alarm >= moment for alarm in self._alarms):
                self._now = max(self._now, moment)
            return self._now >= moment

    @contextmanager
    def _resting(self, alarm):
        if not getattr(self._thread, "counts", False):
            yield
            return
        with self._lock:
            self._working -= 1
            self._alarms.append(alarm)
        try:
            yield
        finally:
            with self._lock:
                self._working += 1
                self._alarms.remove(alarm)
