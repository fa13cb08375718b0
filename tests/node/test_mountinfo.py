import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flexdriver.errors import DriverError
from flexdriver.node import mountinfo

seeded = settings(derandomize=True, max_examples=300)
awkward = st.sampled_from([b" ", b"\n", b"\r", b"\t", b"\\", b"\\040", b" - ", b"\xff", b",", b"a"])
texts = st.lists(awkward | st.binary(min_size=1, max_size=3), min_size=1, max_size=6).map(b"".join)
tags = st.lists(st.sampled_from([b"shared:1", b"master:2", b"propagate_from:3", b"unbindable"]), max_size=3)


def escaped(text):
    return b"".join(b"\\%03o" % byte if byte in b" \t\n\\" else bytes([byte]) for byte in text)


@pytest.fixture
def table(fs):
    return lambda text: fs.create_file("/proc/self/mountinfo", contents=text)


@seeded
@given(path=texts, source=texts | st.just(b""), tags=tags, minor=st.integers(0, 2**20 - 1))
def test_whatever_the_kernel_writes_is_read_back(path, source, tags, minor):
    fields = [b"36 35 259:%d /" % minor, escaped(b"/" + path), b"ro,noatime", *tags, b"- xfs"]
    [mount] = mountinfo.parse(b" ".join([*fields, escaped(source), b"rw,nouuid\n"]))
    assert (os.fsencode(mount.path), os.fsencode(mount.source)) == (b"/" + path, source)
    assert (mount.device, mount.fs_type, mount.read_only) == (os.makedev(259, minor), "xfs", True)
    assert mount.fs_flags == ("rw", "nouuid")


@seeded
@given(cut=st.integers(0, 60), length=st.integers(0, 20), junk=texts)
def test_a_damaged_line_is_read_or_refused_and_never_dropped(cut, length, junk):
    line = b"36 35 98:0 /mnt1 /mnt2 rw,noatime master:1 - ext4 /dev/sda rw"
    damaged = line[:cut] + junk + line[cut + length :]
    try:
        mounts = mountinfo.parse(damaged)
    except DriverError:
        return
    assert len(mounts) == len([each for each in damaged.split(b"\n") if each])


def test_the_top_of_a_stack_is_the_visible_mount(table):
    table("1 0 8:1 / / rw - ext4 root rw\n3 2 7:1 / /a rw - xfs top rw\n2 1 7:0 / /a rw - xfs below rw\n")
    assert mountinfo.mount_at(Path("/a")).source == "top"
    assert mountinfo.mount_at(Path("/b")) is None


def test_a_mount_seen_through_a_second_path_is_not_a_second_user(table):
    table(
        "1 0 8:1 / / rw - ext4 root rw\n"
        "2 1 8:1 /data/kubelet /var/lib/kubelet rw - ext4 root rw\n"
        "3 2 7:0 / /var/lib/kubelet/staged rw - xfs v rw\n"
        "4 1 7:0 / /data/kubelet/staged rw - xfs v rw\n"
        "5 2 7:0 / /var/lib/kubelet/pod rw - xfs v rw\n"
    )
    users = mountinfo.mounts_of({os.makedev(7, 0)}, besides=Path("/var/lib/kubelet/staged"))
    assert [mount.path for mount in users] == ["/var/lib/kubelet/pod"]
