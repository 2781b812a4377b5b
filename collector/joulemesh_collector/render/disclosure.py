"""The meters and the method behind one run's MLPerf Training power logs, in Markdown."""

from collections.abc import Iterable, Sequence

from joulemesh_collector.model.export import ExportedDevice, Submitted
from joulemesh_collector.model.report import RunReport
from joulemesh_collector.render.markup import (
    markdown_list,
    markdown_table,
    markdown_text,
    with_code,
)
from joulemesh_collector.render.units import UNKNOWN, number, percent, si
from joulemesh_proto import __version__, nodeset

_METER_COLUMNS = "Device, Boundary, Meter, New reading every, Readings, Accuracy, Clock bound"
_LOG_COLUMNS = (
    "Device, Log, Value every, Coverage, Longest gap, Share, Conversion, Energy, Estimated"
)
_METHOD = """\
- The values in a node's log are computed, and are not the meter's raw readings. Each is the mean
  power since the line before, from the curve that joulemesh integrates: feeds are added up, energy
  counters become power, and the run's share is applied.
- The values are evenly spread from `run_start` to `run_stop`, on the result log's clock. A log has
  no more of them than its meter's own pace gives in that time, rounded up. They are joules per
  second of that clock, so its drift does not change the energy.
- Gaps are filled from the device's other meters or from the readings around them, and a silent feed
  from the other feeds. A value that touches a gap has `"basis": "estimated"` in its metadata.
- A switch's log gives its mean power as `interconnect_power_est`, also where it was measured, since
  MLPerf's arithmetic counts a switch's readings as 0 J.
- Values are as metered. `conversion_eff`, where it is stated, takes them to the DC side.
- An accuracy is `assumed` unless the maker or the system description `stated` it, or it was
  `calibrated` against another meter. The clock bound is how far readings may be misplaced in time."""


def disclosure(submitted: Submitted, report: RunReport) -> str:
    devices = submitted.devices
    blocks = [
        f"# Power measurement of {markdown_text(submitted.log)}",
        f"Written by joulemesh {__version__}. This is not an official or verified MLPerf result.",
    ]
    if submitted.forced:
        reasons = markdown_text("; ".join(submitted.forced))
        blocks.append(f"**This export was forced. The run is not fit to submit: {reasons}.**")
    blocks += [
        markdown_list(_summary(submitted, report)),
        "## Meters",
        markdown_table(_METER_COLUMNS.split(", "), map(_meter_row, devices)),
        "## Logs",
        markdown_table(_LOG_COLUMNS.split(", "), map(_log_row, devices)),
        "## Method",
        _METHOD,
    ]
    remarks = [
        *submitted.notes,
        *(f"{d.name} holds {nodeset.fold(d.holds)}." for d in devices if d.holds),
        *(
            f"{each.code} ({', '.join(filter(None, [each.severity, each.device]))}): {each.message}"
            for each in report.findings
            if each.severity != "info"
        ),
    ]
    if remarks:
        blocks += ["## Remarks", markdown_list(remarks)]
    return with_code("\n\n".join(blocks) + "\n", submitted, report)


def _summary(submitted: Submitted, report: RunReport) -> Iterable[str]:
    yield f"Run: {report.name} ({report.id}), logged in {submitted.original_log}"
    yield f"SHA-256 of {submitted.log}: {submitted.log_sha256}"
    yield f"Window: {submitted.start} to {submitted.end}, {submitted.duration_s:,.3f} s"
    yield f"The result log's clock minus the collector's: {submitted.log_clock_offset_s:+.4f} s"
    yield f"Energy of these logs by MLPerf's arithmetic, before scaling: {submitted.energy_j:,.1f} J"
    if submitted.left_out_j:
        yield f"Storage and cooling, which these logs leave out: {submitted.left_out_j:,.1f} J"
    if (energy := report.energy) and energy.low_j is not None and energy.high_j is not None:
        how = "as metered"
        if energy.metered_j is not None:
            yield f"All devices as metered, before any conversion: {energy.metered_j:,.1f} J"
            how = "with their calibrations, which these logs leave out"
        yield (
            f"All devices {how}, before any conversion: {energy.total_j:,.1f} J"
            f" (95% interval {energy.low_j:,.1f} to {energy.high_j:,.1f} J)"
        )


def _meter_row(device: ExportedDevice) -> Sequence[str]:
    return (
        f"{device.name} ({device.role})",
        device.boundary or UNKNOWN,
        "; ".join(device.meters) or "none: a declared rating",
        si(device.refresh_s, "s", 3),
        f"{device.readings:,}",
        f"{percent(device.accuracy)} ({device.accuracy_basis})" if device.accuracy else UNKNOWN,
        "unknown" if device.clock_bound_s is None else si(device.clock_bound_s, "s", 2),
    )


def _log_row(device: ExportedDevice) -> Sequence[str]:
    return (
        device.name,
        device.file or "left out",
        si(device.step_s, "s", 3),
        # Rounded down, so that only a run with no gap shows 100%.
        f"{int(device.coverage * 1000 + 1e-6) / 10:g}%",
        si(device.longest_gap_s, "s", 3) if device.longest_gap_s else "none",
        number(device.share),
        f"{device.conversion_eff:g}" if device.conversion_eff else UNKNOWN,
        f"{device.energy_j:,.1f} J",
        f"{device.estimated_j:,.1f} J",
    )
