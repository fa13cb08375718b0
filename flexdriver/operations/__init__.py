"""The work behind the operator's commands. It runs here by hand, or in a cluster's acting controller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from msgspec import Struct

from flexdriver.config import Config
from flexdriver.control.attacher import Attacher
from flexdriver.errors import RefusedError

if TYPE_CHECKING:
    from flexdriver.control.runtime import Runtime

R = TypeVar("R")


@dataclass(frozen=True)
class Desk:
    """What an operation works with."""

    config: Config
    attachers: dict[str, Attacher]
    """By the driver's name."""
    backend: str | None
    """The value of --backend."""
    progress: Callable[[str], None]
    controller: "Runtime | None" = None

    @property
    def attacher(self) -> Attacher:
        return self.attachers[self.config.backend(self.backend).driver]

    @property
    def chosen(self) -> dict[str, Attacher]:
        """The one that --backend names, or else all."""
        return {self.config.backend(self.backend).driver: self.attacher} if self.backend else self.attachers

    @property
    def runtime(self) -> "Runtime":
        if self.controller is None:
            raise RefusedError("this command needs a cluster; set KUBECONFIG or pass --kubeconfig")
        return self.controller


class Operation(Struct, Generic[R], frozen=True):
    """Its fields are its arguments. They and the result travel as JSON, between releases too.

    A new leader runs an unfinished operation again, so it must be repeatable. The controller knows
    the direct subclasses that it has imported.
    """

    NAME: ClassVar[str]

    def run(self, desk: Desk) -> R:
        raise NotImplementedError
