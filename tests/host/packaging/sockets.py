"""The launcher alone, and a listener that stands where the controller would."""

import socket
import subprocess
from contextlib import chdir, contextmanager

from tests.host.packaging.bundles import DEADLINE, PROJECT, succeed


def compile_launcher(parent, *flags):
    """Return a launcher in a driver's folder that has no bundle."""
    launcher = parent / "vendor~name/name"
    launcher.parent.mkdir(parents=True)
    succeed("gcc", "-Wall", "-Wextra", "-Werror", *flags, "-o", launcher, PROJECT / "packaging/launcher.c")
    return launcher


@contextmanager
def listening(folder):
    with socket.socket(socket.AF_UNIX) as listener:
        with chdir(folder):  # The whole path may not fit a socket address.
            listener.bind(".controller.sock")
        listener.listen()
        listener.settimeout(DEADLINE)
        try:
            yield listener
        finally:
            (folder / ".controller.sock").unlink()


def exchange(launcher, arguments, pieces):
    """Answer one call with these pieces; return the request, the exit code and all output."""
    with listening(launcher.parent) as listener:
        process = subprocess.Popen([launcher, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            request = stream.read()
            try:
                for piece in pieces:
                    connection.sendall(piece)
            except ConnectionError:
                pass  # The launcher hangs up on a reply that is past its limit.
        output = process.communicate(timeout=DEADLINE)[0]
    return request, process.returncode, output
