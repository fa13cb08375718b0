import json

import pytest
from lightkube import KubeConfig

from flexdriver.errors import InputError, UnreachableError
from flexdriver.kube.api import Api
from flexdriver.kube.objects import Node

TOKEN = "a-secret-token"


def kubeconfig(**cluster):
    return json.dumps(
        {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
            "users": [{"name": "a", "user": {"token": TOKEN}}],
        }
    ).encode()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"\xff\xfe", "malformed"),
        (f"users: [{TOKEN}".encode(), "malformed"),
        (kubeconfig(server="https://127.0.0.1:port"), "malformed"),
        (kubeconfig(**{"certificate-authority-data": "abc"}), "malformed"),
        (kubeconfig(**{"certificate-authority-data": "YWJj"}), "certificate or key"),
        (kubeconfig(**{"certificate-authority": "/no/such/file"}), "certificate or key"),
    ],
    ids=["binary", "cut short", "port", "base64", "no certificate", "no file"],
)
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, contents, cause):
    (path := tmp_path / "kubeconfig").write_bytes(contents)
    with pytest.raises(InputError, match=cause) as raised:
        Api(path)
    assert TOKEN not in str(raised.value)


def test_several_files_in_kubeconfig_get_a_remedy(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "one:two")
    with pytest.raises(InputError, match="several files"):
        Api()


def test_a_list_that_is_not_json_is_no_answer(tmp_path):
    (path := tmp_path / "kubeconfig").write_bytes(kubeconfig())
    api = Api(path)
    api.request = lambda *_, **__: b"<html>Please log in</html>"
    with pytest.raises(UnreachableError, match="no usable answer"):
        api.all(Node)


def test_kubeconfig_counts_for_more_than_the_pod_that_it_runs_in(tmp_path, monkeypatch):
    (path := tmp_path / "kubeconfig").write_bytes(kubeconfig())
    monkeypatch.setenv("KUBECONFIG", str(path))
    own = KubeConfig.from_server("https://127.0.0.1:2", namespace="the-pods-own")
    monkeypatch.setattr(KubeConfig, "from_service_account", lambda *_, **__: own)
    assert Api().namespace == "default"
