"""The controller's seam to a front end.

A front end is given an Attacher for each driver, which offers attach, detach and is_attached. In return it
tells Kubernetes what the controller has done of its own accord.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from msgspec import Struct

from flexdriver.control.attacher import Attacher
from flexdriver.kube.api import Api
from flexdriver.locator import Locator


class Use(Struct, frozen=True, order=True):
    """One of our volumes, as Kubernetes knows it."""

    driver: str
    pv: str

    @property
    def attachment(self) -> str:
        """Its name in a Node's status."""
        return f"{self.driver}/{self.pv}"


class FrontEnd(ABC):
    @abstractmethod
    def open(self, attachers: Mapping[str, Attacher], synced: threading.Event) -> None:
        """Prepare to serve these drivers. Until synced is set, every request must be refused."""

    @abstractmethod
    def listen(self) -> None:
        """Begin or go on taking requests. It is called twice a second."""

    @abstractmethod
    def why_not_ready(self) -> str: ...

    @abstractmethod
    def close(self, seconds: float) -> None:
        """Take no more requests, and give those in progress some time to end."""

    @abstractmethod
    def release(self, api: Api, node: str, uid: str, uses: Collection[Use]) -> None:
        """Let Kubernetes attach fenced volumes elsewhere. Raise if the Node no longer has that UID."""

    @abstractmethod
    def report_attached(self, api: Api, node: str, use: Use, locator: Locator) -> None:
        """Tell Kubernetes of an attachment that it asked for and has lost track of."""

    @abstractmethod
    def volume_source(self, driver: str, fs_type: str, options: dict[str, str]) -> dict[str, object]:
        """Return the part of a new PV's spec that leads to this front end."""
