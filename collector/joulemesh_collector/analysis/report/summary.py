"""Figures over repeated runs, aggregated as their suite does."""

import posixpath
from collections.abc import Sequence, Sized
from statistics import fmean
from typing import TypeVar

import msgspec

from joulemesh_collector.analysis.mlperf import suites
from joulemesh_collector.analysis.report.efficiency import DIRECTED
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.report import Energy, Result, RunReport, Summary
from joulemesh_collector.model.run import Run

_Figures = TypeVar("_Figures", bound=msgspec.Struct)
_MOST_APART, _MOST_APART_OF_ONE_NAME = 1.1, 1.25
"""Of repeats, the largest over the smallest. A common name is itself a sign that they are."""


def summarize(runs: Sequence[Run], reports: Sequence[RunReport]) -> tuple[Summary, list[Finding]]:
    method = "mean"
    if kept := suites.of(runs[0]).kept(runs):
        ids = {run.id for run in kept}
        method = suites.of(runs[0]).method
        reports = [report for report in reports if report.id in ids]
    summary = Summary(
        method=method,
        runs=[report.id for report in reports],
        duration_s=fmean(report.duration_s for report in reports),
    )
    energies = [report.energy for report in reports if report.energy is not None]
    if len(energies) < len(reports):
        unlike = ["whether their energy is known"]
    else:
        unlike = _differences(runs, reports, energies)
    results = {run.facts.result for run in runs}
    if unlike == ["benchmark"] and len(results) == 1 and None not in results:
        # One result's writes and reads are separate runs, and only their own figures have a mean.
        keys = [key for report in reports for key in report.efficiency if DIRECTED.fullmatch(key)]
        _add_efficiency(summary, reports, keys)
        return summary, []
    if unlike:
        message = (
            f"The runs are no repeats of one job, so they have no mean: they differ in"
            f" {' and '.join(unlike)}. `joulemesh compare` sets them against each other."
        )
        return summary, [Finding("no_summary", "info", message)] if energies else []
    summary.energy = _mean_energy(energies)
    _add_efficiency(summary, reports, list(common_means([each.efficiency for each in reports])))
    return summary, []


def summarize_results(
    runs: Sequence[Run], reports: Sequence[RunReport]
) -> tuple[list[Result], list[Finding]]:
    """Each result's own mean and score, if the runs belong to several."""
    groups = grouped(range(len(runs)), lambda index: runs[index].facts.result)
    results: list[Result] = []
    findings: list[Finding] = []
    for label, indices in groups.items() if len(groups) > 1 and None not in groups else ():
        own = [runs[index] for index in indices]
        name = posixpath.commonpath([run.name.lstrip("/") for run in own]) or str(label)
        summary, of_summary = summarize(own, [reports[index] for index in indices])
        score, of_score = suites.score(own)
        results.append(Result(name=name, summary=summary, mlperf=score))
        findings += [
            msgspec.structs.replace(each, message=f"{name}: {each.message}")
            for each in (*of_summary, *of_score)
        ]
    return results, findings


def _add_efficiency(summary: Summary, reports: Sequence[RunReport], keys: Sequence[str]) -> None:
    for key in keys:
        having = [report for report in reports if key in report.efficiency]
        summary.efficiency[key] = fmean(report.efficiency[key] for report in having)
        summary.efficiency_detail[key] = _mean([report.efficiency_detail[key] for report in having])


def _differences(
    runs: Sequence[Run], reports: Sequence[RunReport], energies: Sequence[Energy]
) -> list[str]:
    kinds: dict[str, Sized] = {
        "benchmark": {run.facts.result_set for run in runs},
        "boundary": {(energy.boundary, frozenset(energy.includes)) for energy in energies},
        "being simulated": {report.simulated for report in reports},
    }
    unlike = [name for name, values in kinds.items() if len(values) > 1]
    # A suite's own rules say what its repeats are, however far apart they come out.
    if unlike or runs[0].facts.suite_name in suites.WITH_REPEATS:
        return unlike
    one_name = len({report.name for report in reports}) == 1
    moved = any(report.moved_data() for report in reports)
    units = {unit for report in reports for unit in report.work if unit != "bytes" or moved}
    amounts = {unit: [report.work.get(unit, 0.0) for report in reports] for unit in sorted(units)}
    amounts["duration"] = [report.duration_s for report in reports]
    if not one_name:
        amounts["power"] = [report.mean_power_w or 0.0 for report in reports]
    most = _MOST_APART_OF_ONE_NAME if one_name else _MOST_APART
    unlike = [name for name, values in amounts.items() if max(values) > most * min(values)]
    if len({sum(device.role == "node" for device in each.devices) for each in reports}) > 1:
        unlike.append("their number of nodes")
    return unlike


def _mean(entries: Sequence[_Figures]) -> _Figures:
    """Of each number that all have. The rest is the first's.

    An interval's ends are averaged too: its largest terms are the same in every run.
    """
    means: dict[str, float | None] = {}
    for field, first in msgspec.structs.asdict(entries[0]).items():
        if isinstance(first, float | int):
            values = [getattr(entry, field) for entry in entries]
            means[field] = None if None in values else fmean(values)
    return msgspec.structs.replace(entries[0], **means)


def _mean_energy(energies: list[Energy]) -> Energy:
    sides = {energy.side for energy in energies}
    return msgspec.structs.replace(
        _mean(energies),
        uncertainty=energies[0].uncertainty if len(energies) == 1 else None,
        part_uncertainty=energies[0].part_uncertainty if len(energies) == 1 else {},
        side=sides.pop() if len(sides) == 1 else "mixed",
        by_role_j=common_means([energy.by_role_j for energy in energies]),
        by_part_j=common_means([energy.by_part_j for energy in energies]),
    )


def common_means(tables: list[dict[str, float]]) -> dict[str, float]:
    common = [key for key in tables[0] if all(key in table for table in tables)]
    return {key: fmean(table[key] for table in tables) for key in common}
