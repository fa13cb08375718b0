"""What holds for ibm-connect, ibm-svc and targetd alike."""

import base64
import logging
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flexdriver.backends.arrays.luns import portal
from flexdriver.backends.arrays.names import Disk, Names
from flexdriver.backends.base import Context
from flexdriver.backends.http import RejectedError
from flexdriver.errors import AbsentError, DriverError, InputError, RefusedError, UnreachableError, describe
from flexdriver.testing import Conformance, options
from flexdriver.units import GIB
from tests.standins import server as faults
from tests.standins.disks import PASSWORD, USERNAME
from tests.unit.backends.arrays import CHAP, STAND_INS, A, B, Bench, hurry

MAP = {"ibm-connect": "POST /api/v1/mappings", "ibm-svc": "mkvdiskhostmap", "targetd": "export_create"}
UNMAP = {"ibm-connect": "DELETE /api/v1/mappings", "ibm-svc": "rmvdiskhostmap", "targetd": "export_destroy"}
CREATE = {"ibm-connect": "POST /api/v1/volumes", "ibm-svc": "mkvolume", "targetd": "vol_create"}
BAD_REPLIES = [
    (faults.html(200), "HTML page"),
    (faults.html(404), "HTML page"),
    (faults.status(404, {"detail": "Not found."}), "check that url"),
    (faults.status(200, {}), "check that url"),
    (faults.status(200), "cannot be understood"),
    (faults.status(429), "rate limit"),
    (faults.status(500), "health"),
    (faults.drop_before(), "closed the connection"),
]


@pytest.fixture(params=STAND_INS)
def bench(request, tmp_path, monkeypatch):
    hurry(monkeypatch)
    with Bench(request.param, tmp_path) as bench:
        yield bench


class TestConformance(Conformance):
    @pytest.fixture
    def rig(self, bench):
        return bench.rig(chap=True)


def test_no_bad_reply_is_read_as_absent_or_unmapped(bench):
    backend, volume, host = bench.mapped()
    reads = [lambda: backend.find("pv-a"), lambda: backend.holders(volume), lambda: backend.held_by(host)]
    reads += [backend.all_holders, lambda: backend.unmap(volume, host), lambda: backend.delete(volume)]
    for fault, words in BAD_REPLIES:
        with bench.failing(fault):
            for read in reads:
                with pytest.raises(DriverError, match=words) as caught:
                    read()
                assert not isinstance(caught.value, AbsentError)
    assert [holder.id for holder in backend.holders(volume)] == [host.id]


def test_detach_never_succeeds_while_mapped_whichever_request_fails(bench):
    backend, volume, host = bench.mapped()
    (disk,) = bench.array.disks.values()
    for fault in faults.html(404), faults.status(404, {"detail": "Not found."}), faults.truncate():
        for skip in range(20):
            backend.map(volume, host)
            with bench.failing(fault, skip=skip), suppress(UnreachableError):
                bench.attacher(backend).detach("pv-a", A.name)
                assert not disk.luns
                break
        else:
            pytest.fail("detach never got through")


def test_a_slow_reply_ends_at_the_deadline(bench):
    backend, volume, _ = bench.mapped()
    backend = bench.open(timeout="300ms")
    with bench.failing(faults.drip()), pytest.raises(UnreachableError, match="raise timeout"):
        backend.holders(volume)


@pytest.mark.parametrize("kind", STAND_INS)
def test_the_certificate_is_checked_before_the_password_is_sent(kind, tmp_path):
    with Bench(kind, tmp_path, tls=tmp_path) as bench:
        with pytest.raises(UnreachableError, match="set ca_file"):
            bench.open().volumes()
        assert not bench.array.requests
        assert bench.open(ca_file=str(bench.array.ca_file)).volumes() == []


def test_a_rotated_password_costs_one_failed_login_and_no_restart(bench):
    backend = bench.open()
    backend.volumes()
    bench.array.password = "the-next-password"
    bench.array.forget_logins()
    for caller in backend, backend, bench.open():
        with pytest.raises(RejectedError, match=r"correct the password .*login.toml"):
            caller.volumes()
    # targetd checks the password with each call, so the call that finds out is a failure too.
    assert bench.array.failed_logins == (2 if bench.kind == "targetd" else 1)
    bench.set_credentials(password="the-next-password")
    assert backend.volumes() == []


def test_an_expired_token_is_renewed_in_mid_call(bench):
    backend, volume, host = bench.mapped()
    bench.array.forget_logins()
    backend.unmap(volume, host)
    assert backend.holders(volume) == []


def test_a_restart_in_mid_call_makes_nothing_twice(bench):
    with bench.failing(faults.restart(), 1, when=CREATE[bench.kind]), pytest.raises(UnreachableError):
        bench.create()
    volume, attacher = bench.create(), bench.attacher()
    with bench.failing(faults.restart(), 1, when=MAP[bench.kind]):
        attacher.attach(options("pv-a"), A.name)
    with bench.failing(faults.restart(), 1, when=UNMAP[bench.kind]):
        assert attacher.detach("pv-a", A.name)
    assert [bench.array.count(each[bench.kind]) for each in (CREATE, MAP, UNMAP)] == [1, 1, 1]
    assert attacher.backend.holders(volume) == []


def test_an_unmap_that_was_lost_fails_the_detach(bench):
    bench.mapped()
    with bench.failing(faults.drop_before(), when=UNMAP[bench.kind]), pytest.raises(UnreachableError):
        bench.attacher().detach("pv-a", A.name)


def test_no_secret_shows_while_each_request_fails_in_turn(bench, caplog):
    caplog.set_level(logging.DEBUG)
    said = []
    for skip in range(100):
        bench.array.forget_logins()
        attacher = bench.attacher(bench.open(chap=True))
        try:
            with bench.failing(faults.echo(), 1, skip=skip):
                volume = bench.create(f"pv-{skip}", attacher.backend)
                attacher.attach(options(volume.name), A.name)
                attacher.detach(volume.name, A.name)
                attacher.backend.delete(volume)
                if skip > 12:
                    break
        except DriverError as error:
            said += [describe(error), *traceback.format_exception(error)]
    text = "".join(said) + caplog.text
    assert "***" in text
    for secret in PASSWORD, f"{USERNAME}:{PASSWORD}", CHAP["chap_password"], *bench.array.tokens:
        assert secret not in text
        assert base64.b64encode(secret.encode()).decode() not in text


def test_map_alone_takes_no_volume_from_its_holder(bench):
    backend, volume, host = bench.mapped()
    with pytest.raises(RefusedError, match=f"mapped to {host.name}"):
        backend.map(volume, backend.host(B))


def test_of_two_hosts_that_race_one_wins(bench):
    backend = bench.open()
    volume = bench.create()

    def try_map(node):
        with suppress(RefusedError):
            backend.map(volume, backend.host(node))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(try_map, (A, B)))
    assert len(backend.holders(volume)) == 1


def test_a_host_with_no_free_lun_is_explained(bench):
    backend = bench.open()
    volume, host = bench.create(), backend.host(A)
    for lun in range(1, 256):
        bench.array.map(bench.array.add_disk(f"other{lun}", 1), host.id, lun)
    with pytest.raises(RefusedError, match="no free LUN"):
        backend.map(volume, host)


@pytest.mark.parametrize("bench", ["ibm-svc", "targetd"], indirect=True)
def test_a_freed_lun_number_is_not_the_next(bench):
    backend = bench.open()
    volume, host = bench.create(), backend.host(A)
    for lun in range(3, 256):
        bench.array.map(bench.array.add_disk(f"other{lun}", 1), host.id, lun)
    disk = bench.array.disks["u_one_pv-a"]
    bench.array.map(disk, host.id, 1)  # As another master would have.
    numbers = []
    for _ in range(8):
        bench.open().unmap(volume, host)
        bench.open().map(volume, host)
        numbers.append(disk.luns[host.id])
    assert numbers == [2, 1] * 4


def test_a_volume_made_anew_under_an_old_name_is_not_deleted(bench):
    backend, old = bench.open(), bench.create()
    backend.delete(old)
    new = bench.create()
    backend.delete(old)
    assert backend.find("pv-a").id == new.id


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"name": "a_b"}, "use letters"),
        ({"name": "a" * 95}, "too long for this storage; the limit is"),
        ({"size": 2**50}, "pool is full|free space"),
        ({"colour": "red"}, "unknown parameter 'colour'"),
    ],
)
def test_a_bad_request_makes_nothing(bench, request_, words):
    with pytest.raises(DriverError, match=words):
        bench.create(**request_)
    assert not bench.array.disks


@pytest.mark.parametrize("key", ["name", "id"])
def test_the_volumes_table_adopts_a_volume(bench, key):
    disk = bench.array.add_disk("legacy_db", GIB)
    name = "a-name-that-is-too-long" * 5
    attacher = bench.attacher(bench.open(volumes={name: getattr(disk, key)}))
    assert attacher.attach(options(name), A.name).keep
    assert list(attacher.backend.held_by(attacher.host(A.name))) == [name]
    assert attacher.backend.adopt("legacy_db", name).id == disk.id
    assert attacher.detach(name, A.name)
    assert disk.name == "legacy_db"


@pytest.mark.parametrize("bench", ["ibm-connect", "targetd"], indirect=True)
def test_adopt_prints_the_line_to_add(bench):
    disk = bench.array.add_disk("legacy_db", GIB)
    with pytest.raises(RefusedError) as refusal:
        bench.open().adopt("legacy_db", "db.1")
    assert f'"db.1" = "{disk.id}" to [backends.store.volumes]' in str(refusal.value)


def test_adopt_takes_nothing_that_has_an_owner(bench):
    bench.create("theirs", bench.open("two"))
    bench.create("ours")
    bench.array.add_disk("legacy_db", GIB)
    for reference, name, words in [
        ("u_two_theirs", "db", "belongs to the installation two"),
        ("u_one_ours", "db", "already this installation's volume ours"),
        ("legacy_db", "ours", "already has a volume ours"),
        ("typo", "db", "no volume with the name or id 'typo'"),
    ]:
        with pytest.raises(DriverError, match=words):
            bench.open().adopt(reference, name)
    assert set(bench.array.disks) == {"u_two_theirs", "u_one_ours", "legacy_db"}


def test_a_table_that_is_wrong_is_refused(bench):
    bench.create()
    bench.array.add_disk("legacy_db", GIB)
    backend = bench.open(volumes={"pv-a": "legacy_db", "pv-b": "typo"})
    with pytest.raises(RefusedError, match="two volumes answer to the name pv-a"):
        backend.find("pv-a")
    with pytest.raises(InputError, match="says that pv-b is 'typo'"):
        bench.create("pv-b", backend)


@pytest.mark.parametrize("url", ["array.test", "ftp://array.test", "https://user:secret@array.test"])
def test_a_wrong_url_names_its_key(bench, url):
    with pytest.raises(InputError, match=r"backends\.store\.url") as caught:
        bench.open(url=url)
    assert "secret" not in str(caught.value)


WORDS = st.from_regex(r"[ab][ab_.-]{0,4}", fullmatch=True)


@given(WORDS, WORDS, WORDS)
def test_a_label_has_one_owner_and_one_name(ours, theirs, name):
    mine, other = (Names(Context("store", each, None, None), 63) for each in (ours, theirs))
    with suppress(InputError):
        disk = Disk(mine.label(name), "id", 1)
        assert mine.name_of(disk) == name
        assert other.name_of(disk) == (name if ours == theirs else None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("192.0.2.7", "192.0.2.7:3260"),
        ("192.0.2.7:860", "192.0.2.7:860"),
        ("2001:0db8:0::7", "[2001:db8::7]:3260"),
        ("[2001:db8::7]:860", "[2001:db8::7]:860"),
    ],
)
def test_portals_have_one_spelling(text, expected):
    assert portal(text) == expected
