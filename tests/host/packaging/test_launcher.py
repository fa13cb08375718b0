import json
import shutil
import socket
from contextlib import chdir

import pytest

from flexdriver.flex.callouts import ARGUMENTS
from flexdriver.flex.protocol import CAPABILITIES
from tests.host.packaging.bundles import call, clean_environment, succeed
from tests.host.packaging.sockets import compile_launcher, exchange, listening


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """With no bundle, and in a folder whose path is too long for a socket address and bad for JSON."""
    return compile_launcher(tmp_path_factory.mktemp("alone") / ('a "b\\\n' + "c" * 120), "-static")


def test_init_needs_no_bundle_and_says_what_python_would(launcher):
    assert call(launcher, "init") == {"status": "Success", "capabilities": CAPABILITIES}


@pytest.mark.parametrize("name", ["getvolumename", "expandvolume"])
def test_call_outs_that_we_lack_need_no_bundle(launcher, name):
    assert name not in ARGUMENTS
    assert call(launcher, name, "{}") == {"status": "Not supported"}


@pytest.mark.parametrize("name", sorted(set(ARGUMENTS) - {"init"}))
def test_a_missing_bundle_is_a_failure_with_the_remedy(launcher, name):
    assert "run install.sh again" in call(launcher, name, "{}")["message"]


@pytest.mark.parametrize("name", ["attach", "detach", "isattached"])
@pytest.mark.parametrize("exit_code", [0, 1])
def test_controller_side_calls_are_relayed(launcher, name, exit_code):
    result = exchange(launcher, [name, "", "nöde"], [b"%d{" % exit_code, b'"a": 1}\n'])
    assert result == (f"1\0{name}\0\0nöde\0".encode(), exit_code, b'{"a": 1}\n')


@pytest.mark.parametrize("reply", [b"", b"0", b'0{"status":"Success"', b'0{"a":{}', b"0{}{}", b"2{}"])
def test_a_lost_or_cut_reply_is_a_failure(launcher, reply):
    _, exit_code, output = exchange(launcher, ["attach", "{}", "n"], [reply])
    assert exit_code == 1
    assert "outcome is unknown" in json.loads(output)["message"]


@pytest.mark.parametrize("arguments", [["attach", "--help"], ["mount", "/p", "{}"], ["status"]])
def test_nothing_else_reaches_the_controller(launcher, arguments):
    with listening(launcher.parent) as listener:
        assert "cannot run the bundle" in call(launcher, *arguments)["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_dead_controllers_socket_counts_as_none(launcher):
    with socket.socket(socket.AF_UNIX) as dead, chdir(launcher.parent):
        dead.bind(".controller.sock")
    reply = call(launcher, "attach", "{}", "n")
    (launcher.parent / ".controller.sock").unlink()
    assert "cannot run the bundle" in reply["message"]


def test_a_request_past_the_limit_is_refused(launcher):
    assert "limit of 256 KiB" in call(launcher, "attach", *["x" * 100_000] * 3)["message"]


def test_a_silent_controller_meets_the_deadline(tmp_path):
    launcher = compile_launcher(tmp_path, "-DDEADLINE_SECONDS=1")
    with listening(launcher.parent):
        assert "did not answer in time" in call(launcher, "attach", "{}", "n")["message"]


@pytest.fixture
def environment_seen_by(launcher, tmp_path):
    """Run a launcher whose loader is a script that prints its environment."""
    folder = tmp_path / "acme~disk"
    for part in ("lib/ld.so", "bin/python"):
        script = folder / ".bundle-1" / part
        script.parent.mkdir(parents=True)
        script.write_text("#!/bin/sh\nexec /usr/bin/env\n")
        script.chmod(0o755)
    (folder / ".bundle").symlink_to(".bundle-1")
    (folder / ".config.toml").touch()
    shutil.copy(launcher, folder / "disk")
    (tmp_path / "flexdriver").symlink_to(folder / "disk")

    def seen_by(command, **given):
        output = succeed(command, "attach", env=given, cwd=tmp_path)
        return dict(line.split("=", 1) for line in output.splitlines())

    return seen_by


def test_the_folder_selects_the_driver_and_the_config(environment_seen_by, tmp_path):
    seen = environment_seen_by("acme~disk/disk", FLEXDRIVER_DRIVER="other/one")
    assert seen["FLEXDRIVER_DRIVER"] == "acme/disk"
    assert seen["FLEXDRIVER_CONFIG"] == f"{tmp_path}/acme~disk/.config.toml"
    assert seen["PWD"] == str(tmp_path)


def test_an_admins_command_selects_no_driver_and_may_name_a_config(environment_seen_by):
    seen = environment_seen_by("./flexdriver", FLEXDRIVER_CONFIG="/mine")
    assert "FLEXDRIVER_DRIVER" not in seen
    assert seen["FLEXDRIVER_CONFIG"] == "/mine"


def test_host_tools_inherit_no_library_path(environment_seen_by):
    seen = environment_seen_by("acme~disk/disk", LD_LIBRARY_PATH="/x", LD_PRELOAD="/y.so")
    assert not [name for name in seen if name.startswith("LD_")]


def test_the_callers_python_settings_do_not_reach_the_bundle(v1, tmp_path):
    (tmp_path / "logging.py").write_text("print('wrong module')")
    environment = clean_environment(PYTHONPATH=tmp_path, PYTHONHOME="/none", PYTHONVERBOSE=1, LC_ALL="xx")
    assert call(v1 / "flexdriver", "frobnicate", env=environment, cwd=tmp_path)["status"] == "Not supported"
