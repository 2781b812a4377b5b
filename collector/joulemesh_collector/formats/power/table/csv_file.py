"""A table in text: finds what parts its cells, and its header among the title rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from joulemesh_collector.formats import dates, stamps, text
from joulemesh_collector.formats.power.table import grid, headings, numbers, reader
from joulemesh_collector.formats.power.table.grid import Header
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_proto.errors import InputError

NAME = "a CSV table with a column of times and one of power or energy"
TOP_ROWS = 150

_SEPARATORS = ("\t", ";", ",", "|", grid.ALIGNED, " ")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_ELAPSED = re.compile(r"[-+']?[.,]?\d")
_ONLY_HEADINGS = ("time", "timestamp", "date", "datetime", "t")

Rank = tuple[bool, bool, int]
"""Higher is likelier: whether times follow a row, whether it names a time, how many follow."""


def recognizes(head: str) -> bool:
    return header(head) is not None


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    if (found := header(content[: text.HEAD_BYTES])) is None:
        raise InputError(f"{path} has no column of times; give {NAME}")
    return reader.read(grid.Grid(path, content, found, options))


def header(head: str, separators: tuple[str, ...] = _SEPARATORS) -> Header | None:
    found: list[tuple[Rank, Header]] = []
    if hint := _EXCEL_HINT.match(head):
        head, separators = head[hint.end() :], (hint[1],)
    for each in (separator for separator in separators if separator[0] in head):
        # Prose too has words between spaces.
        if each[0] != " " or not any(rank[0] for rank, _ in found):
            found += [pair for pair in _candidates(head, each) if each[0] != " " or pair[0][2] > 1]
    # A header may come again further down.
    best = max(found, key=lambda pair: pair[0])[1] if found else None
    return next((each for _, each in found if best and each[:2] == best[:2]), None)


def _candidates(head: str, separator: str) -> Iterator[tuple[Rank, Header]]:
    split = ([cell.strip() for cell in cells] for cells in grid.rows(head, separator))
    top: dict[int, list[str]] = {}
    with suppress(csv.Error):
        top.update(islice(((n, row) for n, row in enumerate(split, 1) if any(row)), TOP_ROWS))
    lines = [line for line in top if len(top[line]) > 1]
    rows = [top[line] for line in lines]
    timed = [any(map(_is_time, row[:12])) for row in rows]
    units = {i for i in range(1, len(rows)) if not timed[i] and _is_units(rows[i])}
    starts = [i for i, row in enumerate(rows) if not timed[i] and _is_wordy(row)]
    starts = [i for i in starts if i not in units or timed[i - 1] or not _names_time(rows[i - 1])]
    for start, end in pairwise([*starts, len(rows)]):
        line, names = lines[start], rows[start]
        if start + 1 < end and start + 1 in units:
            bare = [unit.strip("()[] -") for unit in rows[start + 1]] + [""] * len(names)
            line = lines[start + 1]
            names = [f"{name} ({bare[i]})" if bare[i] else name for i, name in enumerate(names)]
        named = _names_time(names)
        below = sum(
            timed[at] or any(_ELAPSED.match(rows[at][i]) for i in named if i < len(rows[at]))
            for at in range(start + 1, end)
        )
        if below or named:
            yield (bool(below), bool(named), below), Header(separator, names, line)
    headless = [i for i in range(min(starts, default=len(rows))) if timed[i]]
    if headless and any(map(numbers.is_number, first := rows[headless[0]])):
        unnamed = Header(separator, [""] * len(first), lines[headless[0]] - 1)
        yield (True, False, len(headless)), unnamed


def _is_time(cell: str) -> bool:
    """Whether it is a date, a time of day or a Unix time by its look alone."""
    if not 4 < len(cell) < 64:
        return False
    return bool(":" in cell and dates.clock_ns(cell)) or any(
        stamps.parse(cell, order) or (not cell.isdecimal() and dates.day_ns(cell, order))
        for order in ("dmy", "mdy")
    )


def _is_wordy(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    if _names_time(cells):
        return len(filled) > 1
    # pandas leaves the heading of its index empty.
    return (len(filled) > 1 or not cells[0]) and not any(map(numbers.is_number, filled))


def _names_time(cells: list[str]) -> list[int]:
    return [i for i, c in enumerate(cells) if len(c) < 48 and headings.words(c) & headings.TIME]


def _is_units(cells: list[str]) -> bool:
    if any(numbers.is_number(cell) or cell.lower() in _ONLY_HEADINGS for cell in cells):
        return False
    bare = [cell.strip("()[] ") for cell in cells]
    return any(map(headings.unit, bare)) or (not bare[0] and max(map(len, bare)) < 5)
