"""Starts failover and drift repair in the controller."""

from flexdriver.control.drift import Drift
from flexdriver.control.failover import operations  # noqa: F401 - importing registers them
from flexdriver.control.failover.failover import Failover
from flexdriver.control.failover.prober import Prober
from flexdriver.control.failover.threads import SideBySide, repeat
from flexdriver.control.runtime import Runtime

_STEP_SECONDS = 0.5


def start_failover(runtime: Runtime) -> None:
    failover = runtime.failover = Failover(runtime, threads=SideBySide())
    memory = runtime.config.state_dir / "control" / "probed.json"
    prober = failover.prober = Prober(failover.witnesses, failover.settings.after, memory)
    step_now = repeat("failover", failover.step, _STEP_SECONDS)

    def probe() -> None:
        if prober.round(runtime.view.nodes.values()):
            step_now()

    repeat("probes", probe, prober.period)
    runtime.drift = Drift(failover, SideBySide())
    repeat("drift", runtime.drift.step, 1)
