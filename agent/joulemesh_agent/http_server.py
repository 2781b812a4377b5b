"""The agent's listener for probes and metrics. The standard library's, which keeps it light."""

import hmac
import json
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from joulemesh_agent.config import AgentConfig
from joulemesh_agent.status import Status
from joulemesh_proto import credentials, exposition, limits, transport
from joulemesh_proto.errors import InputError, JoulemeshError

log = logging.getLogger(__name__)

_DEFAULT_PORT = 7452
_CONNECTIONS = 32
_REMEDY = (
    "give http_cert_file and http_token_file, or on a network that you trust, set"
    " http_insecure = true"
)


class Listener(socketserver.ThreadingTCPServer):
    """Bound when it is made, so that a bad setting stops the agent before it records."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    status: Status

    def __init__(self, address: str, config: AgentConfig) -> None:
        self.host, port = transport.split_address(address, _DEFAULT_PORT)
        self.loopback = transport.is_loopback(self.host)
        self._config = config
        self._slots = threading.Semaphore(_CONNECTIONS)
        if config.http_key_file and not config.http_cert_file:
            raise InputError("http_key_file needs TLS; give http_cert_file too")
        tls, auth = bool(config.http_cert_file), bool(config.http_token_file)
        transport.check_exposure(
            address, _REMEDY, tls=tls, auth=auth, insecure=config.http_insecure
        )
        self._tls = self._context()
        self.token()
        try:
            found = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
            self.address_family, *_, target = min(found, key=lambda each: each[0])
            super().__init__((str(target[0]), port), _Handler)
        except OSError as error:
            raise JoulemeshError(f"cannot listen on {address}: {error.strerror}") from None

    @contextmanager
    def serving(self, status: Status) -> Iterator[None]:
        self.status = status
        stopping = threading.Event()

        def accept() -> None:
            # `serve_forever` would wake twice a second while nobody asks.
            while not stopping.is_set():
                self.handle_request()

        thread = threading.Thread(target=accept, name="http", daemon=True)
        thread.start()
        bound = transport.join_address(self.host, self.socket.getsockname()[1])
        log.info("serving %s://%s", "https" if self._tls else "http", bound)
        try:
            yield
        finally:
            stopping.set()
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            thread.join(1.0)

    def token(self) -> str | None:
        return credentials.Credentials(token_file=self._config.http_token_file).read().token

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(limits.HTTP_REQUEST_S)
            if self._tls:
                with suppress(InputError):  # Half-way through a renewal, the old pair serves.
                    self._tls = self._context()
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as link:
                super().finish_request(link, client_address)
        except OSError:
            pass  # The client left, or speaks no TLS.
        finally:
            self._slots.release()

    def _context(self) -> ssl.SSLContext | None:
        if (cert := credentials.locate(self._config.http_cert_file)) is None:
            return None
        key = credentials.locate(self._config.http_key_file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        credentials.read_pair(cert, key)
        context.load_cert_chain(cert, key, lambda: b"")
        return context


class _Handler(BaseHTTPRequestHandler):
    server: Listener

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if refusal := self._refusal(path):
            self._send(refusal[0], json.dumps({"error": refusal[1]}).encode())
        elif path == "/metrics":
            self._send(200, self.server.status.metrics(), exposition.CONTENT_TYPE)
        else:
            self._send(200, b'{"status": "ok"}')

    def version_string(self) -> str:
        return "joulemesh"

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would fill the log."""

    def _refusal(self, path: str) -> tuple[int, str] | None:
        probes = {"/healthz": self.server.status.alive, "/readyz": self.server.status.ready}
        if path in probes:
            return None if probes[path]() else (503, "it is not recording")
        if path != "/metrics":
            return 404, "it serves /metrics, /healthz and /readyz"
        try:
            token = self.server.token()
        except InputError as error:
            log.error("%s", error)
            return 500, "the agent cannot read its token; its log says why"
        if token is None:
            own = transport.Hosts([self.server.host], loopback=True)
            rebound = self.server.loopback and self.headers.get("host", "") not in own
            return (421, "this agent does not answer under that name") if rebound else None
        scheme, _, given = self.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode()):
            return None
        return 401, "send the token of http_token_file as `Authorization: Bearer`"

    def _send(self, code: int, body: bytes, kind: str = "application/json") -> None:
        self.send_response(code)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.send_header("x-content-type-options", "nosniff")
        self.send_header("cache-control", "no-store")
        if code == 401:
            self.send_header("www-authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)
