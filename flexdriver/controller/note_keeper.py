"""Adds to the volumes' notes what only the nodes can show: a first mount, and who the holder is."""

from collections.abc import Iterator

from msgspec.structs import replace

from flexdriver.control.attacher import Attacher
from flexdriver.controller.reconciler import Reconciler
from flexdriver.controller.runtime import Runtime
from flexdriver.kube.objects import Pod
from flexdriver.kube.records import NodeRecord, VolumeRecord
from flexdriver.notes import VolumeNote, volume_record_name


class NoteKeeper(Reconciler):
    """Its keys are the names of volume records."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, "note of", workers=2)
        self._drivers = {each.ports.backend: driver for driver, each in runtime.attachers.items()}
        self._mounted: set[str] = set()
        """A short mount may be over by the time that its key is handled."""
        self.follow(self.cache.volume_records, self._of_note)
        self.follow(self.cache.records, self._of_node)
        self.follow(self.cache.pods, self._of_pod)

    def reconcile(self, key: str) -> None:
        record = self.cache.volume_records.get(key)
        if record and (driver := self._drivers.get(record.note.backend)):
            attacher, note = self.runtime.attachers[driver], record.note
            if self._updated(attacher, key, note) != note:
                attacher.ports.check_acting()
                if attacher.ports.note(note.volume):
                    attacher.ports.change_note(note.volume, lambda fresh: self._updated(attacher, key, fresh))
        self._mounted.discard(key)

    def _updated(self, attacher: Attacher, key: str, note: VolumeNote) -> VolumeNote:
        reports = attacher.ports.mounted_on(note.volume)
        if note.awaits_mount and (reports or key in self._mounted):
            note = replace(note, origin="", offered_to="", awaits_mount=False)
        # Whoever has it mounted is the holder, with a new key too, or with a note of an earlier release.
        if note.holder in reports and (machine_key := attacher.ports.machine_key(note.holder)):
            note = replace(note, machine=(note.holder, machine_key))
        return note

    def _of_note(self, record: VolumeRecord) -> list[str]:
        return [record.name] if _needs_watching(record) else []

    def _of_node(self, record: NodeRecord) -> Iterator[str]:
        for backend, volumes in record.status.volumes.items():
            for each in volumes:
                if each.mounted:
                    yield from self._saw_mount(backend, each.volume or each.pv)

    def _of_pod(self, pod: Pod) -> Iterator[str]:
        """A second witness, for a node whose agent is down. A pod can fail without a mount."""
        for claim in pod.claims if pod.status.phase in ("Running", "Succeeded") else ():
            if (pv := self.cache.pv_of(claim)) and pv.driver in self.cache.drivers:
                yield from self._saw_mount(self.attacher_of(pv.driver).ports.backend, pv.volume)

    def _saw_mount(self, backend: str, volume: str) -> Iterator[str]:
        record = self.cache.volume_records.get(volume_record_name(backend, volume))
        if record and _needs_watching(record):
            self._mounted.add(record.name)
            yield record.name


def _needs_watching(record: VolumeRecord) -> bool:
    return bool(record.spec.get("awaitsMount") or record.spec.get("holder"))
