"""Recordings in, the report out."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse

from msgspec import UNSET

from joulemesh_collector.analysis import rules
from joulemesh_collector.analysis.accounting import gpus, nesting, pods
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.totals import system_energy
from joulemesh_collector.analysis.mlperf import suites
from joulemesh_collector.analysis.quality import coverage, health, log_checks
from joulemesh_collector.analysis.report import attributed, devices, efficiency
from joulemesh_collector.analysis.report.accumulate import PhaseTally, Tally
from joulemesh_collector.analysis.report.dynamics import dynamics
from joulemesh_collector.analysis.report.facility import apply_factors, site_load
from joulemesh_collector.analysis.report.summary import summarize, summarize_results
from joulemesh_collector.analysis.rules.evidence import Evidence
from joulemesh_collector.analysis.uncertainty import intervals
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import PhaseReport, Report, RunReport
from joulemesh_collector.model.run import IDLE, PERFORMANCE, Phase, Run, iso_time
from joulemesh_collector.model.trace import Recording


def build_report(
    recordings: Iterable[Recording], rule_sets: Sequence[str] = (), *, timeline: bool = False
) -> Report:
    """Takes one recording at a time, so that only one run's traces need be in memory."""
    reported = ((each.run, report_run(each, rule_sets, timeline=timeline)) for each in recordings)
    return report_of(reported, rule_sets)


def report_of(reported: Iterable[tuple[Run, RunReport]], rule_sets: Sequence[str]) -> Report:
    runs, reports = [], []
    for run, report in reported:
        runs.append(run)
        reports.append(report)
        report.site_load = UNSET
    summary, summary_findings = summarize(runs, reports)
    results, score_findings = summarize_results(runs, reports)
    score, score_findings = (None, score_findings) if results else suites.score(runs)
    findings = ([] if results else summary_findings) + score_findings
    return Report(
        runs=reports,
        summary=summary,
        mlperf=score,
        results=results,
        findings=findings,
        rules=rules.audit_set(runs, reports, rule_sets),
    )


def report_run(
    recording: Recording, rule_sets: Sequence[str] = (), *, timeline: bool = False
) -> RunReport:
    tally = Tally(recording, devices.readings_of(recording), rule_sets, timeline=timeline)
    return report_tally(recording, tally)


def report_tally(recording: Recording, tally: Tally) -> RunReport:
    """The tally has all of the run's devices, so the recording needs no traces."""
    run, members = recording.run, recording.run.members()
    accounts = {name: [each.accounts[m] for m in members] for name, each in tally.phases.items()}
    phases = {name: _phase(recording, each, accounts[name]) for name, each in tally.phases.items()}
    efficiency.set_directions_apart(run, phases)
    headline, counted, sums = phases[PERFORMANCE], accounts[PERFORMANCE], tally.phases[PERFORMANCE]
    timed, seen, remarks = sums.spans, sums.seen, [tally.remarks[name] for name in members]
    idle_findings = _add_baseline(phases)
    has_own_gpus = headline.energy and headline.energy.own_gpus_j is not None
    report = RunReport(
        id=run.id,
        name=run.name,
        labels=run.labels,
        benchmark=run.facts.benchmark_name,
        system_name=run.facts.submitted.system if run.facts.submitted else None,
        params=run.facts.benchmark.params if run.facts.benchmark else {},
        start=headline.windows[0][0],
        end=headline.windows[-1][1],
        duration_s=headline.duration_s,
        simulated=tally.simulated,
        complete=recording.complete,
        exit_status=run.facts.exit_status,
        energy=headline.energy,
        mean_power_w=headline.mean_power_w,
        peak_power_w=headline.peak_power_w,
        work=headline.work,
        efficiency=headline.efficiency,
        efficiency_detail=headline.efficiency_detail,
        mlperf=suites.of(run).run_figures(run),
        devices=[seen.without_guess(tally.devices[name]) for name in members],
        phases=list(phases.values()),
        models=tally.models.reports() if headline.energy else [],
        files=list(run.facts.files),
    )
    findings = [
        *recording.findings,
        *run.facts.findings,
        *([seen.finding()] if seen.too_little else ()),
        *coverage.of_run(counted, timed),
        *filterfalse(seen.quotes_guess, (finding for each in remarks for finding in each.coverage)),
        *(finding for each in counted for finding in each.device.faults),
        *(finding for each in counted for finding in each.findings),
        *(finding for each in remarks for finding in each.health if headline.energy),
        *(health.outliers(counted) if headline.energy else ()),
        *idle_findings,
        *(log_checks.left_out(run, counted) if headline.energy else ()),
        *log_checks.page_cache(run, report.phases),
        *(finding for each in remarks for finding in each.nesting),
        *nesting.of_run(run),
        *(finding for _, finding in nesting.of_shared_supplies(counted)),
        *gpus.of_run(counted, run.gpus),
        *(sums.work.findings(run.performance.work) if has_own_gpus else ()),
        *(tally.models.findings(run.performance.work) if headline.energy else ()),
        *pods.of_run(run, counted, timed),
        *(finding for each in remarks for finding in each.gpus),
        *suites.of(run).explain(run, report),
    ]
    if tally.simulated:
        findings.append(Finding("simulated", "info", "Readings of this run are simulated."))
    report.findings = sorted(findings, key=Finding.rank)
    if headline.energy:
        report.dynamics = dynamics(sums.peak, timed, headline.energy)
        doubts, joules = sums.device_budgets, sums.peak.joules()
        report.site_load = site_load(
            counted, doubts, sums.own_parts, headline.energy, tally.edges_ns, joules
        )
    apply_factors(report, run.system)
    as_metered = [each.as_metered() for each in counted]
    report.rules = rules.audit_run(
        Evidence(run, report, as_metered, timed, tally.paces), tally.rule_sets
    )
    if tally.plotter:
        peaks = {name: tally.phases[name].peak for name, each in phases.items() if each.energy}
        report.timeline = tally.plotter.timeline(peaks)
    return report


def _add_baseline(phases: dict[str, PhaseReport]) -> list[Finding]:
    idle = phases.get(IDLE)
    for phase in phases.values():
        if idle is None or phase is idle or phase.energy is None:
            continue
        extent = phase.energy.boundary, set(phase.energy.includes)
        if idle.energy and (idle.energy.boundary, set(idle.energy.includes)) == extent:
            intervals.add_baseline(phase.energy, phase.duration_s, idle.energy, idle.duration_s)
        elif phase.name == PERFORMANCE:
            message = (
                "The idle phase was not metered as the run was, so there is no dynamic energy."
            )
            return [Finding("idle_unmetered", "warning", message)]
    return []


def _work(counted: Mapping[str, float], phase: Phase) -> dict[str, float]:
    """What is stated or marked goes before what was counted."""
    seen = {unit: amount for unit, amount in counted.items() if amount or unit != "bytes"}
    return efficiency.with_token_total(seen | phase.work)


def _phase(recording: Recording, tally: PhaseTally, accounts: Sequence[Account]) -> PhaseReport:
    run, shift_ns, phase = recording.run, recording.wall_shift_ns, tally.phase
    energy = (
        system_energy(accounts, run.gpus) if tally.metered and not tally.seen.too_little else None
    )
    counted = tally.work.counted()
    report = PhaseReport(
        name=phase.name,
        windows=[
            (iso_time(start + shift_ns), iso_time(end + shift_ns)) for start, end in phase.windows
        ],
        duration_s=phase.duration_s,
        energy=energy,
        work=_work(counted, phase),
        device_bytes=counted.get("bytes"),
        provisioned_w=efficiency.provisioned_w(accounts),
    )
    moved = efficiency.transfers(run, report)
    figures = list(efficiency.provisioned(report, moved))
    if energy is not None:
        if any(log_checks.left_out(run, accounts)):
            energy.boundary = "partial"
        ssds = run.system.ssds or sum(each.device.spec.ssds or 0 for each in accounts)
        if energy.own_gpus_j is not None:
            report.own_gpus_work = _work(tally.work.of_own_gpus(), phase)
        budgets = tally.budgets
        figures[:0] = efficiency.measured(report, moved, energy, ssds, budgets)
        energy.low_j, energy.high_j = budgets["total_j"].interval(energy.total_j)
        energy.part_uncertainty = {k: each.describe() for k, each in budgets.items() if each.groups}
        energy.uncertainty = energy.part_uncertainty.pop("total_j", budgets["total_j"].describe())
        tally.own_parts = attributed.attribute(energy, tally.split)
        report.window_energy_j = tally.window_j.tolist() if tally.spans[1:] else [energy.total_j]
        report.mean_power_w = energy.total_j / phase.duration_s
        report.peak_power_w = float(tally.peak.samples()[1].max(initial=report.mean_power_w))
    report.efficiency = {key: value for key, value, _ in figures}
    report.efficiency_detail = {key: detail for key, _, detail in figures}
    return report
