"""Rule 12: a config that would orphan attached volumes is not taken up."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from flexdriver.backends import open_backend
from flexdriver.config import BackendConfig, Config
from flexdriver.control.runtime import Runtime
from flexdriver.errors import DriverError
from flexdriver.kube.view import View
from flexdriver.protocol import describe

_NAMED = 3


def objections(runtime: Runtime, new: Config) -> list[str]:
    """Say what speaks against replacing the running config. The storage is asked, but not changed."""
    by_driver = {backend.driver: backend for backend in new.all_backends()}
    found = (
        _objection(runtime, old, new, by_driver.get(old.driver)) for old in runtime.config.all_backends()
    )
    return [each for each in found if each]


def with_recorded_names(config: Config, view: View) -> tuple[Config, list[str]]:
    """Undo the renaming of a backend's table, for a controller that has started on it. Say where."""
    used, tables, complaints = _names_in_use(view), dict(config.backends), []
    if used <= tables.keys():
        return config, []
    unused = {each.driver: each.name for each in config.all_backends() if each.name not in used}
    for name, driver in sorted(set(_recorded_drivers(view))):
        if name not in tables and (renamed := unused.pop(driver, None)):
            tables[name] = {**tables.pop(renamed), "driver": driver}
            complaints.append(_renamed(name, renamed))
    return replace(config, backends=tables), complaints


def _objection(runtime: Runtime, old: BackendConfig, config: Config, new: BackendConfig | None) -> str:
    if new and new.name != old.name and old.name in _names_in_use(runtime.view):
        return _renamed(old.name, new.name)
    attached = _attached(runtime.view, old.driver)
    if not attached:
        return ""
    if new is None:
        return (
            f"no backend has the driver {old.driver} any more, and {_some(attached)} is attached through it"
        )
    if config.state_dir != runtime.config.state_dir:
        return f"state_dir has changed, and nodes have recorded {_some(attached)} in the old one"
    if (new, config.installation) == (old, runtime.config.installation):
        return ""
    changed = _changed_keys(runtime.config, old, config, new)
    try:
        after = {each.name: each.id for each in open_backend(config, new, runtime.read_secret).volumes()}
    except Exception as error:
        return (
            f"with the new {changed}, the storage cannot be asked for the attached volumes: {describe(error)}"
        )
    before = {name: after.get(name, "") for name in attached}
    with suppress(DriverError):  # The old address may be gone. Then the names must do.
        before = {each.name: each.id for each in runtime.attachers[old.driver].backend.volumes()}
    lost = {name for name in attached & before.keys() if after.get(name) != before[name]}
    return f"with the new {changed}, the storage does not have the attached {_some(lost)}" if lost else ""


def _changed_keys(old_config: Config, old: BackendConfig, config: Config, new: BackendConfig) -> str:
    before, after = old_config.backends[old.name], config.backends[new.name]
    keys = [
        f"backends.{new.name}.{key}" for key in sorted(before | after) if before.get(key) != after.get(key)
    ]
    return ", ".join(["installation"] * (config.installation != old_config.installation) + keys)


def _attached(view: View, driver: str) -> set[str]:
    listed = (
        each.name.rpartition("/") for node in view.nodes.values() for each in node.status.volumes_attached
    )
    return {pv.volume if (pv := view.pvs.get(name)) else name for owner, _, name in listed if owner == driver}


def _names_in_use(view: View) -> set[str]:
    """Return the backends under whose names host claims, requests in flight or notes are kept."""
    claimed = {name for record in view.records.values() for name in record.spec.hosts}
    return claimed | {backend for backend, _ in _noted(view)}


def _recorded_drivers(view: View) -> Iterator[tuple[str, str]]:
    """Yield a backend's name and its driver for each PV of which something is recorded."""
    pvs = _noted(view)
    for record in view.records.values():
        pvs += [(backend, pv) for backend, locators in record.spec.locators.items() for pv in locators]
        pvs += [(backend, each.pv) for backend, volumes in record.status.volumes.items() for each in volumes]
    return ((backend, pv.driver) for backend, name in pvs if (pv := view.pvs.get(name)))


def _noted(view: View) -> list[tuple[str, str]]:
    specs = (record.spec for record in view.volume_records.values())
    return [(str(spec.get("backend")), str(spec.get("volume"))) for spec in specs]


def _renamed(old: str, new: str) -> str:
    return f"[backends.{new}] must be called [backends.{old}]: its records are kept under that name"


def _some(volumes: set[str]) -> str:
    more = f" and {len(volumes) - _NAMED} more" if len(volumes) > _NAMED else ""
    return ", ".join(sorted(volumes)[:_NAMED]) + more
