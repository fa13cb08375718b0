"""From a snapshot, or a volume that exists, to a claim that works."""

import json
from datetime import UTC, datetime, timedelta

from tests.e2e.csi.test_alone import grow
from tests.lab import manifests, tools
from tests.lab.waiting import wait_until


def as_stateful_set(name, storage_class):
    """Its claim is data-NAME-0."""
    workload = manifests.stateful_set(name, ["data"], terminationGracePeriodSeconds=1)
    del workload["spec"]["template"]["spec"]["volumes"]
    template = {"metadata": {"name": "data"}, "spec": manifests.claim("", "320Mi", storage_class)["spec"]}
    workload["spec"]["volumeClaimTemplates"] = [template]
    return workload


def test_an_xfs_snapshot_becomes_the_claim_of_a_stateful_set_and_grows(cluster, scene):
    first, second, snapshot = map(scene.name, ("first", "second", "monday"))
    late = {"volumeBindingMode": "WaitForFirstConsumer"}
    cluster.apply(manifests.storage_class(first, cluster.driver, {"fsType": "xfs"}, **late))
    cluster.apply(manifests.storage_class(second, cluster.driver), as_stateful_set(first, first))
    cluster.exec(cluster.wait_for_pod(first).name, "echo monday >/data/day; sync")
    cluster.flexdriver("snapshot", "create", f"default/data-{first}-0", snapshot)
    cluster.delete("statefulset", first)

    rows = json.loads(cluster.flexdriver("snapshot", "list", "--json").stdout)
    (row,) = (row for row in rows if row["name"] == snapshot)
    assert (row["claim"], row["size"]) == (f"default/data-{first}-0", 320 * 2**20)
    assert datetime.now(UTC) - datetime.fromisoformat(row["time"]) < timedelta(minutes=5)
    assert row["claim"] in cluster.flexdriver("snapshot", "list").stdout
    taken = cluster.flexdriver("snapshot", "restore", snapshot, "--to", row["claim"], check=False)
    assert (taken.returncode, "exists" in taken.stderr) == (1, True)

    claim = f"data-{second}-0"
    said = cluster.flexdriver("snapshot", "restore", snapshot, "--to", f"default/{claim}").stdout
    assert f"is bound: 320Mi, xfs, class {first}" in said
    cluster.apply(as_stateful_set(second, first))
    pod = cluster.wait_for_pod(second)
    assert cluster.exec(pod.name, "cat /data/day").stdout == "monday\n"
    grow(cluster, claim, "640Mi")
    assert int(cluster.exec(pod.name, "df -Pm /data").stdout.splitlines()[1].split()[1]) > 500

    file = cluster.volumes / f"{cluster.pv_of(claim)}.img"
    cluster.delete("statefulset", second)
    for each in claim, f"data-{first}-0":
        cluster.delete("persistentvolumeclaim", each)
    cluster.flexdriver("snapshot", "delete", snapshot)
    wait_until(lambda: not file.exists(), "the restored volume to go with its claim")


def test_an_adopted_volume_ends_in_a_claim_and_outlives_it(cluster, scene, tmp_path):
    app, image = scene.name("legacy"), cluster.volumes / "oracle_data_01.raw"
    (tmp_path / "table").write_text("rows")
    tools.run("mkfs.ext4", "-q", "-d", tmp_path, image, "64M")
    cluster.apply(manifests.storage_class(app, cluster.driver))

    cluster.flexdriver(
        "volume", "adopt", image.name, app, "--to", f"pvc/{app}", "-n", "default", "--class", app
    )

    cluster.apply(manifests.pod(app, [app], terminationGracePeriodSeconds=1))
    assert cluster.exec(cluster.wait_for_pod(app).name, "cat /data/table").stdout == "rows"
    assert cluster.get("persistentvolume", app)["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    scene.remove_workloads()
    wait_until(lambda: not cluster.get("persistentvolume", app), "the PV to go")
    assert (cluster.volumes / f"{app}.img").exists()


def test_the_volume_commands_take_a_claim(cluster, scene):
    def run(*arguments):
        return json.loads(cluster.flexdriver("volume", *arguments, "--json").stdout)

    claim = scene.name("db")
    cluster.apply(manifests.storage_class(claim, cluster.driver), manifests.claim(claim, "64Mi", claim))
    pv = cluster.pv_of(claim)

    assert run("expand", f"pvc/{claim}", "-n", "default", "--size", "80Mi")["name"] == pv
    assert run("create", scene.prefix, "--from", f"default/{claim}")["size"] == 80 * 2**20
    assert run("delete", scene.prefix)["existed"]
    for reference, cause in (
        (f"default/{claim}", "belongs to the PV"),
        (f"shop/{claim}", f"claim shop/{claim}"),
    ):
        assert cause in cluster.flexdriver("volume", "delete", reference, check=False).stderr
