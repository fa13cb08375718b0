"""Kubernetes objects as the API server would send them, for a node that is called `a`."""

import msgspec

from flexdriver.controller.failover.view import NodeView
from flexdriver.kube.drivers import Drivers, Use
from flexdriver.kube.objects import Node, PersistentVolume, Pod

DRIVER = "flexdriver/array"
CSI_DRIVER = "array.flexdriver.io"
DRIVERS = Drivers({DRIVER: CSI_DRIVER})
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def use(pv):
    return Use(DRIVER, pv)


def node(name="a", in_use=(), attached=(), **metadata):
    status = {
        "volumesInUse": [f"{DRIVER}/{pv}" for pv in in_use],
        "volumesAttached": [{"name": f"{DRIVER}/{pv}", "devicePath": "x"} for pv in attached],
    }
    return {"metadata": {"name": name, "uid": f"uid-{name}", **metadata}, "status": status}


def pod(name, *claims, on="a", owner="ReplicaSet", phase="Running", volumes=(), tolerations=(), **metadata):
    owners = [{"kind": owner, "name": "owner", "uid": "1", "controller": True}] if owner else []
    claimed = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
    return {
        "metadata": {
            "name": name,
            "namespace": "ns",
            "uid": f"uid-{name}",
            "ownerReferences": owners,
            **metadata,
        },
        "spec": {"nodeName": on, "volumes": [*claimed, *volumes], "tolerations": list(tolerations)},
        "status": {"phase": phase},
    }


def pv(name, volume=None, **spec):
    options = {"volume": volume} if volume else {}
    return {
        "metadata": {"name": name},
        "spec": spec or {"flexVolume": {"driver": DRIVER, "options": options}},
    }


def view(*pods, on=None, pvs=(), **fields):
    """Each claim is bound to the PV of its name, which is ours unless pvs has it."""
    typed = tuple(msgspec.convert(each, Pod) for each in pods)
    known = {claim: pv(claim.removeprefix("ns/")) for each in typed for claim in each.claims}
    known |= {f"ns/{each['metadata']['name']}": each for each in pvs}
    known.pop("ns/unbound", None)
    bound = {claim: msgspec.convert(each, PersistentVolume) for claim, each in known.items()}
    return NodeView(msgspec.convert(on or node(), Node), DRIVERS, typed, bound, **fields)
