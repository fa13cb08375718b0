"""flexdriver's custom resources. Their fields are a stored format: add to them, never change one."""

from typing import Any

from msgspec import field

from flexdriver.kube.objects import Object, Part
from flexdriver.names import digest

API = "flexdriver.io/v1"


class HeldList(Part, frozen=True):
    """All that a host holds on one backend. The agent cuts off every other device of that backend."""

    token: str
    """New for each list, even if the locators are the same."""
    locators: tuple[str, ...] = ()


class NodeRecordSpec(Part, frozen=True):
    """The controller's half. Each dict is keyed by the backend's name."""

    provider_id: str = field(default="", name="providerID")
    address: str = ""
    hosts: dict[str, str] = {}
    """The storage's id for this machine. No two nodes may have the same."""
    lists: dict[str, HeldList] = {}
    requests: dict[str, dict[str, dict[str, str]]] = {}
    """By a token: a map or an unmap that has been sent to the storage, until its outcome is known."""
    locators: dict[str, dict[str, str]] = {}
    """By PV: the reply to its latest attach, until a list leaves its disk out."""
    logins: dict[str, dict[str, str]] = {}
    """By Locator.disk: a CHAP login, sealed to the agent's public key."""


class Answer(Part, frozen=True):
    token: str = ""
    """The last list that was carried out in full."""
    error: str = ""
    """Why the list after that one has not been. Clear it with null."""


class NodeVolume(Part, frozen=True):
    pv: str
    disk: str = ""
    mounted: bool = False
    dead: bool = False
    """Cut off while it was mounted: whatever uses that mount must be restarted."""


class NodeRecordStatus(Part, frozen=True):
    """The agent's half."""

    version: str = ""
    boot_id: str = field(default="", name="bootID")
    iqns: tuple[str, ...] = ()
    wwpns: tuple[str, ...] = ()
    public_key: str = ""
    answers: dict[str, Answer] = {}
    volumes: dict[str, tuple[NodeVolume, ...]] = {}
    findings: tuple[dict[str, str], ...] = ()
    """What `doctor` would find wrong on the node."""


class NodeRecord(Object, frozen=True):
    """One per node, under the node's name. It outlives the Node."""

    API = API
    PLURAL = "noderecords"

    spec: NodeRecordSpec = field(default_factory=NodeRecordSpec)
    status: NodeRecordStatus = field(default_factory=NodeRecordStatus)

    def unanswered(self, backend: str) -> HeldList | None:
        sent = self.spec.lists.get(backend)
        return sent if sent and sent.token != self.status.answers.get(backend, Answer()).token else None


class VolumeRecord(Object, frozen=True):
    """A volume's note: see control.site.VolumeNote. A node may log in only if `admits` says so."""

    API = API
    PLURAL = "volumerecords"

    spec: dict[str, Any] = {}

    def admits(self, node: str) -> bool:
        return self.spec.get("holder") == node and not self.spec.get("releasing")


def volume_record_name(backend: str, volume: str) -> str:
    """Names that differ only in what Kubernetes forbids in its own must still differ."""
    readable = "".join(letter if letter.isalnum() else "-" for letter in f"{backend}-{volume}".lower())
    return f"{readable[:100]}-{digest(f'{backend}/{volume}', 12)}"


class TaskSpec(Part, frozen=True):
    operation: str = ""
    backend: str = ""
    arguments: str = "{}"
    """JSON."""


class TaskStatus(Part, frozen=True):
    controller: str = ""
    """The master that took it."""
    progress: str = ""
    done: bool = False
    result: bytes = b""
    """JSON, compressed with zlib to stay within an object's size limit."""
    error: str = ""


class Task(Object, frozen=True):
    """An operator's command, carried to the controller, which alone has the storage's credentials."""

    API = API
    PLURAL = "tasks"

    spec: TaskSpec = TaskSpec()
    status: TaskStatus = TaskStatus()
