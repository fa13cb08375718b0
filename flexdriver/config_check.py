"""Checks a whole config file, including the tables that only the controller reads."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from msgspec import Struct

from flexdriver.backends import open_backend
from flexdriver.config import (
    ClusterConfig,
    CommonKeys,
    Config,
    Table,
    config_path,
    convert,
    parse_config,
    read_toml,
)
from flexdriver.control.failover.settings import FailoverSettings
from flexdriver.errors import DriverError, InputError
from flexdriver.redaction import redact


def check_config(needs_cluster: bool = False) -> tuple[Config, list[str]]:
    """Return the config in effect and its warnings, or raise InputError. Nothing is contacted."""
    with _blaming("the config"):
        path = config_path()
    if path is None:
        if needs_cluster:
            raise InputError("a cluster needs a config file that names its backend; set FLEXDRIVER_CONFIG")
        return Config(), []
    with _blaming(str(path)):
        table = read_toml(path)
        config = parse_config(table, path)
        try:
            if needs_cluster and not config.cluster:
                raise InputError("a cluster install needs a [cluster] table, which may be empty")
            return config, [f"{path}: {warning}" for warning in _check_tables(table, config)]
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    """A backend may be anyone's code, and whatever it raises, the last good config must stay in use."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = error if isinstance(error, DriverError) else f"{type(error).__name__}: {error}"
        raise InputError(redact(f"{where}: {cause}")) from None


def _check_tables(table: Table, config: Config) -> Iterator[str]:
    yield from _unknown_keys(table, "", Config)
    yield from _unknown_keys(table.get("cluster", {}), "cluster.", ClusterConfig)
    convert(config.failover, FailoverSettings, "failover")
    yield from _unknown_keys(config.failover, "failover.", FailoverSettings)
    for backend in config.all_backends():
        _check_urls(backend.settings, f"backends.{backend.name}.")
        with _blaming(f"backends.{backend.name}"):
            settings = open_backend(config, backend).Settings
        yield from _unknown_keys(backend.settings, f"backends.{backend.name}.", CommonKeys, settings)


def _check_urls(table: Table, prefix: str) -> None:
    for key, value in table.items():
        if isinstance(value, str) and (key.endswith("url") or value.startswith(("http://", "https://"))):
            try:
                urlsplit(value)
            except ValueError:
                # Not quoted: it may hold a password.
                raise InputError(
                    f"{prefix}{key}: not a valid URL; write one like https://host:443 or https://[fd00::1]:443"
                ) from None


def _unknown_keys(table: Table, prefix: str, *kinds: type[Struct]) -> Iterator[str]:
    """Only a warning: a new config can reach a node before the new driver does."""
    known = [name for kind in kinds for name in kind.__struct_encode_fields__]
    for key in table:
        if key not in known:
            hint = "".join(
                f"; did you mean {near}?" for near in difflib.get_close_matches(key, known, 1, 0.75)
            )
            yield f"the key {prefix + key!r} is unknown and ignored{hint}"
