"""The uncertainty budget: what may be wrong with a sum of meters, term by term."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Feed, Meter, read_meters
from joulemesh_collector.analysis.accounting.presence import STAMP_S
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.sampling_error import misplaced_j
from joulemesh_collector.analysis.uncertainty.accuracy import accuracy_of, supply_loss
from joulemesh_collector.model.report import Basis, Uncertainty, UncertaintyTerm

_DECLARED = 0.3
"""Assumed for a rating, which is not what a device draws, and for a share, which nobody metered."""
_FILE_CLOCK_S = 0.1
_UNALIGNED_CLOCK_S = 1.0
_PHASE_GROUPS = 10
UPWARD = ("supply", "standstill")
"""These only ever add energy."""
_ON_TOP = ("clock", *UPWARD)
"""These are worst cases and no spreads, so they do not add in quadrature."""
_OF_THE_TIME = ("sampling", "edges", "gaps", "frozen", "standstill", "clock")
"""These depend on when a span lies, and not only on its energy."""

_REMEDIES = {
    "supply": "state the meter's side (`boundary` wall or dc), or calibrate it against a wall meter"
    " (`joulemesh calibrate`)",
    "extrapolation": "calibrate the meter at this run's loads too",
    "meter": "calibrate the meter (`joulemesh calibrate`), state its `accuracy`, or use a better one",
    "sampling": "read more often, run for longer, or use a meter with an energy counter",
    "edges": "run for longer, or use a meter that refreshes more often",
    "gaps": "mend the source that failed; a second meter on the device fills its gaps",
    "frozen": "reset the meter that stood still, run for longer, or give the device a second meter",
    "standstill": "give the device a second meter, which tells a rest from a meter that froze",
    "declared": "meter the declared or shared devices, or state their `accuracy`",
    "disagreement": "find out which of the meters that disagree is right",
    "clock": "keep the agents connected at the run's edges, and the clocks of log files in step",
}
_POD_EDGES = "run for longer: Kubernetes gives the start and end of a pod only to the second"


@dataclass
class Budget:
    """95% half-widths in joules. Those of one term and group add up; groups are independent."""

    groups: dict[tuple[str, object], float] = field(default_factory=lambda: defaultdict(float))
    assumed: set[str] = field(default_factory=set)
    bases: set[Basis] = field(default_factory=set)
    pod_edges: bool = False
    """Most of a device's clock term comes from the whole seconds of its pods' times."""

    def add(self, other: "Budget") -> None:
        for key, joules in other.groups.items():
            self.groups[key] += joules
        self.assumed |= other.assumed
        self.bases |= other.bases
        self.pod_edges |= other.pod_edges

    def scaled(self, factor: float) -> "Budget":
        groups = defaultdict(float, {key: factor * each for key, each in self.groups.items()})
        return Budget(groups, set(self.assumed), set(self.bases), self.pod_edges)

    def term(self, name: str) -> float:
        return math.hypot(*[joules for (term, _), joules in self.groups.items() if term == name])

    @property
    def half_width_j(self) -> float:
        """Of all terms but the upward ones."""
        spreads = [joules for (term, _), joules in self.groups.items() if term not in _ON_TOP]
        return math.hypot(*spreads) + self.term("clock")

    def interval(self, joules: float) -> tuple[float, float]:
        half_j = self.half_width_j
        return max(0.0, joules - half_j), joules + half_j + sum(map(self.term, UPWARD))

    def describe(self) -> Uncertainty:
        present: dict[str, float] = {}
        for (name, _), joules in self.groups.items():
            present[name] = math.hypot(present.get(name, 0.0), joules)
        terms = [
            UncertaintyTerm(name, present[name], self._basis(name), name in UPWARD)
            for name in _REMEDIES
            if present.get(name)
        ]
        terms.sort(key=lambda term: -term.half_width_j)
        largest = terms[0].name if terms else None
        remedy = _REMEDIES.get(largest or "")
        if largest == "meter" and terms[0].basis == "calibrated":
            remedy = "calibrate the meter against a more accurate reference, or use a better one"
        if largest == "clock" and self.pod_edges:
            remedy = _POD_EDGES
        return Uncertainty(self.half_width_j, terms, largest, remedy)

    def _basis(self, name: str) -> Basis:
        if name == "meter":
            return next(b for b in ("assumed", "stated", "calibrated") if b in self.bases)
        if name in self.assumed or name in ("extrapolation", "frozen", *UPWARD):
            return "assumed"
        return "stated" if name == "declared" else "data"


def combined(budgets: Iterable[Budget]) -> Budget:
    total = Budget()
    for budget in budgets:
        total.add(budget)
    return total


def of_account(account: Account) -> Budget:
    budget, spec = of_meters(account, account.counted), account.device.spec
    if account.declared_j:
        budget.groups["declared", None] += (spec.accuracy or _DECLARED) * account.declared_j
    elif account.device.share < 1:
        budget.groups["declared", None] += _DECLARED * account.energy_j
    if budget.term("declared") and not (account.declared_j and spec.accuracy):
        budget.assumed.add("declared")
    return budget


def of_part(account: Account, spans: Sequence[Span], energy_j: float) -> Budget:
    """Of that much of what a device drew in some of the account's time."""
    budget = of_account(account).scaled(energy_j / account.energy_j)
    members = [series for meter in account.counted for series in meter.members]
    if list(spans) != account.spans and (meters := read_meters(members, spans)):
        drawn_j = account.device.share * sum(meter.energy_j for meter in meters)
        then = of_meters(account, meters).scaled(energy_j / drawn_j if drawn_j else 0.0)
        for key in {*budget.groups, *then.groups}:
            if key[0] in _OF_THE_TIME:
                budget.groups[key] = then.groups[key]
    return budget


def of_gpus_in_split(account: Account, moved_j: float) -> Budget:
    """The GPUs' own meters decide that much of a run's part of a node."""
    budget, gpus = Budget(), account.parts_of("gpu")
    if moved_j and gpus and account.whole:
        accuracy, _ = accuracy_of(gpus[0], account.device.spec, counted=False)
        budget.groups["meter", (account.device.role, "gpu")] = accuracy * moved_j
    return budget


def of_meters(account: Account, meters: Iterable[Meter]) -> Budget:
    budget, device = Budget(), account.device
    groups, share, bound_s = budget.groups, device.share, device.clock_bound_s
    budget.pod_edges = device.visits is not None and bound_s is not None and bound_s < 2 * STAMP_S
    terms_j: dict[str, float] = defaultdict(float)
    for meter in meters:
        counted = meter in account.counted
        accuracy, basis = accuracy_of(meter, device.spec, counted=counted)
        joules, gain = share * meter.energy_j, 1.0
        if counted and (correction := account.correction):
            accuracy, joules, gain = correction.fit.accuracy, account.energy_j, account.gain
            terms_j["extrapolation"] += share * correction.extrapolation_j
        elif counted:
            terms_j["supply"] += supply_loss(meter, device.spec) * joules
        if gain_j := accuracy * joules:
            # Like meters share their error, so it does not average away over a cluster.
            groups["meter", (device.role, meter.channel.boundary if meter.part else None)] += gain_j
        budget.bases.add(basis)
        terms_j["gaps"] += joules * (1 - 1 / meter.scale)
        terms_j["disagreement"] += share * meter.disputed_j
        weight = share * gain * meter.scale
        for feed in meter.feeds:
            doubt, off_s = feed.doubt, bound_s
            if doubt.sampling:
                groups["sampling", _sampling_phase(feed)] += weight * doubt.sampling
            terms_j["edges"] += weight * doubt.edges
            terms_j["gaps"] += weight * doubt.gaps
            terms_j["frozen"] += weight * doubt.frozen
            terms_j["standstill"] += weight * doubt.standstill
            if off_s is None:
                budget.assumed.add("clock")
                off_s = _FILE_CLOCK_S if feed.series.from_file else _UNALIGNED_CLOCK_S
            terms_j["clock"] += weight * misplaced_j(feed.series, feed.spans, off_s)
    groups |= {(term, None): joules for term, joules in terms_j.items() if joules}
    return budget


def _sampling_phase(feed: Feed) -> int:
    """Nodes that work in step and are read at the same moments miss the same things."""
    series = feed.series
    first = series.block.first_in_run_s(series.row)
    return int(first / series.refresh_s * _PHASE_GROUPS % _PHASE_GROUPS) if series.refresh_s else 0
