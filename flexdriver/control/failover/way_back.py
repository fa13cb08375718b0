"""What is done for a live node: pods with dead mounts are restarted, and its quarantine is lifted."""

from datetime import UTC, datetime

from flexdriver.control.failover import metrics, node_edits
from flexdriver.control.failover.keys import quarantine_of
from flexdriver.control.failover.mover import Mover
from flexdriver.control.failover.plan import Stay, is_clean, plan_restarts
from flexdriver.control.failover.situation import Situation
from flexdriver.control.failover.survey import Survey, Trouble
from flexdriver.errors import DriverError
from flexdriver.kube.objects import Pod
from flexdriver.kube.records import NodeRecord
from flexdriver.protocol import describe


class WayBack:
    def __init__(self, survey: Survey, mover: Mover) -> None:
        self._survey = survey
        self._mover = mover
        self._runtime = survey.runtime
        self._events = survey.runtime.events

    def attend(self, name: str) -> None:
        with self._survey.node_locks[name]:
            situation = self._restart_pods(name)
        if situation is None:
            return
        try:  # Without the lock: the node may die again while its agent's answer is awaited.
            self._clean(name)
        except DriverError as error:
            self._events.warning(situation.node, "StillQuarantined", describe(error))
            raise
        with self._survey.node_locks[name]:
            if self._survey.state(name) == "alive" and self._restart_pods(name):
                self._lift(situation)

    def _restart_pods(self, name: str) -> Situation | None:
        """Return the node's situation if nothing but a list stands between it and the lift."""
        survey = self._survey
        if (situation := survey.fresh_situation(name)) is None:
            return None
        lost = survey.lost(situation, (use for pod in situation.pods for use in situation.uses(pod)))
        restarts, stays = plan_restarts(situation, lost, datetime.now(UTC))
        trouble = survey.troubles[name] = Trouble(left_alone=len(stays))
        if (
            restarts
            and not situation.deleted
            and (holds := survey.holds(situation.node, count_majority=False))
        ):
            trouble.hold = holds[0]
            stays, restarts = stays + [Stay(pod, holds[0].why) for pod in restarts], []
        for stay in stays:
            message = (
                f"its volume was unmapped, and it needs to be deleted; flexdriver does not, as {stay.why}"
            )
            self._events.warning(stay.pod, "DeadMount", message)
        if restarts:
            self._delete(situation, restarts)
        return situation if quarantine_of(situation.node) and is_clean(situation, lost, stays) else None

    def _delete(self, situation: Situation, pods: list[Pod]) -> None:
        """Gracefully: kubelet is there to stop the pod, whose other volumes may still be mapped."""
        cause = "node-deleted" if situation.deleted else "dead-mount"
        why = "the Node has been deleted" if situation.deleted else "a mounted volume has been unmapped"
        # A successor on this node would keep kubelet from ever letting go of the dead mount.
        self._mover.quarantine(situation.node, why)
        for pod in pods:
            self._runtime.leadership.check()
            self._runtime.api.delete(pod)
            metrics.PODS_DELETED.labels(cause).inc()
            for subject in situation.node, pod:
                self._events.warning(subject, "Restarted", f"deleted the pod {pod.key}: {why}")

    def _clean(self, name: str) -> None:
        """Always with a new list: an earlier leader may have died between an unmap and its list."""
        record = self._runtime.api.get(NodeRecord, name)
        used = {*record.spec.hosts, *record.spec.lists} if record else set()
        for attacher in self._runtime.attachers.values():
            if attacher.site.backend in used:
                attacher.clean(name)

    def _lift(self, situation: Situation) -> None:
        node, taint = situation.node, quarantine_of(situation.node)
        assert taint
        self._runtime.leadership.check()
        if node_edits.lift_quarantine(self._runtime.api, node.name):
            message = f"the node is back and clean; the quarantine of {taint.time_added or 'earlier'} is over"
            self._events.normal(node, "QuarantineLifted", message)
