"""What one family of devices has added to a run: pages that are settled, and a provisional tail."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from joulemesh_collector.analysis.accounting import gpus, pods, presence, work
from joulemesh_collector.analysis.accounting.account import Account, Device
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.membership import Member
from joulemesh_collector.model.run import Run, seconds_since
from joulemesh_collector.model.windows import common
from joulemesh_collector.pipeline.live import terms
from joulemesh_collector.pipeline.live.agents import FORGOTTEN_S, REACH_S, Agents, Front
from joulemesh_collector.pipeline.live.terms import Query, Term

PAGE_S = 900.0
"""Pages are counted from the run's start, so they are the same whoever looks, and whenever."""
_MARGIN_S = 60.0
"""The query reads so far beyond a page."""
_REST = 1 / 30
"""A tail that keeps needing the query is estimated for this share of its length in between."""

Key = tuple[str, str]
Sums = defaultdict[Key, float]
ENERGY, ESTIMATED, OWN_GPUS = ("energy", ""), ("estimated", ""), ("own gpus", "")
DEVICE_S, MEASURED_S = ("device seconds", ""), ("measured seconds", "")
WORK, BYTES = "work", "bytes"
"""With a unit, and with the role that moved them."""
PARTIAL, SIMULATED, READ, GPU_UNREAD = (
    ("partial", ""),
    ("simulated", ""),
    ("read", ""),
    ("no gpu", ""),
)
GPU_READ = "gpu"
"""With its name. These five are facts, which are true if they are there."""


def add(into: Sums, sums: Mapping[Key, float], times: float = 1.0) -> None:
    for key, amount in sums.items():
        into[key] += times * amount


class Spare:
    """The seconds that a look may spend on work that can wait. `with` spends them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    @property
    def left(self) -> bool:
        return self._seconds > 0

    def __enter__(self) -> None:
        self._seconds += time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._seconds -= time.monotonic()


@dataclass
class Stretch:
    """A family's accounts from some moment on, in a form that new readings can be added to."""

    end_s: float
    fixed: Sums = field(default_factory=lambda: Sums(float))
    """As of `end_s`, all that follows no channel."""
    per_s: Sums = field(default_factory=lambda: Sums(float))
    """How that goes on."""
    terms: list[tuple[Key, Term, float, float]] = field(default_factory=list)
    """Each with its weight, and its share of its device's measured time."""
    renew_s: float = np.inf
    enclosed: bool = True

    def sums(self, end_s: float) -> tuple[Sums, Sums]:
        """Without and with what later readings may still change."""
        firm, provisional = self.fixed.copy(), Sums(float)
        add(firm, self.per_s, end_s - self.end_s)
        for key, term, weight, share in self.terms:
            total = term.total(end_s)
            firm[key] += weight * term.known.amount
            provisional[key] += weight * (total.amount - term.known.amount)
            if key == ENERGY:
                provisional[ESTIMATED] += weight * total.amount - term.worth * total.measured
                provisional[MEASURED_S] += share * total.measured_s
        add(provisional, firm)
        return firm, provisional

    def power_w(self, end_s: float) -> float:
        each = (weight * t.rate_at(end_s) for key, t, weight, _ in self.terms if key == ENERGY)
        return sum(each, self.per_s.get(ENERGY, 0.0))


class Ledger:
    """Its times are the watch's seconds."""

    def __init__(self, agents: Agents, members: dict[str, Member], start_s: float) -> None:
        self.members, self._agents, self._start_s = members, agents, start_s
        self._settled_s = start_s
        self._settled, self._earlier = Sums(float), Sums(float)
        self.owed: list[Span] = []
        """Time of its total that the counters have skipped, and that is not yet added up."""
        self._tail: Stretch | None = None
        self._shape: object = None
        self._asked_s = self._rest_until_s = self._retry_s = -np.inf
        self._before = Sums(float)
        """What of the settled pages and the tail is in no counter."""
        self._skipped: Sums | None = None
        """The counters, while the time that they skip to is not yet known."""
        self.watched, self.so_far = Sums(float), Sums(float)
        self.power_w = 0.0

    def skip(self, to_s: float) -> None:
        """The counters go on from the next moment that is counted."""
        page_s = self._settled_s + max(0.0, (to_s - _MARGIN_S - self._settled_s) // PAGE_S) * PAGE_S
        if page_s > self._settled_s:
            self.owed.append((self._settled_s, page_s))
        self._settled_s, self._tail, self._skipped = page_s, None, self.watched

    def forget_tail(self) -> None:
        self._tail = None

    def settle(
        self, query: Query, run: Run, front: Front | None, end_s: float, spare: Spare
    ) -> None:
        """Turns the tail into pages. All of a run's are due at once, so they take turns."""
        known_s = min(end_s, self.final_s(front, end_s))
        if known_s - self._settled_s > 2 * PAGE_S + REACH_S:
            self.skip(known_s)
        while (behind_s := known_s - _MARGIN_S - self._settled_s) >= PAGE_S:
            if end_s < self._retry_s or not (spare.left or behind_s >= 2 * PAGE_S):
                break
            with spare:
                if (page := self._page(query, run, self._settled_s, known_s)) is not None:
                    add(self._settled, page)
                    self._settled_s, self._tail = self._settled_s + PAGE_S, None
                    if behind_s < 2 * PAGE_S:
                        self._followed(query, run, front, end_s)
                else:
                    self._retry_s = end_s + _MARGIN_S

    def advance(self, query: Query, run: Run, front: Front | None, end_s: float) -> None:
        """Up to `end_s`, which may lie beyond what its own agents have delivered."""
        tail = self._followed(query, run, front, end_s)
        firm, total = tail.sums(end_s)
        over = not run.open and self.final_s(front, end_s) >= end_s
        self.watched, self.so_far = self._settled.copy(), self._settled.copy()
        add(self.watched, total if over else firm)
        if self._skipped is not None:
            self._before = self.watched.copy()
            add(self._before, self._skipped, -1)
            self._skipped = None
        add(self.watched, self._before, -1)
        add(self.so_far, total)
        add(self.so_far, self._earlier)
        self.power_w = tail.power_w(end_s)

    def final_s(self, front: Front | None, end_s: float) -> float:
        """Up to when nothing more is expected. An agent that never came may still."""
        if front is None and all(each.spec.declared_w for each in self.members.values()):
            return end_s
        return max(front.final_s if front else -np.inf, end_s - FORGOTTEN_S)

    def catch_up(self, query: Query, run: Run, end_s: float) -> bool:
        """Adds up a page that is owed. False if that has to wait."""
        start_s, stop_s = self.owed[-1]
        if (page := self._page(query, run, start_s, end_s)) is None:
            return False
        add(self._earlier, page)
        add(self.so_far, page)
        self.owed[-1:] = [(start_s + PAGE_S, stop_s)] if start_s + 1.5 * PAGE_S < stop_s else []
        return True

    def _page(self, query: Query, run: Run, start_s: float, known_s: float) -> Sums | None:
        """None while later readings may still change it."""
        end_s = start_s + PAGE_S
        page = self._ask(query, run, (start_s, end_s), min(known_s, end_s + REACH_S))
        return page.sums(end_s)[1] if page.enclosed or known_s >= end_s + REACH_S else None

    def _followed(self, query: Query, run: Run, front: Front | None, end_s: float) -> Stretch:
        tail, shape = self._tail, front and front.shape
        read_s = min(end_s, front.ready_s) if front else -np.inf
        if tail and shape == self._shape and tail.end_s <= end_s:
            sound = [
                term.follow(self._agents, end_s) and not term.overdue(read_s)
                for _, term, _, _ in tail.terms
            ]
            amiss = not all(sound) and read_s > self._asked_s and end_s >= self._rest_until_s
            if not amiss and end_s < tail.renew_s and not (not run.open and read_s > self._asked_s):
                return tail
        tail = self._ask(query, run, (min(self._settled_s, end_s), end_s), end_s)
        self._tail, self._shape, self._asked_s = tail, shape, read_s
        self._rest_until_s = end_s + _REST * (end_s - self._settled_s)
        return tail

    def _ask(self, query: Query, run: Run, span: Span, known_s: float) -> Stretch:
        stays = [stay for name in self.members for stay in run.stays_by_node.get(name, ())]
        visits = [seconds_since(query.zero_ns, stay.window) for stay in stays]
        coming_s = (edge_s for visit in visits for edge_s in visit if edge_s >= span[1])
        stretch = Stretch(span[1], renew_s=min(coming_s, default=np.inf))
        if run.stays and (there := common(visits, [span])):
            span = there[0][0], there[-1][1]
        elif run.stays and not self._serves(query, run, span):
            return stretch
        if span[1] <= span[0]:
            stretch.renew_s = span[1]
            return stretch

        def visited(device: Device, origin_s: float) -> Device:
            origin_ns = query.line_ns(origin_s)
            own = presence.visits(run, device.name, origin_ns)
            if own == [] and device.name in run.devices:
                own = [presence.Visit(run.stays[0], (0.0, 0.0))]
            elif own == []:
                # Equipment counts while the run has a pod anywhere.
                own = [presence.Visit(s, seconds_since(origin_ns, s.window)) for s in run.stays]
            return replace(device, visits=own)

        asked = query.accounts(self.members, span, span, (self._start_s, known_s), visited)
        nodes = run.stays_by_node
        accounts = [pods.with_holdings(a) if a.device.name in nodes else a for a in asked.accounts]
        stretch.enclosed = asked.enclosed or span[1] < stretch.end_s
        lasts_s = terms.lasts_s(accounts, span[1] - asked.origin_s)
        # A meter that was too coarse for the first seconds may do for the first minutes.
        young_s = max(_MARGIN_S, 3 * (span[1] - span[0])) if _has_choice(accounts) else np.inf
        stretch.renew_s = min(stretch.renew_s, span[1] + min(lasts_s, young_s))
        _Planner(self._agents, stretch, asked.origin_s).add(accounts, run)
        return stretch

    def _serves(self, query: Query, run: Run, span: Span) -> bool:
        """Whether it is equipment, and the run had a pod anywhere then."""
        occupied = (seconds_since(query.zero_ns, stay.window) for stay in run.stays)
        return self.members.keys().isdisjoint(run.devices) and bool(common(occupied, [span]))


def _has_choice(accounts: Sequence[Account]) -> bool:
    """Whether a counter has yielded to the power beside it."""
    meters = (meter for account in accounts for meter in account.counted)
    return any(
        len(meter.members) > len(meter.feeds) and meter.feeds[0].series.channel.kind != "counter"
        for meter in meters
    )


class _Planner:
    """Turns accounts into a stretch, so that it adds up to what a report makes of them."""

    def __init__(self, agents: Agents, stretch: Stretch, origin_s: float) -> None:
        self._agents, self._stretch, self._origin_s = agents, stretch, origin_s

    def add(self, accounts: Sequence[Account], run: Run) -> None:
        fixed = self._stretch.fixed
        names = {each.device.name for each in accounts}
        wanted = [gpu for gpu in run.gpus if gpu.partition("@")[2] in ("", *names)]
        for account in accounts:
            if account.read:
                fixed[READ] = 1
            if any(each.trace.simulated for each in account.device.series):
                fixed[SIMULATED] = 1
            if account.counts:
                self._add_energy(account)
            self._add_gpus(account, wanted)
            self._add_work(account)

    def _add_energy(self, account: Account) -> None:
        stretch, seconds = self._stretch, account.duration_s
        if not seconds:
            return
        if not account.whole:
            stretch.fixed[PARTIAL] = 1
        steady = {ENERGY: account.steady_j} | ({} if account.declared_j else {DEVICE_S: seconds})
        add(stretch.fixed, steady)
        if self._lasts(account.spans):
            add(stretch.per_s, steady, 1 / seconds)
        feeds, worth = terms.feeds_of(account.counted), account.device.share * account.gain
        for term, scale in self._terms(feeds):
            term.worth = worth
            share = len(term.names) / sum(weight for _, weight, _ in feeds)
            self._keep(ENERGY, term, worth * scale, share)

    def _add_gpus(self, account: Account, wanted: Sequence[str]) -> None:
        if account.held and account.held.unknown:
            self._stretch.fixed[GPU_UNREAD] = 1
        for gpu, read in () if account.held else gpus.sighted(account, wanted):
            self._stretch.fixed[(GPU_READ, gpu) if read else GPU_UNREAD] = 1
        for term, scale in self._terms(terms.feeds_of(gpus.while_held(account, wanted))):
            self._keep(OWN_GPUS, term, scale)

    def _add_work(self, account: Account) -> None:
        by_key = grouped(
            work.flows(account), lambda f: (BYTES, f.role) if f.role else (WORK, f.unit)
        )
        for key, flows in by_key.items():
            for term, share in self._terms((each.series, each.share, each.spans) for each in flows):
                self._keep(key, term, share)

    def _terms(
        self, weighted: Iterable[tuple[Series, float, Sequence[Span]]]
    ) -> list[tuple[Term, float]]:
        """Their spans are in the accounts' seconds."""
        end_s, origin_s, shifted = self._stretch.end_s, self._origin_s, []
        for series, weight, spans in weighted:
            own = [(origin_s + start, origin_s + end) for start, end in spans]
            if self._lasts(spans):
                own[-1] = own[-1][0], end_s
            shifted.append((series, weight, own))
        return terms.terms_of(self._agents, shifted, origin_s, end_s)

    def _lasts(self, spans: Sequence[Span]) -> bool:
        return self._origin_s + spans[-1][1] >= self._stretch.end_s - 1e-6

    def _keep(self, key: Key, term: Term, weight: float, share: float = 0.0) -> None:
        entry = key, term, weight, share
        if term.goes_on:
            self._stretch.terms.append(entry)
        else:
            add(self._stretch.fixed, Stretch(0.0, terms=[entry]).sums(term.read_s)[1])
