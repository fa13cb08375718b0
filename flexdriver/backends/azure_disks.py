"""The managed disks, or the snapshots, that one installation has in its resource group."""

import re
from collections.abc import Iterable

from flexdriver.backends.azure_api import Arm, Settings
from flexdriver.backends.azure_models import FAILED, Disk
from flexdriver.backends.base import Context, NewVolume
from flexdriver.backends.cloud import ZONE_LABEL, name_in, number_parameter, owner_tags, zone_for
from flexdriver.errors import BusyError, InputError, RefusedError, UnreachableError
from flexdriver.names import digest
from flexdriver.units import GIB, round_up


class Resources:
    def __init__(self, context: Context, arm: Arm, collection: str) -> None:
        self._context = context
        self._arm = arm
        self._collection = collection

    def id_for(self, name: str) -> str:
        """Azure's names ignore case, take no dots and end at 80 characters, hence the digest."""
        installation = self._context.installation
        readable = re.sub("[^A-Za-z0-9_-]", "-", f"{installation}-{name}")[:67]
        return f"{self._arm.compute}/{self._collection}/{readable}-{digest(f'{installation}/{name}', 12)}"

    def get(self, id: str) -> Disk | None:
        found = self._arm.get(id, Disk)
        return found if found and found.state != "Deleting" else None

    def all(self) -> list[Disk]:
        listed = self._arm.all(self._collection)
        return [each for each in listed if name_in(each.tags, self._context) and each.state != "Deleting"]

    def among(self, ids: Iterable[str]) -> list[Disk]:
        """Return ours among these lower-case ids. One that the list lacks is asked for by itself."""
        listed = {each.id.lower(): each for each in self._arm.all(self._collection)}
        folder = f"{self._arm.compute}/{self._collection}/".lower()
        found = (listed.get(id) or self.get(id) for id in ids if id.startswith(folder))
        return [each for each in found if each and name_in(each.tags, self._context)]

    def make(self, name: str, body: dict[str, object], tags: dict[str, str]) -> Disk:
        """Return the resource once it is usable, making it unless it exists."""
        id = self.id_for(name)
        # A PUT would overwrite what is there.
        found = self._arm.get(id, Disk)
        if found and name_in(found.tags, self._context) != name:
            raise RefusedError(f"{found.name} exists without the tags of {name}; adopt it, or delete it")
        if not found:
            tags = {**tags, **owner_tags(self._context, name)}
            self._put(id, {**body, "location": self._arm.settings.location, "tags": tags})
        return self.when_usable(id, name)

    def when_usable(self, id: str, name: str) -> Disk:
        for _ in self._arm.attempts(self._arm.settings.operation_timeout):
            found = self._arm.get(id, Disk)
            if found and found.state == "Deleting":
                raise BusyError(f"an earlier {name} is still being deleted; try again")
            if found and found.state in FAILED:
                raise RefusedError(
                    f"{name} ({found.name}) is in the state {found.state}; delete it to start again"
                )
            # A disk can be used while it is being filled; a snapshot cannot.
            copied = self._collection == "disks" or (found and found.properties.completion_percent >= 100)
            if found and found.state == "Succeeded" and copied:
                return found
        raise BusyError(f"{name} is still being made; ask again later")

    def delete(self, id: str) -> None:
        self._arm.change("DELETE", id)
        if self.get(id):
            raise UnreachableError(f"Azure accepted the deletion of {id} and still shows it; try again")

    def _put(self, id: str, body: dict[str, object]) -> None:
        try:
            self._arm.change("PUT", id, body)
        except (BusyError, RefusedError):
            remains = self._arm.get(id, Disk)
            if remains and remains.state in FAILED:
                self.delete(id)
            raise


def disk_body(new: NewVolume, settings: Settings) -> dict[str, object]:
    sku = new.parameters.get("skuName", "StandardSSD_LRS")
    size = max(new.size, new.source.size if new.source else 0)
    origin = {"createOption": "Copy", "sourceResourceId": new.source.id} if new.source else None
    key_set = new.parameters.get("diskEncryptionSetID")
    properties = {
        "creationData": origin or {"createOption": "Empty"},
        "diskSizeGB": round_up(size, GIB) // GIB,
        "diskIOPSReadWrite": number_parameter(new, "iops"),
        "diskMBpsReadWrite": number_parameter(new, "throughput"),
        "encryption": key_set and {"diskEncryptionSetId": key_set, "type": "EncryptionAtRestWithCustomerKey"},
    }
    body: dict[str, object] = {
        "sku": {"name": sku},
        "properties": {key: value for key, value in properties.items() if value},
    }
    zone = zone_for(new, settings.zone)
    # A node outside any zone has its fault domain's number in the label.
    if not zone or sku.endswith("_ZRS") or (zone.isdigit() and zone == new.topology.get(ZONE_LABEL)):
        return body
    if not (match := re.fullmatch(f"{settings.location}-([0-9])", zone)):
        raise InputError(f"{zone[:80]!r} is not a zone of {settings.location}, such as {settings.location}-1")
    return {**body, "zones": [match[1]]}
