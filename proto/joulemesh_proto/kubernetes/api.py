"""Calls to the Kubernetes API server with a service account's token."""

import http.client
import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

import msgspec

from joulemesh_proto import transport
from joulemesh_proto.errors import InputError, JoulemeshError

T = TypeVar("T")

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
Namespace = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9-]{1,63}\Z")]

_TIMEOUT_S = 10.0
_ANSWER_BYTES = 64 << 20
_SKEW_S = 3.0
"""The Date header has whole seconds, so a smaller difference says nothing."""


class ApiError(JoulemeshError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status
        """0 where no answer came."""


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class Api:
    """Each call has its own connection, so any thread may make one."""

    def __init__(self, api: str | None, token_file: str, ca_file: str) -> None:
        self._host, self._port = _address(api)
        self.url = f"https://{transport.join_address(self._host, self._port)}"
        self._token_file = Path(token_file).expanduser()
        self._skew_s = 0.0
        try:
            self._token()
            self._tls = ssl.create_default_context(cafile=Path(ca_file).expanduser())
        except ApiError as error:
            raise InputError(str(error)) from None
        except OSError as error:
            raise InputError(f"cannot use ca_file {ca_file}: {error.strerror}") from None

    def now_s(self) -> float:
        """Unix time as the API server has it."""
        return time.time() + self._skew_s

    def call(self, method: str, path: str, into: type[T], body: object = None) -> T:
        """A PATCH is a merge patch."""
        with self.opened(self.connection(_TIMEOUT_S), method, path, body) as response:
            return msgspec.json.decode(response.read(_ANSWER_BYTES), type=into)

    def connection(self, timeout_s: float) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(
            self._host, self._port, context=self._tls, timeout=timeout_s
        )

    @contextmanager
    def opened(
        self, connection: http.client.HTTPSConnection, method: str, path: str, body: object = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Whatever goes wrong, also while the answer is read, becomes an `ApiError`."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token()}", "Content-Type": kind}
        try:
            data = None if body is None else msgspec.json.encode(body)
            connection.request(method, path, data, headers | {"User-Agent": "joulemesh"})
            response = connection.getresponse()
            self._note_date(response.headers["Date"])
            if response.status >= 300:
                raise self.refusal(response.status, response.read(1 << 16))
            yield response
        except msgspec.DecodeError as error:
            raise ApiError(f"{self.url} does not answer as Kubernetes does: {error}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ApiError(f"no answer from the Kubernetes API at {self.url}: {error}") from None
        finally:
            connection.close()

    def refusal(self, status: int, body: bytes) -> ApiError:
        said = "no reason given"
        with suppress(msgspec.DecodeError, ValueError):
            said = " ".join(msgspec.json.decode(body, type=Status).message.split())[:400] or said
        advice = {401: "; check token_file", 403: "; grant it to the service account"}
        return ApiError(f"{self.url} answers {status}: {said}{advice.get(status, '')}", status)

    def _token(self) -> str:
        """Read each time, since the kubelet replaces it within the hour."""
        try:
            token = self._token_file.read_text(errors="replace").strip()
        except OSError as error:
            raise ApiError(f"cannot read token_file {self._token_file}: {error.strerror}") from None
        if not re.fullmatch(r"[!-~]+", token):
            raise ApiError(f"token_file {self._token_file} must hold one word of ASCII characters")
        return token

    def _note_date(self, header: str | None) -> None:
        with suppress(ValueError, OverflowError):
            skew_s = parsedate_to_datetime(header or "").timestamp() + 0.5 - time.time()
            self._skew_s = skew_s if abs(skew_s) > _SKEW_S else 0.0


def _address(api: str | None) -> tuple[str, int]:
    if api is None:
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{name}", "") for name in ("HOST", "PORT"))
        if not (host and port.isdecimal()):
            raise InputError(
                "this is not a pod, so name the API server with api = https://HOST:PORT"
            )
        return host, int(port)
    with suppress(ValueError):
        url = urlsplit(api)
        if url.scheme == "https" and url.hostname and "@" not in api and not url.path.strip("/"):
            return url.hostname, url.port or 443
    raise InputError("api must look like https://HOST:PORT")
