"""Events, sent in the background so that a slow API server delays no fence."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from flexdriver.errors import DriverError
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Event, Object
from flexdriver.names import shorten
from flexdriver.redaction import redact

_REPEAT_AFTER = 600
_MAX_MESSAGE = 1000

log = logging.getLogger(__name__)


class Events:
    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._node = node
        self._sender = ThreadPoolExecutor(2, "events")
        self._lock = threading.Lock()
        self._said: dict[tuple[str, str, str], float] = {}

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
        severity = logging.INFO if level == "Normal" else logging.WARNING
        log.log(severity, "%s %s: %s: %s", type(subject).__name__, subject.key, reason, message)
        with suppress(RuntimeError):  # With no thread to be had, it stays queued for the next one.
            self._sender.submit(self._send, level, subject, key, datetime.now(UTC))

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
