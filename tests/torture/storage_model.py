"""Storage that can answer wrongly. `maps` is the truth; the backend tells what the API would say."""

from dataclasses import dataclass, field

from flexdriver.backends.base import Holder, Host, Volume
from flexdriver.errors import AbsentError, BusyError, RefusedError, UnreachableError
from tests.unit.control.model import Array, ArrayBackend

INSTALLATION = "prod"
LARGEST = 8 * 2**30


@dataclass
class UnreliableArray(Array):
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

    def find(self, name):
        name = self.array.aliases.get(name, name)
        self._require(name)
        return super().find(name)

    def volumes(self):
        return [
            Volume(name, f"id-{name}", size) for name, size in self.array.sizes.items() if self._lists(name)
        ]

    def alias(self, volume, name):
        self.array.aliases[name] = volume.name

    def grow(self, volume, size):
        if size > LARGEST:
            raise RefusedError("the pool has no room")
        self.array.request("grow", lambda: self.array.sizes.update({volume.name: size}))
        return self.find(volume.name)

    def host(self, node):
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
                raise BusyError(f"{host.name} has not given {volume.name} back")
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
