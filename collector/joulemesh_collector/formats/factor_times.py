"""The time for which each row of a table of prices or carbon intensities holds."""

import re
from copy import copy
from itertools import pairwise
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import stamps, text
from joulemesh_collector.formats.dates import DAY_NS, HOUR_NS
from joulemesh_collector.formats.power.table import times
from joulemesh_collector.formats.power.table.grid import Grid
from joulemesh_collector.formats.power.table.headings import vocabulary, words
from joulemesh_collector.model.factors import MOST_STEPS
from joulemesh_collector.model.trace import Stamps
from joulemesh_proto.errors import InputError

_RANGE = re.compile(
    r"(\d\d?:\d\d)(:\d\d)?(?: \(\w+\))? ?[-\u2013] ?"
    r"(?:[\d./-]{8,10}[ T])?(\d\d?:\d\d)(?::\d\d)?(?: \(\w+\))?"
)
_END = vocabulary("end ending to until till bis ende")
_SLACK = 1.12
"""Days and months differ by this much in length."""
_EVEN_ROWS, _RARE_ROWS = 24, 3
_NUDGE_NS = 2 * 10**9


def without_ranges(content: str) -> str:
    """Leaves the start of each 10:00-11:00. Unlike an offset from UTC, its end starts another row."""
    found = _RANGE.findall(content[: text.HEAD_BYTES])
    joined = sum(one[2] == other[0] or one[0] == other[2] for one, other in pairwise(found))
    ranges = 2 * joined >= len(found) and len({end for *_, end in found}) > 1
    return _RANGE.sub(r"\1\2", content) if ranges else content


def intervals(grid: Grid, amounts: list[int]) -> tuple[Stamps, Stamps]:
    """Each row's start and end. `amounts` are the columns that hold no times."""
    probe = _narrowed(grid, set(range(len(grid.names))) - set(amounts))
    timed = times.read(probe).columns
    if probe.findings:
        raise InputError(f"{probe.findings[0].message} Correct or remove them")
    ends = {i for i in timed if words(grid.names[i]) & _END}
    grid.kept = probe.kept
    if np.count_nonzero(grid.kept) > MOST_STEPS:
        raise too_long(grid.path)
    days = {i for i in timed if not any(":" in cell for cell in grid.samples[i])} - ends
    starts = set(timed) - ends
    clocks = all(re.match(r"\d\d?:", grid.samples[i][0]) for i in ends)
    if not ends:
        start_ns = _placed(grid, start := _clock(grid, starts))
        if (by_calendar := _calendar_ends(start)) is None:
            return start_ns, start_ns + _lengths(grid, start_ns)
        return start_ns, _placed_ends(grid, start, start_ns, by_calendar)
    end = _clock(grid, ends | days if clocks else ends)
    if not (starts - days if clocks else starts):
        end_ns = _placed(grid, end)
        return end_ns - _lengths(grid, -end_ns), end_ns
    start_ns = _placed(grid, start := _clock(grid, starts))
    if clocks:
        end.ns[_placed_ends(grid, start, start_ns, end) <= start_ns] += DAY_NS
    # Rows may name their last second, minute or day.
    for last_ns in (10**9, 60 * 10**9, DAY_NS):
        if not np.isin(end.ns, start.ns).any() and np.isin(end.ns + last_ns, start.ns).any():
            end.ns[:] += last_ns * (last_ns < DAY_NS or not (end.ns % DAY_NS).any())
    end_ns = _placed_ends(grid, start, start_ns, end)
    if (backward := end_ns <= start_ns).any():
        seen = grid.shown(int(backward.argmax()), min(ends))
        raise grid.error(f"{seen} is not after the row's start; correct it")
    return start_ns, end_ns


def _narrowed(grid: Grid, columns: set[int]) -> Grid:
    part = copy(grid)
    part.samples = [sample if i in columns else [] for i, sample in enumerate(grid.samples)]
    return part


def _clock(grid: Grid, columns: set[int]) -> times.Times:
    """From those columns alone."""
    clock = times.read(_narrowed(grid, columns))
    if clock.undated or len(clock.ns) < np.count_nonzero(grid.kept):
        name = grid.names[clock.columns[0]]
        raise grid.error(f"has rows with no date under {name!r}; write 2026-01-05 10:00 in each")
    if clock.wall.any() and grid.options.zone is None:
        raise grid.error(
            f"{grid.shown(int(clock.wall.argmax()), clock.columns[0])} has no time zone; name"
            ' it, as in { file = "…", timezone = "Europe/Berlin" }'
        )
    return clock


def _placed(grid: Grid, clock: times.Times) -> Stamps:
    """As Unix times."""
    unix_ns, wall_ns = clock.ns.copy(), clock.ns[clock.wall]
    if len(wall_ns):
        # By the hour, a clock that is put back shows one time twice and never an earlier one.
        twice = wall_ns[1:] == wall_ns[:-1]
        nudge = _NUDGE_NS * (
            np.r_[twice, False] if wall_ns[0] <= wall_ns[-1] else np.r_[False, twice]
        )
        unix_ns[clock.wall] = stamps.placed(wall_ns + nudge, grid.options.zone, grid.path) - nudge
    return unix_ns


def _placed_ends(grid: Grid, start: times.Times, start_ns: Stamps, end: times.Times) -> Stamps:
    """Where the clocks change, a short row's end is often written as if they had not."""
    lengths = end.ns - start.ns
    short = end.wall & start.wall & (lengths > 0) & (lengths <= HOUR_NS)
    end_ns: Stamps = np.where(short, start_ns + lengths, end.ns)
    for row in np.flatnonzero(end.wall & ~short):
        first, second = end.ns[row] + stamps.shifts(end.ns[row], grid.options.zone)
        end_ns[row] = first if first > start_ns[row] else second
    return end_ns


def _calendar_ends(start: times.Times) -> times.Times | None:
    """Of rows that are whole months or days, whose lengths differ."""
    for unit in "MD":
        counted = start.ns.astype("M8[ns]").astype(f"M8[{unit}]")
        steps = np.diff(np.unique(counted))
        if len(steps) and (counted.astype("M8[ns]").astype(np.int64) == start.ns).all():
            return start._replace(ns=(counted + steps.min()).astype("M8[ns]").astype(np.int64))
    return None


def _lengths(grid: Grid, at_ns: Stamps) -> Stamps:
    """A row holds for the file's shortest step, so that a missing row is never bridged."""
    moments, which = np.unique(at_ns, return_inverse=True)
    if len(moments) < 2:
        raise grid.error("has one time only; add a column `end`, or state the number itself")
    gaps = np.diff(moments)
    shortest = gaps <= _SLACK * gaps.min()
    step = int(np.median(gaps[shortest]))
    # Rows at 10:00 and 12:00 more likely lack an hour than have a step of two.
    if _SLACK * HOUR_NS < step < 23 * HOUR_NS and shortest.sum() < _RARE_ROWS:
        step, shortest = HOUR_NS, np.zeros_like(shortest)
    # Markets have gone from hours to quarters, so a long even stretch has a step of its own.
    stretch = np.cumsum(np.r_[0, gaps[1:] != gaps[:-1]])
    even = (np.bincount(stretch)[stretch] >= _EVEN_ROWS) & (gaps <= HOUR_NS)
    whole = even | shortest
    usual = np.r_[step, np.where(even, gaps, step)]
    lengths: Stamps = np.r_[np.where(whole, gaps, np.minimum(usual[:-1], gaps)), usual[-1]][which]
    return lengths


def too_long(path: Path) -> InputError:
    return InputError(f"{path} has more than {MOST_STEPS:,} rows; leave out the oldest")
