"""gluster-block under Kubernetes: real kubelets, real multipath, and LIO targets behind the stand-in."""

import json

import pytest

from flexdriver.backends.base import NewVolume
from flexdriver.testing import make_backend
from flexdriver.units import GIB
from tests.lab import driver_image, manifests
from tests.lab.components import PLUGIN_DIR
from tests.lab.guest_cluster import GuestCluster
from tests.lab.guest_driver import options
from tests.lab.installation import NAMESPACE
from tests.lab.storage import Storage
from tests.lab.waiting import wait_until
from tests.standins.heketi import KEY, Heketi

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

SCRIPT = f"echo $NODE >>/data/nodes; sync /data/nodes /data; cat /data/nodes; {manifests.IDLE}"
PATIENCE = 1500

CONFIG = """
installation = "lab"

[cluster]
agent_timeout = "3m"

[backends.gluster]
type = "gluster-block"
url = "{url}"
credentials_secret = "heketi"
"""

# One gateway at a time, as with gluster-block: the guests do not share a page cache.
ACTIVE_PASSIVE = "overrides {\n path_grouping_policy failover\n failback manual\n}\n"


class Gateways:
    """Each volume is one file that every gateway serves, to any initiator that has its secret."""

    def __init__(self, portals_by_storage):
        self.portals = portals_by_storage

    def create(self, block):
        export, volume = block["blockvolume"], None
        for storage, portals in self.portals.items():
            if volume:
                storage.serve(volume)
            else:
                volume = storage.create(
                    block["name"], block["size"] * GIB, serial=export["iqn"].split(":")[1]
                )
            chap = export["username"], export["password"]
            storage.export_to_all(block["name"], export["iqn"], chap=chap, portals=portals)


def working_paths(node):
    """The number of each multipath map's working paths."""
    rows = [line.split() for line in node.sh("multipathd show paths raw format '%w %t'").splitlines()]
    return [rows.count([wwid, "active"]) for wwid in {wwid for wwid, _ in rows}]


def wait_for_paths(node, portals, count):
    """A login that is slow is left to the agent, so a pod may start before it has every path."""

    def has_all():
        sessions = node.sh("iscsiadm -m session")
        logged_in = all(sessions.count(f" {portal},") == count for portal in portals)
        return logged_in and working_paths(node) == [len(portals)] * count

    wait_until(has_all, f"{len(portals)} paths to each volume", 600, interval=5)


def wait_for_all(cluster, names, node, history):
    for name in names:
        pod = cluster.wait_for_pod(name, node, timeout=PATIENCE)
        wait_until(
            lambda pod=pod: cluster.logs(pod.name).split() == history,
            f"{name} to find its data on {node.name}",
            120,
            interval=2,
        )


@pytest.mark.parametrize("count", [2, 20])
def test_pods_outlive_the_node_that_also_carries_a_gateway_and_heketi(tmp_path, count):
    names = [f"db-{number}" for number in range(count)]
    image = driver_image.build()
    with GuestCluster.start("node1", "node2", memory=3072) as cluster, cluster.lab.inside():
        lab, (doomed, survivor) = cluster.lab, cluster.workers
        (gateway,) = lab.boot("gateway", services=(), memory=1024)
        on_node, apart = Storage(doomed.guest), Storage(gateway)
        portals = {on_node: on_node.portals[:1], apart: apart.portals}
        hosts = [portal.partition(":")[0] for each in portals.values() for portal in each]
        for node in cluster.workers:
            node.write("/etc/multipath/conf.d/gluster.conf", ACTIVE_PASSIVE)
            node.sh("multipathd reconfigure; sync")
        address = f"{lab.subnet}.253"
        lab.network.ip(f"addr add {address}/32 dev {lab.bridge}")

        with Heketi(host=address, hosts=hosts, gateways=Gateways(portals)) as heketi:
            cluster.install(CONFIG.format(url=heketi.url), image)
            metadata = {"name": "heketi", "namespace": NAMESPACE}
            cluster.apply(
                {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": KEY}}
            )
            (tmp_path / "key.toml").write_text(f'key = "{KEY}"')
            table = {
                "type": "gluster-block",
                "url": heketi.url,
                "credentials_file": str(tmp_path / "key.toml"),
            }
            backend = make_backend(tmp_path, table, "lab")
            cluster.kubectl("cordon", survivor.name)
            # One by one: the kernel of a guest that logs in to its own target can lock up under a burst.
            for name in names:
                backend.create(NewVolume(name, GIB))
                small = {"mkfsOptions": "-J size=4 -N 128"}
                cluster.apply(
                    manifests.volume(name, "1Gi", options=small, driver="flexdriver/gluster"),
                    manifests.claim(name, "1Gi"),
                    manifests.deployment(name, [name], SCRIPT),
                )
                wait_for_all(cluster, [name], doomed, ["node1"])
            wait_for_paths(doomed, [*portals[on_node], *portals[apart]], count)
            locator = cluster.get("node", "node1")["status"]["volumesAttached"][0]
            cluster.kubectl("uncordon", survivor.name)

            doomed.power_off()
            lab.network.ip(f"addr del {address}/32 dev {lab.bridge}")
            gateway.write("/proc/sys/vm/drop_caches", "3")
            wait_until(
                lambda: "fence node1 --confirm-off" in str(cluster.list("events", namespace=None)),
                "an event that says what would move the pods",
                300,
                interval=2,
            )
            assert survivor.glob("/sys/class/iscsi_session/*") == []

            cluster.in_controller("fence", "node1", "--confirm-off", "--yes", timeout=PATIENCE)
            wait_for_all(cluster, names, survivor, ["node1", "node2"])
            wait_for_paths(survivor, portals[apart], count)

            # The dead gateway, which the agent keeps trying, must not keep it from mending other paths.
            survivor.run("iscsiadm", "-m", "node", "-p", portals[apart][0], "--logout", timeout=600)
            wait_for_paths(survivor, portals[apart], count)

        doomed.power_on()
        doomed.wait_until_ready()
        wait_until(
            lambda: not cluster.get("node", "node1")["spec"].get("taints"), "the quarantine to end", 600
        )
        volume = options(locator["name"].rpartition("/")[2])
        command = (f"{PLUGIN_DIR}/flexdriver~gluster/gluster", "waitforattach", locator["devicePath"], volume)
        reply = json.loads(doomed.run(*command, check=False, timeout=600).stdout)
        assert reply["status"] == "Failure", reply
        assert "iSCSI Initiator over TCP" in survivor.sh("dmesg")
        assert "iSCSI Initiator over TCP" not in doomed.sh("dmesg")

        files = lab.share.glob("node?/var/log/**/*.log")
        logs = [path.read_text(errors="replace") for path in files if not path.is_symlink()]
        controller = cluster.logs(cluster.driver_pod("controller", cluster.leader()), NAMESPACE)
        objects = cluster.kubectl("get", "nodes,noderecords,volumerecords,pv,events", "-o", "json").stdout
        public = "".join([*logs, controller, objects])
        secrets = [KEY, *(block["blockvolume"]["password"] for block in heketi.blocks.values())]
        assert [secret for secret in secrets if secret in public] == []
