"""Volumes under pods, with nothing going wrong."""

from contextlib import contextmanager

import pytest
import yaml

from tests.e2e.cluster import scenario
from tests.lab import manifests
from tests.lab.driver_cluster import staging_path
from tests.lab.tools import BUSYBOX, REPOSITORY, run
from tests.lab.waiting import wait_until


def data_mount(cluster, pod):
    """The device, type and options of /data, as the pod sees them."""
    device, _, kind, options, *_ = cluster.exec(pod.name, "grep ' /data ' /proc/mounts").stdout.split()
    return device, kind, options.split(",")


@pytest.mark.parametrize(("fs_type", "size"), [("ext4", "64Mi"), ("xfs", "320Mi")])
def test_a_drain_moves_a_pod_with_its_data(cluster, name, fs_type, size):
    first = scenario.start_writer(cluster, name, fs_type=fs_type, size=size)
    device, kind, _ = data_mount(cluster, first)
    assert ([device], kind) == (cluster.devices(name), fs_type)
    earlier = scenario.lines(cluster, first)

    with scenario.cordoned(cluster, first.node):
        cluster.kubectl("drain", first.node.name, "--ignore-daemonsets", "--force")
        second = cluster.wait_for_pod(name, node=cluster.workers[1])

    scenario.assert_taken_over(cluster, second, earlier)
    assert cluster.mounted_on(name) == [second.node]
    assert cluster.devices(name) == [data_mount(cluster, second)[0]]

    cluster.delete("deployment", name)
    wait_until(lambda: not cluster.devices(name), "the volume to be detached")
    assert cluster.mounted_on(name) == []
    if fs_type == "ext4":
        assert "needs_recovery" not in run("dumpe2fs", "-h", cluster.volumes / f"{name}.img").stdout


def test_two_pods_on_a_node_share_a_volume_and_a_read_only_claim_cannot_write(cluster, name):
    writer = scenario.start_writer(cluster, name)
    devices = cluster.devices(name)

    cluster.apply(manifests.pod(f"{name}-reader", [name], node=writer.node.name, read_only=True))
    reader = cluster.wait_for_pod(f"{name}-reader")

    last = scenario.wait_for_a_write(cluster, writer)[-1]
    assert last in cluster.exec(reader.name, "cat /data/log").stdout.splitlines()
    assert "Read-only file system" in cluster.exec(reader.name, "touch /data/new", check=False).stderr

    cluster.delete("pod", reader.name)
    wait_until(lambda: not cluster.get("pod", reader.name), "the reader to go")
    scenario.assert_undisturbed(cluster, name, writer, devices)


def test_a_volume_that_only_a_read_only_claim_uses_is_not_changed(cluster, name, tmp_path):
    (tmp_path / "greeting").write_text("hello")
    cluster.add_volume(name)
    image = cluster.volumes / f"{name}.img"
    run("mkfs.ext4", "-q", "-d", tmp_path, image)
    before = image.read_bytes()

    cluster.apply(manifests.pod(name, [name], read_only=True))
    pod = cluster.wait_for_pod(name)

    assert cluster.exec(pod.name, "cat /data/greeting").stdout == "hello"
    assert "ro" in pod.node.sh(f"findmnt -no OPTIONS {staging_path(cluster.driver, name)}").split(",")
    cluster.delete("pod", name)
    wait_until(lambda: not cluster.devices(name), "the volume to be detached")
    assert image.read_bytes() == before


def test_a_failed_mountdevice_leaves_no_device_once_the_pod_is_deleted(cluster, name):
    cluster.add_volume(name)
    image = cluster.volumes / f"{name}.img"
    run("mkswap", image)
    before = image.read_bytes()

    cluster.apply(manifests.pod(name, [name], node=cluster.workers[0].name))
    assert "swap" in cluster.wait_for_event(name, "MountDevice failed")
    assert cluster.devices(name)
    cluster.delete("pod", name)

    wait_until(lambda: not cluster.devices(name), "the device to go")
    state = cluster.workers[0].path("/var/lib/flexdriver")
    wait_until(lambda: not list(state.rglob(f"{name}*.json")), "the node to forget the volume")
    assert image.read_bytes() == before


@contextmanager
def example(cluster, *files):
    """Apply shipped examples, changing nothing but the image."""
    objects = []
    for file in (*files, "deployment.yaml"):
        objects += yaml.safe_load_all((REPOSITORY / "daemonset/examples" / file).read_text())
    objects[-1]["spec"]["template"]["spec"]["containers"][0]["image"] = BUSYBOX
    names = [(item["kind"], item["metadata"]["name"]) for item in objects]
    cluster.apply(*objects)
    try:
        yield
    finally:
        for kind, name in names:
            cluster.delete(kind, name)
        wait_until(lambda: not any(cluster.get(*each) for each in names), "the example to go")


def history(cluster, pod):
    """The nodes that the example has run on."""
    notes = wait_until(lambda: cluster.logs(pod.name), f"the note of {pod.name}")
    return [line.split()[-1] for line in notes.splitlines()]


def test_the_shipped_example_with_a_storage_class_works(cluster):
    with example(cluster, "storageclass.yaml", "claim.yaml"):
        first = cluster.wait_for_pod("example")
        assert history(cluster, first) == [first.node.name]
        second = scenario.evict(cluster, "example", first)
        assert history(cluster, second) == [first.node.name, second.node.name]
        volume = cluster.get("persistentvolumeclaim", "example")["spec"]["volumeName"]
        assert cluster.mounted_on(volume) == [second.node]

    wait_until(lambda: not (cluster.volumes / f"{volume}.img").exists(), "the volume to be deleted")


def test_the_shipped_example_with_a_volume_made_by_hand_works(cluster):
    cluster.in_controller("volume", "create", "example", "--size", "1Gi")
    with example(cluster, "static-volume.yaml"):
        pod = cluster.wait_for_pod("example")
        assert history(cluster, pod) == [pod.node.name]
        assert "noatime" in data_mount(cluster, pod)[2]

    wait_until(lambda: not cluster.devices("example"), "the volume to be detached")
    cluster.flexdriver("volume", "delete", "example")
    assert not (cluster.volumes / "example.img").exists()
