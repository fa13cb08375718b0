"""The transports for cloud disks, on made-up trees of /sys and /dev."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from flexdriver._util import tools
from flexdriver.errors import BusyError, InputError, RefusedError, UnreachableError
from flexdriver.locator import Locator
from flexdriver.node.transport import transport_for
from flexdriver.node.transports import clouddisk
from flexdriver.units import GIB

pytestmark = pytest.mark.usefixtures("waiting_clock")

EBS, OTHER_EBS = "vol-0123456789abcdef0", "vol-0123456789abcdef1"
CINDER = "6f1c2a9e-3b4d-4e5f-8a7b-9c0d1e2f3a4b"
SYSTEM_BUS, DATA_BUS = "f8b3781a-1e82-4818-a1c3-63d806ec15bb", "f8b3781b-1e82-4818-a1c3-63d806ec15bb"
AZURE_NVME = "MSFT NVMe Accelerator v1.0"


class Kernel:
    """Disks in sysfs, and the programs that the transports run on them."""

    def __init__(self, fs):
        self.fs = fs
        self.answers, self.on_write, self.in_use = {}, {}, set()
        self.boot = fs.create_file("/proc/sys/kernel/random/boot_id", contents="first")

    def add(self, name, size=GIB, number="8:16", **attributes):
        for key, value in {"size": size // 512, "dev": number, **attributes}.items():
            self.fs.create_file(f"/sys/block/{name}/{key.replace('__', '/')}", contents=f"{value}\n")
        self.fs.create_symlink(f"/sys/class/block/{name}", f"/sys/block/{name}")
        self.fs.create_file(f"/dev/{name}")

    def add_scsi(self, name, address, bus="pci", serial="", wwn="60022480" + "0" * 24, **options):
        folder = f"/sys/devices/{bus}/host{address[0]}/{address}"
        self.add(name, **options)
        self.fs.create_dir(f"{folder}/block/{name}")
        self.fs.create_file(f"{folder}/state", contents="running")
        self.fs.create_file(f"{folder}/vpd_pg80", contents=b"\0\x80\0\0" + serial.encode())
        self.fs.create_file(f"{folder}/vpd_pg83", contents=b"\0\x83\0\x14\x01\x03\0\x10" + bytes.fromhex(wwn))
        for link in f"/sys/block/{name}/device", f"/sys/class/scsi_device/{address}/device":
            self.fs.create_symlink(link, folder)
        self.answers[name] = f"ID_SERIAL=3{wwn}\nID_WWN_WITH_EXTENSION=0x{wwn}\nID_SCSI_SERIAL={serial}"

        def delete(_):
            self.pull(name)
            for path in folder, f"/sys/class/scsi_device/{address}":
                shutil.rmtree(path)

        self.on_write[f"/sys/class/scsi_device/{address}/device/delete"] = delete

    def pull(self, name):
        shutil.rmtree(f"/sys/block/{name}")
        os.unlink(f"/sys/class/block/{name}")
        os.unlink(f"/dev/{name}")

    def run(self, program, *arguments, stdin="", **_):
        if program == "tee" and arguments[0] in self.on_write:
            self.on_write[arguments[0]](stdin.strip())
        answer = self.answers.get(str(arguments[-1]).removeprefix("--device=/dev/"), "")
        return subprocess.CompletedProcess([program], 0, answer, "")


@pytest.fixture
def kernel(fs, monkeypatch):
    kernel = Kernel(fs)
    monkeypatch.setattr(tools, "run", kernel.run)
    monkeypatch.setattr(clouddisk, "_is_in_use", lambda device: device.name in kernel.in_use)
    monkeypatch.setattr(clouddisk, "APPEAR_SECONDS", 0.05)
    monkeypatch.setattr(clouddisk, "VANISH_SECONDS", 0)
    return kernel


def disk(transport, id, size=GIB, **parameters):
    return transport_for(Locator.of(transport, id, size, **parameters), Path("/state"))


def test_on_nitro_the_serial_counts_and_a_left_over_link_does_not(kernel, fs):
    kernel.add("nvme1n1", device__serial=OTHER_EBS.replace("-", ""), number="259:1")
    fs.create_symlink("/dev/xvdaa", "nvme1n1")
    volume = disk("ebs", EBS, device="xvdaa")
    with pytest.raises(UnreachableError, match="has not appeared"):
        volume.connect(None)
    kernel.add("nvme2n1", device__serial=EBS.replace("-", ""), number="259:2")
    link = Path("/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol0123456789abcdef0")
    fs.create_symlink(link, "../../nvme2n1")
    assert (volume.connect(None), volume.device_numbers()) == (link, {os.makedev(259, 2)})
    with pytest.raises(RefusedError, match="not the device"):
        volume.verify(Path("/dev/xvdaa"))


@pytest.mark.parametrize(("asked", "shown"), [("xvdba", "xvdba"), ("sdf", "xvdf")])
def test_on_xen_the_name_counts(kernel, asked, shown):
    kernel.add(shown)
    assert disk("ebs", EBS, device=asked).connect(None) == Path("/dev", shown)


def test_a_device_that_is_too_small_is_another_volume(kernel):
    kernel.add("xvdba")
    with pytest.raises(RefusedError, match="has 1Gi"):
        disk("ebs", EBS, 2 * GIB, device="xvdba").connect(None)


def test_a_device_that_lingers_is_not_used_for_the_next_volume(kernel):
    kernel.add("xvdba")
    old, new = (disk("ebs", id, device="xvdba") for id in (EBS, OTHER_EBS))
    old.connect(None)
    with pytest.raises(BusyError, match=f"still the device of ebs:{EBS}"):
        new.connect(None)
    kernel.pull("xvdba")
    kernel.add("xvdba")
    with pytest.raises(RefusedError):
        old.verify(new.connect(None))


def test_a_dead_mount_is_known_until_its_number_is_another_disks(kernel):
    kernel.add("vdb", serial=CINDER[:20])
    volume = disk("virtio", CINDER)
    volume.connect(None)
    kernel.pull("vdb")
    volume.cut_off()
    assert volume.device_numbers() == {os.makedev(8, 16)}
    kernel.add("vdb", serial="another")
    assert volume.device_numbers() == set()


def test_a_reboot_voids_what_was_noted(kernel):
    kernel.add("xvdba")
    disk("ebs", EBS, device="xvdba").connect(None)
    kernel.boot.set_contents("second")
    assert disk("ebs", EBS, device="xvdba").device_numbers() == set()


def test_a_device_that_cannot_be_cut_off_says_so(kernel):
    kernel.add("xvdba")
    volume = disk("ebs", EBS, device="xvdba")
    volume.connect(None)
    kernel.in_use.add("xvdba")
    for step in volume.cut_off, volume.release:
        with pytest.raises(BusyError, match="in use"):
            step()


@pytest.mark.parametrize("cloud", ["nitro", "xen", "azure", "virtio"])
def test_a_disk_that_multipathd_has_taken_names_the_map_and_the_blacklist_entry(kernel, fs, cloud):
    if cloud == "nitro":
        name, volume = "nvme1n1", disk("ebs", EBS)
        entry = 'device { vendor "NVME" product "Amazon Elastic Block Store" }'
        kernel.add(name, device__serial=EBS, device__model="Amazon Elastic Block Store    ")
    elif cloud == "xen":
        name, volume, entry = "xvdba", disk("ebs", EBS, device="xvdba"), 'devnode "^xvd[a-z]"'
        kernel.add(name)
    elif cloud == "azure":
        name, volume, entry = (
            "sdc",
            disk("azure", "a", lun=3),
            'device { vendor "Msft" product "Virtual Disk" }',
        )
        kernel.add_scsi(name, "1:0:0:3", DATA_BUS)
        for key, value in ("vendor", "Msft    "), ("model", "Virtual Disk    "):
            Path(f"/sys/block/sdc/device/{key}").write_text(value)
    else:
        name, volume, entry = "vdb", disk("virtio", CINDER), 'devnode "^vd[a-z]"'
        kernel.add(name, serial=CINDER[:20])
    kernel.add("dm-0", number="253:0", dm__uuid="mpath-the-wwid", dm__name="mpatha")
    fs.create_symlink(f"/sys/block/{name}/holders/dm-0", "/sys/block/dm-0")
    kernel.in_use.add(name)
    for step in [lambda: volume.connect(None), *([volume.release] if cloud == "nitro" else [])]:
        with pytest.raises(
            RefusedError, match=f"multipathd has taken /dev/{name} .*mpatha.*the-wwid"
        ) as refusal:
            step()
        assert entry in str(refusal.value)
    os.unlink(f"/sys/block/{name}/holders/dm-0")
    assert volume.connect(None) == Path("/dev", name)


def test_azure_takes_neither_the_system_disk_nor_the_scratch_disk(kernel):
    kernel.add_scsi("sda", "0:0:0:1", SYSTEM_BUS, number="8:0")
    kernel.add_scsi("sdb", "1:0:0:11", DATA_BUS)
    kernel.add("nvme1n3", device__model="Microsoft NVMe Direct Disk", nsid=3, number="259:0")
    with pytest.raises(UnreachableError):
        disk("azure", "a", lun=1).connect(None)
    kernel.add_scsi("sdc", "1:0:0:1", DATA_BUS, number="8:32")
    assert disk("azure", "a", lun=1).connect(None) == Path("/dev/sdc")


def test_azure_on_nvme(kernel):
    for namespace in 1, 2:
        kernel.add(f"nvme0n{namespace}", device__model=AZURE_NVME, nsid=namespace, number=f"259:{namespace}")
    assert disk("azure", "a", lun=0).connect(None) == Path("/dev/nvme0n2")


def test_azure_scans_for_a_disk_that_was_released(kernel, fs):
    fs.create_symlink("/sys/class/scsi_host/host1", f"/sys/devices/{DATA_BUS}/host1")
    kernel.on_write["/sys/class/scsi_host/host1/scan"] = lambda request: kernel.add_scsi(
        "sdc", f"1:0:0:{request.split()[2]}", DATA_BUS
    )
    volume = disk("azure", "a", lun=5)
    for _ in range(2):
        device = volume.connect(None)
        volume.release()
        assert (device.name, device.exists(), volume.device_numbers()) == ("sdc", False, set())


def test_another_disk_behind_the_same_device_is_noticed(kernel):
    kernel.add_scsi("sdc", "1:0:0:3", DATA_BUS)
    volume = disk("azure", "a", lun=3)
    device = volume.connect(None)
    kernel.answers["sdc"] = "ID_SERIAL=3other"
    with pytest.raises(RefusedError, match="answers as another disk"):
        volume.connect(None)
    del kernel.answers["sdc"]
    with pytest.raises(UnreachableError, match="does not answer"):
        volume.verify(device)


def test_a_cut_spares_the_next_disk_at_the_same_lun(kernel):
    kernel.add_scsi("sdc", "1:0:0:3", DATA_BUS)
    old, new = disk("azure", "a", lun=3), disk("azure", "b", lun=3)
    old.connect(None)
    old.cut_off()
    assert not Path("/dev/sdc").exists()
    kernel.add_scsi("sdc", "1:0:0:3", DATA_BUS)
    device = new.connect(None)
    old.cut_off()
    old.remove()
    new.verify(device)


@pytest.mark.parametrize(
    "identity",
    [{"serial": CINDER}, {"serial": CINDER[:20]}, {"wwn": CINDER.replace("-", "")}],
    ids=["whole", "cut", "esxi"],
)
def test_cinder_on_scsi(kernel, identity):
    kernel.add_scsi("sda", "2:0:0:0", serial=CINDER[:19], number="8:0")
    kernel.add_scsi("sdb", "2:0:0:1", **identity)
    volume = disk("virtio", CINDER)
    assert volume.connect(None) == Path("/dev/sdb")
    kernel.answers["sdb"] = kernel.answers["sda"]
    with pytest.raises(RefusedError, match="answers as another disk"):
        volume.verify(Path("/dev/sdb"))


def test_two_devices_with_one_serial_are_refused(kernel):
    kernel.add("vdb", serial=CINDER[:20])
    kernel.add("vdc", serial=CINDER[:20], number="8:32")
    with pytest.raises(RefusedError, match="vdb and vdc"):
        disk("virtio", CINDER).connect(None)


def test_growth_waits_for_the_device(kernel):
    kernel.add("nvme1n1", device__serial=EBS, device__rescan_controller="")
    volume = disk("ebs", EBS)
    volume.connect(None)
    with pytest.raises(BusyError, match="still has 1Gi"):
        volume.grow(2 * GIB)
    size = Path("/sys/block/nvme1n1/size")
    kernel.on_write["/sys/block/nvme1n1/device/rescan_controller"] = lambda _: size.write_text("4194304")
    volume.grow(2 * GIB)


@pytest.mark.parametrize(
    "text", ["ebs:..?", "virtio:?", "virtio:6f1c?", "azure:a?", "azure:a?lun=64&", "azure:a?lun=-&"]
)
def test_bad_locators(text):
    with pytest.raises(InputError):
        transport_for(Locator.parse(f"{text}v=1&size=1"), Path("/state"))
