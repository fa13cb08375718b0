"""Storage Virtualize's volume snapshots, by name: the array reuses their numbers."""

from typing import Any

from msgspec import Struct

from flexdriver.backends.ibm_svc_api import NAME_EXISTS, SvcApi, tolerating
from flexdriver.errors import AbsentError

_NO_SNAPSHOT = "9755"


class SnapshotRow(Struct):
    snapshot_id: str
    snapshot_name: str
    volume_name: str = ""
    state: str = ""


class SvcSnapshots:
    def __init__(self, api: SvcApi) -> None:
        self._api = api

    def rows(self, **only: str) -> list[SnapshotRow]:
        """Leave out removed ones, which the array keeps while a clone is still copying from them."""
        rows = self._api.rows(SnapshotRow, "lsvolumesnapshot", **only)
        return [row for row in rows if "delet" not in row.state]

    def take(self, label: str, volume_label: str, **flags: int) -> None:
        if not self._find(label):
            with tolerating(NAME_EXISTS):
                self._api.run("addsnapshot", name=label, volumes=volume_label, **flags)

    def remove(self, label: str) -> None:
        if row := self._find(label):
            with tolerating(_NO_SNAPSHOT):
                self._api.run("rmsnapshot", snapshotid=row.snapshot_id)

    def clone_flags(self, label: str) -> dict[str, Any]:
        row = self._find(label)
        if not row:
            raise AbsentError(f"the array no longer has the snapshot {label}")
        return {"type": "clone", "fromsnapshotid": row.snapshot_id, "fromsourcevolume": row.volume_name}

    def _find(self, label: str) -> SnapshotRow | None:
        rows = self.rows(filtervalue=f"snapshot_name={label}")
        return next((row for row in rows if row.snapshot_name == label), None)
