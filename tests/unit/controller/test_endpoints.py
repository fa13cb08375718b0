import socket
from http.client import HTTPConnection

import pytest

from flexdriver.controller.endpoints import serve_endpoints
from tests.lab.ports import reserve_port


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_probes_are_answered_in_both_families(address):
    try:
        socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this machine has no {address}")
    with reserve_port() as reservation:
        port = reservation.getsockname()[1]
        serve_endpoints(port, lambda: "")
    probe = HTTPConnection(address, port)
    probe.request("GET", "/readyz")
    assert probe.getresponse().read() == b"ok\n"
    probe.close()


def test_ipv4_alone_will_do(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    test_probes_are_answered_in_both_families("127.0.0.1")
