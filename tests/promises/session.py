"""A controller as a process of its own, and what an operator and Kubernetes say to it."""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import zlib
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import patch

import flexdriver
from flexdriver.__main__ import main
from tests.lab.ports import reserve_port
from tests.lab.waiting import wait_until
from tests.promises.api_server import ApiServer, merged

RELEASE = Path(__file__).with_name("release")
PLUGIN = Path(__file__).with_name("plugin")
NODES = "worker1", "worker2"

CONFIG = """
installation = "prod"
state_dir = "{folder}/state"
log_file = "{folder}/driver.log"

[backends.acme]
type = "acme"
file = "{folder}/state/acme.json"
credentials_file = "{folder}/login.toml"

[backends.open]
type = "acme-open"
file = "{folder}/state/open.json"
credentials_file = "{folder}/login.toml"
"""
# Only observing, so that no repair falls between two steps on a slow machine.
_CLUSTER = """
[cluster]
kubeconfig = "{folder}/kubeconfig"
http_port = {port}

[failover]
mode = "observe"
"""


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def run(*arguments, config=None):
    """Return the command line's exit code and output. In this process, as imports cost more than commands."""
    output, errors = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    with (
        patch.dict(os.environ, {"FLEXDRIVER_CONFIG": str(config or os.devnull)}),
        patch.object(sys, "argv", ["flexdriver", *arguments]),
        redirect_stdout(output),
        redirect_stderr(errors),
    ):
        try:
            code = main()
        except SystemExit as end:
            code = end.code
    return int(code or 0), (output.buffer.getvalue() or errors.buffer.getvalue()).decode()


def write_config(folder, more=""):
    (folder / "login.toml").write_text('password = "not-a-real-one"\n')
    (folder / "login.toml").chmod(0o600)
    (folder / "config.toml").write_text(CONFIG.format(folder=folder) + more)
    return folder / "config.toml"


def command(config, line):
    code, text = run(*line.split(), config=config)
    assert text.startswith(("{", "[")), f"{line}: {text}"
    return {"exit": code, "output": json.loads(text)}


class Session:
    """Each node's agent is played: it publishes `agent_status`, and answers every list."""

    def __init__(self, folder, agent_status, stored=()):
        self.folder = folder
        self._agent_status = agent_status
        self.api = ApiServer(self._play_agent)
        for plural, item in (*_workload(self.api.server_port), *stored):
            self.api.put(plural, item)
        cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{self.api.server_port}"}}
        kubeconfig = {
            "clusters": [cluster],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        self._reservation = reserve_port()
        self._port = self._reservation.getsockname()[1]
        self.config = write_config(folder, _CLUSTER.format(folder=folder, port=self._port))
        for backend in "acme", "open":
            (folder / f"plugins/flexdriver~{backend}").mkdir(parents=True)

    def __enter__(self):
        environment = {
            **os.environ,
            "FLEXDRIVER_CONFIG": str(self.config),
            "FLEXDRIVER_NODE": "master1",
            "PYTHONPATH": str(PLUGIN),
        }
        self._controller = subprocess.Popen(
            [sys.executable, "-m", "flexdriver", "controller", "--plugin-dir", self.folder / "plugins"],
            env=environment,
            cwd=Path(flexdriver.__file__).parents[1],
        )
        try:
            wait_until(self._has_seen_the_nodes, "the controller to judge the nodes", interval=0.05)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._controller.kill()
        self._controller.wait()
        self.api.close()
        self._reservation.close()

    def step(self, line):
        """Run a command, or with "BACKEND: CALL", a call-out as the launcher does. Return all that passed."""
        backend, _, call = line.rpartition(": ")
        if backend:
            return self._call_out(backend, call.split())
        start = len(self.api.changes)
        outcome = command(self.config, line)
        ended = (item for key, change, item in self.api.changes[start:] if (key[0], change) == _TASK_ENDS)
        return {**outcome, "tasks": [_readable(task) for task in ended]}

    def task(self, spec):
        """Hand over a Task, as the command line does."""
        name = f"task-{len(self.api.changes)}"
        self.api.put("tasks", {"metadata": {"name": name}, "spec": spec})

        def done():
            task = self.api.objects["tasks", "", name]
            return task.get("status", {}).get("done") and task

        return _readable(wait_until(done, f"the task {spec}", interval=0.02))

    def stored(self):
        """What the driver keeps in Kubernetes."""
        with self.api.changed:
            objects = sorted(self.api.objects.items())
        own = ("noderecords", "volumerecords", "secrets", "leases")
        return [[key[0], item] for key, item in objects if key[0] in own and key[1] != "kube-node-lease"]

    def get(self, path):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        finally:
            connection.close()

    def _has_seen_the_nodes(self):
        assert self._controller.poll() is None, "the controller has exited"
        with suppress(ConnectionError):
            lines = self.get("/metrics")[1].splitlines()
            has_records = all(("noderecords", "", node) in self.api.objects for node in NODES)
            judged = {"flexdriver_nodes_unprobed 0.0", 'flexdriver_nodes{state="unknown"} 2.0'} <= set(lines)
            has_listed = any(line.startswith("flexdriver_volumes_with_several_holders{") for line in lines)
            return has_records and judged and has_listed and self.get("/readyz")[0] == 200
        return False

    def _call_out(self, backend, words):
        # By a relative path, because a socket's address is short.
        with chdir(self.folder / f"plugins/flexdriver~{backend}"), socket.socket(socket.AF_UNIX) as client:
            client.connect(".controller.sock")
            client.sendall("\0".join(["1", *words, ""]).encode())
            client.shutdown(socket.SHUT_WR)
            with client.makefile() as stream:
                reply = stream.read()
        return {"exit": int(reply[0]), "output": json.loads(reply[1:])}

    def _play_agent(self, plural, item):
        if plural == "noderecords":
            node, lists = item["metadata"]["name"], item["spec"].get("lists", {})
            own = {
                "iqns": [f"iqn.2000-01.test:{node}"],
                "wwpns": [f"210000000000000{node[-1]}"],
                "bootID": f"boot-of-{node}",
                "answers": {name: {"token": each["token"], "error": ""} for name, each in lists.items()},
            }
            status = merged(self._agent_status, own) | {"volumes": {}}
            if item.get("status") != status:
                self.api.put(plural, {**item, "status": status})


_TASK_ENDS = "tasks", "DELETED"


def _readable(task):
    status = dict(task["status"])
    if "result" in status:
        status["result"] = json.loads(zlib.decompress(base64.b64decode(status["result"])))
    return {"spec": task["spec"], "status": status}


def _workload(port):
    """Two nodes that answer probes, a pod with a volume, a pod that must stay, and a claim that is stuck."""
    for node in NODES:
        attached = ["flexdriver/acme/orders"] if node == "worker1" else []
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "conditions": [{"type": "Ready", "status": "True"}],
            "volumesAttached": [{"name": name, "devicePath": ""} for name in attached],
            "volumesInUse": attached,
        }
        spec = {"providerID": f"acme://{node}"}
        yield "nodes", {"metadata": {"name": node, "uid": f"uid-{node}"}, "spec": spec, "status": status}
        lease = {"leaseDurationSeconds": 86400, "renewTime": "2026-01-01T00:00:00.000000Z"}
        yield "leases", {"metadata": {"name": node, "namespace": "kube-node-lease"}, "spec": lease}
    shop = {"namespace": "shop"}
    for name, backend, annotations in ("orders", "acme", {}), ("logs", "open", _OPTED_OUT):
        bound = {"status": {"phase": "Bound"}}
        flex = {"driver": f"flexdriver/{backend}"}
        spec = {"flexVolume": flex, "claimRef": {"name": name, **shop}, "capacity": {"storage": "2Gi"}}
        yield "persistentvolumes", {"metadata": {"name": name}, "spec": spec, **bound}
        claim = {"metadata": {"name": name, **shop}, "spec": {"volumeName": name}, **bound}
        yield "persistentvolumeclaims", claim
        owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "uid": "u", "controller": True}
        metadata = {"name": f"{name}-0", **shop, "ownerReferences": [owner], "annotations": annotations}
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        spec = {"nodeName": "worker1", "volumes": volumes}
        yield "pods", {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}
    stuck = {"spec": {"storageClassName": "absent"}, "status": {"phase": "Pending"}}
    yield "persistentvolumeclaims", {"metadata": {"name": "stuck", **shop}, **stuck}


_OPTED_OUT = {"flexdriver.io/failover": "false"}
