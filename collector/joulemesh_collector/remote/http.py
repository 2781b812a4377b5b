"""The collector's one HTTP client, for Prometheus, InfluxDB and ClickHouse.

It follows no redirect and uses no proxy, so a credential goes only to the host that it is for.
"""

import base64
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from typing import Literal, NamedTuple, Self
from urllib.parse import urlencode, urlsplit

from joulemesh_proto import __version__, limits
from joulemesh_proto.errors import InputError, JoulemeshError

_CONNECT_S = 5.0
_LONGEST_WAIT_S = 3600.0
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_PLAIN = re.compile(r"[!-~]+")
"""Printable ASCII with no spaces, which cannot break out of a request's line or header."""

Scheme = Literal["Basic", "Bearer", "Token"]


class UnavailableError(JoulemeshError):
    """The server takes or gives nothing now."""

    def __init__(self, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.wait_s = wait_s
        """How long it asked to be left alone."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    """Holds no secret, so messages may show it."""
    scheme: Scheme = "Bearer"
    token: str | None = field(default=None, repr=False)
    """For `Basic`, USER:PASSWORD."""
    ca_file: str | None = None

    @classmethod
    def checked(
        cls, server: str, url: str, scheme: Scheme, token: str | None, ca_file: str | None = None
    ) -> Self:
        """As a user gave it. The URL is never shown until it is known to hold no password or key."""
        if re.search(r"[@?#]", url):
            raise InputError(
                f"{server}'s URL takes no user, password or parameters; give the token in a file or"
                " the environment"
            )
        try:
            parts = urlsplit(url)
            host = parts.hostname if parts.port != 0 and parts.scheme in ("http", "https") else None
        except ValueError:
            host = None
        if not host or not _PLAIN.fullmatch(url):
            raise InputError(f"{server}'s URL is not valid; it needs a scheme and HOST:PORT")
        token = (token or "").strip() or None
        if token and not (token.isprintable() if scheme == "Basic" else _PLAIN.fullmatch(token)):
            raise InputError(f"{server}'s token has spaces or odd characters; give it alone")
        if token and parts.scheme == "http" and not _LOOPBACK.fullmatch(host):
            raise InputError(
                f"{server}'s token would go to {host} unencrypted; use TLS or a tunnel, or give no"
                " token"
            )
        return cls(url.rstrip("/"), scheme, token, ca_file)

    @property
    def credential(self) -> str:
        """As it is sent."""
        token = self.token or ""
        if self.scheme != "Basic":
            return token
        return base64.b64encode(token.encode(errors="surrogateescape")).decode()

    def without_secrets(self, text: str) -> str:
        """A proxy may repeat a request's headers in its answer."""
        password = (self.token or "").partition(":")[2] if self.scheme == "Basic" else ""
        for secret in filter(None, (self.credential, password)):
            text = text.replace(secret, "(secret)")
        return text

    def quoted(self, text: str) -> str:
        """A server's words, fit for a message. InfluxDB's count of dropped points comes last."""
        text = " ".join(self.without_secrets(text).split())
        return text if len(text) <= 300 else f"{text[:240]} ... {text[-50:]}"


class Answer(NamedTuple):
    status: int
    body: bytes
    wait_s: float | None
    """How long the server asked to be left alone."""

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class Client:
    """Keeps one connection open. Every request must be one that may be repeated without harm."""

    def __init__(
        self, endpoint: Endpoint, timeout_s: float, most_bytes: float = limits.FILE_BYTES
    ) -> None:
        # It is slow to import, and most commands ask no server.
        from urllib3.connection import HTTPConnection, HTTPSConnection

        self.endpoint, self._timeout_s, self._most_bytes = endpoint, timeout_s, most_bytes
        parts = urlsplit(endpoint.url)
        self._prefix, host = parts.path, parts.hostname or ""
        self._headers = {"User-Agent": f"joulemesh/{__version__}"}
        if endpoint.token:
            self._headers["Authorization"] = f"{endpoint.scheme} {endpoint.credential}"
        self._connection: HTTPConnection
        if parts.scheme == "http":
            self._connection = HTTPConnection(host, parts.port or 80)
            return
        try:
            context = ssl.create_default_context(cafile=endpoint.ca_file)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use the ca_file {endpoint.ca_file}: {error}") from None
        self._connection = HTTPSConnection(host, parts.port or 443, ssl_context=context)

    def close(self) -> None:
        self._connection.close()

    def ask(
        self,
        path: str,
        parameters: Mapping[str, object],
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Answer:
        """A POST if there is a body. Any status is an answer; none is an `UnavailableError`."""
        from urllib3.exceptions import HTTPError

        target = f"{self._prefix}{path}?{urlencode(parameters)}"
        while True:
            kept_open = not self._connection.is_closed
            try:
                return self._exchange(target, body, {**self._headers, **(headers or {})})
            except (OSError, UnicodeError, HTTPError, HTTPException) as error:
                self.close()
                cause = error.__cause__ if isinstance(error, HTTPError) else error
                # Servers close idle connections within seconds.
                if not kept_open or isinstance(cause, TimeoutError):
                    message = f"{self.endpoint.url} cannot be reached ({self._why(cause)})"
                    raise UnavailableError(message) from None

    def _exchange(self, target: str, body: bytes | None, headers: Mapping[str, str]) -> Answer:
        connection = self._connection
        if connection.is_closed:
            connection.timeout = _CONNECT_S
            connection.connect()
        connection.timeout = self._timeout_s
        method = "GET" if body is None else "POST"
        connection.request(method, target, body, headers, preload_content=False)
        response, pieces, size = connection.getresponse(), [], 0
        while piece := response.read(1 << 20):
            pieces.append(piece)
            if (size := size + len(piece)) > self._most_bytes:
                self.close()
                raise UnavailableError(
                    f"{self.endpoint.url} answered with more than {self._most_bytes / 2**30:g} GiB"
                )
        if response.status >= 300:
            # The server may have left the request's body unread.
            self.close()
        wait_s = _wait_s(response.headers.get("Retry-After", "").strip())
        return Answer(response.status, b"".join(pieces), wait_s)

    def _why(self, cause: BaseException | None) -> str:
        if isinstance(cause, ssl.SSLCertVerificationError):
            where = "ca_file" if self.endpoint.ca_file else "ca_file or SSL_CERT_FILE"
            return (
                f"certificate verify failed: {cause.verify_message}; name its authority in {where}"
            )
        if isinstance(cause, TimeoutError):
            return f"timed out after {self._connection.timeout:g} s"
        return getattr(cause, "strerror", None) or "its answer is cut off, or no HTTP"


def _wait_s(retry_after: str) -> float | None:
    """Retry-After is a number of seconds or a date."""
    try:
        date = parsedate_tz(retry_after)
        wait_s = mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return None
    return min(wait_s, _LONGEST_WAIT_S) if wait_s > 0 else None
