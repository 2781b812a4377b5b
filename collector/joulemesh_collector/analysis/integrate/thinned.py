"""A channel's means by the minute, which outlive its readings, and a series from those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.integrate import curve, sampling_error
from joulemesh_collector.analysis.integrate.block import Block, Figures, Unseen
from joulemesh_collector.analysis.integrate.curve import Curve, Span
from joulemesh_collector.analysis.integrate.series import Sensor, Series, series_of
from joulemesh_collector.analysis.integrate.stalls import Stall
from joulemesh_collector.model.trace import Floats, Means, Trace

STEP_S = 60.0
_DENSE, _EXACT = 1, 2
_PLAUSIBLE = 3.0
"""Times the highest rate on either side. A counter that rose faster between two stretches leapt."""


def means_of(series: Series, origin_ns: int, step_s: float = STEP_S) -> Means | None:
    """None if its readings give no rate."""
    if (best := series.curve) is None or len(series.at) < 2:
        return None
    start, end = float(series.at[0]), float(series.at[-1])
    gaps = np.flatnonzero(~best.dense)
    since, until = best.knots[gaps].clip(start, end), best.knots[gaps + 1].clip(start, end)
    # A gap stays one step, however long, since a counter may vouch for its whole alone.
    read = zip([start, *until], [*since, end], strict=True)
    seconds = [np.arange(np.floor(a) + 1, b) for a, b in read if a < b]
    fine = np.unique(np.concatenate([[start, end], since, until, *seconds]).round(6))
    is_knot = (fine % step_s == 0) | np.isin(fine, np.r_[start, end, since, until].round(6))
    places, totals = np.flatnonzero(is_knot), best.total_at(fine)
    knots = fine[places]
    if len(knots) < 2:
        return None
    strays = np.abs(totals - np.interp(fine, knots, totals[places]))
    # Where the load stepped between two readings, nobody saw when.
    jumps = np.abs(np.diff(np.diff(totals) / np.diff(fine))) * max(1.0, series.refresh_s) / 2
    strays = strays[:-1] + np.maximum(np.r_[0, jumps], np.r_[jumps, 0])
    flags = np.full(len(knots) - 1, _DENSE | _EXACT, np.uint8)
    lasting = since.round(6) < until.round(6)
    flags[knots.searchsorted(since.round(6))[lasting]] = _EXACT * best.exact[gaps][lasting]
    doubt = sampling_error.doubt(series, [(start, end)]) if series.channel.meters_energy else None
    return Means(
        origin_ns + np.rint(knots * 1e6).astype(np.int64) * 1000,
        np.diff(totals[places]) / np.diff(knots),
        np.maximum.reduceat(strays, places[:-1]),
        flags,
        float(series.values[0]),
        float(series.values[-1]),
        series.count,
        (doubt.sampling / sampling_error.Z) ** 2 if doubt else 0.0,
        series.sensor.lag_s,
        [(s.start - start, s.end - start, s.below_w, s.above_w) for s in series.stalls],
    )


@dataclass(eq=False)
class _Thinned(Block):
    """Of one channel. Its values are its rates, or a counter's totals."""

    strays: Floats
    running: Floats
    """Two rows: the readings and the variance up to each knot."""

    def _within(self, spans: Sequence[Span]) -> list[float]:
        return [float(np.diff(np.interp(spans, self.at, row)).sum()) for row in self.running]

    def _work_out(self, spans: tuple[Span, ...]) -> Figures:
        return super()._work_out(spans)._replace(readings=[round(self._within(spans)[0])])

    def unseen(self, spans: tuple[Span, ...]) -> Unseen:
        edges = np.ravel(spans)
        steps, rates = self.at[1:-1].searchsorted(edges, "right"), self.read.rate_at(edges)
        gained = float(rates[1::2].sum() - rates[::2].sum())
        smear = float(self.strays[steps].sum())
        return Unseen([self._within(spans)[1]], [smear], [gained], [float(rates.sum())])


def series(trace: Trace, origin_ns: int) -> Series:
    """Of its means, and of the readings that it has between and beside them."""
    stored = [part for each in trace.thinned for part in _around(each, trace.thinned)]
    pieces = list(_apart(sorted([*stored, *_of_readings(trace, stored)], key=_first_ns)))
    counts, channel = trace.channel.kind == "counter", trace.channel
    whole = [pieces[0]]
    for earlier, later in pairwise(pieces):
        whole += filter(None, [_seam(earlier, later, trace), later])
    knots_ns = np.concatenate([whole[0].knots_ns[:1], *(each.knots_ns[1:] for each in whole)])
    at = (knots_ns - origin_ns) / 1e9
    rates, strays, flags = map(np.concatenate, zip(*(each[1:4] for each in whole), strict=True))
    # No work is made up outside its counter's readings.
    outside = (0.0, 0.0) if counts and not channel.meters_energy else (rates[0], rates[-1])
    read = Curve(at, rates, rates, flags & _DENSE > 0, flags & _EXACT > 0, *outside)
    totals = pieces[0].first + np.r_[0, np.cumsum(rates * read.seconds)]
    each_step = [
        np.outer((each.readings, each.variance), seconds / max(seconds.sum(), 1e-9))
        for each in whole
        for seconds in [np.diff(each.knots_ns) / 1e9 * (each.flags & _DENSE)]
    ]
    running = np.c_[np.zeros(2), np.concatenate(each_step, axis=1).cumsum(axis=1)]
    values = totals if counts else np.append(rates, rates[-1])
    # Nobody knows how fast it went from one mean to the next, and a line is the gentlest way.
    middles, both = at[:-1] + read.seconds / 2, read.dense[:-1] & read.dense[1:]
    shape = curve.from_rates(middles, rates, both) if channel.meters_energy and len(both) else read
    block = _Thinned(at, values, read, shape, read, strays, running)
    # Only readings show how late a BMC is.
    lag_s = max(STEP_S * channel.encloses_device, *(each.lag_s for each in pieces))
    stalls = [
        Stall(start + since_s, end + since_s, *watts)
        for each in pieces
        for since_s in [(_first_ns(each) - origin_ns) / 1e9]
        for start, end, *watts in each.stalls
    ]
    sensor, count = Sensor(counts, 0.0, True, STEP_S, lag_s, 0.0), round(running[0, -1])
    trace = replace(trace, interval_s=STEP_S)
    return Series(channel, trace, block, 0, sensor, STEP_S, count, stalls=stalls)


def _first_ns(means: Means) -> int:
    return int(means.knots_ns[0])


def _steps(means: Means, first: int, last: int) -> Means:
    """The part of it between two of its knots."""
    knots_ns, own = means.knots_ns[first : last + 1], slice(first, last)
    read_ns = np.diff(means.knots_ns) * (means.flags & _DENSE)
    share = read_ns[own].sum() / max(1, read_ns.sum())
    later_s = (knots_ns[0] - means.knots_ns[0]) / 1e9
    return Means(
        knots_ns,
        means.rates[own],
        means.strays[own],
        means.flags[own],
        np.nan if first else means.first,
        np.nan if last < len(means.rates) else means.last,
        max(1, round(share * means.readings)),
        share * means.variance,
        means.lag_s,
        [(a - later_s, b - later_s, c, d) for a, b, c, d in means.stalls if not first],
    )


def _around(means: Means, others: Sequence[Means]) -> list[Means]:
    """Without those of its gaps in which the channel went on in another layout."""
    if (means.flags & _DENSE).all():
        return [means]
    steps = means.knots_ns.searchsorted([_first_ns(each) for each in others]) - 1
    gaps = np.intersect1d(steps, np.flatnonzero(means.flags & _DENSE == 0))
    cuts = pairwise([-1, *gaps, len(means.rates)])
    return [_steps(means, gap + 1, last) for gap, last in cuts if gap + 1 < last]


def _of_readings(trace: Trace, stored: Sequence[Means]) -> Iterator[Means]:
    edges = np.sort([each.knots_ns[[0, -1]] for each in stored], axis=0)
    begun = edges[:, 0].searchsorted(trace.stamps_ns, "right")
    ended = edges[:, 1].searchsorted(trace.stamps_ns)
    for number in np.unique(begun[begun == ended]):
        own = (begun == number) & (ended == number)
        stamps_ns = trace.stamps_ns[own]
        part = replace(trace, stamps_ns=stamps_ns, values=trace.values[own], thinned=())
        origin_ns = int(stamps_ns[0])
        if means := means_of(series_of([part], origin_ns)[0], origin_ns, 1.0):
            yield means


def _apart(pieces: Sequence[Means]) -> Iterator[Means]:
    """Two agents of one name, or two collectors that thinned at once, leave some that overlap."""
    reached_ns = _first_ns(pieces[0])
    for each in pieces:
        if (first := int(each.knots_ns.searchsorted(reached_ns))) < len(each.rates):
            yield _steps(each, first, len(each.rates)) if first else each
            reached_ns = each.knots_ns[-1]


def _seam(earlier: Means, later: Means, trace: Trace) -> Means | None:
    knots_ns = np.array([earlier.knots_ns[-1], later.knots_ns[0]])
    if not (seconds := float(np.diff(knots_ns)[0] / 1e9)):
        return None
    paces = (np.diff(e.knots_ns)[e.flags & _DENSE > 0].sum() / e.readings for e in (earlier, later))
    step_s = min(max(trace.interval_s, float(max(paces)) / 1e9), max(2 * trace.interval_s, 1.0))
    dense, rate = seconds <= curve.longest_dense_s(step_s), (earlier.rates[-1] + later.rates[0]) / 2
    exact, risen = dense, (later.first - earlier.last) / seconds
    if trace.channel.kind == "counter" and not trace.channel.meters_energy:
        rate, exact = (risen, True) if risen >= 0 else (0.0, False)
    elif trace.channel.kind == "counter":
        # Across a gap it may have wrapped, or begun again from 0.
        most = _PLAUSIBLE * max(earlier.rates.max(), later.rates.max())
        if (0 if dense else 0.9 * rate) <= risen <= most:
            rate, exact = risen, True
    stray = abs(earlier.rates[-1] - later.rates[0]) * seconds / 4 * dense
    flags = np.array([_DENSE * dense + _EXACT * exact], np.uint8)
    return Means(knots_ns, np.array([rate]), np.array([stray]), flags, 0, 0, 0, 0, 0, [])
