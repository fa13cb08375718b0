"""Removes a fenced pod that no kubelet will remove, so that its successor can start."""

from datetime import UTC, datetime

from flexdriver.control.failover.keys import DISRUPTION
from flexdriver.control.failover.situation import is_unfinished
from flexdriver.errors import RefusedError
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Condition, Pod


def read_again(api: Api, pod: Pod) -> Pod | None:
    """None if it is gone, though another may have its name."""
    found = api.get(Pod, pod.name, pod.metadata.namespace)
    return found if found and found.metadata.uid == pod.metadata.uid else None


def force_delete(api: Api, pod: Pod) -> Pod | None:
    """Return once the pod is gone or has failed. Return what its finalizers keep of it."""
    if not pod.metadata.finalizers:
        api.delete(pod, grace=0)
        return None
    refusal = "it has not become Failed"
    try:
        if is_unfinished(pod):
            _mark_failed(api, pod)
    except RefusedError as error:  # Most Jobs let go of a deleted pod anyway.
        refusal = f"{error}; apply flexdriver's manifests again for their RBAC"
    api.delete(pod, grace=0)
    if (left := read_again(api, pod)) and is_unfinished(left):
        raise RefusedError(f"{', '.join(left.metadata.finalizers)} keeps the pod {pod.key}: {refusal}")
    return left


def _mark_failed(api: Api, pod: Pod) -> None:
    """As Kubernetes' own pod clean-up does. A Job with a podFailurePolicy waits for this phase."""
    message = "flexdriver has taken its volumes from its node"
    condition = Condition("DisruptionTarget", "True", DISRUPTION, message, datetime.now(UTC))
    patch = {"metadata": {"uid": pod.metadata.uid}, "status": {"phase": "Failed", "conditions": [condition]}}
    api.patch(Pod, pod.name, patch, pod.metadata.namespace, status=True, style="strategic")
