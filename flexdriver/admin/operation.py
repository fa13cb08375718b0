"""An operator's command as a value. It runs in this process, or in a cluster's acting controller."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from msgspec import Struct

from flexdriver._util import logs
from flexdriver._util.names import check_name
from flexdriver.admin.standalone import Standalone
from flexdriver.backends import open_backend
from flexdriver.config import Config, load_config
from flexdriver.control.attacher import Attacher
from flexdriver.controller.provisioning import identity
from flexdriver.controller.provisioning.claims import are_bound
from flexdriver.errors import AbsentError, InputError, RefusedError

if TYPE_CHECKING:
    from flexdriver.controller.services import Services

R = TypeVar("R")

_CLAIM_KINDS = ("pvc", "persistentvolumeclaim")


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
        return self.attachers[self.driver]

    @property
    def chosen(self) -> dict[str, Attacher]:
        """The one that --backend names, or else all."""
        return {self.driver: self.attacher} if self.backend else self.attachers

    def locate(self, reference: str, namespace: str) -> tuple["OperationContext", str]:
        """Return the context of a volume's backend, and the volume's name.

        reference is that name, NAMESPACE/CLAIM or pvc/CLAIM. A bare name that no volume has means a claim.
        """
        prefix, slash, name = reference.partition("/")
        if not (slash and prefix.strip(".")):
            key = f"{namespace}/{check_name(reference, 'volume')}"
            if not (self.controller and self.controller.runtime.cache.claims.get(key)) or self._has(
                reference
            ):
                return self, reference
        else:
            key = f"{namespace or 'default'}/{name}" if prefix in _CLAIM_KINDS else reference
        cache = self.services.runtime.cache
        claim, pv = cache.claims.get(key), cache.pv_of(key)
        if claim is None:
            raise AbsentError(f"there is no claim {key}")
        if not (pv and are_bound(claim, pv)):
            raise RefusedError(f"the claim {key} has no volume yet; see `flexdriver explain {key}`")
        if (attacher := self.chosen.get(cache.drivers.of(pv.driver))) is None:
            raise InputError(f"the claim {key} is not of {self.backend or 'flexdriver'}: its PV is {pv.name}")
        return replace(self, backend=attacher.ports.backend), pv.volume

    def _has(self, volume: str) -> bool:
        return any(identity.find(attacher, volume) for attacher in self.chosen.values())

    @property
    def driver(self) -> str:
        return self.config.backend(self.backend).driver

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
