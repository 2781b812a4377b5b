"""Finds which columns hold a table's times, and reads them."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from joulemesh_collector.formats import dates, stamps
from joulemesh_collector.formats.dates import DAY_NS, HOUR_NS
from joulemesh_collector.formats.power.table import headings, numbers
from joulemesh_collector.formats.power.table.grid import Array, Cells, Codes, Grid
from joulemesh_collector.formats.power.table.headings import SECONDS_IN, TIME, vocabulary, words
from joulemesh_collector.model.trace import Floats, Stamps

_UNIX = re.compile(r"1(\d{9}(\d{3}){0,3}([.,]\d*)?(e0)?|([.,]\d*)?e\+?(0?9|12|15|18))", re.I)
_DURATION = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_AFTER_CLOCK = re.compile(r"[ap]\.?m\.?|utc|gmt|[+-]\d\d:[0-5]\d|[CWE]ES?T", re.IGNORECASE)
_ZONE = re.compile(r"(?<![a-z])(?:utc|gmt)(?![a-z])\s*([+-]\d\d?(?::?\d\d)?)?", re.IGNORECASE)
_SUMMARY = headings.TOTAL | vocabulary("average avg mean min max minimum maximum count")
_REMARK, _LOST, _OTHER_HEADER = 1, 2, 3
_DAY_S = 86_400
# Spreadsheets count days from the end of 1899. These are 1970, 2000 and 2100.
SERIAL_1970, SERIAL_2000, SERIAL_2100 = 25_569, 36_526, 73_051

Scale = Callable[[Floats], Floats]
Part = Callable[[Cells], Floats]
"""Two rows, which a time's parts add up to: its seconds or NaN, and whether it has a zone."""


class Times(NamedTuple):
    ns: Stamps
    wall: Array
    """Which are a wall clock's, and so need a zone."""
    columns: list[int]
    """The one that is read, and then all that hold times."""
    undated: str
    """What the times are if they have no date, such as "elapsed time"."""


def read(grid: Grid) -> Times:
    """From here on, the grid has only the rows with a time."""
    looks = {i: look for i in range(len(grid.names)) if (look := _look(grid, i))}
    columns, parts, undated = _parts(grid, looks)
    zone = _ZONE.search(" ".join(grid.names[i] for i in columns)) if not undated else None
    shift_ns = ((zone and dates.clock_ns(f"00:00{zone[1] or ''}")) or (0,))[0]

    def parse(cells: Cells) -> list[Array]:
        seconds, zoned = np.sum([part(cells) for part in parts], axis=0)
        valid = np.abs(seconds) < 5e9
        # A float holds a Unix time to the microsecond, and no finer.
        ns = np.rint(np.where(valid, seconds, 0) * 1e6).astype(np.int64) * 1000
        kinds, wall = np.zeros(len(ns), np.uint8), (zoned == 0) & (not zone and not undated)
        table = [] if valid.all() else list(zip(*map(cells, range(len(grid.names))), strict=True))
        kinds[~valid] = [_timeless(grid, table[i], columns[0]) for i in np.flatnonzero(~valid)]
        return [ns + shift_ns * (zoned == 0), wall, kinds]

    ns, wall, kinds = grid.read(parse)
    timeless, count = kinds > 0, np.count_nonzero(kinds == _LOST)
    seen = grid.shown(int(kinds.argmax()), columns[0])
    if kinds.max() == _OTHER_HEADER:
        raise grid.error(f"{seen} begins a table with other columns; give each table as a file")
    if timeless.all() or count > max(2, (~timeless).sum() / 4):
        advice = "write times like 2026-01-05 10:00:00 in every row"
        raise grid.error(f"{seen} is no time, nor is that of {count:,} rows in all; {advice}")
    if count:
        grid.warn("log_garbled", f"has rows with no time ({count:,}, first {seen}).")
    if timeless.any():
        grid.kept, ns, wall = ~timeless, ns[~timeless], wall[~timeless]
    if undated == "times of day":
        ns[1:] -= np.cumsum((np.diff(ns) + 12 * HOUR_NS) // DAY_NS) * DAY_NS
        ns += DAY_NS * (ns.min() < 0)
    back = np.flatnonzero(ns[1:] < ns[:-1]) + 1
    hours = ns[back - 1] // HOUR_NS
    past_noon = back[(hours % 24 == 12) & (ns[back] // HOUR_NS == hours - 11) & (ns[back] < ns[0])]
    if len(past_noon) and undated != "elapsed time":
        seen = grid.shown(past_noon[0], columns[0])
        raise grid.error(f"{seen} follows 12 o'clock with no AM or PM; add those, or count to 23")
    ns += (grid.options.table.origin_ns or 0) if undated else 0
    return Times(ns, wall, [columns[0], *looks], undated)


def _timeless(grid: Grid, row: tuple[str, ...], column: int) -> int:
    """Remarks, totals and repeated headers are no loss, but a reading without a time is."""
    if any(map(numbers.is_number, row)):
        remark = row[0][:1] == "#" or any(words(cell) & _SUMMARY for cell in row)
        return _REMARK if remark else _LOST
    said, names = ([t.lstrip("#\ufeff ").lower() for t in each] for each in (row, grid.names))
    differs = names[column] in said and not all(map(str.__contains__, names, said))
    return _OTHER_HEADER if differs else _REMARK


def _parts(grid: Grid, looks: dict[int, str]) -> tuple[list[int], list[Part], str]:
    """A time is one column, or the sum of a day and a time of day."""

    def best(*wanted: str) -> list[int]:
        fitting = [column for column in looks if looks[column] in wanted]
        return sorted(fitting, key=partial(_rank, grid, looks), reverse=True)[:1]

    stamp, clock, number = best("stamp", "unix"), best("clock"), best("number")
    day, after = best("date") or best("serial"), [i for i in looks if looks[i] == "after"]
    if clock and not (stamp and len(set(grid.samples[stamp[0]])) > 1):
        part, elapsed = _clock(grid, clock[0], after)
        if elapsed or not day:
            return clock, [part], "elapsed time" if elapsed else "times of day"
        return clock + day, [part, _days(grid, day[0], looks)], ""
    below_one = number and not (_sample(grid, number[0]) >= 1).any()
    if day and below_one and not stamp and not _is_counted(grid, number[0]):
        fractions = _counted(grid, number[0], lambda days: np.round(days * _DAY_S, 4))
        return number + day, [fractions, _days(grid, day[0], looks)], ""
    if not stamp + day + number:
        seen = grid.shown(0, next((i for i, n in enumerate(grid.names) if words(n) & TIME), 0))
        raise grid.error(f"{seen} is no time; write times like 2026-01-05 10:00:00")
    column = max(stamp or day + number, key=lambda i: len(set(grid.samples[i])))
    if looks[column] in ("stamp", "date"):
        return [column], [_dated(grid, column, after)], ""
    scale = {"unix": _unix, "serial": _serial, "number": _elapsed}[looks[column]](grid, column)
    part = _counted(grid, column, scale, zoned=looks[column] == "unix")
    return [column], [part], "elapsed time" if looks[column] == "number" else ""


def _look(grid: Grid, column: int) -> str | None:
    name, sample, said = grid.names[column], grid.samples[column], words(grid.names[column])
    if headings.stated_unit(name) or not sample:
        return None
    if all(map(_AFTER_CLOCK.fullmatch, sample)):
        return "after"
    named = said & TIME or (said and said <= SECONDS_IN.keys() and len(name) > 1)
    counted = _is_counted(grid, column)
    # A spreadsheet's date may carry a midnight, with the time of day in the next column.
    midnights = all(dates.clock_ns(dates.split(c)[1]) in (None, (0, False)) for c in sample)
    tests: dict[str, Callable[[str], object]] = {
        "unix": lambda cell: (named or not column) and _UNIX.fullmatch(_ungrouped(cell)),
        "date": lambda cell: midnights and (named or not cell.isdecimal()) and _has_date(cell),
        "stamp": lambda cell: dates.clock_ns(dates.split(cell)[1]) and _has_date(cell),
        "clock": lambda cell: ":" in cell and (dates.clock_ns(cell) or _DURATION.fullmatch(cell)),
        "serial": lambda c: named and not counted and SERIAL_2000 < _number(c) < SERIAL_2100,
        "number": lambda cell: named and numbers.is_number(cell),
    }
    with_digits = sum(any(map(str.isdecimal, cell)) for cell in sample)
    for look, test in tests.items():
        passed = sum(bool(test(cell)) for cell in sample)
        if passed and passed >= with_digits * (0.9 if look == "serial" else 0.5):
            return look
    return None


def _is_counted(grid: Grid, column: int) -> bool:
    """Whether its numbers are said to be elapsed time, and so are no spreadsheet's days."""
    said = words(grid.names[column]) - {"d", "days"}
    return bool(grid.options.table.time_unit or said & {*SECONDS_IN, "elapsed"})


def _rank(grid: Grid, looks: dict[int, str], column: int) -> tuple[bool, bool, bool, int]:
    """The column that moves, is no interval's start or length, has a zone, and is the finest."""
    sample, said, look = grid.samples[column], words(grid.names[column]), looks[column]
    zoned = "utc" in said or (stamps.parse(_ungrouped(sample[0]), "dmy") or (0, False))[1]
    # Beside a date, an interval's end may be of the next day.
    aside = {"end", "to"} if look == "clock" else headings.START
    plain = not said & {*aside, "delta", "duration"} and (look == "clock" or "interval" not in said)
    if look == "number":
        plain &= bool((np.diff(_sample(grid, column)) < 0).sum() < 0.2 * len(sample))
    return len(set(sample)) > 1, plain, zoned, len(set(sample))


def _ungrouped(cell: str) -> str:
    return re.sub(r"^1(?:([,. '])\d{3}){3,}", lambda m: m[0].replace(m[1], ""), cell)


def _has_date(cell: str) -> bool:
    return dates.is_date(dates.split(cell)[0])


def _number(cell: str) -> float:
    value = numbers.value(cell, "," if re.fullmatch(r"[^.,]*,\d+", cell) else ".")
    return value if abs(value) < 1e19 else math.nan


def _sample(grid: Grid, column: int) -> Floats:
    return np.array([_number(cell) for cell in grid.samples[column]])


def _step(grid: Grid, column: int) -> float:
    first = _sample(grid, column)[:50]
    steps = np.diff(np.unique(first[np.isfinite(first)]))
    return float(np.median(steps)) if len(steps) else 0


def _dated(grid: Grid, column: int, after: list[int]) -> Part:
    order = stamps.date_order(set(grid.seen[column]), grid.options.date_order, grid.path)

    def seconds(cell: str) -> tuple[float, bool]:
        ns, zoned = stamps.parse(cell, order) or (dates.day_ns(cell, order) or math.nan, False)
        return ns / 1e9, zoned

    return partial(_written, seconds, [column, *after])


def _days(grid: Grid, column: int, looks: dict[int, str]) -> Part:
    if looks[column] == "serial":
        return _counted(grid, column, lambda days: _since_1970(np.floor(days)))
    return _dated(grid, column, [])


def _written(
    parse: Callable[[str], tuple[float, bool]], columns: list[int], cells: Cells
) -> Floats:
    texts = list(map(" ".join, zip(*map(cells, columns), strict=True)))
    minutes, matches = Codes(), list(map(dates.SECONDS.match, texts))
    rows = minutes.of([f"{m[1]}:00{m[3]}" if m else texts[i] for i, m in enumerate(matches)])
    found = np.array([parse(minute.strip()) for minute in minutes], float)[rows].T
    found[0] += [float(m[2].replace(",", ".")) if m else 0 for m in matches]
    # Spreadsheets write midnight as the date alone. Far from other rows, the line was cut.
    alone = np.array([":" not in each and not dates.split(each)[1] for each in minutes])[rows]
    if len(known := np.unique(found[0, ~alone & np.isfinite(found[0])])) > 1:
        step = np.median(np.diff(known))
        found[0, alone & ((found[0] < known[0] - step) | (found[0] > known[-1] + step))] = np.nan
    return found


def _clock(grid: Grid, column: int, after: list[int]) -> tuple[Part, bool]:
    """Also whether its times are a stopwatch's, and so no times of day."""
    found = list(filter(None, map(_DURATION.fullmatch, grid.samples[column])))
    elapsed = bool(words(grid.names[column]) & {"elapsed", "duration", "runtime", "uptime"})
    elapsed |= any(m[1] or int(m[2]) > 24 for m in found)
    form = re.search(r"(h+:m+)|m+:s+", grid.names[column].lower())
    if not form and any(not m[4] and (elapsed or m[5]) for m in found):
        raise grid.error(
            f"{grid.shown(0, column)} is no time of day, and may be hours or minutes; add (hh:mm) or"
            " (mm:ss) to the heading, or give a file with whole times"
        )
    by_minute = bool(form and not form[1] and not all(m[4] for m in found))
    elapsed = bool(found) and (elapsed or by_minute)

    def seconds(cell: str) -> tuple[float, bool]:
        # A day's last interval may end at 24:00.
        if (match := _DURATION.fullmatch(cell)) and (elapsed or cell.startswith("24:00")):
            days, first, second, _, rest = (float(g.replace(",", ".")) for g in match.groups("0"))
            unit_s = 1 if by_minute and not match[4] else 60
            return days * _DAY_S + (first * 60 + second) * unit_s + rest, False
        ns, zoned = (dates.clock_ns(cell) if ":" in cell else None) or (math.nan, False)
        return ns / 1e9, zoned

    return partial(_written, seconds, [column, *after]), elapsed


def _counted(grid: Grid, column: int, scale: Scale, zoned: bool = False) -> Part:
    mark = grid.mark(column)

    def parse(cells: Cells) -> Floats:
        values = numbers.read(cells(column), mark)[0]
        values[np.abs(values) > 1e19] = np.nan
        return np.array([scale(values), np.full(len(values), zoned)])

    return parse


def _unix(grid: Grid, column: int) -> Scale:
    sample = [cell.upper() for cell in grid.samples[column] if _UNIX.fullmatch(cell)]
    # Fewer than nine decimals of 1.7E+09 leave out the seconds.
    if sample and all(re.fullmatch(r"1([.,]\d{0,8})?E\+?\d\d?", cell) for cell in sample):
        advice = "give the original file, or save that column with all its digits"
        raise grid.error(f"has the time {sample[0]}, which a spreadsheet has rounded; {advice}")
    units = [1, 1e3, 1e6, 1e9]
    return lambda v: v / np.select([(v >= 1e9 * u) & (v < 4e9 * u) for u in units], units, np.nan)


def _elapsed(grid: Grid, column: int) -> Scale:
    """With no unit stated, it is in seconds only if that gives a usual interval."""
    name, last, step = grid.names[column], grid.samples[column][-1], _step(grid, column)
    said = [*headings.tokens(name), numbers.suffix(grid.samples[column][0])]
    units = {SECONDS_IN[word] for word in said if word in SECONDS_IN}
    if len(units) == 1 and not re.search(r"[(\[][^)\]]*\d", name):
        return partial(np.multiply, units.pop())
    usual = step < 45 or any(abs(step / each - 1) < 0.02 for each in (60, 120, 300, 600, 900, 3600))
    odd = units or not usual or re.search(r"[(\[]|_m$|tick|cycle|^(epoch|day)$", name.lower())
    if odd and not grid.options.table.time_unit:
        advice = "name it with --time-unit, such as --time-unit s or --time-unit ms"
        raise grid.error(f"has times such as {last} under {name!r}, in no clear unit; {advice}")
    return partial(np.multiply, SECONDS_IN[grid.options.table.time_unit or "s"])


def _serial(grid: Grid, column: int) -> Scale:
    """A spreadsheet's days, rounded to the coarsest usual step that their digits allow."""
    sample, seconds = grid.samples[column], _since_1970(_sample(grid, column))
    decimals = max((len(m[1]) for c in sample if (m := re.search(r"[.,](\d+)", c))), default=0)
    slack_s = max(0.51 * _DAY_S / 10**decimals, 1e-5)
    steps = [s for s in (60, 1, 0.1, 0.001) if s > 2 * slack_s]
    steps = [s for s in steps if np.nanmax(np.abs(np.rint(seconds / s) * s - seconds)) <= slack_s]
    if _step(grid, column) > 0.05 or (not steps and slack_s > 0.5):
        raise grid.error(
            f"has times such as {sample[0]}, which may be a spreadsheet's rounded dates; format them"
            " as dates with seconds and save again, or if they are seconds give --time-unit s"
        )
    step_s = steps[0] if steps else 1e-6
    return lambda days: np.rint(_since_1970(days) / step_s) * step_s


def _since_1970(days: Floats) -> Floats:
    dated = (days > SERIAL_2000) & (days < SERIAL_2100)
    return np.where(dated, days - SERIAL_1970, np.nan) * _DAY_S
