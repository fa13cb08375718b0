"""Locators, sizes and durations. tests/torture fuzzes the parsers."""

import pytest

from flexdriver.errors import InputError
from flexdriver.locator import Locator
from flexdriver.units import format_size, parse_duration, parse_size


def test_a_stored_locator_of_version_1_opens():
    locator = Locator.parse(
        "iscsi:naa.6001?v=1&size=512&portal=192.0.2.1:3260&portal=%5B::1%5D:3260&unused=1&new=x"
    )
    assert (locator.disk, locator.size, locator.unused) == ("iscsi:naa.6001", 512, True)
    assert locator.all("portal") == ["192.0.2.1:3260", "[::1]:3260"]


def test_a_newer_locator_asks_for_an_upgrade():
    with pytest.raises(InputError, match="upgrade the driver"):
        Locator.parse("loop:a?v=2&size=1")


@pytest.mark.parametrize(
    ("text", "size"), [("10Gi", 10 * 2**30), ("1.5 Ki", 1536), ("1G", 10**9), ("0.1", 1)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1Gi", "10GB", "1e9", "9999Pi", "١Gi", "9" * 5000])  # noqa: RUF001
def test_bad_sizes(text):
    with pytest.raises(InputError, match="size"):
        parse_size(text)


def test_sizes_and_durations_as_shown():
    assert [format_size(size) for size in (512, 2**20, 3 * 2**29)] == ["512", "1Mi", "1.5Gi"]
    assert [parse_duration(text) for text in ("500ms", "1.5m")] == [0.5, 90]
