import pytest

from tests.unit.controller.failover.world import World


@pytest.fixture
def make_world(tmp_path):
    def make(settings=None, **traits):
        world = World(tmp_path, settings, **traits)
        world.add_pod("db", "data")
        world.run(1)
        return world

    return make


@pytest.fixture
def world(make_world):
    """The pod `db` runs on the node `a` with the volume `data`."""
    return make_world()
