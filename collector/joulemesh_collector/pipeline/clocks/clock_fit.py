"""Places an agent's clock on the collector's line, from four-stamp exchanges."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_collector.store.interface import ClockExchange

DRIFT_LIMIT = 500e-6
"""The bound holds while two clocks' rates differ by less: the most that ntpd may slew."""
_DRIFT_MEASURABLE = 20e-6


class _Fit(NamedTuple):
    """In seconds since the first exchange was sent, and since the offset that it showed."""

    at: Floats
    good_at: Floats
    """Of the exchanges of least delay."""
    good_offset: Floats
    drift: float
    cones: Floats
    """For each place among the exchanges, the tightest limits before and after it: lower, upper."""


class ClockFit:
    """The offset (line minus agent) at any stamp of the agent, and a bound on its error.

    An exchange confines the offset to `answered - returned .. received - sent`, however its delay
    is split between the two directions. Away from it, that interval widens at the drift limit. The
    bound is the distance from the estimate to the far end of what all exchanges together allow.
    `doubts_s` widen each exchange's interval, for those that were carried over from another line.

    A report asks about a few single stamps of each node, and NumPy would take ten times as long.
    """

    def __init__(self, exchanges: Sequence[ClockExchange], doubts_s: Sequence[float] = ()) -> None:
        self._stamp_0 = exchanges[0].sent_ns
        self._offset_0 = exchanges[0].received_ns - exchanges[0].sent_ns
        self._unfitted: tuple[Stamps, Sequence[float]] | None = (
            np.fromiter(chain.from_iterable(exchanges), np.int64).reshape(len(exchanges), -1),
            doubts_s,
        )

    @staticmethod
    def together(fits: Iterable["ClockFit"]) -> None:
        """Works them out now, which is many times quicker than each when it is first asked."""
        alike = defaultdict(list)
        for each in fits:
            if each._unfitted:
                table, doubts_s = each._unfitted
                alike[len(table), len(doubts_s)].append((each, table, doubts_s))
        for own in alike.values():
            owners, tables, doubts = zip(*own, strict=True)
            for each, fit in zip(owners, _fitted(np.array(tables), np.array(doubts)), strict=True):
                each._fit, each._unfitted = fit, None

    def to_line(self, stamp_ns: int) -> int:
        offset_s = self._estimate_at((stamp_ns - self._stamp_0) / 1e9)
        return stamp_ns + self._offset_0 + round(offset_s * 1e9)

    def place(self, stamps_ns: Stamps) -> Stamps:
        offset_s = self._estimate((stamps_ns - self._stamp_0) / 1e9)
        return stamps_ns + self._offset_0 + np.rint(offset_s * 1e9).astype(np.int64)

    def bound_s(self, stamp_ns: int) -> float:
        at = (stamp_ns - self._stamp_0) / 1e9
        (low, high), estimate = self._allowed_at(at), self._estimate_at(at)
        return max(abs(estimate - low), abs(high - estimate))

    def bounds_s(self, stamps_ns: Stamps) -> Floats:
        at = (stamps_ns - self._stamp_0) / 1e9
        low, high = self._allowed(at)
        estimate = self._estimate(at)
        bounds: Floats = np.maximum(np.abs(estimate - low), np.abs(high - estimate))
        return bounds

    def limits(self, stamp_ns: int) -> tuple[int, int]:
        """The earliest and the latest time on the line that the exchanges allow for a stamp."""
        low, high = self._allowed_at((stamp_ns - self._stamp_0) / 1e9)
        base_ns = stamp_ns + self._offset_0
        return base_ns + round(low * 1e9), base_ns + round(high * 1e9)

    @cached_property
    def _fit(self) -> _Fit:
        self.together([self])
        return self._fit

    def _estimate(self, at: Floats) -> Floats:
        """Straight between the exchanges of least delay, and on at the fitted drift past them."""
        _, times, offsets, drift, _ = self._fit
        estimate: Floats = np.interp(at, times, offsets)
        estimate += drift * (at - np.minimum(np.maximum(at, times[0]), times[-1]))
        low, high = self._allowed(at)
        # Exchanges that contradict each other (a paused virtual machine) allow nothing.
        return np.clip(estimate, low, high, out=estimate, where=low <= high)

    def _estimate_at(self, at: float) -> float:
        fit = self._fit
        times, offsets, slope = fit.good_at.data, fit.good_offset.data, fit.drift
        after = bisect_right(times, at)
        before = after - 1 if after else 0
        if 0 < after < len(times):
            slope = (offsets[after] - offsets[before]) / (times[after] - times[before])
        estimate: float = slope * (at - times[before]) + offsets[before]
        low, high = self._allowed_at(at)
        return estimate if low <= estimate <= high or low > high else min(max(estimate, low), high)

    def _allowed(self, at: Floats) -> tuple[Floats, Floats]:
        """Above, the least of `high + DRIFT_LIMIT * distance` over all exchanges; below likewise."""
        fit, slope = self._fit, DRIFT_LIMIT * at
        cones = fit.cones.take(fit.at.searchsorted(at), axis=0).T
        low, high = np.minimum(cones[:2] + slope, cones[2:] - slope)
        return -low, high

    def _allowed_at(self, at: float) -> tuple[float, float]:
        fit, slope = self._fit, DRIFT_LIMIT * at
        low, high, next_low, next_high = fit.cones[bisect_left(fit.at.data, at)].tolist()
        return -min(low + slope, next_low - slope), min(high + slope, next_high - slope)


def _fitted(tables: Stamps, doubts_s: Floats) -> Iterator[_Fit]:
    """Of clocks that have as many exchanges each."""
    stamp_0, offset_0 = tables[:, :1, 0], tables[:, :1, 1] - tables[:, :1, 0]
    middle_ns = (tables[..., 0] + tables[..., 3]) // 2
    order = np.arange(len(tables))[:, None], middle_ns.argsort(kind="stable")
    sent, received, answered, returned, _ = tables[order].transpose(2, 0, 1)
    at = (middle_ns[order] - stamp_0) / 1e9
    low, high = (answered - returned - offset_0) / 1e9, (received - sent - offset_0) / 1e9
    half, middle = np.maximum(np.abs(high - low) / 2, 1e-6), (low + high) / 2
    good = half <= 3 * _lower_quartile(half)
    slack = np.abs(returned - sent) * (DRIFT_LIMIT / 2e9)
    if doubts_s.size:
        slack += doubts_s[order]
    limits, slope = np.stack((slack - low, slack + high), axis=2), DRIFT_LIMIT * at[..., None]
    cones = np.full((len(at), at.shape[1] + 1, 4), np.inf)
    np.minimum.accumulate(limits - slope, axis=1, out=cones[:, 1:, :2])
    np.minimum.accumulate((limits + slope)[:, ::-1], axis=1, out=cones[:, -2::-1, 2:])
    for row, drift in enumerate(_drifts(at, middle, half, good).tolist()):
        kept = good[row]
        yield _Fit(at[row], at[row][kept], middle[row][kept], drift, cones[row])


def _lower_quartile(values: Floats) -> Floats:
    ordered, (index, quarters) = np.sort(values), divmod(values.shape[1] - 1, 4)
    low, above = ordered[:, index, None], ordered[:, index + bool(quarters), None]
    quartile: Floats = low + (above - low) * quarters / 4
    return quartile


def _drifts(at: Floats, offset: Floats, half: Floats, good: NDArray[np.bool_]) -> Floats:
    """0 where the good exchanges lie too close together to show one."""
    apart_s = at.max(axis=1, where=good, initial=-np.inf)
    apart_s -= at.min(axis=1, where=good, initial=np.inf)
    shows, weights = (half * good).max(axis=1) <= _DRIFT_MEASURABLE * apart_s, good / half**2
    at, offset = (
        each - (weights * each).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
        for each in (at, offset)
    )
    rise, run = (weights * at * offset).sum(axis=1), (weights * at * at).sum(axis=1)
    slopes: Floats = np.divide(rise, run, out=np.zeros(len(at)), where=shows)
    return slopes.clip(-DRIFT_LIMIT, DRIFT_LIMIT)
