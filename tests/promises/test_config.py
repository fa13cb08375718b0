"""The release's config files mean what they meant."""

import json

import pytest

from flexdriver.backends import open_backend
from flexdriver.config import parse_config, read_toml
from tests.promises.session import RELEASE, recorded, run
from tests.promises.surface import losses, plain


def loaded(path):
    config = parse_config(read_toml(path), path)
    backends = {
        each.name: [each.driver, open_backend(config, each).settings] for each in config.all_backends()
    }
    return {**plain(config), "backends": plain(backends)}


@pytest.mark.parametrize("name", ["every_key", "defaults"])
def test_a_config_has_no_unknown_key_and_the_same_values(name):
    path = RELEASE / f"{name}.toml"
    report = json.loads(run("config", "check", "--cluster", "--json", config=path)[1])
    assert report["ok"], report
    assert not [warning for warning in report["warnings"] if "unknown" in warning]
    assert not losses(recorded("config")[name], loaded(path))
