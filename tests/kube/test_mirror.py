import json
import threading

import pytest
from prometheus_client import REGISTRY

from flexdriver.control.endpoints import count_unreadable
from flexdriver.deadline import attempts
from flexdriver.errors import UnreachableError
from flexdriver.kube import api as api_module
from flexdriver.kube.api import Api
from flexdriver.kube.mirror import Mirror
from flexdriver.kube.objects import Pod
from tests.kube.server import PodServer, pod

ODD = {"creationTimestamp": "0000-01-01T00:00:00Z"}


def until(condition):
    assert any(condition() for _ in attempts(20, pause=0.01))


@pytest.fixture
def server():
    with PodServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def api(server, tmp_path):
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        "users": [{"name": "a", "user": {"token": "a-token"}}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    return Api(path)


@pytest.fixture
def mirror(api):
    mirror = Mirror(api, Pod)
    yield mirror
    # Park its thread, which would otherwise write into the logs of later tests.
    api.list_at_version = api.has_reached = api.watch = lambda *_, **__: threading.Event().wait()


def start(mirror):
    mirror.start()
    until(lambda: mirror.watching_since)


@pytest.mark.parametrize("text", ["a\x85b", "a\u2028b\u2029", "\x85" * 100_000], ids=["NEL", "LS", "long"])
def test_a_frame_ends_at_a_line_feed_alone(server, mirror, text):
    start(mirror)
    server.put(pod("db", annotations={"note": text}))
    until(lambda: mirror.get("ns/db"))
    assert mirror.get("ns/db").metadata.annotations == {"note": text}
    assert server.full_lists == 1


def test_an_unreadable_object_in_a_list_holds_up_no_other(server, mirror):
    server.put(pod("odd", **ODD))
    server.put(pod("db"))
    start(mirror)
    assert [each.name for each in mirror.values()] == ["db"]
    assert mirror.unreadable == {"ns/odd"}
    count_unreadable([mirror])
    assert REGISTRY.get_sample_value("flexdriver_unreadable_objects", {"kind": "Pod"}) == 1
    server.put(pod("odd", **ODD), "DELETED")
    until(lambda: not mirror.unreadable)


def test_an_object_that_turns_unreadable_is_not_taken_for_deleted(server, mirror):
    server.put(pod("db"))
    start(mirror)
    server.put(pod("db", "b", **ODD))
    server.put(pod("web"))
    until(lambda: mirror.get("ns/web"))
    assert (mirror.get("ns/db").spec.node_name, mirror.unreadable) == ("a", {"ns/db"})

    server.restore(200, [pod("db", "b", **ODD)], end_watches=True)
    until(lambda: not mirror.get("ns/web") and server.watches == 2)
    assert (mirror.get("ns/db").spec.node_name, mirror.unreadable) == ("a", {"ns/db"})

    server.put(pod("db", "c"))
    until(lambda: mirror.get("ns/db").spec.node_name == "c" and not mirror.unreadable)


def test_a_direct_list_never_omits_an_object_in_silence(server, api):
    server.put(pod("odd", **ODD))
    server.put(pod("db"))
    with pytest.raises(UnreachableError, match=r"Pod ns/odd.*creationTimestamp"):
        api.all(Pod)
    passed_over = []
    assert [each.name for each in api.all(Pod, pass_over=passed_over.append)] == ["db"]
    assert [each.key for each in passed_over] == ["ns/odd"]


def test_a_listener_or_an_index_that_raises_holds_up_no_other(server, mirror):
    seen = []
    picky = mirror.index(lambda each: [{"a": "first"}[each.spec.node_name]])
    by_node = mirror.index(lambda each: [each.spec.node_name])
    mirror.subscribe(lambda old, new: 1 / 0)
    mirror.subscribe(lambda old, new: seen.append(new and new.name))
    start(mirror)
    server.put(pod("db"))
    server.put(pod("db", "b"))
    server.put(pod("web"))
    until(lambda: seen == ["db", "db", "web"])
    assert [each.name for each in by_node["b"]] == ["db"]
    assert [each.name for each in picky["first"]] == ["db", "web"]
    assert mirror.unreadable == {"ns/db"}
    server.put(pod("db", "b"), "DELETED")
    until(lambda: len(seen) == 4)
    assert ([each.name for each in picky["first"]], mirror.unreadable) == (["web"], set())


@pytest.mark.parametrize("version", [10, 500], ids=["behind", "overtaken already"])
def test_a_watch_that_is_cut_short_is_followed_by_a_list(server, mirror, version):
    server.put(pod("new"))
    start(mirror)
    server.restore(version, [pod("old")], end_watches=True)
    until(lambda: [each.name for each in mirror.values()] == ["old"])


def test_versions_that_go_back_between_two_watches_are_noticed(server, mirror, monkeypatch):
    monkeypatch.setattr(api_module, "WATCH_SECONDS", 0.1)
    server.put(pod("new"))
    start(mirror)
    until(lambda: server.watches > 2)
    assert server.full_lists == 1
    server.restore(10, [pod("old")], end_watches=False)
    until(lambda: [each.name for each in mirror.values()] == ["old"])
