"""A table of power or energy over time, from whichever kind of file its cells came."""

from joulemesh_collector.formats.power.table import choice, overlap, readings, series, times
from joulemesh_collector.formats.power.table.grid import Grid, listed
from joulemesh_collector.formats.power_file import PowerFile
from joulemesh_proto.channels import ENERGY


def read(grid: Grid) -> PowerFile:
    clock, told = times.read(grid), grid.options.table
    found = list(series.find(grid, clock))
    picks, named = choice.choose(grid, found), choice.is_named(grid)
    views = {choice.meter(each): each for each in found if each.quantity == ENERGY and not named}
    for each in picks:
        readings.add(clock, each, views.get(choice.meter(each)))
    if not any(len(trace.values) for trace in grid.traces):
        raise grid.error(f"has no reading under {picks[0].name!r}; pick another with --column")
    if not told.series and (not named or picks[0].group.part):
        overlap.by_readings(grid)
    if not named and (unread := {each.name for each in found} - {each.name for each in picks}):
        message = f"also has {listed(sorted(unread))}, which is not read. --column picks series."
        grid.note("columns_unread", "info", message)
    if clock.undated:
        counted = "which count from --origin, or else from 1970"
        grid.note("stamps_undated", "info", f"has no dates, but {clock.undated}, {counted}.")
    *before, last = grid.seen[-1][-20:] or [""]
    cut = before[4:] and last[:1].isdecimal() and len(last) < min(map(len, before))
    if cut and grid.content.endswith(last):
        grid.warn("log_cut", f"ends in {last!r}. If that is cut off, remove the row.")
    columns = listed(list(dict.fromkeys(grid.names[each.column] for each in picks)))
    return grid.power_file(
        zoneless=bool(clock.wall.any()),
        has_columns=True,
        undated=grid.path if clock.undated and told.origin_ns is None else None,
        read_as=f"from {columns}, by {grid.names[clock.columns[0]]!r}",
    )
