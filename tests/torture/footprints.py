"""The memory, threads and open files of the controllers and the agents, over a long run."""

from collections import defaultdict

_PROCESSES = {"controller": "--plugin-dir", "agent": "--service-account"}
_UNITS = "MiB", "threads", "files"
_SLACK = 8, 8, 8
_LEADERS_SLACK = 8, 16, 16
"""Its last samples may all fall into one failover, which takes threads and connections for each volume."""
_ENOUGH = 15  # With fewer, pools are still filling, or the last third is one burst of work.
_THREADS_OF_STARTED_CONTROLLER = 50
"""It has under 20 until it has read the cluster, which a fault can delay, and then about 100."""


class Footprints:
    def __init__(self, machines):
        self._machines = list(machines)
        self._samples = defaultdict(list)

    def sample(self, leader=None, leave_out=()):
        """A controller opens more files when it takes over, so it then begins a new series."""
        for machine in (each for each in self._machines if each not in leave_out):
            for command, flag in _PROCESSES.items():
                found = machine.footprint(command, flag)
                if not found:
                    continue
                process, (memory, threads, files) = found
                if command == "controller" and threads < _THREADS_OF_STARTED_CONTROLLER:
                    continue
                role = "leader" if command == "controller" and machine is leader else command
                self._samples[f"the {role} on {machine.name}", process].append((memory, threads, files))

    def expect_flat(self):
        """Compare the least of each process's second third of samples with the least of its last third.

        Pools fill at first, and a sample may fall into a burst of work. A leak raises every later sample.
        """
        grown = []
        for (name, _), samples in self._samples.items():
            if len(samples) >= _ENOUGH:
                third = len(samples) // 3
                early, late = (list(map(min, *each)) for each in (samples[third:-third], samples[-third:]))
                changes = ", ".join(map("{} to {} {}".format, early, late, _UNITS))
                print(f"{name}, {len(samples)} samples: {changes}")
                slack = _LEADERS_SLACK if name.startswith("the leader") else _SLACK
                if any(after > before + more for before, after, more in zip(early, late, slack, strict=True)):
                    grown.append(f"{name}: {changes}")
        assert not grown, grown
