"""Taking over a node on which Ubiquity has mounted a volume."""

import pytest

from flexdriver.backends.base import Node
from flexdriver.units import MIB
from tests.e2e.san.scenario import CREDENTIALS, QUEUE_FOR_EVER, leftovers, set_multipath_conf
from tests.lab.guest_driver import options
from tests.lab.waiting import holds, wait_until
from tests.standins import ubiquity
from tests.unit.backends.arrays import Bench, toml

PV = "pvc-1"
STAGING = f"/var/lib/kubelet/plugins/kubernetes.io/flexvolume/{ubiquity.DRIVER}/mounts/{PV}"


def pod_folder(pod):
    return f"/var/lib/kubelet/pods/{pod}/volumes/ibm~ubiquity-k8s-flex/{PV}"


class Takeover:
    def __init__(self, bench, node):
        self.bench, self.node, self.guest = bench, node, node.guest
        self.disk = bench.array.add_disk(f"u_one_{PV}", 64 * MIB)
        self.folder = f"/ubiquity/{self.disk.id}"
        self.options = options(PV, "", **ubiquity.pv_options(PV, self.disk.id))
        bench.array.map(self.disk, self.guest.name, 1)
        ubiquity.log_in(self.guest, bench.array.storage)
        ubiquity.mount(self.guest, self.disk.id, pod_folder("old"))
        self.guest.write(f"{pod_folder('old')}/row", "written under Ubiquity")
        self.configure()

    def configure(self, installation="one"):
        self.guest.write(CREDENTIALS, self.bench.credentials, 0o600)
        table = self.bench.table(driver=ubiquity.DRIVER, credentials_file=CREDENTIALS, portals=[], targets=[])
        self.node.configure(f'installation = "{installation}"\n[backends.ibm]\n{toml(table)}')

    def attach_another(self, installation="one"):
        """Before any map, the node is told what it holds."""
        disk = self.bench.array.add_disk(f"u_{installation}_other", 16 * MIB)
        self.node.attach("other")
        return disk

    def start_pod(self, pod, *, rebooted=False):
        """As kubelet does: it has no device for the volume, and takes it for staged until a reboot."""
        device = self.node.call("waitforattach", "", self.options)["device"]
        if rebooted:
            self.node.call("mountdevice", STAGING, device, self.options)
        self.node.call("mount", pod_folder(pod), self.options)
        assert self.guest.read(f"{pod_folder(pod)}/row") == "written under Ubiquity"

    def assert_nothing_is_left(self):
        assert [path for path in leftovers(self.guest) if "iscsi_session" not in path] == []
        assert len(self.guest.glob("/sys/class/iscsi_session/*")) == 2
        assert self.guest.glob("/ubiquity/*") == []
        assert not self.guest.exists(pod_folder("old"))


@pytest.fixture
def takeover(lab, storage, node1, tmp_path):
    with lab.inside():
        bench = Bench(
            "ibm-connect", tmp_path, storage, [Node("node1", (node1.guest.initiator,))], host=lab.address
        )
    with bench:
        yield Takeover(bench, node1)
    node1.guest.run("iscsiadm", "-m", "node", "--logout", check=False)
    node1.guest.sh(
        "umount -l /ubiquity/* || true; rm -rf --one-file-system /ubiquity /var/lib/kubelet || true"
    )


def test_what_ubiquity_mounted_is_unmounted_and_mounted_again(takeover):
    node = takeover.node
    assert node.call("isattached", takeover.options, "node1")["attached"]
    takeover.attach_another()
    takeover.guest.sh(f"mkdir -p {pod_folder('dead')}; rmdir {pod_folder('dead')}")
    takeover.guest.run("ln", "-s", takeover.folder, pod_folder("dead"))
    node.call("unmount", pod_folder("dead"))
    assert takeover.guest.exists(f"{pod_folder('old')}/row")

    for _ in range(2):
        node.call("unmount", pod_folder("old"))
    takeover.assert_nothing_is_left()
    assert takeover.disk.luns, "only detach may unmap"

    takeover.start_pod("new")
    node.call("unmount", pod_folder("new"))
    node.call("unmountdevice", STAGING)
    node.detach(PV)
    takeover.assert_nothing_is_left()


def test_queued_writes_of_ubiquitys_device_never_reach_the_next_volume_at_its_lun(takeover):
    guest, array = takeover.guest, takeover.bench.array
    set_multipath_conf(guest, QUEUE_FOR_EVER)
    guest.run("sync", "-f", takeover.folder)
    array.unmap(takeover.disk, "node1")
    writer = guest.start(
        "dd", "if=/dev/urandom", f"of={takeover.folder}/late", "bs=4k", "count=9", "conv=fsync"
    )
    wait_until(lambda: guest.sh("multipathd show paths format %t").count("failed") == 2, "the paths to fail")
    assert writer.poll() is None

    other = takeover.attach_another()
    assert other.luns == {"node1": 1}
    file = array.storage.volumes[other.id].file
    assert writer.wait(30) != 0
    holds(lambda: not file.read_bytes().strip(b"\0"), "the new volume is untouched", 6, interval=2)
    assert takeover.folder in guest.read("/proc/mounts"), "a restarted container would write to the root disk"
    takeover.node.call("unmount", pod_folder("old"))
    takeover.assert_nothing_is_left()


@pytest.mark.long
def test_a_wrong_installation_name_does_not_cut_a_live_volume(takeover):
    takeover.configure("typo")
    takeover.attach_another("typo")
    takeover.guest.sh(f"cd {pod_folder('old')}; echo more >>row; sync row")
    assert "Ubiquity's instance name" in takeover.node.log()
    takeover.node.call("unmount", pod_folder("old"))


@pytest.mark.long
def test_a_second_pod_joins_ubiquitys_mount_and_outlives_it(takeover):
    takeover.attach_another()
    takeover.start_pod("new")
    takeover.node.call("unmount", pod_folder("old"))
    takeover.guest.sh(f"cd {pod_folder('new')}; echo more >>row; sync row")
    takeover.node.call("unmount", pod_folder("new"))
    takeover.node.call("unmountdevice", STAGING)
    takeover.assert_nothing_is_left()


@pytest.mark.long
def test_after_a_reboot_the_link_gives_way_to_a_mount(takeover):
    takeover.attach_another()
    takeover.guest.run("sync")
    takeover.guest.reboot()
    ubiquity.log_in(takeover.guest, takeover.bench.array.storage)
    takeover.start_pod("old", rebooted=True)
    assert takeover.guest.glob("/ubiquity/*") == []
    takeover.node.call("unmount", pod_folder("old"))
    takeover.node.call("unmountdevice", STAGING)
