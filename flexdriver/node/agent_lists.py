"""Carries out the controller's lists, and takes in the locators and logins that come with them."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flexdriver import sealing
from flexdriver.errors import RefusedError
from flexdriver.kube.mirror import Mirror
from flexdriver.kube.records import Answer, NodeRecord
from flexdriver.kube.work import WorkQueue
from flexdriver.locator import Locator
from flexdriver.names import check_name
from flexdriver.node.agent_memory import Memory
from flexdriver.node.latest import save_locators
from flexdriver.node.logins import save_chap
from flexdriver.node.sweep import sweep
from flexdriver.protocol import describe

_MAX_RETRY = 5

log = logging.getLogger(__name__)


class Lists:
    """Each list is carried out once. A second time it could cut off a volume that was mapped in between."""

    def __init__(
        self,
        state_dir: Path,
        node: str,
        records: Mirror[NodeRecord],
        memory: Memory,
        swept: Callable[[], None],
    ) -> None:
        self._state_dir = state_dir
        self._node = node
        self._records = records
        self._memory = memory
        self._swept = swept
        self._errors: dict[str, str] = {}
        self._queues: dict[str, WorkQueue] = {}
        self._logins = WorkQueue("logins for", self._save_logins, workers=1, max_retry=_MAX_RETRY)
        self._locators = WorkQueue("locators for", self._save_locators, workers=1, max_retry=_MAX_RETRY)
        self._saving_locators = threading.Lock()

    def start(self) -> None:
        self._logins.start()
        self._locators.start()
        self._records.subscribe(self._record_changed)

    def answers(self, record: NodeRecord) -> dict[str, Answer]:
        answers = {}
        for backend in record.spec.lists:
            token = record.status.answers.get(backend, Answer()).token
            if record.unanswered(backend):
                token = self._memory.done(backend)
            answers[backend] = Answer(token, self._errors.get(backend, ""))
        return answers

    def _record_changed(self, old: NodeRecord | None, new: NodeRecord | None) -> None:
        if new is None or (old and old.spec == new.spec):
            return
        for backend in new.spec.logins:
            self._logins.add(backend)
        for backend in new.spec.locators:
            self._locators.add(backend)
        for backend in new.spec.lists:
            # A thread for each backend, so that one that is stuck holds up no other.
            if backend not in self._queues:
                self._queues[backend] = WorkQueue(
                    "list for", self._carry_out, workers=1, max_retry=_MAX_RETRY
                )
                self._queues[backend].start()
            self._queues[backend].add(backend)

    def _carry_out(self, backend: str) -> None:
        record = self._records.get(self._node)
        pending = record.unanswered(backend) if record else None
        if not pending or pending.token == self._memory.done(backend):
            return
        try:
            listed = [Locator.parse(each) for each in pending.locators]
            # No locator of an earlier map may outlive the answer. A full disk must not stop the cut.
            with suppress(OSError):
                self._save_locators(backend)
            sweep(self._state_dir, check_name(backend, "backend"), listed)
        except Exception as error:
            self._errors[backend] = describe(error)
            raise
        else:
            self._errors.pop(backend, None)
            self._memory.mark_done(backend, pending.token)
            log.info("carried out the list %s for %s: %d held", pending.token, backend, len(listed))
        finally:
            self._logins.add(backend)  # The sweep may have dropped one that is newer than its list.
            self._swept()

    def _save_locators(self, backend: str) -> None:
        with self._saving_locators:
            record = self._records.get(self._node)
            by_pv = record.spec.locators.get(backend, {}) if record else {}
            save_locators(self._state_dir, check_name(backend, "backend"), by_pv)

    def _save_logins(self, backend: str) -> None:
        record = self._records.get(self._node)
        for disk, sealed in record.spec.logins.get(backend, {}).items() if record else ():
            try:
                chap = sealing.unseal(sealed, self._memory.private_key)
            except RefusedError as error:
                log.warning("passing over the login for %s: %s", disk, error)
            else:
                save_chap(self._state_dir, check_name(backend, "backend"), disk, chap)
