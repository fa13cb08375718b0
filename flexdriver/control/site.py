"""Where the one-writer rule runs: in a cluster's controller, or by hand on one machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Literal

from msgspec import Struct

from flexdriver.backends.base import Access, AnyBackend, Holder, Host, Node, Volume
from flexdriver.files import file_for, locked
from flexdriver.locator import Chap, Locator
from flexdriver.notes import VolumeNote as VolumeNote

# Longer than any one operation on a cloud disk, and shorter than the launcher's patience.
_LOCK_SECONDS = 300

Change = Literal["map", "unmap"]


class Request(Struct, frozen=True):
    change: Change
    volume: str


class Site(ABC):
    """One backend's surroundings."""

    has_agents: bool
    watches_mounts = False
    """Something here marks a new volume's note once it has been mounted."""

    def __init__(self, backend: str, state_dir: Path) -> None:
        self.backend = backend
        self.state_dir = state_dir
        self._requests: dict[str, dict[str, Request]] = {}

    def lock_volume(self, name: str) -> AbstractContextManager[None]:
        return self._lock("volume", name)

    def lock_host(self, node: str) -> AbstractContextManager[None]:
        """Keep other processes from changing this host."""
        return nullcontext()

    def later(self, job: Callable[[], None]) -> None:
        """Do something that the caller need not wait for, if this process will outlive the call."""
        job()

    def check_acting(self) -> None:  # noqa: B027 - by hand there is no election
        """Raise unless this process may change the storage now."""

    @abstractmethod
    def node(self, name: str) -> Node: ...

    def claim(self, host: Host) -> None:  # noqa: B027 - by hand, other machines are unknown
        """Record that this node is that host. Raise if another node is."""

    def claimant(self, host_id: str) -> str | None:
        """Return the node that has claimed a host."""
        return None

    def claimed_host(self, node: str) -> str | None:
        """Return the id of the host that a node has claimed."""
        return None

    def knows(self, holder: Holder, besides: str) -> bool:
        """Say whether a holder is known to be another machine than that node. By hand, the caller knows."""
        return True

    def machine_key(self, node: str) -> str:
        """Return what tells the machine that now has a node's name from any that had it before."""
        return ""

    def mounted_on(self, name: str) -> dict[str, int]:
        """Return the nodes that last reported a volume or PV mounted and alive, with its generation."""
        return {}

    def has_other_user(self, node: str, volume: str, pv: str) -> bool:
        """Say whether the node needs the volume for another PV than this one."""
        return False

    def requests(self, node: str) -> dict[str, Request]:
        """Return, by token, the changes to a host that were begun and whose outcome is not known."""
        return self._requests.get(node, {}).copy()

    def nodes_with(self, request: Request) -> set[str]:
        """Return the nodes whose `requests` may include this one. It is a hint, and may lag."""
        return {node for node, saved in self._requests.copy().items() if request in saved.copy().values()}

    def save_request(self, node: str, token: str, request: Request | None) -> None:
        if request:
            self._requests.setdefault(node, {})[token] = request
        else:
            self._requests.get(node, {}).pop(token, None)

    @abstractmethod
    def clean(self, node: str, read: Callable[[], list[Locator]]) -> None:
        """Have the node cut off every device that read() does not list. Raise unless it has.

        DisputedError means that it has, but for those that are in use and still work.
        """

    @abstractmethod
    def announce(self, node: str, read: Callable[[], list[Locator]]) -> None:
        """Like clean, without waiting for the node."""

    def may_have_leftovers(self, node: str, pv: str) -> bool:
        """Say whether a list could find a device of this PV's to cut off, or its login to drop."""
        return False

    def pending_list_omits(self, node: str, locator: Locator) -> bool:
        """Say whether the node has yet to act on a list that would cut this disk off."""
        return False

    @abstractmethod
    def hand_over(self, node: str, pv: str, access: Access) -> None:
        """Give the node a PV's locator, and the login that goes with it."""

    def is_off(self, backend: AnyBackend, host: Host) -> bool:
        """Return True only on proof that the machine is not running."""
        return backend.is_off(host)

    @abstractmethod
    def note(self, name: str) -> VolumeNote | None:
        """Read a volume's note afresh."""

    @abstractmethod
    def notes(self) -> list[VolumeNote]: ...

    @abstractmethod
    def change_note(self, name: str, change: Callable[[VolumeNote], VolumeNote]) -> None:
        """Replace a note with change(note) by compare-and-swap. change may raise, and may be repeated."""

    @abstractmethod
    def forget(self, name: str) -> None:
        """Remove a volume's note and its kept login."""

    @abstractmethod
    def keep_login(self, name: str, chap: Chap) -> None: ...

    @abstractmethod
    def kept_login(self, name: str) -> Chap | None: ...

    def note_of(self, volume: Volume) -> VolumeNote:
        note = self.note(volume.name)
        return note if note and note.id in ("", volume.id) else VolumeNote(self.backend, volume.name)

    def _lock(self, kind: str, name: str) -> AbstractContextManager[None]:
        path = file_for(self.state_dir / "control" / self.backend / "locks", name, f".{kind}")
        return locked(path, f"the {kind} {name}", _LOCK_SECONDS)
