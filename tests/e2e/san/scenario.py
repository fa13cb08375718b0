"""Steps and observations that the SAN tests share."""

import json
from contextlib import suppress

from flexdriver.units import parse_size
from tests.lab.guest_driver import options, staging
from tests.lab.waiting import wait_until
from tests.standins.disks import PASSWORD, USERNAME

CREDENTIALS = "/etc/flexdriver/credentials.toml"
CHAP_SECRET = "dummy-chap-secret"
LOGIN = {"username": USERNAME, "password": PASSWORD, "chap_user": "lab", "chap_password": CHAP_SECRET}
QUEUE_FOR_EVER = "overrides {\n no_path_retry queue\n}\n"

_TRACES = (
    *("/var/lib/flexdriver", "/var/log/flexdriver.log", "/etc/iscsi/nodes", "/etc/multipath.conf"),
    *("/etc/multipath/wwids", "/etc/multipath/bindings", "/usr/local/bin/iscsiadm"),
)


def toml(table):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def reset(guest, storage):
    """Undo what a test did to a node. Only a reboot is sure to end stuck I/O."""
    guest.heal()
    daemons = guest.run("pidof", "iscsid", "multipathd", check=False).stdout.split()
    is_clean = len(daemons) == 3 and not leftovers(guest) and not guest.exists("/etc/multipath.conf")
    guest.run("rm", "-rf", *_TRACES)
    if is_clean:
        guest.run("ip", "neigh", "flush", "dev", "eth0", "nud", "permanent")
    else:
        guest.run("sync", "--file-system", "/")
        guest.reboot()
    if not storage.luns(guest.initiator):
        with suppress(FileNotFoundError):
            storage.remove_host(guest.initiator)


def leftovers(guest):
    """The guest's SCSI devices, maps, loop devices and iSCSI sessions."""
    patterns = (
        "/sys/class/scsi_device/*",
        "/sys/block/dm-*",
        "/sys/block/loop*/loop",
        "/sys/class/iscsi_session/*",
    )
    return [path for pattern in patterns for path in guest.glob(pattern)]


def paths_of(guest, mount):
    """The SCSI disks below the map that is mounted there."""
    number = guest.sh(f"findmnt -nro MAJ:MIN {mount}")
    return [path.rpartition("/")[2] for path in guest.glob(f"/sys/dev/block/{number}/slaves/*")]


def wait_for_second_path(node, name, locator):
    """With no agent, only another waitforattach adds the path of a portal that was slow or down."""

    def has_both():
        node.call("waitforattach", locator, options(name))
        return len(paths_of(node.guest, staging(name))) == 2

    if len(paths_of(node.guest, staging(name))) != 2:
        wait_until(has_both, "the second path")


def stage_on_both_paths(node, name, locator, fs_type="ext4"):
    """Staging itself does not wait for a slow portal."""
    mount = node.stage(name, locator, fs_type)
    wait_for_second_path(node, name, locator)
    return mount


def set_multipath_conf(guest, text):
    guest.write("/etc/multipath.conf", text)
    guest.run("multipathd", "reconfigure")
    wait_until(lambda: "idle" in guest.sh("multipathd show daemon"), "multipathd to reconfigure")


def stop_daemon(guest, name):
    guest.run("kill", "-KILL", *guest.sh(f"pidof {name}").split())
    wait_until(lambda: guest.run("pidof", name, check=False).returncode, f"{name} to end")


def rescan_everything(guest):
    """What an admin, or another driver, may do at any time."""
    guest.sh("""
        for host in /sys/class/scsi_host/*; do echo - - - >"$host/scan"; done
        udevadm settle
        multipath -r
        multipathd reconfigure
    """)


class San:
    """A targetd stand-in over the lab's array, and the nodes that are configured for it."""

    def __init__(self, server, *nodes):
        self.server = server
        self.storage = server.storage
        self.nodes = nodes
        self.configure()

    def configure(self, **changes):
        settings = {"type": "targetd", "url": self.server.url, "credentials_file": CREDENTIALS}
        settings |= self.server.settings() | changes
        hosts = {node.guest.name: node.guest.initiator for node in self.nodes}
        config = f'installation = "lab"\n[backends.san]\n{toml(settings)}[backends.san.hosts]\n{toml(hosts)}'
        for node in self.nodes:
            node.guest.write(CREDENTIALS, toml(LOGIN), 0o600)
            node.configure(config)

    def create(self, name, size="64Mi"):
        """Return the volume as tests.lab.storage knows it."""
        return self.storage.volumes[self.server.add_disk(_label(name), parse_size(size)).id]

    def mount(self, node, name, size="64Mi", fs_type="ext4"):
        """Create a volume and stage it."""
        volume = self.create(name, size)
        node.stage(name, node.attach(name), fs_type)
        return volume

    def mount_on_both_paths(self, node, name, size="64Mi", fs_type="ext4"):
        volume = self.create(name, size)
        stage_on_both_paths(node, name, node.attach(name), fs_type)
        return volume

    def unmap_by_hand(self, node, name):
        """Unmap on the array alone, and return the LUN that is now free."""
        lun = self._disk(name).luns[node.guest.initiator]
        self.server.unmap(self._disk(name), node.guest.initiator)
        return lun

    def map_by_hand(self, node, name, lun):
        self.server.map(self._disk(name), node.guest.initiator, lun)

    def _disk(self, name):
        return self.server.disks[_label(name)]


def _label(name):
    return f"u_lab_{name}"


class Writer:
    """A process that writes to a staged volume, from the moment that it has been acknowledged once."""

    def __init__(self, node, name):
        self._guest = node.guest
        self._report = f"/run/writer-{name}"
        self._guest.write(self._report, "0")
        self.job = self._guest.start(
            "python3", "-S", "/repo/tests/lab/guest_writer.py", staging(name), self._report
        )
        self.wait_for_progress()

    @property
    def acknowledged(self):
        return int(self._guest.read(self._report).split()[0])

    @property
    def error(self):
        return self._guest.read(self._report).partition(" ")[2]

    def wait_for_progress(self):
        goal = self.acknowledged + 3
        wait_until(lambda: self.error or self.acknowledged >= goal, "the writer to go on", interval=0.1)
        assert not self.error

    def wait_for_error(self):
        wait_until(lambda: self.error, "the writer to get an error", timeout=50)

    def stop(self):
        self.job.kill()
        self.job.wait()


def records(node, name):
    return node.guest.read(f"{staging(name)}/records").split()
