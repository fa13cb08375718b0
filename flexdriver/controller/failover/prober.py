"""Asks each node's kernel for a TCP handshake on kubelet's port, all from one thread."""

import errno
import logging
import select
import socket
import struct
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from flexdriver._util.files import write_atomically
from flexdriver.controller.failover.verdict import Witnesses
from flexdriver.kube.objects import Node

Target = tuple[str, int]

_KUBELET_PORT = 10250
_SHORTEST_ROUND = 0.5
_HEALTHY_EVERY = 2
"""A node that answers is asked in one round of so many."""
_ANSWERS = (0, errno.ECONNREFUSED)
_NO_WAY_THERE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ETIMEDOUT)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

log = logging.getLogger(__name__)


class Prober:
    def __init__(self, witnesses: Witnesses, after: float, memory: Path) -> None:
        """memory keeps the addresses that have answered, so that a restart costs no witness."""
        self.period = max(_SHORTEST_ROUND, after / 10)
        self._witnesses = witnesses
        self._memory = memory
        self._rounds = 0
        self.last_asked = time.monotonic()
        """When a round last ended in which not every probe failed on this machine."""
        self._worked: dict[str, Target] = {}
        with suppress(OSError, msgspec.DecodeError):
            self._worked = msgspec.json.decode(memory.read_bytes(), type=dict[str, Target])
        for name in self._worked:
            witnesses.see_probe(name, answered=True)

    def round(self, nodes: Iterable[Node]) -> bool:
        """Probe the nodes that are due, for at most one period. Return whether one's silence has grown."""
        self._rounds += 1
        targets = {node.name: _target(node) for node in nodes if node.address}
        worked = {name: target for name, target in self._worked.items() if targets.get(name) == target}
        for name in self._worked.keys() - worked.keys():
            self._witnesses.distrust_probes(name)
        due = {
            name: target
            for number, (name, target) in enumerate(targets.items(), self._rounds)
            if number % _HEALTHY_EVERY == 0 or self._witnesses.silence(name) != 0
        }
        try:
            answers = knock(set(due.values()), self.period)
        except OSError as error:
            log.warning("cannot probe: %s", error.strerror)
            answers = {}
        if answers or not due:
            self.last_asked = time.monotonic()
        for name, target in due.items():
            if target in answers:
                self._witnesses.see_probe(name, answers[target], self._stands_for(name))
                if answers[target]:
                    worked[name] = target
            else:
                self._witnesses.miss_probe(name)
        self._remember(worked)
        return any(map(self._witnesses.silence, due))

    def _stands_for(self, name: str) -> float:
        return self.period * (1 if self._witnesses.silence(name) else _HEALTHY_EVERY)

    def _remember(self, worked: dict[str, Target]) -> None:
        if worked != self._worked:
            self._worked = worked
            try:
                write_atomically(self._memory, msgspec.json.encode(worked))
            except OSError as error:
                log.warning("cannot note which nodes answer probes in %s: %s", self._memory, error.strerror)


def knock(targets: Collection[Target], seconds: float) -> dict[Target, bool]:
    """Say who answered. A target that this machine could not even ask is left out."""
    outcomes: dict[Target, int] = {}
    waiting: dict[int, tuple[Target, socket.socket]] = {}
    end = time.monotonic() + seconds
    with select.epoll() as poll, ExitStack() as sockets:
        for target in targets:
            with suppress(OSError, ValueError, OverflowError):  # A Node's address and port can be anything.
                probe = sockets.enter_context(_new_socket(target))
                if (code := probe.connect_ex(target)) != errno.EINPROGRESS:
                    outcomes[target] = code
                else:
                    poll.register(probe, select.EPOLLOUT)
                    waiting[probe.fileno()] = target, probe
        while waiting and (ready := poll.poll(max(0, end - time.monotonic()))):
            for descriptor, _ in ready:
                target, probe = waiting.pop(descriptor)
                outcomes[target] = probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                poll.unregister(descriptor)
                probe.close()
    outcomes |= {target: errno.ETIMEDOUT for target, _ in waiting.values()}
    return {target: code in _ANSWERS for target, code in outcomes.items() if code in _ANSWERS + _NO_WAY_THERE}


def _new_socket(target: Target) -> socket.socket:
    family = socket.AF_INET6 if ":" in target[0] else socket.AF_INET
    socket.inet_pton(family, target[0])  # To look up a name would hold up every other probe.
    probe = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    # The handshake's last ACK is held back and a reset sent instead, so kubelet never sees a
    # connection, and does not log a failed TLS handshake for each probe.
    probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    return probe


def _target(node: Node) -> Target:
    return node.address, node.status.daemon_endpoints.kubelet_endpoint.port or _KUBELET_PORT
