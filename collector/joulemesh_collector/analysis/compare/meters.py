"""Which meters counted in a run, and how much of their error two groups share."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean

from joulemesh_collector.model.report import DeviceReport, RunReport, Uncertainty


def term_j(uncertainty: Uncertainty | None, name: str) -> float:
    return sum(t.half_width_j for t in (uncertainty.terms if uncertainty else ()) if t.name == name)


def shares(runs: Sequence[RunReport]) -> dict[str, float]:
    """Each term of the runs' budgets as a share of their energy, not shrunk by their number."""
    energies = [run.energy for run in runs if run.energy]
    total_j, terms = sum(each.total_j for each in energies), defaultdict[str, float](float)
    for uncertainty in filter(None, (each.uncertainty for each in energies)):
        for term in uncertainty.terms:
            terms[term.name] += term.half_width_j / total_j
    return terms


def identity(run: RunReport) -> frozenset[Hashable]:
    """Equal for runs whose meters go by the same names, on parts with the same serial numbers."""
    return frozenset(
        (
            device.name,
            device.boundary,
            frozenset((c.source, _meter(c.name)) for c in device.channels if c.counted),
            frozenset(part.id for part in device.parts if part.id),
        )
        for device in run.devices
        if device.counted
    )


def devices(run: RunReport) -> frozenset[Hashable]:
    """Equal for runs that may be of the same meters, whatever their files and columns are called."""
    return frozenset(
        (device.name, device.boundary, frozenset(p.id for p in device.parts if p.boundary == "gpu"))
        for device in run.devices
        if device.counted
    )


def uncancelled(a: Sequence[RunReport], b: Sequence[RunReport]) -> dict[str, float]:
    """The `meter`, `extrapolation` and `declared` terms of the ratio of two groups on the same meters.

    A gain cancels as far as its meter has the same share of both totals. An offset, which the
    same accuracy allows, cancels as far as the meter also saw the same power.
    """
    first, second = _means(a, by_name=True), _means(b, by_name=True)
    if first.keys() != second.keys():
        # A power file names its device, so one meter may go by another name in each run.
        first, second = _means(a, by_name=False), _means(b, by_name=False)
    left = {"meter": 0.0, "extrapolation": 0.0, "declared": 0.0}
    for key in first | second:
        (error_a, watts_a), (error_b, watts_b) = (m.get(key, (0.0, 0.0)) for m in (first, second))
        offset = 0.0
        if max(watts_a, watts_b):
            offset = min(error_a, error_b) * abs(watts_a - watts_b) / max(watts_a, watts_b)
        left[key[0]] += abs(error_a - error_b) + offset
    return left


def _meter(channel: str) -> str:
    """A meter's counter may count in one run, and its power in a shorter one."""
    return channel.removesuffix(".power").removesuffix(".energy")


def _means(
    runs: Sequence[RunReport], *, by_name: bool
) -> dict[tuple[str, str, str], tuple[float, float]]:
    """By term, device (or role) and channel: its error as a share of the total, and its mean power."""
    total_j = fmean(run.energy.total_j for run in runs if run.energy)
    errors: dict[tuple[str, str, str], float] = defaultdict(float)
    watts = errors.copy()
    for run in runs:
        for device in (each for each in run.devices if each.counted):
            for name, channel, error_j, energy_j in _errors(device):
                key = name, device.name if by_name else device.role, channel
                errors[key] += error_j / total_j / len(runs)
                watts[key] += energy_j / run.duration_s / len(runs)
    return {key: (errors[key], watts[key]) for key in errors}


def _errors(device: DeviceReport) -> Iterator[tuple[str, str, float, float]]:
    yield "declared", "", term_j(device.uncertainty, "declared"), 0.0
    yield "extrapolation", "", term_j(device.uncertainty, "extrapolation"), device.energy_j or 0.0
    read = [(c, c.energy_j) for c in device.channels if c.counted and c.energy_j]
    by_boundary: dict[str, float] = defaultdict(float)
    for channel, energy_j in read:
        by_boundary[channel.boundary] += energy_j
    for channel, energy_j in read:
        # The device's term is its unlike meters' in quadrature.
        accuracy = term_j(device.uncertainty, "meter") / math.hypot(*by_boundary.values())
        yield "meter", _meter(channel.name), accuracy * energy_j, energy_j
