"""The report as one CSV table, with a row for each run, phase and device."""

from collections.abc import Iterator

import msgspec

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.report import DeviceReport, PhaseReport, Report, RunReport, Summary
from joulemesh_collector.render.markup import Record, codes, csv_table

_JOULES = ("low_j", "high_j", "measured_j", "estimated_j", "declared_j", "dc_j")
_COLUMNS = (
    *("level", "run", "run_id", "name", "simulated", "complete", "boundary", "includes", "side"),
    *("start", "duration_s", "energy_j", *_JOULES, "own_gpus_j", "dynamic_j"),
    *("mean_power_w", "peak_power_w", "role", "counted", "share", "coverage"),
    *("clock_offset_s", "clock_bound_s", "errors", "warnings", "metered_j", "attributed_j"),
)


def spreadsheet(report: Report) -> str:
    rows = [row for run in report.runs for row in _run_rows(run)]
    if len(report.runs) > 1:
        rows.append(_summary_row(report))
    return csv_table(rows, _COLUMNS)


def _run_rows(run: RunReport) -> Iterator[Record]:
    about: Record = {"run": run.name, "run_id": run.id, **_fields(run, "simulated", "complete")}
    about |= {f"label.{key}": value for key, value in run.labels.items()}
    row: Record = {"level": "run", **about, "start": run.start, **_span(run), **codes(run.findings)}
    facility = msgspec.structs.asdict(run.facility) if run.facility else {}
    yield row | {f"facility.{key}": value for key, value in facility.items()}
    for phase in run.phases:
        yield {"level": "phase", **about, "start": phase.windows[0][0], **_span(phase)}
    findings = grouped(run.findings, lambda finding: finding.device)
    for device in run.devices:
        yield {"level": "device", **about, **_device(device), **codes(findings[device.name])}


def _summary_row(report: Report) -> Record:
    summary = report.summary
    kept = [run for run in report.runs if run.id in summary.runs]
    return {
        "level": "summary",
        "name": summary.method,
        "simulated": any(run.simulated for run in kept),
        "complete": all(run.complete for run in kept),
        **_figures(summary),
        **codes([*report.findings, *(finding for run in kept for finding in run.findings)]),
    }


def _span(of: RunReport | PhaseReport) -> Record:
    work = {f"work.{unit}": amount for unit, amount in of.work.items()}
    return {**_fields(of, "name", "mean_power_w", "peak_power_w"), **work, **_figures(of)}


def _figures(of: RunReport | PhaseReport | Summary) -> Record:
    row: Record = {"duration_s": of.duration_s}
    if energy := of.energy:
        row |= {"energy_j": energy.total_j, "includes": " + ".join(energy.includes)}
        row |= _fields(energy, *_JOULES, "metered_j", "own_gpus_j", "dynamic_j", "boundary", "side")
        row["attributed_j"] = energy.attributed_j
    return row | {f"efficiency.{key}": value for key, value in of.efficiency.items()}


def _device(device: DeviceReport) -> Record:
    about = "name", "role", "boundary", "counted", "share", "coverage"
    figures = "clock_offset_s", "clock_bound_s", "energy_j", "metered_j", "mean_power_w"
    return _fields(device, *about, *figures, *_JOULES)


def _fields(of: object, *names: str) -> Record:
    return {name: getattr(of, name) for name in names}
