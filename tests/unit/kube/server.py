"""An API server on loopback that keeps pods, and lists and watches them as the real one does."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


def pod(name, node="a", **metadata):
    return {"metadata": {"name": name, "namespace": "ns", **metadata}, "spec": {"nodeName": node}}


class PodServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.changed = threading.Condition()
        self.pods, self.history, self.version = {}, [], 100
        self.starts = 0
        self.full_lists = 0
        self.watches = 0

    def put(self, body, change="MODIFIED"):
        with self.changed:
            self.version += 1
            body["metadata"]["resourceVersion"] = str(self.version)
            self.pods[body["metadata"]["name"]] = body
            if change == "DELETED":
                del self.pods[body["metadata"]["name"]]
            self.history.append((self.version, {"type": change, "object": body}))
            self.changed.notify_all()

    def restore(self, version, pods, end_watches):
        with self.changed:
            self.pods, self.history, self.version = {}, [], version
            for each in pods:
                self.put(each)
            self.history = []
            self.starts += end_watches
            self.changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        with server.changed:
            self.send_response(200)
            self.end_headers()
            if "watch" in query:
                return self._watch(int(query["resourceVersion"]), float(query["timeoutSeconds"]))
            server.full_lists += query["limit"] != "1"
            items = list(server.pods.values())[: int(query["limit"])]
            return self._send({"metadata": {"resourceVersion": str(server.version)}, "items": items})

    def _watch(self, version, seconds):
        """A version from the future is no error: the watch is silent until that version is reached."""
        server, end = self.server, time.monotonic() + seconds
        start = server.starts
        server.watches += 1
        while start == server.starts and time.monotonic() < end:
            for reached, change in server.history:
                if reached > version:
                    self._send(change)
                    version = reached
            server.changed.wait(end - time.monotonic())

    def _send(self, body):
        self.wfile.write(json.dumps(body, ensure_ascii=False).encode() + b"\n")
