"""Random faults against recording writers on the cluster lab, with two masters and four workers.

The last worker suffers no fault of its own, and its pod must never be disturbed.
"""

from contextlib import contextmanager, suppress

import pytest
import requests

from tests.e2e.failover.scene import (
    FAST_CONFIG,
    FAST_KUBELET,
    HEARTBEAT_CONFIG,
    QUICK_ELECTION,
    Scene,
    on_masters,
    start_fast_lab,
)
from tests.lab import manifests
from tests.lab.background import in_background
from tests.lab.fixtures import EITHER_FRONT_END
from tests.lab.kube import ApiError
from tests.lab.waiting import wait_until
from tests.other_driver import ATTACHING
from tests.torture.cluster_faults import BYSTANDER, QUICK, ClusterFaults, MixedFaults
from tests.torture.faults import PROMPT_RESTARTS, TIMEOUT, long_run
from tests.torture.mixed_cluster import THEIR_CLASS, MixedCluster

COUNT, SEED = long_run(200)
MACHINES = {"workers": 4, "masters": 2, "pool": True}

pytestmark = pytest.mark.host


@pytest.fixture(params=EITHER_FRONT_END)
def cluster(request, private_mounts):
    with start_fast_lab(**MACHINES, **on_masters(request.param)) as cluster:
        yield cluster


@pytest.fixture(params=EITHER_FRONT_END)
def mixed_cluster(request, private_mounts):
    """Helm installs it. The run with FlexVolume has CSI too, as its migrations need both."""
    options = on_masters("csi") if request.param == "csi" else {"front_ends": ["flexvolume", "csi"]}
    config = FAST_CONFIG
    kubelet = FAST_KUBELET | PROMPT_RESTARTS
    if SEED % 2 == 0:  # kubelet's Lease is as slow as ever, and the heartbeat is the liveness signal.
        config = HEARTBEAT_CONFIG
        kubelet["nodeLeaseDurationSeconds"] = 40
    with MixedCluster.start(
        **MACHINES,
        **options,
        extra_config=f'{config}\ndrivers = ["{ATTACHING}"]',
        kubelet=kubelet,
        controller_manager=QUICK_ELECTION,
    ) as cluster:
        cluster.drill_their_class()
        yield cluster


@contextmanager
def job_after_job(scene, app):
    """Start the Job anew whenever it has ended, which it does only once its pod has.

    One that went on by itself would wait twice as long after each lost pod, up to ten minutes.
    """
    job = scene.recorder.job(app, [app], pause=0.5, spares_disruptions=False)
    job["spec"]["ttlSecondsAfterFinished"] = 0

    def renew(is_over):
        while not is_over.wait(1):
            with suppress(ApiError, requests.RequestException):
                if not scene.cluster.get("job", app):
                    scene.cluster.apply(job)

    scene.cluster.add_volume(app)
    with in_background(renew):
        yield app


def start_bystander(cluster, *more_claims):
    spared = cluster.workers[-1]
    cluster.add_volume(BYSTANDER)
    cluster.apply(manifests.deployment(BYSTANDER, [BYSTANDER, *more_claims], prefer=spared.name))
    bystander = cluster.wait_for_pod(BYSTANDER, spared, timeout=TIMEOUT)
    cluster.patch("node", spared.name, {"spec": {"unschedulable": True}})
    return bystander


@contextmanager
def writers(scene):
    """Yield the names of five workloads with flexdriver's own volumes."""
    kinds = [("deployment", "ext4"), ("stateful_set", "ext4"), ("deployment", "xfs"), ("stateful_set", "xfs")]
    apps = [
        scene.add_writer(n, kind, fs_type, prefer=None, pause=0.5) for n, (kind, fs_type) in enumerate(kinds)
    ]
    with job_after_job(scene, scene.name("job")) as job:
        yield [*apps, job]


def add_their_writer(scene, kind):
    app = scene.name(f"their-{kind.replace('_', '-')}")
    scene.cluster.apply(manifests.claim(app, storage_class=THEIR_CLASS))
    scene.cluster.apply(getattr(scene.recorder, kind)(app, [app], pause=0.5))
    return app


def expect_clean_end(scene, apps, bystander):
    scene.cluster.exec(bystander.name, "echo well | dd of=/data/proof conv=fsync")
    scene.mend()
    wait_until(lambda: not any(map(scene.cluster.devices, apps)), "every device to go", TIMEOUT)


def test_writers_survive_a_few_random_faults(cluster):
    scene = Scene(cluster)
    bystander = start_bystander(cluster)

    with writers(scene) as apps:
        faults = ClusterFaults(scene, apps, 1, bystander)
        faults.strike(QUICK)

    expect_clean_end(scene, apps, bystander)
    faults.footprints.expect_flat()


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)
def test_writers_of_two_drivers_survive_random_faults(mixed_cluster):
    cluster, scene = mixed_cluster, Scene(mixed_cluster)
    cluster.apply(manifests.claim("spared", storage_class=THEIR_CLASS))
    wait_until(lambda: not any(map(cluster.is_quarantined, cluster.workers)), "the drill's end", TIMEOUT)
    bystander = start_bystander(cluster, "spared")
    cluster.apply(manifests.storage_class("ours", cluster.driver))
    their_apps = [add_their_writer(scene, kind) for kind in ("deployment", "stateful_set")]

    with writers(scene) as apps:
        faults = MixedFaults(scene, apps, their_apps, SEED, bystander)
        faults.add_originals("ours")
        faults.strike(COUNT)

    faults.remove_originals()
    cluster.exec(bystander.name, "echo well | dd of=/spared/proof conv=fsync")
    expect_clean_end(scene, apps, bystander)
    spared = cluster.pv_of("spared")
    wait_until(
        lambda: [image.stem for image in cluster.their_volumes.glob("*.img")] == [spared],
        "their volumes to go",
        TIMEOUT,
    )
    faults.footprints.expect_flat()
