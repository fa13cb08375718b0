"""An array backend, its stand-in and its credentials, for tests in memory and on real LIO."""

import json
import math
from contextlib import contextmanager

from flexdriver.backends import http, ibm_svc_api
from flexdriver.backends.base import NewVolume, Node
from flexdriver.control.attacher import Attacher
from flexdriver.units import GIB
from tests.backends.conformance import KnownNodes, Rig, make_backend
from tests.standins import server as faults
from tests.standins.disks import PASSWORD, USERNAME, MemoryStorage
from tests.standins.ibm_connect import Connect
from tests.standins.ibm_svc import Svc
from tests.standins.targetd import Targetd

STAND_INS = {"ibm-connect": Connect, "ibm-svc": Svc, "targetd": Targetd}
A = Node("node-a", ("iqn.2000-01.test:a",), ("10000090fa00000a",))
B = Node("node-b", ("iqn.2000-01.test:b",), ("10000090fa00000b",))
CHAP = {"chap_user": "nodes", "chap_password": "dummy-chap-secret"}


def hurry(monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(ibm_svc_api, "COMMANDS_PER_SECOND", 10_000)
    monkeypatch.setattr(ibm_svc_api, "LOGINS_PER_SECOND", 10_000)


def toml(table):
    """Write a flat table of strings, booleans and lists."""
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


class Bench:
    def __init__(self, kind, folder, storage=None, nodes=(A, B), **options):
        self.kind, self.folder, self.nodes = kind, folder, nodes
        self.array = STAND_INS[kind](storage or MemoryStorage(target_per_portal=kind == "ibm-svc"), **options)
        for node in nodes:
            self.array.add_host(node.name, *node.iqns, *node.wwpns)
        self.set_credentials()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.array.close()

    def set_credentials(self, **changes):
        self.credentials = toml({"username": USERNAME, "password": PASSWORD, **CHAP, **changes})
        (self.folder / "login.toml").write_text(self.credentials)

    def table(self, **settings):
        table = {
            "type": self.kind,
            "url": self.array.url,
            "credentials_file": str(self.folder / "login.toml"),
        }
        return table | self.array.settings() | settings

    def open(self, installation="one", **settings):
        """Each one stands for a new process on one master."""
        return make_backend(self.folder / "state", self.table(**settings), installation)

    def attacher(self, backend=None, *nodes):
        backend = backend or self.open()
        return Attacher(backend, KnownNodes(backend, *(nodes or self.nodes)))

    def create(self, name="pv-a", backend=None, size=GIB, source=None, **parameters):
        return (backend or self.open()).create(NewVolume(name, size, parameters, source=source))

    def mapped(self, name="pv-a", backend=None):
        backend = backend or self.open()
        volume, host = self.create(name, backend), backend.host(self.nodes[0])
        backend.map(volume, host)
        return backend, volume, host

    @contextmanager
    def failing(self, fault, times=math.inf, **which):
        self.array.fail(fault, times=times, **which)
        try:
            yield
        finally:
            self.array.heal()

    def rig(self, size=GIB, **settings):
        return Rig(
            open=lambda installation: self.open(installation, **settings),
            a=self.nodes[0],
            b=self.nodes[1],
            size=size,
            outage=lambda: self.failing(faults.status(500, b"internal error")),
            foreign=lambda: self.array.add_disk("legacy_db", size).name,
        )
