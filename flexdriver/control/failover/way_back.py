"""What is done for a live node: pods with dead mounts are restarted, and its quarantine is lifted."""

from datetime import UTC, datetime

from flexdriver.control.failover import metrics, node_edits
from flexdriver.control.failover.keys import REJOINING, quarantine_of
from flexdriver.control.failover.losses import Losses
from flexdriver.control.failover.mover import Mover
from flexdriver.control.failover.plan import Stay, is_clean, plan_restarts
from flexdriver.control.failover.situation import Situation
from flexdriver.control.failover.survey import Survey, Trouble
from flexdriver.errors import AbsentError, BusyError, DriverError, RefusedError
from flexdriver.kube.objects import Node, Pod
from flexdriver.kube.records import NodeRecord
from flexdriver.protocol import describe


class WayBack:
    def __init__(self, survey: Survey, mover: Mover, losses: Losses) -> None:
        self._survey = survey
        self._mover = mover
        self._losses = losses
        self._runtime = survey.runtime
        self._events = survey.runtime.events

    def attend(self, name: str) -> None:
        if (node := self._runtime.view.nodes.get(name)) is None:
            return
        trouble, mark = Trouble(), self._mover.mark(node)
        try:
            if not self._restart_pods(name, trouble):
                return
            if mark is None:
                raise BusyError("a fence of one of its volumes is still under way")
            self._clean(name)
            if situation := self._restart_pods(name, trouble):
                with self._mover.undisturbed(situation.node, mark):
                    self._lift(situation.node)
        except DriverError as error:
            if quarantine_of(node):
                trouble.quarantine = describe(error)
                self._events.warning(node, "StillQuarantined", trouble.quarantine)
            raise
        finally:
            self._survey.troubles[name] = trouble

    def _restart_pods(self, name: str, trouble: Trouble) -> Situation | None:
        """Return the node's situation if nothing but a list stands between it and the lift."""
        survey = self._survey
        if (situation := survey.fresh_situation(name, pass_over=True)) is None:
            return None
        if situation.deleted:
            self._events.warning(situation.node, "NodeDeleted", REJOINING)
        lost, unknown = self._losses.of(
            situation, (use for pod in situation.pods for use in situation.uses(pod))
        )
        restarts, stays = plan_restarts(situation, lost, datetime.now(UTC))
        trouble.left_alone = len(stays)
        holds = survey.holds(situation.node, count_majority=False) if restarts else []
        # Deleting a Node is an order. Only a pause holds it up.
        if holds := [hold for hold in holds if not situation.deleted or hold.name == "paused"]:
            trouble.hold = holds[0]
            stays, restarts = stays + [Stay(pod, holds[0].why) for pod in restarts], []
        for stay in () if situation.deleted else stays:
            message = (
                f"its volume was unmapped, and it needs to be deleted; flexdriver does not, as {stay.why}"
            )
            self._events.warning(stay.pod, "DeadMount", message)
        if restarts:
            self._delete(situation, restarts)
        for use, why in unknown.items():
            raise BusyError(f"cannot tell whether it still holds {use.pv}: {why}")
        return situation if quarantine_of(situation.node) and is_clean(situation, lost, stays) else None

    def _delete(self, situation: Situation, pods: list[Pod]) -> None:
        """Gracefully: kubelet is there to stop the pod, whose other volumes may still be mapped."""
        cause = "node-deleted" if situation.deleted else "dead-mount"
        why = "the Node has been deleted" if situation.deleted else "a mounted volume has been unmapped"
        # A successor on this node would keep kubelet from ever letting go of the dead mount.
        self._mover.quarantine(situation.node, why)
        for pod in pods:
            self._runtime.leadership.check()
            try:
                self._runtime.api.delete(pod)
            except RefusedError as error:  # An admission policy may protect this pod, and not the next.
                self._events.warning(pod, "FailoverFailed", f"{why}, but: {describe(error)}")
                continue
            metrics.PODS_DELETED.labels(cause).inc()
            for subject in situation.node, pod:
                self._events.warning(subject, "Restarted", f"deleted the pod {pod.key}: {why}")

    def _clean(self, name: str) -> None:
        """Always with a new list: an earlier leader may have died between an unmap and its list."""
        if self._survey.guards_now().paused:
            raise BusyError("failover is paused; `flexdriver failover resume` ends that")
        if (record := self._runtime.api.get(NodeRecord, name)) is None:
            return
        # A restored record may have lost its claims and lists. The agent's report is new.
        used = {*record.spec.hosts, *record.spec.lists, *record.status.volumes}
        answered, errors = False, {}
        for attacher in self._runtime.attachers.values():
            if (backend := attacher.site.backend) in used:
                try:
                    attacher.clean(name)
                    answered = True
                except Exception as error:
                    errors[backend] = error
        for backend, failure in errors.items():
            # A backend of which the node has no device need not answer: each map sends its own list.
            if record.status.volumes.get(backend) or not (answered or isinstance(failure, AbsentError)):
                raise BusyError(f"backend {backend}: {describe(failure)}")

    def _lift(self, node: Node) -> None:
        taint = quarantine_of(node)
        assert taint
        self._runtime.leadership.check()
        if self._survey.state(node.name) == "alive" and node_edits.lift_quarantine(
            self._runtime.api, node.name, node.metadata.uid
        ):
            message = f"the node is back and clean; the quarantine of {taint.time_added or 'earlier'} is over"
            self._events.normal(node, "QuarantineLifted", message)
