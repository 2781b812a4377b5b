"""Facility energy, cost, CO2e and water, from the system description's factors."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from joulemesh_collector.analysis.accounting import nesting
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.attribution.split import Part
from joulemesh_collector.analysis.integrate.curve import Flags
from joulemesh_collector.analysis.uncertainty.budget import Budget, combined
from joulemesh_collector.model.factors import FactorFile, Key
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import Energy, Facility, RunReport, SiteLoad
from joulemesh_collector.model.run import Run, iso_time
from joulemesh_collector.model.system import System
from joulemesh_collector.model.trace import Floats

_J_PER_KWH = 3.6e6
_LEAST_S = 1e-3
"""A shorter time with no value is rounding."""
_MOST_NAMED = 8
_STEPS_S, _MOST_STEPS = (1, 5, 15, 60), 240
_LONGEST_NS = 400 * 86_400 * 10**9
"""Of a run that is priced every five minutes."""
_WORDS: dict[Key, tuple[str, str, str]] = {
    "price_per_kwh": ("price_missing", "price", "cost"),
    "carbon_g_per_kwh": ("carbon_missing", "carbon intensity", "CO2e"),
}
_CODES = ("pue_exceeded", *(code for code, _, _ in _WORDS.values()))


class Drawn(NamedTuple):
    """The `joules` and `overhead_j` of `paid_for`."""

    wall_j: float
    """At the wall where a DC reading's conversion is stated."""
    cooling_j: float

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Drawn":
        each = [(_at_wall_j(p.account, p.energy_j), p.account.device.role) for p in parts]
        return cls(sum(j for j, _ in each), sum(j for j, role in each if role == "cooling"))


class Rates(NamedTuple):
    """What a joule comes to in each row of time. NaN is unknown."""

    cost: Floats
    co2e_kg: Floats
    water_l: Floats
    """Of a joule of IT energy. The others are of one that is paid for."""
    findings: list[Finding]
    """They name the times that have energy but no factor."""


def rates(
    system: System, start_ns: ArrayLike, end_ns: ArrayLike, drawing: Flags | bool = True
) -> Rates:
    """For energy that is drawn evenly between two Unix times. Rows may overlap, in any order.

    `system` is from `pipeline.factors.current`. A row that is not `drawing` needs no factor.
    """
    start_s, end_s = np.asarray(start_ns, float) / 1e9, np.asarray(end_ns, float) / 1e9
    findings: list[Finding] = []

    def constant(factor: float | None) -> Floats:
        return np.full(len(start_s), math.nan if factor is None else factor)

    def per_kwh(key: Key) -> Floats:
        if not isinstance(factor := getattr(system, key), FactorFile):
            return constant(factor)
        means = np.where(drawing, _means(factor, start_s, end_s), 0)
        if (lacking := np.isnan(means)).any():
            findings.append(_missing(key, factor, start_s[lacking], end_s[lacking]))
        return means

    return Rates(
        per_kwh("price_per_kwh") / _J_PER_KWH,
        per_kwh("carbon_g_per_kwh") / (1000 * _J_PER_KWH),
        constant(system.wue) / _J_PER_KWH,
        findings,
    )


def paid_for(system: System, joules: Floats, overhead_j: Floats, all_in_j: Floats) -> Floats:
    """The facility's energy or, with no `pue`, the `joules`.

    Of those, `overhead_j` went to cooling, for which a PUE already stands, and `all_in_j` to IT
    behind a facility meter, which needs no PUE.
    """
    added_j = (joules - overhead_j - all_in_j) * ((system.pue or 1) - 1)
    return joules + np.where(all_in_j > 0, added_j, np.maximum(0, added_j - overhead_j))


def _means(factor: FactorFile, start_s: Floats, end_s: Floats) -> Floats:
    """NaN where it has no value for some of that time."""
    at, values = map(np.asarray, factor.unpacked())
    if len(at) < 2:
        return np.full(len(start_s), np.nan)
    end_s = np.maximum(end_s, start_s + 2 * _LEAST_S)

    def integral(rates: Floats) -> Floats:
        running = np.r_[0, np.cumsum(rates[:-1] * np.diff(at))]
        return np.interp(end_s, at, running) - np.interp(start_s, at, running)

    known_s = integral(1.0 * np.isfinite(values))
    whole = known_s > end_s - start_s - _LEAST_S
    means: Floats = np.full(len(start_s), np.nan)
    return np.divide(integral(np.nan_to_num(values)), known_s, out=means, where=whole)


def _missing(key: Key, factor: FactorFile, start_s: Floats, end_s: Floats) -> Finding:
    code, noun, result = _WORDS[key]
    if factor.problem:
        return Finding(code, "warning", f"The {result} is unknown: {factor.problem}.")
    holes = list(_holes(factor, start_s, end_s))
    named = [f"{_time(start)} to {_time(end)}" for start, end in holes[:_MOST_NAMED]]
    more = f" and {len(holes) - len(named):,} more times" if holes[_MOST_NAMED:] else ""
    message = (
        f"{Path(factor.file).name} has no {noun} for {', '.join(named)}{more}, so the {result} is"
        " unknown. Add rows for that time, or a column `end` if its rows hold for longer."
    )
    return Finding(code, "warning", message)


def _holes(factor: FactorFile, start_s: Floats, end_s: Floats) -> Iterator[tuple[float, float]]:
    """Of each stretch with no value, the part from the first row in it to the last."""
    at, values = map(np.asarray, factor.unpacked())
    edges = np.r_[-np.inf, at, np.inf]
    order = np.argsort(start_s)
    start_s, reach_s = start_s[order], np.maximum.accumulate(end_s[order])
    for hole in np.flatnonzero(np.isnan(np.r_[np.nan, values])):
        since, until = edges[hole : hole + 2]
        first, last = reach_s.searchsorted(since, "right"), start_s.searchsorted(until) - 1
        if first <= last:
            yield max(since, start_s[first]), min(until, reach_s[last])


def _time(unix_s: float) -> str:
    return iso_time(round(unix_s * 1e9)).replace(".000Z", "Z")


def load_edges_ns(run: Run, wall_shift_ns: int) -> list[int]:
    """Unix times: those of its windows, and the round ones between, at which prices change."""
    own = [at + wall_shift_ns for window in run.performance.windows for at in window]
    length_ns = own[-1] - own[0]
    steps_ns = (step_s * 10**9 for step_s in _STEPS_S)
    coarsest_ns = 300 * 10**9 * (1 + length_ns // _LONGEST_NS)
    step_ns = next((ns for ns in steps_ns if length_ns <= _MOST_STEPS * ns), coarsest_ns)
    return sorted({*own, *range(own[0] + -own[0] % step_ns, own[-1], step_ns)})


def site_load(
    accounts: Sequence[Account],
    budgets: Mapping[str, Budget],
    own: Sequence[Part] | None,
    energy: Energy,
    edges_ns: list[int],
    joules: Floats,
) -> SiteLoad:
    """Of the run's `own` parts, where those are not all. `joules` lie between the edges."""
    inside = nesting.contents(accounts)

    def below(outer: Account) -> list[Account]:
        inner = inside.get(outer.device.name, [])
        return [each for account in inner for each in (account, *below(account))]

    counting = [account for account in accounts if account.counts]
    total_j = sum(map(_at_wall_j, counting))
    overhead_j = cooling_j = nesting.by_role_j(accounts).get("cooling", 0.0)
    mains = [each for each in counting if each.device.spec.facility and each.counted]
    all_in_j, it_known = 0.0, energy.boundary == "system"
    it = [] if mains else [each for each in counting if each.device.role != "cooling"]
    for main in mains:
        # With no meter of its own, a container leaves the count to its contents.
        unread = replace(main, counted=[], declared_j=0.0, correction=None)
        behind = nesting.settled([unread, *(replace(each, counts=True) for each in below(main))])
        it_known &= all(each.whole for each in behind if each.counts)
        it += (each for each in behind if each.counts and each.device.role != "cooling")
        cooled_j = nesting.by_role_j(behind).get("cooling", 0.0)
        it_j = sum(_at_wall_j(each) for each in behind if each.counts) - cooled_j
        it_known &= 0 < it_j <= main.energy_j
        it_j = min(it_j, main.energy_j) or main.energy_j
        overhead_j += main.energy_j - it_j - cooled_j
        all_in_j += it_j
    load = SiteLoad(
        total_j=total_j,
        cooling_j=cooling_j,
        overhead_j=overhead_j,
        all_in_j=all_in_j,
        edges_ns=edges_ns,
        shares=(joules / (joules.sum() or 1.0)).tolist(),
    )
    coolers = [each for each in accounts if each.device.role == "cooling"]
    it_j = total_j - overhead_j
    if mains:
        load.measured_pue = sum(each.energy_j for each in mains) / all_in_j if it_known else None
        load.measured_by = "facility"
    elif it_known and cooling_j and it_j > 0 and not any(each.declared_j for each in coolers):
        load.measured_pue, load.measured_by = total_j / it_j, "cooling"
    if load.measured_pue:
        # The IT energy is on both sides of a ratio from cooling, so only what is beyond 1 is in doubt.
        sure = 0 if mains else 1
        lower, higher = _ratio_doubt(mains or coolers, it, budgets)
        load.measured_pue_low = max(1, load.measured_pue - lower * (load.measured_pue - sure))
        load.measured_pue_high = load.measured_pue + higher * (load.measured_pue - sure)
    if own is not None:
        load.total_j, load.cooling_j = Drawn.of(own)
        part = load.total_j / (total_j or 1.0)
        load.overhead_j = part * overhead_j if mains else load.cooling_j
        load.all_in_j *= part
    return load


def _ratio_doubt(
    over: Sequence[Account], under: Sequence[Account], budgets: Mapping[str, Budget]
) -> tuple[float, float]:
    """How far it may be lower and higher, as fractions. Their meters err independently."""

    def doubt(accounts: Sequence[Account]) -> tuple[float, float]:
        joules = sum(each.energy_j for each in accounts) or math.inf
        total = combined(budgets[each.device.name] for each in accounts)
        return total.half_width_j / joules, (total.interval(0)[1] - total.half_width_j) / joules

    (one, more_over), (other, more_under) = doubt(over), doubt(under)
    return math.hypot(one, other) + more_under, math.hypot(one, other) + more_over


def apply_factors(report: RunReport, system: System) -> None:
    """Sets its facility figures and their findings. It needs no readings, so a stored one will do."""
    report.facility, findings = None, list[Finding]()
    if report.energy and report.site_load:
        report.facility, findings = _facility(report.site_load, report.energy, system)
    others = [finding for finding in report.findings if finding.code not in _CODES]
    before = sum(finding.severity != "info" for finding in others)
    report.findings = [*others[:before], *findings, *others[before:]]


def _facility(
    load: SiteLoad, energy: Energy, system: System
) -> tuple[Facility | None, list[Finding]]:
    if system == system.without_factors() and not (load.measured_pue or load.all_in_j):
        return None, []
    joules, overhead_j, all_in_j = np.outer(
        (load.total_j, load.overhead_j, load.all_in_j), load.shares
    )
    paid_j = paid_for(system, joules, overhead_j, all_in_j)
    cost, co2e_kg, water_l, findings = rates(
        system, load.edges_ns[:-1], load.edges_ns[1:], paid_j != 0
    )
    figures = Facility(
        it_j=load.total_j - load.overhead_j,
        cooling_j=load.cooling_j or None,
        pue=system.pue,
        measured_pue=load.measured_pue,
        measured_pue_low=load.measured_pue_low,
        measured_pue_high=load.measured_pue_high,
        measured_by=load.measured_by,
        currency=system.currency,
        price_from=_source(system.price_per_kwh),
        carbon_from=_source(system.carbon_g_per_kwh),
    )
    if system.pue or load.all_in_j:
        figures.energy_j, figures.low_j, figures.high_j = _sums(paid_j, energy)
        if figures.energy_j and figures.it_j > 0:
            figures.effective_pue = figures.energy_j / figures.it_j
    figures.cost, figures.cost_low, figures.cost_high = _sums(paid_j * cost, energy)
    figures.co2e_kg, figures.co2e_low_kg, figures.co2e_high_kg = _sums(paid_j * co2e_kg, energy)
    if load.all_in_j and not load.measured_pue:
        figures.effective_pue = None
    else:
        litres = (joules - overhead_j) * water_l
        figures.water_l, figures.water_low_l, figures.water_high_l = _sums(litres, energy)
    if figures.cooling_exceeds_pue and not load.all_in_j:
        message = (
            f"The run's cooling alone took more than a PUE of {figures.pue:g} allows, so the facility's"
            " energy is the total, with no other overhead. Check `pue`, and the cooling's `share`."
        )
        findings.append(Finding("pue_exceeded", "warning", message))
    return figures, findings


def _sums(amounts: Floats, energy: Energy) -> list[float | None]:
    """With the ends that follow from the energy's interval."""
    one, other = (
        amounts * (math.nan if end is None else end / (energy.attributed_j or 1.0))
        for end in (energy.attributed_low_j, energy.attributed_high_j)
    )
    # At a negative price, more energy costs less.
    sums = np.sum([amounts, np.minimum(one, other), np.maximum(one, other)], axis=1).tolist()
    return [None if math.isnan(each) else each for each in sums]


def _source(factor: FactorFile | float | None) -> str | None:
    if not isinstance(factor, FactorFile):
        return None
    return Path(factor.file).name + (f", {factor.column}" if factor.column else "")


def _at_wall_j(account: Account, joules: float | None = None) -> float:
    """Of those joules of it, or else of all."""
    efficiency = account.device.spec.conversion_eff if account.boundary == "dc" else None
    return (account.energy_j if joules is None else joules) / (efficiency or 1.0)
