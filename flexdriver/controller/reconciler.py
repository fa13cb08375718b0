"""The base of the controller's loops that work off a queue of keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from prometheus_client import Gauge

from flexdriver.control.attacher import Attacher
from flexdriver.controller.runtime import Runtime
from flexdriver.kube.informer import Informer
from flexdriver.kube.objects import Object
from flexdriver.kube.workqueue import WorkQueue

T = TypeVar("T", bound=Object)

FAILING = Gauge("flexdriver_reconciles_failing", "Objects whose last reconcile failed.", ["service"])


class Reconciler(ABC):
    """Reconciles keys while this controller acts, and looks at everything again when it takes over."""

    def __init__(self, runtime: Runtime, name: str, workers: int, max_retry: float = 60) -> None:
        self.runtime = runtime
        self.cache = runtime.cache
        self.queue = WorkQueue(name, self._handle, workers, max_retry)
        FAILING.labels(type(self).__name__.lower()).set_function(self.queue.failing)
        self._sources: list[tuple[Informer[Any], Callable[[Any], Iterable[str]]]] = []

    def follow(
        self,
        informer: Informer[T],
        keys: Callable[[T], Iterable[str]],
        gist: Callable[[T], object] | None = None,
    ) -> None:
        """Reconcile keys(object) whenever an object appears, changes or goes.

        With gist, only a change of that counts: writing a failure into an object must not end its back-off.
        """
        self._sources.append((informer, keys))

        def changed(old: T | None, new: T | None) -> None:
            if gist and old and new and gist(old) == gist(new):
                return
            if subject := new or old:
                for key in keys(subject):
                    self.queue.add(key)

        informer.subscribe(changed)

    def attacher_of(self, driver: str) -> Attacher:
        """driver is spelled as in a PV or a class."""
        return self.runtime.attachers[self.cache.drivers.of(driver)]

    def start(self) -> None:
        self.runtime.leadership.on_takeover(self._review)
        self.queue.start()

    @abstractmethod
    def reconcile(self, key: str) -> None:
        """Raise to be called again later."""

    def _handle(self, key: str) -> None:
        if self.runtime.leadership.acting:
            self.reconcile(key)

    def _review(self) -> None:
        for informer, keys in self._sources:
            for subject in informer.values():
                for key in keys(subject):
                    self.queue.add(key)
