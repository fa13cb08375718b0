"""The steps of the install guide's "Uninstall", in a lab of its own."""

import pytest

from tests.lab import driver_image, installation, manifests
from tests.lab.components import PLUGIN_DIR
from tests.lab.driver_cluster import DriverCluster
from tests.lab.installation import NAMESPACE
from tests.lab.waiting import wait_until


@pytest.mark.long
def test_uninstalling_is_refused_under_a_volume_and_then_leaves_nothing():
    image = driver_image.build()
    with DriverCluster.start(workers=1, image=image) as cluster:
        (worker,) = cluster.workers

        def is_clean(node):
            return not list(node.path(PLUGIN_DIR).iterdir())

        def stop_driver_and_uninstall():
            cluster.kubectl(
                "delete", "daemonset", "-n", NAMESPACE, "flexdriver-node", "flexdriver-controller"
            )
            cluster.kubectl("apply", "--kustomize", installation.overlay(cluster, "uninstall", image))

        def has_refused():
            logs = worker.path("/var/log/pods").glob("*uninstall*/*/*.log")
            return any("still attached here: data" in log.read_text() for log in logs)

        cluster.add_volume("data")
        cluster.apply(manifests.pod("db", ["data"]))
        cluster.wait_for_pod("db")
        stop_driver_and_uninstall()
        wait_until(has_refused, "the worker to refuse")
        assert not is_clean(worker)

        cluster.kubectl("delete", "daemonset", "-n", NAMESPACE, "--cascade=foreground", "--all")
        cluster.install(image=image)
        cluster.kubectl("delete", "pod", "db")
        wait_until(lambda: not cluster.devices("data"), "the volume to be detached")
        stop_driver_and_uninstall()
        cluster.kubectl("rollout", "status", "-n", NAMESPACE, "--timeout=300s", "ds/flexdriver-uninstall")
        assert all(map(is_clean, cluster.nodes.values()))

        cluster.flexdriver("failover", "clean-up")
        assert not cluster.get("node", worker.name)["metadata"].get("finalizers")
        assert (cluster.volumes / "data.img").exists()
