"""Compares the storage with Kubernetes twice a minute, and repairs what has stayed wrong."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import Gauge

from flexdriver.backends.base import Holder
from flexdriver.control.attacher import Attacher
from flexdriver.control.budget import MOST_NODES, WINDOW, Budget
from flexdriver.control.drift_plan import HARMLESS, PATIENCE, Disagreement, disagreements
from flexdriver.control.failover import metrics, node_edits
from flexdriver.control.failover.failover import Failover
from flexdriver.control.failover.jobs import Jobs
from flexdriver.control.failover.pause import paused_until
from flexdriver.control.failover.situation import Situation, Use, snapshot
from flexdriver.control.failover.threads import InTurn
from flexdriver.errors import DisputedError, DriverError
from flexdriver.findings import Finding
from flexdriver.kube.objects import Meta, Node, PersistentVolume, Pod
from flexdriver.kube.records import Answer, NodeRecord
from flexdriver.protocol import Options, describe

EVERY = 30
KEEP_RECORDS = 15 * 60
"""Kubernetes may send a deleted Node's detach six minutes late, and that needs the record."""

DISPUTED = Gauge(
    "flexdriver_nodes_disputed", "Nodes with working volumes that the storage does not list.", ["backend"]
)
STOPPED = Gauge("flexdriver_drift_stopped", "Nodes whose repairs are over the budget.", ["backend"])
_GO_AHEAD = "check the config and the storage; if the repairs are right: flexdriver failover resume"

log = logging.getLogger(__name__)


@dataclass
class _Outcome:
    """What one comparison could not put right."""

    at_stake: set[str] = field(default_factory=set)
    """The nodes that its repairs would harm, were they wrong."""
    disputed: dict[str, str] = field(default_factory=dict)
    """By node: the complaint."""
    stopped: set[str] = field(default_factory=set)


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
        self._outcomes: dict[str, _Outcome] = {}
        self.budget = Budget(self._clock)

    def step(self) -> None:
        """Call this often. It does nothing unless a comparison is due."""
        if not self._runtime.leadership.acting or self._survey.guards.stale:
            self._next, self._since, self._holding, self._nodeless_since = float("-inf"), {}, {}, {}
            for driver in list(self._outcomes):
                self._publish(driver, _Outcome())
        elif self._next <= (now := self._clock()):
            self._next = now + EVERY
            for driver in self._runtime.attachers:
                self._jobs.want(f"drift of {driver}", now, partial(self._compare, driver))
            self._jobs.want("old records", now, self._remove_old_records)
            self._survey.guards_now()  # For the metric of the pause.

    def findings(self) -> list[Finding]:
        found = []
        for outcome in list(self._outcomes.values()):
            for node, complaint in sorted(outcome.disputed.items()):
                message, _, remedy = complaint.partition("; ")
                found.append(Finding("error", f"node {node}", message, remedy))
            if outcome.stopped:
                found.append(
                    Finding("error", "drift repair", f"has stopped: {_over_budget(outcome)}", _GO_AHEAD)
                )
        return found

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
        outcome = _Outcome({each.node for each in due if each.kind not in HARMLESS})
        self._threads.each(lambda each: self._try_repair(each, held[each.node], outcome), due)
        disputing = [record for record in self._runtime.view.records.values() if _kept(record, attacher)]
        self._threads.each(partial(self._review_dispute, attacher, outcome), disputing)
        self._publish(driver, outcome)

    def _review_dispute(self, attacher: Attacher, outcome: _Outcome, record: NodeRecord) -> None:
        """A node that has kept volumes against a list gets a new one, once the storage lists them again."""
        name = record.name
        if name in outcome.disputed or self._survey.state(name) != "alive":
            return
        if name not in outcome.at_stake and not paused_until(self._runtime):
            with suppress(DriverError):
                attacher.clean(name)
                return
        outcome.disputed[name] = str(DisputedError(name, _kept(record, attacher)))

    def _publish(self, driver: str, outcome: _Outcome) -> None:
        runtime, self._outcomes[driver] = self._runtime, outcome
        backend = runtime.attachers[driver].site.backend
        DISPUTED.labels(backend).set(len(outcome.disputed))
        STOPPED.labels(backend).set(len(outcome.stopped))
        for name, complaint in outcome.disputed.items():
            if node := runtime.view.nodes.get(name):
                runtime.events.warning(node, "StorageDisagrees", f"nothing was cut off: {complaint}")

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
            for node in filter(None, (self._node_of(attacher, holder) for holder in holders)):
                held[node] |= {Use(driver, pv.name) for pv in self._pvs(driver, volume)}
        self._holding[driver] = set(held)
        return held

    def _node_of(self, attacher: Attacher, holder: Holder) -> str | None:
        """Where the storage cannot fence, a note names the node, though its host may have changed."""
        is_noted = not attacher.backend.can_fence and self._runtime.view.records.get(holder.name)
        return attacher.site.claimant(holder.id) or (holder.name if is_noted else None)

    def _disagreements(self, situation: Situation, driver: str, held: set[Use]) -> set[Disagreement]:
        state = self._survey.state(situation.node.name)
        if state == "unknown" and situation.node.metadata.uid:
            return set()
        can_fence = self._runtime.attachers[driver].backend.can_fence
        found = disagreements(situation, driver, held, running=state == "alive", can_fence=can_fence)
        forgotten = {each.use for each in found if each.kind == "forgotten"}
        # Of two PVs that name one volume, the idle one must not take it from the other.
        return {each for each in found if each.kind != "forgotten" or self._twins(each.use) <= forgotten}

    def _try_repair(self, wrong: Disagreement, held: set[Use], outcome: _Outcome) -> None:
        if (pv := self._runtime.view.pvs.get(wrong.use.pv)) is None:
            return
        try:
            pods = partial(self._runtime.api.all, Pod, fields=f"spec.nodeName={wrong.node}")
            situation = self._survey.fresh_situation(wrong.node) or self._without_node(wrong.node, pods())
            if wrong in self._disagreements(situation, wrong.use.driver, held):
                self._repair(wrong, situation.node, pv, outcome)
        except DisputedError as error:
            outcome.disputed[wrong.node] = describe(error)
        except DriverError as error:
            self._runtime.events.warning(pv, "DriftNotRepaired", f"{_found(wrong)}: {describe(error)}")

    def _repair(self, wrong: Disagreement, node: Node, pv: PersistentVolume, outcome: _Outcome) -> None:
        attacher, events = self._runtime.attachers[pv.driver], self._runtime.events
        if attacher.is_attached(pv.volume, node.name) == (wrong.kind == "unmapped"):
            return
        if wrong.kind == "unfinished" and attacher.is_finished(pv.volume, node.name):
            return
        if holds := self._survey.holds(node):
            if holds[0].name != "off":
                events.warning(pv, "DriftNotRepaired", f"{_found(wrong)}, but {holds[0].why}")
            return
        if wrong.kind not in HARMLESS and not self.budget.allows(outcome.at_stake):
            outcome.stopped.add(node.name)
            events.warning(pv, "DriftStopped", f"{_found(wrong)}, but {_over_budget(outcome)}; {_GO_AHEAD}")
            return
        remedy = self._apply(wrong, attacher, pv, node.metadata.uid)
        metrics.REPAIRS.labels(wrong.kind).inc()
        for subject in node, pv:
            events.warning(subject, "DriftRepaired", f"{_found(wrong)}; {remedy}")

    def _apply(self, wrong: Disagreement, attacher: Attacher, pv: PersistentVolume, uid: str) -> str:
        api, node = self._runtime.api, wrong.node
        if wrong.kind == "unmapped":
            attacher.clean(node)  # The agent then reports a dead mount, and failover restarts its pods.
            return "the node has cut the device off"
        if wrong.kind in HARMLESS:
            assert pv.spec.flex_volume
            locator = attacher.attach(Options(pv.name, pv.volume, given=pv.spec.flex_volume.options), node)
            self._runtime.leadership.check()
            node_edits.report_attached(api, node, pv.attachment, str(locator))
            return "added it there" if wrong.kind == "unreported" else "attached it again"
        if not attacher.backend.can_fence and self._survey.state(node) != "alive":
            self._proofs.require(attacher.backend, attacher.host(node))
        attacher.fence(pv.volume, node)  # A PV that was never attached has no alias on the storage.
        self._runtime.leadership.check()
        node_edits.release(api, node, [pv.attachment], uid)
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
                and not self._may_still_hold(record)
            ):
                runtime.leadership.check()
                runtime.api.delete(record)
                log.info("removed the record of %s, which is deleted and holds nothing", record.name)

    def _may_still_hold(self, record: NodeRecord) -> bool:
        """Ask about each volume that the node last had mounted: a list that leaves it out proves nothing."""
        try:
            return any(
                attacher.is_attached(pv.volume, record.name)
                for attacher in self._runtime.attachers.values()
                for each in record.status.volumes.get(attacher.site.backend, ())
                if (pv := self._runtime.view.pvs.get(each.pv))
            )
        except DriverError:
            return True

    def _without_node(self, name: str, pods: list[Pod]) -> Situation:
        return snapshot(self._runtime, Node(Meta(name)), pods, None)

    def _pvs(self, driver: str, volume: str) -> list[PersistentVolume]:
        return self._runtime.view.pvs_by_volume[f"{driver}/{volume}"]

    def _twins(self, use: Use) -> set[Use]:
        pv = self._runtime.view.pvs.get(use.pv)
        return {Use(use.driver, twin.name) for twin in self._pvs(use.driver, pv.volume)} if pv else {use}


def _kept(record: NodeRecord, attacher: Attacher) -> tuple[str, ...]:
    return record.status.answers.get(attacher.site.backend, Answer()).kept


def _over_budget(outcome: _Outcome) -> str:
    return (
        f"repairs on {', '.join(sorted(outcome.at_stake))} would go past the budget of {MOST_NODES} nodes "
        f"in {WINDOW // 60} minutes"
    )


def _found(wrong: Disagreement) -> str:
    volume, node = wrong.use.pv, wrong.node
    return {
        "forgotten": f"{volume} is mapped to {node}, where nothing uses it",
        "unmapped": f"{volume} is mounted on {node}, but was unmapped on the storage",
        "unreported": f"{volume} is mapped to {node}, but is missing from its volumesAttached",
        "unfinished": f"{volume} is recorded on {node}, which may not log in to it",
    }[wrong.kind]
