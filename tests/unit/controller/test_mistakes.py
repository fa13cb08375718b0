"""What a new user types."""

import json

import pytest


@pytest.mark.parametrize("option", ["--backend", "--kubeconfig", "--context"])
def test_an_option_after_the_command_is_shown_its_place(driver, option):
    result = driver.run("volume", "list", option, "x")
    assert (result.returncode, f"{option} goes before the command" in result.stdout) == (2, True)


def test_the_short_help_flag(driver):
    assert driver.run("volume", "-h").stdout == driver.run("volume", "--help").stdout


def test_doctor_reports_a_broken_config_as_a_finding(driver):
    driver.configure("[cluster")
    assert [(each["level"], each["subject"]) for each in json.loads(driver.refusal("doctor", "--json"))] == [
        ("error", "config")
    ]
