"""2,000 claims are created, attached, detached and deleted through CSI, against 200.

The API server is real. This program plays the controller-manager and the nodes' agents, so that their rate
limits and timers are not measured. Each node gets twenty volumes, and each run has a new controller.
"""

import json
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks import results
from benchmarks.scale import usage
from benchmarks.simulated import Simulation, address_of
from flexdriver import __version__
from flexdriver.kube.csi import attachment_name
from tests.lab import manifests
from tests.lab.background import in_background
from tests.lab.waiting import wait_until

FEW, MANY = 200, 2000
PER_NODE = 20
DRIVER = "list.flexdriver.io"

_PVS = "/api/v1/persistentvolumes"
_ATTACHMENTS = "/apis/storage.k8s.io/v1/volumeattachments"
_NODE_RECORDS = "/apis/flexdriver.io/v1/noderecords"
_LEASE = ("flexdriver-controller", "flexdriver")
_LONGEST_PHASE = 1200


class Cost(NamedTuple):
    """What one claim takes. Its memory is its share of what the controller's peak has grown by."""

    seconds: float
    cpu_seconds: float
    mib: float


class Claims:
    """Takes twenty claims for each of the simulation's nodes through their life, one phase at a time."""

    def __init__(self, simulation, driver):
        nodes = simulation.nodes
        self.count = len(nodes) * PER_NODE
        self._simulation = simulation
        self._cluster = simulation.cluster
        self._driver = driver
        if not self._cluster.get("storageclasses", driver):
            self._cluster.apply(manifests.storage_class(driver, driver))
        self._claims = [self._claim(f"claim{number}") for number in range(self.count)]
        pvs = [_pv_of(claim) for claim in self._claims]
        self._pvs_by_node = {node: pvs[first :: len(nodes)] for first, node in enumerate(nodes)}

    def run(self):
        """Return the seconds of each phase."""
        seconds = {}
        for phase in self.create, self.attach, self.detach, self.delete:
            started = time.monotonic()
            phase()
            seconds[phase.__name__] = time.monotonic() - started
        return seconds

    def create(self):
        self._simulation.put(self._claims)
        for _ in self._as_done(_PVS, lambda pv: True):
            pass
        _for_all(self._claims, lambda claim: self._set_phase(_pv_of(claim), "Bound"))
        for claim in self._claims:
            claim["spec"]["volumeName"] = _pv_of(claim)
            claim["status"] = {"phase": "Bound", "capacity": claim["spec"]["resources"]["requests"]}
        self._simulation.put(self._claims)

    def attach(self):
        awaited = {node: len(pvs) for node, pvs in self._pvs_by_node.items()}
        for node, pvs in self._pvs_by_node.items():
            self._simulation.put(self._attachment(pv, node) for pv in pvs)
        for attachment in self._as_done(_ATTACHMENTS, lambda attachment: attachment["status"]["attached"]):
            node = attachment["spec"]["nodeName"]
            awaited[node] -= 1
            if not awaited[node]:
                self._report_in_use(node, self._pvs_by_node[node])

    def detach(self):
        def detach_from(node):
            self._report_in_use(node, [])
            for pv in self._pvs_by_node[node]:
                self._delete(self._attachment(pv, node))

        _for_all(self._pvs_by_node, detach_from)
        self._wait_for_none(_ATTACHMENTS)

    def delete(self):
        def release(claim):
            self._delete(claim)
            self._set_phase(_pv_of(claim), "Released")

        _for_all(self._claims, release)
        self._wait_for_none(_PVS)

    def _claim(self, name):
        claim = manifests.claim(name, storage_class=self._driver, volumeMode="Filesystem")
        claim["metadata"] |= {
            "namespace": "default",
            "uid": str(uuid.uuid4()),
            "annotations": {"volume.kubernetes.io/storage-provisioner": self._driver},
        }
        return claim | {"status": {"phase": "Pending"}}

    def _attachment(self, pv, node):
        return {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "VolumeAttachment",
            "metadata": {"name": attachment_name(self._driver, pv, node)},
            "spec": {"attacher": self._driver, "nodeName": node, "source": {"persistentVolumeName": pv}},
        }

    def _report_in_use(self, node, pvs):
        """Drift repair would unmap a volume that has been attached for a minute, and is not mounted."""
        listed = [{"name": f"kubernetes.io/csi/{self._driver}^{pv}", "devicePath": ""} for pv in pvs]
        self._cluster.patch("nodes", f"{node}/status", {"status": {"volumesAttached": listed}})
        mounted = [{"pv": pv, "mounted": True} for pv in pvs]
        self._cluster.patch("noderecords", f"{node}/status", {"status": {"volumes": {"list": mounted}}})

    def _delete(self, item):
        self._cluster.delete(item["kind"], item["metadata"]["name"])

    def _set_phase(self, pv, phase):
        """This also removes Kubernetes' own finalizer, as the controller-manager would in the end."""
        metadata = {"$deleteFromPrimitiveList/finalizers": ["kubernetes.io/pv-protection"]}
        self._cluster.request(
            "PATCH",
            f"{_PVS}/{pv}/status",
            headers={"Content-Type": "application/strategic-merge-patch+json"},
            json={"metadata": metadata, "status": {"phase": phase}},
        )

    def _as_done(self, path, is_done):
        """Yield each object once it is done. It watches, since lists would cost more with more claims."""
        done = set()
        deadline = time.monotonic() + _LONGEST_PHASE
        while time.monotonic() < deadline:
            for item in _watch(self._cluster, path, seconds=50):
                if item["metadata"]["name"] not in done and is_done(item):
                    done.add(item["metadata"]["name"])
                    yield item
                if len(done) == self.count:
                    return
        raise TimeoutError(f"only {len(done)} of {self.count} are done in {path}")

    def _wait_for_none(self, path):
        def is_empty():
            return not self._cluster.request("GET", path, params={"limit": 1}).json()["items"]

        wait_until(is_empty, f"the last of {path} to go", _LONGEST_PHASE, interval=0.1)


def _pv_of(claim):
    return f"pvc-{claim['metadata']['uid']}"


def _for_all(items, action):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(action, items))


def _watch(cluster, path, seconds):
    """Yield each object that exists, and then each change for so many seconds."""
    with cluster.request("GET", path, params={"watch": 1, "timeoutSeconds": seconds}, stream=True) as reply:
        for line in reply.iter_lines(chunk_size=None):
            event = json.loads(line)
            if event["type"] in ("ADDED", "MODIFIED"):
                yield event["object"]


def _acknowledging(cluster):
    """While this lasts, each node's agent acknowledges every list of held volumes."""
    acknowledged = set()

    def acknowledge(is_over):
        while not is_over.is_set():
            for record in _watch(cluster, _NODE_RECORDS, seconds=3):
                for backend, held in record["spec"].get("lists", {}).items():
                    if held["token"] not in acknowledged:
                        acknowledged.add(held["token"])
                        status = {"answers": {backend: {"token": held["token"]}}}
                        cluster.patch(
                            "noderecords", f"{record['metadata']['name']}/status", {"status": status}
                        )

    return in_background(acknowledge)


@contextmanager
def csi_simulation():
    with Simulation.start(PER_NODE) as simulation:
        with (simulation.controller.folder / "config.toml").open("a") as config:
            config.write('front_ends = ["csi"]\n')
        yield simulation


def add_empty_nodes(simulation, claims):
    """Make the simulation's nodes as many as so many claims need, each with a new record."""
    simulation.nodes = [f"n{number}" for number in range(claims // PER_NODE)]
    for name in simulation.nodes:
        address = address_of(name)
        node_status = {
            "addresses": [{"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": "True"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        }
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": node_status}
        record = {
            "apiVersion": "flexdriver.io/v1",
            "kind": "NodeRecord",
            "metadata": {"name": name, "generation": 1},
            "spec": {"address": address},
            "status": {"version": __version__, "backends": ["list"]},
        }
        simulation.put([node, record])
    simulation.wait_for_cache("NodeRecord")


@contextmanager
def running_controller(simulation):
    """Yield a new controller once it leads. Meanwhile the nodes are alive, and their agents answer."""
    cluster = simulation.cluster
    controller = simulation.controller
    with simulation.renewing(10), _acknowledging(cluster):
        controller.start(["-m", "benchmarks.claims_controller"])
        controller.wait_until_ready()
        wait_until(lambda: cluster.get("lease", *_LEASE), "the controller to lead")
        yield controller
        controller.kill()
    cluster.delete("lease", *_LEASE)  # The next controller need not wait for it to expire.


def measure(simulation, count):
    add_empty_nodes(simulation, count)
    with running_controller(simulation) as controller:
        cpu_before, memory_before = usage(controller)
        phases = Claims(simulation, DRIVER).run()
        cpu, memory = usage(controller)
    print(
        f"{count} claims: {', '.join(f'{phase} {seconds:.1f} s' for phase, seconds in phases.items())};",
        f"{cpu - cpu_before:.1f} s of the controller's CPU; from {memory_before:.0f} to {memory:.0f} MiB",
    )
    return Cost(sum(phases.values()) / count, (cpu - cpu_before) / count, (memory - memory_before) / count)


def main():
    with csi_simulation() as simulation:
        runs = [measure(simulation, FEW) for _ in range(3)]
        many = measure(simulation, MANY)
    few = Cost(*map(statistics.median, zip(*runs, strict=True)))
    for count, cost in (FEW, few), (MANY, many):
        print(
            f"each of {count} claims: {1000 * cost.seconds:.1f} ms, "
            f"{1000 * cost.cpu_seconds:.1f} ms of the controller's CPU, {1024 * cost.mib:.0f} KiB"
        )
    title = f"{MANY:,} claims / {FEW}"
    results.save(
        "claims",
        {
            f"{title}: time for each": (many.seconds / few.seconds, 1.2),
            f"{title}: memory for each": (many.mib / few.mib, 1.2),
        },
    )


if __name__ == "__main__":
    main()
