"""Events, sent in the background so that a slow API server delays no fence."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from flexdriver._util.names import shorten
from flexdriver._util.redaction import redact
from flexdriver.errors import DriverError
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Event, Object
from flexdriver.kube.workqueue import WorkQueue

_REPEAT_AFTER = 600
_MAX_MESSAGE = 1000
_PER_SECOND, _BURST = 25, 25
"""A lost rack brings a thousand events, which must not compete with its fences for the API server."""

log = logging.getLogger(__name__)


class Events:
    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._node = node
        self._sender = WorkQueue("event", self._send_next, workers=2)
        self._unsent: dict[str, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._said: dict[tuple[str, str, str], float] = {}
        self._due = float("-inf")

    def normal(self, subject: Object, reason: str, message: str) -> None:
        self._say("Normal", subject, reason, message)

    def warning(self, subject: Object, reason: str, message: str) -> None:
        self._say("Warning", subject, reason, message)

    def _say(self, level: str, subject: Object, reason: str, message: str) -> None:
        """Log and send an event, unless the same was said in the last ten minutes."""
        key, now = (subject.metadata.uid or subject.key, reason, message), time.monotonic()
        with self._lock:
            while self._said and now - self._said[oldest := next(iter(self._said))] > _REPEAT_AFTER:
                del self._said[oldest]
            if key in self._said:
                return
            self._said[key] = now
            due = self._due = max(self._due + 1 / _PER_SECOND, now - _BURST / _PER_SECOND)
        severity = logging.INFO if level == "Normal" else logging.WARNING
        log.log(severity, "%s %s: %s: %s", type(subject).__name__, subject.key, reason, message)
        name = f"{next(self._numbers):020}"
        self._unsent[name] = partial(self._send, level, subject, key, datetime.now(UTC))
        self._sender.add(name, after=due - now)
        with suppress(RuntimeError):  # With no thread to be had, it stays queued for the next one.
            self._sender.start()

    def _send_next(self, name: str) -> None:
        if send := self._unsent.pop(name, None):
            send()

    def _send(self, level: str, subject: Object, key: tuple[str, str, str], when: datetime) -> None:
        meta, (_, reason, message) = subject.metadata, key
        body = {
            "metadata": {"name": f"{shorten(meta.name, 200)}.{time.time_ns():x}"},
            "involvedObject": {
                "apiVersion": subject.API,
                "kind": subject.KIND or type(subject).__name__,
                "namespace": meta.namespace,
                "name": meta.name,
                "uid": meta.uid,
            },
            "type": level,
            "reason": reason,
            "message": redact(message)[:_MAX_MESSAGE],
            "source": {"component": "flexdriver", "host": self._node},
            "count": 1,
            "firstTimestamp": when.replace(microsecond=0),
            "lastTimestamp": when.replace(microsecond=0),
        }
        try:
            self._api.create(Event, body, meta.namespace or "default")
        except DriverError as error:
            log.warning("could not send the event %s: %s", reason, error)
            with self._lock:
                self._said.pop(key, None)
