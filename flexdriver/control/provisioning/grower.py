"""Grows the volume of a claim that asks for more than it has.

Kubernetes raises the PV's size without asking the driver, and kubelet then calls expandfs, which
fails until the storage has followed.
"""

import time
from contextlib import suppress

from flexdriver.control.provisioning.claims import storage
from flexdriver.control.runtime import Runtime
from flexdriver.control.service import Service
from flexdriver.control.volumes import Volumes
from flexdriver.errors import AbsentError
from flexdriver.kube.objects import PREFIX, PersistentVolumeClaim, Pod
from flexdriver.protocol import describe
from flexdriver.units import format_size

_NUDGE = PREFIX + "grown"
_NUDGE_PAUSES = (2, 4, 8)


class Grower(Service):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, "growing", workers=4)
        self._nudges: dict[str, int] = {}
        self.follow(self.view.claims, lambda claim: [claim.key] if _may_be_growing(claim) else [])

    def reconcile(self, key: str) -> None:
        claim, pv = self.view.claims.get(key), self.view.pv_of(key)
        if claim is None or pv is None or pv.driver not in self.runtime.attachers:
            return
        try:
            size = storage(claim.spec.resources.requests)
            if size <= storage(claim.status.capacity):
                self._nudges.pop(key, None)
                return
            volume = Volumes(self.runtime.attachers[pv.driver]).grow(pv.volume, size)
        except Exception as error:
            self.runtime.events.warning(claim, "VolumeResizeFailed", describe(error))
            raise
        self.runtime.events.normal(claim, "VolumeGrown", f"the storage now has {format_size(volume.size)}")
        if any(each.type == "FileSystemResizePending" for each in claim.status.conditions):
            self._nudge_pods(key)

    def _nudge_pods(self, key: str) -> None:
        """kubelet looks at sizes when it syncs a pod, which a changed annotation makes it do now."""
        count = self._nudges.get(key, 0)
        if count >= len(_NUDGE_PAUSES):
            del self._nudges[key]
            return
        self._nudges[key] = count + 1
        body = {"metadata": {"annotations": {_NUDGE: f"{time.time():.0f}"}}}
        for pod in self.view.pods_by_claim[key]:
            with suppress(AbsentError):
                self.runtime.api.patch(Pod, pod.name, body, pod.metadata.namespace)
        self.queue.add(key, after=_NUDGE_PAUSES[count])


def _may_be_growing(claim: PersistentVolumeClaim) -> bool:
    return claim.status.phase == "Bound" and claim.spec.resources.requests != claim.status.capacity
