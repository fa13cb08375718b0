"""Minimal CRDs for VolumeSnapshots, and the part that Kubernetes' snapshot controller plays."""

from tests.lab.waiting import wait_until

GROUP = "snapshot.storage.k8s.io"
_THEIRS = "snapshot.storage.kubernetes.io/"


def install_definitions(cluster):
    for kind, plural, scope in (
        ("VolumeSnapshot", "volumesnapshots", "Namespaced"),
        ("VolumeSnapshotContent", "volumesnapshotcontents", "Cluster"),
        ("VolumeSnapshotClass", "volumesnapshotclasses", "Cluster"),
    ):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        version = {
            "name": "v1",
            "served": True,
            "storage": True,
            "schema": schema,
            "subresources": {"status": {}},
        }
        cluster.apply(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {
                    "name": f"{plural}.{GROUP}",
                    "annotations": {"api-approved.kubernetes.io": "unapproved"},
                },
                "spec": {
                    "group": GROUP,
                    "scope": scope,
                    "names": {"kind": kind, "plural": plural},
                    "versions": [version],
                },
            }
        )
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")


def take(cluster, name, claim):
    """Make a VolumeSnapshot and its content, and return the content's status once it has one."""
    head = {"apiVersion": f"{GROUP}/v1", "metadata": {"name": name}}
    cluster.apply(
        {**head, "kind": "VolumeSnapshot", "spec": {"source": {"persistentVolumeClaimName": claim}}}
    )
    uid = cluster.get("volumesnapshot", name)["metadata"]["uid"]
    pv = cluster.get("persistentvolume", cluster.pv_of(claim))["spec"]
    spec = {
        "driver": pv["csi"]["driver"],
        "deletionPolicy": "Delete",
        "source": {"volumeHandle": pv["csi"]["volumeHandle"]},
        "sourceVolumeMode": pv["volumeMode"],
        "volumeSnapshotRef": {"name": name, "namespace": "default", "uid": uid},
    }
    metadata = {"name": name, "finalizers": [_THEIRS + "volumesnapshotcontent-bound-protection"]}
    cluster.apply({**head, "kind": "VolumeSnapshotContent", "metadata": metadata, "spec": spec})
    cluster.patch("volumesnapshot", f"{name}/status", {"status": {"boundVolumeSnapshotContentName": name}})
    return wait_until(
        lambda: cluster.get("volumesnapshotcontent", name).get("status"), f"the snapshot {name}"
    )


def delete(cluster, name):
    cluster.annotate("volumesnapshotcontent", name, {_THEIRS + "volumesnapshot-being-deleted": "yes"})
    cluster.delete("volumesnapshotcontent", name)
    wait_until(lambda: not cluster.get("volumesnapshotcontent", name), f"the content of {name} to go")
    cluster.delete("volumesnapshot", name)


def source(name):
    """A claim's dataSource."""
    return {"apiGroup": GROUP, "kind": "VolumeSnapshot", "name": name}
