"""The controller's end of a Task: from its name and arguments to an operation's result."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

from flexdriver.admin import claims, drill, failover, storage, volumes  # noqa: F401 - for their operations
from flexdriver.admin.operation import Operation, OperationContext
from flexdriver.controller.services import Services
from flexdriver.errors import InputError
from flexdriver.kube.records import TaskSpec

log = logging.getLogger(__name__)


def run_task(services: Services, task: TaskSpec, progress: Callable[[str], None]) -> object:
    kinds: dict[str, type[Operation[Any]]] = {kind.NAME: kind for kind in Operation.__subclasses__()}
    try:
        operation = msgspec.json.decode(task.arguments, type=kinds[task.operation])
    except (KeyError, msgspec.DecodeError):
        raise InputError(
            f"the controller does not understand {task.operation!r}; use its version of flexdriver"
        ) from None
    log.info("running %r", operation)
    runtime = services.runtime
    return operation.run(
        OperationContext(runtime.config, runtime.attachers, task.backend or None, progress, services)
    )
