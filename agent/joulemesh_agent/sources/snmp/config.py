"""The keys of an SNMP `[[source]]`, and the checks between them."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from joulemesh_agent.sources.base import Name, Roles, SourceConfig
from joulemesh_agent.sources.outlets import Outlets
from joulemesh_proto import settings
from joulemesh_proto.errors import InputError

Oid = tuple[int, ...]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
AuthProtocol = Literal["md5", "sha", "sha224", "sha256", "sha384", "sha512"]
PrivacyProtocol = Literal["des", "3des", "aes", "aes192", "aes256", "aes192c", "aes256c"]

_PORT = 161
_SHORTEST_PASSWORD = 8
_PLACEHOLDER = "{outlet}"


@dataclass(frozen=True)
class Secrets:
    community: bytes | None = field(repr=False)
    auth: bytes | None = field(repr=False)
    privacy: bytes | None = field(repr=False)


class SnmpConfig(SourceConfig, kw_only=True, frozen=True):
    host: Name
    port: Annotated[int, msgspec.Meta(ge=1, le=65_535)] = _PORT
    community_file: str | None = None
    community_env: str | None = None
    username: Annotated[str, msgspec.Meta(min_length=1, max_length=32)] | None = None
    auth_protocol: AuthProtocol = "sha"
    auth_password_file: str | None = None
    auth_password_env: str | None = None
    privacy_protocol: PrivacyProtocol = "aes"
    privacy_password_file: str | None = None
    privacy_password_env: str | None = None
    context: Annotated[str, msgspec.Meta(max_length=32)] = ""
    max_oids: Annotated[int, msgspec.Meta(ge=1, le=512)] = 50
    outlets: Outlets | None = None
    roles: Roles = {}  # noqa: RUF012
    meter: Literal["pdu", "own"] | None = None
    """Whether the host is a PDU, whose feeds add up with other PDUs', or the device itself."""
    boundary: Literal["wall", "whole", "dc"] | None = None
    power_oid: str | tuple[str, ...] = ()
    power_scale: Positive | None = None
    energy_oid: str | tuple[str, ...] = ()
    energy_scale: Positive | None = None
    energy_wrap: Positive | None = None

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORT else f"{host}:{self.port}"

    def check(self) -> None:
        if not re.fullmatch(r"[\w.-]+|[\w.]*:[\w.]*:[\w:.%-]*", self.host):
            raise InputError("host must be a bare name or address; a port goes in port")
        if self.meter == "own" and self.outlets:
            raise InputError('outlets are a PDU\'s; remove meter = "own"')
        if self.meter == "pdu" and not (self.outlets or self.device):
            raise InputError("a PDU needs outlets, or device for its total")
        for key, needed in (
            ("power_oid", "power_scale"),
            ("power_scale", "power_oid"),
            ("energy_oid", "power_oid"),
            ("energy_oid", "energy_scale"),
            ("energy_scale", "energy_oid"),
            ("energy_wrap", "energy_oid"),
        ):
            if getattr(self, key) and not getattr(self, needed):
                unit = "; a scale is the watts or joules of one count" * needed.endswith("scale")
                raise InputError(f"{key} needs {needed}{unit}")
        if not self.power_oid:
            return
        if not (self.outlets or self.meter):
            raise InputError(
                'power_oid needs outlets, or meter = "pdu" for a PDU\'s total, '
                'or meter = "own" for a sensor in the device itself'
            )
        outlets = [str(each) for plugged in (self.outlets or {}).values() for each in plugged]
        for key in ("power_oid", "energy_oid"):
            oids = [oid for outlet in outlets or [""] for oid in self.oids(key, outlet)]
            if len(set(oids)) < len(oids):
                raise InputError(f"{key}: an OID comes twice, so it would count twice")

    def oids(self, key: str, outlet: str = "") -> list[Oid]:
        """The OIDs under `key`. An outlet takes the place of {outlet}, or goes at the end."""
        given: str | tuple[str, ...] = getattr(self, key)
        oids = []
        for text in [given] if isinstance(given, str) and given else given:
            if outlet:
                pattern = text if _PLACEHOLDER in text else f"{text}.{_PLACEHOLDER}"
                text = pattern.replace(_PLACEHOLDER, outlet)
            if not re.fullmatch(r"\.?[01]\.[1-3]?[0-9](\.[0-9]{1,10}){1,126}", text):
                raise InputError(f"{key}: {text!r} is not a numeric OID such as 1.3.6.1.4.1.9.1.0")
            oids.append(parse_oid(text))
        return oids

    def secrets(self) -> Secrets:
        secrets = Secrets(*map(self._secret, ("community", "auth_password", "privacy_password")))
        if (secrets.community is None) == (self.username is None):
            raise InputError(
                "set either community_file or community_env for SNMP v2c, or username for v3"
            )
        if self.username is None and (secrets.auth or secrets.privacy or self.context):
            raise InputError("passwords and context belong to SNMP v3, which needs username")
        if secrets.privacy and not secrets.auth:
            raise InputError("privacy needs auth_password_file or auth_password_env too")
        if any(len(word) < _SHORTEST_PASSWORD for word in (secrets.auth, secrets.privacy) if word):
            raise InputError(f"an SNMP v3 password has at least {_SHORTEST_PASSWORD} characters")
        return secrets

    def _secret(self, key: str) -> bytes | None:
        file, variable = getattr(self, f"{key}_file"), getattr(self, f"{key}_env")
        if file is not None and variable is not None:
            raise InputError(f"{key}_file and {key}_env exclude each other; keep one")
        what = key.replace("_", " ")
        secret = settings.read_secret(what, file, variable)
        if secret == "":
            raise InputError(f"the {what} in {file or variable} is empty")
        return None if secret is None else secret.encode(errors="surrogateescape")


def parse_oid(text: str) -> Oid:
    return tuple(int(arc) for arc in text.strip(".").split("."))


def dotted(oid: Oid) -> str:
    return ".".join(map(str, oid))
