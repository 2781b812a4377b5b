"""How far one series' integral may be off for want of readings, with its meter taken as true."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from joulemesh_collector.analysis.integrate import means, refresh
from joulemesh_collector.analysis.integrate.block import Block, Unseen
from joulemesh_collector.analysis.integrate.curve import Curve, Flags, Indices, Span, slices
from joulemesh_collector.analysis.integrate.series import Sensor, Series
from joulemesh_collector.analysis.integrate.stalls import UNSEEN, Stall
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.model.windows import common, length

Z = 1.96
"""Standard deviations to a 95% half-width."""
_NEIGHBOURS = 12
_NEAR = np.arange(-_NEIGHBOURS, _NEIGHBOURS)
_DIGITS_SEEN = 1000
_NOISE = 0.002
"""The most of a mean's scatter, relative to the mean, that is put down to its sensor."""


class Doubt(msgspec.Struct, frozen=True):
    """95% half-widths in joules."""

    sampling: float = 0.0
    edges: float = 0.0
    gaps: float = 0.0
    frozen: float = 0.0
    standstill: float = 0.0
    """Upward only."""

    @property
    def total(self) -> float:
        """Without its stalls, which are what a cross-check may settle."""
        return math.hypot(self.sampling, self.edges, self.gaps)


def doubt(series: Series, spans: Sequence[Span]) -> Doubt:
    block, whole = series.block, series.integrate(spans)
    lasting = tuple([(start, end) for start, end in spans if end > start])
    if whole is None or not lasting:
        return Doubt()
    if (unseen := block.unseen(lasting)) and not series.trace.thinned:
        return _from_rollups(series, unseen, lasting)
    stalled = stalled_s(series, lasting)
    frozen_j = sum(stall.below_w * seconds for stall, seconds in stalled)
    upward_j = sum(stall.above_w * seconds for stall, seconds in stalled) - frozen_j
    if unseen:
        sampling = Z * math.sqrt(unseen.variance[0])
        edges = unseen.smear[0] + series.sensor.lag_s * abs(unseen.gained[0])
        return Doubt(sampling, edges, Z * _gaps(series, lasting), frozen_j, upward_j)
    exact = series.reads_edges(lasting)
    if block.curve is None or series.misses(spans) or (len(block.read.knots) < 3 and not exact):
        return Doubt(gaps=UNSEEN * whole.amount, standstill=upward_j)
    sensor, best, row = series.sensor, block.curve, series.row
    edges, key = 0.0, ("edges", lasting, sensor)
    if not exact:
        edges = _for_all(block, key, lambda: _edges(block, best, sensor, lasting))[row]
    sampling = Z * _rounding(series, lasting)
    if not sensor.counts:
        between = _for_all(block, (lasting, sensor), lambda: _unseen(block, sensor, lasting))
        sampling = math.hypot(between[row], sampling)
    gaps = Z * _gaps(series, lasting) if whole.measured_s < length(lasting) else 0.0
    return Doubt(sampling, edges, gaps, frozen_j, upward_j)


def _from_rollups(series: Series, unseen: Unseen, spans: Sequence[Span]) -> Doubt:
    sensor, row = series.sensor, series.row
    late_j = sensor.lag_s * abs(unseen.gained[row])
    if not sensor.counts:
        sampling = _student(series.readings(spans)) * math.sqrt(unseen.variance[row])
        return Doubt(sampling, math.hypot(unseen.smear[row], late_j))
    aged_j = Z * sensor.jitter_s * unseen.rates[row] / math.sqrt(2 * len(spans))
    return Doubt(Z * _rounding(series, spans), math.hypot(unseen.smear[row], late_j, aged_j))


def misplaced_j(series: Series, spans: Sequence[Span], bound_s: float) -> float:
    """The most that the integral changes if every edge is off by up to the bound."""

    def of(curve: Curve) -> Floats:
        early, exact, late = _shifted(curve, spans, (-bound_s, 0, bound_s))
        most: Floats = np.maximum(exact - early, late - exact).sum(axis=-1)
        return most

    if unseen := series.block.unseen(tuple(spans)):
        return bound_s * unseen.rates[series.row]
    best = series.block.curve
    if best is None or series.misses(spans):
        standing_in = series.curve_for(spans)
        return float(of(standing_in)) if standing_in else 0.0
    return _for_all(series.block, (tuple(spans), bound_s), lambda: of(best))[series.row]


def _for_all(block: Block, key: object, work_out: Callable[[], Floats]) -> list[float]:
    if key not in block.errors:
        block.errors[key] = np.ravel(work_out()).tolist()
    return block.errors[key]


def stalled_s(series: Series, spans: Sequence[Span]) -> list[tuple[Stall, float]]:
    """Its stalls that reach into the spans, each with its seconds there."""
    inside = ((each, length(common([(each.start, each.end)], spans))) for each in series.stalls)
    return [each for each in inside if each[1]]


def _shifted(curve: Curve, spans: Sequence[Span], by_s: Sequence[float]) -> list[Floats]:
    """For each shift, the totals at the edges taken that much later."""
    edges = [edge for span in spans for edge in span]
    totals = curve.total_at(np.array([edge + shift for shift in by_s for edge in edges]))
    return [totals[..., at : at + len(edges)] for at in range(0, totals.shape[-1], len(edges))]


def _lagged(curve: Curve, sensor: Sensor, spans: Sequence[Span]) -> Floats:
    """The most that is lost or gained if the sensor is late."""
    lag_s, window_s = sensor.lag_s, sensor.window_s
    weights = {lag_s / 2: 1.0, lag_s: 1.0}
    if window_s > lag_s:
        # A longer window blurs a step at the edge, so take the levels from the window before it.
        weights[-window_s] = lag_s / window_s
    exact, *moved = _shifted(curve, spans, (0, *weights))
    gained = np.array(moved) - exact
    by_shift = (gained[..., 1::2] - gained[..., ::2]).sum(axis=-1).T
    return np.asarray(np.abs(by_shift * [*weights.values()]).max(axis=-1))


def _inside(at: Floats, spans: Sequence[Span]) -> Flags:
    """`at` is in order."""
    inside = np.zeros(len(at), bool)
    for first, last in at.searchsorted(spans).tolist():
        inside[first:last] = True
    return inside


def unseen_variance(read: Curve, sensor: Sensor) -> Floats:
    """What each inner reading adds to the variance of the integral, for the time that it stands for.

    A reading's own variance follows from its distance from the line between its neighbours. A mean
    sees the part of that time which its window covers.
    """
    added = np.empty((*read.starts.shape[:-1], len(read.seconds) - 1))
    for part in slices(len(read.seconds), overlap=1):
        seconds, starts, ends = read.seconds[part], read.starts[..., part], read.ends[..., part]
        later, inner = seconds[:-1] / (seconds[:-1] + seconds[1:]), starts[..., 1:]
        # In place, since every stored reading comes through here.
        own = np.multiply(starts[..., :-1], later - 1, out=added[..., part.start : part.stop - 1])
        own += inner
        own -= later * ends[..., 1:]
        own *= own
        share = 1 / (1 + later**2 + (1 - later) ** 2)
        steps = seconds * read.dense[part]
        weights = (steps[:-1] + steps[1:]) / 2
        # Windows that abut leave slivers out or overlap, by the jitter of stamps and refreshes.
        slivers = np.abs(steps[:-1] - steps[1:]) / 2 + sensor.jitter_s
        unseen = np.minimum(weights, np.maximum(weights - sensor.window_s, slivers))
        usual = np.einsum("...t,t", own, share)[..., None] / len(share) if sensor.window_s else None
        own *= share * unseen * weights
        if usual is not None:
            own += np.minimum(usual, (_NOISE * inner) ** 2) * ((weights - unseen) * weights)
    return added


def _unseen(block: Block, sensor: Sensor, spans: Sequence[Span]) -> Floats:
    """The half-width for taking readings of power for the time between them."""
    read, at, added = block.read, block.read.knots[1:-1], unseen_variance(block.read, sensor)
    inside = _inside(at, spans)
    if inside.sum() >= _NEIGHBOURS:
        total: Floats = np.add.reduce(added, axis=-1, where=inside)
        return _student(inside.sum()) * np.sqrt(total)
    # Too few readings to judge their own scatter by.
    near = np.argsort(np.abs(at - np.mean(spans)))[:_NEIGHBOURS]
    seconds = length(spans)
    beside = near + np.array([[0], [1]])
    weights = (read.seconds[beside] * read.dense[beside]).mean(axis=0)
    whole_readings = min(1.0, seconds / max(weights.mean(), seconds / 1e9))
    per_second = added[..., near] / np.maximum(weights, 1e-300)
    variance: Floats = per_second.mean(axis=-1) * seconds * whole_readings
    return _student(len(near)) * np.sqrt(variance)


def _student(distances: int) -> float:
    """Student's t for a variance from that many distances. They overlap, so half of them count."""
    freedom = max(2.0, distances / 2)
    return Z + 2.37 / freedom + 4.4 / freedom**2


def _rounding(series: Series, spans: Sequence[Span]) -> float:
    """A coarse power reading errs the same way for as long as the load stands still."""
    if series.channel.kind == "counter":
        written_j = _last_digit_j(series.values) if series.from_file else 0.0
        return max(series.least_step_j, written_j) * math.sqrt(len(spans) / 6)
    inside = _inside(series.at, spans)
    levels, counts = np.unique(series.values[inside], return_counts=True)
    if not 0 < len(levels) <= inside.sum() / 3:
        return 0.0
    shown = np.union1d(levels, series.values[~inside])
    if len(shown) < 2:
        return 0.0
    step_w = float(np.diff(shown).min())
    few = len(shown) < 5 and step_w > 0.02 * shown[-1]
    if few or refresh.is_staircase(series.at, series.values, series.from_file):
        return 0.0  # A few levels far apart are the load's own, not the sensor's steps.
    return step_w / math.sqrt(12) * length(spans) * float(counts.max() / counts.sum()) ** 2


def _last_digit_j(totals: Floats) -> float:
    """A file states no step, but may be written in whole kWh, tenths of one and so on, or kJ."""
    for step_j in (3.6e6, 3.6e5, 3.6e4, 3.6e3, 1e3):
        steps = totals[:_DIGITS_SEEN] / step_j
        if steps.any() and np.abs(steps - steps.round()).max() < 1e-6:
            return step_j
    return 0.0


def _edges(block: Block, best: Curve, sensor: Sensor, spans: Sequence[Span]) -> Floats:
    """For cutting a phase out between readings, for a step of the load there, and for lag."""
    read, edges, stepped = block.read, np.ravel(spans), np.zeros(())
    if sensor.sums and means.overlap(sensor.refresh_s, sensor.window_s):
        totals = means.carried_totals(read, sensor.window_s, edges)
        variance = totals.var(axis=0, ddof=1).sum(axis=-1)
    else:
        # A mean stands at the middle of the stretch that it speaks for, not at its start.
        edges = edges + sensor.refresh_s / 2 * (sensor.sums and sensor.window_s > 0)
        index = read.knots[1:-1].searchsorted(edges, "right")
        steps = read.seconds[index]
        into = ((edges - read.knots[index]) / steps).clip(0, 1)
        cut = _between_totals if sensor.sums else _between_points
        variance, sizes = cut(read, sensor, index, into)
        stepped = np.abs(sizes) @ (steps * read.dense[index])
    half_width: Floats = np.hypot(Z * np.sqrt(variance), stepped + _lagged(best, sensor, spans))
    return half_width


def _between_totals(
    read: Curve, sensor: Sensor, index: Indices, into: Floats
) -> tuple[Floats, Floats]:
    """The variance of reading running totals between readings, and what a step there shifts."""
    # The total wanders about its straight line as a random walk, at a pace seen in its neighbours.
    near = index[:, None] + _NEAR
    there = (near >= 0) & (near < len(read.seconds) - 1)
    near *= there
    changes = read.starts.take(near + 1, axis=-1) - read.starts.take(near, axis=-1)
    weights = there / (1 / read.seconds[near] + 1 / read.seconds[near + 1])
    pace = (changes**2 * weights).sum(axis=-1) / there.sum(axis=-1)
    middle = into * (1 - into)
    spread = np.maximum(middle, 0.0 if sensor.jitter_s else 1 / 8)
    variance = pace @ (np.minimum(read.seconds[index], 2 * sensor.refresh_s) * spread)
    if sensor.counts:
        variance += ((read.starts.take(index, axis=-1) * sensor.jitter_s) ** 2).sum(axis=-1)
    before, after = (read.starts.take(index + side, axis=-1, mode="clip") for side in (-1, 1))
    return variance, (after - before) * middle / 2


def _between_points(
    read: Curve, sensor: Sensor, index: Indices, into: Floats
) -> tuple[Floats, Floats]:
    """The same between two readings of power, where the part of a step that a phase takes is a guess."""
    jumps = read.ends.take(index, axis=-1) - read.starts.take(index, axis=-1)
    taken = jumps * (read.dense[index] * read.seconds[index] * into * (1 - into) / 2)
    inner = np.where(np.arange(len(index)) % 2, into, 1 - into)
    return (taken**2).sum(axis=-1), jumps * inner**2 / 2


def _gaps(series: Series, spans: Sequence[Span]) -> float:
    """The standard error of what was filled in, judged by the stretches that were measured."""
    curve = series.curve or series.own.read
    holes = np.array([hole for span in spans for hole in curve.holes(*span)]).reshape(-1, 2)
    if not len(holes):
        return 0.0
    seconds = np.diff(holes)[:, 0]
    filled_j = curve.total_at(holes[:, 1]) - curve.total_at(holes[:, 0])
    whole, duration_s = curve.integrate(spans), length(spans)
    if series.fill_error_w is not None:
        return series.fill_error_w * float(np.linalg.norm(seconds))
    if whole.measured_s <= 0:
        return UNSEEN / Z * whole.amount
    usual_w = whole.measured / whole.measured_s
    longest = np.argsort(seconds)[-20:]
    spread_w = np.full(len(holes), _spread_w(curve, spans, float(np.median(seconds))))
    spread_w[longest] = [_spread_w(curve, spans, each) for each in seconds[longest]]
    variance = ((filled_j - usual_w * seconds) ** 2 + (spread_w * seconds) ** 2).sum()
    # The less was measured, the less it says about the rest.
    blind = UNSEEN / Z * float(filled_j.sum()) * (seconds.max() / duration_s)
    return math.sqrt(variance + blind**2)


def _spread_w(curve: Curve, spans: Sequence[Span], length_s: float) -> float:
    """How much the mean power of a stretch of that length varies within the phase."""
    start, end = spans[0][0], spans[-1][1]
    length_s = min(length_s, (end - start) / 4)
    starts = np.linspace(start, end - length_s, 200)
    return float(np.std((curve.total_at(starts + length_s) - curve.total_at(starts)) / length_s))
