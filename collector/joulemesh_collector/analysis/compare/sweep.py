"""Runs and their settings in; the best settings and the frontier of speed and energy out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from joulemesh_collector.analysis.compare.fairness import fault
from joulemesh_collector.analysis.compare.metric import (
    READS,
    WRITES,
    Metric,
    metric_of,
    natural_key,
)
from joulemesh_collector.analysis.compare.pairs import Match, inverse
from joulemesh_collector.analysis.compare.samples import Sample, about
from joulemesh_collector.analysis.compare.scatter import Field
from joulemesh_collector.model.comparison import (
    Change,
    Repeat,
    Sweep,
    SweepPoint,
    Terms,
    point_label,
)
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped

MAX_SLOWDOWN = 0.1
_RISK = 0.03
"""Half of it is on the side that loses the true best. The rest of the 5% covers unequal spreads."""
_ASSUMED_SPREAD = 0.05
_ROUNDING = 1 + 1e-9

Try = tuple[Mapping[str, str], Repeat | str | None]
"""A point's params, with one run of it, or why there is none, or None where it was not yet tried."""


def sweep(tries: Iterable[Try], terms: Terms, max_slowdown: float = MAX_SLOWDOWN) -> Sweep:
    """Tries with equal params are the repeats of one point, and points keep their order.

    With no metric in `terms`, it is the work for each joule, or else the energy. Runs that are
    read from one power file need `meters="same"`.
    """
    tries = list(tries)
    sound = [each for _, each in tries if isinstance(each, Repeat) and not fault(each.run)]
    chosen = terms.metric or (None if terms.per else natural_key(sound))
    metric = metric_of(chosen, terms.per, [each.run for each in sound])
    points, samples, findings = [], {}, list[Finding]()
    if not terms.metric and metric.key == WRITES:
        message = (
            f"Writes and reads take turns, so only writes are ranked. Reads: `--metric {READS}`."
        )
        findings.append(Finding("writes_ranked", "info", message))
    parts = {each.part for each in sound if metric.value(metric.narrowed(each.run))}
    by_point = grouped(_of_parts(tries, parts), lambda each: frozenset(each[0].items()))
    for number, tried in enumerate(by_point.values()):
        params = dict(tried[0][0])
        label = point_label(params)
        good, failures = _sort_out((each for _, each in tried if each is not None), metric)
        figures: dict[str, Any] = {"label": label}
        if good:
            spread = _ASSUMED_SPREAD if terms.spread is None else terms.spread
            samples[number] = sample = Sample(label, good, metric, spread)
            figures = sample.figures() | {"part": good[0].part or None}
            findings += sample.findings
        ids = [each.run.id for each in good]
        points.append(SweepPoint(params=params, runs=ids, failures=failures, **figures))
    findings += _remarks(points, terms)
    best, within = [], []
    for field in grouped(samples.items(), lambda each: each[1].repeats[0].part).values():
        ranked, quick = _mark_frontier(dict(field), points, max_slowdown)
        unbeaten, found = _unbeaten(ranked, terms)
        unbeaten_quick, more = _unbeaten(quick, terms)
        findings += found + more
        best += [points[number].params for number in unbeaten]
        within += [points[number].params for number in unbeaten_quick]
        for number, change in unbeaten.items():
            points[number].against_best = (
                inverse(change) if change and metric.higher_is_better else change
            )
    return Sweep(
        best=best,
        max_slowdown=max_slowdown,
        best_within=within,
        points=points,
        **about(metric, samples.values(), findings),
    )


def _mark_frontier(
    field: Mapping[int, Sample], points: Sequence[SweepPoint], max_slowdown: float
) -> tuple[dict[int, Sample], dict[int, Sample]]:
    """Returns the field from the least energy on, and those of it that are nearly the fastest."""
    standing = {n: (s.energy.mean, s.time.mean) for n, s in field.items() if s.energy and s.time}
    ranked = sorted(standing, key=standing.__getitem__)
    fastest_s = float("inf")
    for number in ranked:
        points[number].frontier = standing[number][1] * _ROUNDING < fastest_s
        fastest_s = min(fastest_s, standing[number][1])
    quick = [n for n in ranked if standing[n][1] <= fastest_s * (1 + max_slowdown) * _ROUNDING]
    return {n: field[n] for n in ranked}, {n: field[n] for n in quick}


def _sort_out(tried: Iterable[Repeat | str], metric: Metric) -> tuple[list[Repeat], list[str]]:
    """The runs that count, and why each other does not."""
    good, failures = [], []
    for each in tried:
        if isinstance(each, str):
            failures.append(each)
        elif why := fault(each.run):
            failures.append(why)
        elif not metric.value(metric.narrowed(each.run)):
            failures.append(metric.lack(f"The run {each.run.id}", each.run).message)
        else:
            good.append(each)
    return good, failures


def _of_parts(tries: Iterable[Try], parts: Set[str]) -> Iterator[Try]:
    """Of a command's unlike runs, only the `parts` that have the metric. Each is ranked on its own."""
    for params, each in tries:
        if not (isinstance(each, Repeat) and each.part and any(parts)):
            yield params, each
        elif "" in parts:
            # Another time they were repeats, so this time they only scattered more.
            yield params, replace(each, part="")
        elif each.part in parts:
            own = {"part": each.part} if len(parts) > 1 else {}
            yield {**params, **own, **params}, each


def _unbeaten(
    field: Mapping[int, Sample], terms: Terms
) -> tuple[dict[int, Change | None], list[Finding]]:
    """Those that no other clearly beats, each with its energy against the first, whose mean is best."""
    samples = list(field.values())
    scatters = [sample.energy for sample in samples if sample.energy]
    among, kept, findings = Field(scatters, _RISK), {}, []
    for place, (number, sample) in enumerate(field.items()):
        against_first = None
        for rival, scatter in zip(samples[:place], scatters, strict=False):
            if rival is not samples[0] and not among.may_differ(scatter, scatters[place]):
                continue
            match = Match(rival, sample, among.shared_risk, terms)
            findings += match.findings
            if match.judged:
                change = match.energy(among.margin(scatter, scatters[place]))
                if change.verdict == "more":
                    break
                against_first = change if rival is samples[0] else against_first
        else:
            kept[number] = against_first
    return kept, findings


def _remarks(points: Sequence[SweepPoint], terms: Terms) -> Iterator[Finding]:
    for point in (each for each in points if each.failures):
        tried = len(point.runs) + len(point.failures)
        message = (
            f"{point.label}: {len(point.failures)} of {tried} tries left out. {point.failures[-1]}"
        )
        yield Finding("point_failed", "warning" if point.runs else "error", message)
    if terms.spread is None and (single := sum(len(each.runs) == 1 for each in points)):
        message = (
            f"{single} of {len(points)} points have one run, which says nothing of how repeats vary."
            f" They are taken to vary by {_ASSUMED_SPREAD:.0%}."
        )
        yield Finding("single_run", "warning", message)
