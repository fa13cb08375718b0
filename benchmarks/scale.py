"""The controller with 500 nodes and 5,000 volumes in a real API server, against a tenth of that.

Each volume has a PV, a claim and a running pod, and is attached. Each node renews its Lease every
10 s and answers probes; isattached is asked once a minute for each volume. The controller-manager and
the scheduler are stopped, since no kubelet stands behind these nodes. The storage is a list in the
controller's memory that counts its requests.
"""

import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import results
from benchmarks.scale_controller import PER_NODE
from flexdriver.flex.paths import SOCKET_NAME, driver_folder
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Lease, Node, PersistentVolume, PersistentVolumeClaim, Pod
from flexdriver.kube.records import NodeRecord
from tests.lab import manifests
from tests.lab.cluster import Cluster
from tests.lab.machine import peak_memory
from tests.lab.plain_controller import PlainController

DRIVER = "flexdriver/list"
SIZES = (50, 500)
IDLE_SECONDS = 60


def volumes_of(node):
    return [f"{node}-v{number}" for number in range(PER_NODE)]


def now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


def add_node(api, number):
    name, address = f"n{number}", f"127.1.{number // 250}.{number % 250 + 1}"
    attachments = [f"{DRIVER}/{volume}" for volume in volumes_of(name)]
    locator = f"iscsi:naa.{'6' * 32}?v=1&size=1"
    status = {
        "addresses": [{"type": "InternalIP", "address": address}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        "conditions": [{"type": "Ready", "status": "True"}],
        "volumesInUse": attachments,
        "volumesAttached": [{"name": each, "devicePath": locator} for each in attachments],
    }
    api.create(Node, {"metadata": {"name": name, "finalizers": ["flexdriver.io/volumes"]}, "status": status})
    api.create(Lease, {"metadata": {"name": name}, "spec": {"leaseDurationSeconds": 40}}, "kube-node-lease")
    locators = dict.fromkeys(volumes_of(name), locator)
    spec = {"address": address, "hosts": {"list": name}, "locators": {"list": locators}}
    api.create(NodeRecord, {"metadata": {"name": name}, "spec": spec})
    mounted = [{"pv": volume, "mounted": True} for volume in volumes_of(name)]
    api.patch(NodeRecord, name, {"status": {"volumes": {"list": mounted}}}, status=True)
    for volume in volumes_of(name):
        api.create(PersistentVolume, manifests.volume(volume, driver=DRIVER))
        api.create(PersistentVolumeClaim, manifests.claim(volume), "default")
        api.create(Pod, manifests.pod(volume, [volume], nodeName=name, hostNetwork=False), "default")


def keep_busy(api, socket_path, nodes, stop):
    """Renew the Leases, and ask isattached, each at Kubernetes' own pace."""

    def renew(node):
        api.patch(Lease, node, {"spec": {"renewTime": now()}}, "kube-node-lease")

    def ask(pair):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(socket_path))
            client.sendall(
                "\0".join(["1", "isattached", json.dumps({"volume": pair[0]}), pair[1], ""]).encode()
            )
            client.shutdown(socket.SHUT_WR)
            assert b'"attached":true' in client.recv(1000)

    def spread(action, items, period):
        due = time.monotonic()
        while not stop.is_set():
            for item in items:
                due += period / len(items)
                if stop.wait(due - time.monotonic()):
                    return
                action(item)

    threads = ThreadPoolExecutor(2)
    pairs = [(volume, node) for node in nodes for volume in volumes_of(node)]
    return [threads.submit(spread, renew, nodes, 10), threads.submit(spread, ask, pairs, 60)]


def usage(pid):
    """Return a process's CPU seconds and its peak memory in MiB."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), peak_memory(Path(f"/proc/{pid}"))


def measure(controller, api, count):
    requests, stop = controller.folder / "requests", threading.Event()
    requests.write_text("")
    started = time.monotonic()
    controller.start(["-m", "benchmarks.scale_controller", str(count), str(requests)])
    controller.wait_until_ready(DRIVER)
    ready = time.monotonic() - started
    path = driver_folder(controller.plugins, DRIVER) / SOCKET_NAME
    load = keep_busy(api, path, [f"n{number}" for number in range(count)], stop)
    time.sleep(15)
    (cpu_before, _), asked_before = usage(controller.process.pid), requests.stat().st_size
    time.sleep(IDLE_SECONDS)
    (cpu, memory), asked = usage(controller.process.pid), requests.stat().st_size
    stop.set()
    for each in load:
        each.result()
    controller.kill()
    idle = 100 * (cpu - cpu_before) / IDLE_SECONDS
    print(
        f"{count} nodes, {count * PER_NODE} volumes: ready in {ready:.1f} s, peak {memory:.0f} MiB, "
        f"idle at {idle:.1f}% of a core, {asked - asked_before} storage requests in {IDLE_SECONDS} s"
    )
    return ready, memory, idle


def main():
    backend = '[backends.list]\ntype = "loop"'
    with (
        Cluster.start(workers=0) as cluster,
        PlainController(cluster, backend) as controller,
        cluster.inside(),
    ):
        cluster.masters[0].stop("controller-manager")
        cluster.api.stop("scheduler")
        api, measured = Api(cluster.kubeconfig), []
        for first, count in zip((0, *SIZES), SIZES, strict=False):
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(lambda number: add_node(api, number), range(first, count)))
            measured.append(measure(controller, api, count))
    ready, memory, idle = (large / small for small, large in zip(*measured, strict=True))
    targets = {
        "Controller at 500 nodes, MiB": (measured[-1][1], 300),
        "Controller at 500 nodes, idle, % of a core": (measured[-1][2], 10),
        "500 nodes / 50: time to start": (ready, 12),
        "500 nodes / 50: memory": (memory, 12),
        "500 nodes / 50: idle CPU": (idle, 12),
    }
    results.save("scale", targets)


if __name__ == "__main__":
    main()
