"""Collects what a tool's reader finds, gives it its times, and makes a power file of it."""

import re
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from joulemesh_collector.formats.power import contents, polls
from joulemesh_collector.formats.power.log_clock import LogClock, of_dated_lines
from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.trace import Floats, Stamps, Trace
from joulemesh_proto.channels import Channel
from joulemesh_proto.errors import InputError

_JITTER_NS = 2 * 10**9
_UNTIMED = -1
# As spreadsheets save them.
_SERIAL_DATE = re.compile(r"[45]\d{4}[.,]\d+", re.ASCII)
_UNIX_EXPONENT = re.compile(r"1\.\d{7,}e\+?0?9", re.ASCII | re.IGNORECASE)


@dataclass
class Series:
    """One meter's readings in the order of the file. NaN is a poll that gave none."""

    lines: "array[int]" = field(default_factory=lambda: array("i"))
    places: "array[int]" = field(default_factory=lambda: array("i"))
    """Of their own stamps in the log's clock."""
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, line: int, place: int, value: float) -> None:
        self.lines.append(line)
        self.places.append(place)
        self.values.append(value)

    @property
    def has_readings(self) -> bool:
        return bool((np.frombuffer(self.values) > 0).any())


class Log(contents.Contents):
    """A reading takes its time from its own line, else from a `date` line, else from --interval."""

    def __init__(
        self, path: Path, options: FileOptions, tool: str, sample: Iterable[str], stamp_it: str = ""
    ) -> None:
        """`sample` are some of its cells, which may show its decimal mark."""
        super().__init__(path)
        self.path, self.options, self._tool = path, options, tool
        self._stamp_it = stamp_it or "log it again through `ts %.s`"
        self.clock = LogClock(path, options)
        self.number = tokens.Numbers(path, options.table.decimal, sample)
        self._dated = Series()
        self.garbled: list[int] = []
        """The lines that look like rows, but cannot be read."""
        self._counted = False

    def place(self, line: int, time: str) -> int | None:
        """For `Series.add`. None, and the line is noted, if that is no time."""
        if not time:
            return _UNTIMED
        if (place := _place(self.clock, time)) is None:
            self.garbled.append(line)
        return place

    def between(self, number: int, line: str) -> None:
        """Takes a line that is no row."""
        if time := tokens.time_line(line):
            if (place := self.clock.add(time)) is not None:
                self._dated.add(number, place, 0)
            return
        words = re.split(r"[\s,;|]+", line[:200].strip())
        if sum(word[:1].isdigit() for word in words) > max(1, len(words) / 2):
            self.garbled.append(number)

    def wanted(self, names: Collection[str]) -> list[str]:
        """Those of the log's series that --column names, or all."""
        column = self.options.column
        if column is None or column.lower() == "all":
            return list(names)
        by_key = {tokens.key(name): name for name in names}
        asked = [column] if tokens.key(column) in by_key else re.split("[,+]", column)
        if unknown := [name for name in asked if tokens.key(name) not in by_key]:
            raise InputError(
                f"--column: {self.path} is {self._tool}, and has no power or energy under"
                f" {unknown[0]!r}; leave the option out, or choose from {', '.join(names)}"
            )
        return list(dict.fromkeys(by_key[tokens.key(name)] for name in asked))

    def channel(self, host: str, name: str, **place: Any) -> Channel:
        return contents.channel(host or self.options.device, name, **place)

    def readings(
        self, series: Series, channel: Channel, first_poll: int = 0
    ) -> tuple[Stamps, Floats]:
        """In order of time, with NaN where a poll gave none.

        With --interval, the first is `first_poll` intervals after the start.
        """
        stamps_ns, timed = self._stamps(series, channel.device, first_poll)
        values = np.frombuffer(series.values)[timed]
        read = np.isfinite(values)
        if missing := len(series.values) - int(read.sum()):
            message = (
                f"has no value or time for {channel.name} in {missing:,} of"
                f" {len(series.values):,} readings. They are left out."
            )
            self.warn("bad_readings", message, channel.device)
        self._check_one_run(stamps_ns, channel)
        rows = slice(None) if read.all() else read
        polls.check_one_meter(self, self.options, Trace(channel, stamps_ns[rows], values[rows]))
        if (np.diff(stamps_ns) < 0).any():
            order = np.argsort(stamps_ns, kind="stable")
            return stamps_ns[order], values[order]
        return stamps_ns, values

    def add(self, series: Series, channel: Channel, factor: float = 1.0) -> None:
        stamps_ns, values = self.readings(series, channel)
        self.add_trace(channel, stamps_ns, values * factor)

    def _stamps(self, series: Series, device: str, first_poll: int) -> tuple[Stamps, Any]:
        """The times of the readings that have one, and which those are."""
        places = np.frombuffer(series.places, np.intc)
        if (timed := places != _UNTIMED).all():
            return self.clock.unix_ns(places, device), slice(None)
        if 2 * timed.sum() > len(places):
            return self.clock.unix_ns(places[timed], device), timed
        lines, dated = series.lines, self._dated.lines
        if dated:
            nearest = of_dated_lines(lines, dated)
            if 2 * (timed := nearest >= 0).sum() > len(lines):
                places = np.frombuffer(self._dated.places, np.intc)
                return self.clock.unix_ns(places[nearest[timed]], device), timed
        if (step_ns := self.options.table.interval_ns) is None:
            seen = "several readings of one meter to each time" if len(dated) > 1 else "no times"
            raise self.error(
                f"is {self._tool} with {seen}; give the time between its polls, such as"
                f" --interval 1s, or {self._stamp_it}. Hosts need `HOST: ` before each line"
            )
        if step_ns * len(lines) > 10**18:
            raise InputError(f"--interval: {self.path} would span decades; check it")
        self._counted = True
        start_ns = self.options.table.origin_ns or 0
        return start_ns + step_ns * (first_poll + np.arange(len(lines))), slice(None)

    def _check_one_run(self, stamps_ns: Stamps, channel: Channel) -> None:
        """Two logs in one file would pass as one meter's, and be averaged."""
        steps = np.diff(stamps_ns)
        stretches = np.split(stamps_ns, np.flatnonzero(steps < -_JITTER_NS)[:1000] + 1)
        spans = sorted((each.min(), each.max()) for each in stretches if len(each))
        overlap = any(b[0] < a[1] - _JITTER_NS for a, b in pairwise(spans))
        if overlap and (steps > 0).any():
            raise self.error(
                f"has {channel.name} more than once for the same time, as if of several"
                " hosts or runs; give each as a file of its own, or begin each line with `HOST: `"
            )

    def finish(self, read: Collection[str], hint: str = "") -> PowerFile:
        """`read` are the log's own names for what was read."""
        if not any(len(trace.values) for trace in self.traces):
            seen = f" (line {self.garbled[0]} cannot be read)" if self.garbled else ""
            raise self.error(
                f"is {self._tool}, but has no reading of power or energy{seen};"
                f" {hint or 'check that the tool shows any on this machine'}"
            )
        if self.garbled:
            seen = f"({len(self.garbled):,}; the first is line {self.garbled[0]})"
            if len(self.garbled) > max(2, *(len(trace.values) / 2 for trace in self.traces)):
                raise self.error(
                    f"is {self._tool}, but many rows have no time or do not fit their"
                    f" header {seen}; give it as the tool wrote it"
                )
            self.warn("log_garbled", f"has rows that cannot be read {seen}. They are left out.")
        undated = (self._counted or self.clock.undated) and self.options.table.origin_ns is None
        if undated:
            message = "has no dates, so its times count from 1970. --origin places them."
            self.note("stamps_undated", "info", message)
        return self.power_file(
            zoneless=self.clock.zoneless,
            has_columns=True,
            undated=self.path if undated else None,
            read_as=f"{self._tool}, from {', '.join(dict.fromkeys(read))}"
            + (", polled every --interval" if self._counted else ""),
        )


def first_rows(head: str, layout: tokens.Layout) -> list[tokens.Row]:
    """None if that is not the tool's table, or has a script's own times, such as elapsed ones."""
    rows = list(islice(layout.rows(head), 500)) if layout.recognizes(head) else []
    clock = LogClock(Path(), FileOptions(""))
    return rows if any(not row.time or _place(clock, row.time) is not None for row in rows) else []


def _place(clock: LogClock, time: str) -> int | None:
    if (place := clock.add(time)) is not None:
        return place
    if _SERIAL_DATE.fullmatch(time):
        since = timedelta(milliseconds=round(float(time.replace(",", ".")) * 86_400_000))
        return clock.add((datetime.fromisoformat("1899-12-30") + since).isoformat())
    return clock.add(f"{float(time):.6f}") if _UNIX_EXPONENT.fullmatch(time) else None
