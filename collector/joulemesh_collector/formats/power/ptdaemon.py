"""SPEC PTDaemon's log of a power analyzer's readings, which MLPerf Inference keeps as spl.txt."""

import csv
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import dates, stamps, text
from joulemesh_collector.formats.json_documents import as_float
from joulemesh_collector.formats.power import polls
from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.errors import InputError

NAME = "a PTDaemon log (spl.txt)"

_FIRST = re.compile(r'^[ "]*Time[ "]*([,;\t|])[ "]*\d[^\n]{10,40}?\1[ "]*Watts[ "]*\1', re.I | re.M)
# A reading whose first word is garbled still counts. The daemon's own messages begin with a time.
_READING = re.compile(r'[ "]*Time[ "]*[,;\t|]|[^,;\t|:]*[,;\t|].{10,40}?[,;\t|][ "]*Watts', re.I)
_SESSION_DAY = re.compile(r"\d{4}-\d\d-\d\d(?=_)")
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

    def placed_at(self, stamps_ns: Stamps, device: str, source: Path | str) -> PowerFile:
        log = Contents(source, device)
        wall = channel(device, "power", boundary="wall", meter="ptdaemon")
        advice = "They are left out; check the analyzer's range and wiring."
        log.add_positive(wall, stamps_ns, self.watts, advice)
        if self.cut:
            log.warn("log_cut", "ends within a line, which is left out. Check that it is whole.")
        return log.power_file(zoneless=not self.zoned)


def recognizes(head: str) -> bool:
    return _FIRST.search(head) is not None


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = readings(content, path, options.date_order)
    zone = options.zone_of(options.device)
    placed = log.clock_ns if log.zoned else stamps.placed(log.clock_ns, zone, path)
    file = log.placed_at(placed, options.device, path)
    for trace in file.traces:
        polls.check_one_meter(Contents(path), options, trace)
    return file


def readings(
    content: str, path: Path, told: dates.Order = None, near_ns: int | None = None
) -> Readings:
    """`near_ns` is a time known to be close to them, which settles a date such as 01-02-2026."""
    numbers, cells, watts, marks, cut = array("i"), text.Packed(), array("d"), set(), False
    for number, row in _rows(content, path):
        if not row:
            cut = True
            continue
        numbers.append(number)
        cells.append(row[1])
        watts.append(_watts(row[3], path, number))
        marks.add(row[11] if len(row) > 11 else "")
    if not numbers:
        raise InputError(f"{path} is cut off within its first reading; copy it again")
    told = told or _order_near((cells[0], cells[-1]), near_ns or _session_day_ns(marks))
    order = stamps.date_order(cells, told, path)
    clock_ns, zoned = array("q"), set()
    for number, cell in zip(numbers, cells, strict=True):
        if (time := stamps.parse(cell, order)) is None:
            raise InputError(f"{path}, line {number}: {cell!r} is no time; mend or remove it")
        clock_ns.append(time[0])
        zoned.add(time[1])
    if len(zoned) > 1:
        raise InputError(f"{path} has times both with and without a zone; write them one way")
    return Readings(
        clock_ns=np.frombuffer(clock_ns, np.int64),
        watts=np.where(np.abs(watts) <= _MOST_WATTS, watts, np.nan),
        zoned=zoned.pop(),
        ranging=all(mark.endswith("_ranging") for mark in marks),
        cut=cut,
    )


def _rows(content: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each reading; no cells for a last one that is cut off."""
    if (first := _FIRST.search(content)) is None:
        raise InputError(f"{path} has no line of the form Time,...,Watts,...; copy it again")
    last = content.count("\n") + 1
    for number, line in enumerate(text.lines(content), 1):
        if not _READING.match(line):
            continue
        split = csv.reader(
            [line[:4096].replace("\r", "")], delimiter=first[1], skipinitialspace=True
        )
        row = [cell.strip() for cell in next(split)]
        # Only a separator after the watts shows that all their digits are there.
        if number == last and len(row) < 5:
            yield number, []
        elif len(row) < 4 or row[2].lower() != "watts" or "".join(row[4:5]).isdecimal():
            raise InputError(
                f"{path}, line {number}: not of the form Time,...,Watts,...; mend or remove it"
            )
        else:
            yield number, row


def _watts(cell: str, path: Path, number: int) -> float:
    # PTDaemon groups no thousands, so a lone comma is a spreadsheet's decimal one.
    watts = as_float(cell.replace(",", "."))
    if np.isnan(watts) and any(char.isdecimal() for char in cell):
        raise InputError(f"{path}, line {number}: {cell!r} is no plain number; write it as 1234.5")
    return watts


def _session_day_ns(marks: set[str]) -> int | None:
    """MLPerf's power workflow begins each mark with the day of its session, year first."""
    days = [match[0] for mark in marks if (match := _SESSION_DAY.match(mark))]
    return dates.day_ns(min(days), None) if days else None


def _order_near(ends: tuple[str, str], near_ns: int | None) -> dates.Order:
    """The only order that puts the first and the last stamp close to that time."""
    near = [
        order
        for order in dates.ORDERS[:2]
        if near_ns is not None
        and all(
            (time := stamps.parse(cell, order)) and abs(time[0] - near_ns) < _NEAR_NS
            for cell in ends
        )
    ]
    return near[0] if len(near) == 1 else None
