"""The site in a cluster: nodes are reached through their records, and notes are volume records."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random

from flexdriver import sealing
from flexdriver.backends.base import Access, AnyBackend, Holder, Host, Node
from flexdriver.config import ClusterConfig, Config
from flexdriver.control.leadership import Leadership
from flexdriver.control.site import Request, Site
from flexdriver.errors import AbsentError, BusyError, DisputedError, DriverError, RefusedError
from flexdriver.kube import objects
from flexdriver.kube.api import Api, ConflictError
from flexdriver.kube.objects import Secret
from flexdriver.kube.records import Answer, HeldList, NodeRecord, VolumeRecord, volume_record_name
from flexdriver.kube.view import View
from flexdriver.locator import Chap, Locator
from flexdriver.notes import VolumeNote

BACKEND_LABEL = objects.PREFIX + "backend"

ProofOfOff = Callable[[AnyBackend, Host], bool]

compare_and_swap = retry(
    retry=retry_if_exception_type(ConflictError),
    stop=stop_after_attempt(20),
    wait=wait_random(0, 0.05),
    reraise=True,
)


class InCluster(Site):
    has_agents = True
    watches_mounts = True

    def __init__(self, backend: str, config: Config, api: Api, view: View, leadership: Leadership) -> None:
        super().__init__(backend, config.state_dir)
        self._cluster = config.cluster or ClusterConfig()
        self._driver = config.backend(backend).driver
        self._api = api
        self._view = view
        self._leadership = leadership
        self._claiming = threading.Lock()
        self.proof_of_off: ProofOfOff = super().is_off
        self.is_paused: Callable[[], object] = lambda: False

    def later(self, job: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # A fence must not fail for want of a thread. The next map sends a list.
            threading.Thread(target=job, name="list", daemon=True).start()

    def check_acting(self) -> None:
        self._leadership.check()

    def is_off(self, backend: AnyBackend, host: Host) -> bool:
        return self.proof_of_off(backend, host)

    def node(self, name: str) -> Node:
        record = self._view.records.get(name) or self._api.get(NodeRecord, name) or self._new_record(name)
        status = record.status
        return Node(name, status.iqns, status.wwpns, record.spec.provider_id, record.spec.address)

    def claimant(self, host_id: str) -> str | None:
        records = self._view.records_by_host[f"{self.backend}/{host_id}"]
        return records[0].name if records else None

    def claimed_host(self, node: str) -> str | None:
        record = self._view.records.get(node)
        return record.spec.hosts.get(self.backend) if record else None

    def knows(self, holder: Holder, besides: str) -> bool:
        # Ubiquity's attachments came with no claim, but it named each host after its node.
        node = self.claimant(holder.id) or holder.name
        return node != besides and self._view.records.get(node) is not None

    def machine_key(self, node: str) -> str:
        record = self._view.records.get(node)
        return record.status.public_key if record else ""

    def mounted_on(self, name: str) -> dict[str, int]:
        return {
            record.name: each.generation
            for record in self._view.records_by_mount[f"{self.backend}/{name}"]
            for each in record.status.volumes[self.backend]
            if each.alive and name in (each.pv, each.volume)
        }

    def has_other_user(self, node: str, volume: str, pv: str) -> bool:
        twins = [each for each in self._view.pvs_by_volume[f"{self._driver}/{volume}"] if each.name != pv]
        if not twins:
            return False
        # Kubernetes drops a PV from this list before it detaches it, so the last detach finds no other.
        if {twin.attachment for twin in twins} & _attachments(self._api.get(objects.Node, node)):
            return True
        pods = (pod for pod in self._view.pods_by_node[node] if pod.status.phase == "Pending")
        return any(self._view.pv_of(claim) in twins for pod in pods for claim in pod.claims)

    def claim(self, host: Host) -> None:
        node = host.node.name
        if self.claimant(host.id) == node:
            return
        with self._claiming:
            for other in self._view.records_by_host[f"{self.backend}/{host.id}"]:
                if other.name != node:
                    self._take_claim_from(other, host)
            self._patch(node, {"hosts": {self.backend: host.id}})
            if not self._view.records.wait(
                node, lambda seen: seen.spec.hosts.get(self.backend) == host.id, 10
            ):
                raise BusyError("the controller's view of the cluster is behind; try again")

    def requests(self, node: str) -> dict[str, Request]:
        return msgspec.convert(self._record(node).spec.requests.get(self.backend, {}), dict[str, Request])

    def nodes_with(self, request: Request) -> set[str]:
        stored = msgspec.to_builtins(request)
        return {
            record.name
            for record in self._view.records.values()
            if stored in record.spec.requests.get(self.backend, {}).values()
        }

    def save_request(self, node: str, token: str, request: Request | None) -> None:
        self._patch(node, {"requests": {self.backend: {token: request}}})

    def clean(self, node: str, read: Callable[[], list[Locator]]) -> None:
        token, seconds = self._send_list(node, read), self._cluster.agent_timeout
        if record := self._view.records.wait(
            node, lambda record: self._answer(record).covers(token), seconds
        ):
            if kept := self._answer(record).kept:
                raise DisputedError(node, kept)
            return
        if error := self._answer(self._record(node)).error:
            raise BusyError(f"{node} could not cut off its stale devices: {error}")
        raise BusyError(
            f"the flexdriver agent on {node} has not answered within {seconds:g} s, so the node may still "
            "have stale devices; check that the node and its flexdriver pod are running"
        )

    def announce(self, node: str, read: Callable[[], list[Locator]]) -> None:
        if not self.is_paused():  # Rule 12: no map waits for this list.
            self._send_list(node, read)

    def may_have_leftovers(self, node: str, pv: str) -> bool:
        if (record := self._view.records.get(node)) is None:
            return False
        has_device = any(
            each.pv == pv and not each.dead for each in record.status.volumes.get(self.backend, ())
        )
        has_locator = pv in record.spec.locators.get(self.backend, {})
        return has_device or has_locator or bool(record.spec.logins.get(self.backend))

    def pending_list_omits(self, node: str, locator: Locator) -> bool:
        pending = self._record(node).unanswered(self.backend)
        return pending is not None and locator.disk not in {
            Locator.parse(each).disk for each in pending.locators
        }

    def hand_over(self, node: str, pv: str, access: Access) -> None:
        spec: dict[str, object] = {"locators": {self.backend: {pv: str(access.locator)}}}
        if access.chap:
            spec["logins"] = {self.backend: {access.locator.disk: self._seal(access.chap, node)}}
        self._patch(node, spec)

    def note(self, name: str) -> VolumeNote | None:
        record = self._api.get(VolumeRecord, self._record_name(name))
        return record.note if record else None

    def notes(self) -> list[VolumeNote]:
        notes = []
        for record in self._api.all(VolumeRecord, labels=f"{BACKEND_LABEL}={self.backend}"):
            with suppress(DriverError):  # Work on that one volume fails, and names the record.
                notes.append(record.note)
        return notes

    @compare_and_swap
    def change_note(self, name: str, change: Callable[[VolumeNote], VolumeNote]) -> None:
        record = self._api.get(VolumeRecord, self._record_name(name))
        old = record.note if record else VolumeNote(self.backend, name)
        new = msgspec.to_builtins(change(old))
        if record is None:
            metadata = {"name": self._record_name(name), "labels": {BACKEND_LABEL: self.backend}}
            self._api.create(VolumeRecord, {"metadata": metadata, "spec": new})
        elif new != (known := msgspec.to_builtins(old)):
            # Null clears a field. Those that only a later release knows are left as they are.
            spec = dict.fromkeys(known) | new
            version = {"resourceVersion": record.metadata.resource_version}
            self._api.patch(VolumeRecord, record.name, {"metadata": version, "spec": spec})

    def forget(self, name: str) -> None:
        if record := self._api.get(VolumeRecord, self._record_name(name)):
            if record.spec.get("locator") and (secret := self._login_secret(name)):
                self._api.delete(secret)
            self._api.delete(record)

    def keep_login(self, name: str, chap: Chap) -> None:
        body = {"metadata": {"name": self._login_name(name)}, "stringData": msgspec.structs.asdict(chap)}
        try:
            self._api.create(Secret, body, self._cluster.namespace)
        except ConflictError:
            self._api.patch(Secret, self._login_name(name), body, self._cluster.namespace)

    def kept_login(self, name: str) -> Chap | None:
        secret = self._login_secret(name)
        return Chap(secret.data["user"].decode(), secret.data["password"].decode()) if secret else None

    def _new_record(self, node: str) -> NodeRecord:
        """Wait for the record of a Node that has only just joined, or of a new installation."""
        if self._api.get(objects.Node, node) is None:
            # A deleted Node's record stays for as long as its host holds anything.
            raise AbsentError(f"there is no node {node}")
        if record := self._view.records.wait(node, lambda _: True, 10):
            return record
        raise BusyError(f"the node {node} has no record yet; try again")

    def _take_claim_from(self, other: NodeRecord, host: Host) -> None:
        """A machine may come back under a new name, once its old Node is gone."""
        if self._api.get(objects.Node, other.name):
            shared = ", ".join(
                {*host.node.iqns, *host.node.wwpns} & {*other.status.iqns, *other.status.wwpns}
            )
            raise RefusedError(
                f"{host.node.name} and {other.name} are one host to the storage ({shared or host.name}), so "
                f"neither could be fenced from the other; give {host.node.name} an initiator name of its own"
            )
        self._patch(other.name, {"hosts": {self.backend: None}})

    def _seal(self, chap: Chap, node: str) -> str:
        key = self._record(node).status.public_key
        if not key:
            raise BusyError(f"the flexdriver agent on {node} has not published its key yet; is it running?")
        return sealing.seal(chap, key)

    def _send_list(self, node: str, read: Callable[[], list[Locator]]) -> str:
        before = self._record(node)
        locators = read()
        sent = HeldList(os.urandom(8).hex(), tuple(map(str, locators)))
        spec: dict[str, object] = {"lists": {self.backend: {"token": sent.token, "locators": sent.locators}}}
        spent = self._spent(before, {locator.disk for locator in locators})
        spec |= {field: {self.backend: dict.fromkeys(keys)} for field, keys in spent.items() if keys}
        self.check_acting()
        for record in self._versions(before):
            if record.spec.lists.get(self.backend) != before.spec.lists.get(self.backend):
                break
            with suppress(ConflictError):
                version = {"resourceVersion": record.metadata.resource_version}
                self._api.patch(NodeRecord, node, {"metadata": version, "spec": spec})
                return sent.token
        raise BusyError(f"another controller is sending lists to {node}; try again")

    def _spent(self, record: NodeRecord, listed: set[str]) -> dict[str, set[str]]:
        """Return the keys of what was handed over, where both the storage and Kubernetes call it over."""
        handed = record.spec.locators.get(self.backend, {})
        disks = {pv: Locator.parse(text).disk for pv, text in handed.items()}
        attached = _attachments(self._view.nodes.get(record.name))
        current = listed | {disk for pv, disk in disks.items() if f"{self._driver}/{pv}" in attached}
        return {
            "logins": record.spec.logins.get(self.backend, {}).keys() - current,
            "locators": {pv for pv, disk in disks.items() if disk not in current},
        }

    def _versions(self, first: NodeRecord) -> Iterator[NodeRecord]:
        """Yield a record, then fresh reads of it: the agent's own writes also cause conflicts."""
        yield first
        for _ in range(20):
            yield self._record(first.name)

    def _record(self, node: str) -> NodeRecord:
        if record := self._api.get(NodeRecord, node):
            return record
        raise RefusedError(f"the record of the node {node} has been deleted; try again")

    def _patch(self, node: str, spec: dict[str, object]) -> None:
        self._api.patch(NodeRecord, node, {"spec": spec})

    def _answer(self, record: NodeRecord) -> Answer:
        return record.status.answers.get(self.backend, Answer())

    def _record_name(self, volume: str) -> str:
        return volume_record_name(self.backend, volume)

    def _login_name(self, volume: str) -> str:
        return f"login-{self._record_name(volume)}"

    def _login_secret(self, volume: str) -> Secret | None:
        return self._api.get(Secret, self._login_name(volume), self._cluster.namespace)


def _attachments(node: objects.Node | None) -> set[str]:
    return {each.name for each in node.status.volumes_attached} if node else set()
