"""Groups a device's power and energy channels into meters, and reads each over a phase."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.integrate.curve import Curve, Integral, Span
from joulemesh_collector.analysis.integrate.sampling_error import Doubt, doubt
from joulemesh_collector.analysis.integrate.series import Series, summed
from joulemesh_collector.model.windows import common, length
from joulemesh_proto.channels import ENERGY, UNSTATED, WHOLE_BOUNDARIES, Channel

COVERAGE_SLACK = 0.05
"""Meters whose coverage differs by less are equally complete."""
_STEPS_NEEDED = 50
"""A counter that moves fewer times in a phase is too coarse for it, if there is power to use."""
COUNTER_FAILS = 0.25
"""No sampling error puts a sound counter this far from its own integrated power."""


class Feed(msgspec.Struct, gc=False):
    """One feed over a phase, from the better of its counter and its power."""

    series: Series
    integral: Integral
    shaped: Series
    """For its power over time. A counter's own slope is too jumpy where there is a power channel."""
    smooth: bool
    """The shape is a counter's, and so only good for means over a second or more."""
    spans: Sequence[Span]
    rival: "Feed | None" = None
    """The other of its counter and its power, where both saw the phase."""
    overruled: bool = False
    """Its counter is so far from its power that the power is used."""
    _doubt: Doubt | None = None

    @property
    def shape(self) -> Curve:
        return self.shaped.shape_for(self.spans) or self.shaped.own.read

    @property
    def doubt(self) -> Doubt:
        if self._doubt is None:
            self._doubt = doubt(self.series, self.spans)
        return self._doubt


class Meter(msgspec.Struct, eq=False, gc=False):
    """One meter over a phase. Its sums outlast its members and feeds, which may be released."""

    members: Sequence[Series]
    feeds: Sequence[Feed]
    silent: tuple[str, ...]
    """Feeds with no readings. Each is taken to carry as much as the mean of the others."""
    spans: Sequence[Span]
    duration_s: float
    channel: Channel
    """Any one of its channels, for what they have in common."""
    part: str
    source: str
    """Empty for files: the user names them, and each is a part of its own."""
    scale: float
    energy_j: float
    measured_j: float
    coverage: float
    """The share of the phase that was measured, averaged over the feeds."""
    refuted: bool = False
    """The device's other meters show it to be too low, so it may not count."""
    disputed_j: float = 0.0
    """By how much another reading differs, where nothing tells which is right."""

    @property
    def whole(self) -> bool:
        return not self.part and self.channel.encloses_device

    @property
    def estimated_j(self) -> float:
        return max(0.0, self.energy_j - self.measured_j)

    @property
    def curves(self) -> list[Curve]:
        """Of its feeds."""
        return [curve for feed in self.feeds if (curve := feed.series.curve_for(self.spans))]

    @property
    def doubt_j(self) -> float:
        """The 95% half-width from all but its gain and the clocks."""
        silent_j = self.energy_j * (1 - 1 / self.scale)
        return silent_j + self.scale * sum(feed.doubt.total for feed in self.feeds)

    @property
    def name(self) -> str:
        return self.channel.meter if self.channel.feed else part_name(self.channel)


def enclosed(channel: Channel) -> str:
    """The part that a channel encloses; empty for the whole device, or where that is unstated."""
    if channel.boundary in (*WHOLE_BOUNDARIES, UNSTATED):
        return channel.part
    return channel.part or channel.meter or channel.name


def part_name(channel: Channel) -> str:
    """What people call the part: its channels are `gpu0`, `gpu0.power` and so on."""
    return channel.name.removesuffix(".power").removesuffix(".energy")


def read_meters(series: Iterable[Series], spans: Sequence[Span]) -> list[Meter]:
    """The meters that have something to say about the phase."""
    groups: dict[tuple[str, str, str, bool], list[Series]] = defaultdict(list)
    for each in series:
        channel = each.channel
        if channel.meters_energy:
            # A source may change from a total to its feeds, and the two must not be added.
            meter = channel.meter or channel.name
            groups[enclosed(channel), channel.boundary, meter, bool(channel.feed)].append(each)
    duration_s = length(spans)
    meters = (_meter(key[0], members, spans, duration_s) for key, members in groups.items())
    return list(filter(None, meters))


def _meter(
    part: str, members: list[Series], spans: Sequence[Span], duration_s: float
) -> Meter | None:
    by_feed: dict[str, list[Feed]] = {}
    for each in members:
        views = by_feed.setdefault(each.channel.feed, [])
        if (integral := each.integrate(spans)) is not None:
            views.append(Feed(each, integral, each, each.channel.quantity == ENERGY, spans))
    feeds, silent, alive = [], [], not duration_s
    amount = measured = measured_s = 0.0
    for name, views in by_feed.items():
        if not views:
            silent.append(name)
            continue
        feeds.append(feed := _better(views, duration_s))
        amount += feed.integral.amount
        measured += feed.integral.measured
        measured_s += feed.integral.measured_s
        # One feed may stand by at 0 W, but a meter that shows nothing but 0 is not metering.
        alive = alive or _alive(feed)
    if not (feeds and alive):
        return None
    first, scale = members[0], len(by_feed) / len(feeds)
    return Meter(
        members,
        feeds,
        tuple(silent),
        spans,
        duration_s,
        first.channel,
        part,
        source="" if first.from_file else first.trace.source,
        scale=scale,
        energy_j=scale * amount,
        measured_j=0.0 if first.channel.label("modelled") else measured,
        coverage=min(1.0, measured_s / len(by_feed) / duration_s) if duration_s else 1.0,
    )


def _alive(feed: Feed) -> bool:
    """A device's counter that moves at other times shows a load that was off. No part is ever off."""
    if feed.integral.amount > 0:
        return True
    series = feed.series
    may_be_off = feed.smooth and not enclosed(series.channel)
    return bool(may_be_off and len(series.values) and np.ptp(series.values))


def shapes(feeds: Sequence[Feed]) -> list[Curve]:
    """As few curves as add up to the feeds' power over time."""
    read = [feed.shaped for feed in feeds if not feed.shaped.misses(feed.spans)]
    standing_in = [feed.shape for feed in feeds if feed.shaped not in read]
    return [block.shape for block in summed(read) if block.shape] + standing_in


def best(meters: Sequence[Meter]) -> Meter:
    """Of meters around one thing: the outermost of the most complete, then the one read most."""
    if len(meters) == 1:
        return meters[0]
    enough = max(meter.coverage for meter in meters) - COVERAGE_SLACK

    def rank(meter: Meter) -> tuple[int, bool, int, float]:
        boundary = meter.channel.boundary
        depth = WHOLE_BOUNDARIES.index(boundary) if boundary in WHOLE_BOUNDARIES else 0
        counters = all(feed.series.channel.quantity == ENERGY for feed in meter.feeds)
        readings = min(feed.series.readings(feed.spans) for feed in meter.feeds)
        return depth, not counters, -readings.bit_length(), -round(meter.coverage, 2)

    return min((meter for meter in meters if meter.coverage >= enough), key=rank)


def _better(views: list[Feed], duration_s: float) -> Feed:
    """Of one feed's counters and powers."""
    if len(views) == 1:
        return views[0]
    powers = [view for view in views if not view.smooth]
    counters = [v for v in views if v.smooth and (not powers or _counter_fit(v, powers))]
    enough_s = max([v.integral.measured_s for v in powers + counters]) - COVERAGE_SLACK * duration_s
    counter, power = _finest(counters, enough_s), _finest(powers, enough_s)
    if counter is None:
        return power or powers[0]
    if power is None:
        fullest = max(powers, key=lambda view: view.integral.measured_s, default=counter)
        return replace(counter, shaped=fullest.shaped, smooth=fullest.smooth)
    apart_j = abs(counter.integral.amount - power.integral.amount)
    if apart_j > COUNTER_FAILS * power.integral.amount and apart_j > (
        COUNTER_FAILS * power.integral.amount + power.doubt.total + counter.doubt.total
    ):
        return replace(power, rival=counter, overruled=True)
    return replace(counter, shaped=power.shaped, smooth=False, rival=power)


def _finest(views: list[Feed], enough_s: float) -> Feed | None:
    full = [view for view in views if view.integral.measured_s >= enough_s]
    return full[0] if len(full) == 1 else min(full, key=_rank, default=None)


def _rank(view: Feed) -> tuple[bool, float]:
    """Means whose windows meet miss nothing; otherwise, the more often it is new the better."""
    oversampled = view.series.refresh_s <= 0.2 and view.series.channel.kind == "instant"
    return not (oversampled or view.series.sums), view.series.blur_s


def _counter_fit(counter: Feed, powers: Sequence[Feed]) -> bool:
    """A counter yields to its power if it is coarse, or stalled while that showed a load."""
    series, spans = counter.series, counter.spans
    if counter.integral.amount <= _STEPS_NEEDED * len(spans) * series.least_step_j:
        return False
    if not series.stalls:
        return True
    stalled = common(((stall.start, stall.end) for stall in series.stalls), spans)
    return not stalled or all(
        power.shape.integrate(stalled).amount <= 2 * counter.shape.integrate(stalled).amount
        for power in powers
    )
