"""Installs flexdriver in a lab with the shipped manifests, as an administrator would."""

import json
import re
import shutil
import time

from tests.lab import driver_image
from tests.lab.kube import is_ready, restarts
from tests.lab.tools import MINOR
from tests.lab.waiting import wait_until

NAMESPACE = "flexdriver"
HAS_POLICIES = MINOR >= 30
_SHIPPED_IMAGE = "registry.example.com/flexdriver"


def overlay(kube, base, image, **kustomization):
    """Write a kustomization over a copy of daemonset/BASE, and return its folder."""
    copy = kube.kubeconfig.parents[1] / "daemonset"
    shutil.copytree(image.source / "daemonset", copy, dirs_exist_ok=True)
    if not HAS_POLICIES:
        for file in copy.rglob("kustomization.yaml"):
            file.write_text(re.sub(r".*components/admission-policies.*\n", "", file.read_text()))
    folder = copy.with_name("overlay")
    folder.mkdir(exist_ok=True)
    images = [{"name": _SHIPPED_IMAGE, "newName": driver_image.NAME, "newTag": image.tag}]
    content = {"resources": [f"../daemonset/{base}"], "images": images, **kustomization}
    (folder / "kustomization.yaml").write_text(json.dumps(content))
    return folder


def install(kube, image, config, base=".", patches=()):
    """Apply the manifests, and wait for their pods. The nodes must have the image."""
    apply(kube, image, config, base, patches)
    hurry_config(kube)
    wait_until_rolled_out(kube)


def apply(kube, image, config, base, patches):
    generator = {"name": "flexdriver", "namespace": NAMESPACE, "behavior": "replace"}
    folder = overlay(
        kube,
        base,
        image,
        configMapGenerator=[{**generator, "files": ["config.toml"]}],
        patches=[{"patch": json.dumps(patch)} for patch in patches],
    )
    (folder / "config.toml").write_text(config)
    kube.kubectl("apply", "--kustomize", folder)


def daemon_set_patch(name, pod_spec, **spec):
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"template": {"spec": pod_spec}, **spec},
    }


def pods(kube, component, node=None):
    """The driver's pods. The components are "node" and "controller"."""
    labels = f"app.kubernetes.io/component={component}"
    return kube.list("pods", NAMESPACE, labels, node and f"spec.nodeName={node}")


def hurry_config(kube):
    """Make each kubelet refresh the ConfigMap now. Left alone, it takes up to 90 s."""
    for pod in pods(kube, "node"):
        kube.annotate("pod", pod["metadata"]["name"], {"lab/touched": str(time.time())}, NAMESPACE)


def wait_until_rolled_out(kube):
    def is_rolled_out(daemon_set):
        status = daemon_set["status"]
        counts = (status.get(key) for key in ("updatedNumberScheduled", "numberReady"))
        is_current = status.get("observedGeneration") == daemon_set["metadata"]["generation"]
        return is_current and set(counts) == {status["desiredNumberScheduled"]}

    def is_done():
        daemon_sets, all_pods = kube.list("daemonsets", NAMESPACE), kube.list("pods", NAMESPACE)
        for pod in all_pods:
            name = pod["metadata"]["name"]
            if restarts(pod) >= earlier.get(name, 0) + 3:
                raise RuntimeError(f"the pod {name} keeps crashing")
        return all(map(is_rolled_out, daemon_sets)) and all(map(is_ready, all_pods))

    earlier = {pod["metadata"]["name"]: restarts(pod) for pod in kube.list("pods", NAMESPACE)}
    wait_until(is_done, "the driver's pods to be Ready", timeout=300, interval=0.5)
