"""An administrator's access to a lab's API server. Objects are plain dictionaries.

Requests are made in this process, because tests poll and each kubectl costs 0.1 s of CPU.
"""

import json
from pathlib import Path

import requests

from tests.lab import tools


class ApiError(Exception):
    """The API server refused a request."""

    def __init__(self, response):
        super().__init__(f"{response.request.method} {response.url}: {response.text}")
        self.status = response.status_code


class Kube:
    """`kind` is a kind or its plural, in any case: "Pod", "pods", "noderecords"."""

    def __init__(self, kubeconfig, inside, token=None):
        """`inside()` is a context in which this thread reaches the API server."""
        self.kubeconfig = Path(kubeconfig)
        self.inside = inside
        config = json.loads(self.kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self._server = cluster["server"]
        self._resources = {}
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = str(self.kubeconfig.with_name(cluster["certificate-authority"]))
        token = token or config["users"][0]["user"]["token"]
        self._session.headers["Authorization"] = f"Bearer {token}"

    def with_token(self, token):
        """The same API server, as someone else."""
        return Kube(self.kubeconfig, self.inside, token)

    def kubectl(self, *arguments, timeout=240, **options):
        """Run kubectl, and return a CompletedProcess. A failure raises, unless `check=False`."""
        with self.inside():
            return tools.run(
                *(tools.kubernetes() / "kubectl", "--kubeconfig", self.kubeconfig),
                *("--cache-dir", self.kubeconfig.with_name("kubectl-cache"), *arguments),
                timeout=timeout,
                **options,
            )

    def request(self, method, path, **options):
        with self.inside():
            response = self._session.request(method, self._server + path, timeout=60, **options)
        if not response.ok:
            raise ApiError(response)
        return response

    def is_ready(self):
        try:
            return self.request("GET", "/readyz").ok
        except (ApiError, requests.ConnectionError):
            return False

    def get(self, kind, name, namespace="default"):
        """The object, or None if there is none."""
        return self._unless_absent("GET", self._path(kind, namespace, name))

    def list(self, kind, namespace="default", labels=None, fields=None):
        """With `namespace=None`, those of every namespace. Selectors are text: "app=db"."""
        query = {"labelSelector": labels, "fieldSelector": fields}
        return self.request("GET", self._path(kind, namespace), params=query).json()["items"]

    def apply(self, *objects):
        for item in objects:
            metadata = item["metadata"]
            self.request(
                "PATCH",
                self._path(item["kind"], metadata.get("namespace", "default"), metadata["name"]),
                params={"fieldManager": "lab", "force": "true"},
                headers={"Content-Type": "application/apply-patch+yaml"},
                json=item,
            )

    def patch(self, kind, name, changes, namespace="default"):
        """A JSON merge patch. For a subresource, the name is "NAME/status"."""
        headers = {"Content-Type": "application/merge-patch+json"}
        path = self._path(kind, namespace, name)
        return self.request("PATCH", path, headers=headers, json=changes).json()

    def annotate(self, kind, name, annotations, namespace="default"):
        """A value of None removes its annotation."""
        self.patch(kind, name, {"metadata": {"annotations": annotations}}, namespace)

    def delete(self, kind, name, namespace="default", force=False):
        """Ask for the deletion, without waiting for it. An absent object is no error."""
        # By default a Job's pods would outlive it.
        options = {"propagationPolicy": "Background", **({"gracePeriodSeconds": 0} if force else {})}
        self._unless_absent("DELETE", self._path(kind, namespace, name), json=options)

    def events(self, name):
        """The events of the objects with this name, each as "Reason: message"."""
        events = self.list("events", namespace=None, fields=f"involvedObject.name={name}")
        return [f"{event.get('reason')}: {event.get('message')}" for event in events]

    def logs(self, pod, namespace="default", container=None):
        path = self._path("pods", namespace, f"{pod}/log")
        return self.request("GET", path, params={"container": container}).text

    def exec(self, pod, script, namespace="default", container=None, **options):
        """Run a shell script in a pod, and return a CompletedProcess."""
        where = ("--namespace", namespace, *(("--container", container) if container else ()))
        return self.kubectl("exec", pod, *where, "--", "sh", "-ec", script, **options)

    def _unless_absent(self, method, path, **options):
        try:
            return self.request(method, path, **options).json()
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    def _path(self, kind, namespace, name=None):
        if kind.lower() not in self._resources:
            self._discover()
        prefix, resource = self._resources[kind.lower()]
        scope = f"/namespaces/{namespace}" if resource["namespaced"] and namespace else ""
        return f"{prefix}{scope}/{resource['name']}" + (f"/{name}" if name else "")

    def _discover(self):
        groups = self.request("GET", "/apis").json()["groups"]
        versions = (group["preferredVersion"]["groupVersion"] for group in groups)
        for prefix in ("/api/v1", *(f"/apis/{version}" for version in versions)):
            for resource in self.request("GET", prefix).json()["resources"]:
                if "/" not in resource["name"]:
                    for key in (resource["name"], resource["kind"].lower()):
                        self._resources.setdefault(key, (prefix, resource))


def is_ready(item):
    """Whether a pod or a node is Ready, and not being deleted."""
    if not item or "deletionTimestamp" in item["metadata"]:
        return False
    conditions = item.get("status", {}).get("conditions", [])
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def restarts(pod):
    return sum(container["restartCount"] for container in pod["status"].get("containerStatuses", []))
