"""A run's own part of a phase's energy."""

import math
from collections.abc import Iterable

import numpy as np

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.attribution import stretches
from joulemesh_collector.analysis.attribution.holders import holder_of
from joulemesh_collector.analysis.attribution.split import Part, Split
from joulemesh_collector.analysis.uncertainty import budget
from joulemesh_collector.model.report import Energy
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.trace import Floats


def split_for(run: Run) -> Split | None:
    """None where the run has all of its devices to itself."""
    company = run.facts.company
    shares = (spec.share for spec, _ in run.members().values() if spec.role in (None, "node"))
    if not (company or run.gpus or run.cpus or run.stays or any(shares)):
        return None
    holders = [holder_of(run), *(company.others if company else ())]
    return Split(holders, {run.id}, run.span[0], rest=False)


def attribute(energy: Energy, split: Split | None) -> list[Part] | None:
    """Gives an energy that has its interval its attributed part. None if that is all of it."""
    parts = list(split.parts()) if split else []
    own_j = sum(each.energy_j for each in parts)
    if split is None or math.isclose(own_j, energy.total_j, rel_tol=1e-9):
        energy.attributed_j = energy.total_j
        energy.attributed_low_j, energy.attributed_high_j = energy.low_j, energy.high_j
        return None
    energy.attributed_j = own_j
    doubt = budget.combined(each.budget for each in parts)
    energy.attributed_low_j, energy.attributed_high_j = doubt.interval(own_j)
    return parts


def over_time(
    split: Split, run_id: str, accounts: Iterable[Account], edges: Floats
) -> dict[str, Floats]:
    """The run's joules between each two edges, on the nodes of which it does not hold all."""
    found = {}
    for account in accounts:
        if (division := split.divisions.get(account.device.name)) is None:
            continue
        nothing = [0.0] * (len(division.gpus) + 1)
        shares = np.array([there.get(run_id, nothing) for there in division.shares]).T
        if (shares == account.device.share).all():
            continue
        inner = edges.clip(division.edges[0], division.edges[-1])
        cuts = np.union1d(inner, division.edges)
        shares = shares[:, division.edges.searchsorted(cuts[:-1], "right") - 1]
        joules = shares[-1] * stretches.device_j(account, cuts)[0]
        for share, (_, meter) in zip(shares, stretches.gpus_of(account), strict=False):
            if meter:
                joules += (share - shares[-1]) * stretches.meter_j(meter, account, cuts)[0]
        found[account.device.name] = np.diff(np.interp(inner, cuts, np.r_[0, joules.cumsum()]))
    return found
