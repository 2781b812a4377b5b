"""The settings of an IPMI source."""

from typing import Annotated, Literal

import msgspec

from joulemesh_agent.sources.base import Name, SourceConfig
from joulemesh_proto.errors import InputError
from joulemesh_proto.settings import read_secret

MAX_USERNAME_BYTES = 16
MAX_PASSWORD_BYTES = 20
LAN_KEYS = ("port", "username", "password_file", "password_env", "privilege", "cipher_suite")


class IpmiConfig(SourceConfig, kw_only=True, frozen=True):
    path: str | None = None
    """The kernel's IPMI device. Default: its usual names."""
    host: str | None = None
    port: Annotated[int, msgspec.Meta(ge=1, le=65_535)] | None = None
    username: str | None = None
    password_file: str | None = None
    password_env: str | None = None
    privilege: Literal["user", "operator", "admin"] | None = None
    boundary: Literal["wall", "dc", "whole"] | None = None
    """Default: "wall" for supply inputs, else "whole", since IPMI does not name the side."""
    sensor: Name | Annotated[list[Name], msgspec.Meta(min_length=1)] | None = None
    """Read this sensor, or the sum of these, and not DCMI."""
    tool: Literal["ipmitool", "freeipmi"] | None = None
    sudo: bool = False
    cipher_suite: Annotated[int, msgspec.Meta(ge=1, le=17)] | None = None
    workarounds: tuple[str, ...] = ()
    """FreeIPMI's flags for BMCs that depart from the standard."""

    def __post_init__(self) -> None:
        if problem := self._conflict():
            raise ValueError(problem)

    @property
    def sensor_names(self) -> list[str]:
        return [self.sensor] if isinstance(self.sensor, str) else self.sensor or []

    def read_password(self) -> str:
        password = read_secret("BMC password", self.password_file, self.password_env) or ""
        if not password.isprintable() or len(password.encode()) > MAX_PASSWORD_BYTES:
            raise InputError(
                f"the BMC password in {self.password_file or self.password_env} must be one line "
                f"of at most {MAX_PASSWORD_BYTES} bytes, which is all that IPMI takes"
            )
        return password

    def _conflict(self) -> str | None:
        if self.path is not None and (self.host or self.tool):
            return "path names a device to open directly, so it goes with neither host nor tool"
        if self.sudo and (self.host or not self.tool):
            return 'sudo is for the local BMC: give tool = "ipmitool" or "freeipmi", and no host'
        if self.cipher_suite and not self.tool:
            return "cipher_suite goes with tool; without one, suites 17 and 3 are tried in turn"
        if self.workarounds and self.tool != "freeipmi":
            return 'workarounds goes with tool = "freeipmi"'
        if len(set(self.sensor_names)) < len(self.sensor_names):
            return "sensor names one sensor twice, which would count it twice"
        if self.host is None:
            given = [key for key in LAN_KEYS if getattr(self, key) is not None]
            return f"{given[0]} is for a BMC on the network; give its host too" if given else None
        # FreeIPMI would take brackets and commas for a list of hosts.
        plain = all(letter.isalnum() or letter in ".-_:%" for letter in self.host)
        if not self.host or not plain or self.host.count(":") == 1:
            return "host must be a bare name or address; port and username have their own keys"
        if self.username is None or len(self.username.encode()) > MAX_USERNAME_BYTES:
            return f"host needs a username, of at most {MAX_USERNAME_BYTES} bytes"
        if (self.password_file is None) == (self.password_env is None):
            return "host needs one of password_file and password_env"
        return None
