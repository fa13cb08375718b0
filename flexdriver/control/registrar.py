"""Looks after the nodes' records: makes them, and copies into them what must outlive a Node."""

from contextlib import suppress

from flexdriver.control.runtime import Runtime
from flexdriver.control.service import Service
from flexdriver.errors import AbsentError
from flexdriver.kube.records import NodeRecord
from flexdriver.names import UBIQUITY_DRIVER


class Registrar(Service):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, "record of", workers=8)
        self.follow(self.view.nodes, lambda node: [node.name])
        self.follow(self.view.records, lambda record: [record.name])

    def reconcile(self, key: str) -> None:
        node, record, api = self.view.nodes.get(key), self.view.records.get(key), self.runtime.api
        if record:
            self._settle_requests(record)
        if node is None:
            return
        spec = {"providerID": node.spec.provider_id, "address": node.address}
        if record is None:
            if api.get(NodeRecord, key) is None:
                api.create(NodeRecord, {"metadata": {"name": key}, "spec": spec})
        elif (record.spec.provider_id, record.spec.address) != (node.spec.provider_id, node.address):
            api.patch(NodeRecord, key, {"spec": spec})
        else:
            self._introduce(record)

    def _settle_requests(self, record: NodeRecord) -> None:
        """Start the clock on a dead controller's requests now, not when a fence is waiting."""
        for attacher in self.runtime.attachers.values():
            if record.spec.requests.get(attacher.site.backend):
                for _, left in attacher.in_flight.unsettled(record.name):
                    self.queue.add(record.name, after=left)

    def _introduce(self, record: NodeRecord) -> None:
        """Send a first list: it is how a node learns the locators of what Ubiquity attached."""
        attacher = self.runtime.attachers.get(UBIQUITY_DRIVER)
        if attacher and record.status.version and attacher.site.backend not in record.spec.lists:
            with suppress(AbsentError):  # The array has no such host.
                attacher.clean(record.name)
