"""Who a caller is and what it may do, whatever the transport, and whether a listener may start."""

import hmac
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from joulemesh_collector.service.auth.followed import Followed
from joulemesh_collector.service.auth.identities import Entry, Role, digest, read_identities
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_proto import nodeset, transport
from joulemesh_proto.errors import InputError, JoulemeshError

Action = Literal["read", "mark", "import", "dismiss", "stream"]

_RIGHTS: dict[Action, tuple[str, tuple[Role, ...]]] = {
    "read": ("read runs", ("viewer", "operator")),
    "mark": ("mark runs", ("operator",)),
    "import": ("import runs", ("operator",)),
    "dismiss": ("dismiss agents", ("operator",)),
    "stream": ("stream a node's readings", ("agent",)),
}
"""Each action in words, and the roles that it is open to."""
_INDEX_DIGITS = 16


class UnauthenticatedError(JoulemeshError):
    """The caller is nobody known: HTTP's 401."""


class DeniedError(JoulemeshError):
    """The caller is known, but may not do that: HTTP's 403."""


@dataclass(frozen=True)
class Identity:
    name: str
    role: Role | None
    """None: the collector asks for no credentials."""
    devices: frozenset[str] | None = None
    """What it may write. None: any device."""
    nodes: frozenset[str] | None = None
    """The agent names that it may use. None: any."""

    def may(self, action: Action) -> bool:
        return self.role is None or self.role in _RIGHTS[action][1]

    def require(self, action: Action) -> None:
        if not self.may(action):
            words = f"{_RIGHTS[action][0]}; that takes {who_may(action)}"
            raise DeniedError(f"{self.name!r} has the role {self.role}, which may not {words}")


ANYBODY = Identity("anybody", None)


class Directory:
    """The identities of one reading of their file."""

    def __init__(self, entries: list[Entry]) -> None:
        self._known: dict[tuple[str, str], tuple[str, Identity]] = {}
        self._named: dict[str, Identity] = {}
        for entry in entries:
            identity = _identity(entry)
            hashes = [("token", each) for each in entry.token_sha256]
            hashes += [("certificate", each) for each in entry.certificate_sha256]
            for kind, each in hashes:
                known = self._known.setdefault((kind, each[:_INDEX_DIGITS]), (each, identity))
                if known[1] is not identity:
                    raise InputError(f"{known[1].name!r} and {entry.name!r} have the same {kind}")
            name = entry.common_name
            if name and self._named.setdefault(name, identity) is not identity:
                raise InputError(f"two identities have the common name {name!r}")

    def identify(self, authorization: str | None, certificate: bytes | None) -> Identity:
        if authorization:
            scheme, _, token = authorization.strip().partition(" ")
            found = self._find("token", token.strip().encode(errors="replace"))
            if found and scheme.lower() == "bearer":
                return found
            raise UnauthenticatedError("the token is unknown or revoked")
        if certificate:
            if found := self._find("certificate", certificate):
                return found
            if self._named and (found := self._named.get(_common_name(certificate))):
                return found
            raise UnauthenticatedError("the client certificate is unknown or revoked")
        raise UnauthenticatedError("it needs a token, and none was given")

    def _find(self, kind: str, secret: bytes) -> Identity | None:
        # The index is of the hash, so its timing tells nothing that leads to a token.
        given = digest(secret)
        expected, identity = self._known.get((kind, given[:_INDEX_DIGITS]), ("", None))
        return identity if hmac.compare_digest(given, expected) else None


class Access:
    """Follows the file of identities as it changes. Without one, everybody is `ANYBODY`."""

    def __init__(self, config: CollectorConfig) -> None:
        file = config.identities_path
        self._followed = Followed("identities", [file], lambda: _load(Path(file))) if file else None
        self.required = bool(file)

    def goes_by_user(self, address: str) -> bool:
        """Whether callers of that listener are told apart as this machine's users."""
        return not self.required and transport.is_loopback(transport.split_address(address)[0])

    def identify(self, authorization: str | None, certificate: bytes | None = None) -> Identity:
        """From an Authorization header, or else the DER of a certificate that TLS has verified."""
        directory = self.current()
        return ANYBODY if directory is None else directory.identify(authorization, certificate)

    def current(self) -> Directory | None:
        """A new object whenever the file has changed."""
        return self._followed.current() if self._followed else None


def who_may(action: Action) -> str:
    return " or ".join(f"{'a' if role == 'viewer' else 'an'} {role}" for role in _RIGHTS[action][1])


def check_listener(address: str, config: CollectorConfig) -> None:
    remedy = (
        "make keys with `joulemesh keys init` and give --credentials, or on a network that you"
        " trust, add --insecure"
    )
    tls, auth = config.tls is not None, config.identities_path is not None
    transport.check_exposure(address, remedy, tls=tls, auth=auth, insecure=config.insecure)


def _load(path: Path) -> Directory:
    entries = read_identities(path)
    try:
        return Directory(entries)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _identity(entry: Entry) -> Identity:
    if entry.role != "agent" and (entry.devices, entry.nodes) != (None, None):
        raise InputError(f"{entry.name!r} is no agent, so it cannot be tied to devices or nodes")
    devices = None if entry.devices is None else frozenset(nodeset.expand(entry.devices))
    own = None if devices is None else frozenset([entry.name])
    nodes = own if entry.nodes is None else frozenset(nodeset.expand(entry.nodes))
    return Identity(entry.name, entry.role, devices, nodes)


def _common_name(der: bytes) -> str:
    from cryptography import x509

    try:
        subject = x509.load_der_x509_certificate(der).subject
    except ValueError:
        return ""
    names = subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if len(names) == 1 else ""
