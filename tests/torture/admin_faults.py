"""An admin's work that goes wrong: bad upgrades with Helm, and kills in a clone, a restore or a migration."""

import subprocess
import sys
from abc import abstractmethod
from contextlib import contextmanager
from datetime import UTC, datetime

from tests.e2e.csi.test_migration import KILLED_AT
from tests.lab import installation, manifests, tools
from tests.lab.installation import NAMESPACE
from tests.lab.kube import is_ready, restarts
from tests.lab.waiting import wait_until
from tests.torture.faults import TIMEOUT, Faults

_FILL = "dd if=/dev/urandom of=/data/file bs=1M count=8 conv=fsync 2>/dev/null; sha256sum </data/file"
_MIGRATION_STEPS = 4  # The journal, the deletion, the finalizers, the new PV.


class AdminFaults(Faults):
    """For a cluster that Helm has installed.

    The kills and the refused upgrade come while the cluster is at rest, so no writer may notice them. What a
    kill has left half done then goes through the random faults, and is finished and checked at the next rest.
    """

    wrong_key: str
    """The key that `config_with_mistake` changes."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._config = self.cluster.current_config()
        self._tag = self.cluster.installed_tag()
        self._pod_count = len(self.cluster.list("pods", NAMESPACE))
        self._classes = []
        self._checksums = {}
        """By class: that of the file in its original. The original and its snapshot have the class's name."""
        self._copies = {}
        """By claim: the class of each copy that is yet to be checked."""
        self._unfinished = []
        """The functions that finish what a killed command has begun."""
        self._inventory = None
        self._writers_at_rest = None

    @abstractmethod
    def config_with_mistake(self):
        """Return a config under which the storage shows none of the volumes."""

    @abstractmethod
    def stored(self):
        """Return a name for each thing that the storage keeps, finished or not."""

    def add_originals(self, *classes):
        """Give each class a claim with random data, and a snapshot of it. The first must not encrypt."""
        cluster = self.cluster
        self._classes = classes
        for name in classes:
            cluster.apply(manifests.claim(name, storage_class=name))
            cluster.apply(manifests.pod(name, [name], terminationGracePeriodSeconds=1))
        for name in classes:
            cluster.wait_for_pod(name, timeout=TIMEOUT)
            self._checksums[name] = cluster.exec(name, _FILL).stdout
            cluster.delete("pod", name)
        for name in classes:
            wait_until(lambda name=name: not cluster.get("pod", name), f"the pod {name} to go", TIMEOUT)
            cluster.flexdriver("snapshot", "create", f"default/{name}", name)

    def remove_originals(self):
        for name in self._classes:
            self.cluster.flexdriver("snapshot", "delete", name)
            self.cluster.delete("persistentvolumeclaim", name)

    def kinds_at_rest(self):
        faults = [self.refused_upgrade, self.kill_in_restore, self.kill_in_clone]
        if len(self.cluster.front_ends) == 2:
            faults.append(self.kill_in_migration)
        return [(fault, ["the admin"]) for fault in faults]

    def expect_order(self):
        records = super().expect_order()
        self.wait_for_drivers_pods()
        self._writers_at_rest = self._writers()
        self._inventory = self._inventory or self._take_inventory()
        if self._copies:
            self._check_copies()
            self._expect_undisturbed()
        return records

    def wait_for_drivers_pods(self):
        """Wait until all are Ready, with the right image. Unlike at an install, they may have restarted.

        kubelet does not probe a container before the time at which it started. So one that started under a
        clock that was ahead would stay unready for up to an hour, and its pod is replaced.
        """

        def are_back():
            pods = self.cluster.list("pods", NAMESPACE)
            for pod in pods:
                if not is_ready(pod) and _started_in_the_future(pod):
                    self.cluster.delete("pod", pod["metadata"]["name"], NAMESPACE)
            tags = [pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in pods]
            return tags == [self._tag] * self._pod_count and all(map(is_ready, pods))

        wait_until(are_back, "the driver's pods to be Ready", TIMEOUT, interval=1)

    # Upgrades

    def refused_upgrade(self, _):
        result = self._upgrade(self.config_with_mistake(), self._tag, check=False)
        assert (result.returncode, self.wrong_key in result.stderr) == (1, True), result
        assert self.cluster.current_config() == self._config
        self._expect_undisturbed()

    def forced_upgrade(self, _):
        """Skip Helm's check, and roll out by turns an image that does not exist and a wrong config."""

        def correct():
            assert self.cluster.config_in_force() == self._config
            self._upgrade(self._config, self._tag, "--no-hooks")

        if self.counts["forced_upgrade"] % 2:
            self._upgrade(self.config_with_mistake(), self._tag, "--no-hooks")
            installation.hurry_config(self.cluster)
        else:
            self._upgrade(self._config, "mistyped", "--no-hooks")
        return correct

    def _upgrade(self, config, tag, *flags, check=True):
        file = self.cluster.folder / "upgrade.toml"
        file.write_text(config)
        return installation.helm(
            self.cluster,
            *("upgrade", "flexdriver", tools.REPOSITORY / "daemonset", "--reuse-values", "--force-conflicts"),
            *("--set-file", f"config={file}", "--set-string", f"image.tag={tag}", *flags),
            check=check,
        )

    # Kills

    def kill_in_clone(self, _):
        """Kill the controller after it has begun the copy, and before the copy has a PV."""

        def try_once():
            begun = self._copies_on_record()
            self._clone(self._class_in_turn("kill_in_clone"))
            return self._kill_controller_in_copy(begun)

        wait_until(try_once, "a kill in the middle of a clone", TIMEOUT)
        self._expect_undisturbed()

    def kill_in_restore(self, _):
        """Likewise, and kill the command too."""

        def try_once():
            begun = self._copies_on_record()
            snapshot = self._class_in_turn("kill_in_restore")
            claim = self._new_copy(snapshot)
            command = ("snapshot", "restore", snapshot, "--to", f"default/{claim}")
            self._unfinished.append(lambda: self._has_pv(claim) or self._succeeds(*command))
            with self._running_command(*command) as process:
                return self._kill_controller_in_copy(begun, lambda: process.poll() is not None)

        wait_until(try_once, "a kill in the middle of a restore", TIMEOUT)
        self._expect_undisturbed()

    def kill_in_migration(self, _):
        """Kill the command after one of its changes. It is another one each time."""
        cluster = self.cluster
        claim = self._clone(self._classes[0])
        wait_until(lambda: self._has_pv(claim), f"the PV of {claim}", TIMEOUT)
        pv = cluster.pv_of(claim)
        is_csi = "csi" in cluster.get("persistentvolume", pv)["spec"]
        command = ("migrate", pv, "--to", "flexvolume" if is_csi else "csi")
        step = _MIGRATION_STEPS - (self.counts["kill_in_migration"] + 1) % _MIGRATION_STEPS

        def is_killed():
            result = cluster.flexdriver(step, *command, program=("-c", KILLED_AT), check=False)
            assert result.returncode in (1, 9), result  # With 1, the controller may not be back yet.
            return result.returncode == 9

        def finish():
            if not self._succeeds(*command):
                return False
            spec = cluster.get("persistentvolume", pv)["spec"]
            assert ("csi" in spec, spec["persistentVolumeReclaimPolicy"]) == (not is_csi, "Delete")
            return True

        wait_until(is_killed, "a kill in the middle of a migration", TIMEOUT, interval=2)
        self._unfinished.append(finish)
        self._expect_undisturbed()

    def _class_in_turn(self, kind):
        return self._classes[-1 - self.counts[kind] % len(self._classes)]

    def _new_copy(self, storage_class):
        claim = f"copy-{self.counts.total()}-{len(self._copies)}"
        self._copies[claim] = storage_class
        return claim

    def _clone(self, storage_class):
        claim = self._new_copy(storage_class)
        source = {"kind": "PersistentVolumeClaim", "name": storage_class}
        self.cluster.apply(manifests.claim(claim, storage_class=storage_class, dataSource=source))
        return claim

    def _copies_on_record(self):
        specs = (record["spec"] for record in self.cluster.list("volumerecords"))
        return {spec["volume"] for spec in specs if spec.get("sourceId")}

    def _kill_controller_in_copy(self, earlier, has_given_up=lambda: False):
        """Kill it as soon as it begins a copy that is not among `earlier`. Say whether that was in time."""
        cluster = self.cluster
        wait_until(lambda: self._copies_on_record() - earlier or has_given_up(), "a copy", TIMEOUT, 0.02)
        begun = self._copies_on_record() - earlier
        if not (begun and cluster.kill_controller(cluster.leader())):
            return False
        return not any(cluster.get("persistentvolume", name) for name in begun)

    @contextmanager
    def _running_command(self, *arguments):
        with self.cluster.inside():
            process = subprocess.Popen(
                [sys.executable, "-m", "flexdriver", *arguments], env=self.cluster.admin_environment()
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def _succeeds(self, *arguments):
        """Run a command. It fails if no controller acts yet, so the caller tries again."""
        result = self.cluster.flexdriver(*arguments, check=False, timeout=TIMEOUT)
        print(result.stdout, result.stderr, sep="", end="", flush=True)
        return result.returncode == 0

    def _has_pv(self, claim):
        found = self.cluster.get("persistentvolumeclaim", claim)
        name = found and found["spec"].get("volumeName")
        return bool(name and self.cluster.get("persistentvolume", name))

    # Checks

    def _check_copies(self):
        """Finish the killed commands, read each copy in a pod, and delete it. Nothing may stay."""
        cluster, claims = self.cluster, list(self._copies)
        while self._unfinished:
            wait_until(self._unfinished.pop(), "a killed command to succeed", TIMEOUT, interval=2)
        for claim in claims:
            cluster.pv_of(claim)
        cluster.apply(manifests.pod("reader", claims, terminationGracePeriodSeconds=1))
        cluster.wait_for_pod("reader", timeout=TIMEOUT)
        for claim, folder in zip(claims, ["data", *claims[1:]], strict=True):
            checksum = cluster.exec("reader", f"sha256sum </{folder}/file").stdout
            assert checksum == self._checksums[self._copies[claim]], f"{claim} differs from its source"

        cluster.delete("pod", "reader")
        for claim in claims:
            cluster.delete("persistentvolumeclaim", claim)
        try:
            wait_until(lambda: self._take_inventory() <= self._inventory, "the copies to go", TIMEOUT, 1)
        except TimeoutError as error:
            error.add_note(f"left: {sorted(self._take_inventory() - self._inventory)}")
            raise
        self._copies.clear()

    def _take_inventory(self):
        cluster = self.cluster
        objects = cluster.list("configmaps", NAMESPACE, labels="flexdriver.io/migration")
        for kind in "persistentvolumes", "volumerecords":
            objects += cluster.list(kind)
        found = {*self.stored(), *(item["metadata"]["name"] for item in objects)}
        for claim in cluster.list("persistentvolumeclaims"):
            metadata = claim["metadata"]
            found |= {f"{metadata['name']} has {finalizer}" for finalizer in metadata.get("finalizers", ())}
        return found

    def _writers(self):
        """Return for each workload its pods with their restarts, and the number of its last record."""
        return {
            app: (self._pods_of(app), max(record.number for record in self.recorder.acknowledged(app)))
            for app in self.apps
        }

    def _pods_of(self, app):
        pods = self.cluster.list("pods", labels=f"app={app}")
        return {pod["metadata"]["uid"]: restarts(pod) for pod in pods}

    def _expect_undisturbed(self):
        """Since the last rest, no writer has been restarted or has had a write refused."""
        written = self._writers()

        def all_go_on():
            return all(last > written[app][1] for app, (_, last) in self._writers().items())

        wait_until(all_go_on, "each writer's next record", TIMEOUT, interval=0.5)
        for app, (pods, last) in self._writers_at_rest.items():
            assert self._pods_of(app) == pods, f"{app} was restarted"
            assert not [record for record in self.recorder.refused(app) if record.number > last]


def _started_in_the_future(pod):
    states = (container["state"] for container in pod["status"].get("containerStatuses", []))
    starts = (state["running"]["startedAt"] for state in states if "running" in state)
    return any(datetime.fromisoformat(start) > datetime.now(UTC) for start in starts)
