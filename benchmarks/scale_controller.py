"""The controller, over storage that is a list in memory. Usage: NODES COUNTER_FILE ARGUMENT..."""

import sys

from flexdriver.__main__ import main
from flexdriver.backends import loop
from flexdriver.backends.base import Holder, Volume

PER_NODE = 10


class ListBackend(loop.LoopBackend):
    """Adds a byte to the counter file for each request. Every volume is held by the node in its name."""

    def _count(self):
        with open(COUNTER, "ab") as file:
            file.write(b".")

    def find(self, name):
        self._count()
        return Volume(name, name, 1)

    def holders(self, volume):
        self._count()
        node = volume.name.partition("-")[0]
        return [Holder(node, node)]

    def all_holders(self):
        self._count()
        nodes = (f"n{number}" for number in range(NODES))
        return {f"{node}-v{number}": [Holder(node, node)] for node in nodes for number in range(PER_NODE)}


if __name__ == "__main__":
    NODES, COUNTER = int(sys.argv.pop(1)), sys.argv.pop(1)
    loop.LoopBackend = ListBackend
    main()
