"""Maps the outlets of a PDU to devices and names their channels, whatever the protocol."""

from collections.abc import Callable, Container, Hashable
from typing import TypeVar

from joulemesh_agent.sources.base import Name, Roles, Sample, SourceConfig
from joulemesh_agent.sources.planned import NoMeterError
from joulemesh_proto.channels import POWER, Channel
from joulemesh_proto.errors import InputError

Outlets = dict[Name, list[int | Name]]
"""The type of the key `outlets`: what each device is plugged into."""
Place = TypeVar("Place", bound=Hashable)

METER = "pdu"
"""All PDUs form one meter, so that the outlets of a device that is fed by two of them add up."""
OWN_USE_W = 50.0
"""The most that a PDU draws itself. Outlets that all read 0 under a larger total are unmetered."""


def shows_metering(sample: Sample) -> bool:
    """A feed may be off or on standby, but where nothing is above 0 nothing is metered."""
    return any(value for c, value in sample.items() if c.quantity == POWER or c.meter == METER)


class OutletMap:
    """The checked `outlets` of one PDU. `pdu` is its address, as host[:port]."""

    def __init__(
        self,
        config: SourceConfig,
        pdu: str,
        outlets: Outlets | None,
        roles: Roles,
        boundary: str | None,
    ) -> None:
        if outlets is None and roles:
            raise InputError("roles goes with outlets; for one device, set role")
        if outlets == {}:
            raise InputError("outlets is empty; write it as outlets = { n01 = [1, 2] }")
        if outlets and config.device:
            raise InputError("set device for the PDU's total, or outlets, but not both")
        self._pdu, self._device = pdu, config.device
        self._boundary = boundary or "wall"
        self.channels: dict[str, Channel] = {}
        """The power channel of each outlet."""
        for device, plugged in (outlets or {}).items():
            if not plugged:
                raise InputError(f"outlets: {device} has no outlet")
            for outlet in map(str, plugged):
                if outlet in self.channels:
                    raise InputError(
                        f"outlets: {outlet} is given to {self.channels[outlet].device} and again "
                        f"to {device}, so it would count twice"
                    )
                self.channels[outlet] = self._channel(device, outlet)

    def total(self) -> Channel:
        if self._device is None:
            raise NoMeterError(
                f"{self._pdu} is a PDU; set outlets to map its outlets to devices, "
                "or device for its total"
            )
        return self._channel(self._device, "total")

    def locate(self, find: Callable[[str], Place | None]) -> dict[str, Place]:
        """Where the PDU has each outlet. Those that it lacks are left out."""
        taken: dict[Place, str] = {}
        for outlet in self.channels:
            if (place := find(outlet)) and taken.setdefault(place, outlet) != outlet:
                raise NoMeterError(f"outlets: {taken[place]} and {outlet} are the same outlet")
        return {outlet: place for place, outlet in taken.items()}

    def remark(self, located: Container[str], known: str) -> str:
        """On the outlets that the PDU lacks, if there are any."""
        unknown = ", ".join(outlet for outlet in self.channels if outlet not in located)
        return unknown and f"{self._pdu} has no outlet {unknown}; it has: {known}"

    def _channel(self, device: str, outlet: str) -> Channel:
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
