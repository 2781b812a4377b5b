"""MLPerf Storage's own arithmetic: the mean of a result's runs, without the warm-up."""

from collections.abc import Sequence
from statistics import fmean

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import SuiteFigures
from joulemesh_collector.model.run import BenchmarkFacts, Run

# By a figure that tells the workload: those that are averaged, and over how many runs.
_AVERAGED = {
    "samples_per_s": (("samples_per_s", "mib_per_s", "au_pct"), 5),
    "read_gib_per_s": (("write_gib_per_s", "read_gib_per_s", "tokens_per_s"), 3),
    "queries_per_s": (("queries_per_s", "recall"), None),
}
_SHARED = ("benchmark", "num_hosts", "num_accelerators")
_VERBS = {"save": "writes", "load": "reads"}
_CHECKPOINTS_WANTED = 10


def run_figures(run: Run) -> SuiteFigures | None:
    if (facts := _facts(run)) is None:
        return None
    return {key: value for key, value in facts.figures.items() if key not in ("result", "warm_up")}


def kept(runs: Sequence[Run]) -> list[Run] | None:
    measured = [run for run in runs if not ((facts := _facts(run)) and facts.figures["warm_up"])]
    return measured if 0 < len(measured) < len(runs) else None


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    every = [facts for run in runs if (facts := _facts(run))]
    if not every:
        return None, []
    if len(every) < len(runs) or len({facts.figures["result"] for facts in every}) > 1:
        message = (
            "There is no score by MLPerf's arithmetic: the runs are not all of one workload on one"
            " system; give one result at a time."
        )
        return None, [Finding("mlperf_no_score", "info", message)]
    scored = kept(runs) or runs
    sets = [facts for run in scored if (facts := _facts(run))]
    figures: SuiteFigures = {"suite": "storage"}
    if known := [each for key, each in _AVERAGED.items() if key in sets[0].figures]:
        keys, wanted = known[0]
        figures |= {key: _mean(sets, key) for key in keys}
        counts = {"runs": (len(sets), wanted or len(sets))}
    else:
        figures["checkpoint_size_gib"] = _mean(sets, "checkpoint_size_gib")
        counts = {}
        for verb, noun in _VERBS.items():
            for key in (f"{verb}_gib_per_s", f"{verb}_duration_s"):
                figures[key] = _mean(sets, key, f"{verb}_count")
            count = sum(int(facts.figures.get(f"{verb}_count") or 0) for facts in sets)
            counts[f"checkpoint {noun}"] = (count, _CHECKPOINTS_WANTED)
    figures |= {key: sets[0].figures[key] for key in _SHARED if key in sets[0].figures}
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


def _facts(run: Run) -> BenchmarkFacts | None:
    return run.facts.benchmark if run.facts.suite_name == "storage" else None


def _mean(sets: Sequence[BenchmarkFacts], key: str, weight: str = "") -> float | None:
    stated = [
        (value, float(facts.figures.get(weight) or 1))
        for facts in sets
        if isinstance(value := facts.figures.get(key), int | float)
    ]
    return fmean(*zip(*stated, strict=True)) if stated else None
