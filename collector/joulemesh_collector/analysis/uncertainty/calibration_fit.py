"""The gain and offset that take a meter's readings to a reference's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.accounting.meters import read_meters
from joulemesh_collector.analysis.compare.scatter import quantile
from joulemesh_collector.analysis.integrate.curve import Curve, Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.calibration import Fit, ReferenceSide
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.model.windows import united

_LEAST_STEP_S = 60.0
_READINGS_PER_STEP = 2
_LEAST_STEPS = 3
_LOADS_APART = 1.25
"""Between closer loads, a slope would follow the meter's rounding more than its gain."""
_OUTLIER_MEDIANS = 6
_LEAST_OUTLIER = 0.03
_MOST_SCATTER = 0.25


class NoFitError(Exception):
    """Says why the readings give no fit."""


class Overlap(NamedTuple):
    """The feeds of two meters, and the time in which all of them measured."""

    meter: list[Curve]
    reference: list[Curve]
    spans: list[Span]
    refresh_s: float
    """Of the slowest feed."""


def overlap(meter: Sequence[Series], reference: Sequence[Series], spans: Sequence[Span]) -> Overlap:
    curves, refresh_s = [], 0.0
    for series in (meter, reference):
        best = max(read_meters(series, spans), key=lambda each: each.coverage, default=None)
        if best is None or best.silent:
            return Overlap([], [], [], 0.0)
        curves.append([curve for feed in best.feeds if (curve := feed.series.curve_for(spans))])
        refresh_s = max(refresh_s, *(feed.series.blur_s for feed in best.feeds))
    measured = []
    for start, end in spans:
        holes = united([hole for feeds in curves for c in feeds for hole in c.holes(start, end)])
        between = np.r_[start, np.ravel(holes), end].reshape(-1, 2).tolist()
        measured += [(since, until) for since, until in between if until > since]
    return Overlap(curves[0], curves[1], measured, refresh_s)


def fit(overlaps: Sequence[Overlap], reference_accuracy: float, side: ReferenceSide | None) -> Fit:
    step_s = max(_LEAST_STEP_S, _READINGS_PER_STEP * max(each.refresh_s for each in overlaps))
    means = np.hstack([_means(each, step_s) for each in overlaps])
    read, true, seconds = means[:, (means > 0).all(axis=0)]
    if len(read) < _LEAST_STEPS:
        raise NoFitError(
            f"both meters read above 0 W for {seconds.sum():,.0f} s together, and it takes"
            f" {_LEAST_STEPS * step_s:,.0f} s; check the times and any offset"
        )
    # Where the load steps, a meter that lags is far off, which says nothing about its gain.
    gain, offset_w = _line(read, true)
    misses_w = np.abs(gain * read + offset_w - true)
    kept = misses_w <= np.maximum(_LEAST_OUTLIER * true, _OUTLIER_MEDIANS * np.median(misses_w))
    if kept.sum() >= _LEAST_STEPS:
        read, true = read[kept], true[kept]
    gain, offset_w = _line(read, true)
    freedom = len(read) - (2 if offset_w else 1)
    variance = float((((gain * read + offset_w - true) / true) ** 2).sum()) / freedom
    scatter = quantile(0.05, freedom) * math.sqrt(variance)
    if not scatter < _MOST_SCATTER or reference_accuracy + scatter >= 1:
        raise NoFitError(
            f"the meter strays from the reference by {scatter:.0%} at any gain; check that both"
            " are around the same thing, and that their clocks agree"
        )
    low_w, high_w = float(read.min()), float(read.max())
    deviation = max(abs(gain - 1 + offset_w / watts) for watts in (low_w, high_w))
    accuracy = reference_accuracy + scatter
    return Fit(
        gain=gain,
        offset_w=offset_w,
        accuracy=accuracy,
        uncorrected_accuracy=deviation + (1 + deviation) * accuracy,
        low_w=low_w,
        high_w=high_w,
        side=side,
        duration_s=float(seconds.sum()),
        step_s=step_s,
    )


def _means(both: Overlap, step_s: float) -> Floats:
    """Rows of the meter's watts, the reference's and seconds, for equal steps of measured time."""
    edges = np.ravel(both.spans)
    lengths = np.diff(edges)[::2]
    elapsed = np.r_[0, lengths.cumsum()]
    if not (count := int(elapsed[-1] / step_s + 1e-6)):
        return np.empty((3, 0))
    cuts = np.linspace(0, elapsed[-1], count + 1)
    span = np.minimum(elapsed.searchsorted(cuts, "right") - 1, len(lengths) - 1)
    at = edges[::2][span] + cuts - elapsed[span]

    def joules(curve: Curve) -> Floats:
        totals = curve.total_at(edges)
        earlier = np.r_[0, np.diff(totals)[::2].cumsum()]
        running: Floats = earlier[span] + curve.total_at(at) - totals[::2][span]
        return np.diff(running)

    seconds = np.diff(cuts)
    watts = [sum(map(joules, feeds)) / seconds for feeds in (both.meter, both.reference)]
    return np.array([*watts, seconds])


def _line(read: Floats, true: Floats) -> tuple[float, float]:
    """The gain and the offset. Either way, the corrected energy of all steps is the reference's."""
    if all(watts.max() >= _LOADS_APART * watts.min() for watts in (read, true)):
        # The noise is the meter's, and would flatten a slope that was fitted the other way round.
        slope, intercept = np.polyfit(true, read, 1).tolist()
        if slope > 0:
            return 1 / slope, -intercept / slope
    return float(true.sum() / read.sum()), 0.0
