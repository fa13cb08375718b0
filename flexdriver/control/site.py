"""Where the one-writer rule runs: in a cluster's controller, or by hand on one machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Literal

from msgspec import Struct

from flexdriver.backends.base import Access, AnyBackend, Host, Node, Volume
from flexdriver.files import file_for, locked
from flexdriver.locator import Chap, Locator

# Longer than any one operation on a cloud disk, and shorter than the launcher's patience.
_LOCK_SECONDS = 300

Change = Literal["map", "unmap"]
Origin = Literal["", "empty", "adopted", "cloned"]


class Request(Struct, frozen=True):
    change: Change
    volume: str


class VolumeNote(Struct, frozen=True, rename="camel", omit_defaults=True):
    """What no storage API can remember about a volume."""

    backend: str
    volume: str
    id: str = ""
    """The note is void if the volume of that name now has another id."""
    origin: Origin = ""
    """ "empty" lasts only until a node may have mounted it."""
    offered_to: str = ""
    """The one host that was told that the volume is unused."""
    for_claim: str = ""
    """NAMESPACE/NAME of the claim that it is being made for, until it has its PV."""

    # Only for storage that cannot fence:
    holder: str = ""
    """A node's name."""
    releasing: bool = False
    """The holder may not log in any more, but is not yet known to have stopped writing."""
    locator: str = ""
    details: dict[str, str] = {}


class Site(ABC):
    """One backend's surroundings."""

    has_agents: bool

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
        """Have the node cut off every device that read() does not list. Raise unless it has."""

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
