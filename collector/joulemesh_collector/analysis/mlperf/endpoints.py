"""MLPerf Endpoints' own rates. It has no arithmetic on power, and scores each run alone."""

from collections.abc import Sequence

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import SuiteFigures
from joulemesh_collector.model.run import Run


def run_figures(run: Run) -> SuiteFigures | None:
    stated = run.facts.benchmark
    return dict(stated.figures) if stated and stated.suite == "endpoints" else None


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    figures = run_figures(runs[0]) if len(runs) == 1 else None
    return figures and {"suite": "endpoints", **figures}, []
