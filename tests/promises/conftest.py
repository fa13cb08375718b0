import logging

import pytest

from tests.promises.session import PLUGIN


@pytest.fixture(autouse=True)
def _third_party_backend(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)


@pytest.fixture(autouse=True)
def _own_log_handlers(monkeypatch):
    """The handler that a command adds would outlive it."""
    for logger in logging.getLogger(), logging.getLogger("flexdriver"):
        monkeypatch.setattr(logger, "handlers", list(logger.handlers))


@pytest.fixture
def restore(tmp_path):
    """Put recorded files into the state folder, and return it."""

    def restore(files):
        for name, text in files.items():
            file = tmp_path / "state" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return tmp_path / "state"

    return restore
