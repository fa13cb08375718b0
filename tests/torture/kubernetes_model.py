"""Kubernetes' own parts. Like the real one, it attaches the next node even if a detach failed."""

from flexdriver.controller.failover.keys import QUARANTINED
from flexdriver.flex.protocol import Options

DRIVER = "flexdriver/array"
JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
TWIN = "twin"
"""A second PV for the first volume."""
_LONG_AGO = "2000-01-01T00:00:00Z"


class Kubernetes:
    def __init__(self, world, jobs):
        self._world, self._store = world, world.store
        self._jobs = jobs
        """The PVs whose pods have a finalizer, and get a successor only once they have ended."""
        self.uncertain = set()
        """(PV, node) pairs that the controller-manager will send a detach for."""
        for name in world.nodes:
            self.register(name)
        for name in *world.volumes, TWIN:
            size = {"storage": str(world.array.sizes[world.volume_of(name)])}
            source = {"driver": DRIVER, "options": {"volume": world.volume_of(name)}}
            claim = {
                "spec": {"volumeName": name, "resources": {"requests": size}},
                "status": {"phase": "Bound", "capacity": size},
            }
            uid = self._store.create("persistentvolumeclaims", f"default/{name}", claim)["metadata"]["uid"]
            owner = {"namespace": "default", "name": name, "uid": uid}
            spec = {"flexVolume": source, "capacity": size, "claimRef": owner}
            self._store.create("persistentvolumes", name, {"spec": spec})

    # Objects

    def register(self, name):
        self._store.create("nodes", name, {"spec": {}, "status": {}})
        if f"kube-node-lease/{name}" not in self._store.all("leases"):
            self._store.create("leases", f"kube-node-lease/{name}", {"spec": {"leaseDurationSeconds": 40}})

    def node(self, name):
        return self._store.all("nodes").get(name)

    def pods(self, node=None):
        """Those that have not ended."""
        return {
            key: pod
            for key, pod in self._store.all("pods").items()
            if node in (None, pod["spec"]["nodeName"]) and pod["status"]["phase"] != "Failed"
        }

    def is_quarantined(self, node):
        taints = self.node(node)["spec"].get("taints", []) if self.node(node) else []
        return any(taint["key"] == QUARANTINED for taint in taints)

    def in_use(self, node):
        return [each.rpartition("/")[2] for each in self.node(node)["status"].get("volumesInUse", [])]

    def attached(self, node):
        entries = self.node(node)["status"].get("volumesAttached", []) if self.node(node) else []
        return {each["name"].rpartition("/")[2]: each["devicePath"] for each in entries}

    def delete(self, plural, key, grace=0):
        if grace or self._store.get(plural, key)["metadata"].get("finalizers"):
            ending = {"deletionTimestamp": _LONG_AGO, "deletionGracePeriodSeconds": grace}
            return self._store.patch(plural, key, {"metadata": ending})
        return self._store.remove(plural, key)

    def end_pod(self, key):
        """As kubelet does once it has stopped a pod, and as the pod collector does."""
        self._store.patch("pods", key, {"status": {"phase": "Failed"}})
        self.delete("pods", key)

    def add_pod(self, pv, node):
        self._world.invariants.before_scheduling(node)
        is_job = pv in self._jobs
        owner = {"kind": "Job" if is_job else "ReplicaSet", "name": pv, "uid": pv, "controller": True}
        pod = {
            "metadata": {"ownerReferences": [owner], "finalizers": [JOB_FINALIZER] if is_job else []},
            "spec": {
                "nodeName": node,
                "volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": pv}}],
            },
            "status": {"phase": "Pending"},
        }
        self._store.create("pods", f"default/{pv}-{next(self._world.numbers)}", pod)

    def ask_for(self, pv, size):
        """Raise a claim. Kubernetes raises its PV without asking the driver."""
        wanted = {"storage": str(size)}
        if size > int(self._claim(pv)["status"]["capacity"]["storage"]):
            patch = {"spec": {"resources": {"requests": wanted}}}
            self._store.patch("persistentvolumeclaims", f"default/{pv}", patch)
            if size > self._pv_size(pv):
                self._store.patch("persistentvolumes", pv, {"spec": {"capacity": wanted}})

    # The control plane

    def run_scheduler(self, preferred=None):
        """It has not yet noticed that any node is down. With no preference, it spreads the pods."""
        self._collect_garbage()
        served = {pv_of(pod) for pod in self.pods().values()}
        for number, pv in enumerate(self._world.volumes):
            if pv not in served and (nodes := self._open_nodes()):
                self.add_pod(pv, preferred if preferred in nodes else nodes[number % len(nodes)])

    def run_controller_manager(self, verify=False):
        world, master = self._world, self._world.leader
        wanted = {(pv_of(pod), pod["spec"]["nodeName"]) for pod in self.pods().values()}
        attached = {(pv, node) for node in world.nodes for pv in self.attached(node)}
        for pair in sorted(attached | self.uncertain | wanted, key=lambda pair: (pair in wanted, pair)):
            pv, node = pair
            if pair not in wanted:
                if not (self.node(node) and pv in self.in_use(node)):
                    self._detach(pv, node)
            elif pair in attached:
                if verify and world.call_out("is_attached", world.volume_of(pv), node) is False:
                    self._report(node, pv, None)
            elif self.node(node) and not any(pv in self.attached(each) for each in world.nodes):
                self.uncertain.add(pair)
                if locator := world.call_out("attach", Options(pv, world.volume_of(pv)), node):
                    self._report(node, pv, locator)
            if master != world.leader:
                return

    def _detach(self, pv, node):
        self._report(node, pv, None)
        self.uncertain.add((pv, node))
        if self._world.call_out("detach", pv, node) is not None:
            self.uncertain.discard((pv, node))

    def _report(self, node, pv, locator):
        if self.node(node) and (locator or pv in self.attached(node)):
            paths = {**self.attached(node), pv: locator}
            entries = [
                {"name": f"{DRIVER}/{name}", "devicePath": str(at)} for name, at in paths.items() if at
            ]
            self._store.patch("nodes", node, {"status": {"volumesAttached": entries}})

    def _open_nodes(self):
        return [name for name in self._world.nodes if self.node(name) and not self.is_quarantined(name)]

    def _collect_garbage(self):
        for name, node in list(self._store.all("nodes").items()):
            if is_deleted(node) and not node["metadata"].get("finalizers"):
                self.uncertain |= {(pv, name) for pv in self.attached(name)}
                self._store.remove("nodes", name)
        for key, pod in list(self._store.all("pods").items()):
            if pod["status"]["phase"] == "Failed" or not self.node(pod["spec"]["nodeName"]):
                self._store.remove("pods", key)

    # kubelet

    def run_kubelet(self, machine):
        name = machine.name
        if machine.state != "up" or not self.node(name):
            return
        wanted = {}
        for key, pod in self.pods(name).items():
            if is_deleted(pod):
                self.end_pod(key)
            else:
                wanted[pv_of(pod)] = key
                if "conditions" not in pod["status"]:  # It writes a pod's status before it waits for volumes.
                    conditions = [{"type": "Initialized", "status": "True"}]
                    self._store.patch("pods", key, {"status": {"conditions": conditions}})
        for pv, key in list(machine.pods.items()):
            if key is None or wanted.get(pv) != key:
                machine.pods[pv] = None
                if machine.unmount(pv):
                    del machine.pods[pv]
        machine.pods = wanted | machine.pods
        if self.in_use(name) != sorted(machine.pods):
            in_use = [f"{DRIVER}/{pv}" for pv in sorted(machine.pods)]
            self._store.patch("nodes", name, {"status": {"volumesInUse": in_use}})
        for pv, key in machine.pods.items():
            if key and not machine.has_mounted(pv) and (locator := self.attached(name).get(pv)):
                self._mount(machine, pv, locator)
            if (
                key
                and machine.has_mounted(pv)
                and self._store.get("pods", key)["status"]["phase"] != "Running"
            ):
                self._store.patch("pods", key, {"status": {"phase": "Running"}})

    def _mount(self, machine, pv, locator):
        size = self._pv_size(pv)
        is_owed = size > int(self._claim(pv)["status"]["capacity"]["storage"])
        if machine.mount(pv, locator, size if is_owed else 0) and is_owed:
            patch = {"status": {"capacity": {"storage": str(size)}}}
            self._store.patch("persistentvolumeclaims", f"default/{pv}", patch)

    def _claim(self, pv):
        return self._store.get("persistentvolumeclaims", f"default/{pv}")

    def _pv_size(self, pv):
        return int(self._store.get("persistentvolumes", pv)["spec"]["capacity"]["storage"])


def pv_of(pod):
    return pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]


def is_deleted(subject):
    return "deletionTimestamp" in subject["metadata"]
