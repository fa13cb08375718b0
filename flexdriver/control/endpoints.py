"""The controller's HTTP port: /healthz, /readyz and /metrics."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import ThreadingHTTPServer

from prometheus_client import MetricsHandler

from flexdriver.errors import RefusedError


def serve_endpoints(port: int, why_not_ready: Callable[[], str]) -> None:
    class Handler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    super().do_GET()
                case "/healthz":
                    self._say(HTTPStatus.OK, "ok")
                case "/readyz":
                    reason = why_not_ready()
                    self._say(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, reason or "ok")
                case _:
                    self._say(HTTPStatus.NOT_FOUND, "try /healthz, /readyz or /metrics")

        def _say(self, status: HTTPStatus, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    try:
        server = ThreadingHTTPServer(("", port), Handler)
    except OSError as error:
        raise RefusedError(
            f"cannot listen on port {port} ({error.strerror}); stop the other controller on this machine, "
            "or set cluster.http_port"
        ) from None
    threading.Thread(target=server.serve_forever, args=[60], name="http", daemon=True).start()
