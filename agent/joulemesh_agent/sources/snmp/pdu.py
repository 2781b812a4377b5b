"""Recognizes a PDU by the tables that it has, and plans how to read its total or its outlets."""

import re
from collections.abc import Iterable, Mapping

import msgspec

from joulemesh_agent.sources.outlets import OWN_USE_W, OutletMap
from joulemesh_agent.sources.planned import NoMeterError
from joulemesh_agent.sources.snmp.client import Client, Value
from joulemesh_agent.sources.snmp.config import Oid, dotted
from joulemesh_agent.sources.snmp.plan import Plan, Spot, fetch, number
from joulemesh_agent.sources.snmp.vendors import FAMILIES, Column, Family, Table
from joulemesh_proto.channels import Channel

_NEW_UNITS_S = 60.0
_MOST_DIGITS = 9


def recognize(client: Client) -> Family | None:
    """By its tables and not by sysObjectID, which changes with the model and the brand on it."""
    columns = {
        table.power.oid: family for family in FAMILIES for table in (*family.totals, family.outlets)
    }
    present = client.present([*columns])
    return next((family for column, family in columns.items() if column in present), None)


def plan_total(client: Client, family: Family, channel: Channel) -> Plan:
    why = "gives no total power; if its outlets are metered, list them in outlets"
    for table in family.totals:
        rows = _rows(client, table.power)
        fitted = [index for index, value in rows.items() if number(value) is not None]
        if not fitted:
            continue
        if assumed := _assumption(client, table):
            why = (
                f"measures only current, and its watts rest on a configured {assumed}; "
                "use another meter, or declared_w in the system description"
            )
            continue
        indices = fitted if table.spare_rows else [*rows]
        power = _spots(client, table.power, indices)
        if len(power) < len(indices):
            why = "does not give the unit and decimal digits of its power; set power_oid"
            continue
        if spare := ", ".join(dotted(index) for index in rows if index not in indices):
            caveat = (
                f"The PDU had no reading for its feed {spare}, which was taken as not fitted; "
                "if it is, the total is too low."
            )
            channel = msgspec.structs.replace(channel, labels=(("caveat", caveat),))
        energy = _counters(client, table, indices)
        plan = Plan()
        plan.units, plan.lifetime_s = len(power), _NEW_UNITS_S
        plan.add(channel, [*power.values()], [*energy.values()] * (len(energy) == len(power)))
        return plan
    raise NoMeterError(f"the {family.name} PDU at {client.address} {why}")


def _assumption(client: Client, table: Table) -> str:
    """What its watts rest on that it does not measure, if anything."""
    if (voltage := table.assumed_voltage) and (volts := number(client.get([voltage])[voltage])):
        return f"{volts:g} V"
    if table.power_sensing:
        column, bit = table.power_sensing
        sensed = {
            index: isinstance(bits, str) and ord(bits[:1] or "\0") & 0x80 >> bit
            for index, bits in client.walk(column).items()
        }
        # The neutral is a row too, so one feed that senses power speaks for its unit.
        if {index[0] for index in sensed} - {index[0] for index in sensed if sensed[index]}:
            return "voltage and power factor"
    return ""


def plan_outlets(client: Client, family: Family, outlets: OutletMap) -> Plan:
    table = family.outlets
    rows = _rows(client, table.power)
    if not rows:
        raise NoMeterError(
            f"the {family.name} PDU at {client.address} does not meter its outlets; "
            "set device instead of outlets for its total"
        )
    places = _places(client, table, rows)
    indices = outlets.locate(lambda outlet: places.get(_find(outlet, places) or ()))
    taken = indices.values()
    power, energy = _spots(client, table.power, taken), _counters(client, table, taken)
    plan = Plan()
    for outlet, channel in outlets.channels.items():
        index = indices.get(outlet, ())
        plan.add(channel, *([found[index]] if index in found else [] for found in (power, energy)))
    plan.remark = outlets.remark(indices, _list(places))
    # A running index moves on to another outlet when a unit before it leaves the chain.
    plan.premises = {
        column + index: value
        for place, index in places.items()
        if index in taken and len(place) == len(table.numbering) and place[0] > 1
        for column, value in zip(table.numbering, place, strict=True)
    }
    plan.witness = _witness(client, family, {i: v for i, v in rows.items() if i not in taken})
    return plan


def _witness(client: Client, family: Family, others: Mapping[Oid, Value]) -> Spot | None:
    """The busiest other outlet, or else a total that is no more than the PDU's own use."""
    busy = {index: count for index, value in others.items() if (count := number(value))}
    likely = sorted(busy, key=busy.__getitem__, reverse=True)[:4]
    spots = [*_spots(client, family.outlets.power, likely).values()]
    answers = fetch(client, spots)
    if witness := next((spot for spot in spots if spot.watts(answers)), None):
        return witness
    total = family.totals[0].power
    spots = [*_spots(client, total, _rows(client, total)).values()]
    answers = fetch(client, spots)
    drawn = {spot: watts for spot in spots if (watts := spot.watts(answers))}
    return next(iter(drawn)) if drawn and max(drawn.values()) <= OWN_USE_W else None


def _rows(client: Client, column: Column) -> dict[Oid, Value]:
    return {
        index[:cut]: value
        for index, value in client.walk(column.oid).items()
        if index[(cut := len(index) - len(column.suffix)) :] == column.suffix
    }


def _spots(client: Client, column: Column, indices: Iterable[Oid]) -> dict[Oid, Spot]:
    """Where to read these rows. One whose scale is unknown is left out."""
    unit_column, unit = column.unit or (None, None)
    extras = (column.status, column.state, column.digits, column.step, unit_column)
    oids = {i: [extra + i + column.suffix if extra else () for extra in extras] for i in indices}
    answers = client.get(oid for row in oids.values() for oid in row if oid)
    spots = {}
    for index, row in oids.items():
        status, state, digits, step, stated_unit = map(answers.get, row)
        digits = digits if column.digits else 0
        if isinstance(digits, int) and 0 <= digits <= _MOST_DIGITS and stated_unit in (None, unit):
            spots[index] = Spot(
                column.oid + index + column.suffix,
                column.scale / 10**digits,
                status=None if status is None else row[0],
                state=None if state is None else row[1],
                step=int(number(step) or 1),
                wrap=column.wrap,
            )
    return spots


def _counters(client: Client, table: Table, indices: Iterable[Oid]) -> dict[Oid, Spot]:
    spots = _spots(client, table.energy, indices) if table.energy else {}
    answers = fetch(client, [*spots.values()])
    return {index: spot for index, spot in spots.items() if spot.joules(answers) is not None}


def _places(client: Client, table: Table, indices: Iterable[Oid]) -> dict[Oid, Oid]:
    """The index of each outlet, by its place: the unit first, and its number last."""
    columns = [client.walk(column) for column in table.numbering]
    plain = {index: index for index in indices}
    numbered = {
        tuple(n for column in columns if isinstance(n := column.get(index), int)): index
        for index in plain
    }
    complete = len(numbered) == len(plain) and all(len(it) == len(columns) for it in numbered)
    return numbered if columns and complete else plain


def _find(outlet: str, places: Mapping[Oid, Oid]) -> Oid | None:
    """2.7 is unit 2's outlet 7, and so is B7. A bare 7 is on the first unit, if it has only one."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)*", outlet):
        place = tuple(map(int, outlet.split(".")))
    elif (label := re.fullmatch(r"([A-Z]+)([0-9]+)", outlet)) and min(places)[0] > 0:
        place = (*(ord(letter) - ord("A") + 1 for letter in label[1]), int(label[2]))
    else:
        return None
    if place in places or len(place) > 1:
        return place if place in places else None
    # Units count from 0 or 1. If the first is not listed, the next must not stand in for it.
    first_unit = min(min(places)[0], 1)
    found = [it for it in places if it[0] == first_unit and it[-1:] == place]
    return found[0] if len(found) == 1 else None


def _list(places: Iterable[Oid]) -> str:
    groups: dict[Oid, list[Oid]] = {}
    for place in sorted(places):
        groups.setdefault(place[:-1], []).append(place)
    ends = (dict.fromkeys([group[0], group[-1]]) for group in groups.values())
    return ", ".join(" to ".join(map(dotted, pair)) for pair in ends)
