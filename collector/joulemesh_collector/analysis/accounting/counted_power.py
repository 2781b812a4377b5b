"""What a report counts of each device, as power over time."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from joulemesh_collector.analysis.accounting import nesting
from joulemesh_collector.analysis.accounting.account import Account, Device, account
from joulemesh_collector.analysis.integrate.curve import Curve, Flags, Span
from joulemesh_collector.analysis.integrate.series import Series, stated_refresh_s
from joulemesh_collector.model.run import Phase, Run, seconds_since
from joulemesh_collector.model.trace import Floats


def settled(members: Sequence[Device], spans: Sequence[Span]) -> list[Account]:
    return nesting.settled([account(device, spans) for device in members])


def whole_span(run: Run) -> Span:
    origin_ns, end_ns = run.span
    return 0.0, (end_ns - origin_ns) / 1e9


def spans_of(phase: Phase, run: Run) -> list[Span]:
    """Its windows in seconds since the run began."""
    origin_ns = run.span[0]
    return [seconds_since(origin_ns, window) for window in phase.windows]


def series_of(account: Account) -> list[Series]:
    return [feed.series for meter in account.counted for feed in meter.feeds]


def refresh_s(account: Account, spans: Sequence[Span]) -> float | None:
    """The time between its slowest feed's new readings; None if a feed shows no pace there."""
    series = series_of(account)
    if not series or any(len(each.at) < 2 or each.misses(spans) for each in series):
        return None
    usual = (max(each.refresh_s, stated_refresh_s(each.channel)) for each in series)
    # A meter that skips every fourth second has a usual step of 1 s, and no gap.
    feeds = (feed for meter in account.counted for feed in meter.feeds)
    mean = (feed.integral.measured_s / (feed.series.readings(spans) + 1) for feed in feeds)
    return max(*usual, *mean)


def mean_power_w(account: Account, edges: Floats) -> Floats:
    """Between each two edges of one window, so that these means add up to the account's energy."""
    window = float(edges[0]), float(edges[-1])
    there = account.spans if account.device.visits else [window]
    cuts = [edges.clip(*span) for span in there]
    steady_w = account.steady_j / (sum(end - start for start, end in there) or 1.0)
    totals = sum(steady_w * cut for cut in cuts)
    for (weight, curve), cut in product(_curves(account, [window]), cuts):
        totals += weight * curve.total_at(cut)
    return np.diff(totals) / np.diff(edges)


def gaps(account: Account, window: Span) -> list[Span]:
    """The stretches in which some feed's power is estimated. They may overlap."""
    if any(meter.silent for meter in account.counted):
        return [window]
    return [hole for _, curve in _curves(account, [window]) for hole in curve.holes(*window)]


def touched(edges: Floats, holes: Sequence[Span]) -> Flags:
    """Which of the steps between the edges reach into a hole."""
    flags = np.zeros(len(edges) - 1, bool)
    for start, end in holes:
        flags[max(0, np.searchsorted(edges, start, "right") - 1) : np.searchsorted(edges, end)] = 1
    return flags


def _curves(account: Account, spans: Sequence[Span]) -> Iterator[tuple[float, Curve]]:
    for meter in account.counted:
        for feed in meter.feeds:
            if (curve := feed.series.curve_for(spans)) is not None:
                yield account.device.share * account.gain * meter.scale, curve
