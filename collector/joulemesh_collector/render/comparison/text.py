"""A comparison or a sweep in a terminal."""

from collections.abc import Iterator
from typing import TextIO

from rich.console import Group, RenderableType
from rich.text import Text

from joulemesh_collector.render import terminal
from joulemesh_collector.render.comparison import words
from joulemesh_collector.render.comparison.plane import Plane, plane
from joulemesh_collector.render.terminal import text

_COLUMNS, _LEAST_ROWS = 56, 10


def print_comparison(result: words.Shown, file: TextIO) -> None:
    terminal.show(file, *_sections(result))


def _sections(result: words.Shown) -> Iterator[RenderableType]:
    title = text(words.answer(result), "bold")
    if result.simulated:
        title.append("  SIMULATED", "bold yellow")
    yield title
    yield terminal.table(words.table(result), spare="Mean power")
    lines = []
    for row in words.pair_rows(result):
        lines += [(text(row.against), text(row.said)), (text(""), text(row.why, "dim"))]
    lines += [(text(label, "dim"), text(said)) for label, said in words.summary(result)]
    if lines:
        yield terminal.labelled(lines)
    if drawn := plane(result):
        heading = text(f"  {words.plot_title(result)}, with 95% intervals", "dim")
        yield Group(heading, *(Text(line, no_wrap=True, overflow="crop") for line in _plot(drawn)))
    if result.findings:
        yield terminal.labelled(terminal.finding_rows(words.findings(result)))


def _plot(drawn: Plane) -> Iterator[str]:
    steps = len(drawn.y.ticks) - 1
    per_step = -(-_LEAST_ROWS // steps)
    top = steps * per_step
    cells = [[" "] * (_COLUMNS + 1) for _ in range(top + 1)]
    placed = [
        (spot.number, [round(x * _COLUMNS) for x in spot.x], [round(y * top) for y in spot.y])
        for spot in drawn.spots
    ]
    for _, (left, x, right), (low, y, high) in placed:
        cells[y][left : right + 1] = "-" * (right + 1 - left)
        for row in cells[low : high + 1]:
            row[x] = "|"
    for number, (_, x, _), (_, y, _) in placed:
        # Groups that fall on one cell stand side by side.
        while x <= _COLUMNS and cells[y][x].isalpha():
            x += 1
        cells[y][x : x + 1] = [words.mark(number)]
    labels = drawn.y.labels()
    width = max(map(len, labels)) + 2
    for number in range(top, -1, -1):
        label = "" if number % per_step else labels[number // per_step]
        yield f"{label:>{width}} {'+' if label else ':'}{''.join(cells[number])}"
    rule, line = ["-"] * (_COLUMNS + 1), ""
    for tick, label in zip(drawn.x.ticks, drawn.x.labels(), strict=True):
        column = round(drawn.x.place(tick) * _COLUMNS)
        rule[column] = "+"
        if (start := width + 2 + column - len(label) // 2) > len(line):
            line = line.ljust(start) + label
    yield " " * (width + 2) + "".join(rule)
    yield line
