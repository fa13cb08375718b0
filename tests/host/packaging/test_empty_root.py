"""The driver as kube-controller-manager runs it: in a root with nothing but the plugin directory."""

import os

from tests.host.packaging.bare_master import NODE, running_controller
from tests.host.packaging.bundles import call, options
from tests.lab.waiting import wait_until


def in_empty_root(machine, *arguments):
    assert os.listdir(machine.plugins) == ["flexdriver~local"]
    return call("chroot", machine.plugins, "/flexdriver~local/local", *arguments)


def test_without_a_controller_init_works_and_attach_is_a_failure(machine, v1):
    machine.configure("[cluster]")
    machine.install(v1)
    assert in_empty_root(machine, "init")["capabilities"]["attach"]
    assert "no flexdriver controller" in in_empty_root(machine, "attach", options("data"), NODE)["message"]


def test_attach_works_through_a_controller_that_outlives_an_upgrade(machine, v1, v2, loop_folder):
    machine.add_volume("data")
    with running_controller(machine, v1) as controller:
        assert "device" in in_empty_root(machine, "attach", options("data"), NODE)

        # A new config makes the controller execute itself again, from the bundle that it started with.
        machine.config.write_text(machine.config.read_text() + 'agent_timeout = "60s"\n')
        assert "still in use" in machine.install(v2)
        wait_until(
            lambda: (machine.root / "services.log").read_text().count("listening in") == 2, "a restart"
        )
        wait_until(
            lambda: in_empty_root(machine, "isattached", options("data"), NODE).get("attached"), "true"
        )

        assert in_empty_root(machine, "detach", "data", NODE) == {"status": "Success"}
        assert not in_empty_root(machine, "isattached", options("data"), NODE)["attached"]
        assert controller.poll() is None
    assert "still in use" not in machine.install(v2)
