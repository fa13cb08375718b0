"""What is done for a node whose Lease is overdue."""

from collections.abc import Sequence

from flexdriver.control.failover.mover import Mover, Order
from flexdriver.control.failover.plan import Move, Plan, given_up, plan_moves
from flexdriver.control.failover.proofs import LEASES
from flexdriver.control.failover.situation import Situation
from flexdriver.control.failover.survey import Survey, Trouble
from flexdriver.control.failover.verdict import Hold, State
from flexdriver.kube.objects import Lease


class Rescue:
    def __init__(self, survey: Survey, mover: Mover) -> None:
        self._survey = survey
        self._mover = mover
        self._events = survey.runtime.events

    def attend(self, name: str) -> None:
        """Decide from the watch, which costs nothing. Before acting, decide again from fresh reads."""
        survey, trouble = self._survey, Trouble()
        if survey.settings.mode == "off":
            return
        with survey.node_locks[name]:
            if (
                self._decide(survey.situation(name), trouble)
                and self._is_still_overdue(name)
                and (order := self._decide(survey.fresh_situation(name), trouble))
            ):
                failures = self._mover.carry_out(order)
                trouble.failures = [f"{use.pv}: {why}" for use, why in sorted(failures.items())]
        survey.troubles[name] = trouble

    def _is_still_overdue(self, name: str) -> bool:
        """A stalled watch, or a controller that was itself frozen, makes a live node look overdue."""
        lease = self._survey.runtime.api.get(Lease, name, LEASES)
        return lease is None or lease.spec.renew_time == self._survey.witnesses.renew_time(name)

    def _decide(self, situation: Situation | None, trouble: Trouble) -> Order | None:
        survey = self._survey
        if situation is None or (state := survey.state(situation.node.name)) not in ("dead", "overdue"):
            return None
        plan = plan_moves(situation)
        if state == "dead" or situation.deleted:
            moves, trouble.left_alone = plan.moves, len(plan.stays)
            self._explain_stays(situation, plan)
        else:
            moves = given_up(plan, situation, survey.lost(situation, plan.volumes))
            self._explain_waiting(situation, plan, moves)
        if not moves:
            return None
        # Deleting a Node is an order, which only our finalizer keeps Kubernetes from carrying out.
        if not situation.deleted and (holds := survey.holds(situation.node)):
            trouble.hold = holds[0]
            self._explain_hold(situation, moves, trouble.hold)
            return None
        return Order(situation, moves, state, self._why(situation, state))

    def _explain_stays(self, situation: Situation, plan: Plan) -> None:
        node = situation.node
        for stay in plan.stays:
            for subject in node, stay.pod:
                self._events.warning(
                    subject, "FailoverSkipped", f"{stay.pod.key} stays on {node.name}: {stay.why}"
                )

    def _why(self, situation: Situation, state: State) -> str:
        renewed = self._survey.witnesses.renew_time(situation.node.name)
        lease = f"kubelet has not renewed its Lease since {renewed or 'it was made'}"
        if state == "dead":
            return f"{lease}, and the node answers no probe"
        return f"{lease}, and {'the Node' if situation.deleted else 'a pod or its volume'} has been removed"

    def _explain_waiting(self, situation: Situation, plan: Plan, moves: Sequence[Move]) -> None:
        silence = self._survey.witnesses.silence(situation.node.name)
        if len(moves) < len(plan.moves) and not silence:
            probes = "has never answered a probe" if silence is None else "answers probes"
            self._events.warning(
                situation.node,
                "FailoverWaiting",
                f"kubelet is silent, but the node {probes}; its pods move once Kubernetes has evicted "
                f"them, or on `flexdriver fence {situation.node.name}`",
            )

    def _explain_hold(self, situation: Situation, moves: Sequence[Move], hold: Hold) -> None:
        node, reason = situation.node, "FailoverObserved" if hold.name == "observe" else "FailoverHeld"
        for move in moves:
            steps = f"fence {', '.join(use.pv for use in move.volumes)} from {node.name}"
            steps += "".join(f" and delete {pod.key}" for pod in move.pods)
            for subject in node, *move.pods:
                self._events.warning(subject, reason, f"would {steps}, but {hold.why}")
