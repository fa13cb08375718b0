"""A stand-in for IBM Spectrum Connect, after the requests and replies in IBM's Ubiquity client."""

import itertools
import re
import secrets

from tests.standins.disks import Array
from tests.standins.server import Response

SERVICES = {"gold": "11111111-1111-4111-8111-111111111111", "silver": "22222222-2222-4222-8222-222222222222"}
ARRAY = "0000020320C0A1B2"
_OTHER_ARRAY = "0000020320C0FFFF"


class Connect(Array):
    """A second array has hosts of the same names, with other ids, and no volumes."""

    protected = False
    luns = range(1, 256)

    def settings(self):
        portals, targets = zip(*self.storage.paths, strict=True)
        return {"service": "gold", "portals": list(portals), "targets": list(targets)}

    def handle(self, request):
        if request.segments[:2] != ["api", "v1"]:
            raise _error(404, "Not found.")
        if request.headers["Referer"] != f"{self.url}/":
            raise _error(403, "Referer checking failed.")
        resource, *rest = request.segments[2:]
        if [resource, *rest] == ["users", "get-auth-token"]:
            return self._log_in(**request.json)
        if request.headers.get("Authorization", "").removeprefix("Token ") not in self.tokens:
            raise _error(401, "Invalid token.")
        return getattr(self, f"{request.method.lower()}_{resource}")(*rest, **request.query, **request.json)

    def get_services(self):
        return Response(200, [{"id": id, "name": name} for name, id in SERVICES.items()])

    def get_volumes(self, scsi_identifier=None):
        return Response(
            200, [_row(disk) for disk in self.disks.values() if scsi_identifier in (None, disk.id)]
        )

    def post_volumes(self, service, name, size, size_unit):
        assert size_unit == "gib"
        if name in self.disks or not re.fullmatch(r"[\w.-]{1,63}", name):
            raise _error(400, "The name is in use or not valid.")
        if not self.has_room(size * 2**30):
            raise _error(400, "Not enough free space in the service.")
        pool = next(name for name, id in SERVICES.items() if id == service)
        return Response(201, _row(self.add_disk(name, size * 2**30, pool=pool)))

    def delete_volumes(self, wwn):
        if self._disk(wwn).luns:
            raise _error(400, "The volume is mapped.")
        self.remove_disk(self._disk(wwn))
        return Response(204)

    def get_hosts(self, id=None, array_id=None, name=None):
        if id:
            return Response(200, self._hosts()[int(id)])
        rows = [row for row in self._hosts().values() if array_id in (None, row["array"])]
        return Response(200, [row for row in rows if name in (None, row["name"])])

    def get_mappings(self, volume=None):
        disks = [disk for disk in self.disks.values() if volume in (None, disk.id)]
        ids = {row["name"]: row["id"] for row in self.get_hosts(array_id=ARRAY).body}
        return Response(200, [_mapping(disk, host, ids[host]) for disk in disks for host in disk.luns])

    def post_mappings(self, volume_id, host_id):
        disk, host = self._disk(volume_id), self._hosts()[host_id]
        if host["array"] != ARRAY or host["name"] in disk.luns:
            raise _error(400, "The volume cannot be mapped to that host.")
        free = sorted(set(self.luns) - self.luns_of(host["name"]))
        if not free:
            raise _error(400, "The host has no free LUN.")
        self.map(disk, host["name"], free[0])
        return Response(201, {"mappings": [_mapping(disk, host["name"], host_id)]})

    def delete_mappings(self, volume_id, host_id):
        disk, host = self._disk(volume_id), self._hosts()[host_id]
        if host["array"] != ARRAY or host["name"] not in disk.luns:
            raise _error(404, "No such mapping.")
        if self.protected:
            raise _error(500, "CMMVC8478E The volume has had recent I/O.")
        self.unmap(disk, host["name"])
        return Response(204)

    def _log_in(self, username, password, group):
        if group != "containers" or not self.accepts(username, password):
            return Response(400, {"non_field_errors": ["Unable to log in with provided credentials."]})
        self.tokens.add(token := secrets.token_hex(20))
        return Response(200, {"token": token})

    def _disk(self, wwn):
        for disk in self.disks.values():
            if disk.id == wwn:
                return disk
        raise _error(404, "Not found.")

    def _hosts(self):
        pairs = enumerate(itertools.product(self.hosts, (_OTHER_ARRAY, ARRAY)), 1)
        return {
            id: {"id": id, "host_id": str(id + 70), "name": name, "array": array}
            for id, (name, array) in pairs
        }


def _mapping(disk, host, host_id):
    return {"id": disk.number, "volume": disk.id, "host": host_id, "lun_number": disk.luns[host]}


def _row(disk):
    names = {"name": disk.name, "id": disk.id, "scsi_identifier": disk.id, "service_name": disk.pool}
    return names | {
        "array": ARRAY,
        "logical_capacity": disk.size,
        "is_pending_deletion": False,
        "ratio": "N/A",
    }


def _error(status, text):
    return Response(status, {"detail": text})
