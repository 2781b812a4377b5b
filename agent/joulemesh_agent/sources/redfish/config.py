"""The keys of a Redfish `[[source]]`, and the checks between them."""

from typing import Literal

from joulemesh_agent.sources.base import Name, Roles
from joulemesh_agent.sources.http import HttpConfig
from joulemesh_agent.sources.outlets import Outlets
from joulemesh_proto import settings
from joulemesh_proto.channels import BOUNDARIES, WHOLE_BOUNDARIES
from joulemesh_proto.errors import InputError


class RedfishConfig(HttpConfig, kw_only=True, frozen=True):
    auth: Literal["session", "basic"] = "session"
    chassis: Name | None = None
    """The Id of the chassis that is the device, where the service shows several."""
    uri: str | None = None
    pointer: str | None = None
    boundary: str | None = None
    pdu: Name | None = None
    """The Id of the PDU, where the service shows several."""
    outlets: Outlets | None = None
    roles: Roles = {}  # noqa: RUF012

    def check(self) -> None:
        if self.password_file is not None and self.password_env is not None:
            raise InputError("password_file and password_env exclude each other; keep one")
        chosen = [key for key in ("uri", "chassis", "outlets", "pdu") if getattr(self, key)]
        if len(chosen) > 1 and chosen != ["outlets", "pdu"]:
            raise InputError(f"{chosen[0]} and {chosen[1]} exclude each other; keep one")
        if self.pdu and self.outlets is None and self.device is None:
            raise InputError("pdu needs outlets, or device for its total")
        if self.pointer is not None and (not self.uri or "#" in self.uri):
            raise InputError("pointer needs uri, with no # in it")
        if self.json_pointer and not self.json_pointer.startswith("/"):
            raise InputError(
                f"a JSON pointer looks like /PowerWatts/Reading, not {self.json_pointer!r}"
            )
        known = WHOLE_BOUNDARIES if self.outlets or self.pdu else BOUNDARIES
        if self.boundary is not None and self.boundary not in known:
            hint = settings.suggest(self.boundary, [*known])
            raise InputError(f"boundary cannot be {self.boundary!r}; {hint}")

    @property
    def json_pointer(self) -> str:
        return self.pointer or (self.uri or "").partition("#")[2]
