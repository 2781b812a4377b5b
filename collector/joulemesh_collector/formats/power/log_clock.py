"""Gathers a log's stamps as they are read, and places them all once the last is known."""

import re
from array import array
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import dates, stamps
from joulemesh_collector.formats.dates import DAY_NS, HOUR_NS
from joulemesh_collector.formats.power.dcmi import bmc_times
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_collector.model.trace import Stamps
from joulemesh_proto.errors import InputError

_PLAIN = re.compile(r"(\d{4}-?\d\d-?\d\d)[ T](\d\d:\d\d:[\d.]+)", re.ASCII)
_OF_UNIX, _ELAPSED, _TIME_OF_DAY = "unix", "elapsed", ""

_Day = tuple[str, bool, str, int]
"""A date, whether its times have an offset, and else its zone's name with the hour."""


@dataclass(frozen=True)
class Times:
    unix_ns: Stamps
    zoneless: bool = False
    undated: bool = False
    """They count from 1970, since neither the log nor the user says from when."""


def of_dated_lines(lines: "array[int]", dated: "array[int]") -> Stamps:
    """For each of a meter's lines, which of the `date` lines was written for it, or -1.

    A loop prints the date before its readings or after them. Where one is missing, the reading next
    to the date that is there has it.
    """
    after = lines[0] < dated[0] and lines[-1] < dated[-1]
    nearest = np.searchsorted(dated, lines) - (not after)
    others = np.diff(nearest, append=-2) if after else np.diff(nearest, prepend=-2)
    return np.where(others == 0, -1, nearest)


class LogClock:
    """Keeps 12 bytes a stamp: its time of day, and the number of its date and zone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ns, self._day_numbers = array("q"), array("i")
        self._days: dict[_Day, int] = {}
        self._last: str | None = None

    def __len__(self) -> int:
        return len(self._ns)

    def add(self, text: str) -> int | None:
        """The stamp's position in `placed`, or None if it is no time. A repeat shares its place."""
        if text == self._last:
            return len(self._ns) - 1
        if ns := stamps.unix_ns(text):
            return self._append(ns, (_OF_UNIX, True, "", 0), text)
        if plain := _PLAIN.fullmatch(text):
            date, time, zone_name = plain[1], plain[2], ""
        else:
            cell, zone_name = bmc_times.plain(text)
            date, time = dates.split(cell)
        if (clock := dates.clock_ns(time)) is None:
            return None
        if date and not dates.is_date(date):
            return None
        # A zone's name is looked up for each hour.
        hour = clock[0] // HOUR_NS if zone_name else 0
        return self._append(clock[0], (date, clock[1], zone_name, hour), text)

    def add_elapsed(self, ns: int) -> int:
        return self._append(ns, (_ELAPSED, True, "", 0), None)

    def _append(self, ns: int, day: _Day, text: str | None) -> int:
        self._last = text
        self._ns.append(ns)
        self._day_numbers.append(self._days.setdefault(day, len(self._days)))
        return len(self._ns) - 1

    def placed(self, options: FileOptions, *, by_locale: bool = False) -> Times:
        ns, numbers = np.array(self._ns, np.int64), np.frombuffer(self._day_numbers, np.intc)
        written = {date for date, *_ in self._days}
        if written & {_ELAPSED, _TIME_OF_DAY}:
            if len(written) > 1:
                raise InputError(
                    f"{self._path} has times both with and without a date; write them one way"
                )
            if _TIME_OF_DAY in written:
                ns[1:] += np.cumsum(np.diff(ns) < -DAY_NS // 2) * DAY_NS
            origin_ns = options.table.origin_ns
            return Times(ns + (origin_ns or 0), undated=origin_ns is None)
        cells = (f"{date} 00:00" for date, *_ in self._days if date != _OF_UNIX)
        order = stamps.date_order(cells, options.date_order, self._path, by_locale=by_locale)
        starts = [self._start(day, order, options.zone) for day in self._days]
        ns += np.array([start for start, _ in starts], np.int64)[numbers]
        zoneless = np.array([not zoned for _, zoned in starts], bool)[numbers]
        if zoneless.any():
            ns[zoneless] = stamps.placed(ns[zoneless], options.zone, self._path)
        return Times(ns, zoneless=bool(zoneless.any()))

    def _start(self, day: _Day, order: dates.Order, zone: tzinfo | None) -> tuple[int, bool]:
        """What to add to the times of that day, and whether they are then Unix times."""
        date, zoned, name, hour = day
        if date == _OF_UNIX:
            return 0, True
        if (day_ns := dates.day_ns(date, order)) is None:
            raise InputError(f"{self._path} has the date {date!r}, which is none; mend it")
        if zoned or not name:
            return day_ns, zoned
        offset_s = bmc_times.offset_s(name, day_ns + hour * HOUR_NS, zone)
        if offset_s is None and zone is None:
            raise InputError(
                f"{self._path} has times of {date}, and the name {name} does not tell their zone;"
                " give that with --timezone, such as America/Chicago or +08:00"
            )
        return day_ns - (offset_s or 0) * 10**9, offset_s is not None
