"""Gives a snapshot's copy, or an adopted volume, a bound claim.

The admin's own account makes the claim, first, so that a StatefulSet cannot make an empty one meanwhile.
The controller then makes the volume and its PV. A repeat goes on from either.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from flexdriver._util.deadline import attempts
from flexdriver.admin.operation import Operation, OperationContext
from flexdriver.admin.tasks import run_in_controller
from flexdriver.backends.base import NewVolume, Snapshot, Volume
from flexdriver.control.volumes import SnapshotFacts, Volumes
from flexdriver.controller.provisioning import claims, identity
from flexdriver.errors import AbsentError, BusyError, DriverError, InputError, RefusedError
from flexdriver.kube.api import Api, ConflictError
from flexdriver.kube.objects import OBJECT_NAME, PersistentVolume, PersistentVolumeClaim, StorageClass

_BIND_SECONDS = 120


class Offer(Struct, frozen=True):
    """What a claim must ask for."""

    backend: str
    size: int
    storage_class: str
    fs_type: str
    volume_mode: str
    can_grow: bool


class Bound(Struct, frozen=True):
    claim: str
    pv: str
    offer: Offer


class MakeOffer(Operation[Offer], frozen=True):
    NAME = "claim-offer"

    origin: str
    """snapshot/NAME or volume/NAME."""
    storage_class: str = ""
    fs_type: str = ""

    def run(self, context: OperationContext) -> Offer:
        driver, source = _find(context, self.origin)
        attacher, cache = context.attachers[driver], context.services.runtime.cache
        facts = SnapshotFacts()
        if isinstance(source, Snapshot):
            facts = Volumes(attacher).facts_of(source)
            if not facts.volume_mode:  # Then its volume's PV may tell.
                with suppress(DriverError):
                    facts = identity.snapshot_facts(attacher, cache.pvs_of(driver, source.volume))
        if self.fs_type and facts.fs_type not in ("", self.fs_type):
            raise InputError(f"the {self.origin} holds {facts.fs_type}, not {self.fs_type}")
        classes = {
            each.name: each for each in cache.classes.values() if cache.drivers.of(each.provisioner) == driver
        }
        chosen = choose_class(
            classes, self.storage_class or (facts.storage_class if facts.storage_class in classes else "")
        )
        order = replace(
            claims.order_from(chosen.parameters, 0), volume_mode=facts.volume_mode or "Filesystem"
        )
        context.services.runtime.front_ends.of(chosen.provisioner).check_order(order)
        claims.check_parameters(order, attacher.backend)
        fs_type = facts.fs_type or self.fs_type or order.fs_type
        can_grow = chosen.allow_volume_expansion and "grow" not in attacher.backend.lacks
        return Offer(attacher.ports.backend, source.size, chosen.name, fs_type, order.volume_mode, can_grow)


class MakePv(Operation[None], frozen=True):
    NAME = "claim-bind"

    origin: str
    namespace: str
    claim: str
    fs_type: str
    topology: dict[str, str] = {}

    def run(self, context: OperationContext) -> None:
        runtime, attacher = context.services.runtime, context.attacher
        claim = runtime.api.get(PersistentVolumeClaim, self.claim, self.namespace)
        storage_class = runtime.cache.classes.get(claim.class_name) if claim else None
        if not (claim and storage_class and claim.metadata.annotations.get(claims.ORIGIN) == self.origin):
            raise RefusedError(f"the claim {self.namespace}/{self.claim} or its class has gone")
        name, source = claim.spec.volume_name, _find(context, self.origin)[1]
        if (pv := runtime.api.get(PersistentVolume, name)) and claims.are_bound(claim, pv):
            return
        if users := [pv] if pv else runtime.cache.pvs_of(context.driver, name):
            raise RefusedError(f"the PV {users[0].name} has that name or that volume already")
        order = replace(claims.order_for(claim, storage_class, None), fs_type=self.fs_type)
        if isinstance(source, Snapshot):
            new = NewVolume(name, source.size, order.parameters, self.topology or order.topology, source)
            volume = Volumes(attacher).create(new)
        elif source.name == name:  # Its data exists nowhere else.
            volume, storage_class = source, replace(storage_class, reclaim_policy="Retain")
        else:
            raise RefusedError(f"the claim {claim.key} asks for the PV {name}, not for {source.name}")
        spec = runtime.front_ends.of(storage_class.provisioner).volume_source(
            storage_class.provisioner, name, order
        )
        annotations = identity.annotations_for(attacher.backend, volume)
        with suppress(ConflictError):
            runtime.api.create(
                PersistentVolume, claims.pv_for(claim, storage_class, spec, volume, annotations)
            )


def choose_class(classes: dict[str, StorageClass], name: str) -> StorageClass:
    """classes are those that would do. With no name, take the only one, or the cluster's default."""
    defaults = [
        each
        for each in classes.values()
        if each.metadata.annotations.get("storageclass.kubernetes.io/is-default-class") == "true"
    ]
    found = (
        [each for each in classes.values() if each.name == name]
        if name
        else defaults or list(classes.values())
    )
    if len(found) == 1:
        return found[0]
    if not classes:
        raise InputError(
            "no StorageClass has this driver; make one, as in daemonset/examples/storageclass.yaml"
        )
    raise InputError(f"pass one of these as --class: {', '.join(sorted(classes))}")


def parse_claim(reference: str, namespace: str) -> tuple[str, str]:
    """reference is NAMESPACE/CLAIM, pvc/CLAIM or CLAIM."""
    prefix, _, name = reference.rpartition("/")
    namespace = namespace if prefix in ("", "pvc") else prefix
    if not (re.fullmatch(OBJECT_NAME, namespace) and re.fullmatch(OBJECT_NAME, name)):
        raise InputError(f"{reference[:300]!r} is not NAMESPACE/CLAIM, in lower-case letters, digits and '-'")
    return namespace, name


def require_pv_name(name: str) -> None:
    if not re.fullmatch(OBJECT_NAME, name):
        raise InputError(f"{name[:300]!r} cannot be a PV's name; use lower-case letters, digits and '-'")


def give_claim(
    api: Api,
    wanted: MakeOffer,
    to: tuple[str, str],
    backend: str | None,
    topology: dict[str, str],
    progress: Callable[[str], None],
) -> Bound:
    (namespace, name), origin = to, wanted.origin
    offer = run_in_controller(api, wanted, backend)
    claim = api.get(PersistentVolumeClaim, name, namespace)
    # A claim that is bound may have been written to since, and is no copy any more.
    if claim and (claim.metadata.annotations.get(claims.ORIGIN) != origin or claim.status.phase != "Pending"):
        raise RefusedError(
            f"the claim {claim.key} exists; name another, or stop its pods and delete it first"
        )
    if claim is None:
        kind, _, source = origin.partition("/")
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": claims.quantity(offer.size)}},
            "storageClassName": offer.storage_class,
            "volumeMode": offer.volume_mode,
            "volumeName": source if kind == "volume" else f"restored-{os.urandom(12).hex()}",
        }
        metadata = {"name": name, "annotations": {claims.ORIGIN: origin}}
        claim = api.create(PersistentVolumeClaim, {"metadata": metadata, "spec": spec}, namespace)
    try:
        run_in_controller(
            api, MakePv(origin, namespace, name, offer.fs_type, topology), offer.backend, progress
        )
    except DriverError as error:
        raise DriverError(f"{error}; the claim {claim.key} waits: run this again, or delete it") from None
    for _ in attempts(_BIND_SECONDS, pause=0.2):
        if (now := api.get(PersistentVolumeClaim, name, namespace)) and now.status.phase == "Bound":
            return Bound(claim.key, claim.spec.volume_name, offer)
    raise BusyError(f"Kubernetes has not bound the claim yet; see `flexdriver explain {claim.key}`")


def _find(context: OperationContext, origin: str) -> tuple[str, Volume | Snapshot]:
    found = []
    for driver, attacher in context.chosen.items():
        if not (origin.startswith("snapshot/") and "snapshot" in attacher.backend.lacks):
            with suppress(AbsentError):
                found.append((driver, Volumes(attacher).source(origin)))
    if len(found) > 1:
        raise InputError(f"several backends have the {origin}: put --backend NAME before the command")
    if not found:
        raise AbsentError(f"there is no {origin.replace('/', ' ', 1)}")
    return found[0]
