import os

import click
import pytest
from click.testing import CliRunner

import flexdriver
from flexdriver.cli import cli


def every_command(group=cli, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        yield (*path, name)
        if isinstance(command := group.get_command(context, name), click.Group):
            yield from every_command(command, (*path, name))


@pytest.mark.parametrize("path", [(), *every_command()], ids=" ".join)
def test_every_command_has_help_with_an_example(path):
    result = CliRunner().invoke(cli, [*path, "--help"])
    assert result.exit_code == 0
    assert "flexdriver" in result.output.partition("Example")[2]


def test_version_and_help_through_the_entry_point(driver):
    assert driver.run("--version").stdout == f"flexdriver {flexdriver.__version__}\n"
    assert "OPTIONS NODE" in driver.run("attach", "--help").stdout


def test_the_shell_completes_commands(driver):
    driver.env.update(_FLEXDRIVER_COMPLETE="bash_complete", COMP_WORDS="flexdriver volume ex", COMP_CWORD="2")
    assert driver.run().stdout == "plain,expand\n"


@pytest.mark.host
def test_a_volumes_life(driver):
    assert driver.json("volume", "create", "db", "--size", "1500k")["size"] == 2 * 2**20
    driver.json("snapshot", "create", "db", "monday")
    assert driver.json("volume", "expand", "db", "--size", "8Mi")["size"] == 8 * 2**20
    assert driver.json("volume", "create", "old", "--from", "monday")["size"] == 2 * 2**20
    driver.call("attach", '{"volume": "db"}', "node-a")
    table = [line.split()[:3] for line in driver.run("volume", "list").stdout.splitlines()]
    assert table == [["NAME", "SIZE", "HOLDER"], ["db", "8Mi", "node-a"], ["old", "2Mi", "-"]]
    assert "attached to node-a" in driver.refusal("volume", "delete", "db")
    driver.call("detach", "db", "node-a")
    assert [driver.json("volume", "delete", name)["existed"] for name in ("db", "db", "old")] == [
        True,
        False,
        True,
    ]
    assert [each["volume"] for each in driver.json("snapshot", "list")] == ["db"]
    assert driver.json("snapshot", "delete", "monday")["existed"]
    assert list(driver.volumes.rglob("*.img")) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create", "new"], "give --size"),
        (["create", "new", "--size", "10GB"], "is not a size"),
        (["create", "new", "--size", "900Pi"], "no room for 900Pi"),
        (["create", "new", "--size", "1Mi", "-p", "colour=red"], "unknown parameter 'colour'"),
        (["create", "new", "--from", "nothing"], "no volume or snapshot nothing"),
        (["create", "new", "--from", "db", "--size", "1Mi"], "needs at least 8Mi"),
        (["create", "db", "--from", "db"], "is not a copy"),
        (["create", "db", "--size", "9Mi"], "exists already, with 8Mi"),
        (["create", "../new", "--size", "1Mi"], "not a valid volume name"),
        (["create", "n" * 250, "--size", "1Mi"], "too long"),
        (["expand", "db", "--size", "7Mi"], "never shrinks"),
        (["expand", "../volumes/db", "--size", "7Mi"], "not a valid volume name"),
        (["adopt", "nothing.raw", "new"], "there is no file"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(driver, arguments, cause):
    driver.volumes.mkdir(parents=True)
    (driver.volumes / "db.img").write_bytes(bytes(8 * 2**20))
    assert cause in driver.refusal("volume", *arguments)
    assert {path.name: path.stat().st_size for path in driver.volumes.glob("*.img*")} == {"db.img": 8 * 2**20}


@pytest.mark.host
def test_doctor_by_hand(driver):
    assert driver.run("doctor").stdout.endswith("Nothing is wrong.\n")
    driver.configure('[backends.a]\ntype = "loop"\npath = "/no/such/folder"')
    assert "/no/such/folder does not exist" in driver.refusal("doctor")


def test_a_cluster_command_without_a_cluster_says_what_to_set(driver):
    driver.env["KUBECONFIG"] = str(driver.folder / "none")
    assert "set KUBECONFIG" in driver.refusal("status")


@pytest.mark.parametrize(
    ("flags", "answer", "goes"), [([], "n", False), ([], "", False), ([], "y", True), (["-y"], "", True)]
)
@pytest.mark.parametrize(("kind", "name"), [("volume", "db.img"), ("snapshot", "monday.img")])
def test_on_a_terminal_a_deletion_asks_first(driver, kind, name, flags, answer, goes):
    driver.json("volume", "create", "db", "--size", "1Mi")
    driver.json("snapshot", "create", "db", "monday")
    keyboard, terminal = os.openpty()
    with open(keyboard, "w", buffering=1) as typed, open(terminal) as stdin:
        print(answer, file=typed)
        result = driver.run(kind, "delete", name.removesuffix(".img"), *flags, stdin=stdin)
    assert ("[y/N]" in result.stdout, result.returncode) == (not flags, not goes)
    assert any(driver.volumes.rglob(name)) != goes
