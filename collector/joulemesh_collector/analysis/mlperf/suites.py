"""The table of benchmark suites that have an arithmetic of their own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from joulemesh_collector.analysis.mlperf import endpoints, inference, storage, training
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import RunReport, SuiteFigures
from joulemesh_collector.model.run import Run


class Suite(NamedTuple):
    """Each function gets a run of the suite, or runs among which there is one."""

    run_figures: Callable[[Run], SuiteFigures | None]
    score: Callable[[Sequence[Run]], tuple[SuiteFigures | None, list[Finding]]]
    explain: Callable[[Run, RunReport], list[Finding]] = lambda run, report: []
    """Why its arithmetic on power, if it has one, differs from the report."""
    kept: Callable[[Sequence[Run]], list[Run] | None] = lambda runs: None
    """The runs that the suite averages; None for all."""
    method: str = "mean"
    """What `kept` is called in a summary."""


SUITES: dict[str | None, Suite] = {
    "training": Suite(
        training.run_figures, training.score, training.explain, training.kept, "olympic"
    ),
    "storage": Suite(storage.run_figures, storage.score, kept=storage.kept),
    "inference": Suite(inference.run_figures, inference.score, inference.explain),
    "endpoints": Suite(endpoints.run_figures, endpoints.score),
}
_NO_SUITE = Suite(lambda run: None, lambda runs: (None, []))
WITH_REPEATS = ("training", "storage", "inference")
"""Their logs tell which runs are of one workload."""


def of(run: Run) -> Suite:
    return SUITES.get(run.facts.suite_name, _NO_SUITE)


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    """By the first run that belongs to a suite, which says so if the others do not."""
    return of(next((run for run in runs if run.facts.suite_name in SUITES), runs[0])).score(runs)
