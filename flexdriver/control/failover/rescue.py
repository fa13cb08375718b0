"""What is done for a node whose Lease is overdue."""

from collections.abc import Sequence

from flexdriver.control.failover.losses import Losses
from flexdriver.control.failover.mover import Mover
from flexdriver.control.failover.order import Order
from flexdriver.control.failover.plan import Move, Plan, given_up, plan_moves, why_it_blocks
from flexdriver.control.failover.situation import Situation
from flexdriver.control.failover.survey import Survey, Trouble
from flexdriver.control.failover.verdict import Hold, State
from flexdriver.errors import DriverError
from flexdriver.protocol import describe


class Rescue:
    def __init__(self, survey: Survey, mover: Mover, losses: Losses) -> None:
        self._losses = losses
        self._survey = survey
        self._mover = mover
        self._events = survey.runtime.events

    def attend(self, name: str) -> None:
        """Decide from the watch, which costs nothing. Before acting, decide again from fresh reads."""
        survey, trouble = self._survey, Trouble()
        if survey.settings.mode == "off":
            return
        try:
            self._start(name, trouble)
        except DriverError as error:
            trouble.failures = [f"its volumes: {describe(error)}"]
            if node := survey.runtime.view.nodes.get(name):
                self._events.warning(node, "FailoverFailed", f"cannot begin: {describe(error)}")
        survey.troubles[name] = trouble

    def _start(self, name: str, trouble: Trouble) -> None:
        survey = self._survey
        renew_time = survey.witnesses.renew_time(name)
        if (
            (order := self._decide(survey.situation(name), trouble, renew_time))
            and not all(self._mover.has_in_hand(order.node, move) for move in order.moves)
            and not survey.has_renewed(name, renew_time)
            and (order := self._decide(survey.fresh_situation(name, pass_over=True), trouble, renew_time))
        ):
            self._mover.start(order)
        if order:
            failures = self._mover.failures(order.node, (use for move in order.moves for use in move.volumes))
            trouble.failures = [f"{use.pv}: {why}" for use, why in sorted(failures.items())]

    def _decide(self, situation: Situation | None, trouble: Trouble, renew_time: str | None) -> Order | None:
        survey = self._survey
        if situation is None or (state := survey.state(situation.node.name)) not in ("dead", "overdue"):
            return None
        plan = plan_moves(situation)
        trouble.blocks = self._explain_blocks(situation, plan)
        if state == "dead" or situation.deleted:
            moves, trouble.left_alone = plan.moves, len(plan.stays)
            self._explain_stays(situation, plan)
        else:
            # The storage is not asked about a pod that goes anyway.
            abandoned = given_up(plan, situation, set())
            asked = (use for move in plan.moves if move not in abandoned for use in move.volumes)
            moves = given_up(plan, situation, self._losses.of(situation, asked)[0])
            self._explain_waiting(situation, plan, moves)
        if not moves:
            return None
        # Deleting a Node is an order, which only our finalizer keeps Kubernetes from carrying out.
        if not situation.deleted and (holds := survey.holds(situation.node)):
            trouble.hold = holds[0]
            self._explain_hold(situation, moves, trouble.hold)
            return None
        return Order(situation, moves, state, self._why(situation, state, renew_time), renew_time)

    def _explain_blocks(self, situation: Situation, plan: Plan) -> list[str]:
        blocks = [(why, [pod]) for pod in situation.ended if (why := why_it_blocks(pod))]
        if plan.kept:
            names = ", ".join(use.pv for use in plan.kept)
            pods = [pod for pod in situation.pods if situation.unknown_claims(pod)]
            blocks.append(
                (f"{names} may be in use, and stays on {situation.node.name}: {plan.why_kept}", pods)
            )
        for why, pods in blocks:
            for subject in situation.node, *pods:
                self._events.warning(subject, "FailoverBlocked", why)
        return [why for why, _ in blocks]

    def _explain_stays(self, situation: Situation, plan: Plan) -> None:
        node = situation.node
        for stay in plan.stays:
            for subject in node, stay.pod:
                self._events.warning(
                    subject, "FailoverSkipped", f"{stay.pod.key} stays on {node.name}: {stay.why}"
                )

    def _why(self, situation: Situation, state: State, renewed: str | None) -> str:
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
