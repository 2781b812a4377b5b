"""Adds the devices' accounts up to the system's energy, and names its boundary."""

from collections.abc import Sequence

from joulemesh_collector.analysis.accounting import gpus, nesting
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.model.grouping import added_up
from joulemesh_collector.model.report import Energy, Side
from joulemesh_proto.channels import UNSTATED


def system_energy(accounts: Sequence[Account], own_gpus: Sequence[str]) -> Energy | None:
    """None when no meter read anything: declared figures alone are no measurement."""
    if not any(account.read for account in accounts):
        return None
    metered = [account for account in accounts if account.counts and account.metered]
    includes: list[str] = []
    for account in metered:
        parts = [meter.channel.boundary for meter in account.counted]
        includes += [account.device.role] if account.whole else parts
    converted = any(account.dc_j is not None for account in metered)
    corrected = any(account.correction for account in metered)
    return Energy(
        total_j=sum(account.energy_j for account in metered),
        metered_j=sum(a.as_metered().energy_j for a in metered) if corrected else None,
        dc_j=sum(a.energy_j if a.dc_j is None else a.dc_j for a in metered) if converted else None,
        side=_side(metered),
        boundary="system"
        if all(account.whole for account in accounts if account.counts)
        else "partial",
        includes=list(dict.fromkeys(includes)),
        measured_j=sum(account.measured_j for account in metered),
        estimated_j=sum(account.estimated_j for account in metered),
        declared_j=sum(account.declared_j for account in metered),
        own_gpus_j=gpus.own_j(accounts, own_gpus),
        by_role_j=nesting.by_role_j(accounts),
        by_part_j=added_up(each for a in accounts for each in a.by_part_j().items()),
    )


def _side(accounts: Sequence[Account]) -> Side:
    boundaries = {
        account.correction.fit.side if account.correction else meter.channel.boundary
        for account in accounts
        for meter in account.counted
    }
    # A rating has a side only where one is stated.
    boundaries |= {
        a.device.spec.boundary for a in accounts if a.declared_j and a.device.spec.boundary
    }
    behind_supply = boundaries - {"wall", "whole", UNSTATED}
    if "wall" in boundaries and behind_supply:
        return "mixed"
    if not boundaries or boundaries & {"whole", UNSTATED}:
        return "unknown"
    return "dc" if behind_supply else "wall"
