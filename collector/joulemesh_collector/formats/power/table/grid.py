"""A table's cells, which are read a block at a time so that they are never all in memory."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.formats import text
from joulemesh_collector.formats.power.contents import Contents
from joulemesh_collector.formats.power.table import numbers
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_collector.model.finding import some

ALIGNED = "  "
_BLOCK, _CELL_LINES = 1 << 18, 20

Array = NDArray[Any]
Cells = Callable[[int], list[str]]
"""Gives one block's cells of a column."""


class Header(NamedTuple):
    separator: str
    names: list[str]
    lines: int
    """How many come before the data."""


class Codes(dict[str, int]):
    """Numbers each text as it first appears."""

    def __missing__(self, cell: str) -> int:
        self[cell] = len(self)
        return self[cell]

    def of(self, cells: Sequence[str]) -> Array:
        return np.fromiter(map(self.__getitem__, cells), np.uint32, len(cells))


class Grid(Contents):
    def __init__(self, path: Path, content: str, header: Header, options: FileOptions) -> None:
        super().__init__(path)
        self.path, self.content, self.header, self.options = path, content, header, options
        self.names, self._blocks = _distinct(header.names), list(_blocks(content, header.lines))
        self.kept = np.ones(self._blocks[-1][1].stop if self._blocks else 0, bool)
        """Which of the lines under the header are rows that count."""
        # What a column holds is judged by all of a small table, and by 64 parts of a large one.
        part = np.arange(len(self.kept) // 64 + 1)
        glimpses = np.resize(part <= len(part) * _BLOCK / len(content), len(self.kept))
        glimpses[-_CELL_LINES:] = True
        self.seen: list[list[str]] = [[] for _ in self.names]
        for cells in self._cells(glimpses):
            for column, seen in enumerate(self.seen):
                seen += filter(None, cells(column))
        if not any(self.seen):
            raise self.error("has a header but no rows; export it again with its readings")
        self.samples = [_sample(*each) for each in zip(self.seen, self.names, strict=True)]
        """Some hundred cells that hold something, of each column."""
        self._marks = {m for sample in self.samples for m in numbers.marks(sample)} & {".", ","}

    def read(self, convert: Callable[[Cells], Sequence[Array]]) -> list[Array]:
        """What `convert` makes of each block, joined. Zeros are not written, and take no memory."""
        arrays: list[Array] = []
        size, count = np.count_nonzero(self.kept), 0
        for pieces in map(convert, self._cells(self.kept)):
            arrays = arrays or [np.zeros(size, piece.dtype) for piece in pieces]
            for array, piece in zip(arrays, pieces, strict=True):
                if piece.any():
                    array[count : count + len(piece)] = piece
            count += len(pieces[0]) if pieces else 0
        return arrays

    def shown(self, row: int, column: int) -> str:
        line, only = np.flatnonzero(self.kept)[row], np.zeros_like(self.kept)
        only[line] = True
        cell = next(self._cells(only))(column)[0][:60]
        return f"line {self.header.lines + line + 1}: {cell!r} under {self.names[column]!r}"

    def mark(self, column: int) -> str:
        """The column's decimal mark. Where that is a comma, programs do not part cells with it."""
        cells = list(dict.fromkeys(self.seen[column]))
        usual = next(iter(self._marks)) if len(self._marks) == 1 else None
        if self.header.separator == "," and not any("," in cell for cell in cells):
            usual = usual or "."
        return numbers.decimal_mark(self.path, cells, self.options.table.decimal, usual)

    def _cells(self, wanted: Array) -> Iterator[Cells]:
        for place, lines in self._blocks:
            if wanted[lines].any():
                yield self._split(self.content[place], lines.start, wanted[lines].tolist())

    def _split(self, block: str, start: int, wanted: list[bool]) -> Cells:
        width, mark, block = len(self.names), self.header.separator, block.removesuffix("\n")
        plain, first_line = '"' not in block and mark[0] != " ", self.header.lines + start + 1
        # One split is far quicker. Its line ends, as one more column, show if every row is whole.
        flat = f"{block}\n".replace("\n", f"{mark}\n{mark}").split(mark)[:-1] if plain else []
        if flat[width :: width + 1] != ["\n"] * len(wanted):
            flat = []
            try:
                for line, cells in enumerate(rows(block, mark), first_line):
                    if len(cells) > width and _is_cut(row := mark.join(cells), cells[width:], mark):
                        raise self.error(
                            f"line {line}: {row[:80]!r} has {len(cells)} cells, but the header has"
                            f" {width}; name every column, and quote numbers that hold a comma"
                        )
                    flat += (cells + [""] * (width + 1))[: width + 1]
            except csv.Error:
                line = first_line + len(flat) // (width + 1)
                raise self.error(f"line {line} has a quote that is not closed; close it") from None
        return lambda column: list(map(str.strip, compress(flat[column :: width + 1], wanted)))


def rows(block: str, separator: str) -> Iterator[list[str]]:
    """One for each line. Where a quoted cell goes on over more lines, those are empty."""
    if separator == ALIGNED:
        block, separator = re.sub(r"(?<=\S)  +", "\t", block), "\t"
    reader, line = csv.reader(block.split("\n"), delimiter=separator, skipinitialspace=True), 0
    for cells in reader:
        if reader.line_num > line + _CELL_LINES:
            raise csv.Error
        yield from [cells] + [[]] * (reader.line_num - line - 1)
        line = reader.line_num


def listed(names: Sequence[str]) -> str:
    return some([repr(name) for name in names], 8)


def _blocks(content: str, skipped: int) -> Iterator[tuple[slice, slice]]:
    """Each block's characters and its lines. None ends within quotes."""
    start, line = sum(len(each) + 1 for each in islice(text.lines(content), skipped)), 0
    while start < len(content):
        end = start + _BLOCK
        for _ in range(_CELL_LINES):
            end = content.find("\n", end) + 1 or len(content)
            if content.count('"', start, end) % 2 == 0:
                break
        yield slice(start, end), slice(line, line := line + content.count("\n", start, end - 1) + 1)
        start = end


def _is_cut(row: str, surplus: list[str], mark: str) -> bool:
    """A number that a separator cuts in two would be read as its first half."""
    rest, cut = "".join(surplus).strip(), mark == "," and re.search(r",\d+,\d+\b", row)
    return bool(rest[:1].isdecimal() or (rest and cut)) and row[0] != "#"


def _sample(cells: list[str], name: str) -> list[str]:
    filled = [cell for cell in cells if cell != name and not numbers.is_absent(cell)]
    return filled[:50] + filled[50 :: len(filled) // 97 + 1]


def _distinct(names: list[str]) -> list[str]:
    tidy = [" ".join(unicodedata.normalize("NFKC", n).lstrip("#\ufeff").split()) for n in names]
    return [
        name if name and tidy.count(name) == 1 else f"column{number} {name}".strip()
        for number, name in enumerate(tidy, 1)
    ]
