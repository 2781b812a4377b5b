"""Whether the devices, as they were read just now, would measure a run of a given length."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from joulemesh_collector.analysis.integrate.series import series_of
from joulemesh_collector.analysis.quality.health import REFRESHES_NEEDED
from joulemesh_collector.analysis.report.accumulate import Tally
from joulemesh_collector.analysis.report.build import report_tally
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.preflight import Check, DeviceChecks, Preflight
from joulemesh_collector.model.report import DeviceReport
from joulemesh_collector.model.rules import Verdict, worst
from joulemesh_collector.model.run import PERFORMANCE, Phase
from joulemesh_collector.model.trace import Recording, Trace
from joulemesh_proto.channels import WHOLE_BOUNDARIES

_HISTORY_NS = 60 * 10**9
_FRESH_S = 2.0
_CHANGES_NEEDED = 3
_CLOCK_SHARE = 0.005
_CLOCK_LIMIT_S = 0.4
"""What MLPerf Inference allows between two clocks."""
_MLPERF_PERIOD_S = 1.02
"""One second, and what jitter adds to a measured period."""
_MLPERF_READINGS = 60
_SPOILERS = frozenset(
    {
        "below_parts",
        "counter_mismatch",
        "duplicate_agent",
        "feed_missing",
        "meters_disagree",
        "no_interconnect",
        "sensor_frozen",
        "sensor_lag",
    }
)


class _Pace(NamedTuple):
    name: str
    least_s: float
    """It resolves nothing shorter."""
    shown_s: float | None
    """What its changes show that it does resolve; None if it has hardly changed."""
    period_s: float
    """The time between new readings, as far as is known."""
    apart_s: float | None
    """The usual time between changes."""


def check(recording: Recording, duration_s: float) -> Preflight:
    """The recording's run ends now, and its traces reach back before it."""
    now_ns = recording.run.span[1]
    traces = [_if_fresh(trace, now_ns) for trace in recording.traces]
    # Only the time that every meter has seen, so that a young agent leaves no gap.
    firsts = [int(t.stamps_ns.min()) for t in traces if len(t.values) and t.channel.meters_energy]
    since_ns = min(max([now_ns - _HISTORY_NS, *firsts]), now_ns - 10**9)
    run = msgspec.structs.replace(
        recording.run, phases=(Phase(PERFORMANCE, ((since_ns, now_ns),)),)
    )
    by_device = grouped(traces, lambda trace: trace.channel.device)
    recording = replace(recording, run=run)
    tally = Tally(recording, by_device.__getitem__)
    report = report_tally(recording, tally)
    said = grouped(report.findings, lambda finding: finding.device)
    devices = [
        _device(each, report.devices, by_device[each.name], said[each.name], duration_s)
        for each in report.devices
    ]
    # An idle device's meter stands still too. Only another meter that moved shows it frozen.
    steady = [
        f for each in tally.remarks.values() for f in each.health if f.code == "sensor_frozen"
    ]
    spoilers = [f for f in report.findings if f.code in _SPOILERS and f not in steady]
    return Preflight(
        verdict="fail" if spoilers else _worst(c for d in devices for c in d.checks()),
        duration_s=duration_s,
        simulated=report.simulated,
        mlperf_rate=_worst(device.mlperf_rate for device in devices),
        devices=devices,
        findings=spoilers,
    )


def _worst(checks: Iterable[Check | None]) -> Verdict:
    return worst(each.verdict for each in checks if each is not None)


def _if_fresh(trace: Trace, now_ns: int) -> Trace:
    """A sensor that has gone silent will not read the run, whatever it read before."""
    oldest_ns = now_ns - round(max(_FRESH_S, 2 * trace.interval_s) * 1e9)
    if len(trace.values) and trace.stamps_ns.max() >= oldest_ns:
        return trace
    return msgspec.structs.replace(trace, stamps_ns=trace.stamps_ns[:0], values=trace.values[:0])


def _device(
    device: DeviceReport,
    everyone: Sequence[DeviceReport],
    traces: Sequence[Trace],
    findings: Sequence[Finding],
    duration_s: float,
) -> DeviceChecks:
    result = DeviceChecks(name=device.name, role=device.role, clock_bound_s=device.clock_bound_s)
    result.present = _present(traces, findings)
    elsewhere = None if device.counted else _counted_elsewhere(device, everyone)
    if elsewhere or device.declared_j:
        result.whole = Check("pass", elsewhere or "declared")
        if not any(finding.code == "incomplete" for finding in findings):
            result.present = result.present if result.present.verdict == "pass" else None
        return result
    if result.present.verdict == "fail":
        result.mlperf_rate = Check("fail", "no readings", "Have the device read first.")
        return result
    names = {channel.name for channel in device.channels if channel.counted}
    counted = [trace for trace in traces if trace.channel.name in names and len(trace.values)]
    result.whole = _whole(device, counted, findings)
    if result.whole.verdict == "pass" and (trouble := _trouble(findings)):
        result.present = Check(
            "pass", "in part", f"Its total is metered, but a source fails.{trouble}"
        )
    result.aligned = _aligned(device.clock_bound_s, duration_s)
    if paces := [_pace(trace) for trace in counted]:
        result.fast = _fast(paces, duration_s)
        result.mlperf_rate = _mlperf_rate(paces, duration_s)
        if all(pace.shown_s for pace in paces):
            result.refresh_s = max(pace.period_s for pace in paces)
    else:
        result.mlperf_rate = Check("fail", "no readings", "Have the device metered first.")
    return result


def _counted_elsewhere(device: DeviceReport, everyone: Sequence[DeviceReport]) -> str | None:
    if device.within:
        by_name = {each.name: each for each in everyone}
        outer = by_name.get(device.within)
        while outer is not None and not outer.counted:
            outer = by_name.get(outer.within or "")
        if outer is not None:
            return f"in {outer.name}"
    return "by its contents" if any(each.within == device.name for each in everyone) else None


def _trouble(findings: Sequence[Finding]) -> str:
    errors = [f.message for f in findings if f.code == "source_error" and f.severity != "info"]
    return "".join(f" {message.rstrip('.')}." for message in errors)


def _present(traces: Sequence[Trace], findings: Sequence[Finding]) -> Check:
    codes = {finding.code for finding in findings}
    if "unknown_device" in codes:
        remedy = (
            "No agent has reported it. Check the name, start its agent, or give it a `declared_w`"
            " in the system description."
        )
        return Check("fail", "never seen", remedy)
    if "incomplete" in codes:
        remedy = "An agent that reads it did not deliver. Check that it runs and is not cut off."
        return Check("fail", "agent silent", remedy)
    if not any(len(trace.values) for trace in traces):
        remedy = "Nothing reads it now; `joulemesh sensors` on its agent's machine says why."
        return Check("fail", "no readings", remedy + _trouble(findings))
    return Check("pass", "")


def _whole(device: DeviceReport, counted: Sequence[Trace], findings: Sequence[Finding]) -> Check:
    if device.boundary in WHOLE_BOUNDARIES and not any(trace.channel.part for trace in counted):
        return Check("pass", device.boundary or "")
    seen = ", ".join(sorted({trace.channel.boundary for trace in counted}))
    remedy = "No sound meter encloses the whole device. Read its BMC (IPMI or Redfish) or its PDU."
    return Check("fail", f"only {seen}" if seen else "no meter", remedy + _trouble(findings))


def _aligned(bound_s: float | None, duration_s: float) -> Check:
    if bound_s is None:
        remedy = "Its agent has not exchanged clocks with the collector. Check their connection."
        return Check("fail", "unchecked", remedy)
    limit_s, detail = min(_CLOCK_SHARE * duration_s, _CLOCK_LIMIT_S), f"±{bound_s * 1e3:.3g} ms"
    if bound_s <= limit_s:
        return Check("pass", detail)
    remedy = (
        f"This run needs its clock within {limit_s * 1e3:.3g} ms. Give the agent a quieter or"
        " shorter path to the collector."
    )
    return Check("fail", detail, remedy)


def _pace(trace: Trace) -> _Pace:
    """Being asked often proves nothing: only a value that changes shows how often it is new."""
    (series,) = series_of([trace], int(trace.stamps_ns.min()))
    changes = series.at[1:][np.diff(series.values) != 0]
    apart_s = shown_s = None
    if len(changes) >= _CHANGES_NEEDED:
        apart_s = float(np.median(np.diff(changes)))
        explained = apart_s <= 1.5 * series.refresh_s
        apart_s = series.refresh_s if explained else apart_s
        shown_s = series.blur_s if explained else max(series.blur_s, apart_s)
    return _Pace(trace.channel.name, series.blur_s, shown_s, series.refresh_s, apart_s)


def _unproven(pace: _Pace) -> Check:
    remedy = (
        f"{pace.name} has changed too seldom to show how often it refreshes. Put a varying load on"
        " the device for a minute, and check again."
    )
    return Check("unknown", "steady value", remedy)


def _fast(paces: Sequence[_Pace], duration_s: float) -> Check:
    needed_s = duration_s / REFRESHES_NEEDED
    slowest = max(paces, key=lambda pace: pace.least_s)
    if slowest.least_s > 1.02 * needed_s:
        remedy = (
            f"{slowest.name} is too slow for a run of {duration_s:g} s. Run for"
            f" {REFRESHES_NEEDED * slowest.least_s:,.0f} s or more, or read a faster meter or more"
            " often."
        )
        return Check("fail", f"{slowest.least_s:.2g} s", remedy)
    for pace in paces:
        if pace.shown_s is None or pace.shown_s > 1.02 * needed_s:
            return _unproven(pace)
    return Check("pass", f"{max(pace.shown_s or 0 for pace in paces):.2g} s")


def _mlperf_rate(paces: Sequence[_Pace], duration_s: float) -> Check:
    period_s = max(pace.period_s for pace in paces)
    if period_s > _MLPERF_PERIOD_S:
        remedy = "It needs a new reading every second: read more often, or a faster meter."
        return Check("fail", f"every {period_s:.2g} s", remedy)
    if (readings := round(duration_s / period_s)) < _MLPERF_READINGS:
        remedy = f"It needs a new reading every {duration_s / _MLPERF_READINGS:.2g} s for this run."
        return Check("fail", f"{readings} readings", remedy)
    for pace in paces:
        if pace.apart_s is None or pace.apart_s > min(_MLPERF_PERIOD_S, 1.02 * duration_s / 60):
            return _unproven(pace)
    return Check("pass", f"{readings:,} readings")
