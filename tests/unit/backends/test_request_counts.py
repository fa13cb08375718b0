"""No backend asks once for each volume or host. benchmarks/rate_limits.py has the figures at full size."""

import trace

import pytest

from flexdriver.backends.arrays.names import Disk, Names
from flexdriver.backends.base import Context, Node
from flexdriver.errors import UnreachableError
from tests.standins.server import status
from tests.unit.backends.clouds.public_clouds import at_once
from tests.unit.backends.crowds import BACKENDS, PER_HOST, crowd_of


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_list_of_holders_takes_a_few_requests(backend, tmp_path):
    with crowd_of(backend, tmp_path, hosts=8) as crowd:
        cache = crowd.new_controller().holder_cache
        nodes = {name: crowd.claims[holder.id] for name, (holder,) in cache.take().items()}
        assert nodes == crowd.attached
        assert crowd.requests_of(cache.take) <= 3


def lines_run(work):
    tracer = trace.Trace(count=True, trace=False)
    tracer.runfunc(work)
    return sum(tracer.results().counts.values())


@pytest.mark.parametrize("backend", ["azure", "targetd"])
def test_a_list_of_holders_compares_no_volume_with_every_host(backend, tmp_path):
    def cost(hosts):
        (folder := tmp_path / str(hosts)).mkdir()
        with crowd_of(backend, folder, hosts) as crowd:
            attacher = crowd.new_controller()
            for node in crowd.nodes:
                attacher.backend.held_by(attacher.host(node.name))
            return lines_run(attacher.holder_cache.take)

    assert cost(40) <= 10 * cost(4)


def test_naming_a_disk_does_not_search_the_volumes_table(tmp_path):
    def cost(size):
        table = {f"pv-{number}": f"old-{number}" for number in range(size)}
        names = Names(Context("array", "one", tmp_path, None, table), 63)
        return lines_run(lambda: names.name_of(Disk(f"old-{size - 1}", "id", 1)))

    assert cost(100) == cost(1)


def test_nova_is_asked_once_about_a_server_that_was_deleted_with_its_volumes_attached(tmp_path):
    with crowd_of("cinder, Nova", tmp_path, hosts=1) as crowd:
        cloud, backend = crowd.server, crowd.new_controller().backend
        for server in list(cloud.servers.values()):
            cloud.delete_server(server)
        assert not any(backend.all_holders().values())
        assert (cloud.count("os-volume_attachments"), cloud.count("/compute")) == (1, 3)

        host = backend.host(Node("new", provider_id=cloud.add_server("new").provider_id))
        for volume in backend.volumes():
            backend.map(volume, host)
        cloud.requests.clear()
        assert [len(holders) for holders in backend.all_holders().values()] == [1] * PER_HOST
        assert cloud.count("/compute") == 0


def test_heketi_is_asked_for_each_name_once_despite_threads_and_failures(tmp_path):
    with crowd_of("gluster-block", tmp_path, hosts=2) as crowd:
        heketi, backend = crowd.server, crowd.new_controller().backend
        heketi.fail(status(500), when="/blockvolumes/", skip=10)
        with pytest.raises(UnreachableError):
            backend.find("n0-v0")
        names = list(crowd.attached)[:5]
        assert [volume.name for volume in at_once(backend.find, names)] == names
        assert heketi.count("/blockvolumes/") == len(crowd.attached) + len(heketi.others) + 1 + len(names)
