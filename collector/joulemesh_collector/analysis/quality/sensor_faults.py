"""Holds each whole-device meter against the device's others over time.

That shows where it froze and how far it lags, and gives a better guess for its gaps.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.accounting.account import Account, Device
from joulemesh_collector.analysis.accounting.meters import Meter
from joulemesh_collector.analysis.integrate import stalls
from joulemesh_collector.analysis.integrate.curve import Flags, Span
from joulemesh_collector.analysis.integrate.series import Series, from_readings, summed
from joulemesh_collector.analysis.integrate.stalls import Stall
from joulemesh_collector.analysis.quality import lag
from joulemesh_collector.analysis.quality.lag import BINS_NEEDED, bin_edges, bins_measured
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.trace import Floats
from joulemesh_proto.channels import VIA_BMC

_LONGEST_STEADY_S = 300.0
"""No working node shows one value for longer."""
_READINGS_NEEDED = 10
_STEPS_NOTICED = 2
_COARSEST = 0.25
_NOTICEABLE = 0.1
"""A swing of the parts by this share of the whole must show on a meter that works."""
_MISSABLE_REFRESHES = 3
"""A dip may fall between one meter's refreshes, and fill a whole one of another's."""
_NOTABLE_LAG_S = 3.0


class _Witness:
    """The sum of other meters of a device."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        series = [feed.series for meter in meters for feed in meter.feeds]
        self.curves = [block.curve for block in summed(series) if block.curve]
        self.name = meters[0].name if len(meters) == 1 else "its parts"
        self.refresh_s = max([each.refresh_s for each in series])

    def means(self, edges: Floats) -> Floats:
        return lag.means(self.curves, edges)

    def measured(self, edges: Floats) -> Flags:
        return bins_measured(self.curves, edges)


def checked(seen: Account, span: Span) -> Device:
    """From a device's account of the span. One whose meters show no fault is given back itself."""
    device = seen.device
    if span[1] <= span[0]:
        return device
    whole = [meter for meter in seen.meters if meter.whole]
    parts = [meter for name, meter in seen.parts.items() if name not in seen.holders]
    changed = {
        series: replace(series, stalls=[stall])
        for meter in seen.meters
        for series, stall in _never_changed(meter, device)
    }
    findings: list[Finding] = []
    for meter in whole:
        others = [[other] for other in whole if other is not meter and other.coverage > 0.9]
        # The parts come first: they are read by other means, and usually faster.
        witnesses = [_Witness(meters) for meters in (parts, *others) if meters]
        for series in meter.members if witnesses else ():
            alone = changed.get(series, series)
            changed[series], found = _held_against(alone, meter, witnesses, span)
            findings += found
    if all(new is old for old, new in changed.items()):
        return device
    mended = [changed.get(each, each) for each in device.series]
    return dataclasses.replace(device, series=mended, faults=findings)


def _never_changed(meter: Meter, device: Device) -> Iterator[tuple[Series, Stall]]:
    """A counter that stands beside feeds that move, or a node's meter that shows one value alone."""
    series = [feed.series for feed in meter.feeds if feed.series.count > 1]
    flat = [each for each in series if len(each.values) and np.ptp(each.values) == 0]
    for each in flat:
        start, end = float(each.at[0]), float(each.at[-1])
        if each.channel.kind == "counter":
            others_w = meter.energy_j / meter.duration_s / max(1, len(series) - len(flat))
            yield each, Stall(start, end, 0.0, others_w)
        elif len(flat) == len(series) and device.role == "node" and not each.trace.simulated:
            # A BMC may refresh once a minute, so even a brief stand may be a value from before.
            long = end - start >= _LONGEST_STEADY_S and each.count >= _READINGS_NEEDED
            if long or (VIA_BMC in each.channel.labels and not meter.part):
                yield each, stalls.held(-math.inf, math.inf, float(each.values[0]))


def _held_against(
    series: Series, meter: Meter, witnesses: list[_Witness], span: Span
) -> tuple[Series, list[Finding]]:
    counts = series.channel.kind == "counter"
    if counts:
        # A feed may be switched off. Only a meter's one counter must move while its parts draw.
        frozen = _frozen_counts(series, witnesses) if len(meter.feeds) == 1 else {}
    else:
        frozen = _frozen_readings(series, meter, witnesses)
    findings = _frozen_findings(series, frozen, span)
    if findings:
        series = _without_counts(series, frozen) if counts else _without_readings(series, frozen)
    if series.stalls and not counts:
        doubted = [each for each in series.stalls if not _seen_steady(each, witnesses[0])]
        series = replace(series, stalls=doubted)
    series, late = _with_lag(series, witnesses[0], span)
    holes = list(frozen) if counts and findings else _holes(series, span)
    return _filled(series, holes, witnesses), findings + late


def _still(series: Series) -> list[tuple[int, int]]:
    """The first and the last reading of each stretch in which its power stood still for long."""
    if series.channel.kind == "counter" or len(series.values) < 2:
        return []
    # A slow meter's period may not be known yet, but its possible lag allows for it.
    least_s = max(stalls.LEAST_STALL_S, 3 * series.refresh_s, 2 * series.sensor.lag_s)
    starts, ends = stalls.still_stretches(series.at, series.values, least_s)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _holes(series: Series, span: Span) -> list[Span]:
    """Those that a witness may fill."""
    if series.curve is None or series.channel.kind == "counter" or series.misses([span]):
        return []
    return [
        (start, end)
        for start, end in series.curve.holes(*span)
        if end - start > 2 * series.refresh_s
    ]


def _frozen_readings(series: Series, meter: Meter, witnesses: list[_Witness]) -> dict[Span, str]:
    """The stretches in which every feed stood still while a witness, named, clearly moved.

    One steady feed proves nothing, since a supply may stand by.
    """
    at, values, frozen = series.at, series.values, {}
    for first, last in _still(series):
        start, end = float(at[first]), float(at[last])
        # A slow or lagging meter may still be about to show what happened near the end.
        edges = bin_edges(start, end - (end - start) / 4, max(series.refresh_s, (end - start) / 10))
        others = [
            feed.series for feed in meter.feeds if feed.series.channel.feed != series.channel.feed
        ]
        shown = [each.curve.rate_at(edges[1:]) for each in others if each.curve is not None]
        if meter.silent or any(np.ptp(watts) > 0 for watts in shown):
            continue
        whole_w = values[first] + sum(watts[0] for watts in shown)
        noticeable_w = max(_NOTICEABLE * whole_w, _STEPS_NOTICED * _least_change_w(series))
        for witness in witnesses:
            means = witness.means(edges)[witness.measured(edges)]
            missable_s = _MISSABLE_REFRESHES * max(series.refresh_s, witness.refresh_s)
            if _moved(means, int(missable_s / (edges[1] - edges[0])), noticeable_w):
                frozen[start, end] = witness.name
                break
    return frozen


def _least_change_w(series: Series) -> float:
    """A coarse meter misses what is smaller. Two levels alone may be any distance apart."""
    levels = np.unique(series.values)
    step_w = float(np.diff(levels).min()) if len(levels) > 1 else 0.0
    shows_step = len(levels) > 2 or step_w < _COARSEST * levels[-1]
    return max(step_w * shows_step, series.channel.resolution)


def _frozen_counts(series: Series, witnesses: list[_Witness]) -> dict[Span, str]:
    """The stalls in which a counter took in far less than a witness, named, saw."""
    frozen = {}
    for stall in series.stalls if series.curve is not None else ():
        edges = np.array([stall.start, stall.end])
        own = series.integrate([(stall.start, stall.end)])
        most_j = 2 * (own.amount if own else 0) + _STEPS_NOTICED * series.least_step_j
        for witness in witnesses:
            if witness.measured(edges)[0] and witness.means(edges)[0] * np.ptp(edges) > most_j:
                frozen[stall.start, stall.end] = witness.name
                break
    return frozen


def _frozen_findings(series: Series, frozen: dict[Span, str], span: Span) -> list[Finding]:
    seconds = sum(max(0.0, min(end, span[1]) - max(start, span[0])) for start, end in frozen)
    if not seconds:
        return []
    channel, witness = series.channel, next(iter(frozen.values()))
    message = (
        f"{channel.name} of {channel.device} stood still for {seconds:,.0f} s of the run while"
        f" {witness} moved, so those readings are not used. Resetting the BMC often helps."
    )
    return [Finding("sensor_frozen", "warning", message, channel.device)]


def _without_readings(series: Series, frozen: Iterable[Span]) -> Series:
    at, kept = series.at, np.ones(len(series.at), bool)
    for start, end in frozen:
        # The reading with which it came to that value was still a new one.
        kept &= (at > end) | ((at <= start) if start > at[0] else False)
    thawed = from_readings(series.trace, at[kept], series.values[kept])
    return replace(thawed, left_out=series.left_out)


def _without_counts(series: Series, frozen: Iterable[Span]) -> Series:
    """With the rate from around each stall, until a witness gives a better guess."""
    curve, kept = series.curve, []
    for stall in series.stalls:
        if curve is not None and (stall.start, stall.end) in frozen:
            edges = np.array([stall.start, stall.end])
            curve = curve.patched(edges, lag.means([curve], edges) + stall.above_w)
        else:
            kept.append(stall)
    return replace(series.with_curve(curve) if curve else series, stalls=kept)


def _seen_steady(stall: Stall, witness: _Witness) -> bool:
    """Whether the load did stay where it was when the meter stopped."""
    if not math.isfinite(stall.end - stall.start):
        return False
    edges = bin_edges(stall.start, stall.end, (stall.end - stall.start) / 10)
    calm_w = _NOTICEABLE * stall.below_w / 2
    return bool(witness.measured(edges)[1:-1].all() and np.ptp(witness.means(edges)) < calm_w)


def _moved(means: Floats, missable: int, noticeable_w: float) -> bool:
    """Whether the witness left its first level, or swung, for more than so many of its means."""
    if len(means) <= missable:
        return False
    low, high = np.sort(means)[[missable, -1 - missable]]
    left = (np.abs(means - means[0]) > noticeable_w).sum() > missable
    return bool(left or high - low > noticeable_w)


def _with_lag(series: Series, witness: _Witness, span: Span) -> tuple[Series, list[Finding]]:
    """Knowing the shift at which it best follows the witness, if that is clearly later."""
    step_s = max(1.0, series.refresh_s, witness.refresh_s)
    if (lag_s := lag.lag_s(series, witness.curves, step_s, span)) is None:
        return series, []
    sensor = series.sensor._replace(lag_s=max(series.sensor.lag_s, lag_s + step_s))
    late = replace(series, sensor=sensor)
    if lag_s < max(_NOTABLE_LAG_S, series.sensor.lag_s + step_s):
        return late, []
    channel = series.channel
    message = (
        f"{channel.name} of {channel.device} follows {witness.name} about {lag_s:.0f} s late. The"
        " interval allows for that; a longer run makes it matter less."
    )
    return late, [Finding("sensor_lag", "warning", message, channel.device)]


def _filled(series: Series, holes: list[Span], witnesses: list[_Witness]) -> Series:
    """With its gaps following the first witness that saw them, by a line fitted where both read."""
    curve = series.curve
    if curve is None or not holes:
        return series
    for witness in reversed(witnesses):
        step_s = max(1.0, 3 * max(series.refresh_s, witness.refresh_s), 3 * series.sensor.lag_s)
        edges = bin_edges(curve.knots[0], curve.knots[-1], step_s)
        both = witness.measured(edges) & bins_measured([curve], edges)
        pieces = [bin_edges(start, end, step_s / 3) for start, end in holes]
        if both.sum() < BINS_NEEDED or not all(witness.measured(p)[1:-1].all() for p in pieces):
            continue
        own, seen = lag.means([curve], edges)[both], witness.means(edges)[both]
        guesses = [witness.means(piece) for piece in pieces]
        slope, error_w = _fit(seen, own, np.concatenate(guesses))
        for piece, guess in zip(pieces, guesses, strict=True):
            curve = curve.patched(piece, np.maximum(0, own.mean() + slope * (guess - seen.mean())))
        return replace(series.with_curve(curve), fill_error_w=error_w, filled_from=witness.name)
    return series


def _fit(seen: Floats, own: Floats, guesses: Floats) -> tuple[float, float]:
    """The slope of a meter against its witness, and the standard error of a guess by it."""
    proportional = float(own.mean() / seen.mean())
    if np.std(seen) < 0.02 * seen.mean():
        # The load never moved while both read. A watt more inside is about a watt more outside.
        slope = min(1.0, proportional)
        slope_error = 0.15 * slope
    else:
        slope = float(np.clip(np.polyfit(seen - seen.mean(), own, 1)[0], 0, 1.5 * proportional))
        slope_error = 0.05 * slope + float(
            np.std(own - slope * seen) / np.std(seen) / len(seen) ** 0.5
        )
    distance_w = abs(float(guesses.mean() - seen.mean()))
    return slope, float(np.hypot(np.std(own - slope * seen), slope_error * distance_w))
