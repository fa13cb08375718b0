"""From a clouds.yaml to a Keystone token and the endpoints of its catalog."""

from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from flexdriver.backends.base import Context
from flexdriver.backends.http import Http, HttpSettings, Login, RejectedError, Token
from flexdriver.backends.http_session import new_session
from flexdriver.config import MAX_BYTES, convert
from flexdriver.credentials import Credentials
from flexdriver.errors import DriverError, InputError, RefusedError, ThrottledError, UnreachableError
from flexdriver.redaction import conceal, redact

if TYPE_CHECKING:
    from keystoneauth1.access import AccessInfo

_KEY = "clouds.yaml"
_USER = ("username", "user_id", "user_domain_id", "user_domain_name")
_PROJECT = ("project_id", "project_name", "project_domain_id", "project_domain_name", "trust_id")
_APPLICATION = ("application_credential_id", "application_credential_name")
_SECRETS = ("application_credential_secret", "password")
_AUTH_TYPES = ("password", "v3password", "v3applicationcredential")

# Both versions date from the Queens release: attachments with os-complete, and multiattach types.
_SERVICES = {
    "Cinder": ("block-storage", "volume 3.44"),
    "Nova": ("compute", "compute 2.60"),
}


class _Cloud(Struct):
    auth: dict[str, str | None]
    auth_type: str = "password"
    region_name: str = ""
    interface: str = ""
    cacert: str = ""


class _CloudsYaml(Credentials):
    """One cloud of a clouds.yaml, as flat keys."""

    def __init__(self, plain: Credentials, backend: str, cloud: str) -> None:
        self._plain = plain
        self._table = f"backends.{backend}"
        self._cloud = cloud

    @property
    def configured(self) -> bool:
        return self._plain.configured

    @property
    def source(self) -> str:
        return self._plain.source

    def read(self, *required: str) -> dict[str, str]:
        cloud = self._choose(self._parse(self._text()))
        values = {key: value for key, value in cloud.auth.items() if value}
        conceal(*(values.get(key, "") for key in _SECRETS))
        if cloud.auth_type not in _AUTH_TYPES:
            raise InputError(f"{self.source}: auth_type must be one of {', '.join(_AUTH_TYPES)}")
        url = urlsplit(values.get("auth_url", ""))
        if url.scheme not in ("http", "https") or not url.netloc or "@" in url.netloc:
            raise InputError(f"{self.source}: auth_url must be like https://keystone.example.com:5000/v3")
        if not values.keys() & _SECRETS:
            raise InputError(f"{self.source}: auth has neither {' nor '.join(_SECRETS)}")
        return values | {"region": cloud.region_name, "interface": cloud.interface, "cacert": cloud.cacert}

    def _text(self) -> str | bytes:
        path = Path(self.source)
        if not (path.is_absolute() and path.suffix in (".yaml", ".yml")):
            return self._plain.read(_KEY)[_KEY]
        try:
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def _parse(self, text: str | bytes) -> dict[str, Any]:
        import yaml

        if len(text) > MAX_BYTES:
            raise InputError(f"{self.source} is larger than the limit of 1 MiB")
        try:
            # BaseLoader keeps every value as text: a password such as 0123 is no number.
            document = yaml.load(text, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            # The library's own message quotes the line, which may hold the password.
            mark = getattr(error, "problem_mark", None)
            where = f" near line {mark.line + 1}" if mark else ""
            raise InputError(f"{self.source} is not valid YAML{where}") from None
        clouds = document.get("clouds") if isinstance(document, dict) else None
        if not clouds or not isinstance(clouds, dict):
            raise InputError(f"{self.source} has no `clouds:` section; it must be a clouds.yaml")
        return clouds

    def _choose(self, clouds: dict[str, Any]) -> _Cloud:
        name = self._cloud or (next(iter(clouds)) if len(clouds) == 1 else "")
        if name not in clouds:
            raise InputError(f"{self._table}.cloud must name a cloud of {self.source}: {', '.join(clouds)}")
        return convert(clouds[name], _Cloud, f"{self.source}: clouds.{name}")


class OpenStack:
    """The services of one project. They share one token."""

    def __init__(self, context: Context, settings: HttpSettings, cloud: str) -> None:
        self._credentials = _CloudsYaml(context.credentials, context.name, cloud)
        self._settings = settings
        self._services: dict[str, Http] = {}
        context = replace(context, credentials=self._credentials)
        self.login = Login(context, "keystone", (_KEY,), self._log_in, header="X-Auth-Token")

    def service(self, name: str) -> Http:
        """Return "Cinder" or "Nova"."""
        self.login.token()
        if name not in self._services:
            raise RefusedError(
                f"Keystone's catalog has no endpoint for {name}; check region_name, interface and the "
                f"project in {self._credentials.source}"
                + ('. For nodes that are no Nova servers, set attach = "iscsi"' if name == "Nova" else "")
            )
        return self._services[name]

    def _log_in(self, values: dict[str, str]) -> Token:
        settings = self._settings
        if values["cacert"] and not settings.ca_file:
            settings = replace(settings, ca_file=Path(values["cacert"]))
        access = _authenticate(values, settings)
        services = {}
        for name, (kind, version) in _SERVICES.items():
            urls = access.service_catalog.get_urls(
                service_type=kind,
                interface=values["interface"] or "public",
                region_name=values["region"] or None,
            )
            if len(set(urls)) > 1:
                raise InputError(f"the cloud has {name} in several regions; set region_name in {_KEY}")
            if urls and urls[0]:
                headers = {"OpenStack-API-Version": version}
                services[name] = Http(name, urls[0], settings, login=self.login, headers=headers)
        self._services = services
        return Token(str(access.auth_token), access.expires.timestamp() if access.expires else None)


def _authenticate(values: dict[str, str], settings: HttpSettings) -> "AccessInfo":
    try:
        from keystoneauth1 import exceptions, session
        from keystoneauth1.identity import v3
    except ImportError:
        raise InputError(
            "the cinder backend needs keystoneauth1: pip install 'flexdriver[openstack]'"
        ) from None

    plugin: Any
    keys: tuple[str, ...]
    if "application_credential_secret" in values:
        plugin, keys = v3.ApplicationCredential, ("application_credential_secret", *_APPLICATION, *_USER)
    else:
        plugin, keys = v3.Password, ("password", *_USER, *_PROJECT)
        # In a clouds.yaml a bare domain stands for both the user's and the project's.
        for kind in ("id", "name"):
            if domain := values.get(f"domain_{kind}"):
                values = {f"user_domain_{kind}": domain, f"project_domain_{kind}": domain} | values
    options = {key: values[key] for key in keys if key in values}
    client = session.Session(session=new_session(settings), redirect=False)
    keystone = f"Keystone at {urlsplit(values['auth_url']).netloc}"
    try:
        access: AccessInfo = plugin(values["auth_url"], **options).get_access(client)
    except exceptions.HttpError as error:
        raise _login_error(keystone, error.http_status) from None
    except exceptions.SSLError:
        raise UnreachableError(f"TLS with {keystone} failed; check auth_url, and set ca_file") from None
    except exceptions.ConnectionError as error:
        raise UnreachableError(f"cannot reach {keystone}: {redact(str(error))[:300]}") from None
    except exceptions.AuthorizationFailure as error:
        raise InputError(f"{_KEY}: {error}") from None
    except (exceptions.ClientException, KeyError, TypeError):
        raise UnreachableError(f"{keystone} answered with no token; check auth_url") from None
    return access


def _login_error(keystone: str, status: int) -> DriverError:
    said = f"{keystone} answered the login with HTTP {status}"
    if status in (400, 401, 403):
        return RejectedError(f"{said}: the credentials are wrong, incomplete or expired")
    if status == 404:
        return RejectedError(f"{said}: the application credential was deleted, or auth_url is wrong")
    if status == 429:
        return ThrottledError(f"{said}; its rate limit was reached: try again later")
    return UnreachableError(f"{said}; check its health and try again")
