"""The controller's background work."""

from flexdriver.control.failover.service import start_failover
from flexdriver.control.note_keeper import NoteKeeper
from flexdriver.control.provisioning.grower import Grower
from flexdriver.control.provisioning.provisioner import Provisioner
from flexdriver.control.provisioning.reclaimer import Reclaimer
from flexdriver.control.registrar import Registrar
from flexdriver.control.runtime import Runtime
from flexdriver.control.tasks import TaskRunner


def start_services(runtime: Runtime) -> None:
    """Called once, when the view of the cluster is complete."""
    Registrar(runtime).start()
    NoteKeeper(runtime).start()
    Provisioner(runtime).start()
    Reclaimer(runtime).start()
    Grower(runtime).start()
    start_failover(runtime)
    TaskRunner(runtime).start()
