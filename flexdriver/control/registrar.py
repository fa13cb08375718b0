"""Gives each Node its record, and copies into it what must outlive the Node."""

from flexdriver.control.runtime import Runtime
from flexdriver.kube.objects import Object
from flexdriver.kube.records import NodeRecord
from flexdriver.kube.work import WorkQueue


class Registrar:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._queue = WorkQueue("record of", self._register, workers=2)

    def start(self) -> None:
        self._runtime.view.nodes.subscribe(self._changed)
        self._runtime.view.records.subscribe(self._changed)
        self._runtime.leadership.on_takeover(self._review)
        self._queue.start()

    def _changed(self, old: Object | None, new: Object | None) -> None:
        if subject := new or old:
            self._queue.add(subject.name)

    def _review(self) -> None:
        for node in self._runtime.view.nodes.values():
            self._queue.add(node.name)

    def _register(self, name: str) -> None:
        runtime = self._runtime
        node, record = runtime.view.nodes.get(name), runtime.view.records.get(name)
        if node is None or not runtime.leadership.acting:
            return
        spec = {"providerID": node.spec.provider_id, "address": node.address}
        if record is None:
            if runtime.api.get(NodeRecord, name) is None:
                runtime.api.create(NodeRecord, {"metadata": {"name": name}, "spec": spec})
        elif (record.spec.provider_id, record.spec.address) != (node.spec.provider_id, node.address):
            runtime.api.patch(NodeRecord, name, {"spec": spec})
