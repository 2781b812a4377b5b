"""A table's series that may be power or energy, with their numbers and units."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from joulemesh_collector.formats.power.table import headings, keys, numbers
from joulemesh_collector.formats.power.table.grid import Array, Cells, Codes, Grid
from joulemesh_collector.formats.power.table.headings import CALLED_POWER, Unit, kind, words
from joulemesh_collector.formats.power.table.keys import Group
from joulemesh_collector.formats.power.table.times import Times
from joulemesh_collector.model.trace import Floats
from joulemesh_proto.errors import InputError

_NOT_OF_GPU = headings.HOST | headings.vocabulary("cpu package pkg rapl wall bmc ipmi psu")
_ROW_NUMBER = headings.vocabulary("index id no nr row sample record unnamed column")


@dataclass(frozen=True, eq=False)
class Series:
    grid: Grid
    group: Group
    name: str
    """Its column's heading, or in a long table its metric. `--column` picks by this."""
    column: int
    values: Floats
    """Of its own rows, as written. NaN for an empty cell."""
    said: Array
    """For each of them, which of `spellings` its cell or row gives as its unit."""
    spellings: list[str]
    unit: Unit | None
    """As its heading or its metric states it."""
    quantity: str | None
    """If the file says so anywhere."""
    device: str
    feed: str = ""

    def error(self, message: str) -> InputError:
        return self.grid.error(f"has {self.name!r} {message}")

    def warn(self, code: str, message: str) -> None:
        self.grid.warn(code, f"has {self.name!r} {message}", self.device)


def find(grid: Grid, clock: Times) -> Iterator[Series]:
    rest = [i for i in range(len(grid.names)) if i not in clock.columns]
    units = [i for i in rest if _holds_units(grid, i)][:1]
    stated = [i for i in rest if _has_unit(grid, i)]
    numeric = [i for i in rest if i in stated or _is_numeric(grid, i)]
    stated += [i for i in numeric if words(grid.names[i]) & CALLED_POWER or _is_asked(grid, i)]
    like = {kind(grid.names[i]) for i in stated} - {()}
    stated = [i for i in numeric if i in stated or headings.pattern(grid.names[i]) in like]
    labels = [i for i in rest if i not in stated + units and keys.may_be_key(grid, i, bool(stated))]
    values = [i for i in numeric if words(grid.names[i]) == {"value"} and labels]
    # An empty column, such as one for notes, is of no unit that its rows state.
    others = [i for i in numeric if i not in labels and (grid.samples[i] or not units)]
    columns = stated or values or others
    # Rows in W and in kW are one series, but those in V or kWh are others.
    kinds = {u and u.quantity for i in units for u in map(headings.unit, grid.samples[i])}
    groups = keys.groups(grid, labels or units * (len(kinds) > 1), clock.ns)
    marks, spellings = {column: grid.mark(column) for column in columns}, Codes({"": 0})

    def parse(cells: Cells) -> list[Array]:
        arrays: list[Array] = []
        of_rows = cells(units[0]) if units else []
        for column in columns:
            read, suffixes = numbers.read(cells(column), marks[column])
            texts = [own or row for own, row in zip_longest(suffixes, of_rows, fillvalue="")]
            said = np.minimum(spellings.of(texts), 255) if texts else np.zeros(len(read))
            arrays += [read, said.astype(np.uint8)]
        return arrays

    read, texts = grid.read(parse), list(spellings)
    for column in columns:
        # A column is let go once its series have their own rows of it.
        heading, written, said = grid.names[column], read.pop(0), read.pop(0)
        for group in _own_groups(grid, column, groups, written):
            metric, codes = group.metric, said[group.rows]
            name = f"{metric} {heading}" if metric and len(columns) > 1 else metric or heading
            unit = headings.stated_unit(heading) or headings.stated_unit(metric)
            used = [texts[code] for code in np.unique(codes[:1000])]
            own = next(filter(None, map(headings.unit, used)), None)
            foreign = codes.all() and not set(used) & {"k", "K", "m", "M", "Mil"}
            if own or not (foreign or headings.is_other_quantity(name)):
                quantity = known.quantity if (known := own or unit) else None
                cells = written[group.rows], codes, texts
                yield Series(grid, group, name, column, *cells, unit, quantity, group.device)


def _own_groups(grid: Grid, column: int, groups: list[Group], values: Floats) -> list[Group]:
    """A node's power, which the row of each of its GPUs repeats, counts once."""
    named = [each for each in groups if each.device] or groups
    for blank in (each for each in groups if named[0].device and not each.device):
        if len(rows := np.arange(len(values))[blank.rows][values[blank.rows] >= 0]):
            seen = grid.shown(rows[0], column)
            raise grid.error(f"{seen} is of no device; name the device in every row")
    said = words(grid.names[column])
    if not said & _NOT_OF_GPU or said & headings.GPU or not named[0].is_gpu:
        return named
    firsts = {(each.device, each.metric): each for each in reversed(named)}
    sums = [[np.nansum(values[g.rows]) for g in (e, firsts[e.device, e.metric])] for e in named]
    if all(abs(own - first) <= 0.05 * first for own, first in sums):
        return [each._replace(part="", uuid="") for each in reversed(firsts.values())]
    # Each GPU has a CPU or a node of its own, or some share one: the user must tell.
    return [g._replace(part="", uuid="", metric=f"{g.part} {g.metric}".strip()) for g in named]


def _holds_units(grid: Grid, column: int) -> bool:
    found = list(map(headings.unit, grid.samples[column]))
    named = words(grid.names[column]) & {"unit", "units", "uom", "einheit"}
    return any(found) and bool(named or all(found))


def _is_asked(grid: Grid, column: int) -> bool:
    """Whether it is a term of --column, or the end of one after a metric's name."""
    asked, heading = (grid.options.column or "").casefold(), grid.names[column]
    names = "|".join(re.escape(n.casefold()) for n in (heading, headings.subject(heading)) if n)
    return asked != "all" and bool(re.search(rf"(^|[,+= ])({names}) *($|[,+])", asked))


def _has_unit(grid: Grid, column: int) -> bool:
    suffixes = map(numbers.suffix, grid.samples[column])
    return bool(headings.stated_unit(grid.names[column])) or any(map(headings.unit, suffixes))


def _is_numeric(grid: Grid, column: int) -> bool:
    name, sample = grid.names[column], grid.samples[column]
    counts = words(name) <= _ROW_NUMBER and sample[:4] in ([], list("0123"), list("1234"))
    numeric = not sample or any(map(numbers.is_number, sample))
    return numeric and not counts and not headings.is_other_quantity(name)
