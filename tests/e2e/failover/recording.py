"""A workload that records every write it was promised, and the checker that holds the disk to it.

recorder = FolderRecorder(cluster)
cluster.apply(recorder.deployment("db", ["data"], prefer="worker1"))
recorder.wait_for_writes("db", node="worker1")
...
recorder.check("db")
"""

import socketserver
import threading
from itertools import pairwise
from typing import NamedTuple

from tests.lab import manifests
from tests.lab.waiting import wait_until

_FACTOR, _MODULUS = 2654435, 1000000007

# Each start of the container is a new writer, which numbers on from the last record on the disk.
# A writer whose disk fails keeps trying, as a database that knows nothing of the fence would. It takes
# the failed record back first: after a failed fsync, the page cache shows what the disk never got.
# At its start it drops a last line that has no end. If a node dies while an fsync hangs, ext4 may have
# committed the file's new size without the data, and that record, never acknowledged, then reads as zeros.
_WRITER = """
trap exit TERM
writer=$((RANDOM * 32768 + RANDOM))
resume() {{ set -- $(tail -n 1 /data/records 2>/dev/null) 0; number=$1; size=$(stat -c %s /data/records); }}
touch /data/records
set -- $(tail -n 1 /data/records | wc -lc)
[ "$1" = 1 ] || truncate -s $(($(stat -c %s /data/records) - $2)) /data/records
resume
while :; do
    record="$((number + 1)) $NODE $writer $((((number + 1) * {factor} + writer) % {modulus}))"
    if echo "$record" | dd conv=fsync 2>/dev/null >>/data/records; then
        echo "{app} acknowledged $record"
        number=$((number + 1)) size=$((size + ${{#record}} + 1))
    else
        echo "{app} refused $record"
        truncate -s "$size" /data/records 2>/dev/null
        sleep 1
        resume
    fi
    sleep {pause}
done {sink} &
wait
"""


class Record(NamedTuple):
    number: int
    node: str
    writer: int
    checksum: int

    @classmethod
    def parse(cls, text):
        number, node, writer, checksum = text.split()
        return cls(int(number), node, int(writer), int(checksum))

    @property
    def is_intact(self):
        return self.checksum == (self.number * _FACTOR + self.writer) % _MODULUS


def faults(acknowledged, disk):
    """Return what is wrong, given the records that were acknowledged and the text on the disk."""
    found, records = [], []
    for line in disk.splitlines():
        try:
            records.append(Record.parse(line))
        except ValueError:
            found.append(f"damaged: {line[:60]!r}")
    found += [f"damaged: {record}" for record in records if not record.is_intact]
    if [record.number for record in records] != list(range(1, len(records) + 1)):
        found.append("the records on the disk are not numbered 1, 2, 3 ...")
    on_disk = set(records)
    found += [f"acknowledged, but not on the disk: {each}" for each in acknowledged if each not in on_disk]
    return found + _second_writers(acknowledged)


def _second_writers(acknowledged):
    found = []
    for writer, successor in _successions(acknowledged):
        late = [each for each in acknowledged if each.writer == writer and each.number >= successor.number]
        if late:
            found.append(f"two writers: {late[-1]} was acknowledged though {successor} had taken over")
    return found


def _successions(acknowledged):
    """Pair each writer with the first record of the next."""
    firsts = {}
    for record in acknowledged:
        firsts.setdefault(record.writer, record)
    ordered = sorted(firsts.values())
    return [(earlier.writer, later) for earlier, later in pairwise(ordered)]


class Recorder:
    """A subclass carries the writers' reports off their nodes."""

    def __init__(self, cluster):
        self.cluster = cluster

    def deployment(self, app, claims, **options):
        """Takes what `manifests.template` does, and `pause`, the seconds between two writes."""
        return self._workload(manifests.deployment, app, claims, **options)

    def stateful_set(self, app, claims, **options):
        return self._workload(manifests.stateful_set, app, claims, **options)

    def job(self, app, claims, **options):
        return self._workload(manifests.job, app, claims, **options)

    def acknowledged(self, app, node=None):
        return self._reported(app, "acknowledged", node)

    def refused(self, app, node=None):
        return self._reported(app, "refused", node)

    def wait_for_writes(self, app, node=None, count=3, timeout=180):
        """Wait for so many more acknowledged writes, on the named node if one is given. Return the last."""
        wanted = len(self.acknowledged(app, node)) + count
        records = wait_until(
            lambda: (seen := self.acknowledged(app, node))[wanted - 1 :] and seen,
            f"{app} to write on {node or 'any node'}",
            timeout,
        )
        return records[-1]

    def check(self, app):
        """Fail unless all that was ever acknowledged is on the disk, and writers only took turns."""
        node = self.cluster.nodes.get(self.wait_for_writes(app, count=1).node)
        # First, because a second writer may be on a node whose pod is long gone.
        assert not (found := _second_writers(self.acknowledged(app))), f"{app}: {found}"
        pod = self.cluster.wait_for_pod(app, node)
        acknowledged = self.acknowledged(app)
        # Past the page cache, which would still show what another writer has overwritten.
        disk = self.cluster.exec(pod.name, "dd if=/data/records iflag=direct bs=4M 2>/dev/null").stdout
        found = faults(acknowledged, disk[: disk.rfind("\n") + 1])
        assert not found, f"{app}: {len(found)} faults: {[*found[:3], *found[3:][-2:]]}"
        return len(acknowledged)

    def _workload(self, kind, app, claims, pause=0.2, **options):
        script = _WRITER.format(app=app, pause=pause, factor=_FACTOR, modulus=_MODULUS, sink=self._sink(app))
        return kind(app, claims, script, **{"terminationGracePeriodSeconds": 5, **options})

    def _reported(self, app, outcome, node):
        prefix = f"{app} {outcome} "
        lines = (line for line in self._lines(app) if line.startswith(prefix) and line.endswith("\n"))
        records = (Record.parse(line.removeprefix(prefix)) for line in lines)
        return [record for record in records if node in (None, record.node)]


class FolderRecorder(Recorder):
    """For the cluster lab. Reports go to its shared folder, so even a node that is cut off is heard."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._folder = cluster.share / "reports"
        self._folder.mkdir(exist_ok=True)

    def _workload(self, kind, app, claims, annotations=None, **options):
        annotations = {"flexdriver.io/failover": "true", **(annotations or {})}  # Despite the hostPath.
        workload = super()._workload(kind, app, claims, annotations=annotations, **options)
        spec = workload["spec"]["template"]["spec"]
        spec["volumes"].append({"name": "reports", "hostPath": {"path": str(self._folder)}})
        spec["containers"][0]["volumeMounts"].append({"name": "reports", "mountPath": "/reports"})
        return workload

    def _sink(self, app):
        return f">>/reports/{app}"

    def _lines(self, app):
        file = self._folder / app
        return file.read_text().splitlines(keepends=True) if file.exists() else []


class NetworkRecorder(Recorder):
    """For guests. Reports go over TCP to `address`, which this machine has within `inside()`.

    What a node reports while it is cut off arrives when it is back.
    """

    def __init__(self, cluster, address, inside):
        super().__init__(cluster)
        lines = self._received = []

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                for line in self.rfile:
                    lines.append(line.decode())

        with inside():
            self._server = socketserver.ThreadingTCPServer((address, 0), Handler)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _sink(self, app):
        return "| nc {} {}".format(*self._server.server_address)

    def _lines(self, app):
        return list(self._received)
