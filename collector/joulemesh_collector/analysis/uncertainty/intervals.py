"""The 95% interval of a phase's total, of each part of it, and of its energy above idle."""

import math
from collections.abc import Mapping, Sequence

from joulemesh_collector.analysis.accounting import gpus
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.uncertainty import budget
from joulemesh_collector.analysis.uncertainty.budget import Budget
from joulemesh_collector.model.report import Energy

_SYSTEMATIC = ("meter", "declared")
_ROUNDING = 1e-7
"""Sums that differ by less, as those of a counter that has run for years do, are the same."""


def add_device(budgets: Mapping[str, Budget], account: Account, own_gpus: Sequence[str]) -> Budget:
    """To the total's, and that of each other energy that work is set against. Gives its own."""
    whole = budget.of_account(account)
    if account.counts:
        budgets["total_j"].add(whole)
    if account.device.role == "storage":
        budgets["by_role_j.storage"].add(whole)
    parts = {f"by_part_j.{each}": account.parts_of(each) for each in ("gpu", "drive")}
    for name, meters in {"own_gpus_j": gpus.while_held(account, own_gpus), **parts}.items():
        if meters:
            budgets[name].add(budget.of_meters(account, meters))
    return whole


def add_baseline(energy: Energy, duration_s: float, idle: Energy, idle_s: float) -> None:
    """A meter's gain is the same in both phases, so it scales the difference and no more."""
    scale = duration_s / idle_s
    energy.idle_power_w = idle.total_j / idle_s
    steady = math.isclose(energy.total_j, scale * idle.total_j, rel_tol=_ROUNDING)
    energy.dynamic_j = 0.0 if steady else energy.total_j - scale * idle.total_j
    busy, calm = _terms(energy), _terms(idle)
    spreads = [
        busy.get(name, 0) - scale * calm.get(name, 0)
        if name in _SYSTEMATIC
        else math.hypot(busy.get(name, 0), scale * calm.get(name, 0))
        for name in (busy | calm).keys() - {"clock", *budget.UPWARD}
    ]
    half_j = math.hypot(*spreads) + busy.get("clock", 0) + scale * calm.get("clock", 0)
    supply_j = busy.get("supply", 0) - scale * calm.get("supply", 0)
    below_j = half_j + max(0.0, -supply_j) + scale * calm.get("standstill", 0)
    above_j = half_j + max(0.0, supply_j) + busy.get("standstill", 0)
    energy.dynamic_low_j = energy.dynamic_j - below_j
    energy.dynamic_high_j = energy.dynamic_j + above_j


def _terms(energy: Energy) -> dict[str, float]:
    return {t.name: t.half_width_j for t in energy.uncertainty.terms} if energy.uncertainty else {}
