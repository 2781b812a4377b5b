"""A comparison's or a sweep's figures in words, the same in every format."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joulemesh_collector.model.comparison import (
    NOTABLY_ESTIMATED,
    Change,
    Estimate,
    Figures,
    Group,
    Pair,
    Params,
    Result,
    SideBySide,
    Sweep,
    SweepPoint,
    point_label,
)
from joulemesh_collector.model.finding import Finding, some
from joulemesh_collector.model.report import Energy
from joulemesh_collector.render import phrases, units
from joulemesh_collector.render.tables import Table

Shown = SideBySide | Sweep

_OPEN = {"unclear": "within the uncertainty", "unrepeated": "these runs differ; repeats may not"}
_TERMS = phrases.TERMS | {"spread": "spread between repeats", "work": "unequal work"}
_DESPITE = " This is despite the errors below."
_MOST_NAMED = 6


class PairRow(NamedTuple):
    against: str
    verdict: str
    value: str
    why: str

    @property
    def said(self) -> str:
        return f"{self.value}: {self.verdict}" if self.value else self.verdict


def entries(result: Shown) -> Sequence[Group | SweepPoint]:
    return result.points if isinstance(result, Sweep) else result.groups


def mark(number: int) -> str:
    """What a group is called in a plot: A to Z, then AA."""
    return (mark(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def headings(result: Result) -> tuple[str, str]:
    """Of the metric, and of the speed or time."""
    if result.speed_unit:
        return result.unit, result.speed_unit
    per = result.per or ""
    each = "query" if per == "queries" else per.removesuffix("s").replace("_", " ")
    return (f"Energy per {each}", f"Time per {each}") if per else ("Energy", "Time")


def subject(result: Result) -> str:
    """The metric, within a sentence."""
    return result.unit if result.speed_unit else "e" + headings(result)[0][1:]


def plot_title(result: Result) -> str:
    value, speed = headings(result)
    return f"{value} against {speed if result.speed_unit else speed.lower()}"


def answer(result: Shown) -> str:
    said = _sweep_answer(result) if isinstance(result, Sweep) else _comparison_answer(result)
    shares = {e.label: e.estimated_share or 0.0 for e in entries(result)}
    if notable := [label for label, share in shares.items() if share >= NOTABLY_ESTIMATED]:
        worst = max(notable, key=shares.__getitem__)
        more = f", and part of {len(notable) - 1} more" * (len(notable) > 1)
        said += f" {shares[worst]:.0%} of the energy of {worst} is estimated{more}."
    return said


def _winner(result: Result, label: str) -> str:
    how = "gives the most" if result.higher_is_better else "uses the least"
    return f"{label} {how} {subject(result)}"


def _comparison_answer(result: SideBySide) -> str:
    groups = result.groups
    if refused := [pair for pair in result.pairs if pair.energy is None]:
        which = "these runs" if len(refused) == len(result.pairs) else "some of these runs"
        return f"Not ranked: {which} cannot fairly be compared."
    if groups[0].rank is None:
        return "Not ranked: a single run cannot show that a difference would repeat."
    best = [group.label for group in groups if group.rank == 1]
    despite = _DESPITE * any(pair.obstacles for pair in result.pairs)
    if len(best) == len(groups):
        return f"No difference in {subject(result)} exceeds the uncertainty.{despite}"
    if len(best) == 1:
        unclear = (p for p in result.pairs if p.energy and p.energy.verdict in _OPEN)
        ties = [pair for pair in unclear if best[0] in (pair.base, pair.other)]
        best += [pair.other if pair.base == best[0] else pair.base for pair in ties]
    if len(best) == 1:
        return f"{_winner(result, best[0])}.{despite}"
    most = "most" if result.higher_is_better else "least"
    return f"Too close to call for the {most} {subject(result)}: {', '.join(best)}.{despite}"


def _sweep_answer(result: Sweep) -> str:
    begun = "" if result.complete else "Unfinished. So far, "
    if not result.best:
        return f"{begun}no point has a result." if begun else "No point has a result."
    if not result.is_ranked():
        return "Not ranked: some of these points cannot fairly be compared."
    despite = _DESPITE * any(f.code == "compared_anyway" for f in result.findings)
    return begun + " ".join(map(_best, _parts(result))) + despite


def _best(result: Sweep) -> str:
    first, ties = _point(result, result.best[0]), result.best[1:]
    others = point_label(ties[0]) if len(ties) == 1 else f"{len(ties)} others"
    tied = f" It cannot be told from {others}." * bool(ties)
    return f"{_winner(result, first.label)}: {_value(result, first.value)}.{tied}"


def _parts(result: Sweep) -> Iterator[Sweep]:
    """Each set of points that are ranked against each other."""
    for part in dict.fromkeys(point.part for point in result.points if point.value):
        points = [point for point in result.points if point.part == part]
        own = [point.params for point in points]
        best, within = ([p for p in each if p in own] for each in (result.best, result.best_within))
        yield replace(result, points=points, best=best, best_within=within)


def _point(result: Sweep, params: Params) -> SweepPoint:
    return next(point for point in result.points if point.params == params)


def _some(labels: Sequence[str]) -> str:
    return some(labels, _MOST_NAMED, apart="; ")


def summary(result: Shown) -> Iterator[phrases.Line]:
    """What follows the table."""
    if isinstance(result, Sweep):
        for part in _parts(result) if result.is_ranked() else ():
            yield from _choices(part)
    elif result.gate and result.fail_above is not None:
        limit = f"{100 * result.fail_above:g}% worse than {result.groups[0].label}"
        those = _some([pair.other for pair in result.pairs if pair.gate == result.gate])
        said = {
            "pass": f"passed: nothing is over {limit}",
            "fail": f"FAILED: {those} is clearly over {limit}",
            "unclear": f"cannot tell whether {those} is over {limit}",
        }
        yield "Gate", said[result.gate]
    marks: dict[str, list[str]] = {}
    for number, each in enumerate(entries(result)):
        if extent := _extent(result, each):
            marks.setdefault(extent, []).append(mark(number))
    for extent, letters in marks.items():
        yield "Over" if len(marks) == 1 else f"Over, in {', '.join(letters)}", extent
    if isinstance(result, Sweep) and result.id:
        yield "Runs", f"have the label sweep={result.id}"


def _choices(result: Sweep) -> Iterator[phrases.Line]:
    yield "Best", point_label(result.best[0])
    for params in result.best[1:_MOST_NAMED]:
        said = point_label(params)
        if change := _point(result, params).against_best:
            said += "; ".join([f": {_change(change)}", *_largest(change)])
        yield "Tied", said
    timed = [(p.time_s.mean, p) for p in result.points if p.time_s and p.value]
    fastest = min(timed, key=lambda each: each[0])[1]
    yield "Fastest", f"{fastest.label}{_against(result, fastest, result.best[0], 'the best')}"
    first, *ties = result.best_within
    chosen = _point(result, first)
    said = chosen.label + _against(result, chosen, fastest.params, "the fastest")
    tied = f". Tied with {_some(list(map(point_label, ties)))}" * bool(ties)
    yield f"Best within {100 * result.max_slowdown:g}% of its time", said + tied


def _against(result: Sweep, point: SweepPoint, params: Params, called: str) -> str:
    base = _point(result, params)
    if point is base or not (point.value and base.value and point.time_s and base.time_s):
        return ""
    value, time = point.value.mean / base.value.mean, point.time_s.mean / base.time_s.mean
    return f": {signed(value - 1)} {subject(result)} and {signed(time - 1)} time, against {called}"


def _extent(result: Result, of: Figures) -> str:
    if of.boundary is None or of.side is None:
        return ""
    energy = Energy(total_j=0, boundary=of.boundary, side=of.side, includes=of.includes)
    if result.denominator.startswith("provisioned"):
        return of.includes[0]
    return phrases.extent(energy)


def table(result: Shown) -> Table:
    """A row for each entry, without the columns that are empty."""
    name, last = ("Point", "Failed") if isinstance(result, Sweep) else ("Group", "Rank")
    value, speed = headings(result)
    header = name, "Note", "Runs", value, "Spread", speed, "Mean power", "GPU limit", last
    limits = gpu_limits_w(result)
    rows = [_row(result, n, each, limits[n]) for n, each in enumerate(entries(result))]
    return Table(header, rows, left=2).filled()


def gpu_limits_w(result: Shown) -> list[list[float]]:
    """Each entry's, from the lowest: of the GPUs whose limits differ between entries, or else all."""
    each = [entry.power_limits_w for entry in entries(result)]
    seen = Counter(gpu for gpu, _ in {item for limits in each for item in limits.items()})
    shown = {gpu for gpu, count in seen.items() if count > 1} or set(seen)
    return [sorted({w for gpu, w in limits.items() if gpu in shown}) for limits in each]


def _row(
    result: Shown, number: int, of: Group | SweepPoint, limits: list[float]
) -> tuple[str, ...]:
    speed = units.UNKNOWN
    if of.speed:
        speed = units.number(of.speed.mean) + _margin(of.speed)
    elif time := of.time_s:
        speed = units.si(time.mean, "s", 3) if time.mean < 1 else units.duration(time.mean)
        speed += _margin(time)
    last = of.rank if isinstance(of, Group) else len(of.failures)
    spread = round(of.value.spread or 0, 9) if of.value and len(of.runs) > 1 else None
    return (
        f"{mark(number)} {of.label}",
        ", ".join(notes(result, of)),
        str(len(of.runs)),
        _value(result, of.value),
        units.UNKNOWN if spread is None else units.percent(spread),
        speed,
        units.si(of.mean_power_w, "W"),
        "-".join(f"{w:g}" for w in dict.fromkeys(limits[:1] + limits[-1:])) + " W" * bool(limits),
        str(last or ""),
    )


def notes(result: Shown, of: Group | SweepPoint) -> Iterator[str]:
    if isinstance(result, Sweep) and isinstance(of, SweepPoint):
        if of.params in result.best and result.is_ranked():
            yield "best"
        if of.frontier and result.is_ranked():
            yield "frontier"
        if not of.runs:
            yield "FAILED" if of.failures else "not run"
    if of.simulated:
        yield "SIMULATED"
    if not of.complete:
        yield "INCOMPLETE"
    if of.boundary == "partial" and result.denominator == "total_j":
        yield "PARTIAL"
    for share, word in ((of.estimated_share, "ESTIMATED"), (of.declared_share, "DECLARED")):
        if share and share >= 0.01:
            yield f"{share:.0%} {word}"


def _value(result: Result, of: Estimate | None) -> str:
    if of is None:
        return units.UNKNOWN
    return (units.number(of.mean) if result.speed_unit else units.si(of.mean, "J")) + _margin(of)


def _margin(of: Estimate) -> str:
    exact = math.isclose(of.low or 0, of.high or 0)
    return "" if exact else units.plus_minus(of.low, of.mean, of.high)


def signed(share: float) -> str:
    return f"{share:+.1%}" if abs(share) >= 0.01 else f"{share:+z.2%}"


def _change(of: Change) -> str:
    known = f" ({signed(of.low)} to {signed(of.high)})" if of.high - of.low > 1e-9 else ""
    return signed(of.change) + known


def _largest(of: Change) -> list[str]:
    return [f"largest term: {_TERMS.get(name, name)}" for name in list(of.terms)[:1]]


def against_base(result: Shown) -> list[Pair]:
    if isinstance(result, Sweep):
        return []
    return [pair for pair in result.pairs if pair.base == result.groups[0].label]


def pair_rows(result: Shown) -> list[PairRow]:
    pairs = enumerate(against_base(result), 1)
    return [_pair_row(result, f"{mark(number)} against A", pair) for number, pair in pairs]


def _pair_row(result: Result, against: str, pair: Pair) -> PairRow:
    if pair.value is None or pair.time is None:
        return PairRow(against, "not compared", "", ", ".join(pair.obstacles))
    why = [
        f"speed {_change(pair.speed)}" if pair.speed else f"time {_change(pair.time)}",
        "same meters" if pair.same_meters else "different meters",
        *_largest(pair.value),
    ]
    verdict = pair.value.verdict
    said = _OPEN.get(verdict) or f"{verdict} {result.unit if result.speed_unit else 'energy'}"
    what = "the gate" if pair.gate == "unclear" else "it"
    repeated = all(finding.code != "single_run" for finding in result.findings)
    if pair.repeats_needed:
        why.append(f"about {pair.repeats_needed} repeats of each would settle {what}")
    elif "spread" in pair.value.terms and "unclear" in (verdict, pair.gate) and repeated:
        why.append(f"more repeats would hardly settle {what}")
    return PairRow(against, said, _change(pair.value), "; ".join(why))


def findings(result: Result) -> list[tuple[Finding, str]]:
    return list(phrases.condensed([("", finding) for finding in result.findings]))
