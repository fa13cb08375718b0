"""Each benchmark's results, kept under build/bench/ for the report."""

import json

from tests.lab.tools import BUILD

FOLDER = BUILD / "bench"


def save(benchmark, targets, **details):
    """targets maps each measure's title to its value and the most that it may be."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{benchmark}.json").write_text(json.dumps({"targets": targets, **details}, indent=2))


def load():
    return {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))}
