"""A report's figures in words, the same in every format."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import added_up, grouped
from joulemesh_collector.model.report import (
    NOTABLE_BYTES_PER_S,
    Dynamics,
    Energy,
    Facility,
    Report,
    Result,
    RunReport,
    Summary,
    Uncertainty,
)
from joulemesh_collector.render import efficiency, scores, units
from joulemesh_proto import nodeset
from joulemesh_proto.channels import UNSTATED

Line = tuple[str, str]
"""A label and what it says."""

_SIDES = {
    "wall": "at the wall",
    "dc": "DC side",
    "mixed": "partly at the wall, partly DC",
    "unknown": "AC or DC not stated",
}
ROLES = {"node": "nodes", "switch": "interconnect", "rack": "rest of the racks"}
PLURALS = {
    **{name: f"{name}s" for name in ("node", "rack", "drive", "module", "baseboard", "platform")},
    "switch": "switches",
    "gpu": "GPUs",
    "cpu": "CPUs",
    "dram": "memory",
    UNSTATED: "parts of unknown extent",
}
TERMS = {
    "meter": "meter accuracy",
    "supply": "power supplies' losses",
    "extrapolation": "load outside the calibrated range",
    "edges": "window edges",
    "frozen": "a meter that stood still",
    "standstill": "energy that a still meter may have missed",
    "declared": "declared figures",
    "disagreement": "meters that disagree",
    "clock": "clocks",
}
_MOST_ALIKE = 3
_NOTABLE_SWING = 0.01
_MOST_FILES = 8


def joules(value: float) -> str:
    return f"{units.si(value, 'J')} ({units.si(value / 3600, 'Wh')})"


def extent(energy: Energy) -> str:
    what = "whole system" if energy.boundary == "system" else "PARTIAL, not the whole system"
    parts = (PLURALS[part] if part == UNSTATED else part for part in energy.includes)
    return f"{what}: {' + '.join(parts)}; {_SIDES[energy.side]}"


def plus_minus(energy: Energy) -> str:
    return units.plus_minus(energy.low_j, energy.total_j, energy.high_j)


def interval(energy: Energy, uncertainty: Uncertainty) -> str:
    largest = uncertainty.terms[0]
    basis = "" if largest.basis == "data" else f", {largest.basis}"
    return (
        f"{units.si(energy.low_j, 'J')} to {units.si(energy.high_j, 'J')}. Largest term:"
        f" {TERMS.get(largest.name, largest.name)}"
        f" ({'+' * largest.upward}{units.percent(largest.half_width_j / energy.total_j)}{basis})."
        f" To shrink it, {uncertainty.remedy}."
    )


def basis(energy: Energy) -> str:
    bases = {
        "measured": energy.measured_j,
        "estimated": energy.estimated_j,
        "declared": energy.declared_j,
    }
    return _shares(bases, energy.total_j)


def barely_measured(run: RunReport) -> bool:
    return any(finding.code == "barely_measured" for finding in run.findings)


def headline(run: RunReport) -> Iterator[Line]:
    """The answer, most important first."""
    energy, figures = run.energy, list(efficiencies(run, [run]))
    if run.tests_storage():
        yield from figures
    if energy is None and barely_measured(run):
        yield "Energy", "unknown: almost none of the run was measured"
    elif energy is None:
        yield "Energy", "unknown: no power meter was read"
    else:
        yield from _energy_lines(run, energy)
    work = [unit for unit in run.work if unit != "bytes" or run.moved_data()]
    if work:
        yield "Work", ", ".join(_work(unit, run.work[unit], run.duration_s) for unit in work)
    if not run.tests_storage():
        yield from figures
    if traffic := network_traffic(run):
        yield "Network", traffic
    if run.facility:
        yield from facility(run.facility, split=bool(energy and energy.is_split))
    if run.mlperf and isinstance(official_j := run.mlperf.get("energy_j"), float):
        yield "MLPerf", f"{units.si(official_j, 'J')} by MLPerf's arithmetic, before scaling"
    yield from _files(run.files)


def _files(lines: Sequence[str]) -> Iterator[Line]:
    for number, line in enumerate(lines[:_MOST_FILES]):
        yield "" if number else "Read", line
    if len(lines) > _MOST_FILES:
        yield "", f"and {len(lines) - _MOST_FILES:,} more; --json has them all"


def answer(report: Report) -> Iterator[Line]:
    """That of its one run, or of all its runs together."""
    if len(report.runs) > 1:
        yield from _summed(report)
        yield from _files(list(dict.fromkeys(line for run in report.runs for line in run.files)))
    else:
        yield from headline(report.runs[0])
        if report.mlperf:
            yield "MLPerf", scores.score(report.mlperf)


def _summed(report: Report) -> Iterator[Line]:
    summary, figures = report.summary, list(efficiencies(report.summary, report.runs))
    storage = any(run.tests_storage() for run in report.runs)
    if storage:
        yield from figures
    if (energy := summary.energy) is not None:
        yield from attributed(energy)
        yield "Mean energy", f"{joules(energy.total_j)}{plus_minus(energy)}, {extent(energy)}"
        yield from _as_metered(energy)
        if energy.own_gpus_j is not None:
            yield "Own GPUs", joules(energy.own_gpus_j)
        if energy.dc_j is not None:
            yield "DC side", joules(energy.dc_j)
        over = f"{len(summary.runs)} run{'s' * (len(summary.runs) != 1)}"
        if summary.method == "olympic":
            over += f" of {len(report.runs)}: the olympic mean drops the fastest and slowest"
        each_j = [r.energy.total_j for r in report.runs if r.energy and r.id in summary.runs]
        if len(each_j) > 1:
            over += f". These {len(each_j)} took {units.si(min(each_j), 'J')}"
            over += f" to {units.si(max(each_j), 'J')}"
        yield "Over", over
        yield "Basis", basis(energy)
    if not storage:
        yield from figures
    if report.mlperf:
        yield "MLPerf", scores.score(report.mlperf)
    for result in report.results:
        yield from _result(result, [run for run in report.runs if run.id in result.summary.runs])


def _result(result: Result, runs: Sequence[RunReport]) -> Iterator[Line]:
    said = f"{result.name}, {len(runs)} run{'s' * (len(runs) != 1)}"
    if energy := result.summary.energy:
        said += f" of {units.si(energy.total_j, 'J')}{plus_minus(energy)}"
    yield "Result", said
    yield from (("", figure.line()) for figure in efficiency.headline(result.summary, runs))
    if result.mlperf:
        yield "", scores.score(result.mlperf)


def network_traffic(run: RunReport) -> str:
    traffic = (each for node in run.devices if node.role == "node" for each in node.traffic.items())
    sent = added_up((key.removesuffix("_tx"), n) for key, n in traffic if key.endswith("_tx"))
    least = NOTABLE_BYTES_PER_S * max(run.duration_s, 10)
    return ", ".join(f"{units.si(n, 'B')} sent over {key}" for key, n in sent.items() if n >= least)


def facility(figures: Facility, *, split: bool = False) -> Iterator[Line]:
    over = f"the {'attributed energy' if split else 'total'}, with no PUE"
    if figures.energy_j is not None:
        over = "the facility's energy"
        overhead = f"at a PUE of {figures.pue or 1:g}"
        if figures.cooling_exceeds_pue:
            overhead = f"and {units.si(figures.cooling_j, 'J')} of cooling"
            if figures.effective_pue:
                overhead += f", which makes a PUE of {figures.effective_pue:.4g}"
        it = units.si(figures.it_j, "J")
        how = f": {it} of IT energy {overhead}"
        if figures.measured_by == "facility":
            how = ", by the facility meter"
        yield "Facility", f"{joules(figures.energy_j)}{how}"
    if figures.measured_pue is not None:
        by = "the facility meter" if figures.measured_by == "facility" else "metered cooling alone"
        pue = _ranged(figures.measured_pue, figures.measured_pue_low, figures.measured_pue_high, "")
        yield "Partial PUE", f"{pue} during this run, from {by}"
    cost = _ranged(figures.cost, figures.cost_low, figures.cost_high, figures.currency or "")
    co2e = _ranged(figures.co2e_kg, figures.co2e_low_kg, figures.co2e_high_kg, "kg")
    for label, said, factors, file in (
        ("Cost", cost, "prices", figures.price_from),
        ("CO2e", co2e, "intensities", figures.carbon_from),
    ):
        if said:
            yield label, f"{said}, of {over}" + f", by {file}" * bool(file)
        elif file:
            yield label, f"unknown: {factors} are missing from {file}"
    if water := _ranged(figures.water_l, figures.water_low_l, figures.water_high_l, "L"):
        yield "Water", f"{water}, of the IT energy"


def _ranged(value: float | None, low: float | None, high: float | None, unit: str) -> str:
    if value is None:
        return ""
    said = f"{units.number(value)} {unit}".strip()
    if low is None or high is None:
        return said
    return f"{said} (95%: {units.number(low)} to {units.number(high)})"


def attributed(energy: Energy | None) -> Iterator[Line]:
    if energy and energy.is_split and (own_j := energy.attributed_j) is not None:
        reach = units.plus_minus(energy.attributed_low_j, own_j, energy.attributed_high_j)
        said = f"{joules(own_j)}{reach}: the run's part of what it shares, by convention"
        yield "Attributed", said


def _energy_lines(run: RunReport, energy: Energy) -> Iterator[Line]:
    yield from attributed(energy)
    if energy.own_gpus_j is not None:
        own = dict.fromkeys(p.name for device in run.devices for p in device.parts if p.own)
        mean = units.si(energy.own_gpus_j / run.duration_s, "W")
        yield "Own GPUs", f"{joules(energy.own_gpus_j)}, {mean} mean: {', '.join(own)}"
    yield "Energy", f"{joules(energy.total_j)}{plus_minus(energy)}, {extent(energy)}"
    if energy.uncertainty and energy.uncertainty.terms:
        yield "95% interval", interval(energy, energy.uncertainty)
    yield from _as_metered(energy)
    low_j, dynamic_j, high_j = energy.dynamic_low_j, energy.dynamic_j, energy.dynamic_high_j
    if low_j is not None and dynamic_j is not None and high_j is not None:
        down, up = (units.si(reach, "J", 2) for reach in (dynamic_j - low_j, high_j - dynamic_j))
        reach = f"± {up}" if down == up else f"+{up}/-{down}"
        idle = units.si(energy.idle_power_w, "W")
        yield "Above idle", f"{units.si(dynamic_j, 'J')} {reach}, over an idle {idle}"
    if run.true_energy_j is not None:
        error = energy.total_j / run.true_energy_j - 1
        yield "True energy", f"{joules(run.true_energy_j)}; the measurement is off by {error:+.3%}"
    if energy.dc_j is not None:
        yield "DC side", joules(energy.dc_j)
    yield "Basis", basis(energy)
    if len(energy.by_role_j) > 1:
        roles = {ROLES.get(role, role): amount for role, amount in energy.by_role_j.items()}
        yield "By role", _shares(roles, energy.total_j)
    if parts := part_shares(run):
        yield "By part", _shares(parts, energy.total_j)
    yield "Power", f"{units.si(run.mean_power_w, 'W')} mean, {units.si(run.peak_power_w, 'W')} peak"
    if run.dynamics and run.dynamics.peak_to_peak_w > _NOTABLE_SWING * (run.mean_power_w or 0):
        yield from _dynamics(run.dynamics)


def _dynamics(found: Dynamics) -> Iterator[Line]:
    least = "at least " * found.lower_bounds
    swing = f"{least}{units.si(found.peak_to_peak_w, 'W')} peak to peak"
    if found.period_s:
        swing += f", with a main period of {units.number(found.period_s)} s"
    yield "Swing", f"{swing}, as seen every {float(f'{found.resolution_s:.3g}'):g} s"
    rises = [(ramp.rise_w, ramp.within_s) for ramp in found.ramps]
    falls = [(ramp.fall_w, ramp.within_s) for ramp in found.ramps]
    for label, changes in (("Rise", rises), ("Fall", falls)) if found.ramps else ():
        yield label, least + ", ".join(f"{units.si(w, 'W')} in {s} s" for w, s in changes)


def _as_metered(energy: Energy) -> Iterator[Line]:
    if energy.metered_j:
        change = energy.total_j / energy.metered_j - 1
        yield "As metered", f"{joules(energy.metered_j)}; calibration corrects it by {change:+.1%}"


def part_shares(run: RunReport) -> dict[str, float]:
    """The outermost parts by boundary, and what else the devices that have any drew."""
    shares: dict[str, float] = defaultdict(float)
    other_j = 0.0
    for device in run.devices:
        outermost = [part for part in device.parts if part.within is None]
        for part in outermost:
            shares[part.boundary] += device.share * part.energy_j
        if outermost and device.energy_j:
            other_j += device.energy_j - device.share * sum(part.energy_j for part in outermost)
    if other_j > 1e-6 * sum(shares.values()):
        shares["other"] = other_j
    return dict(shares) if len(shares) > 1 else {}


def _shares(amounts: dict[str, float], total: float) -> str:
    return ", ".join(
        f"{name} {units.si(amount, 'J')} ({amount / total:.1%})"
        for name, amount in amounts.items()
        if amount > 1e-9 * total
    )


def _work(unit: str, amount: float, duration_s: float) -> str:
    if unit != "bytes":
        return f"{units.count(amount)} {unit.replace('_', ' ')}"
    rate = f" at {units.si(amount / duration_s, 'B/s')}" if duration_s else ""
    return units.si(amount, "B") + rate


def efficiencies(of: RunReport | Summary, runs: Sequence[RunReport]) -> Iterator[Line]:
    for number, figure in enumerate(efficiency.worded(of, runs)):
        yield "" if number else "Efficiency", figure.line()


def condensed(findings: Sequence[tuple[str, Finding]]) -> Iterator[tuple[Finding, str]]:
    """Findings, each with its run's name, as a few of each code; the last one tells of the rest."""
    alike = grouped(findings, lambda pair: (pair[1].severity, pair[1].code))
    for group in sorted(alike.values(), key=lambda group: group[0][1].rank()):
        shown = group if len(group) <= _MOST_ALIKE else group[:1]
        for run, finding in shown:
            message = f"{run}: {finding.message}" if run else finding.message
            if len(shown) < len(group):
                devices = nodeset.fold(f.device for _, f in group[1:] if f.device)
                where = f", on {devices}" if devices else ""
                message += f" ({len(group) - 1} more like it{where}; --json has them all.)"
            yield finding, message
