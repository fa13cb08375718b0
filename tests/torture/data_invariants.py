"""What must hold over a volume's life: nothing that a pod wrote is formatted, nothing wanted is deleted."""

from tests.memory_cluster.store import is_deleted
from tests.memory_cluster.volume_controller import CONTENTS, PVS
from tests.torture.claims_model import BEING_DELETED, source_of
from tests.torture.kubernetes_model import claim_of, handle_of, source_in
from tests.torture.violation import require


class DataInvariants:
    def __init__(self, world):
        self._world = world
        self.ordered = set()
        """The ids of the volumes and snapshots that an admin has told flexdriver to delete."""
        self.announced = set()
        """The ids of those that a PV has named, or that a command has reported as made."""
        self.unfinished = set()
        """The names of the volumes whose `volume create` has begun and has not succeeded."""
        self.was_restored = False
        """Then etcd may have forgotten that a claim ever had a PV."""

    def before_format(self, volume, contents):
        require(
            not contents.has_data or contents.is_beyond_proof, f"what a pod wrote to {volume} was formatted"
        )

    def after_restore(self):
        """A known limit: etcd is back at a time before a volume's first raw use, and no node has it.

        Then only the device can contradict its record. It cannot if new volumes hold noise. If they are
        zeros and it has no map of its unused blocks, it could only by a full read before every first mount.
        """
        world, array = self._world, self._world.array
        self.was_restored = True
        for record in world.store.all("volumerecords").values():
            name = record["spec"]["volume"]
            if record["spec"].get("origin") == "empty" and name in array.sizes:
                contents = array.contents_of(name)
                is_raw = contents.was_handed_out and contents.start not in ("ext4", "xfs")
                can_show = contents.start == "zeros" and array.is_thin
                is_reported = any(each.is_reachable and each.has_mounted(name) for each in world.all_machines)
                contents.is_beyond_proof |= is_raw and not (can_show or is_reported)

    def before_deleting_volume(self, name):
        world, array = self._world, self._world.array
        self._require_no_copy(name, array.id_of(name))
        pvs = [pv for pv in world.store.all(PVS).values() if world.volume_of(handle_of(pv)) == name]
        for pv in pvs:
            pv_name, policy = pv["metadata"]["name"], pv["spec"].get("persistentVolumeReclaimPolicy")
            owner = pv["spec"].get("claimRef")
            require(
                owner and not world.claims.with_uid(owner["uid"]),
                f"{name} was deleted while the PV {pv_name} had it",
            )
            require(policy == "Delete", f"{name} was deleted, though the PV {pv_name} retains it")
        if not (pvs or array.id_of(name) in self.ordered or self._can_be_made_again(name)):
            is_abandoned = name.startswith("pvc-") and not self._is_wanted(name)
            is_unused = self.was_restored or name not in array.written
            require(is_abandoned and is_unused, f"{name} was deleted, and nobody had asked for that")

    def before_deleting_snapshot(self, snapshot, serves_csi):
        name = snapshot.name
        self._require_no_copy(name, snapshot.id)
        if snapshot.id in self.ordered and not serves_csi:
            return  # A known limit: such a controller has no right to read the contents.
        contents = [each for each in self._world.store.all(CONTENTS).values() if _snapshot_of(each) == name]
        is_ready = any(each.get("status", {}).get("readyToUse") for each in contents)
        if not (is_ready or snapshot.id in self.announced) and snapshot.volume in self._world.array.sizes:
            return  # Nobody has been given it yet, and it can be taken again.
        for content in contents:
            is_ending = is_deleted(content) and BEING_DELETED in content["metadata"].get("annotations", {})
            require(
                is_ending and content["spec"]["deletionPolicy"] == "Delete",
                f"{name} was deleted while {content['metadata']['name']} stood for it",
            )
        require(contents or snapshot.id in self.ordered, f"{name} was deleted, and nobody had asked for that")

    def after_copy_command(self, name, source_id):
        origin = self._world.array.origins.get(name)
        require(origin == source_id, f"{name} was called a copy of {source_id}, and is one of {origin}")

    def _can_be_made_again(self, name):
        """Say whether it is a copy that nobody has been given yet, of a source that is still there."""
        array = self._world.array
        sources = {*map(array.id_of, array.sizes), *(each.id for each in array.snapshots.values())}
        return array.id_of(name) not in self.announced and array.origins.get(name) in sources

    def _require_no_copy(self, name, id):
        for copy, unfinished in self._world.array.copies.items():
            is_wanted = unfinished.source == id and self._is_wanted(copy)
            require(not is_wanted, f"{name} was deleted while it was being copied to {copy}")

    def _is_wanted(self, volume):
        """Say whether a claim waits for a volume of this name."""
        claim = self._world.claims.with_uid(volume.removeprefix("pvc-"))
        return bool(claim) and not is_deleted(claim)

    # Once the faults stop, every claim that can be served is, and every deletion ends

    def troubles(self):
        claims = self._world.claims
        found = [
            f"the claim {name} {why}" for name, claim in claims.all().items() if (why := self._wait(claim))
        ]
        for name, pv in claims.pvs().items():
            is_released = pv.get("status", {}).get("phase") == "Released"
            is_doomed = is_deleted(pv) or pv["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            is_provisioned = "pv.kubernetes.io/provisioned-by" in pv["metadata"].get("annotations", {})
            if is_released and is_doomed and is_provisioned and not self._is_shared(pv):
                found.append(f"the PV {name} is not deleted")
        return found

    def _wait(self, claim):
        world, name = self._world, claim["metadata"]["name"]
        if is_deleted(claim):
            return "is not deleted"
        if claim["status"]["phase"] != "Bound":
            return "is not bound" if self._can_be_made(claim) else ""
        pods = [pod for pod in world.kubernetes.pods().values() if claim_of(pod) == name]
        source = source_in(world.claims.pv_of(name))
        if pods and source.volume in world.array.sizes and self._can_be_mounted(source):
            machine = world.machines[pods[0]["spec"]["nodeName"]]
            if not machine.has_mounted(source.volume):
                return f"is not mounted on {machine.name}, and holds {world.array.contents_of(source.volume)}"
        return ""

    def _can_be_made(self, claim):
        world = self._world
        source, mode = source_of(claim), claim["spec"]["volumeMode"]
        if source and self.was_restored:  # Its source may be one that only the restored etcd still has.
            return False
        volume = f"pvc-{claim['metadata']['uid']}"
        if (pv := world.claims.pvs().get(volume)) and is_deleted(pv):  # Kubernetes binds no deleted PV.
            return False
        if volume in world.array.copies:
            return True
        match source:
            case "PersistentVolumeClaim", name:
                pv = world.claims.pv_of(name)
                return pv and handle_of(pv) in world.array.sizes and pv["spec"]["volumeMode"] == mode
            case "VolumeSnapshot", name:
                snapshot = world.claims.snapshots().get(name)
                is_there = snapshot and not is_deleted(snapshot) and world.claims.is_ready(name)
                return is_there and snapshot["spec"]["volumeMode"] == mode
        return "volumeName" not in claim["spec"]

    def _can_be_mounted(self, source):
        contents = self._world.array.contents_of(source.volume)
        if source.is_block or contents.start == source.fs_type:
            return True
        # Only its record can tell noise or half a file system from data. A restore may have lost that, and so
        # may a deletion while the storage hid the volume.
        may_lack_record = self.was_restored or self._world.array.id_of(source.volume) in self.ordered
        is_in_doubt = may_lack_record or source.volume in self.unfinished
        return not (contents.was_handed_out or contents.start in ("ext4", "xfs") or is_in_doubt)

    def _is_shared(self, pv):
        return sum(handle_of(each) == handle_of(pv) for each in self._world.claims.pvs().values()) > 1


def _snapshot_of(content):
    return (
        content.get("status", {}).get("snapshotHandle") or f"vs-{content['spec']['volumeSnapshotRef']['uid']}"
    )
