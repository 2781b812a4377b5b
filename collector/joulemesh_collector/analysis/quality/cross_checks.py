"""Sets a device's meters against each other. One that fails is not counted."""

import math
from collections.abc import Iterator, Sequence

from joulemesh_collector.analysis.accounting.meters import Meter, best
from joulemesh_collector.analysis.uncertainty.accuracy import accuracy_of
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.system import DeviceSpec

_ENOUGH_COVERAGE = 0.8
COUNTER_DOUBTED = 0.05
_LEAST_EFFICIENCY = 0.8
"""No supply under load is worse, so a meter behind it shows at least this much of the wall's."""


def margin_j(meter: Meter, spec: DeviceSpec) -> float:
    gain_j = accuracy_of(meter, spec, counted=not meter.part)[0] * meter.energy_j
    return math.hypot(gain_j, meter.doubt_j)


def judge(
    spec: DeviceSpec, whole: list[Meter], outermost: Sequence[Meter], used: Sequence[Meter]
) -> Iterator[Finding]:
    """Marks the meters that are refuted or disputed, and says why.

    `outermost` are the parts that lie in no other, and `used` all that are in the breakdown.
    """
    parts_j = sum(part.energy_j for part in outermost)
    for meter in (meter for meter in whole if meter.energy_j < parts_j):
        least_j = sum(max(0.0, part.energy_j - margin_j(part, spec)) for part in outermost)
        if meter.energy_j + margin_j(meter, spec) < least_j:
            meter.refuted = True
            message = (
                f"{meter.name} of {spec.name} shows {meter.energy_j:,.0f} J, less than the"
                f" {parts_j:,.0f} J of the parts inside it, so it is not counted. It may leave the GPUs"
                " out, read one supply of several, or be too slow for so short a run."
            )
            yield Finding("below_parts", "error", message, spec.name)
    yield from _compare_whole(whole, spec)
    for meter in (*whole, *used):
        if not meter.refuted:
            yield from _compare_views(meter, spec)


def _compare_whole(whole: list[Meter], spec: DeviceSpec) -> Iterator[Finding]:
    rivals = [meter for meter in whole if not meter.refuted and meter.coverage >= _ENOUGH_COVERAGE]
    while len(rivals) > 1:
        lead = best(rivals)
        others = [meter for meter in rivals if meter is not lead]
        other = max(others, key=lambda meter: meter.energy_j)
        allowed_j = math.hypot(margin_j(lead, spec), margin_j(other, spec))
        both = (
            f"{lead.name} of {spec.name} shows {lead.energy_j:,.0f} J and {other.name}"
            f" {other.energy_j:,.0f} J, further apart than their accuracy allows."
        )
        if other.energy_j - lead.energy_j > allowed_j + _losses_j(other, lead):
            # Meters miss things far more often than they make them up.
            lead.refuted, other.disputed_j = True, other.energy_j - lead.energy_j
            message = f"{both} The lower one is not counted: it may lack an outlet or a supply."
            yield Finding("meters_disagree", "warning", message, spec.name)
            rivals = others
            continue
        if lead.energy_j - other.energy_j > allowed_j + _losses_j(lead, other):
            lead.disputed_j = lead.energy_j - other.energy_j
            message = f"{both} The higher one is counted; check that it feeds nothing else."
            yield Finding("meters_disagree", "warning", message, spec.name)
        return


def _losses_j(outer: Meter, inner: Meter) -> float:
    """What a supply between the two may lose."""
    between = outer.channel.boundary != "dc" and inner.channel.boundary != "wall"
    return (1 - _LEAST_EFFICIENCY) * outer.energy_j * between


def _compare_views(meter: Meter, spec: DeviceSpec) -> Iterator[Finding]:
    for feed in meter.feeds:
        if feed.rival is None:
            continue
        counter, power = (feed.rival, feed) if feed.overruled else (feed, feed.rival)
        apart_j = abs(counter.integral.amount - power.integral.amount)
        allowed_j = COUNTER_DOUBTED * power.integral.amount
        if apart_j > allowed_j and apart_j > allowed_j + counter.doubt.total + power.doubt.total:
            meter.disputed_j += apart_j
            outcome = (
                "The counter is not used: it may be broken, or enclose something else."
                if feed.overruled
                else "The counter is used, since readings can miss a load that pulses in step with them."
            )
            message = (
                f"The counter {counter.series.channel.name} of {spec.name} shows"
                f" {counter.integral.amount:,.0f} J, but its own power adds up to"
                f" {power.integral.amount:,.0f} J. {outcome}"
            )
            yield Finding("counter_mismatch", "warning", message, spec.name)
