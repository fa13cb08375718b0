"""Runs an operation in this process."""

from collections.abc import Callable

from flexdriver import logs
from flexdriver.backends import open_backend
from flexdriver.config import load_config
from flexdriver.control.attacher import Attacher
from flexdriver.control.by_hand import ByHand
from flexdriver.operations import Desk, Operation, R


def run_here(operation: Operation[R], backend: str | None, progress: Callable[[str], None]) -> R:
    config = load_config()
    logs.log_to_file(config.log_file)
    backends = {each.driver: open_backend(config, each) for each in config.all_backends()}
    attachers = {driver: Attacher(each, ByHand(each)) for driver, each in backends.items()}
    return operation.run(Desk(config, attachers, backend, progress))
