"""Finds the BMC's sensors that give a whole device's power, by their names and entities.

A name counts only if every word in it is known, so "CPU Total Power", "PS1 Power Out" and
"Peak System Power" never pass as the device.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

T = TypeVar("T")

UNKNOWN_W = 0xFFFF
"""All ones mean "unknown", in 16 bits of watts or 32 of milliwatts."""

SUPPLY_ENTITY = 0x0A
# Processor, disk, memory module, processor module, add-in card, processor board, drive bay,
# fan, cooling unit, memory device, DCMI's processor (IPMI 2.0, table 43-13).
PART_ENTITIES = {0x03, 0x04, 0x08, 0x09, 0x0B, 0x12, 0x1A, 0x1D, 0x1E, 0x20, 0x41}

POWER = "power|pwr|pw|watts?|consumption|consumed|usage|level|meter|reading|draw"
SYSTEM = "system|sys|node|server|platform"
SUPPLY = "psu|ps|pws|supply"
INPUT = "input|pin|in|ac"
SUPPLY_NUMBER = r"\d+|\b[a-f]\b"


class Sensor(msgspec.Struct, frozen=True):
    """A sensor in watts."""

    name: str
    entity: int = 0
    """The IPMI entity id of the thing measured; 0 if unknown."""
    repeat: int = 1
    """Counts the sensors that share a name."""

    @property
    def key(self) -> str:
        return self.name if self.repeat == 1 else f"{self.name} #{self.repeat}"


def numbered(found: Iterable[tuple[str, int, T]]) -> dict[Sensor, T]:
    """Each value under the sensor of its name and entity, with repeated names told apart."""
    seen: Counter[str] = Counter()
    values = {}
    for name, entity, value in found:
        seen[name] += 1
        values[Sensor(name, entity, seen[name])] = value
    return values


def candidates(sensors: Sequence[Sensor]) -> list[list[Sensor]]:
    """Sets of sensors whose sum is the device's power, the most trusted first."""
    names = Counter(sensor.name for sensor in sensors)
    ranked = [(_rank(sensor), sensor) for sensor in sensors if names[sensor.name] == 1]
    named, totals, bare = ([[s] for rank, s in ranked if rank == n] for n in (1, 2, 3))
    inputs = _one_for_each_supply([sensor for sensor in sensors if is_supply_input(sensor)])
    return [*named, *totals, *([inputs] if inputs else []), *bare]


def is_supply_input(sensor: Sensor) -> bool:
    letters = _letters(re.sub(SUPPLY_NUMBER, "", _words(sensor)))
    return bool(
        re.fullmatch(f"({POWER}|{SUPPLY}|{INPUT})+", letters)
        and re.search(INPUT, letters.replace("reading", ""))
        and (sensor.entity == SUPPLY_ENTITY or re.search(SUPPLY, letters))
    )


def _rank(sensor: Sensor) -> int | None:
    """1 if the name says "system", 2 if it says "total", 3 if it only says "power"."""
    letters = _letters(_words(sensor))
    known = re.fullmatch(f"({POWER}|{SYSTEM}|{SUPPLY}|{INPUT}|total)+", letters)
    if not known or sensor.entity in PART_ENTITIES:
        return None
    if re.search(SUPPLY, letters):
        return 2 if "total" in letters and re.search(INPUT, letters) else None
    if re.search(SYSTEM, letters):
        return 1
    if sensor.entity == SUPPLY_ENTITY:
        return None
    return 2 if re.search("total|consum|usage|meter", letters) else 3


def _one_for_each_supply(inputs: Sequence[Sensor]) -> list[Sensor]:
    """Some BMCs show one supply under two names, such as "PS1 Power In" and "PSU1_PIN"."""
    numbers = [tuple(re.findall(SUPPLY_NUMBER, _words(sensor))) for sensor in inputs]
    supplies: dict[object, Sensor] = {}
    for sensor, number in zip(inputs, numbers, strict=True):
        # Beside numbered supplies, an input without a number is their sum or one of them again.
        if number or not any(numbers):
            supplies.setdefault(tuple(n.lstrip("0") for n in number) or sensor.repeat, sensor)
    return list(supplies.values())


def _words(sensor: Sensor) -> str:
    return sensor.name.lower().replace("_", " ")


def _letters(words: str) -> str:
    return re.sub(r"\W", "", words)
