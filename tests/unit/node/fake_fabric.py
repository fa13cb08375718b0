"""A Fibre Channel fabric on pyfakefs, and the programs that the node runs against it.

The tree follows the kernel's Documentation/scsi/scsi_fc_transport.rst and its FC transport class.
"""

import itertools
import os
import shutil
import subprocess
import threading
from pathlib import Path

from flexdriver._util import tools

PCI = "/sys/devices/pci0000:00/0000:00:03.0"


class Fabric:
    def __init__(self):
        self.luns = {}  # (target WWPN, the kernel's LUN) -> WWN
        self.sizes = {}  # WWN -> bytes
        self.serials = {}  # (target WWPN, the kernel's LUN) -> unit serial
        self.kinds = {}  # the same -> the first byte of the inquiry data of what is no disk
        self.scans = []  # (host, what was written to its scan file)
        self.allowed = set()
        self._ports = {}  # (host, target id) -> (folder, WWPN)
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def add_adapter(self, host, wwpn, state="Online"):
        _device(f"{PCI}/host{host}/scsi_host/host{host}", "scsi_host", scan="")
        _device(f"{PCI}/host{host}/fc_host/host{host}", "fc_host", port_name=f"0x{wwpn}", port_state=state)

    def add_port(self, host, wwpn, target, state="Online"):
        """A remote port. One that is no target, such as a switch's, has the id -1."""
        name = f"rport-{host}:0-{next(self._numbers)}"
        folder = f"{PCI}/host{host}/{name}"
        roles = "FCP Target" if target >= 0 else "Directory Server"
        attributes = {"port_name": f"0x{wwpn}", "port_state": state, "roles": roles, "scsi_target_id": target}
        _device(f"{folder}/fc_remote_ports/{name}", "fc_remote_ports", **attributes)
        self._ports[host, target] = folder, wwpn

    def set_link(self, host, target, is_up):
        folder, _ = self._ports[host, target]
        state = Path(folder, "fc_remote_ports", os.path.basename(folder), "port_state")
        state.write_text("Online\n" if is_up else "Blocked\n")
        for device in Path(folder).glob("target*/*/state"):
            device.write_text("running\n" if is_up else "transport-offline\n")

    def map(self, wwn, lun, ports, size=2**30, serial=""):
        """A WWN of 16 digits is an EUI-64, as on XIV."""
        self.serials |= {(port, lun): serial for port in ports}
        self.sizes[wwn] = size
        self.luns |= {(port, lun): wwn for port in ports}

    def disks(self):
        """The WWN that the kernel remembers, by SCSI address."""
        devices = Path("/sys/class/scsi_device").glob("*")
        return {path.name: (path / "device/wwid").read_text().strip()[4:] for path in devices}

    def paths_of(self, link):
        slaves = Path("/sys/class/block", Path(link).resolve().name, "slaves")
        return sorted((slave / "device").resolve().name for slave in slaves.iterdir())

    def udev_wwid(self, disk):
        return _wwid(disk.remembered_id[4:])

    def run(self, program, *arguments, stdin="", accept=(0,), timeout=None):
        with self._lock:
            output = getattr(self, f"_{os.path.basename(program)}")(*arguments, *stdin.splitlines())
        result = subprocess.CompletedProcess([program], int(output is False), output or "", "")
        if result.returncode not in accept:
            raise tools.ToolError(result)
        return result

    def _tee(self, path, value):
        folder, attribute = Path(path).resolve().parent, Path(path).name
        if attribute == "scan":
            self._scan(int(folder.name.removeprefix("host")), value)
        elif attribute == "rescan":
            (block,) = (folder / "block").iterdir()
            (block / "size").write_text(f"{self.sizes[self._answer(folder.name)] // 512}\n")
        elif attribute == "delete":
            for block in folder.glob("block/*"):
                _remove_block(block.name)
            os.unlink(f"/sys/class/scsi_device/{folder.name}")
            shutil.rmtree(folder)
        else:
            Path(path).write_text(value)

    def _scan(self, host, request):
        self.scans.append((host, request))
        _, target, lun = map(int, request.split())
        address, name = f"{host}:0:{target}:{lun}", f"sd{next(self._numbers)}"
        wwn, kind = self._answer(address), self.kinds.get(self._lun(address), 0)
        if not (wwn or kind):
            return
        folder = f"{self._ports[host, target][0]}/target{host}:0:{target}/{address}"
        wwid = f"{'naa' if len(wwn) == 32 else 'eui'}.{wwn}" if wwn else ""
        _device(folder, None, state="running", device_busy=0, wwid=wwid, delete="", rescan="")
        Path(folder, "inquiry").write_bytes(bytes([kind]) + b"\0\6\2\x1f\0\0\0IBM     2145            0000")
        if not kind:
            Path(folder, "vpd_pg80").write_bytes(b"\0\x80\0\0" + self.serials[self._lun(address)].encode())
            # The target port's own NAA designator comes first, and must not be taken for the volume's.
            designators = b"\1\x93\0\x08" + bytes.fromhex(self._ports[host, target][1])
            designators += (b"\1\3\0\x10" if len(wwn) == 32 else b"\1\2\0\x08") + bytes.fromhex(wwn)
            Path(folder, "vpd_pg83").write_bytes(b"\0\x83\0" + bytes([len(designators)]) + designators)
        # Other threads see the device from here on. The kernel too has read its pages by then.
        _device(f"{folder}/scsi_device/{address}", None)
        os.symlink(folder, f"{folder}/scsi_device/{address}/device")
        _link(f"{folder}/scsi_device/{address}", f"/sys/class/scsi_device/{address}")
        if kind:
            return
        self._add_block(f"{folder}/block/{name}", self.sizes[wwn], 8)
        os.symlink(folder, f"{folder}/block/{name}/device")
        if _map(f"mpath-{_wwid(wwn)}"):  # multipathd takes a new path of a map by itself.
            self._add_path(Path("/sys/class/block", name))

    def _lun(self, address):
        host, _, target, lun = map(int, address.split(":"))
        return self._ports[host, target][1], lun

    def _answer(self, address):
        return self.luns.get(self._lun(address))

    def _scsi_id(self, *arguments):
        name = arguments[-1].removeprefix("--device=/dev/")
        address = Path("/sys/class/block", name, "device").resolve().name
        if not (wwn := self._answer(address)):
            return False
        said = f"ID_SERIAL={_wwid(wwn)}\nID_SCSI_SERIAL={self.serials[self._lun(address)]}\n"
        return said + (f"ID_WWN_WITH_EXTENSION=0x{wwn}\n" if len(wwn) == 32 else "")

    def _multipath(self, flag, wwid):
        {"-a": self.allowed.add, "-w": self.allowed.discard}[flag](wwid)

    def _multipathd(self, verb, noun, name=None, *_):
        block = Path("/sys/class/block", name or "")
        if verb == "add":
            self._add_path(block)
        elif verb == "resize":
            (block / "size").write_text((next((block / "slaves").iterdir()) / "size").read_text())
        return "ok"

    def _add_path(self, block):
        wwid = _wwid((block / "device/wwid").read_text().strip()[4:])
        if wwid not in self.allowed or any((block / "holders").iterdir()):
            return
        if not (found := _map(f"mpath-{wwid}")):
            found = Path(f"/sys/devices/virtual/block/dm-{next(self._numbers)}")
            self._add_block(found, int((block / "size").read_text()) * 512, 253)
            _device(found / "dm", None, uuid=f"mpath-{wwid}", name=f"mpath{found.name}", table="multipath")
            _link(f"/dev/{found.name}", f"/dev/disk/by-id/dm-uuid-mpath-{wwid}")
        _link(block.resolve(), found / "slaves" / block.name)
        _link(found.resolve(), block / "holders" / found.name)

    def _dmsetup(self, _, verb, *arguments):
        if verb == "rename":
            return None
        found = _map(arguments[arguments.index("-u") + 1])
        if verb == "load":
            (found / "dm/table").write_text("error")
        elif verb == "remove":
            os.unlink(f"/dev/disk/by-id/dm-uuid-{arguments[-1]}")
            folder = found.resolve()
            _remove_block(found.name)
            shutil.rmtree(folder)
        return f"0 8 {(found / 'dm/table').read_text()}" if verb == "table" else None

    def _sync(self, device):
        return None if os.path.exists(device) else False

    def _add_block(self, folder, size, major):
        _device(folder, "block", size=size // 512, ro=0, dev=f"{major}:{next(self._numbers)}")
        for name in ("holders", "slaves"):
            os.mkdir(f"{folder}/{name}")
        os.makedirs("/dev", exist_ok=True)
        Path("/dev", Path(folder).name).touch()


def _wwid(wwn):
    return f"{3 if len(wwn) == 32 else 2}{wwn}"


def _map(uuid):
    maps = Path("/sys/class/block").glob("dm-*")
    return next((found for found in maps if (found / "dm/uuid").read_text().strip() == uuid), None)


def _remove_block(name):
    for block in Path("/sys/class/block").iterdir():
        for relation in ("holders", "slaves"):
            (block / relation / name).unlink(missing_ok=True)
    os.unlink(f"/sys/class/block/{name}")
    os.unlink(f"/dev/{name}")


def _device(folder, device_class, **attributes):
    os.makedirs(folder)
    for name, value in attributes.items():
        Path(folder, name).write_text(f"{value}\n")
    if device_class:
        _link(folder, f"/sys/class/{device_class}/{Path(folder).name}")


def _link(target, link):
    os.makedirs(os.path.dirname(link), exist_ok=True)
    os.symlink(target, link)
