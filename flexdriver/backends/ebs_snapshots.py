"""EBS snapshots: the operator's, and the passing ones that clones are made from."""

from flexdriver.backends.base import Volume
from flexdriver.backends.cloud import SOURCE_TAG
from flexdriver.backends.ebs_api import Ec2, Ec2Error, Ec2Snapshot, tag_list
from flexdriver.backends.ebs_reads import Reads
from flexdriver.deadline import attempts
from flexdriver.errors import BusyError, RefusedError, UnreachableError


class Snapshots:
    def __init__(self, ec2: Ec2) -> None:
        self._ec2 = ec2
        self._settings = ec2.settings
        self._reads = Reads(ec2, Ec2Snapshot)

    def tagged(self, tags: dict[str, str]) -> list[Ec2Snapshot]:
        return sorted(self._reads.tagged(tags), key=lambda each: each.id)

    def take(self, volume: Volume, tags: dict[str, str]) -> Ec2Snapshot:
        """Return the completed snapshot that has these tags, taking it if there is none."""
        existing = self.tagged(tags)
        id = existing[0].id if existing else self._start(volume, tags)
        for _ in attempts(self._settings.timeout, self._settings.poll_interval):
            found = self._reads.get(id)
            if not found:
                raise BusyError(f"the snapshot {id} of {volume.name} has vanished; try again")
            if found.state == "completed":
                return found
            if found.state == "error":
                self.delete(id)
                raise RefusedError(f"EC2 could not take a snapshot of {volume.name}: {found.state_message}")
            progress = found.progress or "0%"
        raise BusyError(f"the snapshot {id} of {volume.name} is {progress} done and goes on; ask again later")

    def delete(self, id: str) -> None:
        try:
            self._ec2.call("DeleteSnapshot", SnapshotId=id)
        except Ec2Error as error:
            if error.code != "InvalidSnapshot.NotFound":
                raise
        self._reads.expect_gone(id)

    def _start(self, volume: Volume, tags: dict[str, str]) -> str:
        all_tags = {**tags, SOURCE_TAG: volume.name}
        try:
            reply = self._ec2.call(
                "CreateSnapshot",
                repeatable=False,  # It takes no client token.
                VolumeId=volume.id,
                TagSpecifications=[{"ResourceType": "snapshot", "Tags": tag_list(all_tags)}],
            )
            if "SnapshotId" not in reply:
                raise UnreachableError("EC2's answer to CreateSnapshot names no snapshot")
            id: str = reply["SnapshotId"]
        except UnreachableError:
            for _ in attempts(self._settings.read_lag, self._settings.poll_interval):
                if found := self.tagged(tags):
                    id = found[0].id
                    break
            else:
                raise
        self._reads.expect_tags(id, all_tags)
        return id
