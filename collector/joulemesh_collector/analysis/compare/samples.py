"""One group of repeats under a metric: its means, their intervals, and what is wrong with it."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from joulemesh_collector.analysis.compare import fairness, meters
from joulemesh_collector.analysis.compare.metric import Metric
from joulemesh_collector.analysis.compare.scatter import Scatter
from joulemesh_collector.model.comparison import NOTABLY_ESTIMATED, Estimate, Point, Repeat
from joulemesh_collector.model.finding import FAILED, Finding
from joulemesh_collector.model.report import RunReport

RISK = 0.05
LASTING = ("meter", "extrapolation", "declared", "disagreement", "edges", "gaps", "frozen")
"""Terms that may err the same way in every repeat, so that neither mean nor spread is rid of them."""
_SAID_ALREADY = (FAILED, "partial", "gap")


class Sample:
    """`energy` and `time` are for each unit of work, and None unless every run has the metric."""

    def __init__(
        self, label: str, repeats: Sequence[Repeat], metric: Metric, spread: float | None
    ) -> None:
        self.label, self.metric = label, metric
        self._reported = [each.run for each in repeats]
        self.repeats = [dataclasses.replace(r, run=metric.narrowed(r.run)) for r in repeats]
        self.runs = [each.run for each in self.repeats]
        self.points = [_point(run, metric) for run in self.runs]
        self.value = self.speed = self.energy = self.time = None
        if lacking := [r for r, p in zip(self._reported, self.points, strict=True) if not p.value]:
            self.findings = [metric.lack(f"{label}: {fairness.names(lacking)}", lacking[0])]
            if not metric.per and all(run.duration_s for run in self.runs):
                self.time = Scatter.of([run.duration_s for run in self.runs], spread)
            return
        self.terms = meters.shares(self.runs)
        self.value = Scatter.of([point.value or 0.0 for point in self.points], spread)
        self.energy = dataclasses.replace(self.value, mean=metric.joules_each(self.value.mean))
        times = [point.time_s or 0.0 for point in self.points]
        self.time = Scatter.of(times, spread)
        if metric.speed_unit:
            self.speed = Scatter.of([1 / seconds for seconds in times], spread)
            self.time = dataclasses.replace(self.speed, mean=1 / self.speed.mean)
        self.findings = [*fairness.of_group(label, self.repeats, metric), *self._estimated()]

    @cached_property
    def identities(self) -> set[object]:
        return set(map(meters.identity, self.runs))

    def figures(self) -> dict[str, Any]:
        """The fields of `Figures`."""
        runs, extent = self.runs, self.runs[0].energy
        powers = [run.mean_power_w for run in runs if run.mean_power_w is not None]
        found = {
            "label": self.label,
            "simulated": any(run.simulated for run in runs),
            "complete": all(run.complete for run in runs),
            "work": fairness.mean_work(self.repeats),
            "mean_power_w": fmean(powers) if len(powers) == len(runs) else None,
            "time_s": _by_scatter(self.time),
            "speed": _by_scatter(self.speed),
            "power_limits_w": _power_limits_w(self._reported),
        }
        if extent:
            found |= {"boundary": extent.boundary, "side": extent.side, "includes": extent.includes}
        if self.value and self.energy:
            terms = self.terms
            chance = max(self.value.half_width(RISK), terms["sampling"] / math.sqrt(len(runs)))
            half = math.hypot(chance, *(terms[name] for name in LASTING)) + terms["clock"]
            upward, down = terms["supply"] + terms["standstill"], max(0.0, 1 - half)
            ends = down, 1 + half + upward
            found["energy_j"] = _estimate(self.energy, *ends)
            ends = (down / (1 + upward), 1 + half) if self.metric.higher_is_better else ends
            found["value"] = _estimate(self.value, *ends)
            found["estimated_share"] = self._share("estimated_j")
            found["declared_share"] = self._share("declared_j")
        return found

    def _share(self, field: str) -> float:
        energies = [run.energy for run in self.runs if run.energy]
        return float(sum(getattr(e, field) for e in energies) / sum(e.total_j for e in energies))

    def _estimated(self) -> Iterator[Finding]:
        most = max(run.energy.estimated_j / run.energy.total_j for run in self.runs if run.energy)
        if most >= NOTABLY_ESTIMATED:
            share = f"{self._share('estimated_j'):.0%}"
            worst = f" ({most:.0%} in one run)" * (f"{most:.0%}" != share)
            message = (
                f"{self.label}: {share} of the energy{worst} is estimated: modelled, or filled in"
                " where there were no readings."
            )
            yield Finding("partly_estimated", "warning", message)


def about(
    metric: Metric, samples: Collection[Sample], findings: Iterable[Finding]
) -> dict[str, Any]:
    """The fields of `Result`."""
    return {
        "metric": metric.key,
        "unit": metric.unit,
        "higher_is_better": metric.higher_is_better,
        "denominator": metric.denominator,
        "per": metric.per,
        "speed_unit": metric.speed_unit,
        "simulated": any(run.simulated for sample in samples for run in sample.runs),
        "findings": sorted(dict.fromkeys([*findings, *_warnings(samples)]), key=Finding.rank),
    }


def _warnings(samples: Iterable[Sample]) -> Iterator[Finding]:
    """The runs' own, once each: a point may be best only since a cache served its reads."""
    found: dict[str, dict[str, str]] = {}
    for sample in samples:
        for finding in (each for run in sample.runs for each in run.findings):
            if finding.severity == "warning" and finding.code not in _SAID_ALREADY:
                found.setdefault(finding.code, {}).setdefault(sample.label, finding.message)
    for code, messages in found.items():
        (label, message), *others = messages.items()
        also = ", ".join(other for other, _ in others) if len(others) < 4 else f"{len(others)} more"
        yield Finding(code, "warning", f"{label}: {message}" + f" Also in {also}." * bool(others))


def _point(run: RunReport, metric: Metric) -> Point:
    if not (value := metric.value(run)) or not run.energy:
        return Point(run.id, run.name, None if metric.per else run.duration_s)
    energy_j = metric.joules_each(value)
    work = run.energy.total_j / energy_j
    if not metric.speed_unit:
        work = run.work[metric.per] if metric.per else 1.0
    return Point(run.id, run.name, run.duration_s / work, energy_j, value)


def _estimate(of: Scatter, down: float, up: float) -> Estimate:
    return Estimate(of.mean, of.mean * down, of.mean * up, of.spread)


def _by_scatter(of: Scatter | None) -> Estimate | None:
    if of is None or of.spread is None:
        return Estimate(of.mean, None, None, None) if of else None
    half = of.half_width(RISK)
    return _estimate(of, max(0.0, 1 - half), 1 + half)


def _power_limits_w(runs: Sequence[RunReport]) -> dict[str, float]:
    first, *rest = (
        {f"{d.name}/{p.name}": p.power_limit_w for d in run.devices for p in d.parts}
        for run in runs
    )
    return {gpu: w for gpu, w in first.items() if w and all(each.get(gpu) == w for each in rest)}
