"""The last release and the working tree share a cluster, on the way up and on the way back."""

import os

import pytest

from tests.e2e.failover.scene import Scene, start_fast_lab
from tests.lab import driver_image
from tests.lab.driver_cluster import DRIVER_DIR
from tests.lab.waiting import wait_until

RELEASE = "154a106"


@pytest.fixture
def old():
    return driver_image.build_commit(RELEASE)


@pytest.fixture
def new():
    return driver_image.build()


@pytest.fixture
def cluster(old, new):
    with start_fast_lab(image=old) as cluster:
        yield cluster


class Writers:
    """Knows which errors and restarts a failover has caused. There must be no other."""

    def __init__(self, scene):
        self.scene, self.recorder = scene, scene.recorder
        self.pods = {}
        self.starts = {}
        self.fenced = set()

    def start(self, suffix, where, **options):
        app = self.scene.add_writer(suffix, prefer=where.name, pause=0.5, **options)
        self.expect_on(where, app)
        return app

    def expect_on(self, node, app):
        self.pods[app] = self.scene.running(app, node)
        self.starts[app] = self.starts.get(app, 0) + 1

    def fail_over(self, source, target):
        """The node runs on while it is cut off, so its agent has dead devices to clean when it is back."""
        moving = [app for app, pod in self.pods.items() if pod.node is source]
        self.fenced |= {self.recorder.acknowledged(app)[-1].writer for app in moving}
        source.cut()
        for app in moving:
            self.expect_on(target, app)
        source.heal()
        self.scene.expect_return(source)
        self.check()

    def check(self):
        for app, pod in self.pods.items():
            self.recorder.check(app)
            assert self.scene.cluster.wait_for_pod(app) == pod
            assert {record.writer for record in self.recorder.refused(app)} <= self.fenced
            assert len({record.writer for record in self.recorder.acknowledged(app)}) == self.starts[app]


def test_writers_see_only_their_failovers_through_an_upgrade_and_a_rollback(cluster, old, new):
    def bundle(node):
        return os.readlink(node.path(f"{DRIVER_DIR}/.bundle"))

    def switch(node, image):
        cluster.switch(node, image)
        assert (bundle(node) == released) == (image is old)
        scene.wait_for_verdict("alive", len(cluster.nodes))

    scene, (master,), (first, second) = Scene(cluster), cluster.masters, cluster.workers
    writers, released = Writers(scene), bundle(master)
    writers.start("bystander", master, node=master.name, tolerations=[{"operator": "Exists"}])
    database = writers.start("db", first, kind="stateful_set")

    cluster.offer(new)
    switch(master, new)
    writers.fail_over(first, second)  # A new controller, and old agents.
    switch(first, new)
    switch(second, new)
    writers.start("web", second, fs_type="xfs")  # All that is stored of this one, the new driver wrote.
    writers.check()

    cluster.offer(old)
    switch(master, old)
    writers.fail_over(second, first)  # An old controller, and new agents.
    switch(first, old)
    switch(second, old)

    # The old driver unmounts what the new one mounted, and mounts where the new one has cleaned.
    with scene.cordoned(first):
        cluster.delete("pod", writers.pods[database].name)
        writers.expect_on(second, database)
    writers.check()
    scene.remove_workloads()
    wait_until(lambda: not any(map(cluster.devices, writers.pods)), "every device to go")
