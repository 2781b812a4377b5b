"""Findings on sensors that are slow, stalled or false, GPUs that throttled and nodes unlike the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from joulemesh_collector.analysis.accounting.account import Account
from joulemesh_collector.analysis.integrate.curve import Span
from joulemesh_collector.analysis.integrate.sampling_error import stalled_s
from joulemesh_collector.analysis.integrate.series import Series
from joulemesh_collector.model.finding import Finding, Severity
from joulemesh_collector.model.windows import length
from joulemesh_proto.channels import THROTTLE, THROTTLED_BY_HEAT, THROTTLED_BY_POWER

REFRESHES_NEEDED = 10
_NOTABLE_SHARE = 0.02
_THROTTLED_SHARE = 0.05
_NODES_TO_COMPARE = 4
_OUTLIER = 0.15
_THROTTLES: dict[int, tuple[Severity, str]] = {
    THROTTLED_BY_POWER: ("info", "held back by the power limit"),
    THROTTLED_BY_HEAT: ("warning", "slowed by heat or a hardware brake; check the cooling"),
}


def of_device(account: Account) -> Iterator[Finding]:
    if account.counts:
        yield from _slow_sensors(account)
    yield from _false_readings(account)
    yield from _throttling(account)


def _slow_sensors(account: Account) -> Iterator[Finding]:
    name, spans = account.device.name, account.spans
    window_s = account.duration_s / len(spans)
    used = [feed.series for feed in account.feeds if not feed.series.misses(spans)]
    cut = (series for series in used if not series.reads_edges(spans))
    slowest = max(cut, key=lambda series: series.blur_s, default=None)
    if slowest is not None and window_s < REFRESHES_NEEDED * slowest.blur_s:
        message = (
            f"{slowest.channel.name} of {name} resolves only {_s(slowest.blur_s, 2)} s, too coarse for a"
            f" window of {_s(window_s)} s. Measure for {_s(REFRESHES_NEEDED * slowest.blur_s)} s or"
            " more, or use a faster meter."
        )
        yield Finding("window_short", "warning", message, name)
    for series in used:
        yield from _stalled(series, spans)


def _stalled(series: Series, spans: Sequence[Span]) -> Iterator[Finding]:
    stalled, channel = stalled_s(series, spans), series.channel
    seconds = sum(seconds for _, seconds in stalled)
    if seconds <= _NOTABLE_SHARE * length(spans):
        return
    if channel.kind == "counter":
        seen = f"stood still for {seconds:,.0f} s of the phase, which counts as a load that was off"
        doubted = "If it was on, the counter froze"
    else:
        watts = series.values[series.at.searchsorted(stalled[0][0].start)]
        seen = f"showed {watts:g} W without a change for {seconds:,.0f} s of the phase"
        doubted = "That counts as read, but the meter may be slow or frozen"
    message = (
        f"{channel.name} of {channel.device} {seen}. {doubted}, and the interval allows for it."
        " A second meter on the device would tell."
    )
    yield Finding("sensor_frozen", "warning", message, channel.device)


def _false_readings(account: Account) -> Iterator[Finding]:
    for series in (each for meter in account.meters for each in meter.members):
        if not len(series.left_out[0]):
            continue
        (at, watts), channel = series.left_out, series.channel
        spans, reach_s = account.spans, 2 * series.blur_s
        watts = watts[(at >= spans[0][0] - reach_s) & (at <= spans[-1][1] + reach_s)]
        if len(watts):
            worst = f"{watts[np.abs(watts).argmax()]:,.0f} W"
            seen = f"leapt as if it drew {worst}" if channel.kind == "counter" else f"read {worst}"
            message = (
                f"{channel.name} of {channel.device} {seen}, which cannot be true. Such readings"
                f" ({len(watts):,}) are left out, and those around them count instead."
            )
            yield Finding("impossible_readings", "warning", message, channel.device)


def _s(seconds: float, digits: int = 3) -> str:
    return f"{float(f'{seconds:.{digits}g}'):,g}"


def _throttling(account: Account) -> Iterator[Finding]:
    states = {}
    for series in account.device.series:
        if series.channel.quantity == THROTTLE and series.values.any():
            inside = np.searchsorted(np.ravel(account.spans), series.at) % 2 == 1
            states[series.channel.name.partition(".")[0]] = series.values[inside].astype(int)
    for bit, (severity, cause) in _THROTTLES.items():
        shares = {gpu: np.mean(bits & bit > 0) for gpu, bits in states.items() if len(bits)}
        if slowed := [gpu for gpu, share in shares.items() if share > _THROTTLED_SHARE]:
            name = account.device.name
            message = (
                f"For up to {max(shares.values()):.0%} of the phase, {', '.join(slowed)} of {name}"
                f" {'was' if len(slowed) == 1 else 'were'} {cause}."
            )
            yield Finding("throttled", severity, message, name)


def outliers(accounts: Sequence[Account]) -> Iterator[Finding]:
    alike: dict[str | None, list[Account]] = defaultdict(list)
    for account in accounts:
        if account.device.role == "node" and account.counted and account.coverage > 0.5:
            alike[account.boundary].append(account)
    for nodes in alike.values():
        # A node may be in the run for a part of its time.
        times = np.array([node.duration_s or 1.0 for node in nodes])
        joules = np.array([node.energy_j / node.device.share for node in nodes]) / times
        if len(nodes) < _NODES_TO_COMPARE:
            continue
        apart = joules / np.median(joules) - 1
        limit = max(_OUTLIER, 5 * float(np.median(np.abs(apart))))
        for node, by in zip(nodes, apart, strict=True):
            if abs(by) > limit:
                message = (
                    f"{node.device.name} used {abs(by):.0%} {'more' if by > 0 else 'less'} than the"
                    " median node. It may be other hardware, idle, a straggler, or badly metered."
                )
                yield Finding("outlier", "warning", message, node.device.name)
