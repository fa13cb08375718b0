"""The checker itself: it must find each way in which a volume can betray its writers."""

import pytest

from tests.e2e.failover.recording import _FACTOR, _MODULUS, Record, faults


def record(number, writer):
    return Record(number, f"node{writer}", writer, (number * _FACTOR + writer) % _MODULUS)


def disk(*records):
    return "".join(" ".join(map(str, each)) + "\n" for each in records)


IN_TURN = [record(1, 7), record(2, 7), record(3, 8), record(4, 8)]


def test_writers_that_take_turns_pass_even_if_a_report_is_late_or_missing():
    assert faults([IN_TURN[0], IN_TURN[3], IN_TURN[1]], disk(*IN_TURN)) == []


@pytest.mark.parametrize(
    ("acknowledged", "text", "fault"),
    [
        (IN_TURN, disk(*IN_TURN[:3]), "not on the disk"),
        ([*IN_TURN, record(3, 7)], disk(*IN_TURN), "two writers"),
        ([*IN_TURN, record(5, 7)], disk(*IN_TURN, record(5, 7)), "two writers"),
        ([], disk(*IN_TURN[1:]), "not numbered"),
        ([], disk(IN_TURN[0]._replace(checksum=1)), "damaged"),
        ([], "\0\0\0\n", "damaged"),
    ],
)
def test_faults_are_found(acknowledged, text, fault):
    assert any(fault in found for found in faults(acknowledged, text))
