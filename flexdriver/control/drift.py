"""Compares the storage with Kubernetes twice a minute, and repairs what has stayed wrong."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from flexdriver.backends.base import Holder
from flexdriver.control.attacher import Attacher
from flexdriver.control.drift_plan import PATIENCE, Disagreement, disagreements
from flexdriver.control.failover import metrics, node_edits
from flexdriver.control.failover.failover import Failover
from flexdriver.control.failover.jobs import Jobs
from flexdriver.control.failover.situation import Situation, Use, snapshot
from flexdriver.control.failover.threads import InTurn
from flexdriver.errors import DriverError
from flexdriver.kube.objects import Meta, Node, PersistentVolume, Pod
from flexdriver.protocol import Options, describe

EVERY = 30
KEEP_RECORDS = 15 * 60
"""Kubernetes may send a deleted Node's detach six minutes late, and that needs the record."""

log = logging.getLogger(__name__)


class Drift:
    def __init__(self, failover: Failover, threads: InTurn | None = None) -> None:
        self._runtime = failover.runtime
        self._survey = failover.survey
        self._proofs = failover.proofs
        self._clock = failover.survey.clock
        self._threads = threads or InTurn()
        self._jobs = Jobs(self._threads, self._clock)
        self._next = float("-inf")
        self._since: dict[str, dict[Disagreement, float]] = {}
        self._holding: dict[str, set[str]] = {}
        """By driver: the nodes that held something at the last reading, if it worked."""
        self._nodeless_since: dict[str, float] = {}

    def step(self) -> None:
        """Call this often. It does nothing unless a comparison is due."""
        if not self._runtime.leadership.acting or self._survey.guards.stale:
            self._next, self._since, self._holding, self._nodeless_since = float("-inf"), {}, {}, {}
        elif self._next <= (now := self._clock()):
            self._next = now + EVERY
            for driver in self._runtime.attachers:
                self._jobs.want(f"drift of {driver}", now, partial(self._compare, driver))
            self._jobs.want("old records", now, self._remove_old_records)
            self._survey.guards_now()  # For the metric of the pause.

    def _compare(self, driver: str) -> None:
        attacher, now = self._runtime.attachers[driver], self._clock()
        before = self._since.pop(driver, {})
        census = self._read(driver, attacher)
        held = self._by_node(driver, attacher, census)
        found: set[Disagreement] = set()
        for name in {*held, *(node.name for node in self._runtime.view.nodes.values())}:
            situation = self._survey.situation(name) or self._without_node(
                name, self._runtime.view.pods_by_node[name]
            )
            found |= self._disagreements(situation, driver, held[name])
        since = self._since[driver] = {each: before.get(each, now) for each in found}
        due = sorted(each for each in found if now - since[each] >= PATIENCE[each.kind])
        self._threads.each(lambda each: self._try_repair(each, held[each.node]), due)

    def _read(self, driver: str, attacher: Attacher) -> dict[str, list[Holder]]:
        readable = metrics.CENSUS_OK.labels(attacher.site.backend)
        try:
            census = attacher.census.take()
        except Exception:
            self._holding.pop(driver, None)
            readable.set(0)
            raise
        readable.set(1)
        shared = {volume: holders for volume, holders in census.items() if len(holders) > 1}
        metrics.SHARED.labels(attacher.site.backend).set(len(shared))
        for volume, holders in shared.items():
            for pv in self._runtime.view.pvs_by_volume[f"{driver}/{volume}"]:
                names = " and ".join(sorted(holder.name for holder in holders))
                self._runtime.events.warning(pv, "SeveralHolders", f"the storage lets {names} write to it")
        return census

    def _by_node(
        self, driver: str, attacher: Attacher, census: Mapping[str, list[Holder]]
    ) -> dict[str, set[Use]]:
        """A volume with no PV, and a host that no node has claimed, are somebody else's business."""
        held: dict[str, set[Use]] = defaultdict(set)
        for volume, holders in census.items():
            for node in filter(None, (attacher.site.claimant(holder.id) for holder in holders)):
                held[node] |= {Use(driver, pv.name) for pv in self._pvs(driver, volume)}
        self._holding[driver] = set(held)
        return held

    def _disagreements(self, situation: Situation, driver: str, held: set[Use]) -> set[Disagreement]:
        state = self._survey.state(situation.node.name)
        if state == "unknown" and situation.node.metadata.uid:
            return set()
        found = disagreements(situation, driver, held, running=state == "alive")
        forgotten = {each.use for each in found if each.kind == "forgotten"}
        # Of two PVs that name one volume, the idle one must not take it from the other.
        return {each for each in found if each.kind != "forgotten" or self._twins(each.use) <= forgotten}

    def _try_repair(self, wrong: Disagreement, held: set[Use]) -> None:
        if (pv := self._runtime.view.pvs.get(wrong.use.pv)) is None:
            return
        try:
            pods = partial(self._runtime.api.all, Pod, fields=f"spec.nodeName={wrong.node}")
            situation = self._survey.fresh_situation(wrong.node) or self._without_node(wrong.node, pods())
            if wrong in self._disagreements(situation, wrong.use.driver, held):
                self._repair(wrong, situation.node, pv)
        except DriverError as error:
            self._runtime.events.warning(pv, "DriftNotRepaired", f"{_found(wrong)}: {describe(error)}")

    def _repair(self, wrong: Disagreement, node: Node, pv: PersistentVolume) -> None:
        attacher, events = self._runtime.attachers[pv.driver], self._runtime.events
        if attacher.is_attached(pv.volume, node.name) == (wrong.kind == "unmapped"):
            return
        if holds := self._survey.holds(node):
            if holds[0].name != "off":
                events.warning(pv, "DriftNotRepaired", f"{_found(wrong)}, but {holds[0].why}")
            return
        remedy = self._apply(wrong, attacher, pv)
        metrics.REPAIRS.labels(wrong.kind).inc()
        for subject in node, pv:
            events.warning(subject, "DriftRepaired", f"{_found(wrong)}; {remedy}")

    def _apply(self, wrong: Disagreement, attacher: Attacher, pv: PersistentVolume) -> str:
        api, node = self._runtime.api, wrong.node
        if wrong.kind == "unmapped":
            attacher.clean(node)  # The agent then reports a dead mount, and failover restarts its pods.
            return "the node has cut the device off"
        if wrong.kind == "unreported":
            assert pv.spec.flex_volume
            locator = attacher.attach(Options(pv.name, pv.volume, given=pv.spec.flex_volume.options), node)
            self._runtime.leadership.check()
            node_edits.report_attached(api, node, pv.attachment, str(locator))
            return "added it there"
        if not attacher.backend.can_fence and self._survey.state(node) != "alive":
            self._proofs.require(attacher.backend, attacher.host(node))
        attacher.detach(pv.name, node)
        self._runtime.leadership.check()
        node_edits.release(api, node, [pv.attachment])
        return "unmapped it"

    def _remove_old_records(self) -> None:
        runtime, now = self._runtime, self._clock()
        nodeless = [
            record for record in runtime.view.records.values() if not runtime.view.nodes.get(record.name)
        ]
        since = self._nodeless_since = {
            each.name: self._nodeless_since.get(each.name, now) for each in nodeless
        }
        for record in nodeless:
            holds_nothing = all(
                record.name not in self._holding.get(driver, since) for driver in runtime.attachers
            )
            if (
                now - since[record.name] >= KEEP_RECORDS
                and holds_nothing
                and not runtime.api.get(Node, record.name)
            ):
                runtime.leadership.check()
                runtime.api.delete(record)
                log.info("removed the record of %s, which is deleted and holds nothing", record.name)

    def _without_node(self, name: str, pods: list[Pod]) -> Situation:
        return snapshot(self._runtime, Node(Meta(name)), pods, None)

    def _pvs(self, driver: str, volume: str) -> list[PersistentVolume]:
        return self._runtime.view.pvs_by_volume[f"{driver}/{volume}"]

    def _twins(self, use: Use) -> set[Use]:
        pv = self._runtime.view.pvs.get(use.pv)
        return {Use(use.driver, twin.name) for twin in self._pvs(use.driver, pv.volume)} if pv else {use}


def _found(wrong: Disagreement) -> str:
    volume, node = wrong.use.pv, wrong.node
    return {
        "forgotten": f"{volume} is mapped to {node}, where nothing uses it",
        "unmapped": f"{volume} is mounted on {node}, but was unmapped on the storage",
        "unreported": f"{volume} is mapped to {node}, but is missing from its volumesAttached",
    }[wrong.kind]
