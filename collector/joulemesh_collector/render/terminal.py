"""The building blocks of terminal output, in which users' text stays text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table as Grid
from rich.text import Text

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.render.tables import Table
from joulemesh_collector.render.units import printable

_PIPED_WIDTH = 120
_SEVERITIES = {"error": "bold red", "warning": "yellow", "info": "dim"}
_PLAIN = {"µ": "u", "±": "+-"}


def show(file: TextIO, *sections: RenderableType) -> None:
    """Print `sections` with an empty line between them."""
    width = None if file.isatty() else _PIPED_WIDTH
    console = Console(file=file, markup=False, highlight=False, emoji=False, width=width)
    with console.capture() as captured:
        for section in sections:
            console.print(section)
            console.print()
    lines = [line.rstrip() for line in captured.get().rstrip().split("\n")]
    print(_encodable("\n".join(lines), file.encoding or "utf-8"), file=file, flush=True)


def _encodable(content: str, encoding: str) -> str:
    for sign, plain in _PLAIN.items():
        if not sign.encode(encoding, "ignore"):
            content = content.replace(sign, plain)
    return content.encode(encoding, "replace").decode(encoding)


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


@dataclass(frozen=True)
class _Columns:
    """A table that never breaks a cell, since half a number or half a name misleads."""

    rows: list[list[str]]
    left: int
    spare: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = [max(map(cell_len, column)) for column in zip(*self.rows, strict=True)]
        headers, every = self.rows[0], list(range(len(widths)))
        needed = [index for index in every if headers[index] != self.spare]
        # Failing those, the names get lines of their own.
        for shown in every, needed, every[1:], needed[1:]:
            if sum(widths[i] + 2 for i in shown) + 2 * (0 not in shown) <= options.max_width:
                break
        for number, row in enumerate(self.rows):
            line = "".join(f"  {self._padded(row[i], widths[i], i)}" for i in shown)
            if 0 not in shown:
                line = f"  {row[0]}\n  {line}" if number else f"  {line}"
            yield Text(line, "" if number else "dim", overflow="fold")

    def _padded(self, cell: str, width: int, index: int) -> str:
        padding = " " * (width - cell_len(cell))
        return cell + padding if index < self.left else padding + cell


def table(of: Table, spare: str = "") -> RenderableType:
    """Empty columns are left out, and so is the one headed `spare` where there is no room."""
    header, rows, left = of.filled()
    return _Columns([list(map(printable, row)) for row in [header, *rows]], left, spare)


def labelled(rows: Iterable[tuple[Text, Text]]) -> Grid:
    result = Grid(box=None, show_header=False, padding=(0, 0, 0, 2))
    result.add_column(no_wrap=True)
    result.add_column(overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def finding_rows(found: Iterable[tuple[Finding, str]]) -> list[tuple[Text, Text]]:
    """For `labelled`. Each comes with what is said of it."""
    return [
        (text(each.severity, _SEVERITIES[each.severity]), text(f"{said} [{each.code}]"))
        for each, said in found
    ]
