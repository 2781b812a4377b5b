"""A run's devices going into the analysis, and each one's section of the report."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from joulemesh_collector.analysis.accounting import gpus, nesting, presence
from joulemesh_collector.analysis.accounting.account import Account, Device, account
from joulemesh_collector.analysis.accounting.counted_power import spans_of, whole_span
from joulemesh_collector.analysis.accounting.meters import part_name
from joulemesh_collector.analysis.accounting.work import traffic
from joulemesh_collector.analysis.integrate import thinned
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series, series_of
from joulemesh_collector.analysis.quality.sensor_faults import checked
from joulemesh_collector.analysis.uncertainty.budget import Budget
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.membership import Member, families
from joulemesh_collector.model.report import ChannelReport, DeviceReport, PartReport, Use
from joulemesh_collector.model.trace import DeviceClock, Recording, Trace
from joulemesh_proto.channels import BYTES, UNSTATED, WHOLE_BOUNDARIES, Role

ReadingsOf = Callable[[str], Sequence[Trace | Series]]
"""Gives those of a device, and is asked once for each."""


def readings_of(recording: Recording) -> Callable[[str], list[Trace]]:
    return grouped(recording.traces, lambda trace: trace.channel.device).__getitem__


def by_family(about: Recording, readings: ReadingsOf) -> Iterator[list[Device]]:
    """Each outermost device of the run, with those that lie in it."""
    members = about.run.members()
    for family in families(members):
        yield [_of_run(about, members[name], readings(name)) for name in family]


def accounts_by_family(about: Recording, readings: ReadingsOf) -> Iterator[list[Account]]:
    """Of the performance phase."""
    span, spans = whole_span(about.run), spans_of(about.run.performance, about.run)
    for family in by_family(about, readings):
        yield from sound_accounts(family, span, spans)


def sound_accounts(
    devices: Sequence[Device], span: Span, *phases: list[Span]
) -> Iterator[list[Account]]:
    """For each phase, once the faults that all of `span` shows are mended."""
    seen = [account(each, [span]) for each in devices]
    mended = [(each, checked(each, span)) for each in seen]
    for spans in phases:
        accounts = [
            each if sound is each.device and spans == [span] else account(sound, spans)
            for each, sound in mended
        ]
        yield nesting.settled(accounts)


def _of_run(recording: Recording, member: Member, readings: Sequence[Trace | Series]) -> Device:
    """The recording gives all but the device's readings."""
    name, origin_ns = member.spec.name, recording.run.span[0]
    device = device_of(member, recording.roles.get(name), readings, origin_ns)
    device.visits = presence.visits(recording.run, name, origin_ns)
    if (clock := recording.clocks.get(name)) and clock.bound_s is not None:
        device.clock_bound_s = clock.bound_s + presence.STAMP_S * (device.visits is not None)
    return device


def device_of(
    member: Member, read_as: Role | None, readings: Sequence[Trace | Series], origin_ns: int
) -> Device:
    spec, within = member
    if spec.boundary:
        readings = [_with_boundary(each, spec.boundary) for each in readings]
    readings = [
        thinned.series(each, origin_ns) if isinstance(each, Trace) and each.thinned else each
        for each in readings
    ]
    made = iter(series_of([each for each in readings if isinstance(each, Trace)], origin_ns))
    series = [next(made) if isinstance(each, Trace) else each for each in readings]
    return Device(spec, spec.role or read_as or "node", series, within)


def _with_boundary(read: Trace | Series, stated: str) -> Trace | Series:
    """A stated boundary settles what a file leaves open, and the side of a whole-device meter."""
    trace, channel = read if isinstance(read, Trace) else read.trace, read.channel
    open_ended = (channel.boundary == UNSTATED and not channel.part) or (
        channel.boundary == "whole" and (stated in WHOLE_BOUNDARIES or not trace.interval_s)
    )
    if not channel.meters_energy or not open_ended:
        return read
    trace = replace(trace, channel=(channel := replace(channel, boundary=stated)))
    return trace if isinstance(read, Trace) else replace(read, channel=channel, trace=trace)


def describe(
    account: Account, budget: Budget, clock: DeviceClock | None, own_gpus: Sequence[str]
) -> DeviceReport:
    device, duration_s = account.device, account.duration_s
    own = gpus.own(account, own_gpus)
    names = {part: part_name(meter.channel) for part, meter in account.parts.items()}
    limits_w = gpus.power_limits_w(account)
    report = DeviceReport(
        name=device.name,
        role=device.role,
        boundary=account.boundary,
        within=device.within,
        counted=account.counts and account.metered,
        share=device.share,
        coverage=account.coverage,
        clock_offset_s=clock.offset_s if clock else None,
        clock_bound_s=clock.bound_s if clock else None,
        traffic=traffic(account),
        parts=[
            PartReport(
                name=names[part],
                id=part,
                boundary=meter.channel.boundary,
                within=names[outer.part] if (outer := account.holders.get(part)) else None,
                energy_j=meter.energy_j,
                estimated_j=meter.estimated_j,
                own=meter in own,
                power_limit_w=limits_w.get(part),
            )
            for part, meter in account.parts.items()
        ],
        channels=list(_channels(account)),
    )
    if account.metered:
        report.energy_j, report.dc_j = account.energy_j, account.dc_j
        report.metered_j = account.metered_j
        report.measured_j, report.estimated_j = account.measured_j, account.estimated_j
        report.low_j, report.high_j = budget.interval(account.energy_j)
        report.uncertainty = budget.describe()
        report.declared_j = account.declared_j
        report.mean_power_w = account.energy_j / duration_s if duration_s else None
    return report


def _uses(account: Account) -> dict[Series, Use]:
    uses: dict[Series, Use] = {s: "check" for meter in account.meters for s in meter.members}
    uses |= {feed.series: "breakdown" for meter in account.parts.values() for feed in meter.feeds}
    use: Use = "counted" if account.counts else "breakdown"
    return uses | {feed.series: use for feed in account.feeds}


def _channels(account: Account) -> Iterator[ChannelReport]:
    uses, spans = _uses(account), account.spans
    for series in account.device.series:
        channel, use = series.channel, uses.get(series, "none")
        _, integrals, readings = series.block.figures(spans)
        integral = integrals[series.row] if integrals else series.integrate(spans)
        amount = integral.amount if integral else None
        frozen = channel.kind == "counter" and not amount
        yield ChannelReport(
            name=channel.name,
            boundary=channel.boundary,
            quantity=channel.quantity,
            source=series.trace.source,
            energy_j=amount if channel.meters_energy and not frozen else None,
            bytes=amount if channel.quantity == BYTES else None,
            counted=use == "counted",
            use=use,
            refresh_s=series.refresh_s if series.count > 1 else None,
            readings=readings[series.row],
        )
