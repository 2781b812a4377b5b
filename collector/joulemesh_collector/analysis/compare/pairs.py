"""Two groups against each other: the ratio of their means, and all that may be wrong with it."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from joulemesh_collector.analysis.compare import fairness, meters
from joulemesh_collector.analysis.compare.samples import LASTING, RISK, Sample
from joulemesh_collector.analysis.compare.scatter import Scatter, between, quantile
from joulemesh_collector.model.comparison import Change, Terms, Verdict
from joulemesh_collector.model.finding import Finding

_WIDEST = 30.0
"""Two wild repeats can give a half-width whose exponential overflows."""
_MOST_REPEATS = 1000
_LUCK = quantile(0.4)
"""So many standard errors to spare settle a question four times in five."""


class Match:
    """`risk` is the chance that an interval misses the true ratio."""

    def __init__(self, a: Sample, b: Sample, risk: float, terms: Terms) -> None:
        self._a, self._b, self._risk = a, b, risk
        recorded = all(each.recorded for each in (*a.repeats, *b.repeats))
        known = terms.meters == "auto" and recorded and len(a.identities | b.identities) == 1
        self.same_meters = terms.meters == "same" or known
        self.findings: list[Finding] = []
        if a.energy and b.energy:
            both, firsts = f"{a.label} and {b.label}", (a.runs[0], b.runs[0])
            self.findings += fairness.of_meters(both, firsts, self.same_meters, a.metric)
            self.findings += fairness.of_work(both, a.repeats, b.repeats, a.metric)
        every = (*a.findings, *b.findings, *self.findings)
        self.obstacles = list(dict.fromkeys(f.code for f in every if f.severity == "error"))
        self.judged = False
        if a.energy and b.energy and a.time and b.time and (terms.anyway or not self.obstacles):
            self.judged = True
            self._energies, self._times = (a.energy, b.energy), (a.time, b.time)
            self._weigh()
            self.findings += self._remarks(unproven=terms.meters == "auto" and not recorded)

    def energy(self, spread: float | None = None) -> Change:
        """`spread` is the half-width that the repeats leave, if it is not this pair's alone."""
        a, b = self._energies
        return self._energy(a, b, between(a, b, self._risk) if spread is None else spread)

    def time(self) -> Change:
        a, b = self._times
        return _change(a, b, {"spread": between(a, b, self._risk)}, {"work": self._work}, {})

    def repeats_needed(self, line: float) -> int | None:
        """Of each group, for the interval of the energy to clear `line` if the means hold."""
        now = self._energies
        if any(each.spread is None for each in now):
            return None

        def settles(count: int) -> bool:
            a, b = (replace(each, count=count) for each in now)
            spread = between(a, b, self._risk) + _LUCK * math.sqrt(a.variance + b.variance)
            change = self._energy(a, b, spread)
            return not change.low <= line <= change.high

        counts = range(min(each.count for each in now) + 1, _MOST_REPEATS + 1)
        at = bisect.bisect_left(counts, True, key=settles)
        return counts[at] if at < len(counts) else None

    def _weigh(self) -> None:
        a, b = self._a, self._b
        mismatch = fairness.work_mismatch(a.repeats, b.repeats, a.metric)
        self._work = 0.0 if "different_work" in self.obstacles else mismatch
        self._lasting = {name: math.hypot(a.terms[name], b.terms[name]) for name in LASTING}
        if self.same_meters:
            self._lasting |= meters.uncancelled(a.runs, b.runs)
        self._worst = {"clock": a.terms["clock"] + b.terms["clock"], "work": self._work}
        supplies = a.terms["supply"], b.terms["supply"]
        # One meter is on the same side of its supply in both groups.
        supplies = (0.0, 0.0) if self.same_meters and all(supplies) else supplies
        self._upward = {
            "supply": supplies,
            "standstill": (a.terms["standstill"], b.terms["standstill"]),
        }

    def _energy(self, a: Scatter, b: Scatter, spread: float) -> Change:
        each_a, each_b = self._a.terms["sampling"], self._b.terms["sampling"]
        sampling = math.hypot(each_a / a.count**0.5, each_b / b.count**0.5)
        wider = quantile(self._risk) / quantile(RISK)
        widths = {name: half * wider for name, half in self._lasting.items()}
        widths |= {"sampling": sampling * wider, "spread": spread}
        if a.count > 1 < b.count:
            # The repeats' scatter has the sampling error in it.
            del widths[min("sampling", "spread", key=widths.__getitem__)]
        return _change(a, b, widths, self._worst, self._upward)

    def _remarks(self, *, unproven: bool) -> Iterator[Finding]:
        if self.obstacles:
            message = "`--anyway` compares despite the errors above, which no interval allows for."
            yield Finding("compared_anyway", "warning", message)
        if unproven and len(set(map(meters.devices, (*self._a.runs, *self._b.runs)))) == 1:
            message = (
                "The devices have the same names, which does not prove that the same meters read"
                " them. If the very same did, `--meters same` lets their errors cancel."
            )
            yield Finding("meters_named_alike", "info", message)


def inverse(of: Change) -> Change:
    """The change of a rate, from that of what each unit costs."""
    turned: dict[Verdict, Verdict] = {"less": "more", "more": "less"}
    ratios = (max(1 + each, math.exp(-_WIDEST)) for each in (of.change, of.high, of.low))
    change, low, high = (1 / ratio - 1 for ratio in ratios)
    return Change(change, low, high, turned.get(of.verdict, of.verdict), of.terms)


def _change(
    a: Scatter,
    b: Scatter,
    widths: dict[str, float],
    worst: dict[str, float],
    upward: dict[str, tuple[float, float]],
) -> Change:
    """`widths` add in quadrature, and the `worst` cases go on top.

    `upward` has the shares by which each group may have drawn more than its meters show.
    """
    ratio = b.mean / a.mean
    factor = math.exp(min(_WIDEST, math.hypot(*widths.values()) + sum(worst.values())))
    more_a, more_b = (1 + sum(pair[side] for pair in upward.values()) for side in (0, 1))
    low, high = ratio / factor / more_a - 1, ratio * factor * more_b - 1
    verdict: Verdict = "less" if high < 0 else "more" if low > 0 else "unclear"
    if verdict != "unclear" and None in (a.spread, b.spread):
        verdict = "unrepeated"
    larger = {name: max(pair) for name, pair in upward.items()}
    terms = sorted((widths | worst | larger).items(), key=lambda term: -term[1])
    return Change(ratio - 1, low, high, verdict, {name: half for name, half in terms if half})
