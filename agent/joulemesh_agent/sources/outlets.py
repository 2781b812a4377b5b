"""Maps the outlets of a PDU to devices and names their channels, whatever the protocol."""

from collections.abc import Mapping, Sequence

from joulemesh_agent.sources.base import Name, SourceConfig
from joulemesh_proto import settings
from joulemesh_proto.channels import POWER, Channel, Role
from joulemesh_proto.errors import InputError

Outlets = dict[Name, list[int | Name]]
"""The type of the key `outlets`: what each device is plugged into."""
Roles = dict[Name, Role]
"""The type of the key `roles`: for the devices whose role is not the source's own."""

METER = "pdu"
"""All PDUs form one meter, so that the outlets of a device that is fed by two of them add up."""
TOTAL = "total"
"""Stands in place of an outlet for the whole PDU."""
OWN_USE_W = 50.0
"""The most that a PDU draws itself. Outlets that all read 0 under a larger total are unmetered."""


class OutletMap:
    """The checked `outlets` and `roles` of one PDU. `pdu` is its address, as host[:port]."""

    def __init__(
        self,
        config: SourceConfig,
        pdu: str,
        outlets: Mapping[str, Sequence[int | str]] | None,
        roles: Mapping[str, Role],
        boundary: str = "wall",
    ) -> None:
        _check(config, outlets, roles)
        self._pdu = pdu
        self._boundary = boundary
        self.devices = {device: roles.get(device, config.role) for device in outlets or {}}
        self.channels: dict[str, Channel] = {}
        """The power channel of each outlet."""
        for device, plugged in (outlets or {}).items():
            for outlet in map(str, plugged):
                if outlet in self.channels:
                    raise InputError(
                        f"outlets: {outlet} is given to {self.channels[outlet].device} and again "
                        f"to {device}, so it would count twice"
                    )
                self.channels[outlet] = self.channel(device, outlet)

    def channel(self, device: str, outlet: str) -> Channel:
        feed = f"{self._pdu}/{outlet}"
        return Channel(
            device=device,
            name=feed,
            quantity=POWER,
            kind="instant",
            boundary=self._boundary,
            meter=METER,
            feed=feed,
        )


def _check(
    config: SourceConfig,
    outlets: Mapping[str, Sequence[int | str]] | None,
    roles: Mapping[str, Role],
) -> None:
    if outlets is None:
        if roles:
            raise InputError("roles goes with outlets; for one device, set role")
        return
    if not outlets:
        raise InputError("outlets is empty; write it as outlets = { n01 = [1, 2] }")
    if config.device is not None:
        raise InputError("set device for the PDU's total, or outlets, but not both")
    for device, plugged in outlets.items():
        if not plugged:
            raise InputError(f"outlets: {device} has no outlet")
    for device in roles:
        if device not in outlets:
            hint = settings.suggest(device, [*outlets])
            raise InputError(f"roles: {device!r} is not among the outlets' devices; {hint}")
