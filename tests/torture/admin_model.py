"""An admin's commands. Each goes through a real Task, and the world runs while the admin waits for it."""

from types import SimpleNamespace

from flexdriver.admin import tasks
from flexdriver.admin.volumes import CreateSnapshot, CreateVolume, DeleteSnapshot, DeleteVolume
from flexdriver.errors import DriverError
from tests.memory_cluster.api import MemoryApi
from tests.torture.claims_model import SIZE
from tests.torture.seams import SEAMS

_PATIENCE = 4
"""Rounds, after which the admin presses Ctrl-C."""


class Admin:
    current = None

    def __init__(self, world):
        self.world = world
        self._api = MemoryApi(world.store)
        self.meanwhile = None
        """Called each time that the admin looks at a Task, during the next command."""

    def create_volume(self, name, source=None):
        """source is volume/NAME or snapshot/NAME."""
        source_id = source and self._id_of(source)
        data = self.world.invariants.data
        if name not in self.world.array.sizes:
            data.unfinished.add(name)
        if made := self.run(CreateVolume(name, SIZE, source)):
            data.unfinished.discard(name)
            data.announced.add(made.id)
            if source:
                data.after_copy_command(name, source_id)

    def delete_volume(self, name):
        self.world.invariants.data.ordered.add(self._id_of(f"volume/{name}"))
        self.run(DeleteVolume(name))

    def create_snapshot(self, volume, name):
        if made := self.run(CreateSnapshot(volume, name)):
            self.world.invariants.data.announced.add(made.id)

    def delete_snapshot(self, name):
        self.world.invariants.data.ordered.add(self._id_of(f"snapshot/{name}"))
        self.run(DeleteSnapshot(name))

    def run(self, operation):
        """Return its result, or None if it failed."""
        self.world.log(f"  {operation}")
        try:
            with SEAMS.within(Admin, self):
                return tasks.run_in_controller(self._api, operation)
        except DriverError as error:
            self.world.log(f"  the command says: {error}")
            return None
        finally:
            self.meanwhile = None

    def wait(self):
        for _ in range(_PATIENCE):
            if self.meanwhile:
                self.meanwhile()
            self.world.round(1)
            yield

    def _id_of(self, reference):
        array, (kind, _, name) = self.world.array, reference.partition("/")
        if kind == "volume":
            return array.id_of(name) if name in array.sizes else None
        return array.snapshots[name].id if name in array.snapshots else None


SEAMS.put(
    tasks,
    attempts=lambda *_, **__: Admin.current.wait(),
    time=SimpleNamespace(monotonic=lambda: Admin.current.world.now, sleep=lambda seconds: None),
)
