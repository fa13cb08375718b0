"""Asks flexdriver what is wrong, and does as it says."""

import json
import re
import shlex

import pytest

from tests.lab.waiting import wait_until


def says(cluster, arguments, cause, remedy=""):
    """Wait until one item of the command's report has both texts, and return it."""
    last = None

    def item():
        nonlocal last
        last = cluster.flexdriver(*arguments, "--json", check=False)
        for each in json.loads(last.stdout or "[]"):
            if cause in json.dumps(each) and remedy in each.get("remedy", ""):
                return each
        return None

    try:
        return wait_until(item, f"{arguments} to say {cause!r} and {remedy!r}", interval=2)
    except TimeoutError:
        pytest.fail(f"{arguments} said: {last.stdout}{last.stderr}")


def all_say(cluster, subject, cause, remedy=""):
    """explain, doctor and status name one cause. Return what explain says."""
    obstacle = says(cluster, ["explain", subject], cause, remedy)
    says(cluster, ["doctor"], cause, remedy)
    says(cluster, ["status"], cause)
    return obstacle


def command_of(remedy):
    return shlex.split(re.search(r"(?:^|.*: )((?:kubectl|flexdriver) .*)$", remedy)[1])


def follow(cluster, item):
    """Run the command that a remedy ends with, as printed."""
    program, *arguments = command_of(item["remedy"])
    return getattr(cluster, program)(*arguments, input="y\n")


def wait_until_healthy(cluster, is_enough=lambda report: report.returncode == 0):
    last = None

    def is_healthy():
        nonlocal last
        last = cluster.flexdriver("doctor", check=False)
        return is_enough(last)

    try:
        wait_until(is_healthy, "doctor to find no error", interval=2)
    except TimeoutError:
        pytest.fail(last.stdout + last.stderr)
    return last.stdout


def wait_until_cured(cluster, subject):
    """Until doctor has no word about it."""
    wait_until_healthy(
        cluster, lambda report: "cluster: answers" in report.stdout and subject not in report.stdout
    )
