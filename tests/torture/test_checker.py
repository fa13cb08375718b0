"""The checker itself: it must find each way in which a volume can betray its writers."""

import subprocess

import pytest

from tests.e2e.failover.recording import _FACTOR, _MODULUS, _WRITER, Record, faults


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


@pytest.mark.parametrize("torn", ["", "\0" * 30, "5 node8 8", "5 no\0\0\0"])
def test_a_new_writer_goes_on_from_the_last_whole_record(tmp_path, torn):
    file = tmp_path / "records"
    file.write_text(disk(*IN_TURN) + torn)
    script = _WRITER.format(app="db", pause="0; break", factor=_FACTOR, modulus=_MODULUS, sink="")

    report = subprocess.check_output(
        ["sh", "-c", script.replace("/data/", "./")], cwd=tmp_path, env={"NODE": "node9"}, text=True
    )

    written = Record.parse(report.removeprefix("db acknowledged "))
    assert written.number == 5
    assert file.read_text() == disk(*IN_TURN, written)
