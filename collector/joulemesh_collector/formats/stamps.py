"""Times as files write them, and the placing of those that have no zone."""

import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import dates
from joulemesh_collector.formats.dates import DAY_NS, Order
from joulemesh_collector.model.trace import Stamps
from joulemesh_proto.errors import InputError

_UNIX = re.compile(r"(1\d{9})(?:[.,](\d+)|((?:\d{3}){0,3}))", re.ASCII)
# Zones change their offset only on a quarter of an hour.
QUARTER_NS = 900 * 10**9
_JITTER_NS = 10**9
_PIECE_ROWS = 1 << 16


def parse(cell: str, order: Order = None) -> tuple[int, bool] | None:
    """Nanoseconds since 1970 and whether they are Unix time; if not, they are a wall clock's.

    Takes a date with a time of day, or a Unix time. None for anything else,
    and for a date such as 01/02/2026 unless `order` is given; see `date_order`.
    """
    if unix := unix_ns(cell):
        return unix, True
    date, of_day = dates.split(cell)
    day_ns, clock = dates.day_ns(date, order), dates.clock_ns(of_day)
    if day_ns is None or clock is None:
        return None
    return day_ns + clock[0], clock[1]


def unix_ns(cell: str) -> int | None:
    """From a Unix time in s, ms, us or ns."""
    unix = _UNIX.fullmatch(cell)
    return int(unix[1] + (unix[2] or unix[3] or "").ljust(9, "0")[:9]) if unix else None


def zone_offset_ns(apart_ns: int) -> int | None:
    """Between two zones' clocks that were read within minutes, and were that far apart."""
    offset_ns = round(apart_ns / QUARTER_NS) * QUARTER_NS
    near = abs(apart_ns - offset_ns) <= QUARTER_NS / 3
    return offset_ns if near and abs(offset_ns) <= 14 * dates.HOUR_NS else None


def stated(value: object, what: str, zone: tzinfo | None, path: Path) -> tuple[int, bool]:
    """One time of a log as Unix time, and whether `zone` had to place it."""
    if not (parsed := parse(str(value))):
        raise InputError(
            f"{path} has {value!r:.60} as {what}; it must be a Unix time, or a date with a time"
        )
    if parsed[1]:
        return parsed[0], False
    return int(placed(np.array([parsed[0]], np.int64), zone, path)[0]), True


def date_order(cells: Iterable[str], told: Order, path: Path, *, by_locale: bool = False) -> Order:
    """The order for all of a file's stamps: the user's, or the only one that fits them.

    A program that prints dates `by_locale` puts no year of two digits first.
    """
    written = sorted(filter(dates.is_date, {dates.split(cell)[0] for cell in cells}))
    orders = (told,) if told else ("dmy", "mdy") if by_locale else dates.ORDERS
    ways = {order: [dates.day_ns(date, order) or 0 for date in written] for order in orders}
    ways = {order: days for order, days in ways.items() if all(days)}
    if not ways:
        why = "; write them one way" if told is None else ", which does not fit --date-order"
        raise InputError(f"{path} has dates from {written[0]} to {written[-1]}{why}")
    if written and "ymd" in ways:
        ways = _with_short_year(ways, hyphens="-" in written[0])
    # No country puts the month first between dots.
    if "dmy" in ways and all("." in date for date in written):
        ways.pop("mdy", None)
    if len({tuple(days) for days in ways.values()}) > 1:
        options = " or ".join(f"--date-order {order}" for order in ways)
        raise InputError(f"{path} has the date {written[0]}, whose order is open; give {options}")
    return None if {"dmy", "mdy"} <= ways.keys() else next(iter(ways))


def _with_short_year(ways: dict[Order, list[int]], *, hyphens: bool) -> dict[Order, list[int]]:
    """The likely ones among readings of dates, one of which has a year of two digits first."""
    now_ns = time.time_ns()
    # A log is not a day of each year, nor from the future, unless its clock is a little ahead.
    daily = {o: d for o, d in ways.items() if min(np.diff(sorted(d)), default=0) < 300 * DAY_NS}
    past = {order: days for order, days in daily.items() if max(days) < now_ns + 2 * DAY_NS}
    if past.keys() == {"ymd"}:
        age_ns = abs(now_ns - max(past["ymd"]))
        return {order: days for order, days in daily.items() if abs(max(days) - now_ns) <= age_ns}
    ways = past or ways
    # Only between hyphens, or as the more recent time, is the year likely to come first.
    likely = hyphens or ways.get("ymd") == max(ways.values())
    return {order: days for order, days in ways.items() if likely or order != "ymd"}


def placed(wall_ns: Stamps, zone: tzinfo | None, path: Path) -> Stamps:
    """Unix times for a wall clock's stamps, given in the file's order. No zone means local."""
    placed_ns, twice = wall_ns.copy(), np.zeros(len(wall_ns), bool)
    for start in range(0, len(wall_ns), _PIECE_ROWS):
        piece = slice(start, start + _PIECE_ROWS)
        quarters, which = np.unique(wall_ns[piece] // QUARTER_NS, return_inverse=True)
        first, second = np.array([shifts(q * QUARTER_NS, zone) for q in quarters])[which].T
        if (skipped := second < first).any():
            raise InputError(
                f"{path} has the time {_wall(wall_ns[piece][skipped][0])}, which daylight saving"
                f" skips in {zone or 'the local zone'}; name the file's own zone with --timezone"
            )
        placed_ns[piece] += first
        twice[piece] = second > first
    way = -1 if (wall_ns[1:] < wall_ns[:-1]).sum() > (wall_ns[1:] > wall_ns[:-1]).sum() else 1
    ordered, repeated = wall_ns[::way], np.flatnonzero(twice[::way])
    years = np.flatnonzero(np.abs(np.diff(ordered[repeated])) > DAY_NS) + 1
    for hour in filter(len, np.split(repeated, years)):
        if (turn := _turn(ordered, hour)) is None:
            raise InputError(
                f"{path} has the time {_wall(ordered[hour[0]])}, which daylight saving repeats in"
                f" {zone or 'the local zone'}, and the order of its rows does not tell which is"
                " meant; give its UTC offset, such as --timezone +01:00"
            )
        placed_ns[::way][hour[turn:]] = ordered[hour[turn:]] + shifts(ordered[hour[0]], zone)[1]
    return placed_ns


def shifts(wall_ns: int, zone: tzinfo | None) -> list[int]:
    """What to add to a wall time, on its first and on its second occurrence."""
    moments = (_wall(wall_ns).replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    return [(round(each.timestamp()) - wall_ns // 10**9) * 10**9 for each in moments]


def _turn(wall_ns: Stamps, hour: Stamps) -> int | None:
    """How many rows of a repeated hour come before the clock is put back, if their order tells."""
    start, end = int(hour[0]), int(hour[-1]) + 1
    if end - start != len(hour):
        return None
    back = np.flatnonzero(np.diff(wall_ns[start:end]) < -_JITTER_NS)
    if len(back):
        return int(back[0]) + 1 if len(back) == 1 else None
    runs_in = start > 0 and 0 <= wall_ns[start] - wall_ns[start - 1] < QUARTER_NS
    runs_out = end < len(wall_ns) and 0 <= wall_ns[end] - wall_ns[end - 1] < QUARTER_NS
    if runs_in == runs_out:
        return None
    return len(hour) if runs_in else 0


def _wall(wall_ns: int) -> datetime:
    return datetime.fromtimestamp(int(wall_ns) // 10**9, UTC).replace(tzinfo=None)
