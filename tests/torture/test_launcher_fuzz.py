"""The launcher's side of the socket, under AddressSanitizer, with Python's JSON parser as the judge."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.host.packaging.sockets import compile_launcher, exchange

pytestmark = pytest.mark.host

MAX_REPLY = 2**20
TOKENS = [bytes([byte]) for byte in b'{}[]",:\\ \n\0-+.eE019u\xff'] + [b"true", b"null", b"\\u00", b'"a":']

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
whole_replies = st.builds(
    lambda code, body, ascii_only: code + json.dumps(body, ensure_ascii=ascii_only).encode(),
    st.sampled_from([b"0", b"1"]),
    st.dictionaries(st.text(max_size=5), values, max_size=3),
    st.booleans(),
)
noise = st.lists(st.sampled_from(TOKENS), max_size=6).map(b"".join)


@st.composite
def spliced_replies(draw):
    reply = draw(whole_replies)
    start = draw(st.integers(0, len(reply)))
    return reply[:start] + draw(noise) + reply[draw(st.integers(start, len(reply))) :]


replies = whole_replies | spliced_replies() | noise.map(lambda text: b'0{"a":%s}' % text) | st.binary()
argument_lists = st.lists(st.binary().filter(lambda a: b"\0" not in a and a != b"--help"))


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    flags = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-static-libasan"]
    return compile_launcher(tmp_path_factory.mktemp("sanitized"), *flags, "-no-pie")


def is_whole(reply):
    try:
        body = json.loads(reply[1:].decode("latin-1"), parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return reply[:1] in (b"0", b"1") and isinstance(body, dict) and len(reply) <= MAX_REPLY


def padded(size):
    return b'0{"a":"%s"}' % (b"x" * (size - 9))


@pytest.mark.parametrize("examples", [400, pytest.param(8000, marks=pytest.mark.long)])
def test_a_whole_reply_is_relayed_and_any_other_is_a_failure(launcher, examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    @given(argument_lists, replies, st.integers(0, 40))
    @example([], padded(MAX_REPLY), 1)
    @example([], padded(MAX_REPLY + 1), 1)
    @example([], padded(3 * MAX_REPLY), 1)
    @example([], b"0" + b'{"a":' * 200_000, 1)
    @example([], padded(MAX_REPLY)[:-4] + b"\\u00", 1)
    @example([b"x" * 131_000, b"y" * 131_000, b"z" * 132], b"0{}", 1)  # Exactly 256 KiB.
    def check(arguments, reply, cut):
        request, exit_code, output = exchange(launcher, [b"attach", *arguments], [reply[:cut], reply[cut:]])
        assert request.split(b"\0") == [b"1", b"attach", *arguments, b""]
        if is_whole(reply):
            assert (exit_code, output) == (int(reply[:1]), reply[1:])
        else:
            assert (exit_code, json.loads(output)["status"]) == (1, "Failure")

    check()
