"""Binds a listener's address, and says why if that fails."""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from joulemesh_proto import transport
from joulemesh_proto.errors import JoulemeshError


@contextmanager
def listening(host: str, port: int) -> Iterator[list[socket.socket]]:
    """On each of the host's addresses that this machine has."""
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        with explained(host, port):
            found = list(dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)))
            for number, (family, *_, target) in enumerate(found, 1):
                try:
                    bound = socket.create_server((target[0], port, *target[2:]), family=family)
                    sockets.append(stack.enter_context(bound))
                    # Connections inherit it. Without it, a body waits 40 ms behind its head.
                    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    port = bound.getsockname()[1]
                except OSError as error:
                    if error.errno == errno.EADDRINUSE or (number == len(found) and not sockets):
                        raise
        yield sockets


@contextmanager
def explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        address = transport.join_address(host, port)
        raise JoulemeshError(f"cannot listen on {address}: {cause}") from None
