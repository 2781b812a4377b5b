"""What stands against holding groups of runs against each other, and what to keep in mind."""

from collections.abc import Iterator, Sequence, Sized

from joulemesh_collector.analysis.compare.metric import Metric, shares_gpus
from joulemesh_collector.analysis.report.summary import common_means
from joulemesh_collector.model.comparison import SPOILING, TOTAL, Repeat
from joulemesh_collector.model.finding import FAILED, Finding
from joulemesh_collector.model.report import RunReport
from joulemesh_proto.channels import ROLES

_SAME_WORK = 0.01
_MISSED = "mlperf_not_converged"


def work_of(run: RunReport) -> dict[str, float]:
    """Without the bytes that were only counted: any machine moves some in the background."""
    counted = [phase.device_bytes for phase in run.phases]
    return {unit: n for unit, n in run.work.items() if n and (unit != "bytes" or n not in counted)}


def fault(run: RunReport) -> str | None:
    """Why a sweep leaves it out."""
    spoiling = (f for f in run.findings if f.code in (*SPOILING, _MISSED) or _invalidates(f))
    if spoiled := next(spoiling, None):
        return f"The run {run.id}: {spoiled.message}"
    return None if run.complete else f"The run {run.id} is open, or readings are outstanding."


def _invalidates(finding: Finding) -> bool:
    """A few failed requests are only a warning."""
    return (finding.code, finding.severity) == ("benchmark_failed", "error")


def mean_work(repeats: Sequence[Repeat]) -> dict[str, float]:
    return common_means([work_of(each.run) for each in repeats])


def work_mismatch(a: Sequence[Repeat], b: Sequence[Repeat], metric: Metric) -> float:
    """The most that the amounts differ by in any unit, where they are meant to be equal."""
    if metric.per or _to_target([*a, *b]):
        return 0.0
    first, second = mean_work(a), mean_work(b)
    return max((_apart(first[unit], second[unit]) for unit in first if unit in second), default=0.0)


def of_group(label: str, repeats: Sequence[Repeat], metric: Metric) -> Iterator[Finding]:
    """Its runs have the metric. An error stands against every comparison with this group."""
    runs = [each.run for each in repeats]
    if short := [run for run in runs if not run.complete]:
        message = (
            f"{label}: {names(short)} is incomplete: still open, or readings are outstanding."
            " Compare when they are in, or leave it out."
        )
        yield Finding("incomplete_run", "error", message)
    if failed := _having(runs, FAILED):
        # Work that is left in such a run was counted as it was done.
        advice = (
            "Its work so far counts." if metric.per else "Leave it out, or compare `--per UNIT`."
        )
        message = f"{label}: {names(failed)} failed or was interrupted. {advice}"
        yield Finding(FAILED, "warning" if metric.per else "error", message)
    if failed := [run for run in runs if any(map(_invalidates, run.findings))]:
        message = f"{label}: {names(failed)} failed by its benchmark's own log; leave it out."
        yield Finding(FAILED, "error", message)
    if failed := _having(runs, _MISSED):
        message = f"{label}: {names(failed)} did not reach its quality target; leave it out."
        yield Finding("different_work", "error", message)
    if unlike := _unlike(repeats, metric):
        message = f"{label}: its runs are no repeats, since they differ in {unlike}."
        yield Finding("not_repeats", "error", message)
    if codes := sorted({f.code for run in runs for f in run.findings if f.severity == "error"}):
        message = f"{label}: its own report has errors ({', '.join(codes)}). Read those first."
        yield Finding("run_errors", "warning", message)
    if any(map(shares_gpus, runs)):
        message = (
            f"{label}: the energy includes GPUs that are not the run's own. `--metric own_gpus_j`,"
            " or an efficiency that begins with `own_gpus_`, leaves them out."
        )
        yield Finding("foreign_gpus", "warning", message)


def of_meters(
    both: str, runs: Sequence[RunReport], same_meters: bool, metric: Metric
) -> Iterator[Finding]:
    """Of a run of each of two groups, with energy. An error stands against this comparison."""
    if runs[0].simulated != runs[1].simulated:
        message = f"{both}: one is simulated and the other measured."
        yield Finding("simulated_against_real", "error", message)
    first, second = map(_boundary, runs)
    if _enclosed(runs[0], runs[1]) != _enclosed(runs[1], runs[0]):
        message = f"{both} have different boundaries: {first} against {second}. Meter both alike."
        yield Finding("different_boundaries", "error", message)
    elif any(map(_has_holes, runs)) and not same_meters:
        message = (
            f"{both} leave out devices, and perhaps not the same share. Meter or declare those."
        )
        yield Finding("different_boundaries", "error", message)
    # A part that was asked for needs no warning that it is one.
    elif first.startswith("partial") and metric.denominator == TOTAL:
        message = f"The boundary is {first}. What was left out may turn a difference around."
        yield Finding("partial_boundary", "warning", message)
    sides = [run.energy.side for run in runs if run.energy]
    if sides[0] != sides[1]:
        message = (
            f"{both} are metered on different sides of the power supply: {sides[0]} against"
            f" {sides[1]}. If a side is only unstated, save that run's report with"
            " `analyze --boundary` or `report --system`, and compare that."
        )
        yield Finding("different_sides", "error", message)
    elif sides[0] in ("unknown", "mixed") and not same_meters:
        message = (
            f"The side of the power supply is {sides[0]}. If the groups are not metered alike, the"
            " supplies' losses are in the difference. State each meter's `boundary`."
        )
        yield Finding("sides_assumed_alike", "warning", message)


def of_work(
    both: str, a: Sequence[Repeat], b: Sequence[Repeat], metric: Metric
) -> Iterator[Finding]:
    first, second = mean_work(a), mean_work(b)
    common = [unit for unit in first if unit in second]
    if a[0].benchmark and b[0].benchmark and a[0].benchmark != b[0].benchmark:
        message = f"{both} are different benchmarks: {a[0].benchmark} against {b[0].benchmark}."
        yield Finding("different_work", "error", message)
    elif metric.per or _to_target([*a, *b]):
        return
    elif work_mismatch(a, b, metric) > _SAME_WORK:
        unit = max(common, key=lambda unit: _apart(first[unit], second[unit]))
        message = (
            f"{both} did different amounts of work: {first[unit]:,.10g} against"
            f" {second[unit]:,.10g} {unit}. An efficiency as `--metric` allows that."
        )
        yield Finding("different_work", "error", message)
    elif first and second and not common:
        message = f"{both} count different work: {', '.join(first)} against {', '.join(second)}."
        yield Finding("different_work", "error", message)
    elif not common:
        message = "Not every run states its work, so all are taken to have done the same job."
        yield Finding("work_assumed_alike", "warning", message)


def _unlike(repeats: Sequence[Repeat], metric: Metric) -> str:
    runs = [each.run for each in repeats]
    aspects: dict[str, Sized] = {
        "boundary": {(_boundary(run), _has_holes(run)) for run in runs},
        "side": {run.energy.side for run in runs if run.energy},
        "their number of devices": {sum(d.counted for d in run.devices) for run in runs},
        "being simulated": {run.simulated for run in runs},
        "benchmark": {each.benchmark for each in repeats if each.benchmark},
    }
    unlike = [name for name, values in aspects.items() if len(values) > 1]
    if any(work_mismatch(repeats, [each], metric) > _SAME_WORK for each in repeats):
        unlike.append("work (`--per UNIT` or `--metric` allows that)")
    return " and ".join(unlike)


def _having(runs: Sequence[RunReport], code: str) -> list[RunReport]:
    return [run for run in runs if any(finding.code == code for finding in run.findings)]


def _to_target(repeats: Sequence[Repeat]) -> bool:
    return all(each.to_target for each in repeats)


def _apart(a: float, b: float) -> float:
    return max(a, b) / min(a, b) - 1


def _boundary(run: RunReport) -> str:
    energy = run.energy
    return f"{energy.boundary} ({' + '.join(sorted(energy.includes))})" if energy else ""


def _enclosed(run: RunReport, other: RunReport) -> tuple[str, set[str]]:
    """One node is a whole system with no switch, also beside a cluster that has some."""
    assert run.energy
    assert other.energy
    includes = set(run.energy.includes)
    if run.energy.boundary == "system" and _nodes(run) == 1 < _nodes(other):
        includes |= {"switch"} & set(other.energy.includes)
    return run.energy.boundary, includes


def _nodes(run: RunReport) -> int:
    return sum(device.role == "node" for device in run.devices)


def _has_holes(run: RunReport) -> bool:
    """Whether whole devices are missing, and not just the same parts of each."""
    if not run.energy or run.energy.boundary == "system":
        return False
    unread = any(device.energy_j is None and not device.within for device in run.devices)
    return unread or any(each in ROLES for each in run.energy.includes)


def names(runs: Sequence[RunReport]) -> str:
    return runs[0].name + (f" (and {len(runs) - 1} more)" if len(runs) > 1 else "")
