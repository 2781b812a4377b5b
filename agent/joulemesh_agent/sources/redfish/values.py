"""Picks values out of Redfish documents, which may hold anything anywhere."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

Document = dict[str, Any]
Pointer = tuple[str, ...]

WATTS_PER = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "mw": 1e-3}
JOULES_PER = {"j": 1.0, "joules": 1.0, "wh": 3600.0, "kwh": 3.6e6}
_UNIT_OF_TYPE = {"Power": "w", "EnergyJoules": "j", "EnergyWh": "wh", "EnergykWh": "kwh"}
# All ones in 16 bits, and in 32 bits of units or thousandths, mean "unknown".
_UNKNOWN = (65_535, 4_294_967.295, 4_294_967_295)
_MOST_WATTS = 2e6
_DEAD_STATES = ("Absent", "Disabled", "UnavailableOffline")


def parse_pointer(pointer: str) -> Pointer:
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])


def at(value: Any, *pointer: str) -> Any:
    """What lies at `pointer`, or None."""
    for step in pointer:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def text(value: Any, *pointer: str) -> str:
    found = at(value, *pointer)
    return found if isinstance(found, str) else ""


def items(value: Any, *pointer: str) -> list[Any]:
    found = at(value, *pointer)
    return found if isinstance(found, list) else []


def reading(document: Document, pointer: Pointer) -> float | None:
    """The number at `pointer`, unless it or its owner's state says that there is no reading."""
    owner = at(document, *pointer[:-1])
    value = at(owner, pointer[-1])
    if isinstance(value, bool) or text(owner, "Status", "State") in _DEAD_STATES:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 < number < math.inf and number not in _UNKNOWN else None


def watts(document: Document, pointer: Pointer, scale: float = 1.0) -> float | None:
    value = reading(document, pointer)
    return value * scale if value is not None and value * scale < _MOST_WATTS else None


def limit_w(owner: Any, now_w: float = 0.0, scale: float = 1.0) -> float | None:
    """The most that a sensor can show, or supplies give. One that `now_w` passes is wrong."""
    stated = watts(owner, ("ReadingRangeMax",), scale) or watts(owner, ("PowerCapacityWatts",))
    return stated if stated and stated >= now_w else None


def taken_s(document: Document, pointer: Pointer) -> float | None:
    """The Unix time of the reading at `pointer`, if its sensor tells it."""
    try:
        taken = datetime.fromisoformat(text(document, *pointer[:-1], "ReadingTime"))
    except ValueError:
        return None
    return taken.replace(tzinfo=taken.tzinfo or UTC).timestamp()


def is_zero(document: Document, pointer: Pointer) -> bool:
    """Whether it says 0, which is a reading only where something else shows a working meter."""
    value = at(document, *pointer)
    return value == 0 and not isinstance(value, bool)


def unit(sensor: Document) -> str:
    """A sensor's unit. It outranks the type: watts bridged from IPMI are often typed Current."""
    stated = re.sub(r"[.\s]", "", text(sensor, "ReadingUnits")).lower()
    return stated or _UNIT_OF_TYPE.get(text(sensor, "ReadingType"), "")


def step_j(value: float, scale: float) -> float:
    """The step of a counter, as far as the decimals of one reading show it."""
    exponent = Decimal(f"{value:.12g}").normalize().as_tuple().exponent
    # More than three decimals come from float arithmetic, not from the meter.
    return float(Decimal(scale).scaleb(max(-3, min(0, int(exponent)))))
