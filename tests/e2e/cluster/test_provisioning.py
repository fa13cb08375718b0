import json

from tests.lab import manifests
from tests.lab.waiting import wait_until


def storage_class(name, **fields):
    head = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
    return {**head, "provisioner": manifests.DRIVER, "allowVolumeExpansion": True, **fields}


def claim(name, class_name, size="32Mi", **spec):
    made = manifests.claim(name, size, class_name)
    made["spec"].update(spec)
    return made


def bound(cluster, name):
    """Return the name of a claim's PV, once it has one."""
    return wait_until(
        lambda: (
            (found := cluster.get("persistentvolumeclaim", name))
            and found["status"]["phase"] == "Bound"
            and found["spec"]["volumeName"]
        ),
        f"{name} to be bound",
    )


def provisioned(cluster):
    """All that provisioning leaves, whole or half made: files, PVs and notes."""
    files = {path.name for path in cluster.volumes.glob("*pvc-*.img*")}
    pvs = {each["metadata"]["name"] for each in cluster.list("persistentvolumes")}
    notes = {each["spec"]["volume"] for each in cluster.list("volumerecords")}
    return files | {name for name in pvs | notes if name.startswith("pvc-")}


def size_of_data(cluster, pod):
    return int(cluster.exec(pod, "df -m /data | awk 'END {print $(NF - 4)}'").stdout)


def test_a_stateful_set_gets_grows_clones_and_gives_back_its_volumes(cluster, name):
    fields = {"parameters": {"fsType": "xfs"}, "mountOptions": ["noatime"]}
    cluster.apply(storage_class(name, volumeBindingMode="WaitForFirstConsumer", **fields))
    database = manifests.stateful_set(name)
    database["spec"]["replicas"] = 2
    database["spec"]["podManagementPolicy"] = "Parallel"
    database["spec"]["volumeClaimTemplates"] = [
        {"metadata": {"name": name}, "spec": claim("", name, "320M")["spec"]}
    ]
    database["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] = [
        {"name": name, "mountPath": "/data"}
    ]
    cluster.apply(database)
    wait_until(lambda: cluster.get("statefulset", name)["status"].get("readyReplicas") == 2, "both replicas")
    pod, first = f"{name}-0", f"{name}-{name}-0"
    pv = bound(cluster, first)
    assert cluster.get("persistentvolume", pv)["spec"]["capacity"] == {"storage": "306Mi"}
    assert (
        "noatime"
        in cluster.exec(pod, "echo precious >/data/file; sync; grep ' /data xfs' /proc/mounts").stdout
    )

    before = size_of_data(cluster, pod)
    cluster.patch("persistentvolumeclaim", first, {"spec": {"resources": {"requests": {"storage": "500Mi"}}}})
    wait_until(
        lambda: cluster.get("persistentvolumeclaim", first)["status"]["capacity"]["storage"] == "500Mi",
        "growth",
    )
    assert size_of_data(cluster, pod) - before > 180
    assert (cluster.volumes / f"{pv}.img").stat().st_size == 500 * 2**20

    node, clone = cluster.get("pod", pod)["spec"]["nodeName"], f"{name}-clone"
    cluster.apply(claim(clone, name, "500Mi", dataSource={"kind": "PersistentVolumeClaim", "name": first}))
    cluster.apply(manifests.pod(clone, [clone], node=node))
    cluster.wait_for_pod(clone)
    assert cluster.exec(clone, "cat /data/file; echo changed >/data/file").stdout == "precious\n"
    assert cluster.exec(pod, "cat /data/file").stdout == "precious\n"

    rows = {row["claim"]: row for row in json.loads(cluster.flexdriver("status", "--json").stdout)}
    assert [rows[f"default/{first}"][key] for key in ("pods", "nodes", "holders", "problem")] == [
        [pod],
        [node],
        [node],
        None,
    ]

    cluster.delete("persistentvolume", pv)  # Before its claim.
    cluster.delete("statefulset", name)
    cluster.delete("pod", clone)
    for each in first, f"{name}-{name}-1", clone:
        cluster.delete("persistentvolumeclaim", each)
    wait_until(lambda: not provisioned(cluster), "the storage to be empty")


def test_claims_that_cannot_be_served_get_an_event_and_nothing_else(cluster, name):
    cluster.apply(storage_class(name), storage_class(f"{name}-odd", parameters={"colour": "red"}))
    snapshot = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "x"}
    cases = {
        "ReadWriteMany is not supported": claim(f"{name}-1", name, accessModes=["ReadWriteMany"]),
        "raw block claims": claim(f"{name}-2", name, volumeMode="Block"),
        "unknown parameter 'colour'": claim(f"{name}-3", f"{name}-odd"),
        "no room for 100Pi": claim(f"{name}-4", name, "100Pi"),
        "VolumeSnapshot cannot be": claim(f"{name}-5", name, dataSource=snapshot),
    }
    cluster.apply(*cases.values())
    for cause, each in cases.items():
        assert cluster.wait_for_event(each["metadata"]["name"], cause).startswith("ProvisioningFailed")
    assert not list(cluster.volumes.glob("pvc-*"))
    for each in cases.values():
        cluster.delete("persistentvolumeclaim", each["metadata"]["name"])
    wait_until(lambda: not provisioned(cluster), "nothing to be left")


def test_retain_keeps_the_volume_and_a_laptop_can_delete_it(cluster, name):
    cluster.apply(storage_class(name, reclaimPolicy="Retain"), claim(name, name))
    pv = bound(cluster, name)
    assert "belongs to the PV" in cluster.flexdriver("volume", "delete", pv, check=False).stderr
    cluster.delete("persistentvolumeclaim", name)
    cluster.delete("persistentvolume", pv)
    wait_until(lambda: not cluster.get("persistentvolume", pv), "the PV to go")
    assert [line.split()[-3:] for line in cluster.flexdriver("status").stdout.splitlines() if pv in line] == [
        ["orphan:", "no", "PV"]
    ]
    assert cluster.flexdriver("volume", "delete", pv).stdout == f"Deleted {pv}.\n"
    assert not provisioned(cluster)


def test_a_volume_that_is_already_gone_counts_as_deleted(cluster, name):
    cluster.apply(storage_class(name), claim(name, name))
    (cluster.volumes / f"{bound(cluster, name)}.img").unlink()
    cluster.delete("persistentvolumeclaim", name)
    wait_until(lambda: not provisioned(cluster), "the PV to go")
