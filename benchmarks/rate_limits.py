"""Each backend's HTTP requests, with 500 hosts that hold 5,000 volumes, against its vendor's limit.

The real attacher and backend run against the backend's stand-in, which counts. An idle minute is the
controller's lists and one isattached for each volume. A start is the same minute in a new controller,
with the isattached calls coming before its first list. A move is one detach and one attach, on storage
that finishes at once. The CPU is the controller's, for the lists of an idle minute.

A page holds 500 volumes on EBS and 1,000 on Cinder. On Azure 1,000 is an assumption.
"""

import tempfile
import time
from pathlib import Path

from benchmarks import results
from flexdriver.controller import drift
from flexdriver.testing import options
from tests.unit.backends.crowds import BACKENDS, PER_HOST, crowd_of

HOSTS = 500
LIMITS = {
    "ibm-svc": 10 * 60,  # Commands, from all of the array's clients together.
    "ebs": 20 * 60,  # The refill of DescribeVolumes' bucket, for the account and region.
    "azure": 25 * 60,  # The refill of Resource Manager's bucket of reads, for the subscription and identity.
}


def measure(crowd):
    attacher, cpu = crowd.new_controller(), []

    def minute():
        for volume, node in crowd.attached.items():
            attacher.holder_cache.refresh()
            assert attacher.is_attached(volume, node)
        for _ in range(60 // drift.EVERY):
            started = time.thread_time()
            assert len(attacher.holder_cache.take()) == len(crowd.attached)
            cpu.append(time.thread_time() - started)

    def move():
        volume, node = next(iter(crowd.attached.items()))
        assert attacher.detach(volume, node)
        attacher.attach(options(volume), crowd.nodes[-1].name)

    return *map(crowd.requests_of, (minute, minute, move)), 100 * min(cpu) / drift.EVERY


def main():
    print(f"requests with {HOSTS} hosts and {HOSTS * PER_HOST} volumes")
    print(f"{'':16}{'first minute':>14}{'idle minute':>14}{'limit':>8}{'one move':>10}{'idle CPU':>10}")
    shares = []
    for name in BACKENDS:
        with tempfile.TemporaryDirectory() as folder, crowd_of(name, Path(folder), HOSTS) as crowd:
            first, idle, move, cpu = measure(crowd)
        print(f"{name:16}{first:14}{idle:14}{LIMITS.get(name, 'none'):>8}{move:10}{cpu:9.1f}%")
        if name in LIMITS:
            shares.append(100 * max(first, idle) / LIMITS[name])
    results.save("rate_limits", {"Busiest backend, % of its rate limit": (max(shares), 100)})


if __name__ == "__main__":
    main()
