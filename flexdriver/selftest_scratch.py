"""Where selftest works, and how it makes a call-out."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from flexdriver import callouts, loopdev
from flexdriver.config import BackendConfig, Config, config_path, convert
from flexdriver.errors import DriverError, RefusedError
from flexdriver.names import this_node
from flexdriver.node import mountinfo, mounts
from flexdriver.protocol import Reply
from flexdriver.tools import run


class ScratchNode(Struct, frozen=True):
    name: str
    backend: str
    config: Path | None
    staging: Path
    pod: Path

    def call(self, *argv: object) -> Reply:
        with self.as_config():
            reply = callouts.reply_to([str(each) for each in argv], self.backend)
        if reply["status"] != "Success":
            raise DriverError(str(reply["message"]))
        return reply

    @contextmanager
    def as_config(self) -> Iterator[None]:
        """Make this node's config the one in effect."""
        before = os.environ.get("FLEXDRIVER_CONFIG", "")
        os.environ["FLEXDRIVER_CONFIG"] = str(self.config or "")
        try:
            yield
        finally:
            os.environ["FLEXDRIVER_CONFIG"] = before


def scratch_nodes(config: Config, backend: BackendConfig, undo: ExitStack) -> tuple[ScratchNode, ScratchNode]:
    """Return the node that a volume starts on and the one that it moves to.

    loop gets two made-up nodes and a folder of its own. Other storage knows only this machine.
    """
    if os.geteuid() != 0:
        raise RefusedError("selftest needs root; run it with sudo")
    if config.cluster and backend.type != "loop":
        raise RefusedError(
            "in a cluster only the controller may map volumes; run selftest on a machine outside the "
            "cluster, with a config that has no [cluster] table"
        )
    if backend.type == "loop":
        loopdev.require()
    root = _memory_folder(undo)
    if backend.type != "loop":
        node = ScratchNode(this_node(), backend.name, config_path(), root / "staging", root / "pod")
        return node, node
    images = _image_folder(backend, undo)

    def made_up(name: str) -> ScratchNode:
        file = root / f"{name}.toml"
        file.write_text(
            f"state_dir = {_quoted(root / name)}\nlog_file = {_quoted(config.log_file)}\n"
            f'[backends.selftest]\ntype = "loop"\npath = {_quoted(images)}\n'
        )
        return ScratchNode(name, "selftest", file, root / f"{name}-staging", root / f"{name}-pod")

    return made_up("node-a"), made_up("node-b")


def _memory_folder(undo: ExitStack) -> Path:
    """Return a tmpfs, so that one unmount disposes of all that is put there."""
    root = mountinfo.canonical(Path(tempfile.mkdtemp(prefix="flexdriver-selftest-")))
    undo.callback(root.rmdir)
    undo.callback(mounts.unmount, root)
    run("mount", "-t", "tmpfs", "-o", "mode=0700", "flexdriver-selftest", root)
    return root


def _image_folder(backend: BackendConfig, undo: ExitStack) -> Path:
    """Return a new folder, inside the configured one so that its file system is what gets tested."""
    path = backend.settings.get("path", "/var/tmp")
    parent = convert({"path": path}, dict[str, Path], f"backends.{backend.name}")["path"]
    if not parent.is_dir():
        raise RefusedError(f"the volume folder {parent} does not exist; create or mount it")
    folder = Path(tempfile.mkdtemp(prefix=".flexdriver-selftest-", dir=parent))

    def remove() -> None:
        for file in (*folder.glob(".locks/*.lock"), *folder.glob(".id")):
            file.unlink()
        for empty in (*folder.glob(".locks"), folder):
            empty.rmdir()

    undo.callback(remove)
    return folder


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)  # A JSON string is a TOML string too.
