"""A cluster whose pods write to another driver's volumes, and which raises as soon as that is unsafe."""

from functools import partial

from msgspec.structs import replace

from flexdriver.admin.failover import FenceNode
from flexdriver.controller.failover.fences.drill_passes import Drilled, DrillPasses
from flexdriver.controller.failover.markers import (
    FENCE_FINALIZER,
    TAKEN,
    has_our_out_of_service,
    quarantine_of,
)
from flexdriver.controller.registrar import Registrar
from flexdriver.kube.csi import VolumeAttachment, attachment_name
from flexdriver.kube.objects import Node, PersistentVolumeClaim, StorageClass
from tests.memory_cluster import objects
from tests.memory_cluster.cluster import NODES, Cluster
from tests.memory_cluster.other_driver import OTHER, Attacher, ControllerManager, Machine

CLASS = "fast"


class Unsafe(BaseException):
    """Not an Exception, which the controller would report and get over."""


class Killed(BaseException):
    """The controller's process dies."""


class ClusterWithOtherDriver(Cluster):
    """Each pod belongs to a StatefulSet: it is made again, on a node that is up, once it has gone."""

    controller_node = "master"

    def __init__(self, folder, behaviour="fences", *, fence_agents="", environment=None, **failover):
        """fence_agents names the nodes that have one. The config has a backend only with an environment."""
        self.machines = {}
        self.before_request = lambda request: None
        """Called before each of the controller's requests, except those of its election."""
        self._has_backend = environment is not None
        agents = {name: {"agent": "fence_test"} for name in fence_agents}
        section = {"drivers": [OTHER], "fence_agents": agents, **failover}
        super().__init__(folder, failover=section, environment=environment)
        self.store = self.api.store
        self.their_attacher = Attacher(self.store, behaviour)
        self.machines = {name: Machine(self.store, self.their_attacher, name) for name in NODES}
        self.restart_controller_manager()
        self._workloads = {}
        self._latest_writer = {}
        """By handle: the number of the latest mount that has written."""
        for name in NODES:
            self.api.edit(Node, name, {"spec": {}, "status": {"nodeInfo": {"systemUUID": f"uuid-{name}"}}})
        self.register_nodes()
        self.api.create(StorageClass, {"metadata": {"name": CLASS}, "provisioner": OTHER})
        self.api.intercept = self._intercept
        self.run(2)

    # The controller

    def start(self, config=None):
        self.config = config or self.config
        if not self._has_backend:
            self.config = replace(self.config, backends={})
        super().start()
        self.runtime.cache.attachments.wait = self._wait_for_attachment
        for name, fence_agent in self.failover.power.fence_agents.items():
            fence_agent._run = partial(self._run_fence_agent, name)
        for name in NODES:  # The prober's memory.
            self.failover.signals.observe_probe(name, answered=True)

    def register_nodes(self):
        registrar = Registrar(self.runtime)
        for name in NODES:
            registrar.reconcile(name)

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.tick()
            try:
                self.failover.step()
            except Killed:
                self.start()

    def confirm_off(self, node):
        return self.perform(FenceNode(node, confirm_off=True))

    def pass_drill(self):
        passes = DrillPasses(self.runtime)
        passes.record(self.api.get(StorageClass, CLASS), Drilled(passes.images(OTHER)))

    def _wait_for_attachment(self, name, ready, seconds):
        self.their_attacher.run()
        for _ in range(seconds):
            attachment = self.runtime.cache.attachments.get(name)
            if attachment and ready(attachment):
                return attachment
            self.tick()
        return None

    def _run_fence_agent(self, node, action, accept):
        if action == "off":
            self.machines[node].set_state("off")
        return (2, "Status: OFF") if self.machines[node].state == "off" else (0, "Status: ON")

    # Everything else

    def tick(self):
        """Let a second pass for all except failover's loop."""
        self.now += 1
        self._campaign()
        for name, machine in self.machines.items():
            if machine.state == "up":
                self.renew_lease(name)
            self.failover.signals.observe_probe(name, machine.state == "up", 1)
        self.run_kubernetes()

    def run_kubernetes(self):
        for name in self._workloads:
            if f"ns/{name}" not in self.store.all("pods"):
                self._schedule(name)
        self.controller_manager.run()
        self.their_attacher.run()
        for machine in self.machines.values():
            machine.run_kubelet()
        self._write()

    def restart_controller_manager(self):
        self.controller_manager = ControllerManager(self.store, self.their_attacher, self.clock)

    def add_their_pv(self, name, **spec):
        source = {"csi": {"driver": OTHER, "volumeHandle": name}}
        body = {
            "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": OTHER}},
            "spec": {**source, "storageClassName": CLASS, "accessModes": ["ReadWriteOnce"], **spec},
        }
        self.store.create("persistentvolumes", name, body)
        self.api.put(PersistentVolumeClaim, objects.claim(name, name))

    def add_workload(self, name, *claims, on="a", **options):
        """Make a pod, and those of its PVs that are missing. With no node given, it is scheduled."""
        for claim in claims:
            if claim not in self.store.all("persistentvolumes"):
                self.add_their_pv(claim)
        self._workloads[name] = partial(objects.pod, name, *claims, phase="Pending", **options)
        if on:
            self.store.create("pods", f"ns/{name}", self._workloads[name](on=on))

    def remove_workload(self, name):
        del self._workloads[name]
        self.store.delete("pods", f"ns/{name}")

    def _schedule(self, name):
        for node in self.api.all(Node):
            if self.machines[node.name].state == "up" and not node.spec.taints:
                self.store.create("pods", f"ns/{name}", self._workloads[name](on=node.name))
                return

    # What a test looks at

    def node(self, name="a"):
        return self.runtime.cache.nodes.get(name)

    def pod(self, name="db"):
        return self.runtime.cache.pods.get(f"ns/{name}")

    def attachment(self, handle="data", node="a"):
        return self.api.get(VolumeAttachment, attachment_name(OTHER, handle, node))

    def writers(self, handle="data"):
        """Return the nodes on which a pod writes to the volume, with success."""
        return [
            name
            for name, machine in self.machines.items()
            if handle in machine.mounts
            and machine.mounts[handle].pod_uid
            and self.their_attacher.admits(handle, name)
        ]

    def leftovers(self):
        """Return what flexdriver has put on Nodes and VolumeAttachments."""
        found = [
            f"finalizer on {attachment.spec.node_name}"
            for attachment in self.api.all(VolumeAttachment)
            if FENCE_FINALIZER in attachment.metadata.finalizers
        ]
        for node in self.api.all(Node):
            marks = {
                "quarantine": quarantine_of(node),
                "out-of-service": has_our_out_of_service(node),
                "annotation": TAKEN in node.metadata.annotations,
            }
            found += [f"{mark} on {node.name}" for mark, is_there in marks.items() if is_there]
        return found

    # What must never happen

    def _write(self):
        for machine in self.machines.values():
            for handle, mount in machine.mounts.items():
                attachment = self.runtime.cache.attachments.get(attachment_name(OTHER, handle, machine.name))
                if mount.is_taken and attachment and not attachment.metadata.deletion_timestamp:
                    raise Unsafe(f"attached again: {handle} is back under its old mount on {machine.name}")
                if machine.name in self.writers(handle):
                    if mount.number < self._latest_writer.get(handle, 0):
                        raise Unsafe(f"second writer: {machine.name} writes to {handle} after its successor")
                    self._latest_writer[handle] = mount.number

    def _record_event(self, subject, reason, message):
        super()._record_event(subject, reason, message)
        if "internal error" in message:
            raise Unsafe(f"a bug: {message}")
        if reason == "QuarantineLifted":
            mounts = self.machines[subject.name].mounts.values()
            if any(mount.is_taken for mount in mounts):
                raise Unsafe(f"stale device: {subject.name} has left its quarantine with one")

    def _intercept(self, request, carry_out):
        if request.method == "GET" and request.namespace != "flexdriver" and not request.name:
            return carry_out()  # The test's own lists.
        if request.namespace != "flexdriver":
            self.before_request(request)
        reply = carry_out()
        if request.method == "DELETE" and request.plural == "volumeattachments":
            spec = reply["spec"]
            if mount := self.machines[spec["nodeName"]].mounts.get(spec["source"]["persistentVolumeName"]):
                mount.is_taken = True
        if (
            request.method == "DELETE"
            and request.plural == "pods"
            and request.body["gracePeriodSeconds"] == 0
        ):
            self._check_forced_deletion(reply)
        return reply

    def _check_forced_deletion(self, pod):
        machine = self.machines[pod["spec"]["nodeName"]]
        for handle, mount in machine.mounts.items():
            is_writing = mount.pod_uid == pod["metadata"]["uid"] and machine.name in self.writers(handle)
            if is_writing and machine.state != "up":
                raise Unsafe(f"not fenced: a pod was deleted while it wrote to {handle} on {machine.name}")
