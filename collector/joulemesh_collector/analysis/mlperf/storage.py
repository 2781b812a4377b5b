"""MLPerf Storage's own arithmetic: the mean of a result's runs, without the warm-up."""

from collections.abc import Sequence
from statistics import fmean

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import SuiteFigures
from joulemesh_collector.model.run import Run

# By a figure that tells the workload: those that are averaged, and over how many runs.
_AVERAGED = {
    "samples_per_s": (("samples_per_s", "mib_per_s", "au_pct"), 5),
    "read_gib_per_s": (("write_gib_per_s", "read_gib_per_s", "tokens_per_s"), 3),
    "queries_per_s": (("queries_per_s", "recall"), None),
}
_SHARED = ("benchmark", "num_hosts", "num_accelerators")
_VERBS = {"save": "writes", "load": "reads"}
_CHECKPOINTS_WANTED = 10


def run_figures(run: Run) -> SuiteFigures:
    stated = run.facts.figures
    return {key: value for key, value in stated.items() if key not in ("result", "warm_up")}


def kept(runs: Sequence[Run]) -> list[Run] | None:
    measured = [run for run in runs if not run.facts.figures.get("warm_up")]
    return measured if 0 < len(measured) < len(runs) else None


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    if len({run.facts.result for run in runs}) > 1:
        message = (
            "There is no score by MLPerf's arithmetic: the runs are not all of one workload on one"
            " system; give one result at a time."
        )
        return None, [Finding("mlperf_no_score", "info", message)]
    scored = kept(runs) or runs
    first = scored[0].facts.figures
    figures: SuiteFigures = {"suite": "storage"}
    if known := [each for key, each in _AVERAGED.items() if key in first]:
        keys, wanted = known[0]
        figures |= {key: _mean(scored, key) for key in keys}
        counts = {"runs": (len(scored), wanted or len(scored))}
    else:
        figures["checkpoint_size_gib"] = _mean(scored, "checkpoint_size_gib")
        counts = {}
        for verb, noun in _VERBS.items():
            for key in (f"{verb}_gib_per_s", f"{verb}_duration_s"):
                figures[key] = _mean(scored, key, f"{verb}_count")
            count = sum(int(run.facts.figures.get(f"{verb}_count") or 0) for run in scored)
            counts[f"checkpoint {noun}"] = (count, _CHECKPOINTS_WANTED)
    figures |= {key: first[key] for key in _SHARED if key in first}
    figures["runs_scored"] = [run.name for run in scored]
    return figures, [
        Finding(
            "mlperf_few_runs",
            "warning",
            f"MLPerf Storage's rules want {wanted} {noun}, and these figures are of {count}. Give"
            " exactly those before you compare them.",
        )
        for noun, (count, wanted) in counts.items()
        if count != wanted
    ]


def _mean(runs: Sequence[Run], key: str, weight: str = "") -> float | None:
    stated = [
        (value, float(run.facts.figures.get(weight) or 1))
        for run in runs
        if isinstance(value := run.facts.figures.get(key), int | float)
    ]
    return fmean(*zip(*stated, strict=True)) if stated else None
