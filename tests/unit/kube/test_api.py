import json

import pytest

from flexdriver.errors import UnreachableError
from flexdriver.kube.api import Api, UnknownKindError
from flexdriver.kube.records import NodeRecord
from tests.standins.server import Response, StandIn


@pytest.fixture
def answering(tmp_path):
    with StandIn() as server:
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": server.url}}],
            "users": [{"name": "a", "user": {"token": "a-token"}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))

        def answering(code, body):
            server.handle = lambda _: Response(code, body)
            return Api(path)

        yield answering


def not_found(**details):
    return {"kind": "Status", "message": "not found", "reason": "NotFound", "details": details, "code": 404}


def test_a_list_that_is_not_json_is_no_answer(answering):
    with pytest.raises(UnreachableError, match="no usable answer"):
        answering(200, b"<html>Please log in</html>").all(NodeRecord)


def test_an_object_is_absent_if_the_answer_names_it(answering):
    assert answering(404, not_found(name="a:b", kind="noderecords")).get(NodeRecord, "a:b") is None


@pytest.mark.parametrize(
    "body",
    [b"404 page not found\n", not_found(), not_found(name="b"), {"details": None}],
    ids=["text", "status", "another name", "null"],
)
def test_any_other_404_says_nothing_about_the_object(answering, body):
    with pytest.raises(UnknownKindError, match="apply flexdriver's manifests"):
        answering(404, body).get(NodeRecord, "a")
