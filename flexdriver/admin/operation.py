"""An operator's command as a value. It runs in this process, or in a cluster's acting controller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from msgspec import Struct

from flexdriver._util import logs
from flexdriver.admin.standalone import Standalone
from flexdriver.backends import open_backend
from flexdriver.config import Config, load_config
from flexdriver.control.attacher import Attacher
from flexdriver.errors import RefusedError

if TYPE_CHECKING:
    from flexdriver.controller.services import Services

R = TypeVar("R")


@dataclass(frozen=True)
class OperationContext:
    """What an operation works with."""

    config: Config
    attachers: dict[str, Attacher]
    """By the driver's name."""
    backend: str | None
    """The value of --backend."""
    progress: Callable[[str], None]
    controller: "Services | None" = None

    @property
    def attacher(self) -> Attacher:
        return self.attachers[self.config.backend(self.backend).driver]

    @property
    def chosen(self) -> dict[str, Attacher]:
        """The one that --backend names, or else all."""
        return {self.config.backend(self.backend).driver: self.attacher} if self.backend else self.attachers

    @property
    def services(self) -> "Services":
        if self.controller is None:
            raise RefusedError("this command needs a cluster; set KUBECONFIG or pass --kubeconfig")
        return self.controller


class Operation(Struct, Generic[R], frozen=True):
    """Its fields are its arguments. They and the result travel as JSON, between releases too.

    A new leader runs an unfinished operation again, so it must be repeatable. The controller knows
    the direct subclasses that it has imported.
    """

    NAME: ClassVar[str]

    def run(self, context: OperationContext) -> R:
        raise NotImplementedError


def run_here(operation: Operation[R], backend: str | None, progress: Callable[[str], None]) -> R:
    config = load_config()
    logs.log_to_file(config.log_file)
    backends = {each.driver: open_backend(config, each) for each in config.all_backends()}
    attachers = {driver: Attacher(each, Standalone(each)) for driver, each in backends.items()}
    return operation.run(OperationContext(config, attachers, backend, progress))
