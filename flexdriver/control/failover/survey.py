"""What failover knows at this moment, shared by its jobs."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from typing import get_args

from msgspec.structs import replace

from flexdriver.control.failover import metrics
from flexdriver.control.failover.keys import opted_out, quarantine_of
from flexdriver.control.failover.pause import paused_until
from flexdriver.control.failover.proofs import LEASES
from flexdriver.control.failover.settings import FailoverSettings
from flexdriver.control.failover.situation import Situation, Use, snapshot
from flexdriver.control.failover.verdict import Guards, Hold, HoldName, State, count_suspects, holds, judge
from flexdriver.control.failover.witnesses import Witnesses
from flexdriver.control.runtime import Runtime
from flexdriver.kube.objects import Node, Pod
from flexdriver.kube.records import NodeRecord


@dataclass
class Trouble:
    """The outcome of the last look at a node that needs attention."""

    hold: Hold | None = None
    failures: list[str] = field(default_factory=list)
    left_alone: int = 0


class Survey:
    def __init__(self, runtime: Runtime, settings: FailoverSettings, clock: Callable[[], float]) -> None:
        self.runtime = runtime
        self.settings = settings
        self.clock = clock
        self.witnesses = Witnesses()
        self.guards = Guards(settings.mode, stale=True)
        """As of the last look, and without the pause, which takes a request to read."""
        self.troubles: dict[str, Trouble] = {}
        self.node_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        """Held while a node's volumes are moved, and while its quarantine is lifted."""
        self._known: set[str] = set()

    def look(self) -> list[tuple[Node, State]]:
        view, now, after = self.runtime.view, self.clock(), self.settings.after
        if stale := not view.watching:
            self.witnesses.lose_sight()
        nodes = view.nodes.values()
        signs = [
            self.witnesses.see_lease(node.name, view.leases.get(f"{LEASES}/{node.name}"), now)
            for node in nodes
        ]
        counted = [
            its for node, its in zip(nodes, signs, strict=True) if not node.metadata.deletion_timestamp
        ]
        self.guards = Guards(self.settings.mode, False, stale, count_suspects(counted, after), len(counted))
        known, self._known = self._known, {node.name for node in nodes}
        for name in known - self._known:
            self.witnesses.forget(name)
        return [(node, judge(its, after)) for node, its in zip(nodes, signs, strict=True)]

    def state(self, name: str) -> State:
        return judge(self.witnesses.signs(name, self.clock()), self.settings.after)

    def situation(self, name: str) -> Situation | None:
        view = self.runtime.view
        return self._situation(view.nodes.get(name), view.pods_by_node[name], view.records.get(name))

    def fresh_situation(self, name: str) -> Situation | None:
        """Ask the API server itself: a watch can die without a sound."""
        api = self.runtime.api
        node, record = api.get(Node, name), api.get(NodeRecord, name)
        return self._situation(node, api.all(Pod, fields=f"spec.nodeName={name}"), record)

    def guards_now(self) -> Guards:
        paused = paused_until(self.runtime) is not None
        metrics.PAUSED.set(paused)
        return replace(self.guards, paused=paused)

    def holds(self, node: Node, *, count_majority: bool = True) -> list[Hold]:
        guards = self.guards_now()
        return holds(guards if count_majority else replace(guards, suspects=0), opted_out(node))

    def lost(self, situation: Situation, wanted: Iterable[Use]) -> set[Use]:
        """Return the dead mounts, and which of wanted were unmapped by a fence that was left unfinished."""
        lost, node = set(situation.dead_mounts), situation.node
        if quarantine_of(node):
            for use in (situation.mounted | situation.attached).intersection(wanted) - lost:
                if not self.runtime.attachers[use.driver].is_attached(situation.volume_of(use), node.name):
                    lost.add(use)
        return lost

    def publish(self, states: list[tuple[Node, State]], troubled: Set[str]) -> None:
        for name in self.troubles.copy().keys() - troubled:
            del self.troubles[name]
        troubles = list(self.troubles.values())
        counts = Counter(state for _, state in states)
        for state in get_args(State):
            metrics.NODES.labels(state).set(counts[state])
        for reason in get_args(HoldName):
            metrics.HELD.labels(reason).set(
                sum(1 for each in troubles if each.hold and each.hold.name == reason)
            )
        metrics.FAILING.set(sum(1 for each in troubles if each.failures))
        metrics.LEFT_ALONE.set(sum(each.left_alone for each in troubles))
        metrics.QUARANTINED.set(sum(1 for node, _ in states if node.spec.taints and quarantine_of(node)))
        metrics.UNPROBED.set(sum(1 for node, _ in states if self.witnesses.silence(node.name) is None))
        if not self.guards.stale:
            metrics.LAST_STEP.set_to_current_time()

    def _situation(self, node: Node | None, pods: list[Pod], record: NodeRecord | None) -> Situation | None:
        if node is None:
            return None
        return snapshot(
            self.runtime, node, pods, record, self.witnesses.evicted(node.name, pods, self.clock())
        )
