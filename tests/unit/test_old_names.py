from flexdriver.control.attacher import Attacher
from flexdriver.control.by_hand import ByHand
from flexdriver.protocol import Options
from tests.unit.control.model import Array, ArrayBackend


def test_a_subclass_of_by_hand_is_still_asked_under_the_old_names(tmp_path):
    claims = {}

    class Claiming(ByHand):
        def claim(self, host):
            claims[host.id] = host.node.name

        def claimant(self, host_id):
            return claims.get(host_id)

    backend = ArrayBackend(Array(sizes={"db": 1}), tmp_path)
    attacher = Attacher(backend, site=Claiming(backend, node_is_clean=True))
    attacher.attach(options=Options("db", "db"), node="a")
    assert claims == {"a": "a"}
    claims["a"] = "twin"
    assert not attacher.detach("db", "a")
    assert backend.array.holders("db") == ["a"]
