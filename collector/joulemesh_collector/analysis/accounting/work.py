"""What the devices' own counters saw: bytes moved and work done."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from joulemesh_collector.analysis.accounting import gpus, tokens
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.curve import Integral, Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.windows import common
from joulemesh_proto.channels import BYTES, WORK, Channel
from joulemesh_proto.gpu_lists import GPUS
from joulemesh_proto.kubernetes import POD_UID

_STORAGE_BOUNDARIES = ("drive", "filesystem")


class Flow(NamedTuple):
    """A counter of work, over the time in which it counts for the run."""

    unit: str
    role: str
    """That moved it, if it is bytes."""
    series: Series
    spans: Sequence[Span]
    amount: float
    share: float
    """A device's work is the run's as far as its energy is. A pod's is all its own."""


def _bytes(account: Account) -> Iterable[tuple[Series, Integral]]:
    """What two sources read counts once, by the one that saw more of the phase.

    Sources may name a drive by its path or by its multipath map, so one of them gives all drives.
    """
    counters = (each for each in account.device.series if each.channel.quantity == BYTES)
    read = [(each, moved) for each in counters if (moved := each.integrate(account.spans))]
    drives: Counter[str] = Counter()
    for series, moved in read:
        if series.channel.boundary == "drive":
            drives[series.trace.source] += round(moved.amount)
    fullest = max(drives, key=drives.__getitem__, default=None)
    best: dict[tuple[str | None, ...], tuple[Series, Integral]] = {}
    for series, moved in read:
        channel = series.channel
        if channel.boundary == "drive" and series.trace.source != fullest:
            continue
        key = channel.boundary, channel.part or channel.name, channel.label("direction")
        if key not in best or moved.measured_s > best[key][1].measured_s:
            best[key] = series, moved
    return best.values()


def traffic(account: Account) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for series, moved in _bytes(account):
        channel = series.channel
        over = channel.label("fabric") or channel.boundary
        totals[f"{over}_{channel.label('direction') or 'total'}"] += moved.amount
    return dict(totals)


def flows(account: Account) -> Iterator[Flow]:
    """A pod's counter is its run's alone. One of a whole node is no pod's in particular."""
    device, visits = account.device, account.device.visits
    for series in device.series:
        if series.channel.quantity == WORK:
            uid = series.channel.label(POD_UID)
            spans = common((v.span for v in visits or () if v.stay.uid == uid), account.spans)
            if uid is None and (visits is None or any(not v.stay.pod for v in visits)):
                spans = account.spans
            if spans and (done := series.integrate(spans)):
                unit = series.channel.label("unit") or series.channel.name
                yield Flow(unit, "", series, spans, done.amount, 1.0 if uid else device.share)
    for series, moved in _bytes(account):
        if series.channel.boundary in _STORAGE_BOUNDARIES:
            yield Flow("bytes", device.role, series, account.spans, moved.amount, device.share)


class Work:
    """Of one phase, over the devices that were added."""

    def __init__(self, own_gpus: Sequence[str]) -> None:
        self._own_gpus = own_gpus
        self._done: dict[str, float] = defaultdict(float)
        self._bytes_by_role: dict[str, float] = defaultdict(float)
        self._own: dict[str, float] = defaultdict(float)
        """Without what is known to be the work of other GPUs."""
        self._node_wide: set[str] = set()
        """The units of counters that do not say which GPUs they cover."""
        self._mixed: set[str] = set()
        """The units of counters that cover both the run's GPUs and others that worked."""
        self._others_worked = False

    def add(self, accounts: Sequence[Account]) -> None:
        for account in accounts:
            has_own = bool(self._own_gpus or account.held)
            others = gpus.worked_by_others(account, self._own_gpus) if has_own else []
            self._others_worked |= bool(others)
            for unit, role, series, _, amount, share in flows(account):
                if role:
                    self._bytes_by_role[role] += share * amount
                else:
                    self._done[unit] += share * amount
                    if has_own:
                        # The energy of the run's own GPUs is not cut by the share either.
                        self._add_own(account, series.channel, unit, amount, others)

    def _add_own(
        self, account: Account, counter: Channel, unit: str, amount: float, others: list[str]
    ) -> None:
        if listed := counter.label(GPUS):
            covered = gpus.covered(account, listed.split(","))
            mine = {gpu.part for gpu in gpus.own(account, self._own_gpus)}
            if covered is not None and covered.isdisjoint(mine):
                return
            if amount and (covered is None or not covered.isdisjoint(others)):
                self._mixed.add(unit)
        elif amount and counter.label(POD_UID) is None:
            self._node_wide.add(unit)
        self._own[unit] += amount

    def _inseparable(self) -> set[str]:
        # One server may span nodes, and count on the first of them alone.
        return self._mixed | (self._node_wide if self._others_worked else set())

    def of_own_gpus(self) -> dict[str, float]:
        """What of `counted` is known to be the work of the run's own GPUs."""
        unknown = self._inseparable()
        own = {unit: amount for unit, amount in self._own.items() if unit not in unknown}
        own = tokens.once(own, self._done)
        if self._bytes_by_role and not self._others_worked:
            own["bytes"] = self.counted()["bytes"]
        return own

    def findings(self, stated_units: Collection[str]) -> Iterator[Finding]:
        unknown = tokens.once(dict.fromkeys(self._inseparable(), 0.0), self._done)
        if units := sorted(unknown.keys() - stated_units):
            message = (
                f"The count of {', '.join(units)} may hold the work of GPUs that are not the run's,"
                " so it is not divided by the energy of the run's own. Give each server a source of"
                " its own with `gpus = [...]`, as `joulemesh sensors` numbers them, or state the"
                " run's work with --work."
            )
            yield Finding("work_not_own", "warning", message)

    def counted(self) -> dict[str, float]:
        # What a node reads from a storage server passes that server's drives too.
        moved = {"bytes": max(self._bytes_by_role.values())} if self._bytes_by_role else {}
        return tokens.once(self._done) | moved
