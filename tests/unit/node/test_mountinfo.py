import os
from pathlib import Path

import pytest

from flexdriver.node.linux import mountinfo


@pytest.fixture
def table(fs):
    return lambda text: fs.create_file("/proc/self/mountinfo", contents=text)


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
