"""A kept HTTP(S) connection to one host, bounded in time and size, and its TLS settings."""

import base64
import functools
import hashlib
import http.client
import io
import re
import socket
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from joulemesh_agent.sources.base import SourceConfig, SourceError
from joulemesh_agent.sources.local_log import log_only
from joulemesh_proto import settings
from joulemesh_proto.errors import InputError

LOGIN_KEYS = "username, with password_file or password_env"
_PORTS = {"http": 80, "https": 443}
_REDIRECTS = 3
_BLOCK = 1 << 16


class HttpConfig(SourceConfig, kw_only=True, frozen=True):
    """The keys of every source that speaks HTTP."""

    url: str
    ca_file: str | None = None
    fingerprint: str | None = None
    """The SHA-256 of the server's certificate. It replaces the checks of issuer, name and date."""
    verify_tls: bool = True
    username: str | None = None
    password_file: str | None = None
    password_env: str | None = None

    def read_password(self) -> str | None:
        if (self.username is None) != (self.password_file is None and self.password_env is None):
            raise InputError(
                "a login needs username, which goes with password_file or password_env"
            )
        return settings.read_secret("password", self.password_file, self.password_env)

    def basic_auth(self, password: str | None) -> dict[str, str]:
        login = f"{self.username}:{password}".encode(errors="surrogateescape")
        return {"Authorization": f"Basic {base64.b64encode(login).decode()}"}


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def now_s(self) -> float:
        """Unix time by our clock, or by the server's if that is behind, as its stamps then are."""
        try:
            return min(time.time(), parsedate_to_datetime(self.headers["Date"] or "").timestamp())
        except (ValueError, OverflowError):
            return time.time()

    @property
    def cut_short(self) -> bool:
        """Of lines of text. Where only the connection's end marks theirs, digits may be lost."""
        framed = self.headers["Content-Length"] or self.headers["Transfer-Encoding"]
        return not framed and not self.body.endswith(b"\n")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Origin | None":
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port
            host.encode("idna")
        except ValueError:
            return None
        if parts.scheme not in _PORTS or not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            return None
        return cls(parts.scheme, host, port or _PORTS[parts.scheme])

    @property
    def address(self) -> str:
        """The host, with the port unless it is the scheme's own."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"

    def target(self, link: str, base: str = "/") -> str | None:
        """The path and query that `link` names here; None if it leads anywhere else."""
        try:
            url = urljoin(f"{self}{base}", link)
            parts = urlsplit(url)
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            return quote(target, safe="/%?=&$:;,@+!*'()") if Origin.of(url) == self else None
        except ValueError:
            return None


class Connection:
    """Sends requests from one thread to the host of `config.url`, and never to another.

    `credentials` names the keys to use instead of a password inside the url.
    """

    def __init__(self, config: HttpConfig, *, credentials: str, max_bytes: int = 4 << 20) -> None:
        if "@" in config.url:
            raise InputError(f"url must not hold credentials; use {credentials}")
        origin = Origin.of(config.url)
        if origin is None:
            raise InputError(f"url must look like https://host[:port], not {config.url!r}")
        self.origin = origin
        self._tls = _tls_context(config, origin)
        self._fingerprint = _parse_fingerprint(config.fingerprint)
        self._timeout_s = config.timeout_s
        self._max_bytes = max_bytes
        self._moved: dict[str, str] = {}
        self._wire: _Wire | None = None

    def request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """The answer, whatever its status, within `timeout_s`; else `SourceError`."""
        deadline = time.monotonic() + self._timeout_s
        at = self._moved.pop(target, target)
        for _ in range(_REDIRECTS + 1):
            response = self._exchange(method, at, headers, body, deadline)
            location = response.headers["Location"] if 300 < response.status < 309 else None
            if location is None:
                if at != target and response.status < 400 and len(self._moved) < 1024:
                    self._moved[target] = at
                return response
            following = self.origin.target(location, at)
            if following is None:
                raise SourceError(
                    f"{self.origin} redirects to another host, which is not followed "
                    f"({log_only(f'{self.origin} redirects to', location)}); "
                    "if that is the right service, put it in url"
                )
            at = following
        raise SourceError(f"{self.origin} redirects more than {_REDIRECTS} times")

    def close(self) -> None:
        if self._wire is not None:
            self._wire.socket.close()
        self._wire = None

    def _exchange(
        self, method: str, at: str, headers: Mapping[str, str], body: bytes | None, deadline: float
    ) -> Response:
        if method == "POST":
            # It must not be sent twice, so it can't risk a connection that has gone stale.
            self.close()
        try:
            if self._wire is not None:
                try:
                    return self._send(method, at, headers, body, deadline)
                except (ConnectionError, ssl.SSLError):
                    self.close()
            return self._send(method, at, headers, body, deadline)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            raise SourceError(self._explain(error)) from None

    def _send(
        self, method: str, at: str, headers: Mapping[str, str], body: bytes | None, deadline: float
    ) -> Response:
        self._wire = self._wire or _Wire(self._connect(deadline))
        self._wire.deadline = deadline
        exchange = http.client.HTTPConnection(self.origin.host, self.origin.port)
        exchange.default_port = _PORTS[self.origin.scheme]
        exchange.sock = self._wire
        exchange.request(method, at, body, headers)
        with exchange.getresponse() as response:
            content = bytearray()
            while block := response.read(_BLOCK):
                content += block
                if len(content) > self._max_bytes:
                    self.close()
                    raise SourceError(
                        f"an answer of {self.origin} is larger than {self._max_bytes} bytes"
                    )
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
            if response.will_close:
                self.close()
            return Response(response.status, response.headers, bytes(content))

    def _connect(self, deadline: float) -> socket.socket:
        plain = socket.create_connection((self.origin.host, self.origin.port), _left(deadline))
        try:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is None:
                return plain
            plain.settimeout(_left(deadline))
            secure = self._tls.wrap_socket(plain, server_hostname=self.origin.host)
        except OSError:
            plain.close()
            raise
        seen = hashlib.sha256(secure.getpeercert(binary_form=True) or b"").hexdigest()
        if self._fingerprint not in (None, seen):
            secure.close()
            raise SourceError(
                f"the certificate of {self.origin} has the SHA-256 fingerprint {seen}, not the "
                "one in the settings; change fingerprint only if the certificate was replaced"
            )
        return secure

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            return (
                f"the certificate of {self.origin} is not trusted ({error.verify_message}); "
                "set ca_file or fingerprint, or verify_tls = false to go without the check"
            )
        if isinstance(error, TimeoutError):
            return f"{self.origin} gave no answer within {self._timeout_s:g} s (timeout_s)"
        if isinstance(error, ssl.SSLError):
            return f"TLS with {self.origin} failed ({error.reason}); check url's scheme and port"
        if isinstance(error, OSError):
            return f"cannot reach {self.origin}: {error.strerror or type(error).__name__}"
        return f"{self.origin} gave no valid HTTP answer ({type(error).__name__}); check url"


class _Wire(io.RawIOBase):
    """A socket as http.client sees it. A plain timeout would restart with every byte received."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.deadline = 0.0

    def sendall(self, data: bytes) -> None:
        self.socket.settimeout(_left(self.deadline))
        self.socket.sendall(data)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.socket.settimeout(_left(self.deadline))
        return self.socket.recv_into(buffer)

    def close(self) -> None:
        """Does nothing: http.client calls this before the last body has been read."""


def _left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def _parse_fingerprint(text: str | None) -> str | None:
    if text is None:
        return None
    digits = re.sub(r"^sha-?256( fingerprint)?[:=]|[:\s]", "", text.strip().lower())
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise InputError(
            f"fingerprint must be a SHA-256 in 64 hexadecimal digits, not {text!r}; "
            "`openssl x509 -noout -fingerprint -sha256` prints it"
        )
    return digits


def _tls_context(config: HttpConfig, origin: Origin) -> ssl.SSLContext | None:
    given = {
        "ca_file": config.ca_file is not None,
        "fingerprint": config.fingerprint is not None,
        "verify_tls = false": not config.verify_tls,
    }
    chosen = [key for key, is_set in given.items() if is_set]
    if len(chosen) > 1:
        raise InputError(f"{' and '.join(chosen)} exclude each other; keep one")
    if origin.scheme == "http":
        if chosen and config.verify_tls:
            raise InputError(f"{chosen[0]} needs an https url, not {origin}")
        return None
    try:
        return _shared_context(config.verify_tls and config.fingerprint is None, config.ca_file)
    except ssl.SSLError:
        raise InputError(f"ca_file {config.ca_file} holds no PEM certificate") from None
    except OSError as error:
        raise InputError(f"cannot read ca_file {config.ca_file}: {error.strerror}") from None


@functools.cache
def _shared_context(verify: bool, ca_file: str | None) -> ssl.SSLContext:
    """Shared, because each context holds its own copy of the system's certificates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca_file is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(ca_file)
    return context
