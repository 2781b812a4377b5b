"""Usage as one self-contained HTML page, with its rows stacked over time."""

from datetime import datetime, tzinfo

import numpy as np

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.model.usage import Row, Usage
from joulemesh_collector.render import time_chart, units
from joulemesh_collector.render.pages import page
from joulemesh_collector.render.time_chart import Area, Mark, Plot
from joulemesh_collector.render.usage import keys_of, table, title, total

_COLOURS = ("c1", "c2", "c3", "c4", "c5")
_MOST_MARKS, _MOST_ROWS = 4, 5000

_Layer = tuple[str, str]
"""Its label and colour."""


def usage_page(usage: Usage, zone: tzinfo | None) -> str:
    layers, shown = _layers(usage), table(usage, zone)
    ends = (at for row in usage.rows + usage.unallocated for at in (row.start, row.end))
    edges = sorted({usage.start, usage.end, *ends})
    joules = {layer: sum(row.energy_j for row in rows) for layer, rows in layers.items()}
    plot, marks = _stacked(layers, edges, zone) if usage.total_j and len(edges) > 2 else (None, [])
    return page(
        "usage.html",
        usage=usage,
        title=title(usage, zone),
        total=total(usage),
        shares=[(*layer, units.si(j / 3600, "Wh"), j) for layer, j in joules.items()],
        findings=[(each, each.message) for each in usage.findings],
        plot=plot,
        marks=marks,
        table=shown._replace(rows=shown.rows[:_MOST_ROWS]),
        more=max(0, len(shown.rows) - _MOST_ROWS),
    )


def _layers(usage: Usage) -> dict[_Layer, list[Row]]:
    """From the bottom: the largest users, all other runs, and what is unallocated."""
    rows = grouped(usage.rows, lambda row: tuple(keys_of(usage, row, unallocated=False)))
    ranked = sorted(rows, key=lambda key: -sum(row.energy_j for row in rows[key]))
    layers = {(", ".join(key), c): rows[key] for key, c in zip(ranked, _COLOURS, strict=False)}
    if rest := ranked[len(_COLOURS) :]:
        label = ", ".join(rest[0]) if len(rest) == 1 else f"{len(rest):,} others"
        layers[label, "c6"] = [row for key in rest for row in rows[key]]
    return layers | ({("unallocated", "other"): usage.unallocated} if usage.unallocated else {})


def _stacked(
    layers: dict[_Layer, list[Row]], edges: list[str], zone: tzinfo | None
) -> tuple[Plot, list[Mark]]:
    """Of mean power, so that areas are energy where periods differ in length."""
    moments = [datetime.fromisoformat(each).astimezone(zone) for each in edges]
    seconds: Floats = np.array([each.timestamp() for each in moments])
    numbers, joules = {at: n for n, at in enumerate(edges)}, np.zeros((len(layers), len(edges) - 1))
    for own, rows in zip(joules, layers.values(), strict=True):
        np.add.at(own, [numbers[row.start] for row in rows], [row.energy_j for row in rows])
    stack = joules.cumsum(axis=0) / np.maximum(np.diff(seconds), 1e-3)
    places = 100 * (seconds - seconds[0]) / (seconds[-1] - seconds[0])
    top, levels = time_chart.scale(float(stack.max()), "W", 6)
    areas = [
        Area(*layer, time_chart.steps_path(places, level, top))
        for layer, level in zip(layers, stack, strict=True)
    ]
    days = all(each.strftime("%H%M") == "0000" for each in moments[1:-1])
    form = "%Y-%m-%d" if days else "%H:%M" if seconds[-1] - seconds[0] <= 86400 else "%b %d %H:%M"
    shown = range(0, len(edges) - 1, -(-(len(edges) - 1) // _MOST_MARKS))
    marks = [(round(float(places[n]), 2), moments[n].strftime(form)) for n in shown]
    return Plot("Mean power", "", levels, areas[::-1]), marks
