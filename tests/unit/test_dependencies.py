import ast
import functools
import sys
from importlib.metadata import distribution

from tests.dependencies import PROJECT, declared


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def modules_of(name):
    """By its files, since several distributions can share a top-level name, as Azure's do."""
    files = (file for file in distribution(name).files if file.suffix == ".py")
    return {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files}


def is_provided(name, requirements):
    parents = {name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)}
    return any(parents & modules_of(each) for each in requirements)


def test_every_import_is_declared():
    """Only a backend may use an extra, and only the conformance suite pytest."""
    groups = declared()
    with_extras = [each for group in groups.values() for each in group]
    undeclared = [
        f"{file.relative_to(PROJECT)}: {name}"
        for file in (PROJECT / "flexdriver").rglob("*.py")
        for name in imports(file)
        if name.partition(".")[0] not in {"flexdriver", *sys.stdlib_module_names}
        and (file.parent.name, name) != ("testing", "pytest")
        and not is_provided(name, with_extras if "backends" in file.parts else groups[""])
    ]
    assert undeclared == []


def test_every_requirement_has_a_lowest_version():
    assert [name for group in declared().values() for name, lowest in group.items() if not lowest] == []
