"""What a report counts of each device, as power over time."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.curve import Flags, Span
from joulemesh_collector.analysis.integrate.series import Series, stated_refresh_s
from joulemesh_collector.model.run import Phase, Run, seconds_since
from joulemesh_collector.model.trace import Floats


def whole_span(run: Run) -> Span:
    return seconds_since(run.span[0], run.span)


def spans_of(phase: Phase, run: Run) -> list[Span]:
    """Its windows in seconds since the run began."""
    origin_ns = run.span[0]
    return [seconds_since(origin_ns, window) for window in phase.windows]


def series_of(account: Account) -> list[Series]:
    return [feed.series for feed in account.feeds]


def refresh_s(account: Account, spans: Sequence[Span]) -> float | None:
    """The time between its slowest feed's new readings; None if a feed shows no pace there."""
    series = series_of(account)
    if not series or any(len(each.at) < 2 or each.misses(spans) for each in series):
        return None
    usual = (max(each.refresh_s, stated_refresh_s(each.channel)) for each in series)
    # A meter that skips every fourth second has a usual step of 1 s, and no gap.
    mean = (feed.integral.measured_s / (feed.series.readings(spans) + 1) for feed in account.feeds)
    return max(*usual, *mean)


def mean_power_w(account: Account, edges: Floats) -> Floats:
    """Between each two edges. Over all of its time, these means add up to the account's energy."""
    cuts = [edges.clip(*span) for span in account.spans]
    totals: Floats = account.steady_j / (account.duration_s or 1.0) * np.sum(cuts, axis=0)
    for meter, cut in product(account.counted, cuts):
        weight = account.device.share * account.gain * meter.scale
        totals += weight * sum(curve.total_at(cut) for curve in meter.curves)
    return np.diff(totals) / np.diff(edges)


def gaps(account: Account, window: Span) -> list[Span]:
    """The stretches in which some feed's power is estimated. They may overlap."""
    if any(meter.silent for meter in account.counted):
        return [window]
    return [hole for m in account.counted for curve in m.curves for hole in curve.holes(*window)]


def touched(edges: Floats, holes: Sequence[Span]) -> Flags:
    """Which of the steps between the edges reach into a hole."""
    flags = np.zeros(len(edges) - 1, bool)
    for start, end in holes:
        flags[max(0, np.searchsorted(edges, start, "right") - 1) : np.searchsorted(edges, end)] = 1
    return flags
