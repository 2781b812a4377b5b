"""A meter against a reference: MLPerf Training's verdict over several loads, and a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np

from joulemesh_collector.analysis.accounting.meters import enclosed, read_meters
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series, series_of
from joulemesh_collector.analysis.uncertainty import calibration_fit
from joulemesh_collector.model.calibration import (
    SCHEMA,
    Comparison,
    LoadComparison,
    ReferenceSide,
    WindowComparison,
)
from joulemesh_collector.model.rules import worst
from joulemesh_collector.model.run import Window, iso_time, seconds_since
from joulemesh_collector.model.trace import Trace
from joulemesh_proto.errors import InputError

TOLERANCE = 0.05
_WINDOWS = 5
_WINDOW_NS = 60 * 10**9
_READINGS = 59
"""At 1 Hz, jitter may move one reading out of a minute."""
_PERIOD_S = 1.05
_COVERAGE = 0.98
_LOADS_APART = 1.1
"""Loads whose power is closer than this test the meter at one point only."""


@dataclass(frozen=True)
class Load:
    """One level of load, with the channels of each of the two meters."""

    name: str
    windows: Sequence[Window]
    meter: Sequence[Trace]
    reference: Sequence[Trace]
    wall_shift_ns: int = 0

    def series(self) -> tuple[list[Series], list[Series]]:
        """The meter's and the reference's, in seconds since the load began."""
        start_ns = self.windows[0][0]
        return series_of(self.meter, start_ns), series_of(self.reference, start_ns)

    def overlap(self) -> calibration_fit.Overlap:
        spans = [seconds_since(self.windows[0][0], window) for window in self.windows]
        return calibration_fit.overlap(*self.series(), spans)


def common_load(meter: Sequence[Trace], reference: Sequence[Trace]) -> Load:
    """All the time that both measured."""
    stamps = [np.concatenate([t.stamps_ns for t in traces]) for traces in (meter, reference)]
    if not all(map(len, stamps)):
        raise InputError("one of the two logs has no readings; check the files")
    (first, last), (since, until) = ((int(each.min()), int(each.max())) for each in stamps)
    start, end = max(first, since), min(last, until)
    spans = Load("all", [(start, end)], meter, reference).overlap().spans if start < end else []
    if not spans:
        raise InputError(
            f"the meter's log ({iso_time(first)} to {iso_time(last)}) and the reference's"
            f" ({iso_time(since)} to {iso_time(until)}) measure no time in common; check"
            " --timezone and --offset"
        )
    windows = [(start + round(a * 1e9), start + round(b * 1e9)) for a, b in spans]
    return Load("all", windows, meter, reference)


def compare(
    loads: Sequence[Load],
    reference_accuracy: float,
    *,
    device: str | None,
    meter: str | None,
    reference: str,
) -> Comparison:
    if not 0 < reference_accuracy < 1:
        raise InputError("the reference's accuracy must lie above 0% and below 100%")
    _check_separate(loads)
    results = [_load(load) for load in loads]
    pairs = [(r.meter_w, r.reference_w) for r in results if r.meter_w and r.reference_w]
    levels = [reference_w for _, reference_w in pairs]
    traces = [trace for load in loads for trace in (*load.meter, *load.reference)]
    note = "One meter is at the wall and one behind the supply, whose loss counts as deviation."
    notes = [note] if {trace.channel.boundary for trace in traces} >= {"wall", "dc"} else []
    verdict = worst(result.verdict for result in results)
    if verdict == "pass" and max(levels) < _LOADS_APART * min(levels):
        verdict = "unknown"
        notes.append(
            "The rule needs several loads, and no two here differ by 10% in power. Compare at idle"
            " and under two benchmarks."
        )
    try:
        overlaps = [load.overlap() for load in loads]
        fit = calibration_fit.fit(overlaps, reference_accuracy, _side(loads[0]))
    except calibration_fit.NoFitError as error:
        fit = None
        notes.append(f"No gain is fitted: {error}.")
    # For readings as they are, a known deviation adds in full, as a share of the reading.
    widths = [(abs(read - true) + reference_accuracy * true) / read for read, true in pairs]
    return Comparison(
        schema=SCHEMA,
        verdict=verdict,
        accuracy=None if verdict == "unknown" else max(widths),
        device=device,
        meter=meter,
        reference=reference,
        reference_accuracy=reference_accuracy,
        tolerance=TOLERANCE,
        simulated=any(trace.simulated for trace in traces),
        loads=results,
        notes=notes,
        fit=fit,
    )


def _side(load: Load) -> ReferenceSide | None:
    """A reference around a whole device is at the wall, unless it says otherwise."""
    if any(enclosed(trace.channel) for trace in (*load.meter, *load.reference)):
        return None
    return "dc" if load.reference[0].channel.boundary == "dc" else "wall"


def _check_separate(loads: Sequence[Load]) -> None:
    windows = sorted(
        (start + load.wall_shift_ns, end + load.wall_shift_ns, load.name)
        for load in loads
        for start, end in load.windows
    )
    for (_, end, name), (start, _, other) in pairwise(windows):
        if start < end:
            raise InputError(f"the loads {name!r} and {other!r} overlap; each needs its own time")


def _minutes(windows: Sequence[Window]) -> list[Window]:
    """Five minutes spread over the load, or all that fit. The readings have no say in which."""
    starts: list[int] = []
    for start, end in windows:
        count, spare_ns = divmod(end - start, _WINDOW_NS)
        starts += [start + spare_ns // 2 + index * _WINDOW_NS for index in range(count)]
    picks = np.linspace(0, len(starts) - 1, min(_WINDOWS, len(starts))).round().astype(int)
    return [(starts[pick], starts[pick] + _WINDOW_NS) for pick in picks]


def _load(load: Load) -> LoadComparison:
    meter, reference = load.series()
    windows = []
    for start, end in _minutes(load.windows):
        span = seconds_since(load.windows[0][0], (start, end))
        meter_w, meter_readings, problem = _read(meter, span, "the meter")
        reference_w, reference_readings, other = _read(reference, span, "the reference")
        windows.append(
            WindowComparison(
                start=iso_time(start + load.wall_shift_ns),
                end=iso_time(end + load.wall_shift_ns),
                meter_w=meter_w,
                reference_w=reference_w,
                meter_readings=meter_readings,
                reference_readings=reference_readings,
                problem=problem or other,
            )
        )
    result = LoadComparison(name=load.name, verdict="unknown", windows=windows)
    if len(windows) < _WINDOWS:
        result.problem = f"it holds {len(windows)} whole minutes; keep it up for {_WINDOWS} or more"
    elif spoiled := [window for window in windows if window.problem]:
        result.problem = f"in the minute from {spoiled[0].start}, {spoiled[0].problem}"
    else:
        result.meter_w = _olympic([window.meter_w for window in windows if window.meter_w])
        result.reference_w = _olympic([w.reference_w for w in windows if w.reference_w])
        result.deviation = result.meter_w / result.reference_w - 1
        result.verdict = "pass" if abs(result.deviation) <= TOLERANCE + 1e-12 else "fail"
    return result


def _olympic(values: Sequence[float]) -> float:
    return fmean(sorted(values)[1:-1])


def _read(series: Sequence[Series], span: Span, who: str) -> tuple[float | None, int, str | None]:
    """The mean power, the readings of the least read feed, and why they are not enough."""
    meters = read_meters(series, [span])
    meter = max(meters, key=lambda each: each.coverage, default=None)
    if meter is None or not meter.coverage or meter.energy_j <= 0:
        return None, 0, f"{who} has no readings above 0 W; check the times and any offset"
    readings = min(feed.series.readings([span]) for feed in meter.feeds)
    period_s = max(feed.series.refresh_s for feed in meter.feeds)
    problem = None
    if meter.silent:
        problem = f"{who} lacks its feed {meter.silent[0]}"
    elif readings < _READINGS:
        problem = f"{who} has {readings} readings, and needs one a second"
    elif period_s > _PERIOD_S:
        problem = f"{who} has a new value only every {period_s:.2g} s, and needs one a second"
    elif meter.coverage < _COVERAGE:
        problem = f"{who} has a gap"
    return meter.energy_j / meter.duration_s, readings, problem
