"""Gathers a log's stamps as they are read, and places them all once the last is known."""

import functools
from array import array
from collections.abc import Sequence
from datetime import tzinfo
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.formats import dates, stamps
from joulemesh_collector.formats.dates import DAY_NS, HOUR_NS
from joulemesh_collector.formats.power import printed_times
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_collector.model.trace import Stamps
from joulemesh_proto.errors import InputError

_OF_UNIX, _ELAPSED, _TIME_OF_DAY = "unix", "elapsed", ""

Places = NDArray[np.intc] | Sequence[int]
_Day = tuple[str, bool, str, int]
"""A date, whether its times have an offset, and else its zone's name with the hour."""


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

    def __init__(self, path: Path, options: FileOptions, *, by_locale: bool = False) -> None:
        self._path, self._options, self._by_locale = path, options, by_locale
        self._ns, self._day_numbers = array("q"), array("i")
        self._days: dict[_Day, int] = {}
        self._last: str | None = None
        self._midnight_ns = 0
        self.zoneless = False
        """Whether `unix_ns` has had to place any stamp in its device's zone."""

    def __len__(self) -> int:
        return len(self._ns)

    def add(self, text: str, *, needs_date: bool = False) -> int | None:
        """The stamp's place, or None if it is no time. A repeat shares its place."""
        if text == self._last:
            return len(self._ns) - 1
        if ns := stamps.unix_ns(text):
            return self._append(ns, (_OF_UNIX, True, "", 0), text)
        timed = dates.SECONDS.match(text)
        if (parsed := _parsed(f"{timed[1]}:00{timed[3]}" if timed else text)) is None:
            return None
        ns, day = parsed
        ns += round(float(timed[2].replace(",", ".")) * 1e9) if timed else 0
        if day[0] == _TIME_OF_DAY:
            if needs_date:
                return None
            if self._ns and ns + self._midnight_ns < self._ns[-1] - DAY_NS // 2:
                self._midnight_ns += DAY_NS
            ns += self._midnight_ns
        return self._append(ns, day, text)

    def add_elapsed(self, ns: int) -> int:
        return self._append(ns, (_ELAPSED, True, "", 0), None)

    def _append(self, ns: int, day: _Day, text: str | None) -> int:
        self._last = text
        self._ns.append(ns)
        self._day_numbers.append(self._days.setdefault(day, len(self._days)))
        return len(self._ns) - 1

    @property
    def undated(self) -> bool:
        """Its times count from --origin, or else from 1970."""
        return any(date in (_ELAPSED, _TIME_OF_DAY) for date, *_ in self._days)

    def unix_ns(self, places: Places, device: str) -> Stamps:
        """Of one meter's stamps in the order of the file. Asked only after the last line."""
        zone = self._options.zone_of(device)
        ns, wall = self.as_read(places, zone)
        if wall.any():
            ns[wall], self.zoneless = stamps.placed(ns[wall], zone, self._path), True
        return ns

    def as_read(self, places: Places, zone: tzinfo | None) -> tuple[Stamps, NDArray[np.bool_]]:
        """Those stamps, and which are a wall clock's. `zone` only tells what a zone's name means."""
        places = np.asarray(places, np.intc)
        ns = np.frombuffer(self._ns, np.int64)[places]
        written = {date for date, *_ in self._days}
        if self.undated:
            if len(written) > 1:
                raise InputError(
                    f"{self._path} has times both with and without a date; write them one way"
                )
            return ns + (self._options.table.origin_ns or 0), np.zeros(len(ns), bool)
        cells, told = (f"{date} 00:00" for date in written - {_OF_UNIX}), self._options.date_order
        order = stamps.date_order(cells, told, self._path, by_locale=self._by_locale)
        days, numbers = list(self._days), np.frombuffer(self._day_numbers, np.intc)[places]
        starts_ns, zoned = np.zeros(len(days), np.int64), np.zeros(len(days), bool)
        for number in np.unique(numbers):
            starts_ns[number], zoned[number] = self._start(days[number], order, zone)
        ns += starts_ns[numbers]
        return ns, ~zoned[numbers]

    def _start(self, day: _Day, order: dates.Order, zone: tzinfo | None) -> tuple[int, bool]:
        """What to add to the times of that day, and whether they are then Unix times."""
        date, zoned, name, hour = day
        if date == _OF_UNIX:
            return 0, True
        if (day_ns := dates.day_ns(date, order)) is None:
            raise InputError(f"{self._path} has the date {date!r}, which is none; mend it")
        if zoned or not name:
            return day_ns, zoned
        offset_s = printed_times.offset_s(name, day_ns + hour * HOUR_NS, zone)
        if offset_s is None and zone is None:
            raise InputError(
                f"{self._path} has times of {date}, and the name {name} does not tell their zone;"
                " give that with --timezone, such as America/Chicago or +08:00"
            )
        return day_ns - (offset_s or 0) * 10**9, offset_s is not None


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> tuple[int, _Day] | None:
    cell, zone_name = printed_times.plain(text)
    date, time = dates.split(cell)
    if (clock := dates.clock_ns(time)) is None or (date and not dates.is_date(date)):
        return None
    # A zone's name is looked up for each hour.
    return clock[0], (date, clock[1], zone_name, clock[0] // HOUR_NS if zone_name else 0)
