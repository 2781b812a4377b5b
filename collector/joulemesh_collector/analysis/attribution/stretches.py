"""A device's time, cut wherever its holders change, and what it drew in each stretch."""

from collections.abc import Iterable, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.accounting import gpus, pods
from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.counted_power import touched
from joulemesh_collector.analysis.accounting.meters import Meter
from joulemesh_collector.analysis.accounting.presence import Visit
from joulemesh_collector.analysis.attribution.shares import Ask, Share, shares
from joulemesh_collector.analysis.integrate.curve import Flags, Span
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.holder import Holder
from joulemesh_collector.model.run import seconds_since
from joulemesh_collector.model.stay import of_job
from joulemesh_collector.model.trace import Floats
from joulemesh_collector.model.windows import merged
from joulemesh_proto.channels import Channel

LONGEST_BRIDGED_S = 55.0
"""Less than the margin that is read around a window, so that no cut makes a gap seem shorter."""


class Tenancy(NamedTuple):
    """A run's time on a node, with what it holds there."""

    holder: Holder
    span: Span
    slices: list[float]
    unknown: bool
    """It holds GPUs there, and they are not among those that were read."""


def gpus_of(account: Account) -> list[tuple[Channel, Meter | None]]:
    """A GPU that gave no readings is one of the node's all the same. Its energy is in the rest."""
    read = account.parts_of("gpu")
    metered, source = {meter.part for meter in account.meters}, read[0].source if read else None
    silent: dict[str, Channel] = {}
    for series in account.device.series:
        channel = series.channel
        if channel.boundary == "gpu" and channel.meters_energy and channel.part not in metered:
            source = series.trace.source if source is None else source
            if series.trace.source == source and channel.part:
                silent[channel.part] = channel
    return [*((gpu.channel, gpu) for gpu in read), *((each, None) for each in silent.values())]


def tenancies(
    account: Account, known: Sequence[Channel], holders: Iterable[Holder], origin_ns: int
) -> list[Tenancy]:
    found, node = [], account.device.name
    for holder in holders:
        for stay in holder.stays or [of_job(node, holder.window)]:
            if stay.node != node:
                continue
            visit = Visit(stay, seconds_since(origin_ns, stay.window))
            named = pods.gpus_held(account, visit) if stay.pod else gpus.on(account, holder.gpus)
            wants = stay.wants_gpus if stay.pod else bool(named)
            slices = [gpus.slices_named(channel, named) for channel in known]
            found.append(Tenancy(holder, visit.span, slices, wants and not any(slices)))
    return [_in_its_pod(each, found) for each in found]


def _in_its_pod(own: Tenancy, held: Sequence[Tenancy]) -> Tenancy:
    """Kubernetes gives a pod's GPUs to nobody else."""
    for pod in held if own.holder.amid and any(own.slices) else ():
        both = zip(own.slices, pod.slices, strict=True)
        if pod.holder.id in own.holder.amid and all(mine <= its for mine, its in both):
            inside = (*own.holder.inside, pod.holder.id)
            return own._replace(holder=replace(own.holder, inside=inside))
    return own


def shares_by_stretch(
    node: str, held: Sequence[Tenancy], edges: Floats, count: int
) -> list[dict[str, Share]]:
    present: list[list[Tenancy]] = [[] for _ in edges[1:]]
    for each in held:
        for there in present[between(edges, each.span)]:
            there.append(each)
    return [shares(_asks(node, there), count) if there else {} for there in present]


def _asks(node: str, there: Sequence[Tenancy]) -> dict[str, Ask]:
    return {
        run: Ask(
            [min(1.0, sum(slices)) for slices in zip(*(t.slices for t in own), strict=True)],
            holder.cpus.get(node, 0.0),
            holder.nodes.get(node, 1.0),
            holder.inside,
        )
        for run, own in grouped(there, lambda each: each.holder.id).items()
        for holder in [own[0].holder]
    }


def edges_of(account: Account, spans: Iterable[Span]) -> Floats:
    first, last = account.spans[0][0], account.spans[-1][1]
    inner = {edge for span in (*spans, *account.spans) for edge in span if first < edge < last}
    return np.array([first, *sorted(inner), last])


def between(edges: Floats, span: Span) -> slice:
    """The stretches of a span whose ends are edges, or lie outside them."""
    return slice(*edges.searchsorted(span).tolist())


def unread(account: Account) -> list[Span]:
    """The long gaps of its meters, in which the device may as well have been off."""
    start, end = account.spans[0][0] - LONGEST_BRIDGED_S, account.spans[-1][1] + LONGEST_BRIDGED_S
    found: list[Span] = []
    for meter in account.counted if account.coverage < 1 else ():
        long = [
            [hole for hole in curve.holes(start, end) if hole[1] - hole[0] >= LONGEST_BRIDGED_S]
            for curve in meter.curves
        ]
        found = long[0] if meter is account.counted[0] else found
        for holes in long:
            found = [(max(a, c), min(b, d)) for a, b in found for c, d in holes if a < d and c < b]
    return found


def meter_j(meter: Meter, account: Account, edges: Floats) -> Floats:
    """Two rows: its joules between each two edges, and those that were measured."""
    if len(edges) == 2 and [tuple(edges)] == account.spans:
        return np.array([[meter.energy_j], [meter.measured_j]])
    own = np.union1d(edges, np.ravel(account.spans))
    inside, joules = touched(own, account.spans), np.zeros((2, len(own) - 1))
    for curve in meter.curves:
        joules += np.diff(curve.total_at(own)) * inside
        for hole in (each for span in account.spans for each in curve.holes(*span)):
            joules[1] -= np.diff(curve.total_at(own.clip(*hole)))
    # As the report has them, to the last digit.
    joules, sums = joules.clip(0), joules.clip(0).sum(axis=1)
    joules *= (np.array([meter.energy_j, meter.measured_j]) / np.where(sums > 0, sums, 1))[:, None]
    running = np.c_[np.zeros(2), joules.cumsum(axis=1)]
    between_j: Floats = np.diff(running[:, own.searchsorted(edges)])
    return between_j


def device_j(account: Account, edges: Floats) -> Floats:
    """As `meter_j`, of all of the device, whatever the account's share of it."""
    share, joules = account.device.share, np.zeros((2, len(edges) - 1))
    for meter in account.counted:
        joules += account.gain * meter_j(meter, account, edges)
    if account.steady_j:
        seconds = sum(np.diff(edges.clip(*span)) for span in account.spans)
        joules[0] += account.steady_j / share * seconds / account.duration_s
        if measured_j := joules[1].sum():
            joules[1] *= account.measured_j / share / measured_j
    return joules


def spans_of(edges: Floats, flags: Flags) -> list[Span]:
    """The flagged stretches, with neighbours joined."""
    return merged(compress(pairwise(edges.tolist()), flags.tolist()))
