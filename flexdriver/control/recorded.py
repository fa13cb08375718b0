"""Holders for storage that cannot fence: they are kept in the volume's note.

A node asks for that note before each login. Where the storage admits any host, the note also keeps
the volume and its locator, so that a move does not need the storage's API, which may have died
with the node.
"""

from msgspec.structs import replace

from flexdriver.backends.base import Access, AnyBackend, Holder, Host, Volume
from flexdriver.control.site import Site, VolumeNote
from flexdriver.errors import AbsentError, BusyError, RefusedError
from flexdriver.locator import Locator


class RecordedHolders:
    """Has the methods of a backend that the one-writer rule uses."""

    def __init__(self, backend: AnyBackend, site: Site) -> None:
        self._backend = backend
        self._site = site
        self._maps = not backend.admits_any_host

    def find(self, name: str) -> Volume:
        note = None if self._maps else self._site.note(name)
        if note and note.locator:
            return Volume(name, note.id, Locator.parse(note.locator).size, details=note.details)
        return self._backend.find(name)

    def holders(self, volume: Volume) -> list[Holder]:
        mapped = self._backend.holders(volume) if self._maps else []
        return self._with_recorded(mapped, self._site.note_of(volume))

    def all_holders(self) -> dict[str, list[Holder]]:
        holders = self._backend.all_holders() if self._maps else {}
        for note in self._site.notes():
            holders[note.volume] = self._with_recorded(holders.get(note.volume, []), note)
        return holders

    def held_by(self, host: Host) -> dict[str, Locator]:
        notes = [note for note in self._site.notes() if note.holder == host.node.name]
        if self._maps:
            held = self._backend.held_by(host)
        else:
            held = {note.volume: Locator.parse(note.locator) for note in notes}
        leaving = {note.volume for note in notes if note.releasing}
        return {name: locator for name, locator in held.items() if name not in leaving}

    def map(self, volume: Volume, host: Host) -> None:
        locator = "" if self._maps else self._site.note_of(volume).locator or self._learn(volume, host)

        def take(note: VolumeNote) -> VolumeNote:
            if note.holder not in ("", host.node.name):
                raise RefusedError(f"the volume {volume.name} is attached to {note.holder}")
            return replace(
                note,
                id=volume.id,
                holder=host.node.name,
                releasing=False,
                locator=locator,
                details=volume.details,
            )

        self._site.change_note(volume.name, take)
        if self._maps:
            self._backend.map(volume, host)

    def access(self, volume: Volume, host: Host) -> Access:
        note = self._site.note_of(volume)
        if note.holder != host.node.name or note.releasing:
            raise BusyError(f"the attachment of {volume.name} to {host.node.name} is unfinished")
        if not self._maps:
            access = Access(Locator.parse(note.locator), self._site.kept_login(volume.name))
        elif any(holder.id == host.id for holder in self._backend.holders(volume)):
            access = self._backend.access(volume, host)
        else:
            raise BusyError(f"the storage has not mapped {volume.name} to {host.node.name} yet")
        parameters = [pair for pair in access.locator.parameters if pair[0] != "ask"]
        if self._site.has_agents:
            parameters.append(("ask", "1"))
        return replace(access, locator=replace(access.locator, parameters=tuple(parameters)))

    def revoke(self, volume: Volume, host: Host) -> None:
        """Refuse the host's logins and leave the volume out of its lists. It is still the holder."""
        node = host.node.name
        self._site.change_note(
            volume.name,
            lambda note: (
                replace(note, id=volume.id, holder=node, releasing=True)
                if note.holder in ("", node)
                else note
            ),
        )

    def unmap(self, volume: Volume, host: Host) -> None:
        if self._maps:
            self._backend.unmap(volume, host)
        self._site.change_note(
            volume.name,
            lambda note: replace(note, holder="", releasing=False) if note.holder == host.node.name else note,
        )

    def _learn(self, volume: Volume, host: Host) -> str:
        access = self._backend.access(volume, host)
        if access.chap:
            self._site.keep_login(volume.name, access.chap)
        return str(access.locator)

    def _with_recorded(self, mapped: list[Holder], note: VolumeNote) -> list[Holder]:
        if not note.holder:
            return mapped
        try:
            host_id = self._backend.host(self._site.node(note.holder)).id
        except AbsentError:
            host_id = note.holder  # Still the holder, though nothing else is known of it.
        return [Holder(host_id, note.holder), *(holder for holder in mapped if holder.id != host_id)]
