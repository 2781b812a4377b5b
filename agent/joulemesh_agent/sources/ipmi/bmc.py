"""What the source asks of a BMC, however it is reached."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from joulemesh_agent.sources.base import SourceError
from joulemesh_proto.power_sensors import Sensor

# Completion codes that waiting does not change (IPMI 2.0, table 5-2).
LASTING_CODES = {
    0xC1: "invalid command",
    0xC2: "invalid for this LUN",
    0xC7: "invalid request length",
    0xC9: "parameter out of range",
    0xCB: "not present",
    0xCC: "invalid field",
    0xCD: "illegal for this sensor",
    0xD4: "insufficient privilege: raise the account's level, or `privilege`",
    0xD6: "disabled",
}


class NoDcmiError(SourceError):
    """The BMC answers, but has no power reading to give by DCMI."""


class BusyError(SourceError):
    """The BMC answers with a failure that may pass."""


class DcmiReading(NamedTuple):
    watts: float
    """Sentinels included."""
    active: bool
    """What the BMC says of its meter."""
    stamp: object
    """When it was taken, by a clock that is seldom set."""


class Bmc(Protocol):
    def read_dcmi(self) -> DcmiReading: ...

    def sensors(self) -> list[Sensor]: ...

    def read_sensors(self, sensors: Sequence[Sensor]) -> dict[Sensor, float | None]: ...

    def close(self) -> None: ...


def dcmi_failure(code: int) -> SourceError:
    seen = f"the BMC answered the DCMI power request with completion code {code:#04x}"
    if code in LASTING_CODES:
        return NoDcmiError(f"{seen} ({LASTING_CODES[code]})")
    return BusyError(f"{seen} (if that is frequent, raise interval_s)")
