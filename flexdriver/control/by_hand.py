"""The site when there is no cluster: this process, this machine's files, and file locks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import msgspec

from flexdriver.backends.base import Access, AnyBackend, Node
from flexdriver.control.site import Site
from flexdriver.errors import DisputedError, DriverError, RefusedError
from flexdriver.files import file_for, write_atomically
from flexdriver.locator import Chap, Locator
from flexdriver.names import this_node
from flexdriver.notes import VolumeNote, read_note


class ByHand(Site):
    has_agents = False

    def __init__(self, backend: AnyBackend, node_is_clean: bool = False) -> None:
        super().__init__(backend.context.name, backend.context.state_dir)
        self._needs_cleaning = backend.stale_devices_revive
        self._node_is_clean = node_is_clean
        self._notes = self.state_dir / "control" / self.backend / "notes-v1"

    def lock_host(self, node: str) -> AbstractContextManager[None]:
        return self._lock("node", node) if self._needs_cleaning else super().lock_host(node)

    def node(self, name: str) -> Node:
        if name != this_node():
            return Node(name)
        from flexdriver.node import identity

        return Node(name, identity.iqns(), identity.wwpns())

    def clean(self, node: str, read: Callable[[], list[Locator]]) -> None:
        if self._needs_cleaning and node != this_node() and not self._node_is_clean:
            raise RefusedError(
                f"{node} may still have writes queued for a volume that it has lost, and only {node} can "
                "discard them: run this there, or pass --node-is-clean if it has been rebooted since"
            )
        self.announce(node, read)

    def announce(self, node: str, read: Callable[[], list[Locator]]) -> None:
        if self._needs_cleaning and node == this_node():
            from flexdriver.node.sweep import sweep

            if kept := sweep(self.state_dir, self.backend, read(), self._was_taken):
                raise DisputedError(node, kept)

    def _was_taken(self, volume: str, locator: Locator) -> bool:
        note = self.note(volume)
        return note is not None and note.has_taken_from(this_node(), locator)

    def may_have_leftovers(self, node: str, pv: str) -> bool:
        return self._needs_cleaning and node == this_node()

    def hand_over(self, node: str, pv: str, access: Access) -> None:
        if access.chap and node == this_node():
            from flexdriver.node.logins import save_chap

            save_chap(self.state_dir, self.backend, access.locator.disk, access.chap)

    def note(self, name: str) -> VolumeNote | None:
        with suppress(FileNotFoundError):
            return read_note(file_for(self._notes, name, ".json"))
        return None

    def notes(self) -> list[VolumeNote]:
        notes = []
        for path in self._notes.glob("*.json"):
            with suppress(DriverError):  # Work on that one volume fails, and names the file.
                notes.append(read_note(path))
        return notes

    def change_note(self, name: str, change: Callable[[VolumeNote], VolumeNote]) -> None:
        with self._lock("note", name):
            note = change(self.note(name) or VolumeNote(self.backend, name))
            write_atomically(file_for(self._notes, name, ".json"), msgspec.json.encode(note))

    def forget(self, name: str) -> None:
        for suffix in (".login", ".json"):
            file_for(self._notes, name, suffix).unlink(missing_ok=True)

    def keep_login(self, name: str, chap: Chap) -> None:
        write_atomically(file_for(self._notes, name, ".login"), msgspec.json.encode(chap))

    def kept_login(self, name: str) -> Chap | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(file_for(self._notes, name, ".login").read_bytes(), type=Chap)
        return None
