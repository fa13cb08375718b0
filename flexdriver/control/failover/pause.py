"""The pause: a Lease in flexdriver's namespace, so that it runs out by itself and every master sees it."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from flexdriver.errors import InputError
from flexdriver.kube.api import ConflictError
from flexdriver.kube.objects import Lease

if TYPE_CHECKING:
    from flexdriver.control.runtime import Runtime

NAME = "failover-pause"
LONGEST = 7 * 24 * 3600


def paused_until(runtime: "Runtime") -> datetime | None:
    lease = runtime.api.get(Lease, NAME, runtime.cluster.namespace)
    return end_of(lease, datetime.now(UTC)) if lease else None


def end_of(lease: Lease, now: datetime) -> datetime | None:
    """Return when a pause ends, unless it has."""
    if not lease.spec.renew_time:
        return None
    end = datetime.fromisoformat(lease.spec.renew_time) + timedelta(seconds=lease.spec.lease_duration_seconds)
    return end if now < end else None


def pause(runtime: "Runtime", seconds: float) -> None:
    if not 1 <= seconds <= LONGEST:
        raise InputError('a pause lasts from 1s to 168h; for longer, set failover.mode to "observe"')
    spec = {"renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}", "leaseDurationSeconds": round(seconds)}
    try:
        runtime.api.create(Lease, {"metadata": {"name": NAME}, "spec": spec}, runtime.cluster.namespace)
    except ConflictError:
        runtime.api.patch(Lease, NAME, {"spec": spec}, runtime.cluster.namespace)


def resume(runtime: "Runtime") -> None:
    if lease := runtime.api.get(Lease, NAME, runtime.cluster.namespace):
        runtime.api.delete(lease)
