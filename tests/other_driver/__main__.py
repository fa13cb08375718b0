"""What the drivers' pods run. `manifests.py` has the pods."""

import os
import signal
import threading
from pathlib import Path

import click

from flexdriver._util import logs
from flexdriver.csi.server import GrpcSocket
from tests.other_driver import ATTACHING, DIRECT, NAMESPACE, services
from tests.other_driver.storage import Storage

_KUBELET = Path("/var/lib/kubelet")

volumes_argument = click.argument("volumes", type=Path)


@click.group()
def main():
    logs.log_to_stderr()


@main.command()
@volumes_argument
def node(volumes):
    """Serve both drivers' Node services, and register them with kubelet."""
    for driver in ATTACHING, DIRECT:
        endpoint = _KUBELET / "plugins" / driver / "csi.sock"
        methods = services.node_methods(driver, Storage(volumes), os.environ["NODE"])
        _serve(endpoint, [*services.identity_methods(driver), *methods])
        _register(driver, endpoint)
    signal.pause()


@main.command()
@volumes_argument
@click.option("--no-attacher", is_flag=True, help="Leave the attacher out, to run the real one instead.")
def controller(volumes, no_attacher):
    """Serve both drivers' Controller services at /run/DRIVER/csi.sock, and run the sidecars."""
    # The node plugin restarts with each boot, and does without these slow imports.
    from flexdriver.kube.api import Api
    from tests.other_driver.sidecars import Attacher, Provisioner

    sockets = {driver: Path("/run", driver, "csi.sock") for driver in (ATTACHING, DIRECT)}
    for driver, socket in sockets.items():
        methods = services.controller_methods(driver, Storage(volumes))
        _serve(socket, [*services.identity_methods(driver), *methods])
    api = Api()
    Provisioner(api, sockets).start()
    if not no_attacher:
        attacher = Attacher(api, ATTACHING, sockets[ATTACHING])
        attacher.take_lease(os.environ["POD"], NAMESPACE)
        attacher.start()
    signal.pause()


def _register(driver, endpoint):
    """kubelet tries again only when the socket is new. The real registrar exits, and is restarted."""

    def renew():
        socket.close()
        threading.Timer(2, socket.listen).start()

    path = _KUBELET / "plugins_registry" / f"{driver}-reg.sock"
    socket = GrpcSocket(path, services.registration_methods(driver, endpoint, on_failure=renew))
    path.parent.mkdir(parents=True, exist_ok=True)
    socket.listen()


def _serve(path, methods):
    path.parent.mkdir(parents=True, exist_ok=True)
    GrpcSocket(path, methods).listen()


if __name__ == "__main__":
    main()
