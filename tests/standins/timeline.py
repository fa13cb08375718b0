"""A stand-in for a cloud, whose changes take time."""

import time

from tests.standins.server import StandIn


class CloudStandIn(StandIn):
    """`delay` is how long a change takes. `on_plug` and `on_unplug` get (machine, disk, slot)."""

    def __init__(self, **options):
        self.delay = 0.02
        self.page_size = 1000
        self.empty_pages = True
        """Every other page is empty, as both clouds allow."""
        self.on_plug = self.on_unplug = lambda machine, disk, slot: None
        self._due = []
        super().__init__(**options)

    def later(self, step):
        """Run step once the delay has passed, and again and again for as long as it returns "again"."""
        self._due.append((time.monotonic() + self.delay, step))

    def catch_up(self):
        with self.lock:
            due, self._due = self._due, []
            waiting = [(at, step) for at, step in due if at > time.monotonic() or step() == "again"]
            self._due = waiting + self._due

    def page(self, items, token):
        """Return a page and the next one's token."""
        number = int(token or 0)
        start = number // 2 * self.page_size
        end = start + self.page_size
        if number % 2:
            return [], str(number + 1)
        return items[start:end], str(number + (1 if self.empty_pages else 2)) if end < len(items) else None
