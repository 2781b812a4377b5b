"""A report's tables, the same in every format."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from joulemesh_collector.model.comparison import NOTABLY_ESTIMATED
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import DeviceReport, Report, RunReport
from joulemesh_collector.render import efficiency, units

MOST_DEVICES = 24


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1
    """So many columns hold words, and the others figures."""

    def filled(self, *spare: str) -> "Table":
        """Without the columns that no row has anything in: any but the first, or those named."""
        shown = [
            n
            for n, name in enumerate(self.header)
            if (name not in spare if spare else n == 0)
            or any(row[n] not in ("", units.UNKNOWN) for row in self.rows)
        ]
        header, *rows = (tuple(row[n] for n in shown) for row in [self.header, *self.rows])
        return Table(header, rows, sum(n < self.left for n in shown))


def labels(runs: Sequence[RunReport]) -> list[str]:
    """The name of each, and the id too where names repeat."""
    uses = Counter(run.name for run in runs)
    return [run.name if uses[run.name] == 1 else f"{run.name} {run.id}" for run in runs]


def findings(report: Report) -> list[tuple[str, Finding]]:
    """Each with its run's label, where there are several runs."""
    named = zip(labels(report.runs) if len(report.runs) > 1 else [""], report.runs, strict=False)
    of_runs = [(label, each) for label, run in named for each in run.findings]
    return of_runs + [("", finding) for finding in report.findings]


def flags(run: RunReport) -> str:
    return " ".join(["SIMULATED"] * run.simulated + ["INCOMPLETE"] * (not run.complete))


def phases(run: RunReport) -> Table:
    whole = run.energy and run.energy.boundary == "system"
    rows = [
        (
            phase.name,
            units.duration(phase.duration_s),
            units.si(phase.energy.total_j if phase.energy else None, "J")
            + " (partial)" * bool(whole and phase.energy and phase.energy.boundary == "partial"),
            units.si(phase.mean_power_w, "W"),
            efficiency.brief(phase, [run]) if run.tests_storage() else "",
        )
        for phase in run.phases
    ]
    return Table(("Phase", "Time", "Energy", "Mean power", "Efficiency"), rows).filled("Efficiency")


def models(run: RunReport) -> Table | None:
    """None where it would add nothing to the run's own figures."""
    if len(run.models) < 2 and not any(each.energy_j for each in run.models):
        return None
    rows = [
        (
            each.name,
            f"{len(each.gpus):,}" if each.energy_j is not None else units.UNKNOWN,
            units.si(each.energy_j, "J"),
            f"{each.work['output_tokens']:,.0f}" if "output_tokens" in each.work else units.UNKNOWN,
            units.si(each.efficiency.get("joules_per_output_token"), "J"),
            units.si(each.efficiency.get("joules_per_token"), "J"),
        )
        for each in run.models
    ]
    header = "Model", "GPUs", "Their energy", "Output tokens", "Per output token", "Per token"
    return Table(header, rows)


def notable_devices(devices: Sequence[DeviceReport]) -> Sequence[DeviceReport]:
    """Of too many, those that are no nodes and then the least measured."""
    if len(devices) <= MOST_DEVICES:
        return devices
    return sorted(devices, key=lambda each: (each.role == "node", each.coverage))[:MOST_DEVICES]


def devices(shown: Sequence[DeviceReport]) -> Table:
    header = "Device", "Role", "Boundary", "Energy", "Mean power", "Measured", "Clock offset"
    rows = [
        (
            device.name,
            _role(device),
            device.boundary or units.UNKNOWN,
            units.si(device.energy_j, "J"),
            units.si(device.mean_power_w, "W"),
            "declared" if device.declared_j else f"{device.coverage:.1%}",
            units.offset(device.clock_offset_s, device.clock_bound_s),
        )
        for device in shown
    ]
    return Table(header, rows, left=3)


def _role(device: DeviceReport) -> str:
    share = "" if device.share == 1 else f" x {device.share:.3g}"
    inside = f" in {device.within}" if device.within and not device.counted else ""
    return f"{device.role}{share}{inside}"


def runs(report: Report) -> Table:
    joules = "Attributed", "DC side", "MLPerf's"
    header = "Run", "Note", "Time", "Energy", *joules, "Mean power", "Measured", "Efficiency"
    named = zip(report.runs, labels(report.runs), strict=True)
    rows = [_run_row(report, run, label) for run, label in named]
    return Table(header, rows, left=2).filled(*joules, "Efficiency")


def _run_row(report: Report, run: RunReport, label: str) -> tuple[str, ...]:
    kept, training = run.id in report.summary.runs, (report.mlperf or {}).get("suite") == "training"
    energy, official_j = run.energy, (run.mlperf or {}).get("energy_j")
    partial = energy is not None and energy.boundary == "partial"
    guessed = energy is not None and energy.estimated_j >= NOTABLY_ESTIMATED * energy.total_j > 0
    notes = [flags(run), "PARTIAL" * partial, "ESTIMATED" * guessed, "dropped" * (not kept)]
    return (
        label,
        " ".join(filter(None, notes)),
        units.duration(run.duration_s),
        units.si(energy.total_j if energy else None, "J"),
        units.si(energy.attributed_j if energy and energy.is_split else None, "J"),
        units.si(energy.dc_j if energy else None, "J"),
        units.si(official_j if isinstance(official_j, float) else None, "J"),
        units.si(run.mean_power_w, "W"),
        f"{energy.measured_j / energy.total_j:.1%}" if energy and energy.total_j else units.UNKNOWN,
        efficiency.brief(run, [run]) if energy and not training else units.UNKNOWN,
    )
