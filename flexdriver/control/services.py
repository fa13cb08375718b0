"""The controller's background work."""

from flexdriver.control.registrar import Registrar
from flexdriver.control.runtime import Runtime


def start_services(runtime: Runtime) -> None:
    """Called once, when the view of the cluster is complete."""
    Registrar(runtime).start()
