"""Waiting on conditions, so that no test depends on the machine's speed."""

import time


def wait_until(condition, what, timeout=180, interval=0.25):
    """Return the first true result of condition()."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return result


def holds(condition, what, seconds, interval=0.25):
    """Fail if condition() is false at any time in the next seconds."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"no longer true: {what}"
        time.sleep(interval)
