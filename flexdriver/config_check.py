"""Checks a whole config file, including the tables that only the controller reads."""

import difflib
from collections.abc import Iterator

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
from flexdriver.errors import InputError


def check_config(needs_cluster: bool = False) -> tuple[Config, list[str]]:
    """Return the config in effect and its warnings, or raise. Nothing is contacted."""
    path = config_path()
    if path is None:
        if needs_cluster:
            raise InputError("a cluster needs a config file that names its backend; set FLEXDRIVER_CONFIG")
        return Config(), []
    table = read_toml(path)
    config = parse_config(table, path)
    try:
        if needs_cluster and not config.cluster:
            raise InputError("a cluster install needs a [cluster] table, which may be empty")
        return config, [f"{path}: {warning}" for warning in _check_tables(table, config)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _check_tables(table: Table, config: Config) -> Iterator[str]:
    yield from _unknown_keys(table, "", Config)
    yield from _unknown_keys(table.get("cluster", {}), "cluster.", ClusterConfig)
    convert(config.failover, FailoverSettings, "failover")
    yield from _unknown_keys(config.failover, "failover.", FailoverSettings)
    for backend in config.all_backends():
        settings = open_backend(config, backend).Settings
        yield from _unknown_keys(backend.settings, f"backends.{backend.name}.", CommonKeys, settings)


def _unknown_keys(table: Table, prefix: str, *kinds: type[Struct]) -> Iterator[str]:
    """Only a warning: a new config can reach a node before the new driver does."""
    known = [name for kind in kinds for name in kind.__struct_encode_fields__]
    for key in table:
        if key not in known:
            hint = "".join(
                f"; did you mean {near}?" for near in difflib.get_close_matches(key, known, 1, 0.75)
            )
            yield f"the key {prefix + key!r} is unknown and ignored{hint}"
