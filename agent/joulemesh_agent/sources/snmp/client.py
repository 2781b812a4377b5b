"""Gets and walks the objects of one SNMP agent, on one blocking socket."""

import socket
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.snmp.config import Oid, SnmpConfig, dotted

if TYPE_CHECKING:
    from joulemesh_agent.sources.snmp.security import Community, User

Value = int | str | None
"""None for an object that is missing, or is neither a whole number nor text."""

_END: Oid = ()
_ALWAYS_FITS = 12
"""So many OIDs fit in the 484 bytes that every agent must take."""
_MOST_ROWS = 20_000
_ENGINE_KEPT_S = 30.0
# Shares of timeout_s. Giving up before it is over lets our explanation reach the user.
_RESEND_AT, _GIVE_UP_AT = 0.3, 0.8
# Threads that first import a package at different modules can each get a half-made one.
_LOADING = threading.Lock()


class _SilenceError(SourceError):
    pass


class Client:
    def __init__(self, config: SnmpConfig) -> None:
        self.address = config.address
        self._config = config
        self._secrets = config.secrets()
        self._batch = config.max_oids
        self._unanswered: set[str] = set()
        """The kinds of request whose last large one got no answer."""
        self._socket: socket.socket | None = None
        self._security: Community | User | None = None
        self._kept_until = 0.0
        self._unsent: list[bytes] = []

    def get(self, oids: Iterable[Oid]) -> dict[Oid, Value]:
        wanted = [*dict.fromkeys(oids)]
        rows = self._each("GetRequestPDU", wanted)
        if [oid for oid, _ in rows] != wanted:
            raise SourceError(f"{self.address} answered with other OIDs than were asked for")
        return dict(rows)

    def present(self, columns: Sequence[Oid]) -> set[Oid]:
        """The columns that have a row."""
        rows = self._each("GetNextRequestPDU", columns)
        return {c for c, (oid, _) in zip(columns, rows, strict=True) if oid[: len(c)] == c}

    def walk(self, column: Oid) -> dict[Oid, Value]:
        """The values of a column, by the indices of its rows."""
        found: dict[Oid, Value] = {}
        last = column
        while len(found) < _MOST_ROWS:
            for oid, value in self._ask("GetBulkRequestPDU", [last]):
                if oid[: len(column)] != column:
                    return found
                if oid <= last:
                    raise SourceError(f"{self.address} lists {dotted(column)} out of order")
                found[oid[len(column) :]], last = value, oid
        raise SourceError(f"{self.address} lists {dotted(column)} without end")

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _each(self, kind: str, oids: Sequence[Oid]) -> list[tuple[Oid, Value]]:
        rows: list[tuple[Oid, Value]] = []
        while asked := oids[len(rows) : len(rows) + self._batch]:
            answered = self._ask(kind, asked)
            if answered and len(answered) != len(asked):
                raise SourceError(f"{self.address} answered only some OIDs; lower max_oids")
            rows += answered
        return rows

    def _ask(self, kind: str, oids: Sequence[Oid]) -> list[tuple[Oid, Value]]:
        """Some agents drop a large request without a word. A small one tells that from an outage."""
        size = self._batch if kind == "GetBulkRequestPDU" else len(oids)
        if size <= _ALWAYS_FITS:
            return self._request(kind, oids, size)
        if kind in self._unanswered:
            self._request("GetRequestPDU", oids[:1], 1)
        try:
            rows = self._request(kind, oids, size)
        except _SilenceError:
            if kind in self._unanswered:
                self._batch = size // 2
            self._unanswered ^= {kind}
            raise
        self._unanswered.discard(kind)
        return rows

    def _request(self, kind: str, oids: Sequence[Oid], size: int) -> list[tuple[Oid, Value]]:
        """No rows: the answer would be too big, so ask again with the smaller batch."""
        security = self._security or self._secure()
        from pysnmp.proto.api import v2c

        pdu, bulk = getattr(v2c, kind)(), kind == "GetBulkRequestPDU"
        (v2c.apiBulkPDU if bulk else v2c.apiPDU).set_defaults(pdu)
        if bulk:
            v2c.apiBulkPDU.set_max_repetitions(pdu, size)
        v2c.apiPDU.set_varbinds(pdu, [(oid, v2c.null) for oid in oids])
        response = self._exchange(security, pdu)
        status = v2c.apiPDU.get_error_status(response).prettyPrint()
        if status == "tooBig" and size > 1:
            self._batch = size // 2
            return []
        at = int(v2c.apiPDU.get_error_index(response, muteErrors=True)) - 1
        if status == "noSuchName" and 0 <= at < len(oids):
            # A proxy for a v1 agent fails the whole request for one object, or the MIB's end.
            missing = oids[at] if kind == "GetRequestPDU" else _END, None
            if not (others := [*oids[:at], *oids[at + 1 :]]):
                return [missing]
            found = self._request(kind, others, len(others))
            return found and [*found[:at], missing, *found[at:]]
        if status in ("authorizationError", "noAccess"):
            raise SourceError(
                f"{self.address} denies access; give the login read access on the device, "
                "and for v3 the auth and privacy passwords that it requires"
            )
        rows = v2c.apiPDU.get_varbinds(response)
        if status != "noError" or not rows:
            seen = f"the error {status}" if rows else "no values"
            raise SourceError(f"{self.address} answered with {seen} for {dotted(oids[0])}")
        return [
            (_END if isinstance(value, v2c.EndOfMibView) else tuple(oid), _plain(value))
            for oid, value in rows
        ]

    def _exchange(self, security: "Community | User", pdu: Any) -> Any:
        self._unsent.clear()
        try:
            security.request(pdu)
            return self._await(security)
        except (OSError, SourceError) as error:
            # The name may come to mean another address, and the address another v3 engine.
            self.close()
            if time.monotonic() >= self._kept_until:
                self._security = None
            if isinstance(error, SourceError):
                raise
            raise SourceError(
                f"cannot reach {self.address}: {error.strerror or error}; "
                "check host and port, and that SNMP is switched on there"
            ) from None

    def _await(self, security: "Community | User") -> Any:
        link = self._socket or self._connect()
        began, timeout_s = time.monotonic(), self._config.timeout_s
        resend_at, give_up_at = began + _RESEND_AT * timeout_s, began + _GIVE_UP_AT * timeout_s
        sent, garbled = b"", False
        while (now := time.monotonic()) < give_up_at:
            if self._unsent:
                link.send(sent := self._unsent.pop())
            elif now >= resend_at:
                link.send(sent)
                resend_at = give_up_at
            link.settimeout(max(resend_at - now, 0.001))
            try:
                datagram = link.recv(65_535)
            except TimeoutError:
                continue
            try:
                response = security.answer(datagram)
            except SourceError:
                raise
            except Exception:
                # A decoder fails in many ways, and may quote the message with its community.
                garbled = True
                continue
            if response is not None:
                self._kept_until = 0.0
                return response
        if garbled:
            raise SourceError(f"what {self.address} answers is not valid SNMP; check host and port")
        raise _SilenceError(f"no answer from {self.address} in time; {security.silence}")

    def _secure(self) -> "Community | User":
        community, send = self._secrets.community, self._unsent.append
        with _LOADING:
            from joulemesh_agent.sources.snmp.security import Community, User

            self._security = (
                Community(community, send) if community else User(self._config, self._secrets, send)
            )
        # A v3 engine takes a tenth of a second to make, too much for every try of a dead host.
        self._kept_until = time.monotonic() + _ENGINE_KEPT_S
        return self._security

    def _connect(self) -> socket.socket:
        try:
            found = socket.getaddrinfo(self._config.host, self._config.port, type=socket.SOCK_DGRAM)
        except UnicodeError:
            raise OSError("not a valid host name") from None
        # UDP cannot tell which address works, and agents listen on IPv4 far more often.
        family, kind, _, _, address = min(found, key=lambda it: it[0] != socket.AF_INET)
        link = self._socket = socket.socket(family, kind)
        link.connect(address)
        return link


def _plain(value: Any) -> Value:
    from pyasn1.type import univ
    from pysnmp.proto.api import v2c

    if isinstance(value, univ.Integer):
        return int(value)
    if value.tagSet == v2c.OctetString.tagSet:
        return bytes(value).decode("latin-1").rstrip("\0 ")  # Text, or a BITS value's octets.
    return None
