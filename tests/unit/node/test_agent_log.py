import io
from contextlib import closing

import pytest

from flexdriver.node.agent.log import BACKLOG, LogFollower


@pytest.fixture
def log(tmp_path):
    return tmp_path / "driver.log"


@pytest.fixture
def shown(log):
    output = io.BytesIO()
    with closing(LogFollower(output)) as follower:

        def look():
            follower.copy_new_lines(log)
            return output.getvalue()

        yield look


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_each_line_is_shown_once_across_rotation(log, shown):
    assert shown() == b""
    append(log, b"one\n")
    assert shown() == b"one\n"
    append(log, b"two\n")
    rotated = log.rename(f"{log}.1")
    assert shown() == b"one\ntwo\n"
    append(rotated, b"three\n")
    append(log, b"four\n")
    assert shown() == b"one\ntwo\nthree\nfour\n"


def test_half_a_line_waits_for_its_end(log, shown):
    append(log, b"ha")
    assert shown() == b""
    append(log, b"lf\n")
    assert shown() == b"half\n"


def test_a_truncated_file_is_read_from_its_start(log, shown):
    append(log, b"a long line\n")
    shown()
    log.write_bytes(b"new\n")
    assert shown() == b"a long line\nnew\n"


def test_a_new_agent_shows_only_the_recent_past(log, shown):
    append(log, b"0123456789\n" * BACKLOG)
    assert BACKLOG - 20 < len(shown()) <= BACKLOG
    assert shown().startswith(b"0123456789\n")
