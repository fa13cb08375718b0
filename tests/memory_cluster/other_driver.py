"""Another vendor's CSI driver, and the parts of Kubernetes that work with it. They use only the store."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from flexdriver.controller.failover.markers import OUT_OF_SERVICE
from flexdriver.kube.csi import attachment_name
from tests.memory_cluster.store import is_deleted

OTHER = "disk.csi.example.com"
THEIR_FINALIZER = "external-attacher/disk-csi-example-com"
PREFIX = f"kubernetes.io/csi/{OTHER}^"
MANAGED_ATTACH = "volumes.kubernetes.io/controller-managed-attach-detach"
BEHAVIOURS = ("fences", "lies", "fails", "hangs", "trivial", "no attach")
"""What a detach does. A trivial attacher has VolumeAttachments, but calls no driver and adds no finalizer."""
_FORCED_DETACH_AFTER = 360
_DETACH_TIMEOUT = 120
_VERIFY_EVERY = 60
_mount_numbers = itertools.count(1)


class Attacher:
    """The driver's storage and its external-attacher. A volume's handle is also its PV's name."""

    def __init__(self, store, behaviour):
        self.behaviour = behaviour
        self.is_running = True
        self.access = defaultdict(set)
        """By handle: the nodes that the storage admits."""
        self._store = store

    def admits(self, handle, node):
        return self.behaviour in ("trivial", "no attach") or node in self.access[handle]

    def run(self):
        for name, attachment in list(self._store.all("volumeattachments").items()):
            if self.is_running:
                self._sync(name, attachment)

    def _sync(self, name, attachment):
        handle = attachment["spec"]["source"]["persistentVolumeName"]
        node = attachment["spec"]["nodeName"]
        finalizers = attachment["metadata"].get("finalizers", [])
        if self.behaviour == "trivial":
            self._set_status(name, attached=True)
        elif not is_deleted(attachment):
            if THEIR_FINALIZER not in finalizers:
                patch = {"metadata": {"finalizers": [*finalizers, THEIR_FINALIZER]}}
                self._store.patch("volumeattachments", name, patch)
            elif not attachment["status"]["attached"]:
                self.access[handle].add(node)
                self._set_status(name, attached=True)
        elif THEIR_FINALIZER in finalizers:
            self._detach(name, handle, node)

    def _detach(self, name, handle, node):
        if self.behaviour == "fails":
            self._set_status(name, detachError={"message": "the array is on fire"})
        elif self.behaviour != "hangs":
            if self.behaviour == "fences":
                self.access[handle].discard(node)
            self._store.remove_finalizer("volumeattachments", name, THEIR_FINALIZER)
            if name in self._store.all("volumeattachments"):
                self._set_status(name, attached=False, detachError=None)

    def _set_status(self, name, **status):
        self._store.patch("volumeattachments", name, {"status": status})


class ControllerManager:
    """The attach/detach controller. Like the real one, it attaches the next node after a failed detach."""

    def __init__(self, store, attacher, clock):
        """A new one knows only the Nodes' volumesAttached, and the VolumeAttachments."""
        self._store = store
        self._attacher = attacher
        self._clock = clock
        self._attached = {
            (entry["name"].removeprefix(PREFIX), name)
            for name, node in store.all("nodes").items()
            for entry in node["status"]["volumesAttached"]
            if entry["name"].startswith(PREFIX)
        }
        self._uncertain = {
            (attachment["spec"]["source"]["persistentVolumeName"], attachment["spec"]["nodeName"])
            for attachment in store.all("volumeattachments").values()
        }
        self._without_spec = self._attached - self._wanted()
        """It takes a volume's spec from a pod on the node, and never verifies an attachment that has none."""
        self._unwanted_since = {}
        self._detaching_since = {}
        self._verified_at = clock()

    def run(self):
        if self._attacher.behaviour == "no attach":
            return
        wanted = self._wanted()
        self._without_spec &= self._attached
        unwanted = (self._attached | self._uncertain) - wanted
        self._unwanted_since = {pair: self._unwanted_since.get(pair, self._clock()) for pair in unwanted}
        self._verify()
        for pair in sorted(unwanted):
            self._detach(pair)
        for pair in sorted(wanted - self._attached):
            self._attach(pair)
        for name in list(self._store.all("nodes")):
            self._report(name)

    def _wanted(self):
        return {
            (handle, pod["spec"]["nodeName"])
            for pod in self._store.all("pods").values()
            for handle in handles_of(self._store, pod)
        }

    def _verify(self):
        if self._clock() - self._verified_at >= _VERIFY_EVERY:
            self._verified_at = self._clock()
            for pair in self._attached - self._without_spec:
                attachment = self._attachment(pair)
                if not (attachment and attachment["status"]["attached"]):
                    self._attached.remove(pair)

    def _detach(self, pair):
        handle, name = pair
        node = self._store.all("nodes").get(name, {"spec": {}, "status": {"volumesInUse": []}})
        is_forced = any(taint["key"] == OUT_OF_SERVICE for taint in node["spec"].get("taints", ()))
        has_waited = self._clock() - self._unwanted_since[pair] >= _FORCED_DETACH_AFTER
        if PREFIX + handle in node["status"]["volumesInUse"] and not (is_forced or has_waited):
            return
        since = self._detaching_since.setdefault(pair, self._clock())
        if self._attachment(pair):
            self._store.delete("volumeattachments", attachment_name(OTHER, *pair))
        attachment = self._attachment(pair)
        if attachment is None:
            self._attached.discard(pair)
            self._uncertain.discard(pair)
            del self._detaching_since[pair]
        elif "detachError" in attachment["status"] or self._clock() - since >= _DETACH_TIMEOUT:
            self._attached.discard(pair)
            self._uncertain.add(pair)

    def _attach(self, pair):
        handle, node = pair
        if any(handle == other for other, _ in self._attached):
            return
        self._uncertain.add(pair)
        self._detaching_since.pop(pair, None)
        attachment = self._attachment(pair)
        if attachment is None:
            spec = {"attacher": OTHER, "nodeName": node, "source": {"persistentVolumeName": handle}}
            body = {"spec": spec, "status": {"attached": False}}
            self._store.create("volumeattachments", attachment_name(OTHER, *pair), body)
        elif attachment["status"]["attached"] and not is_deleted(attachment):
            self._attached.add(pair)

    def _report(self, name):
        listed = self._store.get("nodes", name)["status"]["volumesAttached"]
        entries = [entry for entry in listed if not entry["name"].startswith(PREFIX)]
        for handle, node in sorted(self._attached - self._detaching_since.keys()):
            if node == name:
                entries.append({"name": PREFIX + handle, "devicePath": ""})
        if entries != listed:
            self._store.patch("nodes", name, {"status": {"volumesAttached": entries}})

    def _attachment(self, pair):
        return self._store.all("volumeattachments").get(attachment_name(OTHER, *pair))


@dataclass
class Mount:
    pod_uid: str | None
    """The pod that writes to it. None once that has been stopped."""
    number: int = field(default_factory=_mount_numbers.__next__)
    """A later mount has a higher number."""
    is_taken: bool = False
    """flexdriver has deleted its VolumeAttachment, so the device may be stale."""
    is_reported: bool = True


class Machine:
    """A node's machine and its kubelet. `state` is "up", "cut off" from the API server, or "off"."""

    def __init__(self, store, attacher, name):
        self.name = name
        self.state = "up"
        self.boots = 1
        self.mounts = {}
        """By handle."""
        self.can_unmount = True
        self.posts_status = True
        self._has_registered = False
        self._store = store
        self._attacher = attacher

    def set_state(self, state):
        if state == "off":
            self.mounts.clear()
        elif self.state == "off":
            self.boots += 1
            self.restart_kubelet()
        self.state = state

    def restart_kubelet(self):
        self._has_registered = False

    def _register(self):
        """A new kubelet takes a mount that it finds for attachable only if the Node lists it as attached."""
        node = self._store.patch("nodes", self.name, {"metadata": {"annotations": {MANAGED_ATTACH: "true"}}})
        attached = {entry["name"] for entry in node["status"]["volumesAttached"]}
        for handle, mount in self.mounts.items():
            mount.is_reported = PREFIX + handle in attached
        self._has_registered = True

    def run_kubelet(self):
        if self.state != "up" or self.name not in self._store.all("nodes"):
            return
        if not self._has_registered:
            self._register()
        pods = {
            key: pod for key, pod in self._store.all("pods").items() if pod["spec"]["nodeName"] == self.name
        }
        running = {key: pod for key, pod in pods.items() if not is_deleted(pod)}
        self._stop_all_but({pod["metadata"]["uid"] for pod in running.values()})
        for key in pods.keys() - running.keys():
            self._store.delete("pods", key, grace=0)
        wanted = {handle for pod in running.values() for handle in handles_of(self._store, pod)}
        if self.posts_status:
            self._post_status(wanted | {handle for handle, mount in self.mounts.items() if mount.is_reported})
        for key, pod in running.items():
            self._start(key, pod)

    def _stop_all_but(self, uids):
        for handle, mount in list(self.mounts.items()):
            if mount.pod_uid not in uids:
                mount.pod_uid = None
                if self.can_unmount:
                    del self.mounts[handle]

    def _post_status(self, handles):
        """Only volumes with an attach step are listed. A test's own FlexVolumes stay in the list."""
        status = self._store.get("nodes", self.name)["status"]
        in_use = [name for name in status["volumesInUse"] if name.startswith("flexdriver/")]
        if self._attacher.behaviour != "no attach":
            in_use += [PREFIX + handle for handle in sorted(handles)]
        boot_id = f"boot-{self.boots}"
        if in_use != status["volumesInUse"] or boot_id != status.get("nodeInfo", {}).get("bootID"):
            patch = {"status": {"volumesInUse": in_use, "nodeInfo": {"bootID": boot_id}}}
            self._store.patch("nodes", self.name, patch)

    def _start(self, key, pod):
        missing = [handle for handle in handles_of(self._store, pod) if handle not in self.mounts]
        if missing and all(map(self._may_mount, missing)):
            self.mounts.update({handle: Mount(pod["metadata"]["uid"]) for handle in missing})
            self._store.patch("pods", key, {"status": {"phase": "Running"}})

    def _may_mount(self, handle):
        status = self._store.get("nodes", self.name)["status"]
        if status.get("nodeInfo", {}).get("bootID") != f"boot-{self.boots}":
            return False
        if self._attacher.behaviour == "no attach":
            return True
        attachment = self._store.all("volumeattachments").get(attachment_name(OTHER, handle, self.name))
        is_attached = attachment and attachment["status"]["attached"] and not is_deleted(attachment)
        is_listed = any(entry["name"] == PREFIX + handle for entry in status["volumesAttached"])
        return is_attached and is_listed and PREFIX + handle in status["volumesInUse"]


def handles_of(store, pod):
    """Return the pod's volumes of the other driver. A claim has the name of its PV."""
    volumes = pod["spec"].get("volumes", ())
    claims = [
        item["persistentVolumeClaim"]["claimName"] for item in volumes if "persistentVolumeClaim" in item
    ]
    return [claim for claim in claims if "flexVolume" not in store.get("persistentvolumes", claim)["spec"]]
