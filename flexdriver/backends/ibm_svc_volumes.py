"""Reads of Storage Virtualize's volumes and their mappings."""

from msgspec import Struct, field

from flexdriver.backends.array_names import Disk
from flexdriver.backends.base import Context, Host, Volume
from flexdriver.backends.ibm_svc_api import NO_SUCH_OBJECT, SvcApi, tolerating
from flexdriver.errors import AbsentError


class VolumeRow(Struct):
    name: str
    capacity: int
    uid: str = field(name="vdisk_UID")
    status: str = ""
    mdisk_grp_name: str = ""

    @property
    def disk(self) -> Disk:
        return Disk(self.name, self.uid, self.capacity, self.uid)


class _Mapping(Struct, kw_only=True):
    """One for each I/O group through which a host sees a volume."""

    uid: str = field(name="vdisk_UID")
    lun: int = field(name="SCSI_id")
    io_group: str = field(name="IO_group_id")
    host_cluster_name: str = ""


class VolumeMapping(_Mapping):
    name: str  # the volume's
    host_name: str


class HostMapping(_Mapping):
    name: str  # the host's


class SvcVolumes:
    def __init__(self, api: SvcApi, context: Context) -> None:
        self._api = api
        self._context = context

    def our_rows(self) -> list[VolumeRow]:
        """Return at least this installation's."""
        if self._context.adopted:
            return self._rows()
        return self._rows(filtervalue=f"name=u_{self._context.installation}_*")

    def disks(self, **only: str) -> list[Disk]:
        return [row.disk for row in self._rows(**only)]

    def disk(self, volume: Volume) -> Disk:
        for disk in self.disks(filtervalue=f"vdisk_UID={volume.id}"):
            if disk.id == volume.id:
                return disk
        raise AbsentError(f"the array no longer has the volume {volume.name}")

    def mappings(self, volume: Volume) -> list[VolumeMapping]:
        with tolerating(*NO_SUCH_OBJECT):
            rows = self._api.rows(VolumeMapping, "lsvdiskhostmap", volume.details["label"])
            if all(row.uid == volume.id for row in rows):
                return rows
        # It may only have been renamed.
        return self._api.rows(VolumeMapping, "lsvdiskhostmap", self.disk(volume).label)

    def mappings_to(self, host: Host) -> list[HostMapping]:
        return self._api.rows(HostMapping, "lshostvdiskmap", host.name)

    def all_mappings(self) -> list[HostMapping]:
        return self._api.rows(HostMapping, "lshostvdiskmap")

    def _rows(self, **only: str) -> list[VolumeRow]:
        return [
            row
            for row in self._api.rows(VolumeRow, "lsvdisk", bytes=True, **only)
            if row.status != "deleting"
        ]
