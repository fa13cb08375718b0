"""The time from a node's power-off to the first acknowledged write on another node.

Each variant has two workers of its own, which take turns to die. The baseline mostly waits for
Kubernetes' timers, so it runs beside the others; twenty volumes run beside nothing else.
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import click

from tests.failover.scene import Scene, start_fast_lab
from tests.lab.driver_cluster import DriverCluster
from tests.lab.kube import is_ready
from tests.lab.waiting import wait_until

PHASES = ("detect", "fence", "attach", "start")
OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"


class Variant:
    """flexdriver's own failover."""

    def __init__(self, name, cluster, workers, volumes=1, lease_period=10):
        self.name = name
        self.cluster = cluster
        self.scene = Scene(cluster)
        self.workers = workers
        self.volumes = volumes
        self.lease_period = lease_period

    def measure(self, runs):
        """Return each run's seconds by phase."""
        old, new = self.workers
        apps = self._start_writers()
        # Spread evenly over the Lease's period, on which the time to detect depends.
        offsets = [(number + 0.5) / runs * self.lease_period for number in range(runs)]
        random.Random(0).shuffle(offsets)
        results = []
        for offset in offsets:
            self._wait_for_renewal(old, offset)
            results.append(self._fail_over(apps, old, new))
            click.echo(f"{self.name}: {_seconds(results[-1])}", err=True)
            self.restore(old)
            old, new = new, old
        self.scene.remove_workloads()
        return results

    def detect(self, node):
        wait_until(lambda: self.scene.is_quarantined(node), "the quarantine", interval=0.1)

    def restore(self, node):
        node.power_on()
        self.scene.expect_return(node)
        node.wait_until_ready()

    def _start_writers(self):
        names = [node.name for node in self.workers]
        term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]}
        pair = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        }
        with self.scene.cordoned(self.workers[1]):
            apps = [
                self.scene.add_writer(n, prefer=None, affinity=pair, pause=2) for n in range(self.volumes)
            ]
            wait_until(lambda: all(self.scene.recorder.acknowledged(app) for app in apps), "the writers", 600)
        return apps

    def _wait_for_renewal(self, node, offset):
        def renewed():
            return self.cluster.get("lease", node.name, "kube-node-lease")["spec"]["renewTime"]

        before = renewed()
        wait_until(lambda: renewed() != before, "a renewal", interval=0.1)
        time.sleep(offset)

    def _fail_over(self, apps, old, new):
        recorder = self.scene.recorder
        before = {app: len(recorder.acknowledged(app, new.name)) for app in apps}

        def is_released():
            return not (self._listed(old, "volumesInUse") and self._listed(old, "volumesAttached"))

        def are_attached():
            return self._listed(new, "volumesAttached") == len(apps)

        def are_writing():
            return all(len(recorder.acknowledged(app, new.name)) > before[app] for app in apps)

        times = [time.monotonic()]
        old.power_off()
        self.detect(old)
        times.append(time.monotonic())
        for condition in is_released, are_attached, are_writing:
            wait_until(condition, condition.__name__, timeout=600, interval=0.1)
            times.append(time.monotonic())
        return {phase: end - start for phase, (start, end) in zip(PHASES, pairwise(times), strict=True)}

    def _listed(self, node, field):
        entries = self.cluster.get("node", node.name)["status"].get(field, [])
        return sum(self.scene.prefix in str(entry) for entry in entries)


class Baseline(Variant):
    """An operator who never sleeps sets the out-of-service taint the moment the node is NotReady."""

    def measure(self, runs):
        for node in self.workers:
            self.cluster.annotate("node", node.name, {"flexdriver.io/failover": "false"})
        return super().measure(runs)

    def detect(self, node):
        wait_until(lambda: not is_ready(self.cluster.get("node", node.name)), "NotReady", interval=0.1)
        self.cluster.kubectl("taint", "node", node.name, OUT_OF_SERVICE)

    def restore(self, node):
        self.cluster.kubectl("taint", "node", node.name, f"{OUT_OF_SERVICE}-")
        node.power_on()
        node.wait_until_ready()


def measure_all(runs):
    def fast():
        with start_fast_lab() as lab:
            return Variant("fast profile", lab, lab.workers, lease_period=1).measure(runs)

    with DriverCluster.start(workers=4) as lab, ThreadPoolExecutor() as pool:
        baseline = pool.submit(Baseline("out-of-service", lab, lab.workers[2:]).measure, runs)
        beside = pool.submit(fast)
        results = {"default": Variant("default", lab, lab.workers[:2]).measure(runs)}
        results["fast profile"] = beside.result()
        results["20 volumes"] = Variant("20 volumes", lab, lab.workers[:2], volumes=20).measure(runs)
        return {"out-of-service": baseline.result(), **results}


def _seconds(run):
    return "  ".join(f"{phase} {run[phase]:.1f}" for phase in PHASES) + f"  total {sum(run.values()):.1f} s"


def report(results):
    def median(name, phases=PHASES):
        return statistics.median(sum(run[phase] for phase in phases) for run in results[name])

    click.echo(f"\nMedian seconds of {len(results['default'])} runs")
    click.echo(f"{'':16}" + "".join(f"{title:>8}" for title in (*PHASES, "total")) + "   range")
    for name, runs in results.items():
        totals = [sum(run.values()) for run in runs]
        cells = "".join(f"{median(name, phases):8.1f}" for phases in (*zip(PHASES), PHASES))
        click.echo(f"{name:16}{cells}   {min(totals):.1f}-{max(totals):.1f}")
    click.echo()
    for title, ratio, target in (
        ("default / out-of-service", median("default") / median("out-of-service"), 0.33),
        ("fast profile / out-of-service", median("fast profile") / median("out-of-service"), 0.15),
        (
            "20 volumes / one, from detection",
            median("20 volumes", PHASES[1:]) / median("default", PHASES[1:]),
            2,
        ),
    ):
        click.echo(f"{title:34}{ratio:5.2f}   target {target}: {'met' if ratio <= target else 'MISSED'}")


@click.command(help=__doc__)
@click.option("--runs", default=5, type=click.IntRange(1), show_default=True)
@click.option("--output", type=click.Path(path_type=Path), help="Also write every run here, as JSON.")
def main(runs, output):
    results = measure_all(runs)
    report(results)
    if output:
        output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
