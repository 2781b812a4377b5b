"""MLPerf Inference's own arithmetic: the plain mean of an analyzer's readings, by scenario."""

from collections.abc import Sequence

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import RunReport, SuiteFigures
from joulemesh_collector.model.run import Run
from joulemesh_proto import nodeset

_TOLERANCE = 0.01
_INFERRED_STREAMS = 8


def run_figures(run: Run) -> SuiteFigures:
    """The power figures are None without readings of the result's own spl.txt in its window."""
    stated = run.facts.figures
    scenario, throughput = stated.get("scenario"), _number(run, "throughput")
    watts, queries = _number(run, "testing_mean_w"), _number(run, "queries")
    counted = "tokens" if "tokens" in str(stated.get("throughput_key")) else "samples"
    streamed = scenario in ("SingleStream", "MultiStream")
    if streamed:
        samples, inferred = _number(run, "samples_per_query") or 1, 1
        if scenario == "MultiStream" and stated.get("log_scenario") == "SingleStream":
            samples = inferred = _INFERRED_STREAMS
        millijoules = (watts or 0) * run.performance.duration_s * 1000 * inferred
        metric = millijoules / queries if millijoules and queries else None
        efficiency = samples * 1000 / metric if metric else None
    else:
        metric, efficiency = watts, throughput / watts if throughput and watts else None
    return {
        "benchmark": stated.get("benchmark"),
        "scenario": scenario,
        "power_metric": metric,
        "power_metric_unit": "mJ/query" if streamed else "W",
        "efficiency": efficiency,
        "efficiency_unit": f"{counted}/J",
        "mean_positive_power_w": watts,
        "throughput": throughput,
        "throughput_key": stated.get("throughput_key"),
    }


def explain(run: Run, report: RunReport) -> list[Finding]:
    """Says where the report's power is not the one that MLPerf's arithmetic takes."""
    if "readings" not in run.facts.figures:
        return []
    watts, mean_w = _number(run, "testing_mean_w"), report.mean_power_w
    if watts is None:
        message = (
            "MLPerf's arithmetic gives no power for this run: spl.txt has no positive reading"
            " between power_begin and power_end. Check that both logs are of one run."
        )
        return [Finding("mlperf_undefined", "warning", message)]
    if mean_w is None or abs(mean_w - watts) <= _TOLERANCE * watts:
        return []
    seen = (
        f"The mean power, {mean_w:,.1f} W, is {abs(mean_w - watts) / watts:.1%}"
        f" {'above' if mean_w > watts else 'below'} the {watts:,.1f} W of MLPerf's arithmetic,"
        " which is the plain mean of the positive readings in the result's own spl.txt"
    )
    metered = [device.name for device in report.devices if device.energy_j is not None]
    if len(metered) > 1:
        message = (
            f"{seen}. The total adds up {nodeset.fold(metered)}, though spl.txt meters the whole"
            f" system under test; to use a file in its place, give it as --power {metered[0]}=FILE."
        )
        return [Finding("mlperf_difference", "warning", message)]
    return [Finding("mlperf_difference", "info", f"{seen}. Say which of the two you quote.")]


def score(runs: Sequence[Run]) -> tuple[SuiteFigures | None, list[Finding]]:
    """MLPerf scores each performance run alone."""
    if len(runs) > 1:
        message = (
            f"MLPerf Inference scores each run alone, so these {len(runs)} have no common score."
            " Each one's figures are under its own `mlperf` in the JSON."
        )
        return None, [Finding("mlperf_no_score", "info", message)]
    return {"suite": "inference", **run_figures(runs[0])}, []


def _number(run: Run, key: str) -> float | None:
    value = run.facts.figures.get(key)
    return float(value) if isinstance(value, (int, float)) and value > 0 else None
