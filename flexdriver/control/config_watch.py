"""Follows the controller's config file, and says why a new one is not taken up."""

import logging
import time
from collections.abc import Callable

from flexdriver.config import Config
from flexdriver.config_check import check_config
from flexdriver.control.config_guard import objections, with_recorded_names
from flexdriver.control.runtime import Runtime
from flexdriver.findings import Finding
from flexdriver.protocol import describe

ON_PURPOSE = (
    "correct it; to take it up all the same: "
    "kubectl rollout restart -n flexdriver daemonset/flexdriver-controller"
)
_ASK_AGAIN_AFTER = 30

log = logging.getLogger(__name__)


class ConfigWatch:
    def __init__(self, runtime: Runtime, clock: Callable[[], float] = time.monotonic) -> None:
        self._runtime = runtime
        self._clock = clock
        self._started_on = runtime.config
        self._renamed: list[str] = []
        self._refused: tuple[Config, float, list[str]] | None = None

    def restore_names(self) -> None:
        """Call once, when the view of the cluster is complete and before anything is served."""
        config, self._renamed = with_recorded_names(self._started_on, self._runtime.view)
        if self._renamed:
            self._runtime.open_backends(config)

    def has_changed(self) -> bool:
        """Say whether there is a new config that is safe to start again on. This may wait for the storage."""
        try:
            config, warnings = check_config(needs_cluster=True)
            if config == self._started_on:
                errors = [Finding("error", "config", each, "correct it") for each in self._renamed]
            elif not (
                errors := [Finding("error", "config", each, ON_PURPOSE) for each in self._judge(config)]
            ):
                return True
        except Exception as error:
            errors, warnings = [Finding("error", "config", describe(error), "correct it")], []
        self._publish(
            [*errors, *(Finding("warning", "config", each, "correct or remove it") for each in warnings)]
        )
        return False

    def _judge(self, config: Config) -> list[str]:
        if not self._refused or self._refused[0] != config or self._refused[1] <= self._clock():
            found = objections(self._runtime, config)
            self._refused = config, self._clock() + _ASK_AGAIN_AFTER, found
        return self._refused[2]

    def _publish(self, findings: list[Finding]) -> None:
        runtime = self._runtime
        known, runtime.config_findings = runtime.config_findings, findings
        master = runtime.view.nodes.get(runtime.node)
        for finding in findings:
            is_error = finding.level == "error"
            message = f"{'keeping the last good config: ' * is_error}{finding.message}; {finding.remedy}"
            if master:
                runtime.events.warning(master, "ConfigRefused" if is_error else "ConfigWarning", message)
            elif finding not in known:  # A master need not be a Node.
                log.warning("%s", message)
