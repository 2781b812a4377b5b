"""Channels made ready for a run: in order, on the run's own seconds, and with their curves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from joulemesh_collector.analysis.integrate import counters, curve, means, refresh, spikes, stalls
from joulemesh_collector.analysis.integrate.block import Block
from joulemesh_collector.analysis.integrate.curve import Curve, Flags, Indices, Integral, Span
from joulemesh_collector.analysis.integrate.stalls import Stall
from joulemesh_collector.analysis.integrate.steps import stepped
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.trace import Floats, Trace
from joulemesh_proto.channels import ENERGY, POWER, Channel

_SAME_MOMENT_S = 1e-5


class Sensor(NamedTuple):
    """How the points of a curve were taken, which tells what they may have missed."""

    counts: bool
    window_s: float
    sums: bool
    """They leave no time out: a counter's, or means whose windows meet."""
    refresh_s: float
    lag_s: float
    """How late they may be, beyond what is corrected."""
    jitter_s: float
    """The standard deviation of their age, or 0 if nothing tells it."""


class Series(msgspec.Struct, eq=False, gc=False):
    """One channel: a row of a block."""

    channel: Channel
    trace: Trace
    block: Block
    row: int
    sensor: Sensor
    refresh_s: float
    """The time between readings that are new."""
    count: int
    least_step_j: float = 0.0
    stalls: Sequence[Stall] = ()
    left_out: tuple[Floats, Floats] = (np.empty(0), np.empty(0))
    """The times and watts of readings that cannot be true."""
    fill_error_w: float | None = None
    """Set where the device's other meters filled its gaps."""
    filled_from: str = ""
    _own: Block | None = None

    @property
    def own(self) -> Block:
        """Its row alone."""
        if self._own is None:
            self._own = self.block.summed([self.row])
        return self._own

    @property
    def at(self) -> Floats:
        return self.block.at

    @property
    def values(self) -> Floats:
        values = self.block.values
        return values if values.ndim == 1 else values[self.row]

    @property
    def curve(self) -> Curve | None:
        return self.own.curve

    def with_curve(self, better: Curve) -> "Series":
        block = replace(self.own, curve=better, shape=better)
        return msgspec.structs.replace(self, block=block, row=0, _own=block)

    @property
    def sums(self) -> bool:
        """Whether its readings leave no time out: a counter's, or means whose windows meet."""
        channel = self.channel
        return channel.kind == "counter" or 0 < self.refresh_s <= 1.25 * _window_s(channel)

    @property
    def blur_s(self) -> float:
        """The shortest time that it can tell anything about."""
        if self.channel.kind == "counter" and (stated_s := stated_refresh_s(self.channel)):
            return stated_s
        return max(self.refresh_s, self.channel.window_s)

    @property
    def from_file(self) -> bool:
        return not self.trace.interval_s

    def reads_edges(self, spans: Sequence[Span]) -> bool:
        """Whether it is a file's counter, as quick as its log, with a reading at every edge."""
        if not self.from_file or self.channel.kind != "counter" or stated_refresh_s(self.channel):
            return False
        at, edges = self.at, np.ravel(spans)
        if len(at) < 2 or self.refresh_s > 1.5 * curve.usual_step_s(at, 0.0):
            return False
        nearest = at.take(at.searchsorted(edges - _SAME_MOMENT_S), mode="clip")
        return bool((np.abs(nearest - edges) <= _SAME_MOMENT_S).all())

    def readings(self, spans: Sequence[Span]) -> int:
        return self.block.figures(spans).readings[self.row]

    def misses(self, spans: Sequence[Span]) -> bool:
        """Whether all its readings lie on one side of the phase."""
        return self.block.figures(spans).misses

    def curve_for(self, spans: Sequence[Span]) -> Curve | None:
        """A log that misses the phase stands in with its mean. A live source gives nothing then."""
        if self.curve is None or not self.misses(spans):
            return self.curve
        if not self.from_file or not self.channel.meters_energy:
            return None
        first, last = float(self.at[0]), float(self.at[-1])
        if first == last:
            return curve.constant(float(self.curve.before))
        return curve.constant(self.curve.integrate([(first, last)]).amount / (last - first))

    def shape_for(self, spans: Sequence[Span]) -> Curve | None:
        return self.curve_for(spans) if self.misses(spans) else self.own.shape

    def integrate(self, spans: Sequence[Span]) -> Integral | None:
        if (integrals := self.block.figures(spans).integrals) is not None:
            return integrals[self.row]
        usable = self.curve_for(spans)
        return None if usable is None else usable.integrate(spans)


def summed(series: Iterable[Series]) -> list[Block]:
    """A row for each of their blocks, which together are the sum of those channels."""
    return [
        own[0].own if len(own) == 1 else block.summed([each.row for each in own])
        for block, own in grouped(series, lambda each: each.block).items()
    ]


def stated_refresh_s(channel: Channel) -> float:
    seconds = channel.amount("refresh_s")
    return seconds if seconds < 1e6 else 0.0


def series_of(traces: Sequence[Trace], origin_ns: int) -> list[Series]:
    """In their order. Traces that share their stamps and need no repair are integrated at once."""
    found: dict[int, Series] = {}
    for numbers, at, values in tables(traces, origin_ns):
        like, channels = traces[numbers[0]], [traces[number].channel for number in numbers]
        (kept,) = plain([channels], at, values, like.interval_s, np.zeros(1, int))
        if not kept.any():
            continue
        block, sensor = _block(like, at, values if kept.all() else values[kept])
        for row, number in enumerate(compress(numbers, kept.tolist())):
            trace = traces[number]
            read = sensor.refresh_s, len(at), counters.stated_step_j(trace.channel)
            found[number] = Series(trace.channel, trace, block, row, sensor, *read)
    return [found.get(number) or _repaired(each, origin_ns) for number, each in enumerate(traces)]


def tables(traces: Sequence[Trace], origin_ns: int) -> Iterator[tuple[list[int], Floats, Floats]]:
    """The numbers, times and values of traces that are read alike, at the same distinct moments."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for number, trace in enumerate(traces):
        if len(trace.values) > 1:
            groups[id(trace.stamps_ns), trace.interval_s, likeness(trace.channel)].append(number)
    for numbers in groups.values():
        first = traces[numbers[0]]
        raw = np.array([traces[n].values for n in numbers]) if numbers[1:] else first.values[None]
        at, values = curve.tidy(first.stamps_ns, raw, origin_ns)
        if len(at) == len(first.values):
            yield numbers, at, values


def likeness(channel: Channel) -> tuple[object, ...]:
    """Equal for channels that are integrated in the same way."""
    refresh = channel.label("refresh_s") if channel.meters_energy else None
    return channel.quantity, channel.kind, channel.window_s, channel.wrap, refresh


def plain(
    channels: Sequence[Sequence[Channel]],
    at: Floats,
    values: Floats,
    asked_s: float,
    firsts: Indices,
) -> Flags:
    """Which rows may hold no false readings, repeats, falls or stalls, and so need no repair.

    The readings may be those of several nodes, end to end. Each has its channels, begins at one of
    `firsts`, and gets a row of the answer.
    """
    like = channels[0][0]
    if not like.meters_energy:
        return np.ones((len(firsts), len(values)), bool)
    seconds, moves, seams = np.diff(at), np.diff(values), firsts[1:] - 1
    seconds[seams], moves[:, seams] = seconds[seams - 1], moves[:, seams - 1]
    longest_s = np.maximum.reduceat(seconds, firsts)
    if like.kind == "counter":
        rates = moves / np.maximum(seconds, curve.median(seconds))
        lively = np.minimum.reduceat(moves, firsts, axis=1) > 0
        lively &= longest_s <= curve.gap_from_s(at, asked_s)
    else:
        rates, readings = values, np.diff(firsts, append=len(at))
        repeats = np.add.reduceat(moves == 0, firsts, axis=1, dtype=np.int32)
        lively = (readings - 1 - repeats > refresh.LIVELY * readings) | (repeats == 0)
        lively &= repeats * longest_s < stalls.LEAST_STALL_S / 2
    lows = np.minimum.reduceat(rates, firsts, axis=1).T.tolist()
    highs = np.maximum.reduceat(rates, firsts, axis=1).T.tolist()
    nodes = zip(channels, lows, highs, strict=True)
    found: Flags = lively.T & [list(map(spikes.surely_true, *each)) for each in nodes]
    return found


def _repaired(trace: Trace, origin_ns: int) -> Series:
    channel, stamps_ns, values = trace.channel, trace.stamps_ns, trace.values
    if channel.quantity != POWER or not (false := spikes.false_readings(values, channel)).any():
        return from_readings(trace, *curve.tidy(stamps_ns, values, origin_ns))
    series = from_readings(trace, *curve.tidy(stamps_ns[~false], values[~false], origin_ns))
    series.left_out = (stamps_ns[false] - origin_ns) / 1e9, values[false]
    return series


def from_readings(trace: Trace, at: Floats, values: Floats) -> Series:
    """Of one channel, with whatever repair its readings need."""
    channel, asked_s = trace.channel, trace.interval_s
    step_s = curve.usual_step_s(at, asked_s)
    counts_energy = channel.kind == "counter" and channel.quantity == ENERGY
    if counts_energy and (counted := counters.from_counter(at, values, asked_s, channel)):
        return _from_counter(trace, at, values, step_s, counted)
    if counts_energy or len(at) < 1 + (channel.kind == "counter"):
        block = Block(at, values, None, None, curve.constant(0))
        return Series(channel, trace, block, 0, sensor_of(channel, step_s), step_s, len(at))
    period_s = slowest_s = None
    meters = channel.meters_energy and channel.kind != "counter"
    if meters and not refresh.is_staircase(at, values, not asked_s):
        period_s = slowest_s = refresh.refresh_s(at, values)
        if not period_s and not stated_refresh_s(channel):
            slowest_s = refresh.slowest_s(at, values)
    block, sensor = _block(trace, at, values, period_s, slowest_s)
    stalled = stalls.of_power(at, values) if meters else ()
    return Series(channel, trace, block, 0, sensor, sensor.refresh_s, len(at), stalls=stalled)


def _from_counter(
    trace: Trace, at: Floats, totals: Floats, step_s: float, counted: counters.Counted
) -> Series:
    channel, (read, stalled, leaps) = trace.channel, counted
    moves_s = curve.median(read.seconds) if read.starts.any() else step_s
    sensor = sensor_of(channel, step_s)._replace(refresh_s=moves_s)
    if not sensor.jitter_s and not np.diff(totals).all():
        # A counter that sometimes stands still has moved at any time within the poll that shows it.
        sensor = sensor._replace(jitter_s=step_s / math.sqrt(12))
    block, step_j = Block(at, totals, stepped(read), read, read), counters.step_j(channel, totals)
    return Series(channel, trace, block, 0, sensor, moves_s, len(at), step_j, stalled, leaps)


def _block(
    like: Trace,
    at: Floats,
    values: Floats,
    period_s: float | None = None,
    slowest_s: float | None = None,
) -> tuple[Block, Sensor]:
    """`period_s` is the refresh that the readings show, and `slowest_s` the one that they allow."""
    channel, asked_s = like.channel, like.interval_s
    step_s, window_s = curve.usual_step_s(at, asked_s), _window_s(channel)
    sensor = sensor_of(channel, step_s, slowest_s)
    if channel.kind == "counter" and channel.quantity == ENERGY:
        read = counters.from_rising(at, values)
        sensor = sensor._replace(refresh_s=curve.median(read.seconds))
        return Block(at, values, stepped(read), read, read), sensor
    if channel.kind == "counter":
        read = counters.from_tally(at, values, asked_s, channel)
        return Block(at, values, read, read, read), sensor
    # Only a mean's stated window proves that a repeated value is an old one. Any other may be the
    # load's own, so it counts as read, and is doubted as a slow sensor's.
    proven_s = period_s if period_s and period_s <= 1.25 * window_s else None
    shape = _joined(like, at, values, step_s, proven_s)
    estimate = means.unblurred(shape, window_s) if window_s else shape
    read = shape if slowest_s == proven_s else _joined(like, at, values, step_s, slowest_s)
    sensor = sensor._replace(sums=estimate is not shape, refresh_s=period_s or step_s)
    return Block(at, values, estimate, shape, read), sensor


def sensor_of(channel: Channel, step_s: float, slowest_s: float | None = None) -> Sensor:
    """A reading is up to one refresh old, and a power sensor may filter it for half of one more."""
    counts, stated_s = channel.kind == "counter", stated_refresh_s(channel)
    lag_s = (slowest_s or stated_s or step_s) * (1 if counts else 1.5)
    return Sensor(counts, _window_s(channel), counts, step_s, lag_s, stated_s / math.sqrt(12))


def _window_s(channel: Channel) -> float:
    return channel.window_s if channel.kind == "mean" else 0.0


def _joined(
    like: Trace, at: Floats, values: Floats, step_s: float, period_s: float | None
) -> Curve:
    """Straight lines between the readings that are new, each at the time that it speaks of."""
    asked_s, window_s = like.interval_s, _window_s(like.channel)
    if window_s and not period_s:
        kept = means.needed(at, step_s, window_s)
        if not kept.all():
            at, values = at[kept], values[..., kept]
            step_s = curve.usual_step_s(at, asked_s)
    new_at, new, dense = at, values, curve.dense_steps(at, asked_s, step_s)
    if period_s:
        new_at, new = refresh.refreshes(at, values, period_s)
        # The sensor was still being asked after its last refresh.
        if at[-1] > new_at[-1]:
            new_at, new = np.append(new_at, at[-1]), np.append(new, new[-1])
        silent_s = np.r_[0, np.cumsum(np.diff(at) * ~dense)]
        dense = np.diff(np.interp(new_at, at, silent_s)) < period_s
    if window_s:
        return means.centred(new_at, new, window_s, dense)
    return curve.from_rates(new_at, new, dense)
