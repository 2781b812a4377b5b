"""Serves HTTP in the collector's event loop, under the same TLS and identities as gRPC."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from joulemesh_collector.service.auth.access import Access
from joulemesh_collector.service.auth.followed import Followed
from joulemesh_collector.service.config import CollectorConfig, TlsFiles
from joulemesh_collector.service.http.guard import Guard
from joulemesh_collector.service.http.throttle import Throttle
from joulemesh_collector.service.listening import listening
from joulemesh_proto import limits, transport
from joulemesh_proto.errors import InputError

log = logging.getLogger(__name__)

_DEFAULT_PORT = 7451
_GRACE_S = 1


@asynccontextmanager
async def serving_http(
    app: ASGIApp, address: str, config: CollectorConfig, access: Access
) -> AsyncIterator[None]:
    """The caller has checked that the collector may listen at `address`."""
    host, port = transport.split_address(address, _DEFAULT_PORT)
    hosts = transport.Hosts([host, *config.http_hosts], loopback=transport.is_loopback(host))
    throttled = Throttle(app, access, by_user=access.goes_by_user(address))
    # A page that rebinds a name has no token, and TLS refuses it before any certificate is shown.
    guarded = Guard(throttled, None if access.required else hosts)

    async def until_stopped(scope: Scope, receive: Receive, send: Send) -> None:
        """uvicorn takes a request that is cancelled for a crash."""
        with suppress(asyncio.CancelledError):
            await guarded(scope, receive, send)

    options = uvicorn.Config(
        until_stopped,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_S,
        h11_max_incomplete_event_size=limits.HTTP_HEAD_BYTES,
    )
    options.load()
    if files := config.tls:
        options.ssl = _RotatingContext(ssl.PROTOCOL_TLS_SERVER).following(files)
    with listening(host, port) as sockets:
        server = _Server(options)
        serving = asyncio.create_task(server.serve(sockets))
        bound = transport.join_address(host, sockets[0].getsockname()[1])
        log.info("serving %s://%s", "https" if files else "http", bound)
        try:
            yield
        finally:
            server.should_exit = True
            await serving


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The collector handles them."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It waits for no request, since a report may wait ten minutes for its devices."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        for request in self.server_state.tasks:
            request.cancel()
        await super().shutdown(sockets)


class _Connection(H11Protocol):
    """uvicorn neither tells the client's certificate, nor drops a client that sends no request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        tls = transport.get_extra_info("ssl_object")
        self.app_state = self.app_state | {"certificate": tls and tls.getpeercert(binary_form=True)}
        self._deadline = self.loop.call_later(limits.HTTP_REQUEST_S, self._drop_if_idle)
        if len(self.connections) > limits.HTTP_CONNECTIONS:
            self._make_room()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(limits.HTTP_REQUEST_S, self._drop_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    @property
    def _idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _make_room(self) -> None:
        """The longest idle one goes. If the newest did, whoever held the rest would lock all out."""
        others = (c for c in self.connections if isinstance(c, _Connection) and c is not self)
        leaving = min(
            (each for each in others if each._idle),
            key=lambda each: (each.transport.get_write_buffer_size() > 0, each._deadline.when()),
            default=self,
        )
        self.connections.discard(leaving)
        leaving.transport.abort()

    def _drop_if_idle(self) -> None:
        if self._idle:
            # Unlike abort, this lets a large report reach a slow reader.
            self.transport.close()


class _RotatingContext(ssl.SSLContext):
    """Hands each new connection to a context of the files as they are at that moment."""

    def following(self, files: TlsFiles) -> "_RotatingContext":
        self._contexts = Followed("HTTP certificates", files, lambda: _context(files))
        return self

    def wrap_bio(self, *arguments: Any, **keywords: Any) -> ssl.SSLObject:
        return self._contexts.current().wrap_bio(*arguments, **keywords)


def _context(files: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(files.cert_file, files.key_file, lambda: b"")
        if files.client_ca_file:
            context.load_verify_locations(files.client_ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        names = ", ".join(dict.fromkeys(filter(None, files)))
        raise InputError(f"cannot use the TLS files {names}: {error.strerror}") from None
    return context
