"""The channels that an account counts, and how they are followed from there as readings come.

The query says which channels count, and what they add up to. That is costly, so until something is
amiss their newest readings are simply added on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.accounting import counted_power, nesting
from joulemesh_collector.analysis.accounting.account import Account, Device, account
from joulemesh_collector.analysis.accounting.meters import Meter
from joulemesh_collector.analysis.integrate import curve
from joulemesh_collector.analysis.integrate.curve import Integral, Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.membership import Member
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.live.agents import REACH_S, Agents, Place
from joulemesh_collector.pipeline.live.trails import Rows, Trail
from joulemesh_collector.pipeline.query.energy import energy
from joulemesh_collector.store.interface import Store
from joulemesh_proto.channels import ENERGY, Channel

POWER_S = 5.0
_UNREAD_S = 120.0
_PARTS = 50
"""Families are asked about one by one, but a few minutes of a busy node are worth its rollups."""
_WIDENINGS_S = (0.0, REACH_S / 8, REACH_S)
"""A counter of 0.1 kWh steps moves once in 20 minutes at 300 W."""

_Group = list[tuple[Series, Place | None]]


class Asked(NamedTuple):
    """Accounts, whose times are seconds since `origin_s` of the watch."""

    accounts: list[Account]
    origin_s: float
    enclosed: bool = False
    """Each channel that counts is known beyond the end, so later readings change nothing."""


class Query(NamedTuple):
    """The energy query, in the watch's seconds."""

    store: Store
    placer: Placer
    zero_ns: int

    def seconds(self, line_ns: int) -> float:
        return (line_ns - self.zero_ns) / 1e9

    def line_ns(self, seconds: float) -> int:
        return self.zero_ns + round(seconds * 1e9)

    def accounts(
        self,
        members: Mapping[str, Member],
        span: Span,
        around: Span,
        limits: Span,
        visited: Callable[[Device, float], Device] = lambda device, _: device,
    ) -> Asked:
        """Of one family over `span`, from the readings of `around` or, within `limits`, of more.

        More is read where an edge lies in a gap, or between two moves of a counter.
        """
        asked, window = Asked([], span[0]), None
        for more_s in _WIDENINGS_S:
            wider = max(limits[0], around[0] - more_s), min(limits[1], around[1] + more_s)
            if wider == window:
                break
            window, origin_s = wider, wider[0]
            edges_ns = [self.line_ns(each) for each in window]
            families = energy(self.store, self.placer, members, edges_ns, parts=_PARTS)
            found = [each for family in families for each in family]
            devices = [visited(each.device, origin_s) for each in found]
            if window != span or any(each.visits is not None for each in devices):
                spans = [(span[0] - origin_s, span[1] - origin_s)]
                found = nesting.settled([account(each, spans) for each in devices])
            knots = [_known_span(each) for each in _deciding(found)]
            early = window[0] <= limits[0] or all(origin_s + a <= around[0] for a, _ in knots)
            asked = Asked(found, origin_s, all(origin_s + b >= around[1] for _, b in knots))
            if early and (asked.enclosed or window[1] >= limits[1]):
                break
        return asked


def _deciding(accounts: Sequence[Account]) -> Iterator[Series]:
    """The channels that count, and those that might if more of them were read."""
    for one in accounts:
        yield from counted_power.series_of(one)
        for each in () if one.whole else one.device.series:
            c = each.channel
            coarse = c.quantity == ENERGY and c.encloses_device and not c.part and each.count
            if coarse or (c.meters_energy and not one.counted):
                yield each


def _known_span(series: Series) -> Span:
    """Outside it, more readings would change the curve. A counter tells only from move to move."""
    if not len(at := series.at):
        return np.inf, -np.inf
    if series.channel.quantity == ENERGY and len(series.values):
        moves = at[1:][series.values[1:] != series.values[:-1]]
        if len(moves) < len(at) - 1:
            # The first move seen is of a time that may have begun before the readings.
            return moves[1:].min(initial=np.inf), moves.max(initial=-np.inf)
    return float(at[0]), float(at[-1])


def lasts_s(accounts: Sequence[Account], end_s: float) -> float:
    """How long their choice of meters may be kept: not long while one is unread, or new."""
    series = [s for a in accounts for s in a.device.series if s.channel.meters_energy]
    ages_s = [max(0.0, end_s - float(each.at[0])) for each in series if len(each.at)]
    if ages_s and min(ages_s) < _UNREAD_S / 4:
        return min(ages_s)
    unread = any(each.count < 2 or _known_span(each)[1] < end_s - _UNREAD_S for each in series)
    if series and not any(each.counted for each in accounts):
        return _UNREAD_S / 4 if ages_s else 0.0
    return _UNREAD_S if unread else np.inf


@dataclass(slots=True, eq=False)
class Term:
    """The sum of some like channels: known up to `until_s`, and from there on provisional."""

    like: Channel
    names: tuple[str, ...]
    rows: Rows | None
    """None if they are no longer read."""
    step_s: float
    known: Integral
    until_s: float
    read_s: float
    """A counter that has been read since its last move has shown no more until then."""
    rate: float
    """The latest, which is taken to go on after `read_s`."""
    refresh_s: float
    pending: Integral
    """From `until_s` to `read_s`."""
    goes_on: bool
    """False if the pods for which it counted have left."""
    trail: Trail | None = None
    worth: float = 1.0
    """What a measured joule of it adds to the measured energy of a run."""

    def follow(self, agents: Agents, end_s: float) -> bool:
        """Adds what has come of the time until then. False if the query must look at that."""
        if self.rows is None:
            return False
        since_s = self.until_s - max(POWER_S, 2.5 * self.refresh_s)
        if (trail := agents.trail(self.rows, self.like, self.step_s, since_s)) is None:
            return False
        at, totals = trail.at, trail.totals
        if len(at) < 2 or at[0] > self.until_s:
            return False
        until_s = max(self.until_s, min(end_s, float(at[-1])))
        seconds = until_s - self.until_s
        newest_s = min(until_s, float(at[-1]))
        edges = self.until_s, until_s, max(float(at[0]), newest_s - POWER_S)
        before, after, lately = np.interp(edges, at, totals).tolist()
        self.known += Integral(after - before, after - before, seconds)
        self.until_s, self.read_s, self.trail = (
            until_s,
            max(until_s, min(end_s, trail.read_s)),
            trail,
        )
        self.pending = Integral(0.0, 0.0, self.read_s - until_s)
        if seconds and newest_s > edges[2]:
            self.rate = (after - lately) / (newest_s - edges[2])
        if trail.read_s > at[-1]:
            self.refresh_s = max(self.refresh_s, float(at[-1] - at[-2]))
        return True

    def overdue(self, end_s: float) -> bool:
        """Whether a reading of that time should have come, if its agent has delivered so far."""
        return end_s - self.read_s > curve.longest_dense_s(self.step_s) + self.like.window_s

    def total(self, end_s: float) -> Integral:
        """With the provisional part. Of work, none is made up."""
        unread = self.rate * max(0.0, end_s - self.read_s) if self.like.meters_energy else 0.0
        return self.known + self.pending + Integral(unread)

    def rate_at(self, end_s: float) -> float:
        """A counter that has missed several moves shows a load that is off."""
        off = end_s - self.until_s > curve.GAP_FACTOR * max(self.refresh_s, POWER_S)
        return 0.0 if off and self.pending.measured_s and not self.pending.amount else self.rate

    def course(self, edges: Floats) -> Floats:
        """The running total at edges that it has just followed."""
        assert self.trail
        totals: Floats = np.interp(edges, self.trail.at, self.trail.totals)
        return totals if self.read_s <= self.until_s else totals + self.after_known(edges)

    def after_known(self, edges: Floats) -> Floats:
        """What a counter that stands will show of the time up to each edge, at its latest rate."""
        seconds: Floats = np.maximum(0.0, np.minimum(edges, self.read_s) - self.until_s)
        return seconds * (0.0 if self.pending.amount else self.rate_at(self.read_s))


def terms_of(
    agents: Agents,
    weighted: Iterable[tuple[Series, float, Sequence[Span]]],
    origin_s: float,
    end_s: float,
) -> list[tuple[Term, float]]:
    """Each channel's integral over its spans, which are in the watch's seconds and end by `end_s`."""
    groups: dict[tuple[object, float, tuple[Span, ...]], _Group] = defaultdict(list)
    for series, weight, spans in weighted:
        c, place = series.channel, agents.rows_of(series.channel)
        alike = series.block, place and place[:2], c.resolution, c.label("limit_w")
        groups[alike, weight, tuple(spans)].append((series, place))
    return [(_term(own, spans, origin_s, end_s), w) for (_, w, spans), own in groups.items()]


def _term(group: _Group, spans: Sequence[Span], origin_s: float, end_s: float) -> Term:
    first, place = group[0]
    rates = first.block.curve.summed([each.row for each, _ in group]) if first.block.curve else None

    def integral(start_s: float, stop_s: float) -> Integral:
        cut = [(max(a, start_s) - origin_s, min(b, stop_s) - origin_s) for a, b in spans]
        cut = [(a, b) for a, b in cut if b > a]
        return rates.integrate(cut) if cut and rates else Integral()

    known_s = min(end_s, origin_s + float(_known_span(first)[1]))
    until_s, rate = max(spans[0][0], known_s), 0.0
    # A counter vouches for a gap only as a whole.
    holes = rates.holes(spans[0][0] - origin_s, until_s - origin_s) if rates else []
    if holes and holes[-1][1] >= until_s - origin_s:
        until_s = origin_s + holes[-1][0]
    if rates and known_s > -np.inf:
        lately_s = min(POWER_S, known_s - origin_s - float(rates.knots[0]))
        lately = (known_s - origin_s - lately_s, known_s - origin_s)
        rate = rates.integrate([lately]).amount / lately_s if lately_s > 0 else float(rates.after)
    return Term(
        like=first.channel,
        names=tuple(each.channel.name for each, _ in group),
        rows=place and Rows(*place[:2], tuple(sorted(at[2] for _, at in group if at))),
        step_s=curve.usual_step_s(first.at, first.trace.interval_s),
        known=integral(-np.inf, until_s),
        until_s=until_s,
        read_s=end_s,
        rate=rate,
        refresh_s=first.refresh_s,
        pending=integral(until_s, end_s),
        goes_on=spans[-1][1] >= end_s,
    )


def feeds_of(meters: Iterable[Meter]) -> list[tuple[Series, float, Sequence[Span]]]:
    """Each with its weight, which allows for the silent ones, and its time."""
    return [(feed.series, meter.scale, meter.spans) for meter in meters for feed in meter.feeds]
