"""Each device's power now, and the energy that it has been seen to draw while it was watched."""

import time
import zlib
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from joulemesh_collector.analysis.accounting import counted_power
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.curve import Integral, Span
from joulemesh_collector.model.live import DeviceEnergy, DevicePower, History, Metered
from joulemesh_collector.model.membership import Member, Tree
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.pipeline.live import terms
from joulemesh_collector.pipeline.live.agents import REACH_S, Agents, Front, Fronts
from joulemesh_collector.pipeline.live.history import Recent
from joulemesh_collector.pipeline.live.terms import POWER_S, Query, Term

_CHOICE_S = 60.0
"""Meters are chosen over at least so long, so a brief gap changes nothing, whoever looks into it."""
_RENEWED_S = 1800.0
_CATCH_UP_S = 1.0
"""Once a look has spent this long on the history, the rest waits for the next."""


@dataclass(slots=True)
class _Plan:
    """How a device's account follows from its channels."""

    of: Metered
    terms: list[tuple[Term, float]]
    counts: bool
    whole: bool
    gain: float
    offset_w: float
    held: Floats
    """What it adds to the history's numbers of devices."""
    coverage: float = 0.0
    """Of its last few seconds."""

    def take_j(self) -> float:
        """What has been measured since this was last asked."""
        joules = seconds = feeds = 0.0
        for term, weight in self.terms:
            joules += weight * term.known.measured
            seconds += len(term.names) * term.known.measured_s
            feeds += len(term.names)
            term.known = Integral()
        return max(0.0, self.gain * joules + self.offset_w * seconds / feeds)

    def power(self, end_s: float, age_s: float) -> DevicePower:
        read_w = sum(weight * term.rate_at(end_s) for term, weight in self.terms)
        return DevicePower(
            of=self.of,
            power_w=max(0.0, self.gain * read_w + self.offset_w),
            coverage=self.coverage,
            counted=self.counts,
            whole=self.whole,
            age_s=age_s,
        )


@dataclass
class _Family:
    """An outermost device with those in it, of which only one layer counts."""

    members: dict[str, Member]
    plans: list[_Plan] = field(default_factory=list)
    counted_s: float = -np.inf
    renew_s: float = -np.inf
    front: Front | None = None
    owed: Span | None = None
    """Time that the counters skipped, and that the history still lacks."""


class Devices:
    def __init__(self, agents: Agents, tree: Tree) -> None:
        self._agents, self._tree = agents, tree
        self._by_root: dict[str, _Family] = {}
        self._energy_j: dict[Metered, float] = defaultdict(float)
        self._recent = Recent()

    def advance(
        self, query: Query, fronts: Fronts, now_s: float
    ) -> tuple[list[DevicePower], list[DeviceEnergy]]:
        self._recent.move_to(int(now_s) + 1)
        roots = sorted(set(map(self._tree.root, fronts.by_device)))
        self._by_root = {root: self._by_root.get(root) or self._family(root) for root in roots}
        power = []
        for root, family in self._by_root.items():
            if (front := fronts.of(family.members)) is None:
                continue
            if family.front is None or family.front.shape != front.shape:
                family.renew_s = -np.inf
            if front.ready_s > family.counted_s and not self._follow(family, front.ready_s):
                self._ask(query, root, family, front.ready_s)
            family.front = front
            end_s = family.counted_s
            power += [
                p.power(end_s, now_s - end_s) for p in family.plans if p.coverage and front.live
            ]
        known = {name for family in self._by_root.values() for name in family.members}
        energy = [DeviceEnergy(*each) for each in self._energy_j.items() if each[0].device in known]
        return power, energy

    def history(self, query: Query, now_s: float) -> History | None:
        """Of the time that every family has been analysed for. Call it after `advance`."""
        first_s, began_s, start_s = self._recent.first_s, time.monotonic(), -np.inf
        for family in self._by_root.values():
            if family.owed and family.owed[1] > first_s:
                if time.monotonic() - began_s > _CATCH_UP_S:
                    start_s = max(start_s, family.owed[1])
                    continue
                span = max(first_s, family.owed[0]), family.owed[1]
                accounts, origin_s, _ = query.accounts(
                    family.members, span, span, (-np.inf, span[1])
                )
                for account in (each for each in accounts if each.counted):
                    self._note(account, self._plan(account, origin_s, span, {}), origin_s, span)
            family.owed = None
        live = (each.counted_s for each in self._by_root.values() if each.front and each.front.live)
        shift_s = (query.zero_ns + query.placer.wall.shift_at(query.line_ns(now_s))) / 1e9
        return self._recent.history(
            int(max(start_s, first_s)), int(min(live, default=now_s)), shift_s
        )

    def _family(self, root: str) -> _Family:
        return _Family(self._tree.metered([root, *self._tree.below(root)]))

    def _follow(self, family: _Family, end_s: float) -> bool:
        """By its plans. False if something is amiss, when what was added so far stays counted."""
        if end_s >= family.renew_s:
            return False
        for plan in family.plans:
            followed = all(
                term.follow(self._agents, end_s) and not term.overdue(end_s)
                for term, _ in plan.terms
            )
            self._count(plan)
            if not followed:
                return False
        edges = np.arange(family.counted_s, end_s + 1)
        for plan in family.plans:
            read = sum(len(term.names) for term, _ in plan.terms)
            plan.coverage = read / sum(weight * len(term.names) for term, weight in plan.terms)
            if plan.counts:
                joules = sum(weight * term.course(edges) for term, weight in plan.terms)
                watts = plan.gain * np.diff(joules) + plan.offset_w
                self._recent.add(int(edges[0]), watts, plan.held)
        family.counted_s = end_s
        return True

    def _ask(self, query: Query, root: str, family: _Family, end_s: float) -> None:
        """Counts on by the query, whose accounts are the new plans."""
        skips = end_s - family.counted_s > REACH_S
        # Not a moment earlier: the collector may have counted that before a restart.
        since_s = end_s if skips else family.counted_s
        reached_s = {
            (plan.of.device, name): max(term.until_s, end_s - REACH_S)
            for plan in (() if skips else family.plans)
            for term, _ in plan.terms
            for name in term.names
            if plan.counts
        }
        span = min(since_s, end_s - _CHOICE_S), end_s
        around = min([span[0], *reached_s.values()]), end_s
        accounts, origin_s, _ = query.accounts(family.members, span, around, (-np.inf, end_s))
        new = since_s, end_s
        made = [(a, self._plan(a, origin_s, new, reached_s)) for a in accounts if a.counted]
        # Nothing below can fail, so a stretch is either counted and passed, or neither.
        for account, plan in made:
            self._count(plan)
            self._note(account, plan, origin_s, new)
        if skips:
            family.owed = family.counted_s, end_s
        family.plans, family.counted_s = [plan for _, plan in made], end_s
        # Families take turns, so that no look renews them all.
        turn_s = _RENEWED_S - (end_s + zlib.crc32(root.encode())) % _RENEWED_S
        family.renew_s = end_s + min(turn_s, terms.lasts_s(accounts, end_s - origin_s))

    def _plan(
        self, account: Account, origin_s: float, span: Span, reached_s: dict[tuple[str, str], float]
    ) -> _Plan:
        """Over the span, or from where a device's channel has been counted to."""
        name, (since_s, end_s) = account.device.name, span
        feeds = [
            (series, weight, [(reached_s.get((name, series.channel.name), since_s), end_s)])
            for series, weight, _ in terms.feeds_of(account.counted)
        ]
        simulated = any(feed.series.trace.simulated for feed in account.feeds)
        lately = [(end_s - origin_s - POWER_S, end_s - origin_s)]
        measured_s = sum(seen.measured_s for s, _, _ in feeds if (seen := s.integrate(lately)))
        return _Plan(
            Metered(name, account.device.role, account.boundary or "", simulated),
            terms.terms_of(self._agents, feeds, origin_s, end_s),
            account.counts,
            account.whole,
            account.gain,
            account.offset_w,
            len(self._tree.leaves(name)) * np.array([1.0, account.whole, simulated]),
            min(1.0, measured_s / POWER_S / sum(weight for _, weight, _ in feeds)),
        )

    def _count(self, plan: _Plan) -> None:
        joules = plan.take_j()
        if plan.counts and (joules or plan.coverage):
            self._energy_j[plan.of] += joules

    def _note(self, account: Account, plan: _Plan, origin_s: float, span: Span) -> None:
        """Adds it to the history."""
        edges = np.arange(max(span[0], self._recent.first_s), span[1] + 1)
        if plan.counts and len(edges) > 1:
            since = edges - origin_s
            holes = (each.holes(since[0], since[-1]) for m in account.counted for each in m.curves)
            known = np.any([~counted_power.touched(since, each) for each in holes], axis=0)
            to_come_w = np.diff(
                sum(weight * term.after_known(edges) for term, weight in plan.terms)
            )
            watts = counted_power.mean_power_w(account, since) + plan.gain * to_come_w
            self._recent.add(int(edges[0]), watts, plan.held, known)
