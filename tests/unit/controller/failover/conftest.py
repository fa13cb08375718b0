import msgspec
import pytest
from click.testing import CliRunner

from flexdriver.cli import cli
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
def world(make_world, request):
    """The pod `db` runs on the node `a` with the volume `data`."""
    return make_world(**getattr(request, "param", {}))


@pytest.fixture
def run(world, monkeypatch):
    def perform(operation, doing=""):
        return world.perform(msgspec.json.decode(msgspec.json.encode(operation), type=type(operation)))

    for module in "fence", "failover":
        monkeypatch.setattr(f"flexdriver.cli.{module}.perform", perform)
    monkeypatch.setattr("flexdriver.cli.failover.cluster_api", lambda: world.api)
    return lambda *arguments, **options: CliRunner().invoke(cli, arguments, catch_exceptions=False, **options)
