"""Each backend has a driver's name for either front end. The core goes by one: the config's `driver`."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from flexdriver.kube.objects import Node, PersistentVolume, attachment_prefix


class Use(Struct, frozen=True, order=True):
    """One of our volumes as Kubernetes attaches it, through either front end."""

    driver: str
    pv: str
    """The PV's handle."""


class Drivers:
    def __init__(self, csi_names: Mapping[str, str] = {}) -> None:
        """csi_names has each backend's CSI driver, by its `driver`."""
        self._csi_names = csi_names
        self._drivers = {name: driver for driver in csi_names for name in self.names(driver)}
        self._by_prefix = {attachment_prefix(name): driver for name, driver in self._drivers.items()}
        self._prefixes = tuple(self._by_prefix)

    def __contains__(self, name: object) -> bool:
        return name in self._drivers

    def of(self, name: str) -> str:
        """Return the core's name for the driver of a PV or a class. One that is not ours keeps its own."""
        return self._drivers.get(name, name)

    def names(self, driver: str) -> list[str]:
        return [driver, self._csi_names[driver]] if driver in self._csi_names else [driver]

    def use_of(self, pv: PersistentVolume) -> Use:
        return Use(self.of(pv.driver), pv.handle)

    def attachments(self, use: Use) -> list[str]:
        """Return the names that it can have in a Node's lists."""
        return [attachment_prefix(name) + use.pv for name in self.names(use.driver)]

    def uses(self, attachments: Iterable[str]) -> set[Use]:
        """Return those that are ours, among names from a Node's lists."""
        return {
            Use(driver, name.removeprefix(prefix))
            for name in attachments
            for prefix, driver in self._by_prefix.items()
            if name.startswith(prefix)
        }

    def attached_to(self, node: Node) -> set[Use]:
        return self.uses(each.name for each in node.status.volumes_attached)

    def listed_in(self, node: Node) -> set[Use]:
        """Return what is in either of the Node's lists."""
        return self.attached_to(node) | self.uses(node.status.volumes_in_use)

    def any_listed_in(self, node: Node) -> bool:
        """The same as bool(listed_in(node)), and quick enough to ask of every node all the time."""
        return any(name.startswith(self._prefixes) for name in node.status.volumes_in_use) or any(
            each.name.startswith(self._prefixes) for each in node.status.volumes_attached
        )
