"""Keystone, Cinder and Nova on one port. Nova follows the source of release 26 (Zed)."""

import json
import re
import secrets
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from tests.standins.cinder import Cinder, fault
from tests.standins.server import Response, StandIn

SECRET = "application-secret-Zk3"
PASSWORD = "0123456"
PROJECT = "0f" * 16
TOKEN = "a-token-from-elsewhere"


@dataclass
class Server:
    name: str
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    zone: str = "nova"
    status: str = "ACTIVE"
    task: str | None = None
    disks: list = field(default_factory=list)  # Nova's own record, which Cinder's may contradict.
    max_disks: int = 25
    hung: bool = False
    locked: bool = False
    hypervisor_down: bool = False
    fails_to_attach: bool = False

    @property
    def provider_id(self):
        return f"openstack:///{self.id}"


class OpenStack(StandIn):
    """Background work ends after `steps` more requests, unless `paused`.

    `hypervisor` may have methods plug, unplug and stop, to put real machines behind it.
    """

    def __init__(self, *, hypervisor=None, **options):
        self.cinder = Cinder(self._later, self._uses)
        self.hypervisor = hypervisor
        self.servers = {}
        self.deletions = {}  # The events of each deleted server's delete action.
        self.logins = []
        self.secret = SECRET
        self.regions = ["one"]
        self.services = {"volumev3": f"volume/v3/{PROJECT}", "compute": "compute/v2.1"}
        self.tokens = set()
        self.steps = 2
        self.paused = False
        self.work = []
        super().__init__(**options)

    def clouds_yaml(self, **more):
        auth = {"auth_url": f"{self.url}/identity", "application_credential_id": "driver"}
        cloud = {"auth": auth | {"application_credential_secret": self.secret}}
        return json.dumps({"clouds": {"lab": {"auth_type": "v3applicationcredential"} | cloud | more}})

    def add_server(self, name, **fields):
        server = Server(name, **fields)
        self.servers[server.id] = server
        return server

    def detach_by_hand(self, server, volume_id):
        """What `openstack server remove volume` ends in."""
        with self.lock:
            if self.hypervisor:
                self.hypervisor.unplug(server, self.cinder.volumes[volume_id])
            for attachment in self.cinder.attachments_of(volume_id):
                self.cinder.drop(attachment)
            server.disks.remove(volume_id)

    def delete_server(self, server):
        """While its compute service is down, Nova only edits records, and the guest may run on."""
        with self.lock:
            for volume_id in list(server.disks):
                for attachment in self.cinder.attachments_of(volume_id):
                    self.cinder.drop(attachment)
            destroyed = {"event": "compute_terminate_instance", "result": "Success"}
            self.deletions[server.id] = [] if server.hypervisor_down else [destroyed]
            del self.servers[server.id]

    def evacuate(self, server):
        """Return whether it worked. Cinder gives a server a second attachment only in these states."""
        if any(self.cinder.volumes[id]["status"] not in ("in-use", "reserved") for id in server.disks):
            return False
        server.hypervisor_down, server.task = False, None
        return True

    def forget_logins(self):
        self.tokens.clear()

    def handle(self, request):
        self._advance()
        if request.path == "/identity/v3/auth/tokens":
            return self._log_in(request.json["auth"])
        if request.segments in (["volume"], ["compute"]):
            id, code = ("v3.0", 300) if request.segments == ["volume"] else ("v2.1", 200)
            links = [{"rel": "self", "href": f"http://inner.invalid/{id.removesuffix('.0')}/"}]
            return Response(code, {"versions": [{"id": id, "status": "CURRENT", "links": links}]})
        if request.headers.get("X-Auth-Token") not in self.tokens:
            return Response(401, {"error": {"code": 401, "message": "The request requires authentication."}})
        version = request.headers.get("OpenStack-API-Version")
        match request.segments:
            case ["volume", "v3", project, *rest] if project == PROJECT and version == "volume 3.44":
                return self.cinder.handle(request, rest)
            case ["compute", "v2.1", "servers", *rest] if version == "compute 2.60":
                return self._nova(request, rest)
        return Response(404, b"404 Not Found\n\nThe resource could not be found.")

    def _log_in(self, auth):
        self.logins.append(auth)
        identity = auth["identity"]
        if identity["methods"] == ["application_credential"]:
            accepted = identity["application_credential"]["secret"] == self.secret and "scope" not in auth
        elif identity["methods"] == ["token"]:
            accepted = identity["token"]["id"] == TOKEN and "scope" in auth
        else:
            user, project = identity["password"]["user"], auth.get("scope", {}).get("project", {})
            accepted = user["password"] == PASSWORD and "domain" in user and project.keys() & {"id", "domain"}
        if not accepted:
            return Response(401, {"error": {"code": 401, "message": "The request requires authentication."}})
        token = secrets.token_hex(16)
        self.tokens.add(token)
        catalog = [{"type": kind, "endpoints": self._endpoints(kind)} for kind in self.services]
        expires = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
        body = {"expires_at": expires, "catalog": catalog, "project": {"id": PROJECT}}
        return Response(201, {"token": body}, {"X-Subject-Token": token})

    def _endpoints(self, kind):
        """Only the first region's work."""
        urls = [f"{self.url}/{self.services[kind]}", f"{self.url}/elsewhere"]
        return [
            {"interface": "public", "region_id": region, "url": url}
            for region, url in zip(self.regions, urls, strict=False)
        ]

    def _nova(self, request, segments):
        if not segments:
            pattern = request.query.get("name", "")
            found = [each for each in self.servers.values() if re.search(pattern, each.name, re.IGNORECASE)]
            return Response(200, {"servers": [{"id": each.id, "name": each.name} for each in found]})
        if segments[1:2] == ["os-instance-actions"] and segments[0] in self.deletions:
            action = {"action": "delete", "request_id": "req-2"}
            if segments[2:] == ["req-2"]:
                return Response(200, {"instanceAction": action | {"events": self.deletions[segments[0]]}})
            return Response(200, {"instanceActions": [action, {"action": "create", "request_id": "req-1"}]})
        if not (server := self.servers.get(segments[0])):
            return fault(404, f"Instance {segments[0]} could not be found.")
        if request.method != "GET" and server.locked:
            return fault(409, f"Instance {server.id} is locked")
        match request.method, segments[1:]:
            case "GET", []:
                power = 4 if server.status == "SHUTOFF" else 1
                states = {"OS-EXT-STS:task_state": server.task, "OS-EXT-STS:power_state": power}
                return Response(200, {"server": {"id": server.id, "status": server.status, **states}})
            case "GET", ["os-volume_attachments"]:
                return Response(
                    200, {"volumeAttachments": [{"id": id, "volumeId": id} for id in server.disks]}
                )
            case "POST", ["os-volume_attachments"]:
                return self._attach(server, request.json["volumeAttachment"]["volumeId"])
            case "DELETE", ["os-volume_attachments", volume_id]:
                return self._detach(server, volume_id)
            case "POST", ["action"] if request.json == {"os-stop": None}:
                return self._stop(server)
        raise AssertionError(f"Nova has no {request}")

    def _attach(self, server, volume_id):
        if not (volume := self.cinder.volumes.get(volume_id)):
            return fault(404, f"Volume {volume_id} could not be found.")
        if holders := [each.id for each in self.servers.values() if volume_id in each.disks]:
            return fault(
                400, f"Invalid volume: volume {volume_id} is already attached to instances: {holders[0]}"
            )
        if len(server.disks) >= server.max_disks:
            limit = f"The maximum allowed number of disk devices ({server.max_disks + 1})"
            return fault(403, f"{limit} to attach to a single instance has been exceeded.")
        if volume["availability_zone"] != server.zone:
            where = f"Instance is in {server.zone}. Volume is in {volume['availability_zone']}"
            return fault(400, f"Invalid volume: They are not in the same availability_zone. {where}")
        attachment = self.cinder.reserve(volume_id, server.id)
        server.disks.append(volume_id)

        def finish():
            if server.fails_to_attach:
                self.cinder.drop(attachment)
                server.disks.remove(volume_id)
                return
            self.cinder.connect(attachment)
            if self.hypervisor:
                self.hypervisor.plug(server, volume)
            self.cinder.set_status(attachment, "attached")

        self._later(finish)
        return Response(200, {"volumeAttachment": {"id": volume_id, "serverId": server.id}})

    def _detach(self, server, volume_id):
        if volume_id not in server.disks:
            return fault(404, f"Instance {server.id} is not attached to volume {volume_id}")
        if server.task:
            return fault(
                409, f"Cannot 'detach_volume' instance {server.id} while it is in task_state {server.task}"
            )
        if server.hypervisor_down:
            return fault(409, "Service is unavailable at this time.")
        volume = self.cinder.volumes[volume_id]
        if volume["status"] != "in-use":
            return fault(400, "Invalid volume: Unable to detach volume. Volume status must be 'in-use'.")
        volume["status"] = "detaching"

        def finish():
            if server.hung and server.status == "ACTIVE":
                volume["status"] = "in-use"
            else:
                self.detach_by_hand(server, volume_id)

        self._later(finish)
        return Response(202)

    def _stop(self, server):
        if server.status != "ACTIVE" or server.task:
            return fault(409, f"Cannot 'stop' instance {server.id} while it is in state {server.status}")
        server.task = "powering-off"

        def finish():
            if self.hypervisor:
                self.hypervisor.stop(server)
            server.status, server.task = "SHUTOFF", None

        if not server.hypervisor_down:
            self._later(finish)
        return Response(202)

    def _uses(self, attachment):
        server = self.servers.get(attachment["instance"])
        return server and attachment["volume_id"] in server.disks

    def _later(self, finish):
        self.work.append([self.steps, finish])

    def _advance(self):
        for job in [] if self.paused else list(self.work):
            job[0] -= 1
            if job[0] <= 0:
                self.work.remove(job)
                job[1]()
