"""Follows the controller's config file. One that would orphan attached volumes is not taken up."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from flexdriver.backends import open_backend
from flexdriver.config import BackendConfig, Config
from flexdriver.controller.config_check import check_config
from flexdriver.controller.runtime import Runtime
from flexdriver.errors import DriverError, describe
from flexdriver.findings import Finding
from flexdriver.kube.cache import Cache
from flexdriver.kube.objects import Node, front_end_of

_ASK_AGAIN_AFTER = 30

_NAMED = 3

log = logging.getLogger(__name__)


class ConfigWatch:
    def __init__(self, runtime: Runtime, clock: Callable[[], float] = time.monotonic) -> None:
        self._runtime = runtime
        self._clock = clock
        self._started_on = runtime.config
        self._renamed: list[str] = []
        self._refused: tuple[Config, float, list[str]] | None = None

    def restore_names(self) -> None:
        """Call once, when the cache is complete and before anything is served."""
        config, self._renamed = with_recorded_names(self._started_on, self._runtime.cache)
        if self._renamed:
            self._runtime.open_backends(config)

    def has_changed(self) -> bool:
        """Say whether there is a new config that is safe to start again on. This may wait for the storage."""
        try:
            config, warnings = check_config(needs_cluster=True)
            if config == self._started_on:
                errors = [Finding("error", "config", each, "correct it") for each in self._renamed]
            elif not (errors := [self._refusal(each) for each in self._judge(config)]):
                return True
        except Exception as error:
            errors, warnings = [Finding("error", "config", describe(error), "correct it")], []
        self._publish(
            [*errors, *(Finding("warning", "config", each, "correct or remove it") for each in warnings)]
        )
        return False

    def _refusal(self, why: str) -> Finding:
        cluster = self._runtime.cluster
        kind = "daemonset" if "flexvolume" in cluster.front_ends else "deployment"
        restart = f"kubectl rollout restart -n {cluster.namespace} {kind}/flexdriver-controller"
        return Finding("error", "config", why, f"correct it; to take it up all the same: {restart}")

    def _judge(self, config: Config) -> list[str]:
        if not self._refused or self._refused[0] != config or self._refused[1] <= self._clock():
            found = objections(self._runtime, config)
            self._refused = config, self._clock() + _ASK_AGAIN_AFTER, found
        return self._refused[2]

    def _publish(self, findings: list[Finding]) -> None:
        runtime = self._runtime
        known, runtime.config_findings = runtime.config_findings, findings
        master = runtime.cache.nodes.get(runtime.node)
        for finding in findings:
            is_error = finding.level == "error"
            message = f"{'keeping the last good config: ' * is_error}{finding.message}; {finding.remedy}"
            if master:
                runtime.events.warning(master, "ConfigRefused" if is_error else "ConfigWarning", message)
            elif finding not in known:  # A master need not be a Node.
                log.warning("%s", message)


def objections(runtime: Runtime, new: Config) -> list[str]:
    """Rule 12: say what speaks against replacing the running config. The storage is only read."""
    by_driver = {backend.driver: backend for backend in new.all_backends()}
    # A watch can be late, so only the API server itself may say that nothing is attached.
    nodes = functools.cache(lambda: runtime.api.all(Node))
    found = (
        _objection(runtime, nodes, old, new, by_driver.get(old.driver))
        for old in runtime.config.all_backends()
    )
    return [*filter(None, found), *_dropped_front_ends(runtime, nodes, new)]


def with_recorded_names(config: Config, cache: Cache) -> tuple[Config, list[str]]:
    """Undo the renaming of a backend's table, for a controller that has started on it. Say where."""
    used, tables, complaints = _names_in_use(cache), dict(config.backends), []
    if used <= tables.keys():
        return config, []
    unused = {each.driver: each.name for each in config.all_backends() if each.name not in used}
    for name, driver in sorted(set(_recorded_drivers(cache))):
        if name not in tables and (renamed := unused.pop(driver, None)):
            tables[name] = {**tables.pop(renamed), "driver": driver}
            complaints.append(_renamed(name, renamed))
    return replace(config, backends=tables), complaints


def _objection(
    runtime: Runtime,
    nodes: Callable[[], list[Node]],
    old: BackendConfig,
    config: Config,
    new: BackendConfig | None,
) -> str:
    if new and new.name != old.name and old.name in _names_in_use(runtime.cache):
        return _renamed(old.name, new.name)
    running = runtime.config
    if (new, config.installation, config.state_dir) == (old, running.installation, running.state_dir):
        return ""
    if not (attached := _attached(runtime.cache, nodes(), old)):
        return ""
    if new is None:
        return (
            f"no backend has the driver {old.driver} any more, and {_some(attached)} is attached through it"
        )
    if config.state_dir != running.state_dir:
        return f"state_dir has changed, and nodes have recorded {_some(attached)} in the old one"
    changed = _changed_keys(running, old, config, new)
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


def _attached(cache: Cache, nodes: list[Node], backend: BackendConfig) -> set[str]:
    uses = (use for node in nodes for use in cache.drivers.attached_to(node) if use.driver == backend.driver)
    return {pv.volume if (pv := cache.pv_for(use)) else use.pv for use in uses}


def _dropped_front_ends(runtime: Runtime, nodes: Callable[[], list[Node]], new: Config) -> Iterator[str]:
    cache = runtime.cache
    for name in (each for each in runtime.cluster.front_ends if not new.serves(each)):
        listed = {each.name for node in nodes() for each in node.status.volumes_attached}
        pvs = (pv for pv in cache.pvs.values() if pv.driver in cache.drivers and pv.attachment in listed)
        if volumes := {pv.volume for pv in pvs if front_end_of(pv.driver) == name}:
            yield f"cluster.front_ends no longer has {name}, and {_some(volumes)} is attached through it"


def _names_in_use(cache: Cache) -> set[str]:
    """Return the backends under whose names hosts, requests in flight or notes are kept."""
    claimed = {name for record in cache.records.values() for name in record.spec.hosts}
    return claimed | {backend for backend, _ in _noted(cache)}


def _recorded_drivers(cache: Cache) -> Iterator[tuple[str, str]]:
    """Yield a backend's name and its driver for each PV of which something is recorded."""
    pvs = _noted(cache)
    for record in cache.records.values():
        pvs += [(backend, pv) for backend, locators in record.spec.locators.items() for pv in locators]
        pvs += [(backend, each.pv) for backend, volumes in record.status.volumes.items() for each in volumes]
    return ((backend, cache.drivers.of(pv.driver)) for backend, name in pvs if (pv := cache.pvs.get(name)))


def _noted(cache: Cache) -> list[tuple[str, str]]:
    specs = (record.spec for record in cache.volume_records.values())
    return [(str(spec.get("backend")), str(spec.get("volume"))) for spec in specs]


def _renamed(old: str, new: str) -> str:
    return f"[backends.{new}] must be called [backends.{old}]: its records are kept under that name"


def _some(volumes: set[str]) -> str:
    more = f" and {len(volumes) - _NAMED} more" if len(volumes) > _NAMED else ""
    return ", ".join(sorted(volumes)[:_NAMED]) + more
