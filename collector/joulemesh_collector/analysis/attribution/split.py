"""Splits devices' energy among their holders. Reports and usage both get their parts here."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from joulemesh_collector.analysis.accounting import nesting
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.account import account as account_over
from joulemesh_collector.analysis.accounting.counted_power import touched
from joulemesh_collector.analysis.accounting.meters import COVERAGE_SLACK
from joulemesh_collector.analysis.attribution import stretches
from joulemesh_collector.analysis.attribution.shares import Share
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.uncertainty import budget
from joulemesh_collector.analysis.uncertainty.budget import Budget
from joulemesh_collector.model.grouping import added_up
from joulemesh_collector.model.holder import Holder, Use
from joulemesh_collector.model.run import seconds_since
from joulemesh_collector.model.trace import Floats


@dataclass
class Part:
    """What of one device is one run's."""

    run: str | None
    """None for what no run holds."""
    account: Account
    energy_j: float
    measured_j: float
    budget: Budget
    counting: Account | None = None
    """The device whose meter counts for it: itself, or one around it."""


class Division(NamedTuple):
    """Of a node: each holder's share between each two edges."""

    edges: Floats
    shares: list[dict[str, Share]]
    gpus: list[str]
    """The parts that the shares are of."""


class _Whole(NamedTuple):
    """A device that counts, with all that lies in it."""

    unallocated: Part
    """All of it, until the parts are taken out."""
    parts: list[Part]


class _Equipment(NamedTuple):
    """It waits until its nodes have been divided."""

    whole: _Whole
    account: Account
    holders: list[Holder]
    edges: Floats
    joules: Floats
    per_joule: Budget


class Split:
    """Of one phase or window, in seconds since `origin_ns`."""

    def __init__(
        self, holders: Sequence[Holder], wanted: Collection[str], origin_ns: int, *, rest: bool
    ) -> None:
        """Only `wanted` runs get parts, and none while it is inside another such.

        With `rest` the parts add up to the meters, but for long gaps in the readings: the other
        outermost runs have what the wanted ones leave of theirs, and what no run holds is a part.
        """
        self._wanted, self._origin_ns, self._rest = wanted, origin_ns, rest
        self._holders = {each.id: each for each in holders}
        self._on: dict[str, list[Holder]] = defaultdict(list)
        for each in holders:
            for name in (*each.nodes, *each.equipment):
                self._on[name].append(each)
        self._wholes: list[_Whole] = []
        self._equipment: list[_Equipment] = []
        self.divisions: dict[str, Division] = {}
        self.unknown_gpus: set[str] = set()
        """The nodes on which a run names GPUs that were not read."""
        self.unread_s: dict[str, float] = {}
        """By device, the time that is left out of the rest."""

    def add(self, family: Sequence[Account]) -> None:
        """Settled accounts, which may be released afterwards."""
        inside = nesting.contents(family)

        def metered_in(outer: Account) -> list[Account]:
            found = inside.get(outer.device.name, ())
            return [a for each in found for a in ([each] if each.metered else metered_in(each))]

        def visit(account: Account, whole: _Whole | None, apart: frozenset[str]) -> None:
            name = account.device.name
            if account.counts:
                self._wholes.append(whole := _Whole(self._unallocated(account), []))
            holders = [each for each in self._on.get(name, ()) if each.id not in apart]
            contents = metered_in(account) if account.metered else []
            if account.device.spec.role in (None, "node"):
                self._add_node(whole, account, contents, holders)
            elif whole and account.metered:
                # A stated share is of all that passes its meter, other people's nodes too.
                stating = [h for h in holders if name in inside and (_use(h, name).share or 1) < 1]
                apart |= {each.id for each in stating}
                self._add_equipment(whole, account, [], stating)
                self._add_equipment(
                    whole, account, contents, [h for h in holders if h.id not in apart]
                )
            for inner in inside.get(name, ()):
                visit(inner, whole, apart)

        for outermost in inside.get(None, ()):
            visit(outermost, None, frozenset())

    def parts(self) -> Iterator[Part]:
        """Ask once, when all devices have been added."""
        for each in self._equipment:
            self._follow_nodes(each)
        for rest, parts in self._wholes:
            all_j, taken_j = rest.energy_j, sum(each.energy_j for each in parts)
            measured_j = sum(each.measured_j for each in parts)
            # A rack's trays may read more than its own meter, which is the one that counts.
            scale = all_j / taken_j if self._rest and taken_j > all_j else 1.0
            for part in _without_negatives(parts, scale):
                part.counting = rest.account
                yield part
            if self._rest and (left_j := all_j - scale * taken_j) > 1e-12 * all_j:
                measured_j = min(left_j, max(0.0, rest.measured_j - scale * measured_j))
                doubt = rest.budget.scaled(left_j / all_j)
                yield Part(None, rest.account, left_j, measured_j, doubt, rest.account)

    def inside(self, run: str) -> tuple[str, ...]:
        """The runs of which it is a part, with a pod that its GPUs showed it to be in."""
        return self._holders[run].inside

    def _unallocated(self, account: Account) -> Part:
        if not (self._rest and account.metered):
            return Part(None, account, 0.0, 0.0, Budget())
        gaps, held = stretches.unread(account), list[Span]()
        for each in self._on.get(account.device.name, ()) if gaps else ():
            held += self._times(each, account.device.name)
        edges = stretches.edges_of(account, [*gaps, *held])
        kept = touched(edges, held) | ~touched(edges, gaps)
        if not kept.all():
            self.unread_s[account.device.name] = float(np.diff(edges)[~kept].sum())
        energy_j, measured_j = stretches.device_j(account, edges)[:, kept].sum(axis=1).tolist()
        doubt = _budget(account, stretches.spans_of(edges, kept), energy_j)
        return Part(None, account, energy_j, measured_j, doubt)

    def _times(self, holder: Holder, device: str) -> list[Span]:
        """A run of pods uses its equipment while any pod is there."""
        own = (s.window for s in holder.stays if s.node == device or device in holder.equipment)
        windows = own if holder.stays else [holder.window]
        return [seconds_since(self._origin_ns, each) for each in windows]

    def _charges(self, run: str, there: Collection[str]) -> Iterator[tuple[str, int]]:
        """The runs whose parts its joules are added to (1) or taken from (-1)."""
        outers = [each for each in self._holders[run].inside if each in there]
        if run in self._wanted and not any(each in self._wanted for each in outers):
            yield run, 1
            if self._rest and outers:
                yield self._outermost(run, there), -1
        elif self._rest and not outers:
            yield run, 1

    def _outermost(self, run: str, there: Collection[str]) -> str:
        outer = next((each for each in self._holders[run].inside if each in there), None)
        return self._outermost(outer, there) if outer else run

    def _add_node(
        self, whole: _Whole | None, account: Account, contents: list[Account], charged: list[Holder]
    ) -> None:
        name = account.device.name
        if not (holders := self._on.get(name)):
            return
        gpus = stretches.gpus_of(account)
        held = stretches.tenancies(account, [gpu for gpu, _ in gpus], holders, self._origin_ns)
        self._holders |= {each.holder.id: each.holder for each in held}
        if account.device.role == "node" and any(each.unknown for each in held):
            self.unknown_gpus.add(name)
        edges = stretches.edges_of(account, (each.span for each in held))
        shares = stretches.shares_by_stretch(name, held, edges, len(gpus))
        self.divisions[name] = Division(edges, shares, [gpu.part for gpu, _ in gpus])
        if not (whole and account.metered):
            return
        drawn = _less_contents(account, contents, edges)
        pools = np.zeros((len(gpus) + 1, len(shares)))
        if any(min(share) < max(share) for each in shares for share in each.values()):
            for row, (_, meter) in enumerate(gpus):
                pools[row] = stretches.meter_j(meter, account, edges)[0] if meter else 0
        pools[-1] = drawn[0] - pools.sum(axis=0)
        ids = {each.id for each in charged}
        got: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
        inside, measured = touched(edges, account.spans), _measured_shares(drawn)
        for number, (there, pool) in enumerate(zip(shares, pools.T.tolist(), strict=True)):
            for run, joules in self._joules(there, pool).items() if inside[number] else ():
                for payer, sign in self._charges(run, there) if run in ids else ():
                    share = there[run]
                    of_gpus_j = sum((s - share[-1]) * j for s, j in zip(share, pool, strict=True))
                    got[payer].append((number, sign * joules, of_gpus_j))
        for run, own in got.items():
            numbers, joules_of, of_gpus = map(np.array, zip(*own, strict=True))
            energy_j, doubt = float(joules_of.sum()), Budget()
            if run in self._wanted:
                flags = np.bincount(numbers, minlength=len(shares)) > 0
                doubt = _budget(account, stretches.spans_of(edges, flags), energy_j)
                doubt.add(budget.of_gpus_in_split(account, abs(float(of_gpus.sum()))))
            measured_j = float(joules_of @ measured[numbers])
            whole.parts.append(Part(run, account, energy_j, measured_j, doubt))

    def _joules(self, there: Mapping[str, Share], pool: Sequence[float]) -> dict[str, float]:
        """Where the meter lags its GPUs, the rest may be negative. No part is, and they still add up."""
        plain = {r: sum(s * j for s, j in zip(own, pool, strict=True)) for r, own in there.items()}
        outermost = [plain[run] for run in there if self._outermost(run, there) == run]
        positive_j = sum(max(0.0, each) for each in (*outermost, sum(pool) - sum(outermost)))
        scale = max(0.0, sum(pool)) / positive_j if positive_j else 0.0
        found: dict[str, float] = {}
        for run, joules in plain.items():
            outers = [found[outer] for outer in self._holders[run].inside if outer in found]
            found[run] = min([max(0.0, joules) * scale, *outers])
        return found

    def _add_equipment(
        self, whole: _Whole, account: Account, contents: list[Account], holders: list[Holder]
    ) -> None:
        if holders:
            name = account.device.name
            edges = stretches.edges_of(account, (s for h in holders for s in self._times(h, name)))
            joules = _less_contents(account, contents, edges)
            per_joule = _budget(account, account.spans, 1.0)
            self._equipment.append(_Equipment(whole, account, holders, edges, joules, per_joule))

    def _follow_nodes(self, equipment: _Equipment) -> None:
        """Each node in use has a portion of it, which goes as the rest of that node does."""
        whole, account, holders, edges, joules, per_joule = equipment
        name = account.device.name
        portions: dict[str, Floats] = defaultdict(lambda: np.zeros(len(edges) - 1))
        weights: dict[str, dict[str, float]] = defaultdict(dict)
        for holder in holders:
            nodes, share = (use := _use(holder, name)).nodes, use.share
            weight = share / max(1, len(nodes)) if share else 1.0
            # A run of no node that it serves uses it directly.
            for node in nodes or [name]:
                weights[node][holder.id] = weight
                key = node if nodes else f"{name} {(holder.inside or [holder.id])[-1]}"
                for span in self._times(holder, node):
                    own = portions[key][stretches.between(edges, span)]
                    np.maximum(own, weight, out=own)
        asked = np.maximum(1.0, sum(portions.values(), np.zeros(len(edges) - 1)))
        running = np.c_[np.zeros(2), (joules / asked).cumsum(axis=1)]
        got: dict[str, Floats] = defaultdict(lambda: np.zeros(2))
        for node, weight_of in weights.items():
            division = self._direct(name, weight_of, edges) if node == name else None
            if (division := division or self.divisions.get(node)) is None:
                continue
            drawn = np.diff([np.interp(division.edges, edges, row) for row in running]).T
            for there, each_j in zip(division.shares, drawn, strict=True):
                for run in there.keys() & weight_of.keys():
                    for payer, sign in self._charges(run, there):
                        got[payer] += sign * weight_of[run] * there[run][-1] * each_j
        for run, own in got.items():
            energy_j, measured_j = own.tolist()
            doubt = per_joule.scaled(abs(energy_j))
            whole.parts.append(Part(run, account, energy_j, measured_j, doubt))

    def _direct(self, name: str, runs: Collection[str], edges: Floats) -> Division:
        shares: list[dict[str, Share]] = [{} for _ in edges[1:]]
        for run in runs:
            for span in self._times(self._holders[run], name):
                for there in shares[stretches.between(edges, span)]:
                    there[run] = [1.0]
        return Division(edges, shares, [])


def _without_negatives(parts: Sequence[Part], scale: float) -> Iterator[Part]:
    """Where a container reads less than its contents, they make up for it."""
    net_j = added_up((part.run, part.energy_j) for part in parts)
    positive_j = added_up((part.run, max(0.0, part.energy_j)) for part in parts)
    for part in parts:
        kept = max(0.0, net_j[part.run]) / positive_j[part.run] if part.energy_j > 0 else 0.0
        part.energy_j *= scale * kept
        part.measured_j *= scale * kept
        yield part


def _use(holder: Holder, name: str) -> Use:
    """A run's own description may have taken the device for a node."""
    return holder.equipment.get(name) or Use((), holder.nodes[name])


def _less_contents(account: Account, contents: Sequence[Account], edges: Floats) -> Floats:
    joules = stretches.device_j(account, edges)
    if not contents:
        return joules
    inside, seconds = touched(edges, account.spans), np.diff(edges)
    own_j, known = joules[0], inside
    for each in contents:
        if each.spans == account.spans:
            own_j = own_j - stretches.device_j(each, edges)[0]
        else:
            # A report has a node only while its run held it, and the rack feeds it at other times
            # too. If it was not read then, it may have been off, and the loss is taken as usual.
            throughout = account_over(replace(each.device, visits=None), account.spans)
            drawn_j, read_j = stretches.device_j(throughout, edges)
            own_j, read = own_j - drawn_j, read_j >= (1 - COVERAGE_SLACK) * drawn_j
            known = known & (touched(edges, each.spans) | read)
    usual_w = own_j[known].sum() / seconds[known].sum() if known.any() else 0.0
    own_j = np.where(known, own_j, usual_w * seconds * inside)
    return np.array([own_j, own_j * _measured_shares(joules) * known])


def _measured_shares(joules: Floats) -> Floats:
    shares: Floats = (joules[1] / np.where(joules[0] != 0, joules[0], 1)).clip(0, 1)
    return shares


def _budget(account: Account, spans: Sequence[Span], energy_j: float) -> Budget:
    """Of that much of what the device drew in those spans."""
    return budget.of_part(account, spans, energy_j) if spans and account.energy_j else Budget()
