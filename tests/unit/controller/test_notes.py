import pytest

from flexdriver.admin.standalone import Standalone
from flexdriver.backends.base import NewVolume
from flexdriver.control.attacher import Attacher
from flexdriver.control.volumes import Volumes
from flexdriver.controller.note_keeper import NoteKeeper
from flexdriver.errors import DriverError
from flexdriver.kube.objects import Pod
from flexdriver.locator import Locator
from flexdriver.notes import VolumeNote, volume_record_name
from flexdriver.testing import options
from tests.unit.control.model import ArrayBackend
from tests.unit.controller.failover import objects

KEY = volume_record_name("array", "new")


@pytest.fixture
def offered(make_cluster):
    cluster = make_cluster()
    cluster.keeper = NoteKeeper(cluster.runtime)
    Volumes(cluster.attacher).create(NewVolume("new", 100))
    cluster.add_pv("new")
    assert cluster.attach("new", "a").unused
    return cluster


def moves_as_unused(cluster):
    cluster.keeper.reconcile(KEY)
    cluster.attacher.detach("new", "a")
    return cluster.attach("new", "b").unused


def test_a_new_volume_that_moves_before_its_first_mount_may_still_be_formatted(offered):
    offered.api.put(Pod, objects.pod("db", "new", phase="Pending"))
    offered.report("a", "new", mounted=False)
    assert moves_as_unused(offered)


def test_one_that_an_agent_has_reported_mounted_may_not(offered):
    offered.report("a", "new")
    offered.report("a")
    assert not moves_as_unused(offered)


@pytest.mark.parametrize("phase", ["Running", "Succeeded"])
def test_nor_one_whose_pod_has_run(offered, phase):
    offered.api.put(Pod, objects.pod("db", "new", phase=phase))
    offered.api.remove(Pod, "ns/db")
    assert not moves_as_unused(offered)


def test_nor_one_that_an_earlier_release_offered_and_did_not_watch(offered):
    offered.api.store.patch("volumerecords", KEY, {"spec": {"awaitsMount": None}})
    assert not moves_as_unused(offered)


def test_a_holder_from_an_earlier_release_is_tied_to_the_machine_that_has_the_mount(make_cluster):
    cluster = make_cluster(can_fence=False, admits_any_host=True)
    cluster.use("new", "a")
    cluster.api.store.patch("volumerecords", KEY, {"spec": {"machine": None, "generation": None}})
    NoteKeeper(cluster.runtime).reconcile(KEY)
    assert cluster.attacher.ports.note("new").machine == ("a", "key-a")


@pytest.mark.parametrize(
    ("note", "generation", "is_taken"),
    [
        ({"holder": "a", "generation": 3}, 3, False),
        ({"holder": "a", "generation": 3, "releasing": True}, 3, True),
        ({"generation": 4}, 3, True),
        ({"holder": "b", "generation": 5}, 3, True),
        ({"holder": "a", "generation": 1, "releasing": True}, 3, False),
        ({"holder": "b", "generation": 1}, 3, False),
        ({}, 3, False),
        ({"holder": "a", "releasing": True}, 0, True),
        ({"holder": "b"}, 0, True),
        ({}, 0, False),
    ],
)
def test_a_note_ends_only_an_attachment_that_it_knows_of(note, generation, is_taken):
    locator = Locator.of("iscsi", "naa.1", 1, generation=[generation] * bool(generation))
    assert VolumeNote("array", "db", **note).has_taken_from("a", locator) == is_taken


def test_a_damaged_note_is_named_and_holds_up_no_other_volume(array, tmp_path):
    backend = ArrayBackend(array, tmp_path, can_fence=False, admits_any_host=True)
    attacher = Attacher(backend, Standalone(backend, node_is_clean=True))
    attacher.attach(options("db"), "a")
    (path,) = tmp_path.rglob("db.json")
    path.write_text("")
    with pytest.raises(DriverError, match=r"db\.json is damaged .* delete the file"):
        attacher.attach(options("db"), "b")
    attacher.attach(options("logs"), "a")
    assert list(attacher.storage.all_holders()) == ["logs"]


def test_so_is_a_damaged_record(make_cluster):
    cluster = make_cluster(can_fence=False, admits_any_host=True)
    cluster.use("new", "a")
    cluster.api.store.patch("volumerecords", KEY, {"spec": {"releasing": "perhaps"}})
    with pytest.raises(DriverError, match=f"kubectl edit volumerecord {KEY}"):
        cluster.attacher.detach("new", "a")
    cluster.use("logs", "a")
