"""MLPerf Endpoints' own rates. It has no arithmetic on power, and scores each run alone."""

from collections.abc import Sequence

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import SuiteFigures
from joulemesh_collector.model.run import Run


def run_figures(run: Run) -> SuiteFigures:
    return dict(run.facts.figures)


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    return {"suite": "endpoints", **runs[0].facts.figures} if len(runs) == 1 else None, []
