"""The rows of nvidia-smi's CSV, as columns under the fields' plain names."""

import csv
import functools
import math
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.formats import stamps, text
from joulemesh_collector.formats.power.table import headings
from joulemesh_collector.formats.power.table.grid import Codes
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
_SECONDS = re.compile(r"(.* \d\d:\d\d):([0-5]\d)\.(\d{3})")
_WATTS = re.compile(r"\+?(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?)\s*w?", re.ASCII | re.IGNORECASE)
_ABSENT = re.compile(r"\[.*\]|n/a|not supported|", re.IGNORECASE)
# Larger values are error codes in disguise, such as all ones.
_MOST_WATTS = 1e5


Rows = NDArray[np.int32]


@dataclass(frozen=True)
class Column:
    codes: NDArray[np.uint32]
    texts: list[str]
    """For each code. That of a cell that holds no value, such as [N/A], is empty."""

    def said(self, rows: Rows) -> set[str]:
        return {self.texts[code] for code in np.unique(self.codes[rows])} - {""}

    def numbers(self, convert: Callable[[str], float], rows: Rows) -> Floats:
        return np.array(list(map(convert, self.texts)))[self.codes[rows]]


@dataclass(frozen=True)
class Table:
    stamps_ns: Stamps
    """A wall clock's, unless `zoned`."""
    zoned: NDArray[np.bool_]
    columns: dict[str, Column]
    garbled: list[int]
    """The numbers of the lines that are no row."""
    cut: bool

    def watts(self, field: str, rows: Rows) -> Floats:
        """NaN where there is no reading."""
        return self.columns[field].numbers(_watts, rows)

    def has_watts(self, field: str) -> bool:
        return not all(math.isnan(_watts(cell)) for cell in self.columns[field].texts)


def is_log(line: str) -> bool:
    """A header with another name for its times is a script's own, and that of a plain table."""
    fields = _header(line)[0] if is_header(line) else []
    timed = any(headings.words(field) & headings.TIME for field in fields)
    return bool(fields) and ("timestamp" in fields or not timed)


def is_header(line: str) -> bool:
    return bool(_HEADER.search(line)) and any(map(POWER_FIELD.fullmatch, _header(line)[0]))


def field_name(cell: str) -> str:
    """Without its unit, and as today's drivers spell it."""
    name = re.sub(r"\s*[\[(]\w*%?[\])]$", "", cell.strip(" \t\"'\ufeff")).lower()
    return _ALIASES.get(name, name).replace("clocks_throttle_", "clocks_event_")


def read(path: Path, content: str) -> Table:
    columns: dict[str, tuple[array[int], Codes]] = {}
    times, zoned, garbled, shown = array("q"), bytearray(), array("q"), ""
    last = content.count("\n") + 1
    for number, line, row in _rows(path, content, last):
        stamp = _stamp(row.pop("timestamp")) if row else None
        if row is None or stamp is None:
            garbled.append(number)
            shown = shown or line[:80]
            continue
        for field, cell in row.items():
            if field not in columns:
                columns[field] = array("I"), Codes({"": 0})
            codes, known = columns[field]
            if len(codes) < len(times):
                codes.extend([0] * (len(times) - len(codes)))
            codes.append(known[cell])
        times.append(stamp[0])
        zoned.append(stamp[1])
    if not times and not garbled:
        raise InputError(f"{path} has a header but no rows; check that nvidia-smi ran")
    if len(times) < len(garbled):
        raise InputError(
            f"{path}, line {garbled[0]}: {shown!r} does not fit the header, or has no time like"
            " 2026/01/05 10:00:00.000; give the file as nvidia-smi wrote it"
        )
    made = {}
    for field, (codes, known) in columns.items():
        codes.extend([0] * (len(times) - len(codes)))
        texts = ["" if _ABSENT.fullmatch(cell) else cell for cell in known]
        made[field] = Column(np.frombuffer(codes, np.uint32), texts)
    cut = last in garbled[-1:]
    lines = garbled.tolist()[: -1 if cut else None]
    return Table(np.frombuffer(times, np.int64), np.frombuffer(zoned, np.bool_), made, lines, cut)


def _stamp(cell: str) -> tuple[int, bool] | None:
    if (match := _SECONDS.fullmatch(cell)) and (minute := _minute(match[1])):
        return minute[0] + int(match[2] + match[3]) * 10**6, False
    return stamps.parse(cell)


_minute = functools.lru_cache(maxsize=64)(stamps.parse)


def _header(line: str) -> tuple[list[str], str]:
    separator = max(",;\t|", key=line.count)
    return [field_name(cell) for cell in _cells(line, separator)], separator


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]


def _rows(path: Path, content: str, last: int) -> Iterator[tuple[int, str, dict[str, str] | None]]:
    """Each line below the first header, by number; None for one that does not fit its header."""
    header, separator, width = "", ",", 0
    kept: dict[str, int] = {}
    previous: list[str] = []
    for number, line in enumerate(text.lines(content), 1):
        if header and line.endswith(header):
            # A logger that was killed leaves half a row before its successor's header.
            if line.removesuffix(header).strip("\ufeff "):
                yield number, line, None
        elif "draw" in line.lower() and is_header(line):
            header, (fields, separator) = line, _header(line)
            kept = {field: i for i, field in enumerate(fields) if _KEPT.fullmatch(field)}
            width, previous = len(fields), []
            if "timestamp" not in kept:
                raise InputError(f"{path} has no timestamp column; log with `{QUERY}`")
        elif header and line.strip(",;\t|\"' ") and not line.startswith("#"):
            cells = _cells(line, separator)
            unended = number == last and width - 1 in kept.values()
            if len(cells) != width or (unended and previous and _cut(cells[-1], previous[-1])):
                yield number, line, None
            else:
                previous = cells
                yield number, line, {field: cells[i].strip() for field, i in kept.items()}


def _cut(cell: str, above: str) -> bool:
    """Whether a file's very last cell lacks decimals or other text that the one above it has."""
    if _ABSENT.fullmatch(above.strip()):
        return True
    return len(cell.strip().lstrip("0123456789")) < len(above.strip().lstrip("0123456789"))


def _watts(cell: str) -> float:
    match = _WATTS.fullmatch(cell)
    watts = float(match[1].replace(",", ".")) if match else 0.0
    return watts if 0 < watts < _MOST_WATTS else math.nan
