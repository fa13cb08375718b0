"""A clouds.yaml means what it means to the `openstack` command, and nothing else adds to it."""

import shutil
import ssl
import traceback

import pytest

from flexdriver.errors import DriverError, InputError, UnreachableError
from tests.standins.openstack import PASSWORD, PROJECT, SECRET, TOKEN, OpenStack
from tests.unit.backends.clouds.cinder_rig import CinderRig, hurry

USER = f"username: driver, password: {PASSWORD}"
APPLICATION = f"application_credential_id: driver, application_credential_secret: {SECRET}"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    hurry(monkeypatch)
    with OpenStack() as cloud:
        yield CinderRig(cloud, tmp_path)


@pytest.fixture
def secure(tmp_path, monkeypatch):
    hurry(monkeypatch)
    with OpenStack(tls=tmp_path / "tls") as cloud:
        yield CinderRig(cloud, tmp_path)


def write(lab, auth, more=""):
    lab.file.write_text(f"clouds:\n  a: {{auth: {{auth_url: '{lab.cloud.url}/identity', {auth}}}, {more}}}")


def domains_and_project(lab):
    assert lab.backend.volumes() == []
    (login,) = lab.cloud.logins
    project = login["scope"]["project"]
    return login["identity"]["password"]["user"]["domain"], project["domain"], project["name"]


def test_merge_keys(lab):
    lab.cloud.regions = ["one", "two"]
    lab.file.write_text(
        f"""
        login: &login {{auth_url: '{lab.cloud.url}/identity', {USER}, project_name: other}}
        common: &common {{region_name: one}}
        clouds:
          prod:
            <<: *common
            cacert:
            auth:
              <<: *login
              project_name: 007
              project_id: null
        """
    )
    assert domains_and_project(lab)[2] == "007"


@pytest.mark.parametrize(
    ("auth", "more", "user", "project"),
    [
        ("project_name: k8s", "", {"id": "default"}, {"id": "default"}),
        ("project_name: k8s", "default_domain: d1", {"id": "d1"}, {"id": "d1"}),
        ("project_name: k8s, default_domain_name: D", "", {"name": "D"}, {"name": "D"}),
        ("tenant_name: k8s, domain_name: D", "", {"name": "D"}, {"name": "D"}),
        ("user-domain-name: U", "project_name: k8s, default_domain: d1", {"name": "U"}, {"id": "d1"}),
    ],
)
def test_domains_and_older_names(lab, auth, more, user, project):
    write(lab, f"{USER}, {auth}", more)
    assert domains_and_project(lab) == (user, project, "k8s")


@pytest.mark.parametrize(
    ("auth", "more"),
    [
        (APPLICATION, ""),
        (f"{APPLICATION}, project_name: k8s, domain_name: D", "auth_type: password"),
        (f"{USER}, tenant_id: {PROJECT}", "identity_api_version: 3, verify: yes"),
        (f"token: {TOKEN}, project_id: {PROJECT}", "auth_type: token"),
        (APPLICATION, "interface: [internal, public], regions: [one, two]"),
        (APPLICATION, "region_name: two, volume_region_name: one, compute_region_name: one"),
        (APPLICATION, "endpoint_type: publicURL"),
    ],
)
def test_logins_that_work(lab, auth, more):
    write(lab, auth, more)
    assert lab.backend.check() == []


def test_an_endpoint_can_be_overridden(lab):
    del lab.cloud.services["volumev3"]
    write(lab, APPLICATION, f"block_storage_endpoint_override: '{lab.cloud.url}/volume/v3/%(project_id)s'")
    assert lab.backend.volumes() == []


def test_variables_and_other_files_change_nothing(lab, tmp_path, monkeypatch):
    other = "clouds: {a: {region_name: two, auth: {project_name: theirs}}}"
    for name in "secure.yaml", "other.yaml":
        (tmp_path / name).write_text(other)
    monkeypatch.chdir(tmp_path)
    for name in "OS_CLIENT_CONFIG_FILE", "OS_CLIENT_SECURE_FILE":
        monkeypatch.setenv(name, str(tmp_path / "other.yaml"))
    for name in "OS_CLOUD", "OS_REGION_NAME", "OS_PROJECT_NAME", "OS_DEFAULT_DOMAIN", "OS_INTERFACE":
        monkeypatch.setenv(name, "theirs")
    write(lab, f"{USER}, project_name: k8s")
    assert domains_and_project(lab) == ({"id": "default"}, {"id": "default"}, "k8s")


@pytest.mark.parametrize(
    ("auth", "more", "message"),
    [
        (f"{USER}, projet_name: k8s", "", "cannot honour projet_name"),
        (f"{USER}, system_scope: all", "", "cannot honour system_scope"),
        (USER, "profile: 'https://profiles.invalid'", "cannot honour profile"),
        ("username: driver, project_name: k8s", "", "secure.yaml is not read"),
        (f"password: {PASSWORD}, project_name: k8s", "", "user"),
        (APPLICATION, "auth_type: v3oidcpassword", "auth_type must be one of"),
        (APPLICATION, "verify: perhaps", "verify must be true or false"),
        (APPLICATION, "cacert: [a]", "cacert"),
        (APPLICATION, f"regions: 7, note: '{{{SECRET}}}'", "wrong type, or with braces"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(lab, auth, more, message):
    write(lab, auth, more)
    with pytest.raises(InputError, match=message) as failure:
        lab.backend.volumes()
    said = "".join(traceback.format_exception(failure.value))
    assert (SECRET in said, PASSWORD in said, lab.cloud.requests) == (False, False, [])


@pytest.mark.parametrize(
    ("auth", "more", "named"),
    [
        ("colour: red", "", "colour"),
        ("", "profile: ours", "profile"),
        ("", "profile: vexxhost", "profile"),
        ("", "cert: /nowhere/client.pem", "/nowhere/client.pem"),
    ],
)
def test_a_complete_login_goes_on_and_names_what_it_did_without(lab, auth, more, named):
    write(lab, f"{APPLICATION}, {auth}", more)
    (finding,) = lab.backend.check()
    assert (finding.level, named in finding.message) == ("warning", True)


def test_aliases_cannot_blow_a_small_file_up(lab):
    lines = [f"    k{n}: &k{n} {{a: *k{n - 1}, b: *k{n - 1}}}" for n in range(1, 60)]
    lab.file.write_text("\n".join(["clouds:", "  a:", "    k0: &k0 {}", *lines]))
    with pytest.raises(InputError, match="aliases"):
        lab.backend.volumes()


def test_cacert_may_be_below_the_home_folder(secure, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(secure, APPLICATION, "cacert: ~/ca.pem")
    with pytest.raises(InputError, match=f"cannot read {tmp_path}/ca.pem"):
        secure.backend.volumes()
    shutil.copy(secure.cloud.ca_file, tmp_path / "ca.pem")
    assert secure.backend.volumes() == []


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
@pytest.mark.parametrize("setting", ["verify: false", "verify: no", "insecure: true"])
def test_verification_can_be_turned_off_unless_the_backend_names_an_issuer(secure, tmp_path, setting):
    write(secure, APPLICATION, setting)
    assert secure.backend.volumes() == []
    with OpenStack(tls=tmp_path / "other") as other, pytest.raises(UnreachableError, match="TLS"):
        secure.open(ca_file=str(other.ca_file)).volumes()


def test_verify_may_name_the_issuers_file(secure):
    write(secure, APPLICATION, f"verify: {secure.cloud.ca_file}")
    assert secure.backend.volumes() == []


def test_a_client_certificate_goes_to_every_service(secure):
    cloud = secure.cloud
    cloud._tls.verify_mode = ssl.CERT_REQUIRED
    cloud._tls.load_verify_locations(cloud.ca_file)
    write(secure, APPLICATION, f"cacert: {cloud.ca_file}")
    with pytest.raises(DriverError):
        secure.backend.volumes()
    write(
        secure,
        APPLICATION,
        f"cacert: {cloud.ca_file}, cert: {cloud.ca_file}, key: {cloud.ca_file.with_suffix('.key')}",
    )
    assert secure.backend.check() == []
