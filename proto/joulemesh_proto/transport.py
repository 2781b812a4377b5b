"""Addresses, and the gRPC settings that both ends agree on."""

import ipaddress
import logging
import re
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

from joulemesh_proto import limits
from joulemesh_proto.errors import InputError

if TYPE_CHECKING:
    import grpc

    from joulemesh_proto.credentials import Secrets

log = logging.getLogger(__name__)

DEFAULT_PORT = 7450

_BROKEN_OFF = re.compile(
    r"(?:UNKNOWN|UNAVAILABLE|INTERNAL|UNAUTHENTICATED): (?!.*timed? ?out)", re.IGNORECASE
)
"""How gRPC begins the last error of a connection attempt. After a timeout a probe would hang too."""

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_KEEPALIVE,
    # A dead connection has no call left once its agent's new stream has taken over.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    # A fixed window, since probing for the best one costs a round trip for nearly every batch.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    # Above the default of 1,000, gRPC would cancel calls when a cluster connects at once.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
    # Otherwise a second collector binds the same port unnoticed, and gets half the agents.
    ("grpc.so_reuseport", 0),
]
_CLIENT_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", limits.REPORT_BYTES),
    # Clusters often set http_proxy for downloads; it is no way to the collector.
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit the reconnection delay of a failed one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    # Despite its name, the time that a connection attempt may take.
    ("grpc.min_reconnect_backoff_ms", 5_000),
]


def split_address(address: str, port: int = DEFAULT_PORT) -> tuple[str, int]:
    """The host and port of `HOST`, `HOST:PORT` or `[IPV6]:PORT`."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", address, re.ASCII)
    if not match or int(match[3] or 0) > 65_535:
        raise InputError(f"bad address {address!r}; write HOST:PORT, such as 127.0.0.1:7450")
    return match[1] or match[2], int(match[3] or port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether every address that `host` stands for is on this machine's loopback."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve the host {host!r}: {error}") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def check_exposure(address: str, remedy: str, *, tls: bool, auth: bool, insecure: bool) -> None:
    """Refuse to listen beyond loopback without both TLS and authentication, unless insecure."""
    lacking = " and ".join(
        name for name, has in (("TLS", tls), ("authentication", auth)) if not has
    )
    if lacking and not is_loopback(split_address(address)[0]):
        if not insecure:
            raise InputError(f"{address} is beyond loopback, and lacks {lacking}; {remedy}")
        log.warning("%s is beyond loopback, and lacks %s", address, lacking)


class Hosts:
    """The names that mean this server. Any other may be a stranger's that now resolves to it."""

    def __init__(self, names: Iterable[str], *, loopback: bool) -> None:
        own = () if loopback else (socket.gethostname(),)
        self._names = {name.lower() for name in ("localhost", *own, *names)}
        self._loopback = loopback

    def __contains__(self, header: str) -> bool:
        try:
            host = split_address(header.lower())[0]
            return (
                host in self._names or ipaddress.ip_address(host).is_loopback or not self._loopback
            )
        except (InputError, ValueError):
            return False


def check_safe(address: str, secrets: "Secrets") -> None:
    """Refuse to send a token in the clear. A name could resolve elsewhere the next time."""
    host = split_address(address)[0]
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    if secrets.token and not secrets.tls and not local:
        raise InputError(
            f"the token would go to {address} in the clear; name the collector's CA file too, so"
            " that TLS is used"
        )


def connect(address: str, secrets: "Secrets | None" = None) -> "grpc.Channel":
    import grpc

    from joulemesh_proto.bearer import Bearer

    target = f"dns:///{join_address(*split_address(address))}"
    if secrets is None:
        return grpc.insecure_channel(target, _CLIENT_OPTIONS)
    check_safe(address, secrets)
    if secrets.tls:
        tls = grpc.ssl_channel_credentials(secrets.ca, secrets.key, secrets.certificate)
        channel = grpc.secure_channel(target, tls, _CLIENT_OPTIONS)
    else:
        channel = grpc.insecure_channel(target, _CLIENT_OPTIONS)
    return grpc.intercept_channel(channel, Bearer(secrets.token)) if secrets.token else channel


def refused(error: "grpc.RpcError") -> bool:
    return error.code().name in ("UNAUTHENTICATED", "PERMISSION_DENIED")


def about_store(error: "grpc.RpcError") -> bool:
    """The collector answered, and its own words may name another server that refused."""
    return (error.details() or "").startswith("cannot ")


def explain(error: "grpc.RpcError", address: str, secrets: "Secrets") -> str:
    """The cause of a failed call in a few words, without gRPC's preamble."""
    details = " ".join((error.details() or error.code().name).split())
    if error.code().name == "DEADLINE_EXCEEDED":
        return "no answer in time"
    if about_store(error):
        return details
    cause = details.rpartition("last error: ")[2]
    if error.code().name == "UNAVAILABLE":
        if "connection refused" in details.lower():
            return "connection refused"
        if re.search("resol|lookup failed", details.lower()):
            return "the host name does not resolve"
        if _BROKEN_OFF.match(cause):
            from joulemesh_proto.certificates import diagnose

            return diagnose(*split_address(address), secrets) or cause
    return cause
