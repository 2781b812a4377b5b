"""Whether the meters that count reach far enough into a phase to give it an energy."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Feed
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import DeviceReport
from joulemesh_collector.model.windows import length
from joulemesh_proto import nodeset

_UNREACHED_WITHIN = 0.5
"""Of a part of the performance phase, whose own findings say what is estimated."""
_UNREACHED_BEYOND = 0.02
_LEAST_SEEN = 0.05
"""An energy of which readings vouch for less is unknown."""
_BRIEF_S = 300.0
"""For so short a phase, the readings around it vouch."""
_WELL_FILLED = 0.2
"""A gap's doubt is below this share only where a counter or a second meter saw it."""
_SLICES = 100


def reaches(accounts: Sequence[Account], spans: Sequence[Span], timed: Sequence[Span]) -> bool:
    """Holding a log's edge, or its mean, would invent the power of a phase such as init."""
    within = timed[0][0] <= spans[0][0] and spans[-1][1] <= timed[-1][1]
    allowed = _UNREACHED_WITHIN if within else _UNREACHED_BEYOND
    return all(
        # A log that misses the whole run stands in for it, and so for its parts.
        (within and feed.series.misses(timed)) or _unreached(feed.series, spans) <= allowed
        for account in accounts
        if account.counts
        for feed in account.feeds
    )


def _unreached(series: Series, spans: Sequence[Span]) -> float:
    """The share of the phase that lies over a reading before its first or after its last."""
    if not (duration_s := length(spans)) or not len(series.at):
        return 0.0
    slack_s = max(series.refresh_s, series.trace.interval_s, series.channel.window_s)
    reached = np.clip(spans, series.at[0] - slack_s, series.at[-1] + slack_s)
    return 1 - float(np.diff(reached).sum()) / duration_s


class Seen:
    """How much of a phase's metered energy rests on readings, over the devices that were added."""

    def __init__(self) -> None:
        self._seen_j = self._all_j = 0.0
        self._guessed: set[str] = set()

    def add(self, accounts: Sequence[Account], timed: Sequence[Span]) -> None:
        for account in accounts:
            all_j = sum(feed.integral.amount for feed in account.feeds)
            seen_j = sum(feed.integral.amount * _seen_share(feed, timed) for feed in account.feeds)
            if seen_j < _LEAST_SEEN * all_j:
                self._guessed.add(account.device.name)
            if account.counts:
                self._seen_j += account.device.share * seen_j
                self._all_j += account.device.share * all_j

    @property
    def too_little(self) -> bool:
        return self._seen_j < _LEAST_SEEN * self._all_j

    def finding(self) -> Finding:
        message = (
            f"The readings of {nodeset.fold(sorted(self._guessed))} cover under {_LEAST_SEEN:.0%}"
            " of the run, so its energy is unknown. Check its start and end, and that the meters"
            " were read between them."
        )
        return Finding("barely_measured", "error", message)

    def quotes_guess(self, finding: Finding) -> bool:
        return self.too_little and finding.code == "gap" and finding.device in self._guessed

    def without_guess(self, device: DeviceReport) -> DeviceReport:
        """Where the run's energy is unknown, so is that of a device which was seen as little."""
        if not (self.too_little and device.name in self._guessed):
            return device
        joules = "energy_j", "metered_j", "low_j", "high_j", "dc_j", "estimated_j"
        unknown = *joules, "uncertainty", "mean_power_w"
        channels = [replace(channel, energy_j=None) for channel in device.channels]
        return replace(device, parts=[], channels=channels, **dict.fromkeys(unknown))


def _seen_share(feed: Feed, timed: Sequence[Span]) -> float:
    series, spans = feed.series, feed.spans
    if (duration_s := length(spans)) <= max(_BRIEF_S, 2 * series.refresh_s):
        return 1.0
    if (measured := feed.integral.measured_s / duration_s) > 0.5:
        return measured
    if series.misses(timed):
        # A log with a wrong clock stands in for as long a time as it has.
        return min(1.0, float(series.at[-1] - series.at[0]) / duration_s)
    if feed.doubt.gaps < _WELL_FILLED * feed.integral.amount:
        return 1.0
    # Few readings say more when they are spread over the phase.
    counts, _ = np.histogram(series.at, _SLICES, (spans[0][0], spans[-1][1]))
    return max(measured, np.count_nonzero(counts) / _SLICES)
