"""What setup.cfg declares. `python -m tests.dependencies` prints the lowest versions, as pip constraints."""

import configparser
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).resolve().parents[1]
_FOR_DEVELOPERS = {"bench", "dev", "lab"}


def declared():
    """Return the driver's requirements, by extra; those of a plain install are under ""."""
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(PROJECT / "setup.cfg")
    groups = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    return {
        extra: [Requirement(line) for line in lines.splitlines() if line]
        for extra, lines in groups.items()
        if extra not in _FOR_DEVELOPERS
    }


def lowest(requirement):
    return next((each.version for each in requirement.specifier if each.operator == ">="), None)


if __name__ == "__main__":
    for requirements in declared().values():
        for requirement in requirements:
            print(f"{requirement.name}=={lowest(requirement)}")
