"""Stores volume records in a cluster: an object for each, and a Secret for a login that must be kept."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from flexdriver._util.batching import Batcher
from flexdriver.core.environment import VolumeRecordStore
from flexdriver.errors import DriverError
from flexdriver.kube.api import Api, ConflictError, compare_and_swap
from flexdriver.kube.objects import PREFIX, Secret
from flexdriver.kube.records import VolumeRecordObject
from flexdriver.locator import Login
from flexdriver.volume_record import VolumeRecord, volume_record_name

BACKEND_LABEL = PREFIX + "backend"


class VolumeRecords(VolumeRecordStore):
    """One backend's records. Every read goes to the API server, not to the cache."""

    def __init__(self, backend: str, api: Api, namespace: str) -> None:
        self.backend = backend
        self._api = api
        self._namespace = namespace
        self._list_requests = Batcher[None, list[VolumeRecord]]()

    def volume_record(self, name: str) -> VolumeRecord | None:
        stored = self._api.get(VolumeRecordObject, self._record_name(name))
        return stored.volume_record if stored else None

    def stored_records(self) -> list[VolumeRecord]:
        return self._list_requests.submit(None, None, lambda _: self._read_all_records())

    def _read_all_records(self) -> list[VolumeRecord]:
        records = []
        for stored in self._api.all(VolumeRecordObject, labels=f"{BACKEND_LABEL}={self.backend}"):
            with suppress(DriverError):  # A damaged record fails only the work on its own volume.
                records.append(stored.volume_record)
        return records

    @compare_and_swap
    def change_volume_record(self, name: str, change: Callable[[VolumeRecord], VolumeRecord]) -> None:
        stored = self._api.get(VolumeRecordObject, self._record_name(name))
        old = stored.volume_record if stored else VolumeRecord(self.backend, name)
        old_spec = msgspec.to_builtins(old)
        new_spec = msgspec.to_builtins(change(old))
        if stored is None:
            metadata = {"name": self._record_name(name), "labels": {BACKEND_LABEL: self.backend}}
            self._api.create(VolumeRecordObject, {"metadata": metadata, "spec": new_spec})
        elif new_spec != old_spec:
            # In a merge patch, null removes a field. Fields that only a later release knows stay as they are.
            spec = dict.fromkeys(old_spec) | new_spec
            if spec.get("details"):
                spec["details"] = dict.fromkeys(old.details) | new_spec["details"]
            version = {"resourceVersion": stored.metadata.resource_version}
            self._api.patch(VolumeRecordObject, stored.name, {"metadata": version, "spec": spec})

    def forget(self, name: str) -> None:
        if stored := self._api.get(VolumeRecordObject, self._record_name(name)):
            if stored.spec.get("locator") and (secret := self._login_secret(name)):
                self._api.delete(secret)
            self._api.delete(stored)

    def keep_login(self, name: str, login: Login) -> None:
        body = {"metadata": {"name": self._login_name(name)}, "stringData": login.fields}
        try:
            self._api.create(Secret, body, self._namespace)
        except ConflictError:
            self._api.patch(Secret, self._login_name(name), body, self._namespace)

    def kept_login(self, name: str) -> Login | None:
        secret = self._login_secret(name)
        return Login({key: value.decode() for key, value in secret.data.items()}) if secret else None

    def _record_name(self, volume: str) -> str:
        return volume_record_name(self.backend, volume)

    def _login_name(self, volume: str) -> str:
        return f"login-{self._record_name(volume)}"

    def _login_secret(self, volume: str) -> Secret | None:
        return self._api.get(Secret, self._login_name(volume), self._namespace)
