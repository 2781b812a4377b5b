"""What one phase of a run drew and did in each bin of time, added up a few devices at a time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from joulemesh_collector.analysis.accounting import nesting, work
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Feed, Meter
from joulemesh_collector.analysis.accounting.peak import COUNTER_SPAN_S
from joulemesh_collector.analysis.integrate.curve import Flags, Span
from joulemesh_collector.model.trace import Floats


def seconds_in(spans: Sequence[Span], edges: Floats) -> Floats:
    """How much of each bin lies in the spans, which are in order."""
    if not spans:
        return np.zeros(len(edges) - 1)
    lengths = np.diff(spans).ravel()
    elapsed = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])
    seconds: Floats = np.diff(np.interp(edges, np.ravel(spans), elapsed.ravel()))
    return seconds


class Bins:
    """The edges include those of the phase's windows. Bins outside them hold 0."""

    def __init__(self, edges: Floats, spans: Sequence[Span]) -> None:
        self._edges = edges
        self._widths = np.diff(edges)
        self.inside: Flags = seconds_in(spans, edges) > self._widths / 2
        self._step_s = float(self._widths[self.inside].max(initial=0))
        self.by_role_j: dict[str, Floats] = defaultdict(self._zeros)
        self.estimated_j: dict[str, Floats] = defaultdict(self._zeros)
        self._done: dict[tuple[str, str], Floats] = defaultdict(self._zeros)

    def add(self, family: Sequence[Account]) -> None:
        joules = {each.device.name: self._add_device(each) for each in family}
        for role, sign, each in nesting.role_terms(family):
            drawn, estimated = joules[each.device.name]
            self.by_role_j[role] += sign * drawn
            self.estimated_j[role] += estimated * (sign > 0 and role == each.device.role)

    def done(self) -> dict[str, Floats]:
        """By unit. Of bytes, those of the role that moved most, as `Work` has it."""
        ordered = sorted(self._done.items(), key=lambda item: item[1].sum())
        return {unit: amounts for (unit, _), amounts in ordered}

    def measured_w(self, account: Account, part: Meter | None = None) -> Floats:
        """The power of a device or of its part; NaN where most of a bin was not measured."""
        seconds = self._seconds(account.spans)
        if part:
            joules, estimated = self._meter_j(part, seconds)
        else:
            joules, estimated = self._device_j(account, seconds)
        # One silent feed of two leaves half measured, which is still worth showing.
        known = bool(part or account.counted) & (joules > 0) & (estimated < 0.51 * joules)
        return np.where(known, joules / self._widths, np.nan)

    def _zeros(self) -> Floats:
        return np.zeros(len(self._widths))

    def _add_device(self, account: Account) -> tuple[Floats, Floats]:
        seconds = self._seconds(account.spans)
        for unit, role, series, _, amount, share in work.flows(account):
            if amount:
                totals = series.curve.total_at(self._edges) if series.curve else self._edges
                course = np.diff(totals) * seconds / self._widths
                self._done[unit, role] += _scaled(course, share * amount, seconds)
        return self._device_j(account, seconds)

    def _device_j(self, account: Account, seconds: Floats) -> tuple[Floats, Floats]:
        device = account.device
        joules, estimated = _scaled(seconds, account.steady_j, seconds), self._zeros()
        for meter in account.counted:
            drawn, unmeasured = self._meter_j(meter, seconds)
            joules += device.share * account.gain * drawn
            estimated += device.share * account.gain * unmeasured
            unseen = np.divide(unmeasured, drawn, out=self._zeros(), where=drawn > 0)
            estimated += device.share * account.offset_w * seconds * unseen
        return joules, estimated

    def _seconds(self, spans: Sequence[Span]) -> Floats:
        return seconds_in(spans, self._edges) * self.inside

    def _meter_j(self, meter: Meter, seconds: Floats) -> tuple[Floats, Floats]:
        """Its joules, and those of them that are estimated."""
        joules, measured, spans = self._zeros(), self._zeros(), meter.spans
        for feed in meter.feeds:
            drawn = _scaled(self._watts(feed) * seconds, feed.integral.amount, seconds)
            curve = feed.series.curve_for(spans)
            holes = [hole for span in spans for hole in curve.holes(*span)] if curve else []
            joules += meter.scale * drawn
            measured += drawn * (1 - seconds_in(holes, self._edges) / self._widths)
        return joules, joules - measured

    def _watts(self, feed: Feed) -> Floats:
        """In short bins, the curve that is best for integrals has spikes that no sensor saw."""
        series, spans, edges = feed.series, feed.spans, self._edges
        long = self._step_s >= max(COUNTER_SPAN_S, 2 * series.blur_s)
        curve = (long and series.curve_for(spans)) or feed.shape
        since, until = edges[:-1], edges[1:]
        if feed.smooth and not long:
            reach = np.maximum(0, COUNTER_SPAN_S - self._widths) / 2
            since = np.maximum(since - reach, np.minimum(since, spans[0][0]))
            until = np.minimum(until + reach, np.maximum(until, spans[-1][1]))
        return (curve.total_at(until) - curve.total_at(since)) / (until - since)


def _scaled(course: Floats, amount: float, flat: Floats) -> Floats:
    """So that it adds up to exactly what the report says."""
    shape = course if course.sum() > 0 else flat
    scaled: Floats = shape * (amount / (shape.sum() or 1.0))
    return scaled
