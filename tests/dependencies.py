"""What setup.cfg declares. `python -m tests.dependencies` prints the lowest versions, as constraints."""

import configparser
import re
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
_FOR_DEVELOPERS = {"bench", "dev", "lab", "testing"}


def declared():
    """Return each library's lowest version, by extra; those of a plain install are under ""."""
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(PROJECT / "setup.cfg")
    groups = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    return {
        extra: dict(map(_name_and_lowest, lines.split()))
        for extra, lines in groups.items()
        if extra not in _FOR_DEVELOPERS
    }


def _name_and_lowest(requirement):
    lowest = re.search(r">=([\w.]+)", requirement)
    return re.match(r"[\w.-]+", requirement)[0], lowest and lowest[1]


if __name__ == "__main__":
    for libraries in declared().values():
        for name, lowest in libraries.items():
            print(f"{name}=={lowest}")
