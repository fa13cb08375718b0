"""What IBM's Ubiquity driver does on a node, after its source, for a guest of the SAN lab."""

import shutil

from tests.lab import tools
from tests.lab.components import PLUGIN_DIR

DRIVER = "ibm/ubiquity-k8s-flex"

# Its sessions are the admin's. It finds a volume by rescanning them all.
_MOUNT = """
wwid=3$(echo "$1" | tr A-F a-f)
map=/dev/disk/by-id/dm-uuid-mpath-$wwid
iscsiadm -m session --rescan
multipath -a "$wwid"
until udevadm settle; multipath; [ "$(ls /sys/block/$(basename $(realpath $map))/slaves | wc -l)" = 2 ]; do
    sleep 0.2
done
blkid $map || mkfs.ext4 -q $map
mkdir -p "/ubiquity/$1" "$2"
mount $map "/ubiquity/$1"
rmdir "$2"
ln -s "/ubiquity/$1" "$2"
"""

_ON_NODES = """#!/bin/sh
case $1 in
init) ;;
mount) sh -e "$0.mount" {wwn} "$2" >/dev/null 2>&1 || exit 1 ;;
*) echo '{{"status": "Not supported"}}'; exit ;;
esac
echo '{{"status": "Success"}}'
"""

_ON_MASTERS = r"""
#include <stdio.h>
#include <string.h>
int main(int count, char **words) {
    const char *status = strcmp(words[1], "getvolumename") ? "Success" : "Not supported";
    printf("{\"status\": \"%s\", \"attached\": true}", status);
}
"""


def log_in(guest, storage):
    for portal, target in storage.paths:
        for action in ("--op=new", "--login"):
            guest.run("iscsiadm", "-m", "node", "-T", target, "-p", portal, action)


def mount(guest, wwn, pod_folder):
    guest.run("sh", "-ec", _MOUNT, "sh", wwn, pod_folder)


def pv_options(name, wwn):
    described = {"Name": f"u_one_{name}", "Profile": "gold", "attach-to": "", "LunNumber": "-1"}
    return {"volumeName": name, "Wwn": wwn, "fstype": "ext4", **described}


def install(cluster, wwn, folder):
    """Give a GuestCluster a driver that answers as Ubiquity did, for one volume that is already mapped."""
    path = f"{PLUGIN_DIR}/ibm~ubiquity-k8s-flex/ubiquity-k8s-flex"
    for node in cluster.workers:
        node.write(f"{path}.mount", _MOUNT)
        node.write("/root/driver", _ON_NODES.format(wwn=wwn), 0o755)
        node.run("mv", "/root/driver", path)
    # The controller-manager has no shell.
    tools.run("gcc", "-static", "-x", "c", "-o", folder / "driver", "-", input=_ON_MASTERS)
    for master in cluster.masters:
        master.path(path).parent.mkdir(parents=True)
        hidden = shutil.copy(folder / "driver", master.path(path).with_name(".new"))
        hidden.rename(master.path(path))
