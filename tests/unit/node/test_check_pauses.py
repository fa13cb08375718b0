from flexdriver.findings import Finding
from flexdriver.node.agent.process import CheckPauses


def test_a_new_error_is_checked_again_soon_and_a_lasting_one_is_not():
    pauses, error = CheckPauses(), [Finding("error", "controller", "is not listening")]
    assert [pauses.after(error) for _ in range(22)] == [1] * 20 + [15] * 2
    assert pauses.after([Finding("warning", "initiators", "there are none")]) == 15
    assert pauses.after(error) == 1
