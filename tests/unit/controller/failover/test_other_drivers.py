"""Failover of another driver's volumes. The cluster itself raises at a second writer or a stale device."""

import itertools

import pytest
from msgspec.structs import replace

from flexdriver.controller.failover import leftovers
from flexdriver.controller.failover.fences.attachments import DetachFailedError
from flexdriver.controller.failover.fences.survey import StorageSurvey
from flexdriver.controller.failover.markers import AWAITING_KUBELET, FAILOVER, FENCE_FINALIZER, OUT_OF_SERVICE
from flexdriver.errors import RefusedError
from flexdriver.kube.drivers import VolumeKey
from flexdriver.kube.objects import Node, PersistentVolume, Pod
from flexdriver.kube.records import NodeRecord
from tests.memory_cluster import objects
from tests.memory_cluster.objects import DRIVER
from tests.memory_cluster.other_cluster import ClusterWithOtherDriver, Killed
from tests.memory_cluster.other_driver import BEHAVIOURS, MANAGED_ATTACH, OTHER, PREFIX, THEIR_FINALIZER
from tests.unit.controller.failover.world import WorldEnvironment

DATA = VolumeKey(OTHER, "data")
OPTED_OUT = {"annotations": {FAILOVER: "false"}}


@pytest.fixture
def make(tmp_path):
    def make(behaviour="fences", *, has_pass=True, **options):
        """The pod `db` writes to the volume `data` on the node `a`."""
        cluster = ClusterWithOtherDriver(tmp_path, behaviour, **options)
        cluster.add_workload("db", "data")
        if has_pass:
            cluster.pass_drill()
        cluster.run(4)
        assert cluster.writers() == ["a"]
        return cluster

    return make


def lose(cluster, state="cut off", seconds=20):
    cluster.machines["a"].set_state(state)
    cluster.run(seconds)


def bring_back(cluster, seconds=20):
    cluster.machines["a"].set_state("up")
    cluster.run(seconds)


def has_stayed(cluster):
    return cluster.pod().spec.node_name == "a" and PREFIX + "data" in cluster.node().status.volumes_in_use


def remove_their_finalizer(cluster):
    cluster.store.remove_finalizer("volumeattachments", cluster.attachment().name, THEIR_FINALIZER)


def pause(cluster):
    cluster.failover.monitor.is_paused = lambda: True


class TestTheirDetach:
    def test_a_cut_off_writer_is_fenced_and_its_pod_moves(self, make):
        cluster = make()
        changes = []
        cluster.before_request = lambda request: changes.append((request.method, request.plural))
        lose(cluster)
        assert cluster.writers() == ["b"]
        assert [change for change in changes if change[0] != "GET"] == [
            ("PATCH", "nodes"),
            ("PATCH", "volumeattachments"),
            ("PATCH", "nodes"),
            ("DELETE", "volumeattachments"),
            ("DELETE", "pods"),
            ("PATCH", "nodes"),
            ("PATCH", "volumeattachments"),
        ]
        assert cluster.said("db", "Fenced: a can no longer write to data")
        assert cluster.leftovers() == ["quarantine on a", "annotation on a"]
        bring_back(cluster)
        assert cluster.leftovers() == []
        assert cluster.node().metadata.annotations == {MANAGED_ATTACH: "true"}

    @pytest.mark.parametrize("behaviour", BEHAVIOURS)
    def test_nothing_moves_without_a_pass(self, make, behaviour):
        cluster = make(behaviour, has_pass=False)
        lose(cluster)
        assert (cluster.pod().spec.node_name, cluster.writers()) == ("a", ["a"])
        assert cluster.said("db", "the class fast has not passed a drill, and nothing proves that a is off")
        bring_back(cluster)
        assert (cluster.writers(), cluster.leftovers()) == (["a"], [])

    @pytest.mark.parametrize(
        ("behaviour", "why"),
        [
            ("fails", "cannot detach it: the array is on fire"),
            ("hangs", "has not finished the detach"),
            ("trivial", "has no detach step"),
            ("no attach", "it has no VolumeAttachment"),
        ],
    )
    def test_nothing_moves_unless_the_driver_confirms_the_detach(self, make, behaviour, why):
        cluster = make(behaviour)
        lose(cluster, seconds=50)
        assert (cluster.pod().spec.node_name, cluster.writers()) == ("a", ["a"])
        assert cluster.said("db", why)

    def test_a_pod_that_looks_unstarted_may_write_if_there_is_no_attach_step(self, make):
        cluster = make("no attach")
        cluster.api.edit(Pod, "ns/db", {"status": {"phase": "Pending"}})
        lose(cluster)
        assert (cluster.pod().spec.node_name, cluster.writers()) == ("a", ["a"])

    def test_it_waits_for_a_controller_that_died_with_the_node(self, make):
        cluster = make()
        cluster.their_attacher.is_running = False
        lose(cluster, seconds=40)
        assert has_stayed(cluster)
        cluster.their_attacher.is_running = True
        cluster.run(12)
        assert cluster.writers() == ["b"]

    def test_a_finalizer_that_is_removed_by_hand_is_no_detach(self, make):
        cluster = make("hangs")
        lose(cluster)
        remove_their_finalizer(cluster)
        cluster.run(30)
        assert has_stayed(cluster)
        assert cluster.said("db", "but it still counts as attached")

    def test_an_attachment_that_another_deleted_proves_nothing_until_it_is_made_again(self, make):
        cluster = make()
        cluster.api.edit(Pod, "ns/db", {"status": {"phase": "Pending"}})  # An init container writes.
        cluster.their_attacher.is_running = False
        cluster.store.delete("volumeattachments", cluster.attachment().name)
        lose(cluster)
        assert cluster.said("db", "something else has deleted its VolumeAttachment")
        remove_their_finalizer(cluster)
        cluster.run(60)
        assert cluster.said("db", "it has no VolumeAttachment")
        assert cluster.said("db", "has not finished attaching it")
        assert has_stayed(cluster)
        cluster.their_attacher.is_running = True
        cluster.run(15)
        assert cluster.writers() == ["b"]

    def test_a_pod_that_never_got_its_volume_moves(self, make):
        cluster = make()
        cluster.their_attacher.is_running = False
        cluster.add_workload("new", "empty")
        lose(cluster, seconds=40)
        assert cluster.pod("new").spec.node_name == "b"

    @pytest.mark.parametrize("behaviour", ["fences", "hangs"])
    def test_a_fence_that_the_nodes_return_overtakes_restarts_the_pod(self, make, behaviour):
        cluster = make("hangs")
        lose(cluster)
        cluster.their_attacher.behaviour = behaviour
        old = cluster.pod().metadata.uid
        bring_back(cluster)
        assert cluster.pod().metadata.uid != old
        assert cluster.said("db", "Restarted")
        assert cluster.leftovers() == []

    def test_a_fence_is_called_off_if_the_node_returns_before_the_deletion(self, make):
        cluster = make()

        def return_at_the_finalizer(request):
            if (request.method, request.plural) == ("PATCH", "volumeattachments"):
                cluster.machines["a"].set_state("up")
                cluster.renew_lease("a")

        cluster.before_request = return_at_the_finalizer
        old = cluster.pod().metadata.uid
        lose(cluster, seconds=30)
        assert cluster.said("db", "its kubelet is back")
        assert (cluster.pod().metadata.uid, cluster.writers(), cluster.leftovers()) == (old, ["a"], [])

    def test_our_finalizer_stays_while_the_pod_does_and_then_blocks_nothing(self, make):
        cluster = make("hangs")
        lose(cluster)
        pause(cluster)
        cluster.their_attacher.behaviour = "fences"
        cluster.run(70)
        assert has_stayed(cluster)
        assert cluster.writers() == []
        cluster.store.delete("pods", "ns/db", grace=0)
        cluster.run(2)
        assert cluster.attachment() is None

    def test_a_pod_with_one_of_ours_and_one_of_theirs_moves(self, make, tmp_path):
        cluster = make(environment=WorldEnvironment(tmp_path))
        cluster.add_pv("ours")
        cluster.attach("ours", "a")
        cluster.add_workload("both", "ours", "theirs")
        in_use = [*cluster.node().status.volumes_in_use, f"{DRIVER}/ours"]
        cluster.api.edit(Node, "a", {"status": {"volumesInUse": in_use}})
        cluster.run(4)
        assert cluster.writers("theirs") == ["a"]
        lose(cluster)
        assert cluster.writers("theirs") == ["b"]
        assert not cluster.attacher.is_attached_now("ours", "a")
        assert cluster.node().status.volumes_in_use == (AWAITING_KUBELET,)

    def test_drift_repair_leaves_their_volumes_alone(self, make, tmp_path):
        cluster = make(environment=WorldEnvironment(tmp_path))
        cluster.machines["a"].can_unmount = False
        cluster.remove_workload("db")
        cluster.api.changes.clear()
        for _ in range(4):
            cluster.now += 30
            cluster.run(1)
            cluster.drift.step()
        assert cluster.api.changes == []
        assert cluster.attachment().status.attached

    def test_a_pod_that_cannot_move_keeps_all_of_its_volumes(self, make):
        cluster = make()
        cluster.add_their_pv("undrilled", storageClassName="slow")
        cluster.add_workload("both", "drilled", "undrilled")
        cluster.run(4)
        lose(cluster)
        assert cluster.said("both", "undrilled stays on a")
        assert cluster.writers("drilled") == cluster.writers("undrilled") == ["a"]

    def test_an_attachment_that_loses_our_finalizer_is_not_deleted(self, make):
        cluster = make()

        def remove_ours_once(request):
            if request.method == "DELETE":
                cluster.before_request = lambda request: None
                cluster.store.remove_finalizer("volumeattachments", request.name, FENCE_FINALIZER)

        cluster.before_request = remove_ours_once
        lose(cluster)
        assert cluster.writers() == ["b"]

    @pytest.mark.parametrize("hold", ["observe", "off", "pod", "node", "paused"])
    def test_holds_and_opt_outs_apply(self, make, hold):
        cluster = make(mode=hold if hold in ("observe", "off") else "on")
        if hold == "pod":
            cluster.api.edit(Pod, "ns/db", {"metadata": OPTED_OUT})
        if hold == "node":
            cluster.api.edit(Node, "a", {"metadata": OPTED_OUT})
        if hold == "paused":
            pause(cluster)
        lose(cluster)
        assert (cluster.writers(), cluster.leftovers()) == (["a"], [])

    def test_a_volume_of_an_in_tree_pv_is_left_alone(self, make):
        cluster = make()
        cluster.api.edit(PersistentVolume, "data", {"spec": {"csi": None, "awsElasticBlockStore": {}}})
        lose(cluster)
        assert (cluster.writers(), cluster.leftovers()) == (["a"], [])
        assert cluster.said("a", "in-tree")

    @pytest.mark.parametrize(
        ("spec", "to_fence"),
        [
            ({"accessModes": ["ReadWriteMany"]}, set()),
            ({"accessModes": ["ReadOnlyMany"]}, set()),
            ({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}, {DATA}),
            ({"accessModes": ["ReadWriteMany"], "volumeMode": "Block"}, {DATA}),
        ],
    )
    def test_only_a_shared_file_system_needs_no_fence(self, make, spec, to_fence):
        cluster = make("no attach", has_pass=False)
        cluster.api.edit(PersistentVolume, "data", {"spec": spec})
        assert cluster.failover.monitor.view("a").used == to_fence

    def test_a_drill_detaches_from_a_live_node_and_all_is_tidied_after_its_pod(self, make):
        cluster = make("fails", has_pass=False)
        cluster.api.edit(Pod, "ns/db", {"metadata": {"ownerReferences": []}})
        fence = cluster.failover.fences[OTHER]
        with pytest.raises(DetachFailedError):
            fence.detach(DATA, "a")
        cluster.their_attacher.behaviour = "fences"
        assert fence.detach(DATA, "a")
        cluster.run(70)
        assert (cluster.writers(), cluster.pod().metadata.deletion_timestamp) == ([], None)
        assert "quarantine on a" in cluster.leftovers()
        cluster.remove_workload("db")
        cluster.run(10)
        assert cluster.leftovers() == []


class TestProofThatTheMachineIsOff:
    @pytest.mark.parametrize("behaviour", ["lies", "fails", "trivial", "no attach"])
    def test_a_fence_agent_moves_any_drivers_volume(self, make, behaviour):
        cluster = make(behaviour, has_pass=False, fence_agents="a")
        lose(cluster)
        assert (cluster.machines["a"].state, cluster.writers()) == ("off", ["b"])
        assert "out-of-service on a" in cluster.leftovers()
        pause(cluster)
        bring_back(cluster, seconds=2)
        assert "out-of-service on a" not in cluster.leftovers()
        cluster.start()
        cluster.run(10)
        assert cluster.leftovers() == []

    def test_the_forecast_advises_no_drill_for_a_driver_with_no_attach_step(self, make):
        cluster = make("no attach", has_pass=False)
        view = cluster.failover.monitor.view("a")
        survey = StorageSurvey(cluster.runtime, {})
        (cause,) = cluster.failover.fences[OTHER].obstacles(DATA, view, view.pods, survey)
        assert "has no attach step" in cause.why
        assert cause.remedy == "set up failover.fence_agents.a"

    def test_a_confirmation_moves_it(self, make):
        cluster = make("lies", has_pass=False)
        lose(cluster, "off")
        assert [move.error for move in cluster.confirm_off("a").moves] == [""]
        cluster.run(8)
        assert cluster.writers() == ["b"]

    def test_a_detach_that_works_cuts_no_power_and_sets_no_taint(self, make):
        cluster = make(fence_agents="a")
        lose(cluster)
        assert (cluster.machines["a"].state, cluster.writers()) == ("cut off", ["b"])
        assert "out-of-service on a" not in cluster.leftovers()

    @pytest.mark.parametrize("behaviour", ["fails", "hangs"])
    def test_it_ends_a_detach_that_does_not_finish(self, make, behaviour):
        cluster = make(behaviour, fence_agents="a")
        lose(cluster, seconds=100)
        assert cluster.machines["a"].state == "cut off"
        cluster.run(60)
        assert (cluster.machines["a"].state, cluster.pod().spec.node_name) == ("off", "b")
        assert cluster.attachment().metadata.finalizers == (THEIR_FINALIZER,)

    def test_a_pod_that_has_opted_out_keeps_the_power_on_and_the_taint_off(self, make):
        cluster = make("lies", has_pass=False, fence_agents="a")
        cluster.add_workload("precious", "other", **OPTED_OUT)
        lose(cluster)
        assert cluster.said("db", "Its power stays on: the pod ns/precious has opted out")
        lose(cluster, "off", seconds=12)
        assert cluster.writers() == ["b"]
        assert "out-of-service on a" not in cluster.leftovers()

    def test_the_taint_needs_that_proof(self, make):
        cluster = make("lies", has_pass=False, fence_agents="a")

        def boot_before_the_release(request):
            if (request.method, request.plural) == ("DELETE", "pods"):
                cluster.machines["a"].set_state("cut off")
                cluster.now += 4

        cluster.before_request = boot_before_the_release
        lose(cluster, seconds=30)
        assert cluster.writers() == ["b"]
        assert not cluster.said("a", "OutOfService")

    def test_an_admins_taint_is_neither_proof_nor_removed(self, make):
        cluster = make("lies", has_pass=False, fence_agents="a")
        taint = {"key": OUT_OF_SERVICE, "value": "nodeshutdown", "effect": "NoExecute"}
        cluster.api.edit(Node, "a", {"spec": {"taints": [taint]}})
        lose(cluster)
        bring_back(cluster)
        assert [taint.value for taint in cluster.node().spec.taints] == ["nodeshutdown"]

    def test_a_fence_agent_is_bound_to_a_machine_that_has_no_agent(self, make):
        cluster = make("lies", has_pass=False, fence_agents="a")
        cluster.api.edit(Node, "a", {"status": {"nodeInfo": {"systemUUID": "another"}}})
        cluster.register_nodes()
        lose(cluster)
        assert cluster.writers() == ["a"]
        assert cluster.said("db", "was set up for an earlier machine")
        cluster.api.edit(NodeRecord, "a", {"spec": {"fenceAgent": None}})
        cluster.run(12)
        assert cluster.writers() == ["b"]

    @pytest.mark.parametrize(("bound_key", "writers"), [("key", ["b"]), ("an earlier machine's", ["a"])])
    def test_a_fence_agent_outlasts_the_agent_of_a_backend_that_has_gone(self, make, bound_key, writers):
        cluster = make("lies", has_pass=False, fence_agents="a")
        binding = {"publicKey": bound_key, "bootID": "old", "systemUUID": None}
        report = {"publicKey": "key", "bootID": "old"}
        cluster.api.edit(NodeRecord, "a", {"spec": {"fenceAgent": binding}, "status": report})
        lose(cluster)
        assert cluster.writers() == writers


class TestTheReturn:
    @pytest.mark.parametrize(
        ("lacks", "why"),
        [("posts_status", "has not yet reported"), ("can_unmount", "has not let go of data")],
    )
    def test_the_quarantine_lasts_until_kubelet_has_let_go(self, make, lacks, why):
        cluster = make()
        lose(cluster)
        machine = cluster.machines["a"]
        machine.can_unmount = False
        setattr(machine, lacks, False)
        cluster.start()
        bring_back(cluster)
        assert "quarantine on a" in cluster.leftovers()
        assert cluster.said("a", why)
        machine.can_unmount = machine.posts_status = True
        cluster.run(7)
        assert cluster.leftovers() == []

    def test_a_pod_comes_back_to_a_node_that_returned_while_no_controller_manager_ran(self, make):
        cluster = make()
        cluster.controller_manager.run = lambda: None
        lose(cluster, "off")
        cluster.remove_workload("db")
        bring_back(cluster)
        assert cluster.said("a", "Kubernetes has not yet noticed the detach of data")
        cluster.restart_controller_manager()
        cluster.add_workload("db", "data", on=None)
        cluster.run(120)
        assert (len(cluster.writers()), cluster.leftovers()) == (1, [])

    def test_a_restart_of_kubelet_does_not_end_it_even_after_another_failover(self, make):
        cluster = make()
        lose(cluster)
        machine = cluster.machines["a"]
        machine.can_unmount = False
        machine.restart_kubelet()
        bring_back(cluster, seconds=8)
        assert cluster.node().status.volumes_in_use == ()
        assert cluster.said("a", "its kubelet has started again")
        cluster.add_workload("tolerant", "other")
        cluster.run(4)
        lose(cluster)
        del machine.mounts["other"]
        bring_back(cluster, seconds=8)
        assert "quarantine on a" in cluster.leftovers()
        lose(cluster, "off", seconds=1)
        bring_back(cluster, seconds=7)
        assert cluster.leftovers() == []

    def test_with_no_attach_step_only_a_boot_ends_it(self, make):
        cluster = make("no attach", has_pass=False)
        lose(cluster)
        cluster.remove_workload("db")
        cluster.machines["a"].mounts["data"].pod_uid = None
        cluster.confirm_off("a")
        bring_back(cluster)
        assert cluster.said("a", "has reported no new boot since it lost data")
        lose(cluster, "off", seconds=1)
        bring_back(cluster, seconds=7)
        assert cluster.leftovers() == []

    def test_a_pod_that_may_not_be_restarted_gets_its_volume_back_after_a_boot(self, make):
        cluster = make("hangs")
        lose(cluster, "off")
        cluster.api.edit(Pod, "ns/db", {"metadata": OPTED_OUT})
        cluster.their_attacher.behaviour = "fences"
        bring_back(cluster, seconds=70)
        assert (cluster.writers(), cluster.leftovers()) == (["a"], [])

    def test_a_drill_that_begins_during_the_lift_keeps_the_quarantine(self, make):
        cluster = make()
        cluster.api.edit(Pod, "ns/db", {"metadata": {"ownerReferences": []}})
        cluster.failover.mover.quarantine(cluster.node(), "a drill")

        def detach_once(request):
            if (request.method, request.plural) == ("PATCH", "nodes"):
                cluster.before_request = lambda request: None
                cluster.failover.fences[OTHER].detach(DATA, "a")

        cluster.before_request = detach_once
        cluster.run(3)
        assert cluster.writers() == []
        assert "quarantine on a" in cluster.leftovers()

    def test_a_quarantine_that_an_operator_ends_stays_ended(self, make):
        cluster = make()
        lose(cluster)
        cluster.machines["a"].can_unmount = False
        bring_back(cluster)
        cluster.api.edit(Node, "a", {"spec": {"taints": []}})
        cluster.run(5)
        assert cluster.leftovers() == []


class TestRemoval:
    @pytest.fixture
    def cluster(self, make, tmp_path):
        """The controller has been killed at the point where it has the most to remove."""
        cluster = make("hangs", environment=WorldEnvironment(tmp_path))
        lose(cluster, "off")
        cluster.before_request = kill_at_release
        with pytest.raises(Killed):
            cluster.confirm_off("a")
        cluster.before_request = lambda request: None
        assert len(cluster.leftovers()) == 4
        return cluster

    def test_a_driver_that_leaves_the_config_is_left_as_it_was(self, cluster):
        cluster.start(replace(cluster.config, failover={}))
        assert cluster.runtime.cache.attachments not in cluster.api.informers
        cluster.run(3)
        assert cluster.leftovers() == ["quarantine on a"]
        bring_back(cluster)
        assert cluster.leftovers() == []

    def test_an_uninstall_removes_all_but_the_quarantine_which_has_its_own_step(self, cluster):
        assert len(leftovers.remove_all(cluster.api)) == 3
        assert cluster.leftovers() == ["quarantine on a"]

    def test_an_uninstall_needs_no_right_to_attachments(self, make):
        def refuse(request, carry_out):
            if request.plural == "volumeattachments":
                raise RefusedError("forbidden")
            return carry_out()

        cluster = make()
        cluster.api.intercept = refuse
        assert leftovers.remove_all(cluster.api) == []

    @pytest.mark.parametrize("is_replaced", [False, True])
    def test_a_deleted_node_keeps_no_finalizer_on_an_attachment(self, make, is_replaced):
        cluster = make("hangs")
        lose(cluster)
        cluster.store.delete("nodes", "a")
        if is_replaced:
            cluster.store.create("nodes", "a", {**objects.node("a"), "spec": {}})
            cluster.machines["a"].set_state("up")
        cluster.run(3)
        assert cluster.leftovers() == []


def kill_at_release(request):
    if request.method == "PATCH" and "volumesInUse" in request.body.get("status", {}):
        raise Killed


@pytest.mark.parametrize("options", [{}, {"behaviour": "lies", "has_pass": False, "fence_agents": "a"}])
def test_the_controller_is_killed_before_each_change_and_the_controller_manager_with_it(make, options):
    for fatal in itertools.count():
        cluster = make(**options)
        changes = itertools.count()

        def kill(request, cluster=cluster, changes=changes, fatal=fatal):
            if request.method != "GET" and next(changes) == fatal:
                cluster.restart_controller_manager()
                raise Killed

        cluster.before_request = kill
        lose(cluster, seconds=38)
        assert cluster.writers() == ["b"], fatal
        bring_back(cluster, seconds=8)
        assert (cluster.writers(), cluster.leftovers()) == (["b"], []), fatal
        if next(changes) <= fatal:
            break
    assert fatal >= 8
