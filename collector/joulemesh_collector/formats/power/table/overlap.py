"""Keeps a total, or a second view of one thing, from being added to it."""

from itertools import permutations

import numpy as np

from joulemesh_collector.formats.power.table import headings
from joulemesh_collector.formats.power.table.grid import Grid
from joulemesh_collector.formats.power.table.headings import HOST, PART, TOTAL, vocabulary

# Places along the way of the same power, and things that hold others unless they are numbered.
_VIEW = TOTAL | vocabulary(
    "input output in out ac dc wall bmc ipmi redfish rapl nvml psys net gross"
)
_WHOLE = HOST | vocabulary("sys rack pdu ups mains facility site platform board module soc cluster")
_IN_CPU = vocabulary("core cores uncore pp ia")
_CPU = vocabulary("cpu processor package pkg socket")


def by_name(names: list[str]) -> list[str]:
    """Two series whose names suggest that they meter the same power, at least in part."""
    said = {name: headings.tokens(headings.subject(name)) for name in names}
    # One name, or many that differ only in their numbers.
    forms = {(headings.pattern(" ".join(own)), len(own)) for own in said.values()}
    if len(forms) == 1 and len(set(said.values())) == len(said):
        return []
    shared = set.intersection(*map(set, said.values()))
    has_parts = any(map(PART.intersection, said.values()))
    for one, other in permutations(said, 2):
        own, theirs = set(said[one]), iter(said[other])
        views = _VIEW if any(map(str.isdecimal, own)) else _VIEW | _WHOLE
        wide = (own - shared) & views or (has_parts and not own & PART)
        within = all(token in theirs for token in said[one])
        if wide or within or (own & _CPU and _IN_CPU.intersection(said[other])):
            return [one, other]
    return []


def of_devices(names: list[str]) -> list[str]:
    """The same for devices, which may be called anything, such as core-sw1 or db-out."""
    said = {name: set(headings.tokens(headings.subject(name))) for name in names}
    views = _VIEW | _IN_CPU | (_WHOLE if any(map(PART.intersection, said.values())) else set())
    odd = [name for name, own in said.items() if own & TOTAL or own <= views]
    return next(([one, other] for one in odd for other in names if other != one), [])


def by_readings(grid: Grid) -> None:
    """Refuses a series that follows the sum of the others, or that every part repeats."""
    traces = [trace for trace in grid.traces if len(trace.values)]
    at = max((trace.stamps_ns for trace in traces), key=len)
    table = np.array([np.interp(at[:: len(at) // 1000 + 1], t.stamps_ns, t.values) for t in traces])
    # Of running totals, only the rises add up.
    table -= table[:, :1] * [[trace.channel.kind == "counter"] for trace in traces]
    own, largest = table[top := table.mean(axis=1).argmax()], traces[top].channel
    parts = table[[bool(t.channel.part) and t.channel.device == largest.device for t in traces]]
    name, error = largest.part or largest.device, np.median(np.abs(table.sum(axis=0) - 2 * own))
    if len(parts) > 1 and (parts == own).all() and len(set(own)) > 10:
        raise grid.error(
            f"has the very same readings for each of {len(parts)} parts, as if of one meter."
            f" --column {name} counts it once, and --series with the heading of the parts adds them"
        )
    if len(traces) > 2 and error < 0.01 * own.mean():
        message = f"has {name!r}, which seems to be the total of the others; name those to count"
        # Steady loads can add up by chance.
        if error < own.std() / 2:
            raise grid.error(f"{message}, as in --column '{name}'")
        grid.warn("total_counted", f"{message} with --column. All were counted.")
