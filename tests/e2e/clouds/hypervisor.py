"""Real disks for the cluster lab's nodes, behind a cloud's stand-in.

A disk is a file, and an attachment a loop device. The nodes share a kernel, so each gets a /dev, /sys/block
and /sys/class/block of its own, in which its loop devices appear as the cloud's disks would.
"""

import os
from pathlib import Path

from flexdriver._util import loopdev
from tests.lab import manifests
from tests.lab.installation import NAMESPACE
from tests.lab.tools import run

_OWN_DEVICES = """
mkdir /run/dev /run/block
mount -t tmpfs tmpfs /run/dev
cd /dev
cp -a null zero full random urandom tty ptmx kmsg fd stdin stdout stderr /run/dev
mkdir /run/dev/pts /run/dev/shm
mount --bind pts /run/dev/pts
mount --bind shm /run/dev/shm
mount --rbind /run/dev /dev
mount --bind /run/block /sys/block
mount --bind /run/block /sys/class/block
"""


class Hypervisor:
    def __init__(self, cluster):
        self._cluster = cluster
        self._plugged = {}
        for node in cluster.workers:
            node.sh(_OWN_DEVICES)

    def plug(self, node, disk, size, name, attributes):
        """Show a disk as /dev/NAME, with these files in its folder in sysfs."""
        image = self._cluster.volumes / f"{disk}.disk"
        image.touch()
        os.truncate(image, size)
        loop = Path(run("losetup", "--find", "--show", image).stdout.strip())
        self._plugged[node, disk] = (loop, name)
        number = Path(f"/sys/block/{loop.name}/dev").read_text().strip()
        node.run("mknod", f"/dev/{name}", "b", *number.split(":"))
        node.run("ln", "-s", name, loop)  # The kernel still knows it by this name.
        folder = Path(f"/proc/{node.pid}/root/run/block/{name}")
        for path, value in {**attributes, "size": size // 512, "dev": number}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(f"{value}\n")

    def unplug(self, node, disk):
        loop, name = self._plugged.pop((node, disk))
        device = loopdev.inspect(int(loop.name.removeprefix("loop")))
        loopdev.fence(device)
        loopdev.free(device)
        if node.pid:
            node.run("rm", "-r", loop, f"/dev/{name}", f"/run/block/{name}")


def add_backend(cluster, table, credentials):
    """Add the backend `cloud`, with its Secret and a StorageClass of the same name."""
    secret = {"name": "cloud", "namespace": NAMESPACE}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": secret, "stringData": credentials},
        {
            **{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "cloud"}},
            **{"provisioner": "flexdriver/cloud", "volumeBindingMode": "WaitForFirstConsumer"},
        },
    )
    keys = "".join(f'{key} = "{value}"\n' for key, value in table.items())
    backend = f'[backends.cloud]\ncredentials_secret = "cloud"\n{keys}'
    cluster.configure(f'installation = "lab"\n{cluster.current_config()}\n{backend}')


def add_workload(cluster, name, script, node):
    """Return the PV of a new Deployment's claim, and its pod."""
    cluster.apply(
        manifests.claim(name, "1Gi", "cloud"), manifests.deployment(name, [name], script, prefer=node.name)
    )
    pod = cluster.wait_for_pod(name, node, timeout=300)
    return cluster.get("persistentvolumeclaim", name)["spec"]["volumeName"], pod
