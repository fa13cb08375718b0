"""A private network namespace that lasts as long as this process holds it."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    """A new network namespace, or the existing one at `path`."""

    def __init__(self, path=None):
        if path:
            self._descriptor = os.open(path, os.O_RDONLY)
            return
        with _restored():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_OWN, os.O_RDONLY)
        self.ip("link set lo up")

    @property
    def path(self):
        """For `nsenter --net=PATH`."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextmanager
    def entered(self):
        """Put this thread inside. Sockets, threads and processes that it makes stay there."""
        with _restored():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def ip(self, *commands):
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self):
        os.close(self._descriptor)


@contextmanager
def _restored():
    with open(_OWN, "rb") as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
