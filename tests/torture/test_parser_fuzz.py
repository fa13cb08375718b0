"""Whatever comes in, a parser returns a sound value or refuses it with the driver's own error.

Most inputs are valid ones with a piece replaced: random text seldom gets past the first check.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flexdriver.errors import DriverError, InputError
from flexdriver.flex.callouts import CONTROLLER_SIDE, Call
from flexdriver.flex.protocol import answer, encode, parse_options
from flexdriver.flex.server import parse_request
from flexdriver.locator import Locator
from flexdriver.model import FILE_SYSTEMS
from flexdriver.node.fs.options import check_options
from flexdriver.node.linux import mountinfo
from flexdriver.node.transport import transport_for

SECRET = "c2VjcmV0LXBhc3N3b3Jk"
AWKWARD = [bytes([byte]) for byte in b"{}[]\"',:=&?%#\\/.- \t\r\n\0\xff09a"]
AWKWARD += [b"..", b" - ", b"%00", b"%2F", b"%ff", b"\\040", b"\\ud800", b"9" * 20, "\u0661".encode()]
REAL_LOCATORS = [
    "loop:0123abcd?v=1&size=512&host=node-a&unused=1",
    "iscsi:naa.6001405000000000?v=1&size=512&portal=192.0.2.1:3260&portal=%5B::1%5D&target=iqn.a:b&lun=3",
    "iscsi:target.iqn.a:b?v=1&size=512&portal=192.0.2.1&target=iqn.a:b&lun=0&chap=1&ask=1",
    "fc:serial.A%20B?v=1&size=512&target=500507680b21ac7e&lun=300&keep=1",
    "ebs:vol-0123456789abcdef0?v=1&size=512&device=xvdaa",
    "azure:disk-1?v=1&size=512&lun=7",
    "virtio:01234567-89ab-cdef-0123-456789abcdef?v=1&size=512",
]

noise = st.lists(st.sampled_from(AWKWARD) | st.binary(min_size=1, max_size=2), max_size=4).map(b"".join)


@st.composite
def damaged(draw, whole):
    data = draw(whole)
    start = draw(st.sampled_from(range(len(data) + 1)))
    return data[:start] + draw(noise) + data[start + draw(st.integers(0, 8)) :]


def words(choices, separator):
    return st.lists(st.sampled_from(choices) | st.text(max_size=3), max_size=4).map(separator.join)


names = st.sampled_from(["db", "pv-1.a"]) | noise.map(lambda text: "a" + os.fsdecode(text))
option_tables = st.fixed_dictionaries(
    {"kubernetes.io/pvOrVolumeName": st.just("pv"), "kubernetes.io/secret/key": st.just(SECRET)},
    optional={
        "volume": names,
        "kubernetes.io/fsType": st.sampled_from([*FILE_SYSTEMS, "", "btrfs", None]),
        "kubernetes.io/readwrite": st.sampled_from(["ro", "rw", "", "RW"]),
        "mountOptions": words(["noatime", "ro", "bind", 'context="a,b"', '"'], ","),
        "mkfsOptions": words(["-F", "-f", "-qF", "-K", "-m0", "-d", "file", "/dev/sda", "'", "--"], " "),
    },
)
whole_options = option_tables.map(lambda table: json.dumps(table).encode())
locators = st.builds(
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
request_words = st.lists(noise.filter(lambda word: b"\0" not in word), max_size=3)
whole_requests = st.builds(
    lambda name, arguments: b"\0".join([b"1", name.encode(), *arguments, b""]),
    st.sampled_from([*CONTROLLER_SIDE, "mount"]),
    request_words,
)
tags = st.lists(st.sampled_from([b"shared:1", b"master:2", b"propagate_from:3", b"unbindable"]), max_size=3)


@pytest.fixture(params=[200, pytest.param(4000, marks=pytest.mark.long)])
def fuzz(request):
    """Return a decorator that runs a check at once, on inputs from these strategies."""
    return lambda *inputs: lambda check: settings(max_examples=request.param)(given(*inputs)(check))()


def test_options_that_pass_are_what_was_sent_and_are_harmless(fuzz):
    @fuzz(whole_options | damaged(whole_options))
    def check(data):
        try:
            options = parse_options(os.fsdecode(data))
            check_options(options)
        except InputError:
            return
        sent = json.loads(data)
        assert options.given == {k: v for k, v in sent.items() if not k.startswith("kubernetes.io/secret/")}
        for name in options.pv, options.volume:
            assert (name[0].isalnum(), name.isascii(), Path(name).name) == (True, True, name)
        assert options.fs_type in FILE_SYSTEMS
        assert options.read_only == (sent.get("kubernetes.io/readwrite") == "ro")
        assert options.mount_options.isprintable()
        assert options.mount_options.partition(",")[0] != "bind"
        assert not {"-F", "-f", "-qF", "/dev/sda"} & set(options.mkfs_options[:1])


def test_options_that_are_cut_short_or_refused_give_one_reply_and_no_secret(fuzz):
    @fuzz(whole_options, st.none() | st.integers(0, 200))
    def check(data, length):
        text = os.fsdecode(data[:length])
        reply = encode(answer(lambda: {"volume": parse_options(text).volume}))
        assert "internal error" not in json.loads(reply).get("message", "")
        assert SECRET[:8] not in f"{reply} {Call('mount', ['/pod', text])}"


def test_a_locator_survives_its_text(fuzz):
    @fuzz(locators)
    def check(locator):
        assert Locator.parse(str(locator)) == locator


@pytest.mark.parametrize("text", REAL_LOCATORS)
def test_the_locators_that_get_damaged_are_valid(text):
    assert str(transport_for(Locator.parse(text), Path("/state")).locator) == text


def test_a_damaged_locator_is_refused_or_makes_a_transport(fuzz):
    @fuzz(damaged(st.sampled_from(REAL_LOCATORS).map(str.encode)))
    def check(data):
        with suppress(InputError):
            locator = Locator.parse(os.fsdecode(data))
            assert Locator.parse(str(locator)) == locator
            transport_for(locator, Path("/state"))


def test_whatever_the_kernel_writes_in_the_mount_table_is_read_back(fuzz):
    def escaped(text):
        return b"".join(b"\\%03o" % byte if byte in b" \t\n\\" else bytes([byte]) for byte in text)

    @fuzz(noise, noise, tags, st.integers(0, 2**20 - 1))
    def check(path, source, tags, minor):
        fields = [b"36 35 259:%d /" % minor, escaped(b"/" + path), b"ro,noatime", *tags, b"- xfs"]
        [mount] = mountinfo.parse(b" ".join([*fields, escaped(source), b"rw,nouuid\n"]))
        assert (os.fsencode(mount.path), os.fsencode(mount.source)) == (b"/" + path, source)
        assert (mount.device, mount.fs_type, mount.read_only) == (os.makedev(259, minor), "xfs", True)
        assert mount.fs_flags == ("rw", "nouuid")


def test_a_damaged_line_of_the_mount_table_is_read_or_refused_and_never_dropped(fuzz):
    @fuzz(damaged(st.just(b"36 35 98:0 /mnt1 /mnt2 rw,noatime master:1 - ext4 /dev/sda rw")))
    def check(table):
        with suppress(DriverError):
            assert len(mountinfo.parse(table)) == len([line for line in table.split(b"\n") if line])


def test_a_request_on_the_socket_is_refused_or_read_to_the_byte(fuzz):
    @fuzz(whole_requests | damaged(whole_requests))
    def check(data):
        with suppress(InputError):
            call = parse_request(data)
            assert call.name in CONTROLLER_SIDE
            assert os.fsencode("\0".join(["1", call.name, *call.arguments, ""])) == data
