"""The system's power over time, and its highest value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from operator import sub
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Feed, shapes
from joulemesh_collector.analysis.integrate import curve
from joulemesh_collector.analysis.integrate.curve import Curve, Span, slices
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.model.windows import length

_MOST_EVALUATIONS = 20_000_000
COUNTER_SPAN_S = 1.0
_SOME_DEVICES, _MANY_DEVICES = 8, 64
_MOST_PER_READING = 4
_STEPS_SEEN = 9


class _Draw(NamedTuple):
    weight: float
    shape: Curve
    smooth: bool
    only: tuple[Span, ...]
    """Where it counts for a part of the phase, that part."""
    whole: bool
    """All of its joules are the run's."""


class Peak:
    """The highest sum at any one moment, which is below the sum of the devices' own peaks.

    The curves of many devices are too much to keep, so they are added up on an even grid.
    """

    def __init__(self, spans: Sequence[Span], devices: int, edges: Floats | None = None) -> None:
        """With `edges`, among which are the spans' own, it also adds up the joules between them."""
        self._edges = np.zeros(1) if edges is None else edges
        self._drawn_j, self._even_j = np.zeros(len(self._edges) - 1), 0.0
        self._spans = [(start, end) for start, end in spans if end > start]
        self._duration_s = length(spans)
        self._devices = devices
        self._held: list[_Draw] = []
        self._knots, self._steady_j = 0, 0.0
        self._grid: tuple[Floats, Floats] | None = None
        self.resolution_s = 0.0
        """The shortest time that the slowest meter tells anything about."""
        self.visit_edges: set[float] = set()
        """Where a device that counts for only a part of the time steps into the sum, or out of it."""

    def add(self, accounts: Iterable[Account], own_j: Mapping[str, Floats]) -> None:
        """Of devices that are in `own_j`, those joules count between the edges, and not all."""
        for account in accounts:
            self._steady_j += account.steady_j
            whole = account.device.name not in own_j
            if whole:
                self._even_j += account.steady_j
            else:
                self._drawn_j += own_j[account.device.name]
            only = tuple(account.spans if account.device.visits else ())
            self.visit_edges.update(edge for span in only for edge in span)
            alike: dict[tuple[float, bool], list[Feed]] = defaultdict(list)
            worth = account.device.share * account.gain
            for meter in account.counted:
                for feed in meter.feeds:
                    alike[worth * meter.scale, feed.smooth].append(feed)
            for (weight, smooth), feeds in alike.items():
                blurs_s = [self.resolution_s, COUNTER_SPAN_S * smooth]
                blurs_s += [feed.shaped.blur_s for feed in feeds]
                for shape in shapes(feeds):
                    self._held.append(_Draw(weight, shape, smooth, only, whole))
                    self._knots += len(knots := shape.knots)
                    # Rollups are coarser than the meter that they are of.
                    seen = knots[len(knots) // 2 :][:_STEPS_SEEN].tolist()
                    blurs_s.append(min(map(sub, seen[1:], seen), default=0.0))
                self.resolution_s = max(blurs_s)
        costly = self._knots * self._devices > _MOST_EVALUATIONS
        many = self._devices >= (_SOME_DEVICES if costly else _MANY_DEVICES) and self._held
        if many and self._grid is None:
            at = self._even_moments()
            self._grid = at, np.zeros(len(at))
        if self._grid is not None:
            self._held = _merged(self._held)
            self._add_held(*self._grid)

    def samples(self) -> tuple[Floats, Floats]:
        """The moments that were looked at, in order, and the power at each."""
        if self._grid is None:
            at = _moments(self._held, self._spans)
            self._grid = at, np.zeros(len(at))
            self._add_held(*self._grid)
        return self._grid[0], self._grid[1] + self._steady_j / self._duration_s

    def joules(self) -> Floats:
        """Between each two edges. They follow the readings, and give the energy its course."""
        self.samples()
        widths = np.diff(self._edges)
        inside = np.searchsorted(np.ravel(self._spans), self._edges[:-1] + widths / 2) % 2
        joules = inside * (self._drawn_j.clip(0) + widths * self._even_j / self._duration_s)
        return np.asarray(joules if joules.sum() > 0 else inside * widths)

    def _add_held(self, at: Floats, power: Floats) -> None:
        for draw, part in product(self._held, slices(len(at))):
            there = np.searchsorted(np.ravel(draw.only), at[part], "right") % 2 if draw.only else 1
            power[part] += draw.weight * there * _power_at(draw, at[part], self._spans)
        for draw in self._held:
            if draw.whole and len(self._drawn_j):
                cuts = [self._edges.clip(*span) for span in draw.only] or [self._edges]
                self._drawn_j += draw.weight * np.diff(sum(map(draw.shape.total_at, cuts)))
        self._held.clear()

    def _even_moments(self) -> Floats:
        """At least as many as the fastest meter so far has readings."""
        fastest = max(
            sum(int(np.ptp(draw.shape.knots.searchsorted(span))) for span in self._spans)
            for draw in self._held
        )
        affordable = min(_MOST_EVALUATIONS // self._devices, _MOST_PER_READING * fastest)
        per_s = max(fastest, affordable) / self._duration_s
        return np.concatenate([np.linspace(a, b, 2 + int((b - a) * per_s)) for a, b in self._spans])


def _merged(draws: list[_Draw]) -> list[_Draw]:
    """With the flat curves, such as rollups give, as few."""
    flat: dict[tuple[object, ...], list[_Draw]] = defaultdict(list)
    for draw in draws:
        kind = draw.smooth, draw.only, draw.whole
        flat[kind if draw.shape.ends is draw.shape.starts else (draw.shape,)].append(draw)
    return [
        own[0]._replace(weight=1.0, shape=curve.added([(d.weight, d.shape) for d in own]))
        if len(own) > 1
        else own[0]
        for own in flat.values()
    ]


def _moments(draws: list[_Draw], spans: Sequence[Span]) -> Floats:
    """A sum of straight segments peaks at a knot. With too many, take every so manyth."""
    knots = np.concatenate([np.empty(0), *map(_tops, draws)])
    knots.sort()
    inside = [knots[slice(*np.searchsorted(knots, span))] for span in spans]
    fastest = max((len(draw.shape.knots) for draw in draws), default=1)
    affordable = max(_MOST_EVALUATIONS // max(1, len(draws)), fastest)
    every = 1 + sum(map(len, inside)) // (affordable + 1)
    parts = (([a], each[::every], [b]) for (a, b), each in zip(spans, inside, strict=True))
    return np.concatenate([each for part in parts for each in part])


def _tops(draw: _Draw) -> Floats:
    """A counter's rate is flat between its knots, and at a knot it is blurred with the next."""
    knots = draw.shape.knots
    return (knots[:-1] + knots[1:]) / 2 if draw.smooth else knots


def _power_at(draw: _Draw, at: Floats, spans: Sequence[Span]) -> Floats:
    if not draw.smooth:
        return draw.shape.rate_at(at)
    # The mean keeps inside its window, or the load of the next phase or job would leak in.
    edges = np.array([(start, end) for start, end in draw.only if end > start] or spans)
    start, end = edges[np.searchsorted(edges[:, 0], at, "right") - 1].T
    since = np.maximum(start, np.minimum(at - COUNTER_SPAN_S / 2, end - COUNTER_SPAN_S))
    until = np.minimum(end, since + COUNTER_SPAN_S)
    power: Floats = (draw.shape.total_at(until) - draw.shape.total_at(since)) / (until - since)
    return power
