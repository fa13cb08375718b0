"""Which volumes has a node in quarantine lost to a fence that was left unfinished?"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial

from msgspec import Struct

from flexdriver._util.threads import InTurn
from flexdriver.control.attacher import Attacher
from flexdriver.controller.failover.keys import quarantine_of
from flexdriver.controller.failover.view import NodeView
from flexdriver.controller.runtime import Runtime
from flexdriver.errors import AbsentError, describe
from flexdriver.kube.drivers import Use

_PATIENCE = 2
_TRUSTED_FOR = 10
"""An answer that took longer than that patience serves the next look, which is at most 5 s away."""


class _Answer(Struct, frozen=True):
    at: float
    lost: bool = False
    error: str = ""


class Losses:
    """Asks about each volume side by side, and waits for no slow answer."""

    def __init__(self, runtime: Runtime, threads: InTurn, clock: Callable[[], float]) -> None:
        self._runtime = runtime
        self._threads = threads
        self._clock = clock
        self._lock = threading.Lock()
        self._questions: dict[tuple[str, Use], Future[_Answer]] = {}

    def of(self, view: NodeView, wanted: Iterable[Use]) -> tuple[set[Use], dict[Use, str]]:
        """Return the dead mounts and which of wanted are unmapped; and why that is unknown of others."""
        lost, unknown = set(view.dead_mounts), {}
        if not quarantine_of(view.node):
            return lost, {}
        suspects = sorted((view.mounted | view.attached).intersection(wanted) - lost)
        questions = {use: self._ask(view, use) for use in suspects}
        wait(questions.values(), _PATIENCE)
        for use, question in questions.items():
            if not question.done():
                unknown[use] = "the storage has not answered yet"
                continue
            self._questions.pop((view.node.name, use), None)
            if (answer := question.result()).error:
                unknown[use] = answer.error
            elif answer.lost:
                lost.add(use)
        return lost, unknown

    def _ask(self, view: NodeView, use: Use) -> Future[_Answer]:
        node, attacher = view.node.name, self._runtime.attachers[use.driver]
        with self._lock:
            question = self._questions.get((node, use))
            if question and not (question.done() and self._clock() - question.result().at > _TRUSTED_FOR):
                return question
            question = self._questions[node, use] = Future()
        self._threads.start_or_run(partial(self._answer, question, attacher, view.volume_of(use), node))
        return question

    def _answer(self, question: Future[_Answer], attacher: Attacher, volume: str, node: str) -> None:
        try:
            lost = _is_unmapped(attacher, volume, node)
            question.set_result(_Answer(self._clock(), lost))
        except Exception as error:
            question.set_result(_Answer(self._clock(), error=describe(error)))


def _is_unmapped(attacher: Attacher, volume: str, node: str) -> bool:
    """Neither a volume that cannot be found nor a holder of an unknown name proves an unmap."""
    if attacher.is_attached(volume, node):
        return False
    try:
        holders = attacher.storage.holders(attacher.storage.find(volume))
    except AbsentError:
        return False
    return all(attacher.ports.node_of_host(holder.id) not in (None, node) for holder in holders)
