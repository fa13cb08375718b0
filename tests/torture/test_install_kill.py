"""install.sh is killed before each command that changes the disk, and then repeated."""

import os
import random
import shutil
import signal

import pytest

from tests.host.packaging.bundles import Machine, bundle_of, call, clean_environment, run, succeed, tree

pytestmark = pytest.mark.host

# A kill anywhere else leaves the same state as a kill before the next of these.
CHANGING_COMMANDS = ("chmod", "cp", "find", "ln", "mkdir", "mv", "rm", "rmdir")
SHIM = """#!/bin/sh
read -r step <"$STEP_FILE"
echo $((step + 1)) >"$STEP_FILE"
[ "$step" != "$KILL_AT" ] || kill -KILL 0
exec {command} "$@"
"""
SECOND_DRIVER = '[backends.old]\ntype = "loop"\ndriver = "ibm/ubiquity-k8s-flex"\n'


class Scenario:
    """A starting state, and a run of install.sh that leads away from it."""

    def __init__(self, name, root, v1, v2):
        self.name, self.root = name, root
        self.machine = machine = Machine(root / "machine")
        foreign = machine.plugins / "ibm~ubiquity-k8s-flex/ubiquity-k8s-flex"
        foreign.parent.mkdir(parents=True)
        foreign.write_text("another vendor's driver")
        if name != "upgrade":
            machine.configure(SECOND_DRIVER)
        if name != "install":
            machine.install(v1)
        machine.configure(SECOND_DRIVER)
        self.command = machine.install_command(v2, *(["--uninstall"] if name == "uninstall" else []))
        machine.plugins.rename(root / "start")
        (root / "shims").mkdir()
        # A kill loses no cached write, and on a busy disk sync takes most of the time.
        (root / "shims/sync").symlink_to(shutil.which("true"))
        for command in CHANGING_COMMANDS:
            (root / "shims" / command).write_text(SHIM.format(command=shutil.which(command)))
            (root / "shims" / command).chmod(0o755)

    def run_until(self, step):
        """Run from the starting state; return the exit code and the number of steps begun."""
        shutil.rmtree(self.machine.plugins, ignore_errors=True)
        succeed("cp", "-al", self.root / "start", self.machine.plugins)
        (counter := self.root / "step").write_text("0\n")
        done = run(*self.command, env=self.environment(step), start_new_session=True)
        return done.returncode, int(counter.read_text())

    def environment(self, kill_at):
        path = f"{self.root}/shims:{os.environ['PATH']}"
        return clean_environment(PATH=path, STEP_FILE=self.root / "step", KILL_AT=kill_at)

    def check_half_way(self):
        machine = self.machine
        config = machine.folder / ".config.toml"
        if self.name == "upgrade":
            is_new_config = config.read_text() == machine.config.read_text()
            assert machine.version() in (["1.0.2"] if is_new_config else ["1.0.1", "1.0.2"])
        if machine.driver.exists():
            assert call(machine.driver, "init")["status"] == "Success"
        if (machine.folder / ".bundle").exists():
            assert config.exists(), "the driver would run on the default config"


@pytest.mark.parametrize("sample", [2, pytest.param(None, marks=pytest.mark.long, id="all")])
@pytest.mark.parametrize("name", ["install", "upgrade", "uninstall"])
def test_a_killed_run_is_mended_by_the_next(name, sample, tmp_path, tmp_path_factory):
    bundles = [bundle_of(version, tmp_path_factory.getbasetemp()) for version in ("1.0.1", "1.0.2")]
    scenario = Scenario(name, tmp_path, *bundles)
    exit_code, count = scenario.run_until("never")
    assert exit_code == 0
    clean = tree(scenario.machine.plugins)

    for step in random.Random(0).sample(range(count), sample or count):
        assert scenario.run_until(step)[0] == -signal.SIGKILL
        scenario.check_half_way()
        succeed(*scenario.command, env=scenario.environment("never"))
        assert tree(scenario.machine.plugins) == clean, f"killed at step {step} of {count}"
