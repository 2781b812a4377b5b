"""Each MLPerf suite's own figures in one line."""

from statistics import fmean

from joulemesh_collector.model.report import Report, SuiteFigures
from joulemesh_collector.render import units

_NOTICEABLE = 0.002

_RATES = {
    "samples_per_s": "samples/s",
    "mib_per_s": "MiB/s",
    "save_gib_per_s": "GiB/s writing checkpoints",
    "load_gib_per_s": "GiB/s reading checkpoints",
    "write_gib_per_s": "GiB/s writing",
    "read_gib_per_s": "GiB/s reading",
    "tokens_per_s": "tokens/s",
    "queries_per_s": "queries/s",
}


def _training(figures: SuiteFigures) -> str:
    energy_j, minutes = figures.get("energy_j"), figures.get("time_to_train_min")
    energy = f"{energy_j:,.0f} J and " if isinstance(energy_j, float) else ""
    return (
        f"{energy}{minutes:.4f} min to train, by MLPerf's arithmetic with the scaling factor"
        f" {figures.get('scaling_factor'):.4f}"
    )


def _inference(figures: SuiteFigures) -> str:
    metric, efficiency = figures.get("power_metric"), figures.get("efficiency")
    if not isinstance(metric, float):
        return f"{figures['scenario']} scenario; MLPerf's power metric needs the run's own spl.txt"
    said = f"{metric:,.6g} {figures['power_metric_unit']}"
    if isinstance(efficiency, float):
        said += f" and {efficiency:,.6g} {figures['efficiency_unit']}"
    return f"{said} in the {figures['scenario']} scenario, by MLPerf's arithmetic"


def _rates(figures: SuiteFigures) -> str:
    stated = [f"{figures[key]:,.2f} {unit}" for key, unit in _RATES.items() if figures.get(key)]
    recall = f" at a recall of {figures['recall']:.3f}" if figures.get("recall") else ""
    whose = "MLPerf Storage's" if figures["suite"] == "storage" else "MLPerf's"
    said = " and ".join(filter(None, [", ".join(stated[:-1]), *stated[-1:]])) or "No rate"
    return f"{said}{recall}, by {whose} arithmetic"


def score(figures: SuiteFigures) -> str:
    worded = {"training": _training, "inference": _inference}.get(str(figures["suite"]), _rates)
    return f"{worded(figures)}. This is no official or verified MLPerf result."


def difference(report: Report) -> str | None:
    """The way from a Training report's headline to MLPerf's figure, where the two differ."""
    scored = [run for run in report.runs if run.id in report.summary.runs]
    each_j = [j for run in scored if isinstance(j := (run.mlperf or {}).get("energy_j"), float)]
    energy = report.summary.energy
    if not (energy and energy.total_j and each_j and len(each_j) == len(scored) and all(each_j)):
        return None
    final = (report.mlperf or {}).get("energy_j")
    final_j = final if isinstance(final, float) else fmean(each_j)
    if abs(apart := energy.total_j / final_j - 1) < _NOTICEABLE:
        return None
    steps = {
        "counts the DC side, without the power supplies' losses": energy.dc_j or energy.total_j,
        "integrates the logs in its own way": fmean(each_j),
        "applies the result's scaling factor": final_j,
    }
    before = [energy.total_j, *steps.values()]
    reasons = [
        f"{why} ({joules / last - 1:+.1%}, to {units.si(joules, 'J')})"
        for (why, joules), last in zip(steps.items(), before, strict=False)
        if abs(joules / last - 1) >= _NOTICEABLE / 4
    ]
    return (
        f"The {units.si(energy.total_j, 'J')} here is {abs(apart):.1%}"
        f" {'above' if apart > 0 else 'below'} MLPerf's {units.si(final_j, 'J')}."
        f" MLPerf {'; '.join(reasons)}."
    )
