"""Chooses a cluster and a user as kubectl does.

The entries are lightkube's. Its loader reads one file and drops the fields that it does not know, so
the merging and those fields are added here.
"""

import logging
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config import models
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SERVICE_ACCOUNT
from msgspec import Struct, field
from yaml.composer import Composer

from flexdriver.errors import InputError

S = TypeVar("S", bound=Struct)

_MAX_BYTES = 2**26

log = logging.getLogger(__name__)


class Cluster(models.Cluster):
    tls_server_name: str = field(default="", name="tls-server-name")
    proxy_url: str = field(default="", name="proxy-url")
    disable_compression: bool = field(default=False, name="disable-compression")
    extensions: list[dict[str, Any]] = []


class Plugin(models.UserExec):
    provide_cluster_info: bool = field(default=False, name="provideClusterInfo")
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = field(
        default="IfAvailable", name="interactiveMode"
    )


class User(models.User):
    exec: Plugin | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = field(default="", name="as-uid")
    as_groups: list[str] = field(default_factory=list, name="as-groups")
    as_extra: dict[str, list[str]] = field(default_factory=dict, name="as-user-extra")


class Target(NamedTuple):
    """Its paths are absolute."""

    cluster: Cluster
    user: User
    namespace: str


class _File(Struct, rename="kebab"):
    current_context: str = ""
    contexts: list[dict[str, Any]] = []
    clusters: list[dict[str, Any]] = []
    users: list[dict[str, Any]] = []


class _Loader(yaml.CSafeLoader, Composer):
    """libyaml takes tabs where kubectl does. Its own composer would overflow the stack on deep nesting."""

    get_node = Composer.get_node
    check_node = Composer.check_node

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        Composer.__init__(self)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def find_target(path: Path | None, service_account: Path | None, context: str | None) -> Target:
    """Use the first of: path, service_account, KUBECONFIG, ~/.kube/config, this pod's service account."""
    if path:
        return _merged([Path(os.path.expanduser(path))], context)
    if not service_account:
        named = os.environ.get("KUBECONFIG", "").strip(os.pathsep)
        names = map(os.path.expanduser, (named or DEFAULT_KUBECONFIG).split(os.pathsep))
        if paths := [Path(name) for name in names if os.path.exists(name)]:
            return _merged(paths, context)
        if named or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise InputError(
                f"cannot reach Kubernetes: {named or DEFAULT_KUBECONFIG} not found; "
                "set KUBECONFIG or pass --kubeconfig"
            )
    try:
        own = KubeConfig.from_service_account(service_account or SERVICE_ACCOUNT).get()
    except (ConfigError, KeyError, OSError, ValueError) as error:
        raise InputError(
            f"cannot reach Kubernetes as this pod's service account: {error}; "
            "set KUBECONFIG or pass --kubeconfig"
        ) from None
    assert own
    assert own.user
    cluster = Cluster(own.cluster.server, certificate_auth=own.cluster.certificate_auth)
    return Target(cluster, User(token_file=own.user.token_file), own.namespace.strip())


def _merged(paths: list[Path], chosen: str | None) -> Target:
    """The first file that has a name wins. Only the entries in use are checked."""
    files = [(path, _read(path)) for path in paths]
    where = os.pathsep.join(map(str, paths))

    def entry(section: str, name: str | None, kind: type[S]) -> tuple[S, Path]:
        for path, file in files:
            if found := [each for each in getattr(file, f"{section}s") if str(each.get("name")) == name]:
                what = f"{path}: the {section} {name!r}"
                if len(found) > 1:
                    log.warning("%s appears more than once; all but the last are ignored", what)
                return _convert(found[-1].get(section), kind, what), path.absolute().parent
        raise InputError(f"the kubeconfig {where} has no {section} {name!r}")

    chosen = chosen or next((file.current_context for _, file in files if file.current_context), "")
    if not chosen:
        raise InputError(f"the kubeconfig {where} has no current-context; pass --context")
    context, _ = entry("context", chosen, models.Context)
    cluster, folder = entry("cluster", context.cluster, Cluster)
    _anchor(folder, cluster, "certificate_auth")
    user = User()
    if context.user and not any(
        str(each.get("name")) == context.user for _, file in files for each in file.users
    ):
        log.warning("the kubeconfig %s has no user %r, so no login is sent", where, context.user)
    elif context.user:
        user, folder = entry("user", context.user, User)
        _anchor(folder, user, "token_file", "client_cert", "client_key")
        if user.exec and "/" in user.exec.command:
            _anchor(folder, user.exec, "command")
    return Target(cluster, user, context.namespace or "default")


def _read(path: Path) -> _File:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"the kubeconfig {path} is larger than the limit of 64 MiB")
        documents = [each for each in yaml.load_all(data, _Loader) if each is not None]
    except OSError as error:
        raise InputError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Its text may quote a token.
        place = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(
            f"the kubeconfig {path} is malformed{place}; check it with `kubectl config view`"
        ) from None
    if len(documents) > 1:
        log.warning("%s: all that follows the first YAML document is ignored", path)
    return _convert(documents[0] if documents else None, _File, str(path))


def _convert(table: object, kind: type[S], what: str) -> S:
    """A field that is null or empty is not set. One that kubectl would not know either is pointed out."""
    table = table or {}
    if isinstance(table, dict):
        known = {*kind.__struct_encode_fields__, "apiVersion", "kind", "preferences", "extensions"}
        for key in table:
            if key not in known:
                # A slip can make a key of a whole line, secret and all.
                name = str(key).replace("=", ":").partition(":")[0][:30]
                log.warning("%s: the field %r is unknown and ignored", what, name)
        table = {key: value for key, value in table.items() if key in known and value not in (None, "")}
        if "exec" in table:
            table["exec"] = _convert(table["exec"], Plugin, f"{what}: exec")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"the kubeconfig is malformed: {what}: {error}") from None


def _anchor(folder: Path, entry: Struct, *names: str) -> None:
    """A relative path starts at the file that holds it."""
    for name in names:
        if value := getattr(entry, name):
            setattr(entry, name, str(folder / value))
