"""Whether the volume that the storage shows, or does not show, is the one that a PV was made for."""

from msgspec import structs

from flexdriver._util.names import digest
from flexdriver.backends.base import AnyBackend, Volume
from flexdriver.control.attacher import Attacher
from flexdriver.control.volumes import SnapshotFacts
from flexdriver.controller.provisioning.claims import STORAGE, VOLUME_ID, is_provisioned
from flexdriver.errors import AbsentError, RefusedError
from flexdriver.kube.objects import PersistentVolume

_NEIGHBOURS_ASKED = 5


def annotations_for(backend: AnyBackend, volume: Volume) -> dict[str, str]:
    return {VOLUME_ID: volume.id, STORAGE: _storage_of(backend)}


def find(attacher: Attacher, name: str) -> Volume | None:
    try:
        return attacher.backend.find(name)
    except AbsentError:
        return None


def require_same(attacher: Attacher, pv: PersistentVolume, volume: Volume) -> None:
    """Refuse a namesake. A PV that was written by hand means whichever volume has the name."""
    if is_provisioned(pv) and (known := _known_id(attacher, pv)) not in ("", volume.id):
        raise RefusedError(
            f"the storage's volume {volume.name} has the id {volume.id}, and this PV was made for {known}; "
            f"check the config, or if it is the same data: kubectl annotate --overwrite pv {pv.name} "
            f"{VOLUME_ID}={volume.id}"
        )


def snapshot_facts(attacher: Attacher, pvs: list[PersistentVolume]) -> SnapshotFacts:
    """Return what a restore will need to know of the volume that these PVs name. Refuse a namesake."""
    if not pvs:
        return SnapshotFacts()
    pv = max(pvs, key=lambda each: each.spec.claim_ref is not None)
    require_same(attacher, pv, attacher.backend.find(pv.volume))
    claim = pv.spec.claim_ref
    return SnapshotFacts(
        claim=f"{claim.namespace}/{claim.name}" if claim else "",
        fs_type="" if pv.spec.volume_mode == "Block" else pv.fs_type or "ext4",
        volume_mode=pv.spec.volume_mode,
        storage_class=pv.spec.storage_class_name,
    )


def require_gone(attacher: Attacher, pv: PersistentVolume, pvs: list[PersistentVolume]) -> None:
    """Refuse to believe that a PV's volume is gone, unless this is the storage that it was made on.

    It is if the config is the same as then, or if it shows a volume that was made under that config.
    pvs are all of its backend's.
    """
    made_on = pv.metadata.annotations.get(STORAGE)
    if made_on == _storage_of(attacher.backend):
        return
    neighbours = [
        each
        for each in pvs
        if each.name != pv.name and is_provisioned(each) and each.metadata.annotations.get(STORAGE) == made_on
    ]
    if not (made_on or neighbours or _known_id(attacher, pv)):
        return  # Nothing says that it exists, and nothing could show more.
    neighbours.sort(key=lambda each: each.status.phase != "Bound")
    if not any(find(attacher, each.volume) for each in neighbours[:_NEIGHBOURS_ASKED]):
        raise RefusedError(
            f"the storage has no volume {pv.volume}, but the config may have changed since it was made; "
            "check installation and the backend's table, or if the volume is really gone, set this PV's "
            "policy to Retain and delete it"
        )


def _known_id(attacher: Attacher, pv: PersistentVolume) -> str:
    if known := pv.metadata.annotations.get(VOLUME_ID):
        return known
    note = attacher.ports.note(pv.volume)
    return note.id if note else ""


def _storage_of(backend: AnyBackend) -> str:
    """Sum up the config. Defaults are left out, so that a release with a new key gives the same sum."""
    fields = structs.fields(backend.settings) if backend.settings is not None else ()
    given = {
        each.name: value for each in fields if (value := getattr(backend.settings, each.name)) != each.default
    }
    context = backend.context
    return digest(repr([context.installation, str(context.state_dir), sorted(given.items())]), 16)
