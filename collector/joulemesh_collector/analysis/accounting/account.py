"""What one device adds to a phase's energy, with nothing counted twice."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from joulemesh_collector.analysis.accounting.correction import Correction, correction_for
from joulemesh_collector.analysis.accounting.meters import Feed, Meter, best, read_meters
from joulemesh_collector.analysis.accounting.presence import Holdings, Visit
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.analysis.quality.cross_checks import judge
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.system import DeviceSpec
from joulemesh_collector.model.windows import common, length
from joulemesh_proto.channels import UNSTATED, Channel, Role

# What holds a part even where their sources, being different ones, cannot say so.
_HELD_BY = {
    "gpu": ("module", "baseboard"),
    "cpu": ("module",),
    "dram": ("module",),
    "module": ("baseboard",),
}


@dataclass
class Device:
    """A device of a run, with all that was read of it."""

    spec: DeviceSpec
    role: Role
    series: list[Series]
    within: str | None = None
    """The device of the run that contains it."""
    clock_bound_s: float | None = None
    visits: list[Visit] | None = None
    """Those of the run's pods. None if the run is not made of pods."""
    faults: Sequence[Finding] = ()
    """For which its series were mended."""
    channels: list[Channel] = field(init=False)
    """Of the series, which may be released."""

    def __post_init__(self) -> None:
        self.channels = [each.channel for each in self.series]

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def share(self) -> float:
        return self.spec.share or 1.0


@dataclass(frozen=True)
class Account:
    """A device over one phase. Its joules are after any correction and the run's share of it."""

    device: Device
    meters: list[Meter]
    counted: list[Meter]
    parts: dict[str, Meter]
    """The breakdown: one meter for each part."""
    holders: dict[str, Meter]
    """For each part that lies in another of `parts`, that one."""
    declared_j: float
    findings: list[Finding]
    spans: list[Span]
    """The phase's windows, less the time in which a node had none of the run's pods."""
    correction: Correction | None
    """Of the meter that counts. The meters and their curves stay as read."""
    held: Holdings | None = None
    counts: bool = True
    """False if the device that contains it counts instead, or else its own contents do."""

    def as_metered(self) -> "Account":
        return replace(self, correction=None) if self.correction else self

    @property
    def duration_s(self) -> float:
        return length(self.spans)

    @property
    def feeds(self) -> list[Feed]:
        """Of the meters that count."""
        return [feed for meter in self.counted for feed in meter.feeds]

    @property
    def gain(self) -> float:
        return self.correction.fit.gain if self.correction else 1.0

    @property
    def offset_w(self) -> float:
        """Of the whole device, before the share."""
        return self.correction.offset_w if self.correction else 0.0

    @property
    def steady_j(self) -> float:
        """What follows no meter's curve, and is spread evenly over `spans`."""
        offset_j = self.offset_w * self.duration_s if self.correction else 0.0
        return self.declared_j + self.device.share * offset_j

    @property
    def read(self) -> bool:
        """Whether any meter of it made it into the report."""
        return bool(self.counted or self.parts)

    @property
    def metered(self) -> bool:
        return bool(self.counted or self.declared_j)

    @property
    def whole(self) -> bool:
        return bool(self.declared_j) or any(meter.whole for meter in self.counted)

    @cached_property
    def energy_j(self) -> float:
        return self.steady_j + self.gain * self.device.share * sum(m.energy_j for m in self.counted)

    @property
    def metered_j(self) -> float | None:
        """Before the correction; None if there is none."""
        return self.as_metered().energy_j if self.correction else None

    @property
    def measured_j(self) -> float:
        read_j = self.device.share * sum(meter.measured_j for meter in self.counted)
        return read_j * self._corrected_by

    @property
    def estimated_j(self) -> float:
        filled_j = sum(meter.estimated_j for meter in self.counted)
        return self.device.share * filled_j * self._corrected_by

    @property
    def _corrected_by(self) -> float:
        return self.energy_j / metered_j if (metered_j := self.metered_j) else 1.0

    @property
    def dc_j(self) -> float | None:
        """None unless a conversion is stated. It applies only to what may be AC."""
        efficiency = self.device.spec.conversion_eff
        if efficiency is None or not self.metered:
            return None
        behind_supply = self.boundary not in ("wall", "whole", UNSTATED)
        return self.energy_j * (1.0 if behind_supply else efficiency)

    @property
    def coverage(self) -> float:
        return min((meter.coverage for meter in self.counted), default=0.0)

    @property
    def boundary(self) -> str | None:
        """Of a device that is metered in parts, the boundary that holds most of its energy."""
        if not self.counted:
            return (self.device.spec.boundary or "whole") if self.declared_j else None
        if self.correction and self.whole:
            return self.correction.fit.side
        return max(self.counted, key=lambda meter: meter.energy_j).channel.boundary

    def parts_of(self, boundary: str) -> list[Meter]:
        """The parts with that boundary, but for those inside another such."""
        return self._by_boundary.get(boundary, [])

    @cached_property
    def _by_boundary(self) -> dict[str, list[Meter]]:
        found: dict[str, list[Meter]] = {}
        for name, meter in self.parts.items():
            alike, holder = found.setdefault(meter.channel.boundary, []), self.holders.get(name)
            if holder is None or holder.channel.boundary != meter.channel.boundary:
                alike.append(meter)
        return found

    def release(self) -> None:
        """Let go of the readings. Its joules, coverage and boundaries stay."""
        self.device.series.clear()
        for meter in self.meters + (self.held.own if self.held else []):
            meter.members = meter.feeds = ()

    def by_part_j(self) -> dict[str, float]:
        share, parts = self.device.share, self._by_boundary
        return {each: share * sum(m.energy_j for m in parts[each]) for each in parts}


def account(device: Device, spans: list[Span]) -> Account:
    if device.visits:
        spans = common((visit.span for visit in device.visits), spans) or [(spans[0][0],) * 2]
    meters = read_meters(device.series, spans)
    parts = _parts([meter for meter in meters if meter.part])
    holders = _holders(parts, device.channels)
    outermost = [meter for name, meter in parts.items() if name not in holders]
    known_extent = [meter for meter in outermost if meter.channel.boundary != UNSTATED]
    whole = [meter for meter in meters if meter.whole]
    findings = list(judge(device.spec, whole, known_extent, list(parts.values())))
    sound = [meter for meter in whole if not meter.refuted]
    unstated = [meter for meter in meters if not meter.part and meter not in whole]
    counted = [best(sound)] if sound else _counted_in_parts(unstated, outermost)
    declared_j = 0.0
    if device.spec.declared_w and not any(m in whole and m.coverage > 0 for m in counted):
        counted, declared_j = [], device.spec.declared_w * device.share * length(spans)
    correction, remarks = correction_for(device.spec, counted, device.series)
    findings += remarks
    return Account(device, meters, counted, parts, holders, declared_j, findings, spans, correction)


def _counted_in_parts(outer: list[Meter], outermost: list[Meter]) -> list[Meter]:
    # Meters of unstated extent may hold any of the other parts, so they are never added to them.
    choices = [
        [meter for meter in outermost if meter.channel.boundary != UNSTATED],
        [meter for meter in outermost if meter.channel.boundary == UNSTATED],
        [best(outer)] if outer else [],
    ]
    return max(choices, key=lambda meters: (bool(meters), sum(meter.energy_j for meter in meters)))


def _holders(parts: dict[str, Meter], channels: list[Channel]) -> dict[str, Meter]:
    known = {channel.part: channel for channel in channels if channel.part}
    present = {meter.channel.boundary for meter in parts.values()}
    return {
        name: outer
        for name, meter in parts.items()
        if meter.channel.within or not present.isdisjoint(_HELD_BY.get(meter.channel.boundary, ()))
        if (outer := _holder(meter, parts, known))
    }


def _holder(meter: Meter, parts: dict[str, Meter], known: dict[str, Channel]) -> Meter | None:
    """The nearest metered part that holds this one, if any."""
    unread: dict[str, str] = {}
    name = meter.channel.within
    while name in known and name != meter.part and name not in unread:
        if name in parts:
            return parts[name]
        unread[name], name = known[name].boundary, known[name].within
    # A source that says which GPUs its modules hold would say so of this one too.
    gpus = [m for m in parts.values() if m.channel.boundary == "gpu" and m.source == meter.source]
    if meter in gpus and not meter.channel.within and any(gpu.channel.within for gpu in gpus):
        return None
    for outer in parts.values():
        # A GPU whose own module is unread does not lie in the module beside it.
        sibling = outer.source == meter.source and outer.channel.boundary in unread.values()
        if outer.channel.boundary in _HELD_BY.get(meter.channel.boundary, ()) and not sibling:
            return outer
    return None


def _parts(meters: list[Meter]) -> dict[str, Meter]:
    """Two sources may call one part differently, so each boundary's parts are named by one."""
    names: dict[str, dict[str, list[Meter]]] = defaultdict(lambda: defaultdict(list))
    by_part: dict[str, list[Meter]] = defaultdict(list)
    for meter in meters:
        names[meter.channel.boundary][meter.source].append(meter)
        by_part[meter.part].append(meter)
    parts: dict[str, Meter] = {}
    for sources in names.values():
        for named in _disjoint(list(sources.values())):
            parts |= {meter.part: best(by_part[meter.part]) for meter in named}
    return parts


def _disjoint(sources: list[list[Meter]]) -> list[list[Meter]]:
    """The sources whose parts can be added: all that go by hardware ids, or one that is fuller."""

    def fullness(chosen: list[list[Meter]]) -> int:
        return round(sum({m.part: m.coverage for source in chosen for m in source}.values()))

    if len(sources) == 1:
        return sources
    by_id = [source for source in sources if all(m.channel.label("uuid") for m in source)]
    return max(filter(None, [by_id, *([source] for source in sources)]), key=fullness)
