"""The controller follows its config, but not to one that would orphan attached volumes."""

import pytest

from flexdriver.admin.storage import InspectStorage
from flexdriver.config import load_config
from flexdriver.controller.config_watch import ConfigWatch
from flexdriver.errors import RefusedError, UnreachableError
from tests.unit.controller.failover.objects import DRIVER


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXDRIVER_CONFIG", str(tmp_path / "config.toml"))

    def save(installation="prod", table="array", driver=DRIVER, state_dir=tmp_path, more=""):
        (tmp_path / "config.toml").write_text(
            f'installation = "{installation}"\nstate_dir = "{state_dir}"\n[cluster]\nleader_lease = ""\n'
            f'[backends.{table}]\ntype = "loop"\ndriver = "{driver}"\n{more}'
        )

    return save


@pytest.fixture
def watch(cluster, save):
    save()
    watch = ConfigWatch(cluster.runtime, lambda: cluster.now)
    assert (watch.has_changed(), cluster.runtime.config_findings) == (False, [])
    return watch


def down(run):
    raise UnreachableError("no route to the array")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"installation": "Prod"}, "with the new installation, the storage does not have the attached db"),
        ({"more": 'path = "/other"'}, "with the new backends.array.path, the storage does not have"),
        ({"table": "renamed"}, "[backends.renamed] must be called [backends.array]"),
        ({"driver": "acme/other"}, f"no backend has the driver {DRIVER} any more"),
        ({"state_dir": "/other"}, "state_dir has changed"),
        ({"more": "[[["}, "not valid TOML"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause_until_it_is_put_right(cluster, watch, save, change, cause):
    save(**change)
    assert not watch.has_changed()
    assert cluster.said("a", "ConfigRefused: keeping the last good config")
    (finding,) = cluster.perform(InspectStorage()).findings
    assert cause in finding.message
    save()
    assert (watch.has_changed(), cluster.runtime.config_findings) == (False, [])


def test_the_last_good_config_stays_whatever_is_raised(cluster, watch, monkeypatch):
    monkeypatch.setattr("flexdriver.controller.config_watch.check_config", lambda **_: 1 / 0)
    assert not watch.has_changed()
    assert cluster.said("a", "ZeroDivisionError")


def test_a_harmless_change_needs_no_storage(cluster, watch, save):
    cluster.array.hooks["find"] = down
    save(more='[failover]\nafter = "3s"')
    assert watch.has_changed()


def test_a_late_watch_does_not_hide_what_is_attached(cluster, watch, save):
    cluster.list_attached("a")
    cluster.api.stalled = True
    cluster.list_attached("a", "db")
    save(installation="Prod")
    assert not watch.has_changed()


def test_with_nothing_attached_the_storage_may_change(cluster, watch, save):
    cluster.list_attached("a")
    save(installation="Prod")
    assert watch.has_changed()


def test_a_new_address_of_the_same_storage_is_taken_up_once_it_answers(cluster, watch, save):
    moved = cluster.arrays["prod", "/new"]
    moved.sizes = cluster.array.sizes
    cluster.array.hooks["find"] = moved.hooks["find"] = down
    save(more='path = "/new"')
    assert not watch.has_changed()
    assert cluster.said("a", "no route to the array")
    moved.hooks.clear()
    cluster.now += 30
    assert watch.has_changed()


def test_an_unknown_table_is_a_warning_in_the_cluster(cluster, watch, save):
    save(more="[failvoer]")
    assert not watch.has_changed()
    assert cluster.said("a", "ConfigWarning")
    (finding,) = cluster.perform(InspectStorage()).findings
    assert (finding.level, "did you mean failover" in finding.message) == ("warning", True)


def test_a_controller_that_starts_on_a_renamed_table_keeps_the_records(make_cluster, save):
    cluster = make_cluster(can_fence=False, admits_any_host=True)
    cluster.use("db", "a")
    save(table="renamed")
    cluster.start(load_config())
    watch = ConfigWatch(cluster.runtime)
    watch.restore_names()
    with pytest.raises(RefusedError, match="attached to a"):
        cluster.attach("db", "b")
    assert not watch.has_changed()
    assert cluster.said("a", "must be called [backends.array]")
    save()
    assert watch.has_changed()
