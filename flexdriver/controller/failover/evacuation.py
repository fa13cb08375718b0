"""Decides which volumes leave a node whose Lease is overdue, and says why the others stay."""

from collections.abc import Sequence

from flexdriver.controller.failover.losses import Losses
from flexdriver.controller.failover.monitor import NodeMonitor, Trouble
from flexdriver.controller.failover.mover import Mover, Order
from flexdriver.controller.failover.plan import Move, Plan, given_up, plan_moves, why_it_blocks
from flexdriver.controller.failover.verdict import State, Veto
from flexdriver.controller.failover.view import NodeView
from flexdriver.errors import DriverError, describe


class Evacuation:
    def __init__(self, monitor: NodeMonitor, mover: Mover, losses: Losses) -> None:
        self._losses = losses
        self._monitor = monitor
        self._mover = mover
        self._events = monitor.runtime.events

    def attend(self, name: str) -> None:
        """Decide from the watch, which costs nothing. Before acting, decide again from fresh reads."""
        monitor, trouble = self._monitor, Trouble()
        if monitor.settings.mode == "off":
            return
        try:
            self._start(name, trouble)
        except DriverError as error:
            trouble.failures = [f"its volumes: {describe(error)}"]
            if node := monitor.runtime.cache.nodes.get(name):
                self._events.warning(node, "FailoverFailed", f"cannot begin: {describe(error)}")
        monitor.troubles[name] = trouble

    def _start(self, name: str, trouble: Trouble) -> None:
        monitor = self._monitor
        renew_time = monitor.witnesses.renew_time(name)
        if (
            (order := self._decide(monitor.view(name), trouble, renew_time))
            and not all(self._mover.has_in_hand(order.node, move) for move in order.moves)
            and not monitor.has_renewed(name, renew_time)
            and (order := self._decide(monitor.fresh_view(name, pass_over=True), trouble, renew_time))
        ):
            self._mover.start(order)
        if order:
            failures = self._mover.failures(order.node, (use for move in order.moves for use in move.volumes))
            trouble.failures = [f"{use.pv}: {why}" for use, why in sorted(failures.items())]

    def _decide(self, view: NodeView | None, trouble: Trouble, renew_time: str | None) -> Order | None:
        monitor = self._monitor
        if view is None or (state := monitor.state(view.node.name)) not in ("dead", "overdue"):
            return None
        plan = plan_moves(view)
        trouble.blocks = self._explain_blocks(view, plan)
        if state == "dead" or view.deleted:
            moves, trouble.left_alone = plan.moves, len(plan.stays)
            self._explain_stays(view, plan)
        else:
            # The storage is not asked about a pod that goes anyway.
            abandoned = given_up(plan, view, set())
            asked = (use for move in plan.moves if move not in abandoned for use in move.volumes)
            moves = given_up(plan, view, self._losses.of(view, asked)[0])
            self._explain_waiting(view, plan, moves)
        if not moves:
            return None
        # Deleting a Node is an order, which only our finalizer keeps Kubernetes from carrying out.
        if not view.deleted and (vetoes := monitor.vetoes(view.node)):
            trouble.veto = vetoes[0]
            self._explain_veto(view, moves, trouble.veto)
            return None
        return Order(view, moves, state, self._why(view, state, renew_time), renew_time)

    def _explain_blocks(self, view: NodeView, plan: Plan) -> list[str]:
        blocks = [(why, [pod]) for pod in view.ended if (why := why_it_blocks(pod))]
        if plan.kept:
            names = ", ".join(use.pv for use in plan.kept)
            pods = [pod for pod in view.pods if view.unknown_claims(pod)]
            blocks.append((f"{names} may be in use, and stays on {view.node.name}: {plan.why_kept}", pods))
        for why, pods in blocks:
            for subject in view.node, *pods:
                self._events.warning(subject, "FailoverBlocked", why)
        return [why for why, _ in blocks]

    def _explain_stays(self, view: NodeView, plan: Plan) -> None:
        node = view.node
        for stay in plan.stays:
            for subject in node, stay.pod:
                self._events.warning(
                    subject, "FailoverSkipped", f"{stay.pod.key} stays on {node.name}: {stay.why}"
                )

    def _why(self, view: NodeView, state: State, renewed: str | None) -> str:
        lease = f"kubelet has not renewed its Lease since {renewed or 'it was made'}"
        if self._monitor.witnesses.signs(view.node.name, self._monitor.clock()).heart_stopped:
            lease += ", the agent's heartbeat has stopped"
        if state == "dead":
            return f"{lease}, and the node answers no probe"
        return f"{lease}, and {'the Node' if view.deleted else 'a pod or its volume'} has been removed"

    def _explain_waiting(self, view: NodeView, plan: Plan, moves: Sequence[Move]) -> None:
        silence = self._monitor.witnesses.silence(view.node.name)
        if len(moves) < len(plan.moves) and not silence:
            probes = "has never answered a probe" if silence is None else "answers probes"
            self._events.warning(
                view.node,
                "FailoverWaiting",
                f"kubelet is silent, but the node {probes}; its pods move once Kubernetes has evicted "
                f"them, or on `flexdriver fence {view.node.name}`",
            )

    def _explain_veto(self, view: NodeView, moves: Sequence[Move], veto: Veto) -> None:
        node, reason = view.node, "FailoverObserved" if veto.name == "observe" else "FailoverHeld"
        for move in moves:
            steps = f"fence {', '.join(use.pv for use in move.volumes)} from {node.name}"
            steps += "".join(f" and delete {pod.key}" for pod in move.pods)
            for subject in node, *move.pods:
                self._events.warning(subject, reason, f"would {steps}, but {veto.why}")
