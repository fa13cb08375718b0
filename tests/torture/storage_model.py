"""Storage that can answer wrongly. `maps` is the truth; the backend tells what the API would say."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flexdriver.backends.base import Holder, Host, Snapshot, Volume
from flexdriver.errors import AbsentError, BusyError, RefusedError, StillAttachedError, UnreachableError
from flexdriver.locator import Locator
from tests.memory_cluster.storage import Array, ArrayBackend

INSTALLATION = "prod"
LARGEST = 8 * 2**30
COPY_TIME = 8


@dataclass
class Contents:
    start: str
    """What is at its start: "zeros", "noise", "ext4", "xfs", "half ext4" or "half xfs"."""
    has_data: bool = False
    """A pod has written to it. A pod with a raw device writes far from either end, where no sample looks."""
    was_handed_out: bool = False
    """A pod has had it, or it was made for a raw claim. No driver need take it for blank after that."""
    is_beyond_proof: bool = False
    """See DataInvariants.after_restore."""

    @property
    def signature(self):
        """mkfs.xfs writes its superblock first, and mkfs.ext4 last."""
        return {"ext4": "ext4", "xfs": "xfs", "half xfs": "xfs"}.get(self.start)

    def __str__(self):
        return self.start + " and data" * self.has_data


class Copy(NamedTuple):
    source: str
    """An id."""
    contents: Contents
    due: float


@dataclass
class UnreliableArray(Array):
    room: float = LARGEST
    contents: dict = field(default_factory=dict)
    """By the id of a volume or a snapshot."""
    written: set = field(default_factory=set)
    """The names of the volumes to which pods have written."""
    copies: dict = field(default_factory=dict)
    """By name: the volumes that are still being copied, and so cannot be found yet."""
    origins: dict = field(default_factory=dict)
    """By name: the id of what a volume was copied from."""
    copy_time: float = COPY_TIME
    is_thin: bool = True
    """Its devices can say which of their blocks are unused."""

    aliases: dict = field(default_factory=dict)
    unlisted: set = field(default_factory=set)
    """Volumes that its lists leave out, though a question about one of them is answered."""
    hidden: set = field(default_factory=set)
    """Volumes that it denies having. Their maps go on working."""
    renamed: dict = field(default_factory=dict)
    """A host to the name that it now goes by. Its maps go on working."""
    broken: set = field(default_factory=set)
    """Volumes about which no question is ever answered."""
    awaits_guests: bool = False
    """Like a hypervisor, it finishes no unmap while the machine hangs."""

    goes_by_node_names: bool = False
    """Like gluster-block, it cannot tell two machines of one name apart."""
    revokes_nothing: bool = False
    """A login needs a map, but outlives it."""
    stuck_on: set = field(default_factory=set)
    """The hosts for which an unmap has ever been left unfinished."""

    def disk_of(self, name):
        """Return what the volume's device calls itself."""
        return f"naa.{self.id_of(name).removeprefix('id-')}"

    def contents_of(self, name):
        """A volume that was there from the start has been in use."""
        return self.contents.setdefault(self.id_of(name), Contents("ext4", True, True))

    @property
    def is_lying(self):
        return bool(self.unlisted or self.hidden or self.renamed)

    def tell_the_truth(self):
        for lies in self.unlisted, self.hidden, self.renamed:
            lies.clear()


class UnreliableBackend(ArrayBackend):
    def __init__(self, world, config, **traits):
        super().__init__(world.array, config.state_dir, **traits)
        self._world = world
        self._is_ours = config.installation == INSTALLATION
        self._serves_csi = config.serves("csi")

    def find(self, name):
        name = self.array.aliases.get(name, name)
        self._require(name)
        return self._volume(super().find(name).name)

    def volumes(self):
        return [self._volume(name) for name in self.array.sizes if self._lists(name)]

    def create(self, new):
        self._world.invariants.before_creating(new.name, self._is_ours)
        self.array.request("create", lambda: new.name in self.array.sizes or self._make(new))
        return self.find(new.name)

    def delete(self, volume):
        """Judged when the request is sent: a policy may always change while one is on its way."""
        if self._exists(volume) and not self.array.holders(volume.name):
            self._world.invariants.data.before_deleting_volume(volume.name)
        self.array.request("delete", lambda: self._delete(volume))

    def abandon(self, name):
        self.array.copies.pop(name, None)

    def snapshots(self):
        return self.array.request("find", lambda: list(self.array.snapshots.values()) * self._is_ours)

    def create_snapshot(self, volume, name):
        def take():
            if name not in self.array.snapshots:
                id = f"id-{name}.{next(self._world.numbers)}"
                self.array.contents[id] = replace(self.array.contents[volume.id])
                self.array.snapshots[name] = Snapshot(name, id, volume.name, volume.size)
                self._world.log(f"  took {id} of {volume.id}")
            return self.array.snapshots[name]

        self.array.contents_of(volume.name)
        return self.array.request("create", take)

    def delete_snapshot(self, snapshot):
        def delete():
            if self.array.snapshots.get(snapshot.name) == snapshot:
                del self.array.snapshots[snapshot.name], self.array.contents[snapshot.id]
                self._world.log(f"  deleted {snapshot.id}")

        if self.array.snapshots.get(snapshot.name) == snapshot:
            self._world.invariants.data.before_deleting_snapshot(snapshot, self._serves_csi)
        self.array.request("delete", delete)

    def alias(self, volume, name):
        self.array.aliases[name] = volume.name

    def host(self, node):
        if self._world.is_san and not set(node.iqns) - self.array.renamed.keys():
            raise AbsentError(f"no host has an initiator of {node.name}")
        return Host(node.name, node.name, node) if self.array.goes_by_node_names else super().host(node)

    def holders(self, volume):
        self._require(volume.name)
        return self.array.request("holders", lambda: self._holders(volume.name))

    def all_holders(self):
        return self.array.request(
            "holders", lambda: {each.name: self._holders(each.name) for each in self.volumes()}
        )

    def held_by(self, host):
        held = super().held_by(host)
        return {name: held[name] for name in held if self._lists(name) and host.id not in self.array.renamed}

    def map(self, volume, host):
        if host.id in self.array.renamed:
            raise RefusedError(f"there is no host {host.id}")
        super().map(volume, host)

    def unmap(self, volume, host):
        if host.id in self.array.renamed:
            return
        self._world.invariants.before_unmap(volume.name, host.id)
        machine = self._world.machine_of(host)
        if self.array.awaits_guests and machine.state == "frozen":
            self._world.hang()
            if machine.state != "off":
                self.array.stuck_on.add(host.id)
                raise StillAttachedError(f"{host.name} has not given {volume.name} back")
        super().unmap(volume, host)
        if (volume.name, host.id) in self.array.maps:
            self.array.stuck_on.add(host.id)

    def is_off(self, host):
        sees_machines = self.array.awaits_guests or not self.can_fence
        machine = self._world.machine_of(host)
        return self.array.request("is_off", lambda: sees_machines and machine.state == "off")

    def power_off(self, host):
        machine = self._world.machine_of(host)
        self._world.invariants.before_power_off(machine, host.id)
        machine.set_state("off")

    def _volume(self, name):
        return Volume(name, self.array.id_of(name), self.array.sizes[name])

    def _locator(self, name, host):
        given = super()._locator(name, host)
        return Locator.of("iscsi", self.array.disk_of(name), given.size, lun=given.one("lun"), volume=name)

    def _make(self, new):
        """A copy is of the moment at which it was begun, and needs its source until it is whole."""
        array, now = self.array, self._world.now
        contents, origin = Contents("zeros" if self.zeroes_new_volumes else "noise"), None
        if new.source:
            if new.name not in array.copies or array.copies[new.name].source != new.source.id:
                if isinstance(new.source, Volume):
                    array.contents_of(new.source.name)
                taken = replace(array.contents[new.source.id])
                array.copies[new.name] = Copy(new.source.id, taken, now + array.copy_time)
                self._world.log(f"  copying {new.source.id} to {new.name}")
            if now < array.copies[new.name].due:
                raise BusyError(f"{new.name} is still being copied")
            origin, contents, _ = array.copies.pop(new.name)
        owner = self._world.claims.with_uid(new.name.removeprefix("pvc-"))
        contents.was_handed_out |= bool(owner) and owner["spec"]["volumeMode"] == "Block"
        id = array.ids[new.name] = f"id-{new.name}.{next(self._world.numbers)}"
        array.sizes[new.name], array.contents[id], array.origins[new.name] = new.size, contents, origin
        self._world.log(f"  made {id}, which holds {contents}")

    def _exists(self, volume):
        return volume.name in self.array.sizes and self.array.id_of(volume.name) == volume.id

    def _delete(self, volume):
        array, name = self.array, volume.name
        if self._exists(volume):
            if array.holders(name):
                raise RefusedError(f"{name} is mapped")
            del array.sizes[name]
            array.written.discard(name)
            self._world.log(f"  deleted {volume.id}")

    def _holders(self, name):
        shown = (self.array.renamed.get(host, host) for host in self.array.holders(name))
        return [Holder(id, id) for id in shown]

    def _lists(self, name):
        return self._is_ours and name not in self.array.hidden and name not in self.array.unlisted

    def _require(self, name):
        if name in self.array.broken:
            raise UnreachableError(f"no answer about {name}")
        if name in self.array.hidden or not self._is_ours:
            raise AbsentError(f"no volume {name}")
