"""Turns a PV of one front end into one of the other, for the same volume and the same claim.

A PV's source cannot be edited, so the PV is deleted and made again. Until then both versions are kept in
a ConfigMap, from which another run goes on.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from flexdriver._util.deadline import attempts
from flexdriver._util.names import digest
from flexdriver.admin.claims import parse_claim
from flexdriver.admin.cluster_state import ClusterState
from flexdriver.config import FrontEndName
from flexdriver.controller.failover.view import is_unfinished
from flexdriver.controller.provisioning.claims import ACCESS_MODES, FINALIZER, PROVISIONED_BY
from flexdriver.errors import AbsentError, BusyError, DriverError, InputError, RefusedError, describe
from flexdriver.kube.api import Api, ConflictError, compare_and_swap
from flexdriver.kube.objects import (
    PREFIX,
    ConfigMap,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    front_end_of,
)

LABEL = PREFIX + "migration"
MIGRATED = PREFIX + "migrated"
"""An annotation on the claim. A change makes Kubernetes look at the claim again at once."""

_REMOVABLE = ("kubernetes.io/pv-protection", FINALIZER)
_KEPT = ("name", "labels", "annotations", "finalizers", "ownerReferences")
_BIND_SECONDS = 60

Manifest = dict[str, Any]


class Outcome(Struct, frozen=True):
    pv: str
    driver: str
    """The one that it has afterwards, or in a dry run would have."""
    changed: bool = False
    error: str = ""


class _Plan(Struct, frozen=True):
    """It is stored."""

    uid: str
    old: Manifest
    new: Manifest


class Migration:
    def __init__(self, api: Api, cluster: ClusterState, target: FrontEndName) -> None:
        if cluster.report is None:
            raise BusyError(cluster.silence)
        if target not in cluster.front_ends:
            raise InputError(
                f'{target} is not served; add "{target}" to cluster.front_ends first. '
                "The controller sees a changed ConfigMap within about a minute and a half"
            )
        self._api = api
        self._cluster = cluster
        self._target = target
        self._namespace = cluster.report.namespace
        self._begun = {each.data["pv"]: each for each in api.all(ConfigMap, self._namespace, labels=LABEL)}

    def everything(self) -> list[str]:
        cluster = self._cluster
        ours = (pv for pv in cluster.pvs.values() if pv.driver in cluster.drivers)
        return sorted({*self._begun, *(pv.name for pv in ours if front_end_of(pv.driver) != self._target)})

    def pv_named(self, reference: str, namespace: str) -> str:
        if "/" not in (name := reference.removeprefix("pv/")):
            return name
        claim = self._cluster.claims.get(key := "/".join(parse_claim(reference, namespace)))
        if not (claim and claim.spec.volume_name):
            raise AbsentError(f"there is no bound claim {key}")
        return claim.spec.volume_name

    def run(self, names: list[str], dry_run: bool) -> Iterator[Outcome]:
        """One that is refused holds up no other."""
        for name in names:
            try:
                yield self._migrate(name, dry_run)
            except DriverError as error:
                known = self._cluster.pvs.get(name)
                yield Outcome(name, known.driver if known else "", error=describe(error))

    def _migrate(self, name: str, dry_run: bool) -> Outcome:
        changed = False
        if journal := self._begun.pop(name, None):
            plan = msgspec.json.decode(journal.data["plan"], type=_Plan)
            if dry_run:
                return Outcome(name, _driver(plan.new), changed=True)
            changed = self._carry_out(plan, journal)
        manifest = msgspec.json.decode(self._api.request("GET", _path(name)))
        pv = msgspec.convert(manifest, PersistentVolume)
        if pv.driver in self._cluster.drivers and front_end_of(pv.driver) == self._target:
            return Outcome(name, pv.driver, changed)
        plan = _Plan(pv.metadata.uid, _bare(manifest), self._translate(pv, _bare(manifest)))
        self._require_idle(pv)
        if not dry_run:
            metadata = {"name": f"migration-{digest(name, 32)}", "labels": {LABEL: ""}}
            data = {"pv": name, "plan": msgspec.json.encode(plan).decode()}
            journal = self._api.create(ConfigMap, {"metadata": metadata, "data": data}, self._namespace)
            if not self._carry_out(plan, journal):
                raise RefusedError("it has changed or come into use meanwhile, and was left as it was")
        return Outcome(name, _driver(plan.new), changed=True)

    def _translate(self, pv: PersistentVolume, manifest: Manifest) -> Manifest:
        drivers, storage = self._cluster.drivers, self._cluster.storage_of(pv.driver)
        if storage is None:
            raise InputError(f"its driver {pv.driver!r} is none of this installation's")
        if foreign := [each for each in pv.metadata.finalizers if each not in _REMOVABLE]:
            raise RefusedError(f"the finalizer {foreign[0]} would keep it from being replaced")
        if pv.metadata.deletion_timestamp or (
            pv.status.phase in ("Released", "Failed") and _deletes(manifest)
        ):
            raise RefusedError("it is being deleted")
        spec = {
            key: value
            for key, value in manifest["spec"].items()
            if key not in ("csi", "flexVolume", "mountOptions")
        }
        options = {key: value for key, value in pv.options.items() if key not in ("volume", "mountOptions")}
        if self._target == "csi":
            driver = storage.csi_driver
            spec |= _as_csi(pv, driver, options)
        else:
            driver = drivers.of(pv.driver)
            spec |= _as_flex_volume(pv, driver, options, can_alias="alias" not in storage.lacks)
        metadata = dict(manifest["metadata"])
        if pv.metadata.annotations.get(PROVISIONED_BY) == pv.driver:
            metadata["annotations"] = {**pv.metadata.annotations, PROVISIONED_BY: driver}
        return {"metadata": metadata, "spec": spec}

    def _require_idle(self, pv: PersistentVolume) -> None:
        cluster, storage = self._cluster, self._cluster.storage_of(pv.driver)
        assert storage
        if pod := self._user(pv):
            raise RefusedError(f"the pod {pod.key} uses it; stop that pod first")
        if storage.error:
            raise BusyError(f"cannot tell whether it is attached: {storage.error}")
        volume = storage.volumes.get(pv.volume)
        if nodes := cluster.attached_to(pv) or (volume.holders if volume else []):
            raise BusyError(f"it is still attached to {nodes[0]}; try again once it is detached")

    def _user(self, pv: PersistentVolume) -> Pod | None:
        """A pod that has no node yet has not read the PV, and gets the new one."""
        claim = pv.spec.claim_ref
        pods = self._api.all(Pod, claim.namespace) if claim else []
        key = f"{claim.namespace}/{claim.name}" if claim else ""
        return next(
            (pod for pod in pods if pod.spec.node_name and is_unfinished(pod) and key in pod.claims), None
        )

    def _carry_out(self, plan: _Plan, journal: ConfigMap) -> bool:
        """Leave the PV whole, in one version or the other. Return whether it is the new one."""
        old = msgspec.convert(plan.old, PersistentVolume)
        if self._remove(plan):
            # Looked at again now, since no pod can begin to use a PV that is not there.
            with suppress(ConflictError):
                self._api.create(PersistentVolume, plan.old if self._user(old) else plan.new)
        now = self._api.get(PersistentVolume, old.name)
        if now is None:
            raise BusyError("it has been deleted again; run this once more")
        self._api.delete(journal)
        self._await_binding(now)
        return now.driver == _driver(plan.new)

    @compare_and_swap
    def _remove(self, plan: _Plan) -> bool:
        """Return whether the PV is gone. It stays if it is another, or is no longer what the plan was for."""
        api, name = self._api, plan.old["metadata"]["name"]
        try:
            manifest = msgspec.json.decode(api.request("GET", _path(name)))
        except AbsentError:
            return True
        pv = msgspec.convert(manifest, PersistentVolume)
        if pv.metadata.uid != plan.uid:
            return False
        if not pv.metadata.deletion_timestamp:
            retained = {**plan.old["spec"], "persistentVolumeReclaimPolicy": "Retain"}
            if manifest["spec"] not in (plan.old["spec"], retained):
                return False
            version = {"resourceVersion": pv.metadata.resource_version}
            api.patch(
                PersistentVolume,
                name,
                {"metadata": version, "spec": {"persistentVolumeReclaimPolicy": "Retain"}},
            )
            api.delete(pv)
        with suppress(AbsentError):
            body = {"metadata": {"uid": plan.uid, "$deleteFromPrimitiveList/finalizers": _REMOVABLE}}
            left = api.patch(PersistentVolume, name, body, style="strategic").metadata.finalizers
            if foreign := [each for each in left if each not in _REMOVABLE]:
                raise RefusedError(f"the finalizer {foreign[0]} keeps it; once that has gone, run this again")
        return True

    def _await_binding(self, pv: PersistentVolume) -> None:
        owner = pv.spec.claim_ref
        for _ in attempts(_BIND_SECONDS, pause=0.5) if owner and owner.uid else ():
            assert owner
            claim = self._api.get(PersistentVolumeClaim, owner.name, owner.namespace)
            if not claim or claim.metadata.uid != owner.uid:
                return
            fresh = self._api.get(PersistentVolume, pv.name)
            if claim.status.phase == "Bound" and fresh and fresh.status.phase == "Bound":
                return
            body = {"metadata": {"annotations": {MIGRATED: f"{time.time():.1f}"}}}
            self._api.patch(PersistentVolumeClaim, owner.name, body, owner.namespace)
        if owner and owner.uid:
            raise BusyError(
                f"it is whole, but Kubernetes has not bound {owner.namespace}/{owner.name} again yet"
            )


def _as_csi(pv: PersistentVolume, driver: str, options: dict[str, str]) -> Manifest:
    if pv.spec.access_modes[0] not in ACCESS_MODES:
        raise RefusedError(f"its first access mode is {pv.spec.access_modes[0]}, which CSI would not mount")
    source = {
        "driver": driver,
        "volumeHandle": pv.volume,
        "fsType": pv.fs_type or "ext4",
        "volumeAttributes": options,
    }
    return {"csi": source, "mountOptions": pv.mount_options}


def _as_flex_volume(
    pv: PersistentVolume, driver: str, options: dict[str, str], *, can_alias: bool
) -> Manifest:
    if pv.spec.volume_mode == "Block" or "ReadWriteOncePod" in pv.spec.access_modes:
        raise RefusedError("FlexVolume has neither raw block volumes nor ReadWriteOncePod")
    if pv.volume != pv.name:
        if not can_alias:
            raise RefusedError(f"on this storage, a FlexVolume PV must have its volume's name, {pv.volume}")
        options = {**options, "volume": pv.volume}
    # Kubernetes ignores a FlexVolume PV's readOnly.
    if flags := [*pv.mount_options, *["ro"] * bool(pv.spec.csi and pv.spec.csi.read_only)]:
        options = {**options, "mountOptions": ",".join(flags)}
    return {"flexVolume": {"driver": driver, "fsType": pv.fs_type, "options": options}}


def _bare(manifest: Manifest) -> Manifest:
    """Return a PV without what the API server sets."""
    metadata = {key: value for key, value in manifest["metadata"].items() if key in _KEPT}
    return {"metadata": metadata, "spec": manifest["spec"]}


def _deletes(manifest: Manifest) -> bool:
    return bool(manifest["spec"].get("persistentVolumeReclaimPolicy") == "Delete")


def _driver(manifest: Manifest) -> str:
    return msgspec.convert(manifest, PersistentVolume).driver


def _path(name: str) -> str:
    return f"/api/v1/persistentvolumes/{quote(name, safe='')}"
