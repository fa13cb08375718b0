"""A guest as a disk array: a real LIO target with two portals.

Volumes are sparse files in the lab's shared folder, so a test can read them on the host, and several
guests can serve the same one. The target has no write cache: what it has acknowledged is in the file.
"""

import hashlib
import itertools
import re
import secrets
import subprocess
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from tests.lab import guest_lio

TARGET = "iqn.2000-01.test.lab:array"
_LIO_COMPANY = "001405"


@dataclass(frozen=True)
class Volume:
    name: str
    size: int
    serial: str  # VPD page 0x80
    wwn: str  # 32 hex digits; multipath's WWID is "3" and these
    file: Path  # on the host
    key: str  # LIO's name for it

    def checksum(self):
        with self.file.open("rb") as data:
            return hashlib.file_digest(data, "blake2b").hexdigest()


class Storage:
    """Safe to call from several threads. A name that is unknown raises KeyError."""

    def __init__(self, guest, *, target_per_portal=False):
        self.guest = guest
        self.volumes = {}
        self.portals = [f"{guest.lab.subnet}.{guest.number + n}:3260" for n in (50, 100)]
        names = [f"{TARGET}.node{n}" for n in (1, 2)] if target_per_portal else [TARGET, TARGET]
        self.paths = list(zip(self.portals, names, strict=True))
        self.targets = sorted(set(names))
        self._luns = {}  # (volume, initiator) -> LUN
        self._keys = itertools.count()
        self._lock = threading.RLock()
        (guest.lab.share / "volumes").mkdir(exist_ok=True)
        guest.call(guest_lio.start)
        for portal in self.portals:
            self.heal_portal(portal)
        for target in self.targets:
            portals = [portal for portal, name in self.paths if name == target]
            guest.call(guest_lio.add_target, target, portals)

    def create(self, name, size, *, wwn=None, serial=None, source=None, slow=False):
        """Make a volume with a chosen WWN or serial; with `source`, a copy of that volume.

        Only a `slow` volume can be spoilt, and it cannot grow.
        """
        company = wwn[1:7] if wwn else _LIO_COMPANY
        serial = wwn[7:] if wwn else serial or secrets.token_hex(16)
        digits = re.sub("[^0-9a-f]", "", serial.lower())
        key = f"v{self.guest.number}-{next(self._keys)}"
        file = self.guest.lab.share / "volumes" / key
        volume = Volume(name, size, serial, f"6{company}{digits:0<25.25}", file, key)
        with self._lock:
            if name in self.volumes:
                raise FileExistsError(name)
            if source:
                subprocess.run(["cp", "--sparse=always", self.volumes[source].file, file], check=True)
            with file.open("ab") as data:
                data.truncate(size)
            return self.serve(volume, slow=slow)

    def serve(self, volume, *, slow=False):
        """Take on an existing volume: another guest's, or this one's from before a reboot."""
        details = (_in_guest(volume), volume.size, volume.serial, volume.wwn[1:7], slow)
        self.guest.call(guest_lio.create, volume.key, *details)
        self.volumes[volume.name] = volume
        return volume

    def grow(self, name, size):
        with self._lock:
            volume = self.volumes[name]
            self.guest.call(guest_lio.grow, volume.key, _in_guest(volume), size)
            self.volumes[name] = replace(volume, size=size)

    def delete(self, name):
        """Unmap a volume from every host, and delete it."""
        with self._lock:
            for initiator in self.mappings(name):
                self.unmap(name, initiator)
            volume = self.volumes.pop(name)
            self.guest.call(guest_lio.delete, volume.key)
            volume.file.unlink(missing_ok=True)

    def map(self, name, initiator, lun, *, read_only=False):
        """Show a volume to an initiator. Like LIO, this admits a second one."""
        with self._lock:
            if (name, initiator) in self._luns or lun in self.luns(initiator):
                raise FileExistsError(f"{initiator} already has {name}, or LUN {lun}")
            key = self.volumes[name].key
            self.guest.call(guest_lio.map_volume, self.targets, key, initiator, lun, read_only)
            self._luns[name, initiator] = lun

    def unmap(self, name, initiator):
        """Return once the initiator's commands in flight have ended. Its sessions stay up."""
        with self._lock:
            self.guest.call(guest_lio.unmap, self.targets, initiator, self._luns[name, initiator])
            del self._luns[name, initiator]

    def mappings(self, name):
        """A volume's LUN, by initiator."""
        with self._lock:
            return {host: lun for (volume, host), lun in self._luns.items() if volume == name}

    def luns(self, initiator):
        """An initiator's volumes, by LUN."""
        with self._lock:
            return {lun: volume for (volume, host), lun in self._luns.items() if host == initiator}

    def add_host(self, initiator, chap=None):
        """Let an initiator log in; with `chap`, a user and a password, only with those."""
        self.guest.call(guest_lio.add_host, self.targets, initiator, chap)

    def remove_host(self, initiator):
        """Forget an initiator that has no volumes, with its CHAP secret, and drop its sessions."""
        self.guest.call(guest_lio.remove_host, self.targets, initiator)

    def is_logged_in(self, initiator):
        return self.guest.call(guest_lio.is_logged_in, self.targets, initiator)

    def export_to_all(self, name, target, *, chap=None, portals=None):
        """Give a volume a target of its own, as LUN 0, that admits any initiator."""
        self.guest.call(guest_lio.add_target, target, portals or self.portals)
        self.guest.call(guest_lio.open_to_all, target, self.volumes[name].key, chap)

    def add_ipv6_portal(self):
        """Serve the first target at an address in 2001:db8::/64 too, and return that portal."""
        portal = f"[{self.guest.add_ipv6()}]:3260"
        self.guest.call(guest_lio.add_portal, self.targets[0], portal)
        return portal

    def remove_ipv6_portal(self, portal):
        self.guest.call(guest_lio.remove_portal, self.targets[0], portal)

    def unexport(self, target):
        self.guest.call(guest_lio.remove_open_target, target)

    def spoil(self, name, *, write_seconds=0, reads_fail=False):
        """Make a `slow` volume misbehave or, with no option, behave again."""
        self.guest.call(guest_lio.spoil, self.volumes[name].key, write_seconds, reads_fail)

    def writes_in_flight(self, name):
        return self.guest.call(guest_lio.writes_in_flight, self.volumes[name].key)

    def cut_portal(self, portal):
        """Take a portal off the network, for every guest."""
        self.guest.run("ip", "addr", "del", f"{portal.partition(':')[0]}/32", "dev", "eth0")

    def heal_portal(self, portal):
        self.guest.run("ip", "addr", "replace", f"{portal.partition(':')[0]}/32", "dev", "eth0")


def _in_guest(volume):
    return f"/share/volumes/{volume.key}"
