"""Lays out a run's power and throughput over time. Places are percentages of the plot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.model.report import RunReport
from joulemesh_collector.model.run import PERFORMANCE
from joulemesh_collector.model.timeline import Timeline, Values
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.model.windows import merged
from joulemesh_collector.render import axes, phrases, units
from joulemesh_proto.channels import UNSTATED, WHOLE_BOUNDARIES

# From the bottom of the stack: steady loads first, so that the top edge is the nodes' own.
COLOURS = {"switch": "c2", "storage": "c3", "cooling": "c5", "rack": "c4", "node": "c1"}
_MOST_LANES, _MOST_RATES = 4, 3
_HAIR = 0.1
"""Windows that are closer on the plot are drawn as one."""

Mark = tuple[float, str]
Stretch = tuple[float, float]
"""Where it begins, and its width."""


class Area(NamedTuple):
    label: str
    colour: str
    path: str


class Plot(NamedTuple):
    title: str
    note: str
    marks: list[Mark]
    areas: list[Area]
    """Each reaches down to zero, and hides a part of the one before."""
    series: Sequence[tuple[str, str, Floats]] = ()
    """What the pointer reads: names, units and values."""


class Axis:
    """The bins from the first to the last of which anything is known."""

    def __init__(self, timeline: Timeline) -> None:
        series = np.array([*timeline.power_w.values(), *timeline.rates.values()], float)
        known = np.flatnonzero(np.isfinite(series).any(axis=0))
        self._bins = slice(known[0], known[-1] + 1)
        self.edges: Floats = np.array(timeline.edges_s[known[0] : known[-1] + 2])
        self.places = self.place(self.edges)
        self.zero_s = timeline.phases[PERFORMANCE][0][0]
        self._timeline = timeline

    def place(self, seconds: Floats) -> Floats:
        places: Floats = 100 * (seconds - self.edges[0]) / (self.edges[-1] - self.edges[0])
        return places.clip(0, 100)

    def values(self, values: Values) -> Floats:
        return np.array(values[self._bins], float)

    def within(self, phase: str) -> Floats:
        """1 for each bin whose middle is in the phase, else NaN."""
        edges = np.ravel(self._timeline.phases[phase])
        middles = (self.edges[1:] + self.edges[:-1]) / 2
        return np.where(edges.searchsorted(middles) % 2, 1, np.nan)

    def marks(self) -> list[Mark]:
        first, last = (self.edges[[0, -1]] - self.zero_s).tolist()
        ticks = [(self.zero_s + at, label) for at, label in axes.time_ticks(first, last)]
        return [(round(float(self.place(np.array(at))), 2), label) for at, label in ticks]

    def stretches(self, chosen: NDArray[np.bool_]) -> list[Stretch]:
        turns = np.flatnonzero(np.diff(np.r_[False, chosen, False].astype(bool)))
        return _merged(self.places[turns].reshape(-1, 2))

    def lanes(self) -> list[list[tuple[str, Stretch]]]:
        """The phases' windows, with those that overlap in different lanes."""
        lanes: list[list[tuple[str, Stretch]]] = [[] for _ in range(_MOST_LANES)]
        taken = np.zeros((_MOST_LANES, round(100 / _HAIR) + 1), bool)
        for name in sorted(self._timeline.phases, key=lambda name: name != PERFORMANCE):
            shown = _merged(self.place(np.array(self._timeline.phases[name])))
            needed = np.zeros(taken.shape[1], bool)
            for left, width in shown:
                needed[round(left / _HAIR) : round((left + width) / _HAIR)] = True
            for lane in np.flatnonzero(~(taken & needed).any(axis=1))[:1]:
                taken[lane] |= needed
                lanes[lane] += [(name, stretch) for stretch in shown]
        return [lane for lane in lanes if lane]

    def band(self, low: Floats, high: Floats, top: float) -> str:
        boxes = zip(self.places, self.places[1:], 100 * low / top, 100 * high / top, strict=False)
        return "".join(
            f"M{left:.5f} {100 - under:.2f}V{100 - over:.2f}H{right:.5f}V{100 - under:.2f}Z"
            for left, right, under, over in boxes
            if over - under > 0.01
        )


def steps_path(places: Floats, values: Floats, top: float) -> str:
    """A step for each bin, so that the area drawn is the area reported."""
    heights = (100 - 100 * np.nan_to_num(values) / top).round(2).tolist()
    ends = places[1:].round(5).tolist()
    following = [*heights[1:], None]
    steps = zip(heights, ends, following, strict=True)
    return "M0 100" + "".join(f"V{y:g}H{x}" for y, x, then in steps if y != then) + "V100Z"


def _merged(pairs: Floats) -> list[Stretch]:
    near = merged((left, right + _HAIR) for left, right in pairs.tolist() if right > left)
    return [(round(left, 5), round(right - _HAIR - left, 5)) for left, right in near]


def scale(highest: float, unit: str, most: int) -> tuple[float, list[Mark]]:
    ticks = axes.ticks(highest, most)
    return ticks[-1], [(100 * at / ticks[-1], units.short(at, unit)) for at in ticks]


def role_label(run: RunReport, role: str) -> str:
    metered = [each for each in run.devices if each.role == role and each.energy_j]
    label = phrases.ROLES.get(role, role)
    boundaries = dict.fromkeys(each.boundary or "" for each in metered)
    if boundaries and boundaries.keys().isdisjoint([*WHOLE_BOUNDARIES, UNSTATED]):
        return f"{label} (metered parts only)"
    return label + " (declared)" * bool(metered and all(each.declared_j for each in metered))


class Power(NamedTuple):
    plot: Plot
    mean: float
    peak: tuple[float, float]
    lows: str
    """The path of what lies between each step's low and its mean, if that is worth drawing."""
    estimated: str
    """The path of the part that is estimated, if any."""
    unknown: list[Stretch]
    outside: list[Stretch]
    """Not in the performance phase."""


def power(run: RunReport, timeline: Timeline, axis: Axis) -> Power:
    peaks, timed = axis.values(timeline.peak_w), axis.within(PERFORMANCE)
    top, marks = scale(1.04 * float(np.nanmax(peaks)), "W", 6)
    order = [*COLOURS, *timeline.power_w]
    roles = sorted(timeline.power_w, key=order.index)
    each_w = {role: axis.values(watts) for role, watts in timeline.power_w.items()}
    stack = np.cumsum([each_w[role] for role in roles], axis=0)
    areas = [
        Area(role_label(run, role), COLOURS.get(role, "c6"), steps_path(axis.places, level, top))
        for role, level in zip(roles, stack, strict=True)
    ]
    if np.nanmax(peaks - stack[-1]) > 0.01 * top:
        areas.append(Area("a step's high", "highest", steps_path(axis.places, peaks, top)))
    guessed = [np.nan_to_num(axis.values(timeline.estimated_w[role])) for role in roles]
    estimated = "".join(
        axis.band(level - part, level, top)
        for level, part in zip(stack, guessed, strict=True)
        if part.max() > 1e-3 * top
    )
    lows = axis.values(timeline.low_w) if timeline.low_w else stack[-1]
    read = {role_label(run, role): watts for role, watts in each_w.items()}
    read |= {"total": stack[-1]} if len(roles) > 1 else {}
    read["of that, estimated"] = np.sum(guessed, axis=0)
    read |= {"lowest": lows, "highest": peaks} if timeline.low_w else {"highest": peaks}
    at = int(np.nan_to_num(peaks * timed).argmax())
    return Power(
        Plot("Power", "", marks, areas[::-1], [(name, "W", w) for name, w in read.items()]),
        mean=100 * (run.mean_power_w or 0) / top,
        peak=(float(axis.places[at : at + 2].mean()), 100 * (run.peak_power_w or 0) / top),
        lows=axis.band(lows, stack[-1], top) if np.nanmax(stack[-1] - lows) > 0.01 * top else "",
        estimated=estimated,
        unknown=[each for each in axis.stretches(np.isnan(peaks)) if each[1] > _HAIR / 2],
        outside=axis.stretches(np.isnan(timed) & np.isfinite(peaks)),
    )


def rates(run: RunReport, timeline: Timeline, axis: Axis) -> list[Plot]:
    """Work that no counter followed is known only as the mean of its phase, and comes last."""
    found = []
    for unit in sorted(run.work | timeline.rates, key=lambda unit: unit not in timeline.rates):
        if counted := unit in timeline.rates:
            values = axis.values(timeline.rates[unit])
        else:
            values = axis.within(PERFORMANCE) * run.work[unit] / run.duration_s
        if np.nan_to_num(values).any() and (unit != "bytes" or run.moved_data()):
            found.append(_rate(unit, values, axis, counted=counted))
    return found[:_MOST_RATES]


def _rate(unit: str, values: Floats, axis: Axis, *, counted: bool) -> Plot:
    title, symbol = f"{unit.replace('_', ' ')}/s", ""
    if unit == "bytes":
        title, symbol = "Storage traffic", "B/s"
    highest = float(np.nanmax(values))
    top, marks, name, note = *scale(highest, symbol, 3), title, "from counters"
    if not counted:
        top, marks = highest, [(100.0, units.short(highest, symbol))]
        name, note = f"{title}, the phase's mean", "the phase's mean, since only its total is known"
    area = Area(unit, "counted" if counted else "stated", steps_path(axis.places, values, top))
    return Plot(title, note, marks, [area], [(name, symbol, values)])
