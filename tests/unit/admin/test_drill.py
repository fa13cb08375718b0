"""The order of a drill's steps. tests/e2e has the steps themselves."""

import pytest

from flexdriver.admin.drill import Drill, Report


class EmptyDrill(Drill):
    def __init__(self):
        self.report = Report("1", "1", [], "loop", "flexdriver/loop", [])
        self._start = self._fence = self._see_refusal = self._move = self._clean_up = lambda: "done"


@pytest.mark.parametrize("moment", ["fence it", "start a writer: done"])
def test_ctrl_c_between_two_steps_still_gives_the_report(moment):
    def say(line):
        if line == moment:
            raise KeyboardInterrupt

    drill = EmptyDrill()
    try:
        drill.run(say, lambda step: say(f"{step.name}: {step.outcome}"))
    except KeyboardInterrupt:
        pytest.fail("there is no report")
    assert [step.outcome for step in drill.report.steps] == ["done", "interrupted", "done"]
    assert not drill.report.passed
