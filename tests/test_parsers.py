"""Whatever comes in, a parser returns a sound value or raises InputError."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flexdriver.control.server import parse_request
from flexdriver.errors import InputError
from flexdriver.locator import Locator
from flexdriver.protocol import parse_options
from flexdriver.units import format_size, parse_duration, parse_size

KEYS = ["volume", "mountOptions", "mkfsOptions", "kubernetes.io/fsType", "kubernetes.io/secret/a"]
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(["db", "xfs"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner),
)
LOCATORS = st.builds(
    Locator,
    transport=st.sampled_from(["loop", "iscsi"]),
    id=st.text(min_size=1, max_size=30),
    size=st.integers(0, 2**60),
    parameters=st.lists(st.tuples(st.sampled_from(["portal", "lun"]), st.text(max_size=30)), max_size=6).map(
        tuple
    ),
    unused=st.booleans(),
    keep=st.booleans(),
)


@given(st.text() | VALUES.map(json.dumps) | st.dictionaries(st.sampled_from(KEYS), st.text()).map(json.dumps))
@settings(max_examples=300)
def test_options(text):
    with suppress(InputError):
        options = parse_options(text)
        assert options.volume[0].isalnum()
        assert "/" not in options.volume
        assert not any("secret" in key for key in options.given if key in KEYS)


@given(LOCATORS)
def test_a_locator_survives_its_text(locator):
    assert Locator.parse(str(locator)) == locator


@given(LOCATORS, st.integers(0, 80), st.integers(0, 5), st.text(max_size=5))
@settings(max_examples=300)
def test_a_damaged_locator(locator, at, cut, insert):
    text = str(locator)
    with suppress(InputError):
        parsed = Locator.parse(text[:at] + insert + text[at + cut :])
        assert Locator.parse(str(parsed)) == parsed


def test_a_stored_locator_of_version_1_opens():
    locator = Locator.parse(
        "iscsi:naa.6001?v=1&size=512&portal=192.0.2.1:3260&portal=%5B::1%5D:3260&unused=1&new=x"
    )
    assert (locator.disk, locator.size, locator.unused) == ("iscsi:naa.6001", 512, True)
    assert locator.all("portal") == ["192.0.2.1:3260", "[::1]:3260"]


def test_a_newer_locator_asks_for_an_upgrade():
    with pytest.raises(InputError, match="upgrade the driver"):
        Locator.parse("loop:a?v=2&size=1")


@given(st.lists(st.sampled_from([b"1", b"attach", b"mount", b"", b"\xff"]) | st.binary()).map(b"\0".join))
@settings(max_examples=300)
def test_a_socket_request(data):
    with suppress(InputError):
        assert parse_request(data).name in ("attach", "detach", "isattached")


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
