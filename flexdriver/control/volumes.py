"""A volume's life: made, grown, copied, adopted and deleted. Every step can be repeated."""

from contextlib import suppress

from msgspec.structs import replace

from flexdriver._util.names import check_name
from flexdriver.backends.base import NewVolume, Snapshot, Volume
from flexdriver.control.attacher import Attacher
from flexdriver.errors import AbsentError, DisputedError, InputError, RefusedError
from flexdriver.notes import Origin, VolumeNote
from flexdriver.units import format_size


class Volumes:
    def __init__(self, attacher: Attacher) -> None:
        self._attacher = attacher
        self._backend = attacher.backend
        self._ports = attacher.ports

    def create(self, new: NewVolume, for_claim: str = "") -> Volume:
        check_name(new.name, "volume")
        self._backend.check_parameters(new.parameters)
        if new.source and new.size < new.source.size:
            raise InputError(f"a copy of {new.source.name} needs at least {format_size(new.source.size)}")
        with self._ports.lock_volume(new.name):
            self._ports.check_acting()
            existing = self._existing(new.name)
            earlier = self._ports.note(new.name)
            # The storage may only be hiding the volume that the note is about, with all its data.
            in_doubt = existing is None and earlier is not None and bool(earlier.id) and not new.source
            if existing is None and not in_doubt:
                # Noted first: afterwards nothing would tell a new volume from one that has been used.
                self._note(new.name, self._origin(new), for_claim)
            elif existing and new.source and self._ports.note_of(existing).origin != "cloned":
                raise RefusedError(f"the volume {new.name} exists already, and is not a copy")
            try:
                volume = self._backend.create(new)
            except (InputError, RefusedError):
                if not (existing or in_doubt or for_claim) and self._existing(new.name) is None:
                    self._ports.forget(new.name)
                raise
            if in_doubt and earlier and earlier.id != volume.id:
                self._note(new.name, self._origin(new), for_claim)
            if (note := self._ports.note(new.name)) and not note.id:
                self._ports.change_note(new.name, lambda note: replace(note, id=volume.id))
        if volume.size < new.size:
            raise RefusedError(
                f"the volume {new.name} exists already, with {format_size(volume.size)}; "
                "use `volume expand` to grow it"
            )
        return volume

    def adopt(self, reference: str, name: str) -> Volume:
        with self._ports.lock_volume(check_name(name, "volume")):
            self._ports.check_acting()
            if self._existing(name) is None:
                self._note(name, "adopted")
            volume = self._backend.adopt(reference, name)
            self._ports.change_note(name, lambda note: replace(note, id=volume.id, origin="adopted"))
            return volume

    def delete(self, name: str) -> bool:
        """Return False if it was already gone."""
        with self._ports.lock_volume(check_name(name, "volume")):
            volume = self._existing(name)
            self._ports.check_acting()
            if volume is None:
                if (note := self._ports.note(name)) and note.holder:  # Nothing else says who writes to it.
                    raise DisputedError(note.holder, [name])
                self._backend.abandon(name)
            else:
                with suppress(AbsentError):
                    if holders := self._attacher.storage.holders(volume):
                        raise RefusedError(
                            f"the volume {name} is attached to {holders[0].name}; detach it first"
                        )
                    self._backend.delete(volume)
            self._ports.forget(name)
            return volume is not None

    def grow(self, name: str, size: int) -> Volume:
        """Make it at least size bytes."""
        # Not the volume's own lock: growing may take minutes, and a fence must not wait for it.
        with self._ports.lock_volume(f"{check_name(name, 'volume')}+growth"):
            volume = self._backend.find(name)
            if volume.size >= size:
                return volume
            self._ports.check_acting()
            return self._backend.grow(volume, size)

    def create_snapshot(self, volume: str, name: str) -> Snapshot:
        source = self._backend.find(check_name(volume, "volume"))
        with self._ports.lock_volume(f"{check_name(name, 'snapshot')}+snapshot"):
            self._ports.check_acting()
            snapshot = self._backend.create_snapshot(source, name)
        if snapshot.volume != source.name:
            raise RefusedError(
                f"the snapshot {name} exists already, of {snapshot.volume or 'another volume'}"
            )
        return snapshot

    def delete_snapshot(self, name: str) -> bool:
        """Return False if it was already gone."""
        snapshot = self._snapshot(name)
        if snapshot:
            self._ports.check_acting()
            self._backend.delete_snapshot(snapshot)
        return snapshot is not None

    def source(self, reference: str) -> Volume | Snapshot:
        """Return what NAME, volume/NAME or snapshot/NAME means."""
        kind, _, name = reference.rpartition("/")
        if kind not in ("", "volume", "snapshot"):
            raise InputError(f"{reference!r} is not NAME, volume/NAME or snapshot/NAME")
        check_name(name, kind or "source")
        volume = self._existing(name) if kind != "snapshot" else None
        has_snapshots = kind == "snapshot" or (not kind and "snapshot" not in self._backend.lacks)
        snapshot = self._snapshot(name) if has_snapshots else None
        if volume and snapshot:
            raise InputError(f"{name} is both a volume and a snapshot; say volume/{name} or snapshot/{name}")
        if found := volume or snapshot:
            return found
        raise AbsentError(f"there is no {kind or 'volume or snapshot'} {name}")

    def _existing(self, name: str) -> Volume | None:
        try:
            volume = self._backend.find(name)
        except AbsentError:
            return None
        if volume.name != name:
            raise RefusedError(f"{name} is the name of a PV that uses the volume {volume.name}")
        return volume

    def _snapshot(self, name: str) -> Snapshot | None:
        return next((each for each in self._backend.snapshots() if each.name == name), None)

    def _origin(self, new: NewVolume) -> Origin:
        if new.source:
            return "cloned"
        return "" if self._backend.zeroes_new_volumes else "empty"

    def _note(self, name: str, origin: Origin, for_claim: str = "") -> None:
        self._ports.change_note(
            name, lambda _: VolumeNote(self._ports.backend, name, origin=origin, for_claim=for_claim)
        )
