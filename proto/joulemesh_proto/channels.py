"""The vocabulary of channels: what a series measures, and where it sits in its device."""

import math
from typing import Final, Literal, get_args

import msgspec

Role = Literal["node", "switch", "storage", "cooling", "rack"]
ROLES: Final[tuple[Role, ...]] = get_args(Role)

Kind = Literal["instant", "mean", "counter"]

POWER: Final = "power"
ENERGY: Final = "energy"
BYTES: Final = "bytes"
WORK: Final = "work"
UTILIZATION: Final = "utilization"
POWER_LIMIT: Final = "power_limit"
"""A setting, in watts. It has no entry in UNITS, or it could be added up with the readings."""
THROTTLE: Final = "throttle"
"""Why a part is slowed at this moment, as a sum of these bits."""
THROTTLED_BY_POWER: Final = 1
THROTTLED_BY_HEAT: Final = 2
VIA_BMC: Final = ("via", "bmc")
"""The label of power that a BMC gives, which may be a minute old however often it is asked."""
SUPPLIES: Final = "supplies"
"""The label that names the power supplies whose whole load a channel is."""
UNITS: Final = {POWER: "W", ENERGY: "J", BYTES: "B"}
_METERED: Final = (POWER, ENERGY)

# Boundaries that enclose a whole device, the outermost first.
WHOLE_BOUNDARIES: Final = ("wall", "whole", "dc")
PART_BOUNDARIES: Final = ("platform", "baseboard", "module", "gpu", "cpu", "dram", "drive")
UNSTATED: Final = "unstated"
BOUNDARIES: Final = (*WHOLE_BOUNDARIES, *PART_BOUNDARIES, UNSTATED)


class Channel(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, gc=False):
    """One series of one device, in SI units.

    Power and energy channels with the same `device`, `part` and `meter` form one meter. Its feeds
    add up, and a power and an energy channel of one feed are two views of the same joules.
    """

    device: str
    name: str
    """Unique within the device."""
    quantity: str
    kind: Kind
    boundary: str
    part: str = ""
    """The part enclosed, under a name that every source would give it. Empty: the whole device."""
    within: str = ""
    """The `part` that contains this one."""
    meter: str = ""
    feed: str = ""
    resolution: float = 0.001
    """The step in which values are stored. 0 keeps every bit of a float."""
    window_s: float = 0.0
    """The span before its stamp over which a `mean` is taken; 0 if that is unknown."""
    wrap: float = 0.0
    """Where a counter starts again from zero; 0 if it does not, or if that is unknown."""
    accuracy: float = 0.0
    """Relative, as the maker states it; 0 if not stated."""
    labels: tuple[tuple[str, str], ...] = ()

    def label(self, key: str) -> str | None:
        for name, value in self.labels:
            if name == key:
                return value
        return None

    def amount(self, key: str) -> float:
        """A label that states a positive number; 0 if there is none."""
        try:
            stated = float(self.label(key) or 0)
        except ValueError:
            return 0.0
        return stated if 0 < stated < math.inf else 0.0

    @property
    def meters_energy(self) -> bool:
        return self.quantity in _METERED

    @property
    def encloses_device(self) -> bool:
        return self.boundary in WHOLE_BOUNDARIES
