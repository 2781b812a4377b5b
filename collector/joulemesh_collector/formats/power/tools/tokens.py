"""Splits a tool's output into rows and cells, however it was stamped, wrapped or saved again."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from joulemesh_collector.formats import text
from joulemesh_collector.formats.power.printed_times import is_time
from joulemesh_collector.formats.power.table import numbers
from joulemesh_proto import limits
from joulemesh_proto.errors import InputError

SPACES = " "
_SEPARATORS = ("\t", ",", ";", "|", SPACES)
TIME_KEYS = ("timeofdayseconds", "timestamp", "datetime", "time", "ts", "epoch", "date")
_TIME_KEY = re.compile(r"time|elapsed|unix|wall|t$|secs?$|seconds")
HOST_KEYS = ("host", "hostname", "nodename", "machine", "server")

_ZONE = r"(?: ?[AP]M)?(?: ?(?:Z|[+-]\d\d:?\d\d)| [A-Z]{2,4}T(?= )| UTC)?"
_CLOCK = r"\d\d?:\d\d:\d\d(?:\.\d+)?" + _ZONE
_STAMP = (
    rf"1\d{{9}}(?:\.\d+|\d{{3}}|\d{{6}}|\d{{9}})?"
    rf"|(?:\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}[ T_,]|[A-Z][a-z]{{2}} [A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}"
    r"(?:(?<=[A-Z]) 20\d\d)?"
)
_YEARLESS_DAY = r"(?:[A-Z][a-z]{2} [ \d]\d )?"
"""Plain `ts` writes no year, so only its time of day is of use."""
_HOST = r"[A-Za-z][\w.-]*|\d+(?:\.\d+){3}"
# What `ts`, a shell loop and pdsh put before a line, in either order.
_PREFIX = re.compile(
    rf"\s*(?:({_HOST}): )?(?:\[?{_YEARLESS_DAY}({_STAMP})\]?(?:\s*[,;|:]|\s|$))?(?:\s*({_HOST}): )?",
    re.ASCII,
)
_TIME_LABEL = re.compile(r"(?:time(?:stamp)?|date)?[\s|:=,;#*\[\]\"-]*", re.IGNORECASE)
_NOISE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\0\r\ufeff]")
_OF_ROW = re.compile(r"(?<![^\s,;|])\d|\d,$")
"""A number, which more headings before a header would not have."""
_LIST = re.compile(r"(?<=,)\[[^\"]*?\]+(?=,|$)")
_UNITS = ("", "w", "watt", "watts", "j")


def key(heading: str) -> str:
    """A heading without its letter case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", heading.lower().replace("µ", "u"))


def lines(content: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, by number, without colour codes."""
    number = 0
    for piece in text.pieces(content):
        if any(sign in piece for sign in "\x1b\0\r\ufeff"):
            piece = _NOISE.sub("", piece)
        if not piece.isascii():
            piece = unicodedata.normalize("NFKC", piece.replace("µ", "u"))
        for line in piece.split("\n"):
            number += 1
            if line and not line.isspace():
                yield number, line


def cells(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    if '"' not in line:
        # amd-smi writes lists without quotes.
        parts = (_LIST.sub("", line) if "[" in line else line).split(separator)
    else:
        short = line[: csv.field_size_limit()].replace("\r", "")
        parts = next(csv.reader([short], delimiter=separator, skipinitialspace=True))
    return [part.strip() for part in parts]


def prefix(line: str) -> tuple[str, str, str]:
    """The host and the time before a line, each perhaps empty, and the rest of it."""
    match = _PREFIX.match(line)
    if match is None or not match.end():
        return "", "", line
    host = match[1] or match[3] or ""
    return "" if key(host) in TIME_KEYS else host, match[2] or "", line[match.end() :]


def time_line(line: str) -> str:
    """The time on a line that has nothing else, as `date` prints between polls; else ""."""
    rest = _TIME_LABEL.sub("", line.strip(' \t#=*-[]|,;"'), 1)
    return rest if 7 < len(rest) < 60 and (re.fullmatch(_CLOCK, rest) or is_time(rest)) else ""


class Numbers:
    """Reads the numbers of one file, with the decimal mark that the user or its cells tell."""

    def __init__(self, path: Path, mark: str | None, sample: Iterable[str]) -> None:
        shown = numbers.marks(sample).keys() & {".", ","}
        self._path, self._mark = path, mark or (shown.pop() if len(shown) == 1 else None)

    def __call__(self, cell: str) -> float:
        """NaN for anything but a number from 0 up."""
        try:
            value = float(cell) if self._mark != "," else self._spelled(cell)
        except ValueError:
            value = self._spelled(cell)
        return value if 0 <= value < limits.LARGEST else math.nan

    def _spelled(self, cell: str) -> float:
        if numbers.suffix(cell).lower() not in _UNITS:
            return math.nan
        fitting = next(iter(numbers.marks([cell])), ".")
        if fitting == ".," and "," in cell and self._mark is None:
            raise InputError(
                f"{self._path} has the number {cell}, whose comma may group thousands; say"
                " which with --decimal point or --decimal comma"
            )
        return numbers.value(cell, fitting if len(fitting) == 1 else self._mark or ".")


@dataclass(frozen=True, eq=False)
class Header:
    text: str
    names: list[str]
    keys: list[str]
    separator: str
    prefixed: bool
    """Its own line has a time or a host before it, and so have the rows."""

    def find(self, keys: Collection[str]) -> int | None:
        """The column of the first of those keys that it has."""
        return next((self.keys.index(each) for each in keys if each in self.keys), None)


@dataclass(slots=True)
class Row:
    line: int
    header: Header
    cells: list[str]
    """One for each heading."""
    time: str
    """From its own cells or from before them, if it has one."""
    host: str


@dataclass(frozen=True)
class Layout:
    """How a tool that prints tables is told, and how its lines are made fit to split."""

    hint: re.Pattern[str]
    """Found in its header, and seldom elsewhere."""
    is_header: Callable[[Collection[str]], bool]
    mend: Callable[[str], str] = str
    ragged: bool = False
    """Its rows may end early."""
    hosts: tuple[str, ...] = (*HOST_KEYS, "node")

    def recognizes(self, head: str) -> bool:
        return bool(self.hint.search(head)) and any(self.header(line) for _, line in lines(head))

    def header(self, line: str) -> Header | None:
        if not self.hint.search(line):
            return None
        *before, rest = prefix(line)
        for separator in _SEPARATORS:
            names = cells(rest.replace("#", " ", 1) if "#" in rest[:12] else rest, separator)
            if self.is_header(keys := [key(name) for name in names]):
                return Header(rest, names, keys, separator, any(before))
        return None

    def sample(self, content: str) -> Iterator[str]:
        return (cell for row in islice(self.rows(content), 500) for cell in row.cells)

    def rows(
        self, content: str, between: Callable[[int, str], None] = lambda number, line: None
    ) -> Iterator[Row]:
        """Those under the tool's headers. Every other line goes to `between`."""
        header = None
        cut_off = -1 if content.endswith("\n") else content.count("\n") + 1
        date = time = host = None
        for number, line in _with_quoted_breaks(lines(content)):
            before = line.removesuffix(header.text) if header else line
            if header and before != line and (not before or _OF_ROW.search(before)):
                # A logger that was killed leaves half a row before its successor's header.
                if prefix(before)[2]:
                    between(number, before)
                header = replace(header, prefixed=header.prefixed and bool(before))
            elif found := self.header(line):
                header, host = found, found.find(self.hosts)
                time = header.find([*TIME_KEYS, *filter(_TIME_KEY.match, header.keys)])
                date = header.find(["date"]) if time == header.find(["time"]) else None
            elif header is None or (split := self._split(line, header, time is None)) is None:
                between(number, line)
            elif number != cut_off or len(split[2]) >= len(header.keys) or self.ragged:
                named, stamp, row = split
                row += [""] * (len(header.keys) - len(row))
                if time is not None and not stamp:
                    stamp = row[time] if date is None else f"{row[date]} {row[time]}"
                yield Row(number, header, row, stamp, named if host is None else row[host])

    def _split(
        self, line: str, header: Header, timeless: bool
    ) -> tuple[str, str, list[str]] | None:
        mend, width = self.mend, len(header.keys)
        host, time, row = "", "", [] if header.prefixed else cells(mend(line), header.separator)
        if header.prefixed or (timeless and len(row) > width):
            host, time, rest = prefix(line)
            row = cells(mend(rest), header.separator)
        elif timeless and len(row) == width and header.separator != SPACES and " " in row[0]:
            host, time, row[0] = prefix(row[0])
        if timeless and not time and (":" in line or not any(row[1:])) and time_line(line):
            return None
        if len(row) == width or (
            header.separator != SPACES and len(row) > 1 and not any(row[width:])
        ):
            return host, time, row[:width]
        return (host, time, row) if self.ragged and 1 < len(row) < width else None


def _with_quoted_breaks(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """A line that ends within quotes goes on in the next, if that closes them."""
    for number, line in numbered:
        if '"' not in line or line.count('"') % 2 == 0 or not (below := next(numbered, None)):
            yield number, line
        elif below[1].count('"') % 2:
            yield number, f"{line} {below[1]}"
        else:
            yield from ((number, line), below)
