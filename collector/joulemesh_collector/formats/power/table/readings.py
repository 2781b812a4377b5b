"""Turns a chosen series of a table into a trace, once the data bear out its heading."""

from contextlib import suppress
from typing import Any

import numpy as np

from joulemesh_collector.formats import stamps
from joulemesh_collector.formats.power import polls
from joulemesh_collector.formats.power.contents import channel
from joulemesh_collector.formats.power.table import choice, energy, headings, numbers
from joulemesh_collector.formats.power.table.headings import Unit
from joulemesh_collector.formats.power.table.series import Series
from joulemesh_collector.formats.power.table.times import Times
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.channels import ENERGY, POWER
from joulemesh_proto.errors import InputError

# Larger values are error codes in disguise, such as the 9.91E+37 of bench meters.
_MOST = 1e18
_PIECE_ROWS = 1 << 16


def add(clock: Times, series: Series, its_energy: Series | None) -> None:
    grid, group, (quantity, values) = series.grid, series.group, _in_si(series)
    ns, wall = clock.ns[group.rows], clock.wall[group.rows]
    if its_energy and quantity == POWER:
        _compare(clock, series, values, its_energy)
    if wall.any():
        ns, rows = ns.copy(), slice(None) if wall.all() else wall
        ns[rows] = stamps.placed(ns[rows], grid.options.zone_of(series.device), grid.path)
    ns, values = _of_one_meter(series, *_usable(series, quantity, ns, values))
    place: dict[str, Any] = {"part": group.uuid or group.part, "feed": series.feed}
    if quantity == ENERGY and len(ns) > 1:
        starts = not clock.undated and headings.words(grid.names[clock.columns[0]]) & headings.START
        ns, values, place["window_s"] = energy.over_time(series, bool(starts), ns, values)
        if place["window_s"]:
            quantity, place["kind"] = POWER, "mean"
    if group.is_gpu:
        labels = {"uuid": group.uuid, "index": group.part[3:] * group.part[3:].isdecimal()}
        place |= {"boundary": "gpu", "labels": tuple(each for each in labels.items() if each[1])}
    name = ".".join(filter(None, (group.part, series.feed, quantity)))
    grid.add_trace(channel(series.device, name, quantity, meter="table", **place), ns, values)


def _usable(series: Series, quantity: str, ns: Stamps, values: Floats) -> tuple[Stamps, Floats]:
    grid, rows, good = series.grid, series.group.rows, (values >= 0) & (values < _MOST)
    if (bad := ~good & ~np.isnan(values)).any():
        first = int(bad.argmax())
        seen = grid.shown(first if isinstance(rows, slice) else rows[first], series.column)
        if (bad & (values != numbers.TEXT)).sum() > good.sum():
            raise grid.error(
                f"{seen} is no reading of 0 or more, like most of its series; pick another with"
                " --column, or correct its sign or unit"
            )
        message = f"has cells that are no reading ({bad.sum():,}, first {seen})."
        grid.warn("bad_readings", message, series.device)
    if quantity == POWER and 0 < (zeros := int((values == 0).sum())) < good.sum():
        advice = "If they stand for no reading, empty those cells."
        series.warn("bad_readings", f"at 0 W in {zeros:,} rows. {advice}")
    return (ns, values) if good.all() else (ns[good], values[good])


def _in_si(series: Series) -> tuple[str, Floats]:
    values, codes = series.values, np.unique(series.said[series.values > 0])
    units = [_unit(series, series.spellings[code], len(codes) > 1) for code in codes]
    quantities = {unit.quantity for unit in units if unit} or {series.quantity or POWER}
    if len(quantities) > 1:
        raise series.error("as both power and energy; give each a column")
    # A number in another unit, such as 230 V, is no reading.
    factors = np.ones(256)
    factors[codes] = [unit.factor if unit else -1 for unit in units]
    if (factors != 1).any():
        # A cell that is no number keeps the value that says so.
        values, is_number = values.copy(), np.abs(values) < 1e99
        np.multiply(values, factors[series.said], out=values, where=is_number)
    return quantities.pop(), values


def _unit(series: Series, text: str, mixed: bool) -> Unit | None:
    """A cell's own unit goes before its row's, its heading's and then the user's."""
    unit, option = headings.unit(text) if text else series.unit, series.grid.options.unit
    told = headings.unit(option or "")
    if option and (not told or np.isnan(told.factor)):
        raise InputError(f"--unit: {option!r} is none of W, kW, mW, MW, Wh, kWh, J, kJ")
    if text.lower() in ("k", "m", "mil"):
        raise series.error(f"in numbers that end in {text!r}; export them unformatted")
    if unit and np.isnan(unit.factor):
        if not told or told.quantity != unit.quantity:
            raise series.error("in milli or in mega; say which, as with --unit mW or --unit MW")
        return told
    if unit or text or told:
        return unit if unit or text else told
    if mixed or not _may_be_watts(series):
        advice = "name it with --unit, such as --unit W or --unit kWh"
        raise series.error(f"with no unit for {'some of ' if mixed else ''}its numbers; {advice}")
    advice = "If it is not, name it with --unit."
    series.warn("unit_assumed", f"with no unit, which is read as watts. {advice}")
    return Unit(POWER, 1)


def _may_be_watts(series: Series) -> bool:
    """With no unit stated or hinted at, it is called power or is the user's own choice."""
    grid, values = series.grid, series.values
    # NVML counts milliwatts, and hwmon microwatts.
    large = np.count_nonzero(values >= 20_000) > np.count_nonzero(values >= 0) / 2
    if large or any(map(headings.hints_at_unit, (series.name, grid.names[series.column]))):
        return False
    # Beside columns that have their units, one without is more likely something else.
    alone = len(series.spellings) == 1 and not any(map(headings.stated_unit, grid.names))
    called = grid.options.column or "power" in headings.words(series.name)
    return choice.is_named(grid) or bool(alone and called)


def _of_one_meter(series: Series, ns: Stamps, values: Floats) -> tuple[Stamps, Floats]:
    """In the order of time, and without rows that are copies."""
    ns, values, again = polls.in_order(ns, values)
    if series.grid.options.table.series == "one" or series.group.uuid:
        return ns, values
    pieces = len(ns) // _PIECE_ROWS + 1
    found = map(polls.several, np.array_split(ns, pieces), np.array_split(values, pieces))
    if (meters := 0 if again else next((each for each in found if each != 1), 1)) != 1:
        each = f"{meters} rows for each poll" if meters else "rows that cover one time twice"
        how = f"give --series {meters}, or " if meters and not series.group.part else ""
        raise series.error(
            f"in {each}, and no column tells them apart. If they are of several meters, {how}add a"
            " column called device. If they are of one, give --series one; if its times were"
            " rounded or cut to the minute, export them with their seconds"
        )
    if (ns[1:] == ns[:-1]).any():
        series.warn("stamps_repeat", "in several rows of one time, which are averaged.")
    return ns, values


def _compare(clock: Times, power: Series, watts: Floats, other: Series) -> None:
    factor = 1.0
    with suppress(InputError):
        at, ends = clock.ns[power.group.rows], clock.ns[other.group.rows]
        factor = energy.disagreement(*_first(at, watts), *_first(ends, _in_si(other)[1]))
    message = (
        f"and {other.name!r}, which differ by a factor of {factor:.3g}; correct the unit of one,"
        f" or pick one with --column '{power.name}' or --column '{other.name}'"
    )
    if factor > 2:
        raise power.error(message)
    if factor > 1.15:
        power.warn("columns_disagree", f"{message}. The power counts.")


def _first(ns: Stamps, values: Floats) -> tuple[Stamps, Floats]:
    rows = np.flatnonzero((values[:50_000] >= 0) & (values[:50_000] < _MOST))
    rows = rows[np.argsort(ns[rows])]
    return ns[rows], values[rows]
