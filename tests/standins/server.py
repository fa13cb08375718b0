"""The base of the stand-in servers: a real socket, optional TLS, and faults on demand.

with MyStandIn(tls=tmp_path) as server:          # server.url, server.ca_file
    server.fail(html(), when="POST /mappings")
"""

import json
import socket
import ssl
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qsl, unquote, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


@dataclass
class Request:
    method: str
    path: str  # as sent, without the query
    query: dict
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body) if self.body else {}

    @property
    def segments(self):
        return [unquote(segment) for segment in self.path.strip("/").split("/")]

    def __str__(self):
        return f"{self.method} {self.path} {self.body.decode(errors='replace')}"


@dataclass
class Response(Exception):
    """Return it or raise it. A body that is neither bytes nor None is sent as JSON."""

    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)

    def encode(self):
        body, headers = self.body or b"", {"Content-Type": "text/plain"}
        if not isinstance(self.body, bytes | None):
            body, headers = json.dumps(self.body).encode(), {"Content-Type": "application/json"}
        headers |= {"Content-Length": len(body), **self.headers}
        lines = [f"HTTP/1.1 {self.status} -", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + body


@dataclass
class Exchange:
    """What a fault works with. The connection is closed after a fault."""

    server: "StandIn"
    request: Request
    send: Callable[[bytes], object]

    def apply(self):
        """Let the request take effect, and return the bytes of its reply."""
        reply = self.server.respond(self.request).encode()
        with self.server._bookkeeping:
            self.server._sent += len(reply)
        return reply


def status(code, body=None, headers=None):
    """Answer this, and do nothing."""
    reply = Response(code, body, {"Connection": "close", **(headers or {})})
    return lambda exchange: exchange.send(reply.encode())


def html(code=200):
    page = b"<!DOCTYPE html><html><body><h1>Not Found</h1></body></html>"
    return status(code, page, {"Content-Type": "text/html"})


def echo(code=500):
    """Answer with an error that quotes the whole request, credentials included."""
    return lambda exchange: status(code, f"{exchange.request} {exchange.request.headers}".encode())(exchange)


def truncate():
    return lambda exchange: exchange.send(exchange.apply()[:-3])


def drip(pause=0.05, *, headers=True):
    """Send the reply a byte at a time; without `headers`, only its body."""

    def fault(exchange):
        reply = exchange.apply()
        start = 0 if headers else reply.index(b"\r\n\r\n") + 4
        exchange.send(reply[:start])
        for byte in reply[start:]:
            if exchange.server.stopping.wait(pause):
                return
            exchange.send(bytes([byte]))

    return fault


def drop_before():
    return lambda exchange: None


def drop_after():
    return lambda exchange: exchange.apply()


def restart():
    """Apply the request, then lose every connection and login."""

    def fault(exchange):
        exchange.apply()
        exchange.server.restart()

    return fault


@dataclass
class _Rule:
    fault: Callable
    when: Callable
    times: float
    skip: int


class StandIn:
    """Subclasses define `handle`, which runs under `lock`, and `forget_logins`."""

    def __init__(self, *, host="127.0.0.1", tls=None):
        """`tls` is a folder for a new self-signed certificate."""
        self.requests = []
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self._sent = 0
        self._rules = []
        self._crashes = []
        self._connections = set()
        self._bookkeeping = threading.Lock()
        self.ca_file, self._tls = _certificate(tls, host) if tls else (None, None)
        self._server = _Server((host, 0), _Handler)
        self._server.stand_in = self
        self.url = f"{'https' if tls else 'http'}://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def handle(self, request):
        raise NotImplementedError

    def forget_logins(self):
        """Drop what a restart would."""

    def fail(self, fault, *, when="", times=1, skip=0):
        """Spoil the next requests whose "METHOD /path body" contains `when`, or that satisfy it."""
        matches = when if callable(when) else lambda request: when in str(request)
        with self._bookkeeping:
            self._rules.append(_Rule(fault, matches, times, skip))

    def heal(self):
        with self._bookkeeping:
            self._rules.clear()

    def count(self, text):
        return sum(text in str(request) for request in self.requests)

    def traffic(self):
        """The requests so far, and the bytes of their replies."""
        return len(self.requests), self._sent

    def restart(self):
        with self.lock:
            self.forget_logins()
        self._hang_up()

    def respond(self, request):
        try:
            with self.lock:
                return self.handle(request)
        except Response as response:
            return response
        except Exception:
            self._crashes.append(traceback.format_exc())
            return Response(500, b"the stand-in crashed")

    def close(self):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        self._hang_up()
        assert not self._crashes, self._crashes[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _hang_up(self):
        for connection in list(self._connections):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _fault_for(self, request):
        with self._bookkeeping:
            self.requests.append(request)
            for rule in self._rules:
                if rule.times and rule.when(request):
                    if rule.skip:
                        rule.skip -= 1
                        continue
                    rule.times -= 1
                    return rule.fault
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        """Leave out the base class's reverse DNS look-up."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def finish_request(self, connection, address):
        owner = self.stand_in
        with suppress(OSError):  # Clients hang up, and refuse certificates.
            if owner._tls:
                connection = owner._tls.wrap_socket(connection, server_side=True)
            owner._connections.add(connection)
            with connection:
                super().finish_request(connection, address)
        owner._connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        exchange = Exchange(self.server.stand_in, request, self.wfile.write)
        if fault := exchange.server._fault_for(request):
            self.close_connection = True
            fault(exchange)
        else:
            exchange.send(exchange.apply())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass


def _certificate(folder, host):
    folder.mkdir(parents=True, exist_ok=True)
    certificate, key = folder / "stand-in.crt", folder / "stand-in.key"
    secret, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=stand-in")
    now, day = datetime.now(UTC), timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, secret.public_key(), x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + 30 * day)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(secret.public_key()), critical=False)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))]), critical=False)
        .sign(secret, SHA256())
    )
    certificate.write_bytes(signed.public_bytes(Encoding.PEM))
    key.write_bytes(secret.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return certificate, context
