"""The faults that other tests rely on are real, and a lab leaves nothing behind."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.cluster import Cluster
from tests.lab.keeper import loop_devices
from tests.lab.tools import REPOSITORY, run
from tests.lab.waiting import wait_until

pytestmark = pytest.mark.long

OWNER = """
import signal
from tests.lab.cluster import Cluster
cluster = Cluster.start(workers=1, masters=2)
print(cluster.folder, flush=True)
signal.pause()
"""
KUBELET_PORT = 10250


@pytest.fixture
def owner():
    """A process that has started a lab of its own."""
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=REPOSITORY, stdout=subprocess.PIPE) as process:
        yield process
        process.kill()


def answers(cluster, node):
    """A refusal is not caught: no fault may cause one."""
    try:
        with cluster.inside(), socket.create_connection((node.address, KUBELET_PORT), timeout=1):
            return True
    except TimeoutError:
        return False


def test_faults_drop_packets_and_a_killed_owner_leaves_nothing(owner):
    cluster = Cluster(owner.stdout.readline().decode().strip())
    (worker,) = cluster.workers
    for fault, cure in ((worker.cut, worker.heal), (worker.freeze, worker.thaw)):
        fault()
        assert not answers(cluster, worker)
        cure()
        wait_until(lambda: answers(cluster, worker), "an answer")

    ping = ("busybox", "ping", "-c1", "-W1", worker.address)
    worker.cut_from(cluster.masters[0])
    assert [master.run(*ping, check=False).returncode for master in cluster.masters] == [1, 0]
    worker.heal_to(cluster.masters[0])
    cluster.masters[0].run(*ping)

    leader = cluster.leader()
    assert answers(cluster, leader)
    leader.power_off()
    assert not answers(cluster, leader)
    wait_until(lambda: cluster.leader() is not leader, "the other master to lead")

    cluster.stop_api_server()
    assert not cluster.is_ready()
    cluster.start_api_server()
    assert cluster.get("node", worker.name)

    (cluster.volumes / "data.img").write_bytes(bytes(4096))
    run("losetup", "--find", cluster.volumes / "data.img")
    assert loop_devices(cluster.volumes)
    worker.freeze()
    cluster.close()
    owner.kill()

    wait_until(lambda: not cluster.folder.exists(), "the keeper to finish")
    assert not loop_devices(cluster.volumes)
    for parent in cluster.cgroups.values():
        assert not list(Path(parent).glob(f"{cluster.folder.name}-*"))
