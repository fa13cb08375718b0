"""The fence for the volumes of another vendor's CSI driver."""

from collections.abc import Callable, Collection, Iterator

from flexdriver._util.batching import Batcher
from flexdriver.controller.failover import api_writes
from flexdriver.controller.failover.fences import attachments
from flexdriver.controller.failover.fences.base import Fence, FenceRequest, Traces
from flexdriver.controller.failover.fences.drill_passes import DrillPasses
from flexdriver.controller.failover.fences.power import PowerControl, PowerOffNotAllowedError
from flexdriver.controller.failover.fences.survey import StorageSurvey
from flexdriver.controller.failover.markers import AWAITING_KUBELET, opted_out
from flexdriver.controller.failover.monitor import NodeMonitor
from flexdriver.controller.failover.plan import is_unknown_to_kubelet
from flexdriver.controller.failover.taken import TakenVolume, patch_with_taken, taken_from
from flexdriver.controller.failover.view import NodeView
from flexdriver.errors import BusyError, DriverError, RefusedError, cause_of
from flexdriver.findings import Cause
from flexdriver.kube.api import compare_and_swap
from flexdriver.kube.csi import VolumeAttachment, attachment_name
from flexdriver.kube.drivers import VolumeKey
from flexdriver.kube.objects import Node, Pod, attachment_prefix
from flexdriver.kube.records import NodeRecord

DETACH_SECONDS = 120
"""How long a driver may take to detach: in a drill, and in a failover before the machine is powered off."""
_DETACH_WAIT = 15
"""For how many seconds one try waits for the driver. A cloud's detach often takes ten."""


class OtherDriverFence(Fence):
    """The driver's own detach stops the writes, if a drill has shown that. Otherwise the machine must be off.

    It keeps no state of its own. The VolumeAttachment and the Node's annotation say how far a fence has come.
    """

    revokes_access = True
    has_agent = False

    def __init__(self, driver: str, monitor: NodeMonitor, power: PowerControl) -> None:
        self.name = driver
        self.passes = DrillPasses(monitor.runtime)
        self._monitor = monitor
        self._runtime = monitor.runtime
        self._api = monitor.runtime.api
        self._power = power
        self._recordings = Batcher[TakenVolume, None]()

    # Moving a volume

    def fence(self, request: FenceRequest) -> bool:
        if self._power.confirmations.is_confirmed(request.node):
            return self._take_from_stopped_machine(request)
        if no_pass := _why_no_pass(self.passes, request.volume_key, self._fresh_view(request.node)):
            self._require_off(request, no_pass, may_power_off=True)
            return self._take_from_stopped_machine(request)
        began = self._monitor.clock()
        try:
            return self.detach(request.volume_key, request.node, request.last_check)
        except attachments.UnconfirmedError as error:
            self._require_off(request, cause_of(error), may_power_off=self._has_hung(request, began))
            return self._take_from_stopped_machine(request)

    def fence_for_drill(self, request: FenceRequest) -> bool:
        """Detach without a pass, so that the drill can earn one."""
        self.detach(request.volume_key, request.node)
        return True  # An earlier try may have asked for the detach, so its result says nothing.

    def goes_first(self, volume_key: VolumeKey, view: NodeView) -> bool:
        """Say whether it needs proof that the machine is off. Without that, the pod keeps all its volumes."""
        try:
            return _why_no_pass(self.passes, volume_key, view) is not None
        except DriverError:
            return True

    def detach(self, volume_key: VolumeKey, node: str, last_check: Callable[[], None] | None = None) -> bool:
        """Return once the driver has confirmed the detach, or raise. Return False if it had already.

        This asks for no pass. The node is put in quarantine.
        """
        attachment = self._ask_for_detach(volume_key, node, last_check)
        if attachments.is_detached(attachment):
            return False
        self._runtime.cache.attachments.wait(
            attachment.name,
            lambda cached: attachments.is_detached(cached) or bool(cached.status.detach_error.message),
            _DETACH_WAIT,
        )
        latest = self._read_attachment(volume_key, node)
        if latest and attachments.is_detached(latest):
            return True
        raise attachments.why_not_detached(latest, self.name)

    def delete_attachments(self, node: Node, volume_keys: Collection[VolumeKey]) -> None:
        """Ask for the detach of the volumes that move because the machine is off. The others have had theirs.

        `Leftovers` removes our finalizer, once the volume has left the node's volumesInUse.
        """
        found = {volume_key: self._read_attachment(volume_key, node.name) for volume_key in volume_keys}
        undetached = [
            volume_key
            for volume_key, attachment in found.items()
            if not (attachment and attachments.is_detached(attachment))
        ]
        if undetached:
            self._mark_out_of_service(node)
        for volume_key in undetached:
            self._delete_attachment(volume_key, node)

    @compare_and_swap
    def _ask_for_detach(
        self, volume_key: VolumeKey, node: str, last_check: Callable[[], None] | None
    ) -> VolumeAttachment:
        """Delete the VolumeAttachment under our finalizer, unless that is done. Return it as it was."""
        view = self._fresh_view(node)
        attachment = self._read_attachment(volume_key, node)
        if attachment is None:
            raise attachments.NoDetachError(
                f"it has no VolumeAttachment, so {self.name} can confirm no detach"
            )
        pv = view.pv_for(volume_key)
        if pv is None or pv.name != attachment.spec.source.persistent_volume_name:
            raise attachments.NoDetachError("it is attached through another PV, or through an inline volume")
        if attachments.is_kept(attachment) and attachments.is_deleted(attachment):
            if volume_key not in view.taken:
                self._record(view.node, volume_key, attachment)
            return attachment
        attachments.require_provable(attachment, _may_be_mounted(volume_key, view))
        self._runtime.leadership.check()
        attachment = attachments.keep(self._api, attachment)
        self._record(view.node, volume_key, attachment)
        if last_check:
            last_check()
        self._api.delete_unchanged(attachment)
        return attachment

    def _has_hung(self, request: FenceRequest, began: float) -> bool:
        """Say whether the detach has been unconfirmed for too long. `began` is when this try began."""
        if request.power_off is None:
            return False
        timer = request.power_off.detach_timer
        if timer.since is None:
            timer.since = began
        return self._monitor.clock() - timer.since >= DETACH_SECONDS

    def _require_off(self, request: FenceRequest, cause: Cause, *, may_power_off: bool) -> None:
        """Rule 20: return once the machine is proven off. `cause` says why the detach is not enough."""
        node = request.node
        if self._power.is_node_off(node):
            return
        why = f"{cause.why}, and nothing proves that {node} is off"
        remedy = f"once it is, run `flexdriver fence {node} --confirm-off`"
        if cause.remedy:
            remedy += f"; for next time: {cause.remedy}"
        if not (may_power_off and request.power_off):
            raise BusyError(why, remedy=remedy)
        try:
            self._power.power_off_node(request.power_off)
        except PowerOffNotAllowedError as reason:
            raise RefusedError(why, remedy=f"{remedy}. Its power stays on: {reason}") from None
        if not self._power.is_node_off(node):
            raise BusyError(f"{node} was told to power off, and is not yet known to be off")

    def _take_from_stopped_machine(self, request: FenceRequest) -> bool:
        """Record the volume as taken. Its detach is asked for only when it is released."""
        if request.last_check:
            request.last_check()
        view = self._fresh_view(request.node)
        self._record(view.node, request.volume_key, self._read_attachment(request.volume_key, request.node))
        return request.volume_key not in view.taken

    def _record(self, node: Node, volume_key: VolumeKey, attachment: VolumeAttachment | None) -> None:
        """Add the volume to the Node's annotation. Volumes that get here together share one patch."""

        def record_together(entries: list[TakenVolume]) -> None:
            self._runtime.leadership.check()
            api_writes.record_taken(self._api, node, entries, self._monitor.settings.quarantine_key)

        uid = attachment.metadata.uid if attachment else ""
        entry = TakenVolume(self.name, volume_key.pv, uid, node.status.node_info.boot_id)
        self._recordings.submit(node.metadata.uid, entry, record_together)

    def _mark_out_of_service(self, node: Node) -> None:
        """Rule 20: give a machine that is proven off Kubernetes' taint, by which some drivers fence it.

        With that taint Kubernetes frees every volume of the node, also those of a pod that has opted out.
        """
        view = self._fresh_view(node.name)
        if view.unreadable_pods or any(map(opted_out, view.pods)):
            return
        if not self._power.is_node_off(node.name):
            return
        self._runtime.leadership.check()
        if api_writes.mark_out_of_service(self._api, node):
            self._runtime.events.warning(
                node, "OutOfService", "it is off, and has the taint until it returns"
            )

    @compare_and_swap
    def _delete_attachment(self, volume_key: VolumeKey, node: Node) -> None:
        attachment = self._read_attachment(volume_key, node.name)
        if attachment and not attachments.is_deleted(attachment):
            # This edit changes nothing. It raises if the Node has been replaced by another of the same name.
            api_writes.edit_node(self._api, node.name, lambda _: {}, node.metadata.uid)
            self._api.delete_unchanged(attachments.keep(self._api, attachment))

    # The node's return

    def has_lost(self, volume_key: VolumeKey, view: NodeView) -> bool:
        """Say whether the volume's detach has been asked for. It cannot be called off, even if unfinished."""
        entry = next((entry for entry in taken_from(view.node) if entry.key == volume_key), None)
        return entry is not None and _was_deleted(entry, self._read_attachment(volume_key, view.node.name))

    def traces_on(self, node: str, record: NodeRecord | None) -> Traces:
        found = self._runtime.cache.nodes.get(node)
        has_entries = found and any(entry.driver == self.name for entry in taken_from(found))
        return Traces.DEVICES if has_entries else Traces.NONE

    def clean(self, node: str) -> None:
        """Forget the taken volumes of which the node can have no device left, and raise if any remains."""
        causes: dict[TakenVolume, Cause | None] = {}

        def forget_those_let_go(current: Node) -> api_writes.Patch:
            causes.clear()
            entries = taken_from(current)
            for entry in entries:
                if entry.driver == self.name:
                    causes[entry] = self._why_it_stays_taken(entry, current)
            remaining = [entry for entry in entries if entry.driver != self.name or causes[entry]]
            return patch_with_taken(current, remaining)

        self._runtime.leadership.check()
        api_writes.edit_node(self._api, node, forget_those_let_go)
        if cause := next(filter(None, causes.values()), None):
            raise BusyError(cause.why, remedy=cause.remedy)

    def _why_it_stays_taken(self, entry: TakenVolume, node: Node) -> Cause | None:
        attachment = self._read_attachment(entry.key, node.name)
        if cause := _why_device_may_remain(entry, attachment, node):
            return cause
        # `Leftovers` needs the entry in order to remove our finalizer, and a drill may be about to detach.
        if attachment and attachments.is_kept(attachment):
            return Cause(f"the fence of {entry.handle} is not over yet", remedy="")
        if _is_wrongly_listed_as_attached(entry, attachment, node):
            return Cause(
                f"Kubernetes has not yet noticed the detach of {entry.handle}",
                "if that lasts, check that kube-controller-manager runs",
            )
        return None

    # What it needs

    def obstacles(
        self, volume_key: VolumeKey, view: NodeView, pods: Collection[Pod], survey: StorageSurvey
    ) -> Iterator[Cause]:
        no_pass = _why_no_pass(survey.passes, volume_key, view)
        # A Node lists every running pod's volumes that have an attach step. No drill can pass without one.
        is_running = any(pod.status.phase == "Running" for pod in _users_of(volume_key, view))
        if is_running and volume_key not in view.in_node_status | view.taken:
            no_pass = Cause(f"{self.name} has no attach step", remedy="")
        if no_pass and (no_proof := self._power.obstacle(None, view.node, pods)):
            remedies = [no_pass.remedy, no_proof.remedy]
            if self._monitor.state(view.node.name) == "dead":
                remedies = [f"once the machine is off: flexdriver fence {view.node.name} --confirm-off"]
            yield Cause(f"{no_pass.why}, and {no_proof.why}", ", or ".join(filter(None, remedies)))

    def _read_attachment(self, volume_key: VolumeKey, node: str) -> VolumeAttachment | None:
        return self._api.get(VolumeAttachment, attachment_name(self.name, volume_key.pv, node))

    def _fresh_view(self, node: str) -> NodeView:
        view = self._monitor.fresh_view(node, skip_unreadable=True)
        if view is None or view.deleted:
            raise RefusedError(f"the Node {node} has been deleted, so Kubernetes sees to this volume")
        return view


def _why_no_pass(passes: DrillPasses, volume_key: VolumeKey, view: NodeView) -> Cause | None:
    pv = view.pv_for(volume_key)
    return passes.why_pv_has_none(pv) if pv else Cause("its PV is unknown", remedy="")


def _users_of(volume_key: VolumeKey, view: NodeView) -> list[Pod]:
    return [pod for pod in view.pods if volume_key in view.volumes_of(pod)]


def _may_be_mounted(volume_key: VolumeKey, view: NodeView) -> bool:
    """Say whether kubelet has ever reported the volume or one of its pods. A Pending pod can write too."""
    if view.unreadable_pods or volume_key in view.in_use:
        return True
    return not all(map(is_unknown_to_kubelet, _users_of(volume_key, view)))


def _was_deleted(entry: TakenVolume, attachment: VolumeAttachment | None) -> bool:
    """Say whether the entry's VolumeAttachment was deleted. `attachment` is the one of that name now."""
    if not entry.attachment_uid:
        return False
    if attachment is None or attachment.metadata.uid != entry.attachment_uid:
        return True
    return attachments.is_deleted(attachment)


def _is_wrongly_listed_as_attached(
    entry: TakenVolume, attachment: VolumeAttachment | None, node: Node
) -> bool:
    """Say whether the Node's volumesAttached has a volume whose VolumeAttachment we have deleted.

    A controller-manager that starts now trusts that list, and never verifies an entry that no pod used then.
    It would not attach the volume for a pod that came to this node later, so the pod would wait for ever.
    """
    if not entry.attachment_uid or (attachment and not attachments.is_deleted(attachment)):
        return False
    name = attachment_prefix(entry.driver) + entry.handle
    return any(volume.name == name for volume in node.status.volumes_attached)


def _why_device_may_remain(
    entry: TakenVolume, attachment: VolumeAttachment | None, node: Node
) -> Cause | None:
    """Rule 20: return why the node may have a stale device of a taken volume, or None if it has none."""
    if entry.is_from_earlier_boot(node):
        return None
    reboot = f"unless it has just booted, reboot {node.name}"
    if not entry.attachment_uid:
        return Cause(
            f"its kubelet has reported no new boot since it lost {entry.handle}, which has no attach step",
            reboot,
        )
    if not _was_deleted(entry, attachment):
        return None
    if entry.is_from_earlier_kubelet(node):
        why = f"its kubelet has started again, and would no longer report a mount of {entry.handle}"
        return Cause(why, reboot)
    in_use = node.status.volumes_in_use
    if AWAITING_KUBELET in in_use:
        return Cause("its kubelet has not yet reported which volumes it has", remedy="")
    if attachment_prefix(entry.driver) + entry.handle in in_use:
        return Cause(f"its kubelet has not let go of {entry.handle}", f"if that lasts, reboot {node.name}")
    return None
