"""A channel's rate (watts, bytes per second) as a function of time, and its integral."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_collector.model.windows import length

Span = tuple[float, float]
"""Seconds since the origin that the curves of one run share."""

Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

GAP_FACTOR = 3.5
"""A stretch between readings that is this many times the usual one is a gap."""
LEAST_GAP_S = 1.0
_AT_ONCE = 1 << 16
_STEPS_FOR_A_PACE = 3
_LONGEST_UNPACED_S = 300.0
"""A file's readings that lie further apart, and are too few to show a pace, are a gap."""


class Integral(msgspec.Struct, frozen=True, gc=False):
    amount: float = 0.0
    measured: float = 0.0
    """The part of `amount` that readings vouch for. The rest is estimated."""
    measured_s: float = 0.0

    def __add__(self, other: "Integral") -> "Integral":
        return Integral(
            self.amount + other.amount,
            self.measured + other.measured,
            self.measured_s + other.measured_s,
        )


@dataclass(frozen=True, eq=False)
class Curve:
    """Straight segments between knots, and a constant rate before the first and after the last.

    The rates may have a row for each of several channels that share the knots. Time is the last axis.
    """

    knots: Floats
    starts: Floats
    """Each segment's rate at its start."""
    ends: Floats
    dense: Flags
    """Segments that are no gap: any part of them is measured."""
    exact: Flags
    """Segments whose whole is measured, as a counter's is even across a gap."""
    before: Floats | float
    after: Floats | float

    def summed(self, rows: Sequence[int]) -> Self:
        """The curve of the sum of those channels."""
        if self.starts.ndim == 1:
            return self

        def added(rates: Floats | float) -> Floats:
            table = np.asarray(rates)
            total: Floats = table[rows[0]] if len(rows) == 1 else table[rows].sum(axis=0)
            return total

        starts = added(self.starts)
        ends = starts if self.ends is self.starts else added(self.ends)
        before, after = added(self.before), added(self.after)
        return replace(self, starts=starts, ends=ends, before=before, after=after)

    def rate_at(self, at: Floats) -> Floats:
        before, after = np.asarray(self.before)[..., None], np.asarray(self.after)[..., None]
        if len(self.knots) < 2:
            held: Floats = before + np.zeros(len(at))
            return held
        if self.ends is not self.starts and self._levels is not None:
            joined: Floats = np.interp(at, self.knots, self._levels, before[0], after[0])
            return joined
        if self.ends is self.starts:
            rate: Floats = self.starts.take(self.knots[1:-1].searchsorted(at, "right"), axis=-1)
        else:
            rate = self._rate(*self._locate(at))
        np.copyto(rate, before, where=at < self.knots[0])
        np.copyto(rate, after, where=at > self.knots[-1])
        return rate

    def total_at(self, at: Floats) -> Floats:
        """The integral from the first knot to each of `at`."""
        first, last = self.knots[0], self.knots[-1]
        if len(at) and first <= at.min() and at.max() < last:
            index = self.knots[1:-1].searchsorted(at, "right")
            return self._total(index, at - self.knots[index])
        outside = self._outside(at)
        return outside if len(self.knots) < 2 else outside + self._total(*self._locate(at))

    def rough_totals(self, at: Floats) -> Floats:
        """At moments in order, which lie too far apart for it to matter where a step is."""
        return self.total_at(at)

    def integrate(self, spans: Sequence[Span]) -> Integral:
        """Of a curve of one channel."""
        return self.integrals(spans)[0]

    def integrals(self, spans: Sequence[Span]) -> list[Integral]:
        """One for each channel."""
        totals = self.total_at(np.array([edge for span in spans for edge in span]))
        amounts = (totals[..., 1::2] - totals[..., ::2]).reshape(np.size(self.before), -1)
        measured, seconds = amounts, length(spans)
        for number, span in enumerate(spans):
            if holes := self.holes(*span):
                totals, measured = self.total_at(np.ravel(holes)), measured.copy()
                measured[:, number] -= (totals[..., 1::2] - totals[..., ::2]).sum(axis=-1)
                seconds -= length(holes)
        each = zip(amounts.sum(axis=1).tolist(), measured.sum(axis=1).tolist(), strict=True)
        return [Integral(amount, vouched, max(0.0, seconds)) for amount, vouched in each]

    def holes(self, start: float, end: float) -> list[Span]:
        """The stretches of a window that are estimated, each whole."""
        if end <= start or (self.gapless and self.knots[0] <= start and end <= self.knots[-1]):
            return []
        knots = np.r_[-np.inf, self.knots, np.inf]
        whole = (self.knots[:-1] >= start) & (self.knots[1:] <= end)
        measured = np.r_[True, False, self.dense | (self.exact & whole), False, True]
        turns = np.clip(knots[np.flatnonzero(np.diff(measured))], start, end).reshape(-1, 2)
        return [(float(first), float(last)) for first, last in turns if last > first]

    def patched(self, edges: Floats, rates: Floats) -> Self:
        """Of one channel: with these estimated rates between `edges`, in place of what it had."""
        outside = (self.knots < edges[0]) | (self.knots > edges[-1])
        knots = np.union1d(self.knots[outside], edges)
        middles, steps = (knots[:-1] + knots[1:]) / 2, np.diff(knots)
        index, _ = self._locate(middles)
        reached = (middles > self.knots[0]) & (middles < self.knots[-1])
        slopes = (self.ends - self.starts) / np.diff(self.knots)
        tilt = np.where(reached, slopes[index], 0) * steps / 2
        new = (middles > edges[0]) & (middles < edges[-1])
        level = self.rate_at(middles)
        level[new], tilt[new] = rates, 0
        dense, exact = (flags[index] & reached & ~new for flags in (self.dense, self.exact))
        starts, ends = level - tilt, level + tilt
        return replace(self, knots=knots, starts=starts, ends=ends, dense=dense, exact=exact)

    def _outside(self, at: Floats) -> Floats:
        """What lies before the first knot and after the last adds to each total."""
        outside: Floats = np.multiply.outer(self.before, np.minimum(at - self.knots[0], 0))
        outside += np.multiply.outer(self.after, np.maximum(at - self.knots[-1], 0))
        return outside

    def _locate(self, at: Floats) -> tuple[Indices, Floats]:
        """The segment of each moment, and the seconds into it."""
        index = self.knots[1:-1].searchsorted(at, "right")
        return index, np.minimum(np.maximum(at, self.knots[0]), self.knots[-1]) - self.knots[index]

    def _rate(self, index: Indices, into: Floats) -> Floats:
        rate: Floats = self.starts.take(index, axis=-1)
        if self.ends is not self.starts:
            rate = rate + (self.ends.take(index, axis=-1) - rate) * (into / self.seconds[index])
        return rate

    def _total(self, index: Indices, into: Floats) -> Floats:
        total: Floats = self._totals.take(index, axis=-1) + self._rate(index, into / 2) * into
        return total

    @cached_property
    def seconds(self) -> Floats:
        """Of each segment."""
        return self.knots[1:] - self.knots[:-1]

    @cached_property
    def _levels(self) -> Floats | None:
        """The rate at each knot, if it is of one channel and jumps at none."""
        joined = self.starts.ndim == 1 and np.array_equal(self.starts[1:], self.ends[:-1])
        return np.append(self.starts, self.ends[-1]) if joined else None

    @cached_property
    def gapless(self) -> bool:
        return bool(np.count_nonzero(self.dense) == len(self.dense))

    @cached_property
    def _totals(self) -> Floats:
        """Up to each knot."""
        totals = np.zeros((*self.starts.shape[:-1], len(self.knots)))
        areas = np.add(self.starts, self.ends, dtype=np.float64)
        areas *= self.seconds / 2
        np.add.accumulate(areas, axis=-1, out=totals[..., 1:])
        return totals


def constant(rate: float) -> Curve:
    """A rate that nothing measured."""
    nothing, no_flags = np.empty(0), np.empty(0, bool)
    return Curve(np.zeros(1), nothing, nothing, no_flags, no_flags, rate, rate)


def added(flat: Sequence[tuple[float, Curve]]) -> Curve:
    """The weighted sum of curves whose segments are flat. It does not tell what was measured."""
    knots = np.concatenate([each.knots for _, each in flat])
    weights = np.repeat([weight for weight, _ in flat], [len(each.knots) for _, each in flat])
    rises = np.concatenate([part for _, each in flat for part in (each.starts, [each.after])])
    rises -= np.concatenate([part for _, each in flat for part in ([each.before], each.starts)])
    before, order = sum(weight * each.before for weight, each in flat), knots.argsort(kind="stable")
    levels, unknown = before + (weights * rises)[order].cumsum(), np.zeros(len(knots) - 1, bool)
    return Curve(knots[order], rates := levels[:-1], rates, unknown, unknown, before, levels[-1])


def tidy(stamps_ns: Stamps, values: Floats, origin_ns: int) -> tuple[Floats, Floats]:
    """Seconds since the origin in order, and the values, with those of one stamp averaged."""
    at = (stamps_ns - origin_ns) / 1e9
    if (at[1:] > at[:-1]).all():
        return at, values
    order = np.argsort(at, kind="stable")
    at, firsts, counts = np.unique(at[order], return_index=True, return_counts=True)
    return at, np.add.reduceat(values[..., order], firsts, axis=-1) / counts


def slices(count: int, overlap: int = 0) -> Iterator[slice]:
    """For work on a long log, whose every intermediate array would be as large as its file."""
    return (slice(at, at + _AT_ONCE + overlap) for at in range(0, count - overlap, _AT_ONCE))


def median(values: Floats) -> float:
    """As NumPy's, which takes several times as long."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def usual_step_s(at: Floats, asked_s: float) -> float:
    """The usual time between readings. A live source that fails often is not thereby slow."""
    if len(at) < 2:
        return asked_s
    typical = median(at[1:] - at[:-1])
    return min(max(typical, asked_s), max(2 * asked_s, LEAST_GAP_S)) if asked_s else typical


def longest_dense_s(step_s: float) -> float:
    return max(GAP_FACTOR * step_s, LEAST_GAP_S)


def gap_from_s(at: Floats, asked_s: float, step_s: float | None = None) -> float:
    """The longest step between those readings that is no gap."""
    longest = longest_dense_s(step_s or usual_step_s(at, asked_s))
    paced = asked_s or len(at) > _STEPS_FOR_A_PACE
    return longest if paced else min(longest, _LONGEST_UNPACED_S)


def dense_steps(at: Floats, asked_s: float, step_s: float | None = None) -> Flags:
    return np.diff(at) <= gap_from_s(at, asked_s, step_s)


def from_rates(at: Floats, rates: Floats, dense: Flags) -> Curve:
    """Straight lines between readings, and the nearest reading held where they fall short."""
    return Curve(at, rates[..., :-1], rates[..., 1:], dense, dense, rates[..., 0], rates[..., -1])
