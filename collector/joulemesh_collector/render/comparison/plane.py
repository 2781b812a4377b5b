"""Where each group lies in a plot of the metric against time or speed, from 0 to 1 along each axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from joulemesh_collector.model.comparison import Estimate, Group, SweepPoint
from joulemesh_collector.render import axes, units
from joulemesh_collector.render.comparison import words


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    unit: str

    @classmethod
    def around(
        cls, values: Iterable[float], most: int = 5, *, unit: str = "", signed: bool = False
    ) -> "Axis":
        ordered = sorted(values)
        low, high = ordered[0], ordered[-1]
        margin = 0.06 * max(high - low, 0.01 * abs(high)) or 0.01
        low, high = low - margin if signed else max(0, low - margin), high + margin
        step = axes.ticks(high - low, most)[1]
        numbers = range(math.floor(low / step), math.ceil(high / step) + 1)
        return cls([n * step for n in numbers], unit)

    def place(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def labels(self) -> list[str]:
        """All with one prefix, and with the digits that tell them apart."""
        if not (unit := self.unit):
            return [f"{tick:,.8g}" for tick in self.ticks]
        shown, _, prefixed = units.si(self.ticks[-1], unit, 9).partition(" ")
        size = self.ticks[-1] / float(shown.replace(",", ""))
        if unit == "s" and self.ticks[-1] >= 1:
            size, prefixed = 1, unit
        return [f"{tick / size:,.6g} {prefixed}" for tick in self.ticks]


@dataclass(frozen=True)
class Spot:
    number: int
    """The group's place among all."""
    x: list[float]
    """The interval's low end, the mean, and its high end."""
    y: list[float]
    runs: list[tuple[float, float]]


@dataclass(frozen=True)
class Plane:
    x: Axis
    y: Axis
    spots: list[Spot]
    frontier: list[Spot]
    """From left to right."""


def plane(result: words.Shown) -> Plane | None:
    entries, rates = words.entries(result), bool(result.speed_unit)
    known = [
        (number, _ends(across), _ends(each.value), _runs(each, rates=rates))
        for number, each in enumerate(entries)
        if each.value and (across := each.speed or each.time_s)
    ]
    if not known:
        return None
    xs = (v for _, ends, _, runs in known for v in (*ends, *(s for s, _ in runs)))
    ys = (v for _, _, ends, runs in known for v in (*ends, *(j for _, j in runs)))
    x, y = Axis.around(xs, 4, unit="" if rates else "s"), Axis.around(ys, unit="" if rates else "J")
    spots = []
    for number, x_ends, y_ends, runs in known:
        dots = [(x.place(s), y.place(j)) for s, j in runs]
        spots.append(Spot(number, list(map(x.place, x_ends)), list(map(y.place, y_ends)), dots))
    edge = {n for n, each in enumerate(entries) if isinstance(each, SweepPoint) and each.frontier}
    return Plane(x, y, spots, sorted((s for s in spots if s.number in edge), key=lambda s: s.x[1]))


def _runs(of: Group | SweepPoint, *, rates: bool) -> list[tuple[float, float]]:
    runs = of.runs if isinstance(of, Group) else []
    return [(1 / p.time_s if rates else p.time_s, p.value) for p in runs if p.time_s and p.value]


def _ends(of: Estimate) -> tuple[float, float, float]:
    return of.mean if of.low is None else of.low, of.mean, of.high or of.mean
