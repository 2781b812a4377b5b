"""The rows of nvidia-smi's CSV, as columns under the fields' plain names."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.formats import text
from joulemesh_collector.formats.power.log_clock import LogClock
from joulemesh_collector.formats.power.table import headings
from joulemesh_collector.formats.power.table.grid import Codes
from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_proto.errors import InputError

QUERY = "nvidia-smi --query-gpu=timestamp,index,name,power.draw --format=csv -lms 100"
POWER_FIELD = re.compile(r"(module\.)?power\.draw(\.average|\.instant)?")

_HEADER = re.compile(r"""(?:^|[,;\t|])[ "']*(?:module\.)?power\.draw""", re.IGNORECASE)
_KEPT = re.compile(
    rf"{POWER_FIELD.pattern}|timestamp|hostname|index|uuid|pci\.bus_id|serial|name|compute_cap"
    r"|id|clocks_event_reasons\.\w+"
)
_ALIASES = {
    "gpu_uuid": "uuid",
    "gpu_name": "name",
    "gpu_bus_id": "pci.bus_id",
    "gpu_serial": "serial",
}
# What scripts call the columns that they add.
_ALIASES |= dict.fromkeys(("host", "node", "nodename", "node_name", "host_name"), "hostname")
_ALIASES |= dict.fromkeys(("gpu_id", "gpuid", "gpu_index", "gpu_idx"), "index")
_ALIASES |= dict.fromkeys(
    ("gpu", "card", "slot", "device", "device_id", "rank", "local_rank"), "id"
)
_WATTS = re.compile(r"\+?(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?)\s*w?", re.ASCII | re.IGNORECASE)
_ABSENT = re.compile(r"\[.*\]|n/a|not supported|", re.IGNORECASE)
# Larger values are error codes in disguise, such as all ones.
_MOST_WATTS = 1e5

Rows = NDArray[np.int32]
_Kept = dict[str, int]
"""The columns of a header's fields that are read."""


@dataclass(frozen=True)
class Column:
    codes: NDArray[np.uint32]
    texts: list[str]
    """For each code. That of a cell that holds no value, such as [N/A], is empty."""

    def numbers(self, convert: Callable[[str], float], rows: Rows) -> Floats:
        return np.array(list(map(convert, self.texts)))[self.codes[rows]]


@dataclass(frozen=True)
class Table:
    stamps_ns: Stamps
    wall: NDArray[np.bool_]
    """Which of them are a wall clock's, and so need a zone."""
    columns: dict[str, Column]
    garbled: list[int]
    """The numbers of the lines that are no row."""
    cut: bool

    def said(self, field: str, rows: Rows) -> set[str]:
        column = self.columns.get(field)
        return {column.texts[c] for c in np.unique(column.codes[rows])} - {""} if column else set()

    def watts(self, field: str, rows: Rows) -> Floats:
        """NaN where there is no reading."""
        return self.columns[field].numbers(_watts, rows)

    def has_watts(self, field: str) -> bool:
        return not all(math.isnan(_watts(cell)) for cell in self.columns[field].texts)


def is_log(line: str) -> bool:
    """A header with another name for its times is a script's own, and that of a plain table."""
    fields = _header(line)[0]
    timed = any(headings.words(field) & headings.TIME for field in fields)
    return bool(fields) and ("timestamp" in fields or not timed)


def field_name(cell: str) -> str:
    """Without its unit, and as today's drivers spell it."""
    if (unit := headings.stated_unit(cell)) and unit.factor != 1:
        # nvidia-smi writes watts, so this is a script's column, as in a plain table.
        return cell
    name = re.sub(r"\s*[\[(]\w*%?[\])]$", "", cell.strip(" \t\"'\ufeff")).lower()
    return _ALIASES.get(name, name).replace("clocks_throttle_", "clocks_event_")


def read(path: Path, content: str, options: FileOptions) -> Table:
    columns: dict[str, tuple[array[int], Codes]] = defaultdict(lambda: (array("I"), Codes({"": 0})))
    clock, places, garbled, shown = LogClock(path, options), array("i"), array("q"), ""
    last = content.count("\n") + 1
    for kept, rows in groupby(_rows(path, content, last), itemgetter(0)):
        own = [(*columns[field], i) for field, i in kept.items() if field != "timestamp"]
        for codes, _, _ in own:
            codes.extend([0] * (len(places) - len(codes)))
        for _, number, line, cells in rows:
            if not cells or (place := clock.add(cells[kept["timestamp"]], needs_date=True)) is None:
                garbled.append(number)
                shown = shown or line[:80]
                continue
            places.append(place)
            for codes, known, i in own:
                codes.append(known[cells[i]])
    if not places and not garbled:
        raise InputError(f"{path} has a header but no rows; check that nvidia-smi ran")
    if len(places) < len(garbled):
        raise InputError(
            f"{path}, line {garbled[0]}: {shown!r} does not fit the header, or has no time like"
            " 2026/01/05 10:00:00.000; give the file as nvidia-smi wrote it"
        )
    made = {}
    for field, (codes, known) in columns.items():
        codes.extend([0] * (len(places) - len(codes)))
        texts = ["" if _ABSENT.fullmatch(cell) else cell for cell in known]
        made[field] = Column(np.frombuffer(codes, np.uint32), texts)
    cut = last in garbled[-1:]
    lines = garbled.tolist()[: -1 if cut else None]
    return Table(*clock.as_read(places, options.zone), made, lines, cut)


def _header(line: str) -> tuple[list[str], str]:
    """Its fields, or none unless one is of power; and its separator."""
    separator = max(",;\t|", key=line.count)
    fields = list(map(field_name, tokens.cells(line, separator))) if _HEADER.search(line) else []
    return fields if any(map(POWER_FIELD.fullmatch, fields)) else [], separator


def _rows(path: Path, content: str, last: int) -> Iterator[tuple[_Kept, int, str, list[str]]]:
    """Each line below the first header, with its number and its cells; none if they do not fit."""
    header, separator, width = "", ",", 0
    kept: _Kept = {}
    previous: list[str] = []
    for number, line in enumerate(text.lines(content), 1):
        if header and line.endswith(header):
            # A logger that was killed leaves half a row before its successor's header.
            if line.removesuffix(header).strip("\ufeff "):
                yield kept, number, line, []
        elif "draw" in line.lower() and _header(line)[0]:
            header, (fields, separator) = line, _header(line)
            kept = {field: i for i, field in enumerate(fields) if _KEPT.fullmatch(field)}
            width, previous = len(fields), []
            if "timestamp" not in kept:
                raise InputError(f"{path} has no timestamp column; log with `{QUERY}`")
        elif header and line.strip(",;\t|\"' ") and not line.startswith("#"):
            cells = tokens.cells(line, separator)
            unended = number == last and width - 1 in kept.values()
            if len(cells) != width or (unended and previous and _cut(cells[-1], previous[-1])):
                yield kept, number, line, []
            else:
                previous = cells
                yield kept, number, line, cells


def _cut(cell: str, above: str) -> bool:
    """Whether a file's very last cell lacks decimals or other text that the one above it has."""
    if _ABSENT.fullmatch(above):
        return True
    return len(cell.lstrip("0123456789")) < len(above.lstrip("0123456789"))


def _watts(cell: str) -> float:
    match = _WATTS.fullmatch(cell)
    watts = float(match[1].replace(",", ".")) if match else 0.0
    return watts if 0 < watts < _MOST_WATTS else math.nan
