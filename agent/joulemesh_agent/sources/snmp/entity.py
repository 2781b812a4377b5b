"""Finds the watts of a switch's power supplies among its ENTITY-MIB sensors."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from joulemesh_agent.sources.planned import NoMeterError
from joulemesh_agent.sources.snmp.client import Client, Value
from joulemesh_agent.sources.snmp.config import Oid, parse_oid
from joulemesh_agent.sources.snmp.plan import Spot, fetch

LAST_CHANGE = parse_oid("1.3.6.1.2.1.47.1.4.1.0")
_PHYSICAL = parse_oid("1.3.6.1.2.1.47.1.1.1.1")
_DESCRIPTION, _CONTAINED_IN, _CLASS, _NAME = 2, 4, 5, 7
_CHASSIS, _POWER_SUPPLY, _FAN, _PORT = 3, 6, 7, 10
# ENTITY-SENSOR-MIB and CISCO-ENTITY-SENSOR-MIB agree in these columns and codes.
_SENSOR_TABLES = (parse_oid("1.3.6.1.2.1.99.1.1.1"), parse_oid("1.3.6.1.4.1.9.9.91.1.1.1.1"))
_TYPE, _SCALE, _PRECISION, _VALUE, _STATUS = 1, 2, 3, 4, 5
_WATTS = 6
_WATTS_PER = {7: 1e-6, 8: 1e-3, 9: 1.0, 10: 1e3}
_DEEPEST = 16

_SUPPLY = r"power supply|pwr supply|powersupply|psu|ps|pws|pem"
_NAMED_SUPPLY = re.compile(rf"\b({_SUPPLY})( module| unit| slot| bay)?(( \d+)+| [a-d])\b")
_NOT_A_DRAW = re.compile(
    r"\b(dom|transceiver|xcvr|[qo]?sfp\w*|optic\w*|laser|lane|[tr]x|transmit|receive|fan|poe|inline"
    r"|max\w*|min\w*|peak|capacity|rat(ed|ing)|limit|budget|allocat\w+|available|remaining"
    r"|reserved|threshold|apparent|va|standby|aux\w*)\b"
)
_INPUT = re.compile(r"\b(input|in|pin|pwrin)\b")
_OUTPUT = re.compile(r"\b(output|out|pout|pwrout)\b")
_NEUTRAL = re.compile(
    rf"\b({_SUPPLY}|power|pwr|watts?|sensor|consum\w+|usage|draw|for|of|switch|module|\d+|[a-d])\b"
)
# The outermost first. A supply's watts with no side named are taken last.
_BOUNDARIES = ("wall", "dc", "whole")


class Supplies(NamedTuple):
    boundary: str
    feeds: dict[int, list[Spot]]
    """By entity index. A supply with no sensor on that side has no spots."""


class _Entity(NamedTuple):
    names: tuple[str, ...]
    kind: Value
    parent: int

    @property
    def words(self) -> str:
        return " ".join(self.names)


def supplies(client: Client) -> Supplies | None:
    """None if the device has no sensor table, and `NoMeterError` if that has no supply watts."""
    present = client.present([(*table, _TYPE) for table in _SENSOR_TABLES])
    for table in _SENSOR_TABLES:
        if (*table, _TYPE) in present and (found := _search(client, table)):
            return found
    if not present:
        return None
    raise NoMeterError(
        f"{client.address} gives no reading of its power supplies in watts (optical levels, zeros, "
        "and volts times amps are none); map its PDU outlets with outlets, read it over Redfish, "
        "or give declared_w in the system description"
    )


def _search(client: Client, table: Oid) -> Supplies | None:
    sensors = _having(client, (*table, _TYPE), _WATTS)
    fitted = _having(client, (*_PHYSICAL, _CLASS), _POWER_SUPPLY) if sensors else []
    entities = _describe(client, [*sensors, *fitted])
    owners = _owners(sensors, entities)
    spots = _spots(client, table, owners)
    answers = fetch(client, [*spots.values()])
    # A supply that has no sensor still draws power, unless it only holds other supplies.
    covered = {index for sensor in owners for index in _lineage(sensor, entities)}
    bare = [index for index in fitted if index not in covered]
    # Supplies that were found by name are among those too.
    bare = bare[len({*owners.values()} - {*fitted}) :]
    options = []
    for boundary in _BOUNDARIES:
        feeds: dict[int, list[Spot]] = {}
        for supply in sorted({*owners.values(), *bare}):
            own = [s for s in spots if owners[s] == supply and _side(entities[s]) == boundary]
            feeds[supply] = [spots[sensor] for sensor in _addends(own, entities)]
        if any(spot.watts(answers) for feed in feeds.values() for spot in feed):
            options.append(Supplies(boundary, feeds))
    return max(options, key=lambda it: sum(map(bool, it.feeds.values())), default=None)


def _having(client: Client, column: Oid, code: int) -> list[int]:
    return [index[0] for index, value in client.walk(column).items() if value == code]


def _describe(client: Client, indices: Iterable[int]) -> dict[int, _Entity]:
    """These entities, and all that contain them."""
    entities: dict[int, _Entity] = {}
    columns = (_NAME, _DESCRIPTION, _CLASS, _CONTAINED_IN)
    for _ in range(_DEEPEST):
        wanted = sorted({*indices} - {0, *entities})
        answers = client.get((*_PHYSICAL, column, index) for index in wanted for column in columns)
        for index in wanted:
            *names, kind, parent = (answers[(*_PHYSICAL, column, index)] for column in columns)
            entities[index] = _Entity(
                tuple(_words(name) for name in names if name and isinstance(name, str)),
                kind,
                parent if isinstance(parent, int) and 0 < parent < 2**31 else 0,
            )
        indices = [entities[index].parent for index in wanted]
    return entities


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)).lower()


def _lineage(index: int, entities: Mapping[int, _Entity]) -> list[int]:
    """An entity, and then those around it."""
    line: list[int] = []
    while index in entities and index not in line:
        line.append(index)
        index = entities[index].parent
    return line


def _owners(sensors: Iterable[int], entities: Mapping[int, _Entity]) -> dict[int, int]:
    """The supply of each sensor that measures one: by class, or else by name."""
    owners = {}
    named: dict[tuple[int, str], int] = {}
    for sensor in sensors:
        line = _lineage(sensor, entities)
        if not line or _NOT_A_DRAW.search(entities[sensor].words):
            continue
        kinds = {entities[index].kind: index for index in reversed(line)}
        if _FAN in kinds or _PORT in kinds:
            continue
        matches = (_NAMED_SUPPLY.search(name) for index in line for name in entities[index].names)
        if _POWER_SUPPLY in kinds:
            owners[sensor] = kinds[_POWER_SUPPLY]
        elif match := next(filter(None, matches), None):
            # Each member of a stack has a supply 1.
            numbers = re.findall(r"\b(?:\d+|[a-d])\b", match.string[: match.end()])
            key = kinds.get(_CHASSIS, 0), " ".join(numbers)
            owners[sensor] = named.setdefault(key, sensor)
    return owners


def _side(sensor: _Entity) -> str | None:
    into, out = _INPUT.search(sensor.words), _OUTPUT.search(sensor.words)
    if into or out:
        return None if into and out else "wall" if into else "dc"
    return "whole" if sensor.words and not _NEUTRAL.sub("", sensor.words).strip() else None


def _addends(sensors: list[int], entities: Mapping[int, _Entity]) -> list[int]:
    """Of one side of one supply: its only sensor, its total, or its numbered inputs or rails."""
    totals = [sensor for sensor in sensors if "total" in entities[sensor].words.split()]
    sensors = totals or sensors
    names = {entities[sensor].words for sensor in sensors}
    stems = {re.sub(r"\b(\d+|[a-d])\b", "", name) for name in names}
    return sensors if len(stems) == 1 and len(names) == len(sensors) else []


def _spots(client: Client, table: Oid, sensors: Iterable[int]) -> dict[int, Spot]:
    oids = {s: [(*table, column, s) for column in (_SCALE, _PRECISION, _STATUS)] for s in sensors}
    answers = client.get(oid for row in oids.values() for oid in row)
    spots = {}
    for sensor, row in oids.items():
        scale, precision, status = (answers[oid] for oid in row)
        if isinstance(scale, int) and scale in _WATTS_PER and isinstance(precision, int):
            # A negative precision counts the accurate digits, and does not move the point.
            watts = _WATTS_PER[scale] / 10 ** min(max(precision, 0), 9)
            spots[sensor] = Spot(
                (*table, _VALUE, sensor), watts, None if status is None else row[2]
            )
    return spots
