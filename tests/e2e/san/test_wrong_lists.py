"""A list that is wrong, on real iSCSI and multipath."""

import pytest

from flexdriver.node.transports.iscsi import INITIATOR_FILE
from tests.e2e.san.scenario import Writer
from tests.lab.guest_driver import CONFIG, options


@pytest.mark.parametrize("changed", ["installation", "initiator"])
def test_a_writer_outlives_a_change_that_hides_its_volume(san, node1, changed):
    san.mount(node1, "data")
    writer, guest = Writer(node1, "data"), node1.guest
    path, old, new = {
        "installation": (CONFIG, '"lab"', '"other"'),
        "initiator": (str(INITIATOR_FILE), guest.initiator, f"{guest.initiator}.renamed"),
    }[changed]
    good = guest.read(path)
    guest.write(path, good.replace(old, new))
    try:
        node1.cli("volume", "create", "new", "--size", "64Mi")
        assert "does not list data for node1" in node1.failure("attach", options("new"), guest.name)
        writer.wait_for_progress()
    finally:
        guest.write(path, good)

    san.mount(node1, "next")
    writer.wait_for_progress()
    writer.stop()
