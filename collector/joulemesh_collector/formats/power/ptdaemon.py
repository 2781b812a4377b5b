"""SPEC PTDaemon's log of a power analyzer's readings, which MLPerf Inference keeps as spl.txt."""

import re
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import dates, stamps, text
from joulemesh_collector.formats.json_documents import as_float
from joulemesh_collector.formats.power import polls
from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power.log_clock import LogClock
from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.errors import InputError

NAME = "a PTDaemon log (spl.txt)"

_FIRST = re.compile(
    r'^[ "]*Time[ "]*([,;\t|])[ "]*(\d[^\n]{10,40}?)\1[ "]*Watts[ "]*\1', re.I | re.M
)
# A reading whose first word is garbled still counts. The daemon's own messages begin with a time.
_READING = re.compile(r'[ "]*Time[ "]*[,;\t|]|[^,;\t|:]*[,;\t|].{10,40}?[,;\t|][ "]*Watts', re.I)
# MLPerf's power workflow begins each mark with the day of its session, year first.
_SESSION_DAY = re.compile(r'Mark[ "]*[,;\t|][ "]*(\d{4}-\d\d-\d\d)_', re.I)
_NEAR_NS = 3 * dates.DAY_NS
_MOST_WATTS = 1e10


@dataclass(frozen=True)
class Readings:
    clock_ns: Stamps
    """As the clock read, in no zone unless `zoned`."""
    watts: Floats
    """The sum of the analyzer's channels. PTDaemon writes a negative number for an error."""
    zoned: bool
    ranging: bool
    """All of them carry the mark of a ranging run."""
    cut: bool

    def placed_at(self, stamps_ns: Stamps, device: str, source: Path | str) -> Contents:
        log = Contents(source, device)
        wall = channel(device, "power", boundary="wall", meter="ptdaemon")
        advice = "They are left out; check the analyzer's range and wiring."
        log.add_positive(wall, stamps_ns, self.watts, advice)
        if self.cut:
            log.warn("log_cut", "ends within a line, which is left out. Check that it is whole.")
        return log


def recognizes(head: str) -> bool:
    return _FIRST.search(head) is not None


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    read = readings(content, path, options.date_order)
    zone = options.zone_of(options.device)
    placed = read.clock_ns if read.zoned else stamps.placed(read.clock_ns, zone, path)
    log = read.placed_at(placed, options.device, path)
    for trace in log.traces:
        polls.check_one_meter(log, options, trace)
    return log.power_file(zoneless=not read.zoned)


def readings(
    content: str, path: Path, told: dates.Order = None, near_ns: int | None = None
) -> Readings:
    """`near_ns` is a time known to be close to them, which settles a date such as 01-02-2026."""
    if (first := _FIRST.search(content)) is None:
        raise InputError(f"{path} has no line of the form Time,...,Watts,...; copy it again")
    if near_ns is None and (session := _SESSION_DAY.search(content)):
        near_ns = dates.day_ns(session[1], None)
    order = told or _order_near(first[2].strip(' "'), near_ns)
    clock = LogClock(path, FileOptions("", date_order=order))
    places, watts, ranging, cut = array("i"), array("d"), True, False
    last = content.count("\n") + 1
    for number, line in enumerate(text.lines(content), 1):
        if not _READING.match(line):
            continue
        row = tokens.cells(line[:4096], first[1])
        # Only a separator after the watts shows that all their digits are there.
        if cut := number == last and len(row) < 5:
            break
        if len(row) < 4 or row[2].lower() != "watts" or "".join(row[4:5]).isdecimal():
            raise InputError(
                f"{path}, line {number}: not of the form Time,...,Watts,...; mend or remove it"
            )
        if (place := clock.add(row[1], needs_date=True)) is None:
            raise InputError(f"{path}, line {number}: {row[1]!r} is no time; mend or remove it")
        places.append(place)
        watts.append(_watts(row[3], path, number))
        ranging &= len(row) > 11 and row[11].endswith("_ranging")
    if not places:
        raise InputError(f"{path} is cut off within its first reading; copy it again")
    clock_ns, wall = clock.as_read(places, None)
    if wall.any() != wall.all():
        raise InputError(f"{path} has times both with and without a zone; write them one way")
    plausible = np.where(np.abs(watts) <= _MOST_WATTS, watts, np.nan)
    return Readings(clock_ns, plausible, zoned=not wall.any(), ranging=ranging, cut=cut)


def _watts(cell: str, path: Path, number: int) -> float:
    # PTDaemon groups no thousands, so a lone comma is a spreadsheet's decimal one.
    watts = as_float(cell.replace(",", "."))
    if np.isnan(watts) and any(char.isdecimal() for char in cell):
        raise InputError(f"{path}, line {number}: {cell!r} is no plain number; write it as 1234.5")
    return watts


def _order_near(stamp: str, near_ns: int | None) -> dates.Order:
    """The only order that puts a stamp close to that time."""
    near = [
        order
        for order in dates.ORDERS[:2]
        if near_ns and (time := stamps.parse(stamp, order)) and abs(time[0] - near_ns) < _NEAR_NS
    ]
    return near[0] if len(near) == 1 else None
