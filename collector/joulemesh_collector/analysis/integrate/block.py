"""Channels that were read at the same moments, integrated together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.integrate.curve import Curve, Integral, Span
from joulemesh_collector.model.trace import Floats


class Figures(NamedTuple):
    """A block over one phase."""

    misses: bool
    """All its readings lie on one side of the phase."""
    integrals: list[Integral] | None
    readings: list[int]


class Unseen(NamedTuple):
    """What rollups tell of the errors over one phase, for each channel."""

    variance: list[float]
    """Of the integral, from the time between readings."""
    smear: list[float]
    """What may lie on the wrong side of the edges."""
    gained: list[float]
    """By the integral, for each second that the phase is taken later."""
    rates: list[float]
    """At the edges, added up."""


@dataclass(eq=False)
class Block:
    """Its arrays have a row for each channel, or are those of one channel."""

    at: Floats
    values: Floats
    curve: Curve | None
    """The best estimate of the rate, for integrals. None if the readings give no rate."""
    shape: Curve | None
    """The same for its course over time, where that is better left as the sensor gave it."""
    read: Curve
    """The readings that are new, joined in the plainest way, to judge the estimate by."""
    _figures: dict[tuple[Span, ...], Figures] = field(default_factory=dict, init=False)
    errors: dict[object, list[float]] = field(default_factory=dict, init=False)
    """Terms of the interval, once they are worked out for all rows."""

    @property
    def rows(self) -> int:
        return 1 if self.values.ndim == 1 else len(self.values)

    def summed(self, rows: Sequence[int]) -> "Block":
        """Of one channel: the sum of those. It has the values of the first."""
        if self.values.ndim == 1:
            return self
        curves = {id(each): each for each in (self.curve, self.shape, self.read) if each}
        own = {key: each.summed(rows) for key, each in curves.items()}
        best, shape = own.get(id(self.curve)), own.get(id(self.shape))
        return Block(self.at, self.values[rows[0]], best, shape, own[id(self.read)])

    def figures(self, spans: Sequence[Span]) -> Figures:
        key = tuple(spans)
        if (known := self._figures.get(key)) is None:
            known = self._figures[key] = self._work_out(key)
        return known

    def _work_out(self, spans: tuple[Span, ...]) -> Figures:
        at = self.at
        misses = not len(at) or bool(at[-1] < spans[0][0] or at[0] > spans[-1][1])
        integrals = None if misses or self.curve is None else self.curve.integrals(spans)
        inside = sum(at.searchsorted(end, "right") - at.searchsorted(start) for start, end in spans)
        return Figures(misses, integrals, [int(inside)] * self.rows)

    def unseen(self, spans: tuple[Span, ...]) -> Unseen | None:
        """None where there are readings to tell it."""
        return None

    def longest_step_s(self, row: int, start: float, end: float) -> float:
        """The longest time of a window without a reading."""
        inside = self.at[slice(*self.at.searchsorted((start, end)))]
        return float(np.diff(np.concatenate(([start], inside, [end]))).max())

    def first_in_run_s(self, row: int) -> float:
        return float(self.at.take(self.at.searchsorted(0), mode="clip"))
