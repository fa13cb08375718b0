"""Asks the agent "does this node hold the volume?", for storage that admits any host.

Each side sends one line of JSON over a root-only Unix socket.
"""

import socket
from pathlib import Path

import msgspec
from msgspec import Struct

from flexdriver._util.files import socket_address
from flexdriver.errors import RefusedError, UnreachableError

ANSWER_SECONDS = 30
MAX_LINE = 16 * 1024


class Question(Struct, frozen=True):
    backend: str
    volume: str
    disk: str
    version: int = 1


class Answer(Struct, frozen=True):
    holds: bool
    reason: str = ""


def socket_path(state_dir: Path) -> Path:
    return state_dir / "node" / "agent.sock"


def require_holder(state_dir: Path, question: Question) -> None:
    try:
        with socket_address(socket_path(state_dir)) as address, socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(ANSWER_SECONDS)
            agent.connect(address)
            agent.sendall(msgspec.json.encode(question) + b"\n")
            with agent.makefile("rb") as reply:
                answer = msgspec.json.decode(reply.readline(MAX_LINE), type=Answer)
    except (OSError, ValueError) as error:
        raise UnreachableError(
            f"not logging in to {question.volume}: its storage admits any host, and the flexdriver agent "
            f"did not say who holds it ({error}); check that the agent runs on this node"
        ) from None
    if not answer.holds:
        raise RefusedError(f"not logging in to {question.volume}: {answer.reason}")
