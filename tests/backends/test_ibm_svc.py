from concurrent.futures import ThreadPoolExecutor

import pytest

from flexdriver.backends.base import Node
from flexdriver.backends.ibm_protection import ProtectedError
from flexdriver.errors import AbsentError, DriverError, InputError, RefusedError, UnreachableError
from flexdriver.units import GIB
from tests.backends.arrays import A, Bench, hurry
from tests.backends.conformance import options
from tests.standins import server as faults
from tests.standins.ibm_svc import FC_PORTS

C = Node("node-c", ("iqn.2000-01.test:c",), ("10000090fa00000c",))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    hurry(monkeypatch)
    with Bench("ibm-svc", tmp_path) as bench:
        yield bench


@pytest.mark.parametrize("has_portsets", [True, False])
def test_the_locator_has_the_portals_of_the_hosts_portset_and_the_volumes_group(bench, has_portsets):
    bench.array.has_portsets = has_portsets
    backend, volume, host = bench.mapped()
    locator = backend.access(volume, host).locator
    assert locator.disk == f"iscsi:naa.{volume.id.lower()}"
    assert list(zip(locator.all("portal"), locator.all("target"), strict=True)) == bench.array.storage.paths


def test_a_fibre_channel_locator_has_the_ports_that_serve_hosts(bench):
    backend, volume, host = bench.mapped(backend=bench.open(transport="fc"))
    locator = backend.access(volume, host).locator
    assert (locator.transport, locator.all("portal")) == ("fc", [])
    assert locator.all("target") == [port.lower() for port in FC_PORTS]


@pytest.mark.parametrize("transport", ["iscsi", "fc"])
@pytest.mark.parametrize("logged_in", [True, False])
def test_an_initiator_under_another_host_name_wins_over_the_name(bench, transport, logged_in):
    bench.array.add_host("node-c", "iqn.2000-01.test:another-cluster")
    bench.array.add_host("RACK7_SLOT2", *C.iqns, *C.wwpns)
    bench.array.logged_in = {*C.iqns, *C.wwpns} if logged_in else set()
    bench.create()
    bench.attacher(bench.open(transport=transport), C).attach(options("pv-a"), C.name)
    assert list(bench.array.disks["u_one_pv-a"].luns) == ["RACK7_SLOT2"]
    assert bench.array.count("/lshost ") == (not logged_in)


def test_a_host_that_only_shares_the_name_gets_no_volume_but_can_lose_one(bench):
    backend, volume, _ = bench.mapped()
    stranger = backend.host(Node(A.name, C.iqns))
    backend.unmap(volume, stranger)
    with pytest.raises(RefusedError, match="has none of the iscsi initiators"):
        backend.map(volume, stranger)
    assert backend.holders(volume) == []


def test_an_unknown_host_is_explained(bench):
    with pytest.raises(AbsentError, match=r"initiator iqn.2000-01.test:c; define one with mkhost"):
        bench.open().host(C)
    assert bench.open(hosts={"node-c": "node-b"}).host(Node("node-c")).name == "node-b"
    with pytest.raises(InputError, match="no host 'typo'"):
        bench.open(hosts={"node-c": "typo"}).host(C)


def test_a_node_named_with_digits_is_not_taken_for_a_host_number(bench):
    bench.array.add_host("7", "iqn.2000-01.test:seventh")
    with pytest.raises(AbsentError):
        bench.open().host(Node("7"))


def test_many_processes_share_one_token(bench):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda _: bench.open().volumes(), range(8))) == [[]] * 8
    assert bench.array.count("/auth") == 1


def test_the_arrays_rate_limit_does_not_fail_a_burst(tmp_path):
    with Bench("ibm-svc", tmp_path) as bench, ThreadPoolExecutor(14) as threads:
        bench.array.limits_rate = True
        backend = bench.open()
        assert list(threads.map(lambda _: backend.volumes(), range(14))) == [[]] * 14
        assert bench.array.throttled < 4  # A busy machine may bunch a few; with no limiter it is 4 or more.


def test_volume_protection_is_a_refusal_that_ends(bench):
    backend, volume, _ = bench.mapped()
    attacher = bench.attacher(backend)
    bench.array.protection = True
    with pytest.raises(ProtectedError, match="chmdiskgrp -vdiskprotectionenabled no"):
        attacher.detach("pv-a", A.name)
    bench.array.protection = False
    assert attacher.detach("pv-a", A.name)
    bench.array.protection = True
    with pytest.raises(ProtectedError):
        backend.delete(volume)


def test_check_reports_protection_only_where_system_and_pool_have_it(bench):
    bench.create(pool="silver")
    bench.array.pools["gold"] = False
    assert bench.open().check() == []
    bench.array.protection = True
    (finding,) = bench.open().check()
    assert "pool silver" in finding.message
    assert "15 minutes" in finding.message
    assert "no pool 'typo'" in bench.open(pool="typo").check()[-1].message


def test_an_error_in_a_list_is_not_an_empty_list(bench):
    backend, volume, _ = bench.mapped()
    for text in b"CMMVC5786E The cluster is not in a stable state.", b"CMMVC5753E No such object.":
        with (
            bench.failing(faults.status(500, text), when="lsvdiskhostmap"),
            pytest.raises(DriverError) as caught,
        ):
            backend.holders(volume)
        assert not isinstance(caught.value, AbsentError)


def test_a_renamed_volume_is_still_unmapped(bench):
    backend, volume, host = bench.mapped()
    bench.array.chvdisk("u_one_pv-a", "renamed")
    assert backend.holders(volume)
    backend.unmap(volume, host)
    assert not bench.array.disks["renamed"].luns


def test_a_host_cluster_mapping_is_explained(bench):
    backend, volume, host = bench.mapped()
    bench.array.host_clusters[A.name] = "workers"
    with pytest.raises(RefusedError, match="rmvolumehostclustermap"):
        backend.unmap(volume, host)


def test_a_growth_whose_reply_was_lost_is_not_added_again(bench):
    backend, volume = bench.open(), bench.create()
    with bench.failing(faults.drop_after(), when="expandvdisksize"), pytest.raises(UnreachableError):
        backend.grow(volume, 2 * GIB)
    with ThreadPoolExecutor(4) as threads:
        assert {each.size for each in threads.map(backend.grow, [volume] * 4, [3 * GIB] * 4)} == {3 * GIB}
    assert bench.array.count("expandvdisksize") == 2


@pytest.mark.parametrize("step", ["addsnapshot", "mkvolume", "rmsnapshot", "expandvdisksize"])
def test_an_interrupted_clone_is_finished_and_leaves_no_snapshot(bench, step):
    source = bench.create()
    with bench.failing(faults.drop_after(), when=step), pytest.raises(UnreachableError):
        bench.create("pv-b", size=2 * GIB, source=source)
    assert bench.create("pv-b", size=2 * GIB, source=source).size == 2 * GIB
    assert not bench.array.snapshots


@pytest.mark.parametrize("parameters", [{"pool": "gold:silver"}, {"pool": "-force"}, {"provisioning": "fat"}])
def test_a_wrong_parameter_never_reaches_the_array(bench, parameters):
    with pytest.raises(InputError, match=next(iter(parameters))):
        bench.create(**parameters)
    assert not bench.array.requests
