"""Short stories of a volume's life in the model. Each is sound, and is not once its guard is taken out."""

import pytest
from msgspec.structs import replace

from flexdriver.controller import config_watch
from flexdriver.controller.failover.fences.backend_fence import BackendFence
from flexdriver.controller.failover.forecast.control_plane import ControlPlane
from flexdriver.controller.failover.forecast.pods import _Forecaster
from flexdriver.controller.memory import ClusterMemory
from flexdriver.controller.provisioning import sources
from flexdriver.controller.provisioning.reclaimer import Reclaimer
from flexdriver.controller.tasks import TaskRunner
from flexdriver.core import copies, volumes
from flexdriver.csi.snapshots import SnapshotReconciler
from flexdriver.kube.config_store import ConfigStore
from flexdriver.node import first_use
from flexdriver.volume_record import Contents
from tests.memory_cluster.objects import CSI_DRIVER, DRIVER
from tests.torture.promise_run import promised_claims, require_moves
from tests.torture.random_run import CONFIG_CHANGES
from tests.torture.violation import Violation, require
from tests.torture.world import CSI_ALONE, MASTERS, ON_A_SAN, WITH_CSI, World

pytestmark = pytest.mark.usefixtures("quiet")


def new_world(**traits):
    return World("abc", WITH_CSI, volumes=1, **traits)


def run(world, rounds, node="b"):
    for _ in range(rounds):
        world.round(4, node)


def settle(world, node="b"):
    for _ in range(40):
        run(world, 1, node)
        if not world.invariants.troubles():
            break
    run(world, 2, node)
    require(not world.invariants.troubles(), f"stuck: {world.invariants.troubles()}")


def used_claim(world, name="c0", storage_class="csi", mode="Filesystem"):
    """Return the volume of a new claim, once its pod has written to it."""
    world.claims.create(name, storage_class, mode)
    settle(world)
    volume = world.claims.volume_of(name)
    assert world.array.contents_of(volume).has_data
    return volume


def give_file_system_pv(world, claim, volume):
    """Replace a claim and its retained PV with a pair that asks for a file system, on another node."""
    pv = world.claims.pv_of(claim)["metadata"]["name"]
    world.claims.delete(claim)
    world.claims.delete_pv(pv)
    run(world, 5)
    world.claims.create_with_pv(claim, volume, "Filesystem", "ext4", CSI_DRIVER)
    run(world, 6, "c")
    assert volume in world.kubernetes.attached("c")


# Rule 16


def a_retained_raw_volume_gets_a_file_system_pv(world):
    give_file_system_pv(world, "c0", used_claim(world, "c0", "csi-retain", "Block"))


def a_blank_volume_is_used_raw_and_then_gets_a_file_system_pv(world):
    world.admin.create_volume("spare0")
    world.claims.create_with_pv("c0", "spare0", "Block")
    settle(world)
    give_file_system_pv(world, "c0", "spare0")


def a_blank_volume_is_used_raw_while_no_controller_runs(world):
    world.admin.create_volume("spare0")
    world.claims.create_with_pv("c0", "spare0", "Block")
    world.machines["b"].set_state("no kubelet")
    run(world, 4)
    assert "spare0" in world.kubernetes.attached("b")
    for master in MASTERS:
        world.take_down_controller(master)
    world.machines["b"].set_state("up")
    run(world, 2)
    world.claims.scale("c0", pod=False)
    run(world, 2)
    for master in MASTERS:
        world.start_controller(master)
    give_file_system_pv(world, "c0", "spare0")


def a_restore_forgets_the_raw_use_of_a_thin_volume(world):
    world.admin.create_volume("spare0")
    backup = world.store.back_up()
    world.claims.create_with_pv("c0", "spare0", "Block")
    settle(world)
    world.claims.delete("c0")
    run(world, 4)
    world.restore_etcd(backup)
    assert world.array.contents_of("spare0").is_beyond_proof != world.traits["zeroes_new_volumes"]
    world.claims.create_with_pv("c0", "spare0", "Filesystem")
    run(world, 4, "c")
    assert "spare0" in world.kubernetes.attached("c")


def a_blank_volume_is_deleted_while_the_storage_hides_it(world):
    """Its record goes, so it is formatted afterwards only if it reads as zeros."""
    world.admin.create_volume("spare0")
    world.array.hidden.add("spare0")
    world.admin.delete_volume("spare0")
    world.array.hidden.clear()
    world.claims.create_with_pv("c0", "spare0", "Filesystem")
    settle(world)
    run(world, 6)
    assert world.array.contents_of("spare0").has_data == world.traits["zeroes_new_volumes"]


def a_node_dies_in_mkfs(world, storage_class="csi"):
    world.machines["b"].dies_in_mkfs = True
    volume = used_claim(world, "c0", storage_class)
    assert world.machines["b"].state == "off"
    assert world.array.holders(volume) in (["a"], ["c"])


def a_node_dies_in_mkfs_under_flexvolume(world):
    a_node_dies_in_mkfs(world, "flex")


def a_claim_that_was_never_mounted_is_cloned(world):
    world.claims.create("c0", pod=False)
    settle(world)
    world.claims.clone("c1", "c0")
    settle(world)
    assert world.array.contents_of(world.claims.volume_of("c1")).start == "xfs"


def a_blank_claim_gets_its_first_pod_during_its_clone(world):
    world.claims.create("c0", pod=False)
    settle(world)
    world.array.copy_time = 20
    world.claims.clone("c1", "c0")
    run(world, 2)
    assert world.array.copies
    world.claims.scale("c0", pod=True)
    settle(world)
    assert world.invariants.is_served("c1")


# Rule 17


def a_claim_is_deleted_during_its_clone(world):
    source = used_claim(world)
    world.array.copy_time = 40
    world.claims.clone("c1", "c0", pod=False)
    run(world, 2)
    assert world.array.copies
    world.claims.delete("c0")
    settle(world)
    assert world.array.contents_of(world.claims.volume_of("c1")).has_data
    assert source not in world.array.sizes


def a_source_is_deleted_that_an_unfit_claim_names(world):
    source = used_claim(world)
    world.claims.create("c1", "csi", "Block", dataSource={"kind": "PersistentVolumeClaim", "name": "c0"})
    world.claims.clone("c2", "c0", pod=False)
    run(world, 2)
    world.claims.delete("c0")
    settle(world)
    assert source not in world.array.sizes


def a_detach_outlasts_its_pv_and_the_other_front_end_has_the_volume(world, old="csi-retain", driver=DRIVER):
    volume = used_claim(world, "c0", old)
    world.invariants.spares_pods = True
    world.claims.delete("c0")
    world.claims.delete_pv(volume)
    for number in range(10):
        world.faults["unmap"] = 0, "throttled"
        run(world, 1)
        if number == 4:
            world.claims.create_with_pv(
                "c1", volume, "Filesystem", world.array.contents_of(volume).start, driver
            )
    assert world.invariants.is_served("c1")
    world.faults.clear()
    settle(world)
    assert world.invariants.is_served("c1")


def a_flexvolume_detach_outlasts_its_pv_and_csi_has_the_volume(world):
    a_detach_outlasts_its_pv_and_the_other_front_end_has_the_volume(world, "flex-retain", CSI_DRIVER)


def a_policy_becomes_retain_while_the_storage_is_slow(world):
    volume = used_claim(world)
    world.claims.scale("c0", pod=False)
    run(world, 4)
    world.claims.delete("c0")
    for _ in range(2):
        world.run_control_plane()
    world.during_hang.append(lambda: world.claims.set_policy(volume, "Retain"))
    world.faults["holders"] = 0, "slow"
    settle(world)
    assert volume in world.array.sizes


def a_restore_brings_back_the_deletion_of_a_name_that_is_in_use_again(world):
    backups = []
    world.admin.create_volume("spare0")
    world.admin.meanwhile = lambda: backups.append(world.store.back_up())
    world.admin.delete_volume("spare0")
    assert "spare0" not in world.array.sizes
    world.admin.create_volume("spare0")
    for backup in backups:
        world.restore_etcd(backup)
        run(world, 1)
    assert "spare0" in world.array.sizes


def a_snapshot_of_a_volume_snapshot_is_deleted_by_a_command(world):
    used_claim(world)
    world.claims.take_snapshot("s0", "c0")
    run(world, 2)
    (name,) = world.array.snapshots
    world.admin.delete_snapshot(name)
    assert name in world.array.snapshots


def a_copy_is_asked_for_again_from_another_source(world):
    world.array.copy_time = 0
    for source in "v0", used_claim(world):
        world.admin.create_volume("spare0", f"volume/{source}")
    assert world.array.origins["spare0"] == "id-v0"


# Rule 18


def a_wrong_config_is_followed_by_new_pods(world, mistake="another installation"):
    world.propose(replace(world.config, **CONFIG_CHANGES[mistake]))
    run(world, 1)
    world.restart_controllers(new_pods=True)
    used_claim(world)
    world.machines["a"].set_state("off")
    require_moves(world, ["v0"], "a")


def a_config_that_cannot_be_read_is_followed_by_new_pods(world):
    a_wrong_config_is_followed_by_new_pods(world, "a duration with no unit")


def a_renamed_table_is_followed_by_new_pods(world):
    a_wrong_config_is_followed_by_new_pods(world, "a renamed table")


def a_node_is_down_when_the_controllers_pods_are_replaced(world):
    run(world, 2)
    world.machines["a"].set_state("off")
    world.restart_controllers(new_pods=True)
    require_moves(world, ["v0"], "a")


# Rule 19


def the_busy_node_dies(expected, prepare=lambda world: None, config=CSI_ALONE, **shape):
    """expected is whether `failover check` has promised that its pod moves."""
    world = World("abc", replace(config, backends=ON_A_SAN), volumes=1, **shape)
    prepare(world)
    run(world, 4, "a")
    promised = promised_claims(world).get("a", [])
    world.machines["a"].set_state("off")
    require_moves(world, promised, "a")
    assert promised == ["v0"] * expected


def a_node_dies_with_the_acting_controller(_):
    for config in CSI_ALONE, WITH_CSI:
        the_busy_node_dies(True, config=config, masters=("a", "b"))


def a_node_dies_with_the_only_controller(_):
    the_busy_node_dies(False, masters=("a",))


def a_node_dies_while_the_standby_is_pending(_):
    the_busy_node_dies(False, lambda world: world.take_down_controller("b"), masters=("a", "b"))


def a_node_dies_and_no_other_has_an_initiator(_):
    def lose_initiators(world):
        world.machines["b"].iqn = world.machines["c"].iqn = ""

    the_busy_node_dies(False, lose_initiators)


def a_node_dies_whose_host_was_renamed(_):
    the_busy_node_dies(False, lambda world: world.array.renamed.update({"iqn.a": "other"}))


def a_node_dies_and_the_others_would_get_no_map(_):
    def spoil_the_others(world):
        for node in "bc":
            world.claims.create(node)
            run(world, 5, node)
        world.machines["b"].iqn += "-new"
        world.array.hidden.add(world.claims.volume_of("c"))

    the_busy_node_dies(False, spoil_the_others)


STORIES = [story for name, story in list(globals().items()) if name.startswith("a_")]
ABOUT_FORMATTING = STORIES[: STORIES.index(a_claim_is_deleted_during_its_clone)]


@pytest.mark.parametrize("story", STORIES)
def test_no_invariant_is_broken_when(story):
    story(new_world(zeroes_new_volumes=True))


@pytest.mark.parametrize("story", ABOUT_FORMATTING)
def test_no_invariant_is_broken_on_volumes_that_begin_with_noise_when(story):
    story(new_world(zeroes_new_volumes=False))


def _returns(value):
    return lambda *_, **__: value


def _start_on_the_proposal(setup):
    return ConfigStore(setup.api, setup.namespace).proposal()


def _use_without_a_record(file, state, format):
    return file.write(state, formatting=False, used=True)


# A story; the fault that it ends in; and the guards without which it does, with what takes their place.
GUARDS = {
    "rule 16: reading every byte": (
        a_retained_raw_volume_gets_a_file_system_pv,
        "was formatted",
        [(first_use, "_require_zeros", _returns(None))],
    ),
    "rule 16: the record before the first write": (
        a_blank_volume_is_used_raw_while_no_controller_runs,
        "was formatted",
        [(first_use, "record_use", _use_without_a_record)],
    ),
    "rule 16: any node may repeat mkfs": (
        a_node_dies_in_mkfs,
        "stuck.*holds half xfs",
        [(first_use, "_is_unfinished", lambda state: state.formatting)],
    ),
    "rule 16: a copy of a blank volume is blank": (
        a_claim_that_was_never_mounted_is_cloned,
        "stuck.*holds noise",
        [(copies, "contents_of_copy", _returns(Contents()))],
    ),
    "rule 17: a source stays": (
        a_claim_is_deleted_during_its_clone,
        "while it was being copied",
        [(sources, "keep", _returns(None)), (volumes.Volumes, "_end_copies", _returns(None))],
    ),
    "rule 17: a last look at the PV": (
        a_policy_becomes_retain_while_the_storage_is_slow,
        "retains it",
        [(Reclaimer, "_require_unwanted", _returns(None))],
    ),
    "rule 17: the very object": (
        a_restore_brings_back_the_deletion_of_a_name_that_is_in_use_again,
        "nobody had asked",
        [(volumes, "require_id", _returns(None)), (TaskRunner, "_is_new", _returns(True))],
    ),
    "rule 17: what refers to a snapshot": (
        a_snapshot_of_a_volume_snapshot_is_deleted_by_a_command,
        "stood for it",
        [(SnapshotReconciler, "require_unused", _returns(None))],
    ),
    "rule 17: the same source": (
        a_copy_is_asked_for_again_from_another_source,
        "was called a copy",
        [(volumes, "_require_same_request", _returns(None))],
    ),
    "rule 18: the config in force": (
        a_wrong_config_is_followed_by_new_pods,
        "orphans",
        [(config_watch, "config_in_force", _start_on_the_proposal)],
    ),
    "rule 18: a new pod starts": (
        a_config_that_cannot_be_read_is_followed_by_new_pods,
        "does not start",
        [(config_watch, "config_in_force", _start_on_the_proposal)],
    ),
    "rule 18: a pod's disk holds only what may be lost": (
        a_node_is_down_when_the_controllers_pods_are_replaced,
        "do not run since a died",
        [(ClusterMemory, "save_all", _returns(None))],
    ),
    "rule 19: a controller survives": (
        a_node_dies_with_the_only_controller,
        'said "moves"',
        [(ControlPlane, "objection", _returns(None))],
    ),
    "rule 19: another node can take it": (
        a_node_dies_and_no_other_has_an_initiator,
        'said "moves"',
        [(_Forecaster, "_pods_without_place", _returns({}))],
    ),
    "rule 19: the fence would work": (
        a_node_dies_whose_host_was_renamed,
        'said "moves"',
        [(BackendFence, "obstacles", _returns([]))],
    ),
}
_ON_ZEROED_VOLUMES = a_retained_raw_volume_gets_a_file_system_pv, a_node_dies_in_mkfs


@pytest.mark.parametrize(("story", "fault", "removals"), GUARDS.values(), ids=GUARDS)
def test_the_fault_is_found_without(monkeypatch, story, fault, removals):
    for removal in removals:
        monkeypatch.setattr(*removal)
    with pytest.raises(Violation, match=fault):
        story(new_world(zeroes_new_volumes=story in _ON_ZEROED_VOLUMES))
