"""Storage and nodes in memory. The storage is as lax as the worst real one: it admits a second host."""

import threading
from dataclasses import dataclass, field

from msgspec import Struct

from flexdriver.admin.standalone import Standalone
from flexdriver.backends.base import Access, Backend, Context, Holder, Host, Node, Volume
from flexdriver.errors import AbsentError, BusyError
from flexdriver.locator import Locator
from flexdriver.notes import VolumeNote


@dataclass
class Array:
    sizes: dict = field(default_factory=dict)
    maps: dict = field(default_factory=dict)
    """(volume, host) to its LUN: the lowest that is free, so that numbers are reused at once."""
    hooks: dict = field(default_factory=dict)
    """A method's name to a function that is called with what would carry the request out."""
    lock: threading.RLock = field(default_factory=threading.RLock)

    def request(self, name, carry_out):
        def locked():
            with self.lock:
                return carry_out()

        return self.hooks.get(name, lambda run: run())(locked)

    def map(self, volume, host):
        taken = {lun for (_, owner), lun in self.maps.items() if owner == host}
        self.maps.setdefault((volume, host), min(set(range(len(taken) + 1)) - taken))

    def holders(self, volume):
        return sorted(host for name, host in self.maps if name == volume)

    def at(self, host, lun):
        return next((name for (name, owner), at in self.maps.items() if (owner, at) == (host, lun)), None)


class ArrayBackend(Backend):
    Settings = Struct
    chap = None

    def __init__(self, array, state_dir, **traits):
        super().__init__(Context("array", "one", state_dir, None), None)
        self.array = array
        vars(self).update(traits)

    def find(self, name):
        def read():
            if name not in self.array.sizes:
                raise AbsentError(f"no volume {name}")
            return Volume(name, f"id-{name}", self.array.sizes[name])

        return self.array.request("find", read)

    def volumes(self):
        return [self.find(name) for name in list(self.array.sizes)]

    def create(self, new):
        self.array.request("create", lambda: self.array.sizes.setdefault(new.name, new.size))
        return self.find(new.name)

    def delete(self, volume):
        self.array.request("delete", lambda: self.array.sizes.pop(volume.name, None))

    def adopt(self, reference, name):
        self.array.sizes[name] = self.array.sizes.pop(reference)
        return self.find(name)

    def host(self, node):
        return Host(node.iqns[0] if node.iqns else node.name, node.name, node)

    def holders(self, volume):
        return self.array.request(
            "holders", lambda: [Holder(id, id) for id in self.array.holders(volume.name)]
        )

    def held_by(self, host):
        def read():
            return {name: self._locator(name, host) for name, owner in self.array.maps if owner == host.id}

        return self.array.request("held_by", read)

    def map(self, volume, host):
        self.array.request("map", lambda: self.array.map(volume.name, host.id))

    def unmap(self, volume, host):
        self.array.request("unmap", lambda: self.array.maps.pop((volume.name, host.id), None))

    def access(self, volume, host):
        return self.array.request("access", lambda: Access(self._locator(volume.name, host), self.chap))

    def _locator(self, name, host):
        if not self.admits_any_host and (name, host.id) not in self.array.maps:
            raise BusyError(f"{name} is not mapped to {host.name}")
        lun = self.array.maps.get((name, host.id), 0)
        return Locator.of("iscsi", f"naa.{name}", self.array.sizes[name], lun=lun)


class MemoryPorts(Standalone):
    """Each node has a set of disks, which a list cuts down at once unless the node is silent."""

    has_agents = True

    def __init__(self, state_dir):
        super().__init__(ArrayBackend(None, state_dir, stale_devices_revive=False))
        self.disks = {}
        self.silent = set()
        self.lists = []
        self.pending = {}
        self.saved = {}
        self.logins = {}

    def later(self, job):
        threading.Thread(target=job, daemon=True).start()

    def node(self, name):
        return Node(name)

    def clean(self, node, read):
        self.pending[node] = {locator.disk for locator in read()}
        self.lists.append(node)
        if node in self.silent:
            raise BusyError(f"the agent on {node} has not answered")
        self.answer(node)

    def answer(self, node):
        if node in self.pending:
            self.disks[node] = self.disks.get(node, set()) & self.pending.pop(node)

    def announce(self, node, read):
        self.pending[node] = {locator.disk for locator in read()}

    def pending_list_omits(self, node, locator):
        return locator.disk not in self.pending.get(node, {locator.disk})

    def hand_over(self, node, pv, access):
        self.disks.setdefault(node, set()).add(access.locator.disk)

    def note(self, name):
        return self.saved.get(name)

    def notes(self):
        return list(self.saved.values())

    def change_note(self, name, change):
        self.saved[name] = change(self.saved.get(name) or VolumeNote(self.backend, name))

    def forget(self, name):
        self.saved.pop(name, None)

    def keep_login(self, name, chap):
        self.logins[name] = chap

    def kept_login(self, name):
        return self.logins.get(name)
