"""Finds the shift at which a meter best follows a witness, by their means in bins of time."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from joulemesh_collector.analysis.integrate.curve import Curve, Flags, Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.trace import Floats

BINS_NEEDED = 10
_MOST_BINS = 2000
_LONGEST_LAG_S = 60.0
STEADY = 0.02
"""A load that varies by less than this share of itself shows no lag."""
FITS = 0.05
"""A meter that leaves less of a witness's variance unexplained is not late."""


def bin_edges(start: float, end: float, step_s: float) -> Floats:
    bins = 1 + min(_MOST_BINS, max(0, int((end - start) / step_s) - 1))
    return start + (end - start) * (np.arange(bins + 1.0) / bins)


def bins_measured(curves: Sequence[Curve], edges: Floats) -> Flags:
    """By all of the curves."""
    measured = np.ones(len(edges) - 1, bool)
    for curve in curves:
        measured &= (edges[:-1] >= curve.knots[0]) & (edges[1:] <= curve.knots[-1])
        if not curve.gapless:
            unmeasured_s = np.r_[0, np.cumsum(curve.seconds * ~curve.dense)]
            measured &= np.diff(np.interp(edges, curve.knots, unmeasured_s)) < 1e-6
    return measured


def means(curves: Sequence[Curve], edges: Floats) -> Floats:
    """Of their sum, between each two edges."""
    totals = reduce(np.add, [each.rough_totals(edges) for each in curves])
    between: Floats = (totals[1:] - totals[:-1]) / (edges[1:] - edges[:-1])
    return between


def lag_s(series: Series, witness: Sequence[Curve], step_s: float, span: Span) -> float | None:
    """None unless it is clearly later than the sum of those curves, in bins of at least `step_s`."""
    curve, longest_s = series.curve, min(_LONGEST_LAG_S, (span[1] - span[0]) / 4)
    if curve is None or longest_s < 2 * step_s:
        return None
    curves, edges = (curve, *witness), bin_edges(span[0] - longest_s, span[1] + longest_s, step_s)
    start = max([each.knots.item(0) for each in curves])
    end = min([curve.knots.item(-1) - longest_s, *[each.knots.item(-1) for each in witness]])
    edges = edges[edges.searchsorted(start) : edges.searchsorted(end, "right")]
    if len(edges) <= BINS_NEEDED:
        return None
    gapless = all(each.gapless for each in curves)
    usable = np.ones(len(edges) - 1) if gapless else bins_measured(curves, edges).astype(float)
    if (bins := np.count_nonzero(usable)) < BINS_NEEDED:
        return None
    seen = means(witness, edges)
    seen = (seen - (level := seen @ usable / bins)) * usable
    if seen @ seen < bins * (STEADY * level) ** 2:
        return None
    if (at_once := _misfits(means([curve], edges), seen, usable).item()) < FITS:
        return None
    # Each bin is a whole number of steps, so one row of totals serves every shift.
    bin_s = float(edges[1] - edges[0])
    step_s = bin_s / (steps := max(1, round(bin_s / step_s)))
    lags, spaced = np.arange(step_s, longest_s, step_s), np.zeros((2, steps * (len(seen) - 1) + 1))
    spaced[:, ::steps] = seen, usable
    totals = curve.rough_totals(edges[0] + step_s * np.arange(1, steps * len(seen) + len(lags) + 1))
    misfits = _misfits(totals[steps:] - totals[:-steps], *spaced)
    # A periodic load fits again a whole period later, so the first good fit is the lag.
    good = (misfits <= 1.2 * misfits.min() + 0.01).argmax()
    clear = misfits[good] <= min(0.2, at_once / 3) and lags[good] >= 1.5 * series.refresh_s
    return float(lags[good]) if clear else None


def _misfits(own: Floats, seen: Floats, usable: Floats) -> Floats:
    """For each shift along `own`, the share of the variance that a rising line through both leaves.

    `seen` has a mean of 0, and is 0 where `usable` is.
    """
    squares, total = np.correlate(own * own, usable), np.correlate(own, usable)
    # What varies only by rounding follows nothing.
    spread = squares * (1 + 1e-12) - total * total / np.count_nonzero(usable)
    together = np.maximum(0, np.correlate(own, seen))
    left: Floats = 1 - together * together / np.maximum(spread * (seen @ seen), 1e-300)
    return left
