"""A real controller and a real API server, with nodes that exist only as objects.

Each volume has a PV, a claim and a running pod, and is attached. The API server completes one object of each
kind, and its copies go straight into etcd, which is twenty times as quick. The controller-manager and the
scheduler are stopped, since no kubelet stands behind these nodes.
"""

import json
import time
import uuid
from base64 import b64encode
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import cycle, islice

import requests

from tests.lab import manifests
from tests.lab.background import in_background
from tests.lab.cluster import Cluster
from tests.lab.kube import ApiError
from tests.lab.plain_controller import PlainController
from tests.lab.tools import REPOSITORY
from tests.lab.waiting import wait_until

DRIVER = "flexdriver/list"
_OWNER = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "db", "controller": True}
_READY = {"conditions": [{"type": "Ready", "status": "True"}]}
_FOLDERS = {"Node": "minions", "NodeRecord": "flexdriver.io/noderecords"}


def address_of(node):
    """The lab's own kernel refuses a connection to it, which is an answer to a probe."""
    number = int(node[1:])
    return f"127.1.{number // 250}.{number % 250 + 1}"


class Simulation:
    def __init__(self, cluster, controller, per_node):
        self.cluster, self.controller, self.per_node = cluster, controller, per_node
        self.nodes, self.dead = [], set()
        self._etcd = requests.Session()
        self._etcd.trust_env = False

    @classmethod
    @contextmanager
    def start(cls, per_node, config=""):
        with (
            Cluster.start(workers=0) as cluster,
            PlainController(cluster, f'[backends.list]\ntype = "loop"\n{config}') as controller,
        ):
            cluster.masters[0].stop("controller-manager")
            cluster.api.stop("scheduler")
            yield cls(cluster, controller, per_node)

    def volumes_of(self, node):
        return [f"{node}-v{number}" for number in range(self.per_node)]

    def add_nodes(self, numbers):
        """Make them, or put them back as they were made."""
        nodes = [f"n{number}" for number in numbers]
        self.nodes = list(dict.fromkeys([*self.nodes, *nodes]))
        volumes = [(volume, node) for node in nodes for volume in self.volumes_of(node)]
        self.put(map(self._node, nodes))
        self.put(map(self._record, nodes))
        for template in self._pv(), self._claim(), self._pod():
            self.copy(template, volumes)

    def pod(self, claims=(), **options):
        """A template for `copy`."""
        pod = manifests.pod(
            "the-name", claims, nodeName="the-node", automountServiceAccountToken=True, **options
        )
        return self._completed(pod, {"phase": "Running", **_READY})

    def copy(self, template, pairs):
        """Store a copy for each name and node, and wait until the API server has the last."""
        text = json.dumps(template)
        self.put(json.loads(text.replace("the-name", name).replace("the-node", node)) for name, node in pairs)
        wait_until(lambda: self.cluster.get(template["kind"], pairs[-1][0]), "the copies")
        self.wait_for_cache(template["kind"])

    def wait_for_cache(self, kind):
        """A list is refused while the API server's own cache is behind etcd."""

        def is_served():
            with suppress(ApiError, requests.RequestException):
                return self.cluster.list(kind, fields="metadata.name=none") == []
            return False

        wait_until(is_served, f"the API server to know every {kind}", 900, 1)

    def put(self, objects):
        objects = iter(objects)
        while batch := list(islice(objects, 50)):
            puts = [{"requestPut": _stored(each)} for each in batch]
            with self.cluster.inside():
                self._etcd.post("http://127.0.0.1:2379/v3/kv/txn", json={"success": puts}).raise_for_status()

    def start_controller(self, seconds_per_call=0, source=REPOSITORY):
        """Start the controller of a source tree, and return the seconds until it was ready."""
        started, sizes = time.monotonic(), (len(self.nodes), self.per_node, seconds_per_call)
        self.controller.start(["-m", "benchmarks.simulated_controller", *map(str, sizes)], source)
        self.controller.wait_until_ready(DRIVER)
        return time.monotonic() - started

    def renewing(self, period, together=None):
        """While this lasts, each node that is not dead renews its Lease, so many of them at once."""

        def renew(nodes):
            spec = {"leaseDurationSeconds": 4 * period, "renewTime": f"{datetime.now(UTC):%FT%T.%fZ}"}
            lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec}
            metadata = ({"name": node, "namespace": "kube-node-lease", "uid": node} for node in nodes)
            self.put({**lease, "metadata": each} for each in metadata if each["name"] not in self.dead)

        together = together or -(-len(self.nodes) // 100)
        groups = [self.nodes[first : first + together] for first in range(0, len(self.nodes), together)]
        return spread(renew, groups, period)

    def power_off(self, nodes):
        self.dead = set(nodes)
        self.cluster.network.ip(*(f"route add unreachable {address_of(node)} table local" for node in nodes))

    def power_on(self):
        self.cluster.network.ip(
            *(f"route del unreachable {address_of(node)} table local" for node in self.dead)
        )
        self.dead = set()

    def _node(self, name):
        attachments = [f"{DRIVER}/{volume}" for volume in self.volumes_of(name)]
        status = {
            "addresses": [{"type": "InternalIP", "address": address_of(name)}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            "volumesInUse": attachments,
            "volumesAttached": [{"name": each, "devicePath": _locator(each)} for each in attachments],
        }
        metadata = {"name": name, "finalizers": ["flexdriver.io/volumes"]}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status | _READY}

    def _record(self, name):
        volumes = self.volumes_of(name)
        locators = {volume: _locator(volume) for volume in volumes}
        return {
            "apiVersion": "flexdriver.io/v1",
            "kind": "NodeRecord",
            "metadata": {"name": name, "generation": 1},
            "spec": {"address": address_of(name), "hosts": {"list": name}, "locators": {"list": locators}},
            "status": {"volumes": {"list": [{"pv": volume, "mounted": True} for volume in volumes]}},
        }

    def _pv(self):
        return self._completed(manifests.volume("the-name", driver=DRIVER), {"phase": "Bound"})

    def _claim(self):
        return self._completed(
            manifests.claim("the-name"), {"phase": "Bound", "capacity": {"storage": "64Mi"}}
        )

    def _pod(self):
        pod = self.pod(["the-name"])
        pod["metadata"]["ownerReferences"] = [_OWNER]
        return pod

    def _completed(self, item, status):
        path = (
            "/api/v1"
            + "/namespaces/default" * (item["kind"] != "PersistentVolume")
            + f"/{item['kind'].lower()}s"
        )
        made = self.cluster.request("POST", path, params={"dryRun": "All"}, json=item).json()
        del made["metadata"]["uid"]
        return made | {"status": status}


def spread(action, items, period):
    """While this lasts, do something to each item once in a period, at an even pace."""

    def keep_pace(is_over):
        due = time.monotonic()
        for item in cycle(items):
            action(item)
            due += period / len(items)
            if is_over.wait(due - time.monotonic()):
                return

    return in_background(keep_pace)


def _locator(volume):
    return f"iscsi:serial.{volume.rpartition('/')[2]}?v=1&size=1"


def _stored(item):
    metadata = item["metadata"]
    metadata.setdefault("uid", str(uuid.uuid4()))
    folder = _FOLDERS.get(item["kind"], f"{item['kind'].lower()}s")
    key = "/".join(filter(None, ["/registry", folder, metadata.get("namespace"), metadata["name"]]))
    return {"key": b64encode(key.encode()).decode(), "value": b64encode(json.dumps(item).encode()).decode()}
