"""Gets Redfish documents on one login session, and spares a busy or refusing service."""

import contextlib
import re
import time
from collections.abc import Collection
from urllib.parse import urlsplit

import msgspec

from joulemesh_agent.sources.backoff import Backoff
from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.http import LOGIN_KEYS, Connection, Response
from joulemesh_agent.sources.local_log import log_only
from joulemesh_agent.sources.planned import NoMeterError
from joulemesh_agent.sources.redfish.config import RedfishConfig
from joulemesh_agent.sources.redfish.values import Document, text
from joulemesh_proto.errors import InputError

ROOT = "/redfish/v1/"
_SESSIONS = "/redfish/v1/SessionService/Sessions"
_HEADERS = {"Accept": "application/json", "OData-Version": "4.0"}
_LONGEST_RETRY_AFTER_S = 600
_PROPERTIES = msgspec.json.Decoder(dict[str, msgspec.Raw])


class DocumentError(NoMeterError):
    """The service answers, but this document is unusable."""


class GoneError(DocumentError):
    """There is no such document."""


class Client:
    def __init__(self, config: RedfishConfig) -> None:
        self._config = config
        self._connection = Connection(config, credentials=LOGIN_KEYS)
        self.origin = self._connection.origin
        self.now_s = time.time()
        """Of the last document, for the age of its stamps."""
        self._password = config.read_password()
        self._basic = config.auth == "basic"
        self._headers: dict[str, str] | None = None
        self._session: str | None = None
        self._busy = Backoff(1, 30)
        self._failed_login = Backoff(5, 120)
        # BMCs lock an account after as few as three bad logins within some minutes.
        self._refused = Backoff(300, 3600)

    def get(self, path: str, keys: Collection[str]) -> Document:
        """The properties `keys` of a document. The others, often most of it, are not decoded."""
        self._busy.check()
        response = self._authorized_get(path)
        if response.status == 200:
            self._busy.reset()
            self._refused.reset()
            self.now_s = response.now_s()
            if (document := _decode(response.body, keys)) is None:
                raise DocumentError(f"{self.origin}{path} is no JSON object")
            return document
        kind = GoneError if response.status in (404, 410) else DocumentError
        advice = f"; it needs an account that may read it ({LOGIN_KEYS})"
        raise kind(
            f"{self.origin}{path} answers {self._status(response)}"
            + (advice if response.status == 403 else "")
        )

    def close(self) -> None:
        self._log_out()
        self._connection.close()

    def _authorized_get(self, path: str) -> Response:
        may_have_expired = self._headers is not None and not self._basic
        self._headers = self._headers or self._log_in()
        response = self._send("GET", path, self._headers)
        if response.status != 401:
            return response
        if not may_have_expired:
            raise self._refusal(response)
        self._log_out()
        return self._authorized_get(path)

    def _send(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None = None
    ) -> Response:
        response = self._connection.request(method, path, headers, body)
        if response.status not in (429, 503):
            return response
        # Retry-After may also be a date, which means little on a BMC's clock.
        asked = re.fullmatch(r"[0-9]{1,9}", response.headers.get("Retry-After", "").strip())
        raise self._busy.start(
            f"{self.origin} is busy: it answers {self._status(response)}",
            min(int(asked[0]), _LONGEST_RETRY_AFTER_S) if asked else None,
        )

    def _log_in(self) -> dict[str, str]:
        if self._config.username is None:
            return _HEADERS
        with contextlib.suppress(InputError):
            if (password := self._config.read_password()) != self._password:
                self._password = password
                self._refused.reset()
        self._refused.check()
        if not self._basic and (token := self._open_session()):
            return {**_HEADERS, "X-Auth-Token": token}
        self._basic = True
        return _HEADERS | self._config.basic_auth(self._password)

    def _open_session(self) -> str | None:
        """The token of a new session; None if the service has no sessions."""
        self._failed_login.check()
        link = _lenient(self._send("GET", ROOT, _HEADERS), "Links", "Sessions", "@odata.id")
        sessions = (link and self.origin.target(link)) or _SESSIONS
        body = msgspec.json.encode({"UserName": self._config.username, "Password": self._password})
        headers = {**_HEADERS, "Content-Type": "application/json"}
        try:
            response = self._send("POST", sessions, headers, body)
        except SourceError as error:
            if self._busy.reason == str(error):
                raise
            # A login whose answer was lost may still hold one of the BMC's few sessions.
            raise self._failed_login.start(str(error)) from None
        token = response.headers.get("X-Auth-Token", "").strip()
        if response.status in (404, 405, 501) or (response.status < 300 and not token):
            return None
        if response.status in (400, 401, 403):
            raise self._refusal(response)
        if response.status >= 300 or not re.fullmatch(r"[ -~]+", token):
            raise self._failed_login.start(
                f"{self.origin} answers the login with {self._status(response)} and no token; "
                'try auth = "basic"'
            )
        self._failed_login.reset()
        # Only the path is kept: a BMC may give its own idea of its host name here.
        with contextlib.suppress(ValueError):
            own = urlsplit(response.headers["Location"] or _lenient(response, "@odata.id")).path
            self._session = self.origin.target(own) if own else None
        return token

    def _refusal(self, response: Response) -> SourceError:
        self._log_out()
        if self._config.username is None:
            return SourceError(f"{self.origin} needs a login; set {LOGIN_KEYS}")
        return self._refused.start(
            f"{self.origin} refuses the login with "
            f"{self._status(response)}; check username and password. So as not to lock the "
            "account, the next try waits some minutes, or until password_file changes"
        )

    def _status(self, response: Response) -> str:
        said = _lenient(response, "error", "@Message.ExtendedInfo", "0", "Message")
        said = said or _lenient(response, "error", "message")
        return f"HTTP {response.status}" + (said and f" ({log_only(f'{self.origin} said', said)})")

    def _log_out(self) -> None:
        session, headers = self._session, self._headers
        self._session = self._headers = None
        if session is not None and headers is not None:
            with contextlib.suppress(SourceError):
                self._connection.request("DELETE", session, headers)


def _decode(body: bytes, keys: Collection[str]) -> Document | None:
    try:
        properties = _PROPERTIES.decode(body.removeprefix(b"\xef\xbb\xbf"))
        return {key: msgspec.json.decode(properties[key]) for key in keys if key in properties}
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _lenient(response: Response, *pointer: str) -> str:
    """The text at `pointer` in a body that may be anything."""
    return text(_decode(response.body, pointer[:1]), *pointer)
