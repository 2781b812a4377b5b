"""From saved reports, bundles and result folders to the repeats that are compared."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from joulemesh_collector.analysis.compare.sweep import sweep
from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.formats import saved_report
from joulemesh_collector.model.comparison import Repeat, Sweep, Terms
from joulemesh_collector.model.progress import steps
from joulemesh_collector.model.report import Report, SuiteFigures
from joulemesh_collector.pipeline.offline.files import FileRequest, load

_WHAT_RAN = ("benchmark", "scenario")
_LINPACKS = ("HPL", "HPL-MxP")


def of_path(path: Path) -> list[Repeat]:
    if saved_report.recognizes(path):
        return of_report(saved_report.read(path))
    return of_report(build_report(steps("Analysing runs", load(FileRequest(path)))))


def sweep_of(report: Report, metric: str | None = None) -> Sweep:
    """Of a report whose runs are the points of a benchmark's own sweep."""
    files = {run.id: tuple(run.files) for run in report.runs}
    same = all(files.values()) and len(set(files.values())) == 1
    repeats = of_report(report, [run_id for run_id, read in files.items() if not read])
    terms = Terms(metric=metric, meters="same" if same else "auto")
    return sweep(((each.run.params, each) for each in repeats), terms)


def of_command(report: Report) -> list[Repeat]:
    """The runs of one measured command. Its log may hold unlike ones, such as a write and a read."""
    repeats = of_report(report, [run.id for run in report.runs])
    if len(repeats) < 2 or report.summary.energy or report.is_sweep():
        return repeats
    # Their names may hold the time, and so differ from one repeat to the next.
    by_benchmark = len({each.benchmark for each in repeats}) > 1
    return [
        replace(each, part=str(each.benchmark if by_benchmark else number))
        for number, each in enumerate(repeats, 1)
    ]


def of_report(report: Report, recorded: Collection[str] = ()) -> list[Repeat]:
    """`recorded` are the ids of the runs that the store's own agents read."""
    repeats, summary = [], report.summary
    for run in report.runs:
        # Warm-up runs go. The olympic rule's extremes stay, or the spread would seem too small.
        if summary.method != "olympic" and run.id not in summary.runs:
            continue
        figures = (report.mlperf or {}) | (run.mlperf or {})
        stated = " ".join(str(figures[key]) for key in _WHAT_RAN if figures.get(key))
        benchmark = stated or _dlio_workload(figures)
        trains = "time_to_train_min" in figures
        # Elsewhere a run's `benchmark` is only a tool's or a folder's name, which may well differ.
        if trains or run.benchmark in _LINPACKS:
            benchmark = benchmark or run.benchmark
        to_target = trains and bool(benchmark)
        repeats.append(Repeat(run, benchmark, to_target, run.id in recorded))
    return repeats


def _dlio_workload(figures: SuiteFigures) -> str | None:
    """DLIO's results do not name their model, but each model has its own sizes."""
    match figures:
        case {"mib_per_s": float(mib), "samples_per_s": float(samples)} if samples:
            return f"MLPerf Storage with samples of {mib / samples:.3g} MiB"
        case {"checkpoint_size_gib": float(gib)}:
            return f"MLPerf Storage with checkpoints of {float(f'{gib:.3g}'):,g} GiB"
    return None
