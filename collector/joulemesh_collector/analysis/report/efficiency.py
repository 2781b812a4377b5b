"""A phase's work over each energy, or power set aside, that it can fairly be held against."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from joulemesh_collector.analysis.accounting import nesting
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.uncertainty.budget import Budget
from joulemesh_collector.model.report import EfficiencyDetail, Energy, PhaseReport
from joulemesh_collector.model.run import PERFORMANCE, Run, Transfer

Figure = tuple[str, float, EfficiencyDetail]

DIRECTED = re.compile(r"(?:\w+_)?(write|read)_(gb_per_s|iops)_per_\w+")
"""The key of a figure of writes alone, or of reads alone."""

_TOKENS = ("tokens", "output_tokens")
# Other names for a unit's `_per_joule`, with their factors.
_ALIASES = {
    "flops": ("gflops_per_w", 1e-9),
    **{unit: (f"{unit}_per_s_per_mw", 1e6) for unit in _TOKENS},
}
_COSTS = {
    "tokens": ("joules_per_token", 1),
    "output_tokens": ("joules_per_output_token", 1),
    "queries": ("millijoules_per_query", 1000),
}


def with_token_total(work: Mapping[str, float]) -> dict[str, float]:
    if "input_tokens" in work and "output_tokens" in work:
        return {"tokens": work["input_tokens"] + work["output_tokens"], **work}
    return dict(work)


def transfers(run: Run, phase: PhaseReport) -> list[Transfer]:
    """There are none if the user has stated other bytes than the log."""
    stated = run.facts.benchmark.transfers if run.facts.benchmark else ()
    own = [each for each in stated if each.phase == phase.name and each.bytes]
    whole = math.isclose(sum(each.bytes for each in own), phase.work.get("bytes", 0))
    return own if whole else []


def measured(
    phase: PhaseReport,
    moved: Sequence[Transfer],
    energy: Energy,
    ssds: int,
    budgets: Mapping[str, Budget],
) -> Iterator[Figure]:
    for prefix, denominator, joules in (
        ("", "total_j", energy.total_j),
        ("own_gpus_", "own_gpus_j", energy.own_gpus_j),
        ("gpu_", "by_part_j.gpu", energy.by_part_j.get("gpu")),
        ("storage_", "by_role_j.storage", energy.by_role_j.get("storage")),
        ("drive_", "by_part_j.drive", energy.by_part_j.get("drive")),
    ):
        if not joules:
            continue
        work = phase.own_gpus_work if denominator == "own_gpus_j" else phase.work
        low_j, high_j = budgets[denominator].interval(joules)
        boundary = prefix.rstrip("_") or energy.boundary
        for key, amount in _amounts(work, prefix, ssds, moved).items():
            high = amount / low_j if low_j else None
            detail = EfficiencyDetail(
                low=amount / high_j, high=high, denominator=denominator, boundary=boundary
            )
            yield prefix + key, amount / joules, detail
        for unit, (key, factor) in _COSTS.items():
            if not prefix and work.get(unit):
                each = factor / work[unit]
                detail = EfficiencyDetail(
                    low=each * low_j, high=each * high_j, denominator=denominator, boundary=boundary
                )
                yield key, each * joules, detail


def of_sums(work: Mapping[str, float], energy_j: Mapping[str, float]) -> dict[str, float]:
    """Each unit of work over the energy of the runs that did it."""
    found: dict[str, float] = {}
    for unit, done in work.items():
        if joules := energy_j[unit]:
            found |= {key: each / joules for key, each in _amounts({unit: done}, "", 0).items()}
            if done and unit in _COSTS:
                found[_COSTS[unit][0]] = _COSTS[unit][1] * joules / done
    return found


def _amounts(
    work: Mapping[str, float], prefix: str, ssds: int, moved: Sequence[Transfer] = ()
) -> dict[str, float]:
    """What to divide by joules, for each key."""
    amounts = {f"{unit}_per_joule": amount for unit, amount in work.items() if unit != "bytes"}
    for unit, (key, factor) in _ALIASES.items():
        if unit in work and (not prefix or unit == "flops"):
            amounts[key] = factor * work[unit]
    for rate, amount in _traffic(work, moved).items():
        amounts[f"{rate}_per_w"] = amount
        if ssds and prefix in ("", "storage_") and "gb_per_s" in rate:
            amounts[f"{rate}_per_w_per_ssd"] = amount / ssds
    return amounts


def _traffic(work: Mapping[str, float], moved: Sequence[Transfer]) -> dict[str, float]:
    """Gigabytes and I/Os, in all and in each direction, by the name of their rate."""
    amounts = {"gb_per_s": work["bytes"] / 1e9} if "bytes" in work else {}
    if moved and all(each.ios for each in moved):
        amounts["iops"] = sum(each.ios for each in moved)
    for each in moved:
        if each.direction:
            amounts[f"{each.direction}_gb_per_s"] = each.bytes / 1e9
        if each.direction and each.ios:
            amounts[f"{each.direction}_iops"] = each.ios
    return amounts


def set_directions_apart(run: Run, phases: Mapping[str, PhaseReport]) -> None:
    """Where writes and reads take turns, each is held against the energy of its own phases."""
    moved = {name: transfers(run, phase) for name, phase in phases.items()}
    whole, stated = phases[PERFORMANCE], moved.pop(PERFORMANCE)
    for key in list(whole.efficiency):
        if not (directed := DIRECTED.fullmatch(key)) or len(stated) < 2:
            continue
        direction, rate = directed.groups()
        amounts = {
            name: _traffic({}, own).get(f"{direction}_{rate}", 0.0)
            for name, own in moved.items()
            if [each.direction for each in own] == [direction]
        }
        if not math.isclose(sum(amounts.values()), _traffic({}, stated)[f"{direction}_{rate}"]):
            continue
        detail = whole.efficiency_detail[key]
        if not (value := _pooled(amounts, [phases[name].efficiency.get(key) for name in amounts])):
            del whole.efficiency[key], whole.efficiency_detail[key]
            continue
        details = [phases[name].efficiency_detail[key] for name in amounts]
        whole.efficiency[key] = value
        whole.efficiency_detail[key] = msgspec.structs.replace(
            detail,
            low=_pooled(amounts, [each.low for each in details]),
            high=_pooled(amounts, [each.high for each in details]),
            phases=list(amounts),
        )


def _pooled(amounts: Mapping[str, float], figures: Sequence[float | None]) -> float | None:
    """All the work over all the energy, from each phase's work and its figure."""
    costs = [done / each for done, each in zip(amounts.values(), figures, strict=True) if each]
    return sum(amounts.values()) / sum(costs) if len(costs) == len(amounts) else None


def provisioned_w(accounts: Sequence[Account]) -> dict[str, float]:
    """Of the "system" and of its "storage", each only if it is stated for all their devices."""
    inside = nesting.contents(accounts)

    def total(these: Sequence[Account]) -> float | None:
        each = [
            stated * a.device.share
            if (stated := a.device.spec.provisioned_w)
            else total(inside.get(a.device.name, ()))
            for a in these
        ]
        return sum(filter(None, each)) if each and None not in each else None

    storage = {a.device.name: a for a in accounts if a.device.role == "storage"}
    totals = {
        "system": total(inside.get(None, ())),
        "storage": total([a for a in storage.values() if a.device.within not in storage]),
    }
    return {name: watts for name, watts in totals.items() if watts}


def provisioned(phase: PhaseReport, moved: Sequence[Transfer]) -> Iterator[Figure]:
    """These rest on stated figures alone, and so have no interval."""
    for name, watts in phase.provisioned_w.items() if phase.duration_s else ():
        per_w = {unit: amount / phase.duration_s / watts for unit, amount in phase.work.items()}
        detail = EfficiencyDetail(denominator=f"provisioned_w.{name}", boundary=name)
        prefix = "storage_" if name == "storage" else ""
        for rate, amount in _traffic(phase.work, moved).items():
            yield f"{prefix}{rate}_per_provisioned_w", amount / phase.duration_s / watts, detail
        for unit in _TOKENS:
            if unit in per_w and not prefix:
                yield f"{unit}_per_s_per_provisioned_mw", 1e6 * per_w[unit], detail
