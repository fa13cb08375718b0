import json
import os
import signal

import pytest
from click.testing import CliRunner

from flexdriver.backends.loop import LoopBackend
from flexdriver.cli import cli
from flexdriver.node.linux import mountinfo
from tests.host.node.machine import machine
from tests.lab.waiting import wait_until

__all__ = ["machine"]


@pytest.fixture(autouse=True)
def leaves_nothing(machine, monkeypatch):
    scratch = machine.root / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    before = mountinfo.read()
    yield
    assert mountinfo.read() == before
    assert os.listdir(scratch) == os.listdir(machine.images) == []
    wait_until(lambda: not machine.devices(), "the kernel to free the devices", timeout=30)


def selftest(*arguments):
    result = CliRunner().invoke(cli, [*arguments, "selftest", "--json"], catch_exceptions=False)
    report = json.loads(result.output)
    assert result.exit_code == (not report["ok"])
    return report


def failures(report):
    return {step["name"]: step["error"] for step in report["steps"] if not step["ok"]}


@pytest.mark.parametrize("fs_type", ["ext4", "xfs"])
def test_every_call_out_is_made_and_timed(machine, fs_type):
    process = machine.spawn("selftest", "--fs-type", fs_type, text=True)
    *steps, verdict = process.communicate()[0].splitlines()
    assert (process.returncode, verdict) == (0, "The selftest of the backend local passed."), steps
    assert all(step.startswith("ok") and float(step.split()[1]) >= 0 for step in steps)
    assert any("its writes fail" in step for step in steps)
    called = {line.split()[3] for line in machine.log.read_text().splitlines() if " -> " in line}
    assert len(called) == 10
    assert not machine.state_dir.exists()


def test_it_needs_no_config(machine, monkeypatch):
    monkeypatch.delenv("FLEXDRIVER_CONFIG")
    monkeypatch.setattr("flexdriver.config.DEFAULT_PATH", machine.root / "absent")
    assert selftest()["ok"]


def test_on_a_clusters_node_it_tries_loop_and_leaves_other_storage_to_the_controller(machine):
    machine.configure('[cluster]\n[backends.san]\ntype = "targetd"\n')
    assert selftest("--backend", "local")["ok"]
    [error] = failures(selftest("--backend", "san")).values()
    assert "only the controller may map" in error


def test_other_storage_is_tried_with_this_machine_alone(machine, monkeypatch):
    class Elsewhere(LoopBackend):
        def __init__(self, context, settings):
            super().__init__(context, settings)
            self.folder.mkdir(parents=True, exist_ok=True)

    monkeypatch.setattr("flexdriver.backends.backend_class", lambda backend: Elsewhere)
    machine.configure('[backends.other]\ntype = "other"\n')
    report = selftest("--backend", "other")
    assert failures(report) == {}
    assert [step["name"] for step in report["steps"]].count("attach to node-a") == 2
    assert list(machine.state_dir.rglob("*.img")) == []


def test_a_fence_that_does_not_hold_is_found_out(monkeypatch):
    unmap = LoopBackend.unmap
    pretending = []

    def pretend_once(self, volume, host):
        if pretending:
            return unmap(self, volume, host)
        pretending.append(True)
        return None

    def holders(self, volume):
        if pretending == [True]:
            pretending.append(False)
            return []
        return self._holders(volume)

    monkeypatch.setattr(LoopBackend, "unmap", pretend_once)
    monkeypatch.setattr(LoopBackend, "holders", holders)
    assert list(failures(selftest()).values()) == ["writes were acknowledged after the fence"]


def test_a_machine_without_loop_devices_gets_the_remedy(machine, monkeypatch):
    monkeypatch.setattr("flexdriver._util.loopdev._CONTROL", machine.root / "absent")
    [error] = failures(selftest()).values()
    assert "modprobe loop" in error


def test_a_failed_step_is_named(machine):
    machine.shim("mkfs.ext4", "echo out of luck >&2; exit 1")
    [(step, error)] = failures(selftest()).items()
    assert step == "mountdevice (ext4)"
    assert error.startswith("mkfs.ext4 failed with exit code 1: out of luck")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_cleans_up(machine, stop):
    machine.shim("e2fsck", f'kill -{stop.value} $PPID; exec $REAL "$@"')
    process = machine.spawn("selftest", "--json")
    report = json.loads(process.communicate()[0])
    assert (process.returncode, failures(report)) == (1, {"mountdevice (ext4)": "interrupted"})
