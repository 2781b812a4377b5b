"""Each served model's tokens over the energy of the GPUs that serve it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from joulemesh_collector.analysis.accounting import gpus, tokens
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Meter, part_name
from joulemesh_collector.analysis.report import efficiency
from joulemesh_collector.analysis.uncertainty import budget
from joulemesh_collector.analysis.uncertainty.budget import Budget
from joulemesh_collector.model.finding import Finding, some
from joulemesh_collector.model.report import ModelReport
from joulemesh_proto.channels import WORK
from joulemesh_proto.gpu_lists import GPUS
from joulemesh_proto.kubernetes import POD_UID
from joulemesh_proto.tokens import FRONTEND, MODEL, OUTPUT, STAGE

_AGREE = 0.1


@dataclass
class _Served:
    """Models whose energy cannot be told apart, with all the GPUs that serve any of them."""

    names: set[str]
    work: dict[str, float]
    stages: set[str | None]
    located: bool
    """Each of its counters names its GPUs, and they were read."""
    joules: dict[str, float] = field(default_factory=dict)
    """By GPU, under a name such as `gpu0@n01`."""
    budgets: list[Budget] = field(default_factory=list)

    def absorb(self, other: "_Served") -> None:
        self.names |= other.names
        self.work |= {unit: self.work.get(unit, 0.0) + done for unit, done in other.work.items()}
        self.stages |= other.stages
        self.located &= other.located
        self.joules |= other.joules
        self.budgets += other.budgets


class Models:
    """Of one phase, over the devices that were added. A run of pods has its own GPUs instead."""

    def __init__(self) -> None:
        self._by_workers: list[_Served] = []
        self._by_frontends: list[_Served] = []

    def add(self, accounts: Sequence[Account]) -> None:
        for account in accounts:
            counted = list(_counters(account))
            for of_frontends, kept in (False, self._by_workers), (True, self._by_frontends):
                own = (each for each in counted if tokens.has_workers(each.work) != of_frontends)
                for each in _joined(own, lambda served: served.joules):
                    meters = [m for m in account.parts.values() if _gpu(m, account) in each.joules]
                    each.budgets = [budget.of_meters(account, meters)]
                    kept.append(each)

    def reports(self) -> list[ModelReport]:
        return sorted(map(_report, self._served()), key=lambda each: each.name)

    def findings(self, stated_units: Collection[str]) -> Iterator[Finding]:
        served = self._served()
        if len(served) > 1 and (names := sorted(_name(s) for s in served if not s.located)):
            message = (
                f"The GPUs that serve {some(names)} are not known, so the efficiency is of all"
                " models together. Give each server's source its `gpus = [...]`."
            )
            yield Finding("model_gpus_unknown", "info", message)
        if names := sorted(_name(each) for each in served if each.stages == {"decode"}):
            message = (
                f"No prefill server of {some(names)} is read, so its tokens may be held against only"
                " the energy of decoding. Scrape those servers too, and put their nodes in the run."
            )
            yield Finding("prefill_elsewhere", "warning", message)
        if OUTPUT not in stated_units:
            yield from self._of_frontends()

    def _of_frontends(self) -> Iterator[Finding]:
        relayed = sum(each.work.get(FRONTEND + OUTPUT, 0.0) for each in self._by_frontends)
        done = sum(each.work.get(OUTPUT, 0.0) for each in self._by_workers)
        if self._by_workers and relayed > (1 + _AGREE) * done:
            message = (
                f"The frontend counted {relayed:,.0f} output tokens, and the workers that are read"
                f" {done:,.0f}, which alone count. Scrape every worker on the run's nodes."
            )
        elif not self._by_workers and any(not each.located for each in self._by_frontends):
            message = (
                "The tokens are a frontend's, so they fit the energy only if all of its workers are on"
                " the run's nodes. Scrape each worker instead, or give the source their `gpus`."
            )
        else:
            return
        yield Finding("frontend_tokens", "warning", message)

    def _served(self) -> list[_Served]:
        return _joined(self._by_workers or self._by_frontends, lambda each: each.names)


def _counters(account: Account) -> Iterator[_Served]:
    for series in account.device.series:
        channel = series.channel
        if channel.quantity != WORK or channel.label(POD_UID):
            continue
        unit = channel.label("unit") or ""
        if unit not in tokens.OF_FRONTEND and not tokens.has_workers([unit]):
            continue
        done = series.integrate(account.spans)
        listed = (channel.label(GPUS) or "").split(",")
        read = listed != [""] and gpus.covered(account, listed) is not None
        meters = gpus.named(account, listed) if read else []
        server = f"{channel.name.partition('/')[0]}@{account.device.name}"
        yield _Served(
            names={channel.label(MODEL) or server},
            work={unit: done.amount if done else 0.0},
            stages={channel.label(STAGE)},
            # A server that was not read has GPUs whose work is unknown.
            located=bool(read and done),
            joules={_gpu(meter, account): meter.energy_j for meter in meters},
        )


def _gpu(meter: Meter, account: Account) -> str:
    return f"{part_name(meter.channel)}@{account.device.name}"


def _joined(all_of: Iterable[_Served], keys: Callable[[_Served], Iterable[str]]) -> list[_Served]:
    """Those that have a key in common become one."""
    groups: list[_Served] = []
    for each in all_of:
        own, apart = set(keys(each)), []
        joined = _Served(set(), {}, set(), located=True)
        for group in groups:
            if own.isdisjoint(keys(group)):
                apart.append(group)
            else:
                # The old takes the new in, or a cluster's replicas would cost their square.
                group.absorb(joined)
                joined = group
        joined.absorb(each)
        groups = [*apart, joined]
    return groups


def _report(served: _Served) -> ModelReport:
    work = efficiency.with_token_total(tokens.once(served.work))
    report = ModelReport(name=_name(served), gpus=list(served.joules), work=work)
    if served.located:
        report.energy_j = joules = sum(served.joules.values())
        report.low_j, report.high_j = budget.combined(served.budgets).interval(joules)
        report.efficiency = efficiency.of_sums(work, dict.fromkeys(work, joules))
    return report


def _name(served: _Served) -> str:
    return " + ".join(sorted(served.names))
