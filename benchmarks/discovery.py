"""Finding a new LUN on a host that has 50: waitforattach against a session rescan and `multipath`.

Both run in one guest, in turn, and each is timed there until the map has both paths and its link.
"""

import statistics
import tempfile

from benchmarks import results
from flexdriver.locator import Locator
from tests.lab.guest_driver import CONFIG, Driver, options
from tests.lab.guests import Lab
from tests.lab.storage import TARGET, Storage
from tests.lab.waiting import wait_until

LUNS = 50
ROUNDS = 7

# Usage: sh -ec _TIMED WWID COMMAND...
_TIMED = """
start=$(date +%s%N)
"$@" >/dev/null
link=/dev/disk/by-id/dm-uuid-mpath-$0
until [ -e "$link" ] && map=$(realpath "$link") && set -- "/sys/block/${map#/dev/}/slaves/"* && [ $# = 2 ]
do sleep 0.02; done
echo $(($(date +%s%N) - start))
"""
# Debian makes a map only for a WWID that it has been told of.
_RESCAN = 'multipath -a "$0"; iscsiadm -m session --rescan; multipath'

_QUIET = """
events() { cat /sys/kernel/uevent_seqnum; }
until before=$(events) && udevadm settle && sleep 3 && [ "$before" = "$(events)" ]; do :; done
"""


class Bench:
    def __init__(self, lab):
        self.node, array = lab.boot("node", "array")
        self.storage = Storage(array)
        self.driver = Driver(self.node)
        self.driver.configure('[backends.san]\ntype = "targetd"\n')

    def map_another(self):
        lun = len(self.storage.volumes) + 1
        volume = self.storage.create(f"v{lun}", 2**26)
        self.storage.map(volume.name, self.node.initiator, lun)
        where = {"portal": self.storage.portals, "target": TARGET, "lun": lun}
        return volume, Locator.of("iscsi", f"naa.{volume.wwn}", volume.size, **where)

    def fill(self):
        self.with_driver()  # Logs in.
        for _ in range(LUNS - 1):
            self.node.run("multipath", "-a", f"3{self.map_another()[0].wwn}")
        self.node.run("iscsiadm", "-m", "session", "--rescan", timeout=600)
        wait_until(lambda: len(self.node.glob("/sys/block/dm-*/slaves/*")) == 2 * LUNS, "the maps", 600, 2)

    def with_driver(self):
        volume, locator = self.map_another()
        return self._time(volume, "flexdriver", "waitforattach", locator, options(volume.name))

    def with_rescan(self):
        volume, _ = self.map_another()
        return self._time(volume, "sh", "-ec", _RESCAN, f"3{volume.wwn}")

    def _wait_until_quiet(self):
        """The array announces a new LUN on every other one, and udev then examines them all again."""
        self.node.run("multipath", "-ll", timeout=600)  # Collects the announcements at once.
        self.node.run("sh", "-ec", _QUIET, timeout=600)

    def _time(self, volume, *command):
        self._wait_until_quiet()
        timed = ("sh", "-ec", _TIMED, f"3{volume.wwn}", *command)
        return int(self.node.run(*timed, env={"FLEXDRIVER_CONFIG": CONFIG}).stdout) / 1e9


def main():
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        bench = Bench(lab)
        bench.fill()
        rounds = [(bench.with_driver(), bench.with_rescan()) for _ in range(ROUNDS)]
    driver, rescan = map(statistics.median, zip(*rounds, strict=True))
    print(f"A new LUN beside {LUNS}, two paths each, median of {ROUNDS} ({lab.engine} guest)")
    print(f"  waitforattach               {driver:6.2f} s")
    print(f"  session rescan, multipath   {rescan:6.2f} s")
    results.save("discovery", {"Finding a new LUN / a session rescan": (driver / rescan, 0.5)})


if __name__ == "__main__":
    main()
