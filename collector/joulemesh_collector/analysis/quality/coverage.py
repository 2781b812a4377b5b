"""Findings on what was not metered, or not throughout."""

from collections.abc import Iterator, Sequence

import msgspec

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.accounting.meters import Meter
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.finding import Finding, Severity, sole
from joulemesh_proto import nodeset
from joulemesh_proto.channels import UNSTATED

_QUARTER_HOUR_S = 900
_OR_A_FILE = "With `analyze` or `import`, name a power log with --power."
_GET_A_METER = (
    "Run `joulemesh sensors` to see why each source is unavailable. An NVIDIA driver gives GPU"
    " energy; a BMC (IPMI or Redfish) or a PDU gives a whole node's."
)


def of_run(accounts: Sequence[Account], spans: Sequence[Span]) -> Iterator[Finding]:
    if all(start == end for start, end in spans):
        message = "The performance phase ends as it begins, so it has no energy. Check its marks."
        yield Finding("empty_phase", "error", message)
        return
    if not any(account.read for account in accounts):
        message = "No power meter was read during the run, so its energy is unknown."
        yield Finding("no_meter", "error", f"{message} {_GET_A_METER} {_OR_A_FILE}")
    else:
        yield from _extent([account for account in accounts if account.counts])
        yield from _no_interconnect(accounts)
        yield from _nodes_without_gpus(accounts)


def of_device(account: Account) -> Iterator[Finding]:
    for meter in account.counted:
        # Inside a device that counts instead, a gap touches only the breakdown.
        for gap in _gaps(account, meter):
            yield gap if account.counts else msgspec.structs.replace(gap, severity="warning")
    yield from _silent_parts(account)
    caveats = {s.channel.label("caveat") for m in account.counted for s in m.members}
    for caveat in sorted(filter(None, caveats)):
        yield Finding("sensor_caveat", "warning", caveat, account.device.name)


def _extent(accounts: Sequence[Account]) -> Iterator[Finding]:
    for account in accounts:
        name = account.device.name
        if not account.metered:
            message = (
                f"{name} has no power readings in the run, so the total leaves it out. Give it a"
                " meter, or a `declared_w` in the system description."
            )
            yield Finding("unmetered", "error", message, name)
        elif account.boundary == UNSTATED:
            message = (
                f"Nothing says what the meter of {name} encloses, so the total may be only a part of"
                f" it. State it with --boundary {name}=wall (or dc, whole, gpu, ...)."
            )
            yield Finding("boundary_unstated", "warning", message, name)
    in_parts = [a for a in accounts if a.counted and not a.whole and a.boundary != UNSTATED]
    if in_parts:
        names = [account.device.name for account in in_parts]
        parts = sorted({meter.channel.boundary for a in in_parts for meter in a.counted})
        message = (
            f"Only parts of {nodeset.fold(names)} were metered ({', '.join(parts)}), so the total is"
            " not the whole system's. A BMC (IPMI or Redfish) or a PDU gives a whole node's power."
        )
        yield Finding("partial", "warning", message, sole(names))


def _no_interconnect(accounts: Sequence[Account]) -> Iterator[Finding]:
    nodes = [account for account in accounts if account.device.role == "node"]
    racks = {None if node.counts else node.device.within for node in nodes}
    in_one_rack = len(racks) == 1 and None not in racks
    switched = any(a.device.role == "switch" and (a.metered or not a.counts) for a in accounts)
    if len(nodes) > 1 and not switched and not in_one_rack:
        message = (
            f"The run has {len(nodes)} nodes but no figure for the switches between them, so the total"
            " leaves the interconnect out. Name a metered switch among its devices, or declare one"
            " in the system description."
        )
        yield Finding("no_interconnect", "warning", message)


def _nodes_without_gpus(accounts: Sequence[Account]) -> Iterator[Finding]:
    nodes = [account for account in accounts if account.device.role == "node"]
    names = [node.device.name for node in nodes if not node.parts_of("gpu")]
    if 0 < len(names) < len(nodes):
        message = (
            f"No GPU of {nodeset.fold(names)} was read. If there are any, the GPUs' energy is too"
            " low, and the work per GPU joule too high."
        )
        yield Finding("part_missing", "warning", message, sole(names))


def _silent_parts(account: Account) -> Iterator[Finding]:
    """Parts that are known to exist, but are missing from the breakdown and perhaps the total."""
    channels = [channel for channel in account.device.channels if channel.meters_energy]
    read = {meter.part for meter in account.meters}
    silent = {c.part: c.name for c in reversed(channels) if c.part and c.part not in read}
    if silent and account.metered:
        harmless = account.whole or not account.counts
        lacking = "the breakdown" if harmless else "the total"
        message = f"No readings of {', '.join(sorted(silent.values()))}, so {lacking} lacks them."
        severity: Severity = "warning" if harmless else "error"
        yield Finding("part_missing", severity, message, account.device.name)


def _gaps(account: Account, meter: Meter) -> Iterator[Finding]:
    name = account.device.name
    for silent in meter.silent:
        message = (
            f"The feed {silent} of {name} gave no readings. It is estimated to carry as much as each"
            " of the others; check its PDU or supply."
        )
        yield Finding("feed_missing", "error", message, name)
    for feed in meter.feeds:
        series, unmeasured_s = feed.series, meter.duration_s - feed.integral.measured_s
        if series.misses(meter.spans):
            yield _log_misses(account, series)
        elif unmeasured_s > 0.02 * meter.duration_s:
            share = unmeasured_s / meter.duration_s
            estimated_j = account.device.share * (feed.integral.amount - feed.integral.measured)
            message = (
                f"{series.channel.name} of {name} has no readings for {unmeasured_s:,.1f} s"
                f" ({share:.0%}) of the phase; {estimated_j:,.0f} J are estimated from"
                f" {series.filled_from or 'the readings around that time'}."
            )
            yield Finding("gap", "error" if share > 0.5 else "warning", message, name)


def _log_misses(account: Account, series: Series) -> Finding:
    name, spans = account.device.name, account.spans
    lag_s = (spans[0][0] + spans[-1][1] - series.at[0] - series.at[-1]) / 2
    zones_s = round(lag_s / _QUARTER_HOUR_S) * _QUARTER_HOUR_S
    shifted = [(start - zones_s, end - zones_s) for start, end in spans]
    message = (
        f"The power log of {name} lies {_spell(abs(lag_s))} {'before' if lag_s > 0 else 'after'} the"
        " run, so its mean power stands in, as an estimate."
    )
    if zones_s and not series.misses(shifted):
        offset = f"{'+' if zones_s > 0 else '-'}{_spell(abs(zones_s)).replace(' ', '')}"
        message += (
            f" If it was stamped in another time zone, a further --offset {name}={offset} makes it"
            " measured."
        )
    else:
        message += (
            f" Check that it is this run's log; --offset {name}={lag_s:+.0f}s would centre it."
        )
    severity: Severity = "error" if account.device.role == "node" else "warning"
    return Finding("log_misses_run", severity, message, name)


def _spell(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "m")) if count)
