"""Combines one device's power files: pieces of a log are joined, and other meters kept apart."""

from collections.abc import Sequence
from itertools import chain, combinations

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.trace import Trace
from joulemesh_proto.channels import PART_BOUNDARIES, UNSTATED, Channel
from joulemesh_proto.errors import InputError

File = Sequence[Trace]
"""What one file has of one device."""


def combined(files: Sequence[File]) -> tuple[list[Trace], list[Finding]]:
    if len(files) == 1:
        return list(files[0]), []
    for one, other in combinations(files, 2):
        _check_parts(one, other)
    logs: list[list[File]] = []
    for file in files:
        if log := next((log for log in logs if _continues(file, log)), None):
            log.append(file)
        else:
            logs.append([file])
    traces: list[Trace] = []
    findings: list[Finding] = []
    for number, log in enumerate(logs, 1):
        added = list(map(_joined, grouped(chain(*log), _identity).values()))
        findings += _rivals(traces, added)
        traces += _renamed(added, traces, number)
    return traces, findings


def _identity(trace: Trace) -> Channel:
    return replace(trace.channel, labels=())


def _continues(file: File, log: list[File]) -> bool:
    pairs = [(a, b) for piece in log for a in piece for b in file if _identity(a) == _identity(b)]
    return bool(pairs) and all(_fit(a, b) for a, b in pairs)


def _fit(one: Trace, other: Trace) -> bool:
    """Pieces follow each other, or repeat the very same readings where they overlap."""
    if not len(one.values) or not len(other.values):
        return True
    start = max(one.stamps_ns.min(), other.stamps_ns.min())
    end = min(one.stamps_ns.max(), other.stamps_ns.max())
    if start >= end:
        return True
    return _between(one, start, end) == _between(other, start, end)


def _between(trace: Trace, start: int, end: int) -> set[tuple[int, float]]:
    inside = (trace.stamps_ns >= start) & (trace.stamps_ns <= end)
    return set(zip(trace.stamps_ns[inside].tolist(), trace.values[inside].tolist(), strict=True))


def _joined(pieces: list[Trace]) -> Trace:
    if len(pieces) == 1:
        return pieces[0]
    pieces = sorted(pieces, key=lambda piece: piece.stamps_ns.min(initial=np.iinfo(np.int64).max))
    stamps_ns, values = pieces[0].stamps_ns, pieces[0].values
    for piece in pieces[1:]:
        new = piece.stamps_ns > stamps_ns.max(initial=-1)
        stamps_ns = np.concatenate([stamps_ns, piece.stamps_ns[new]])
        values = np.concatenate([values, piece.values[new]])
    labels = dict(label for piece in pieces for label in piece.channel.labels)
    channel = replace(pieces[0].channel, labels=tuple(labels.items()))
    source = f"{pieces[0].source} and {len(pieces) - 1} more"
    return replace(pieces[0], channel=channel, stamps_ns=stamps_ns, values=values, source=source)


def _renamed(added: list[Trace], earlier: list[Trace], number: int) -> list[Trace]:
    """Channels that share a meter's name would be its feeds, and be added."""
    names = {trace.channel.name for trace in earlier}
    meters = {trace.channel.meter or trace.channel.name for trace in earlier}
    renamed = []
    for trace in added:
        name, meter = trace.channel.name, trace.channel.meter
        if name in names or (not meter and name in meters):
            name = f"{name}#{number}"
        # Two pieces may give one name to channels that differ.
        while name in names:
            name += "+"
        names.add(name)
        meter = f"{meter}#{number}" if meter in meters else meter
        channel = replace(trace.channel, name=name, meter=meter)
        renamed.append(replace(trace, channel=channel))
    return renamed


def _rivals(earlier: list[Trace], added: list[Trace]) -> list[Finding]:
    def placed(channel: Channel) -> bool:
        known = bool(channel.part) or channel.boundary not in PART_BOUNDARIES
        return channel.meters_energy and known

    sources = {trace.channel.part: trace.source for trace in earlier if placed(trace.channel)}
    for trace in added:
        if placed(trace.channel) and trace.channel.part in sources:
            device = trace.channel.device
            message = (
                f"{sources[trace.channel.part]} and {trace.source} both meter"
                f" {trace.channel.part or 'all'} of {device}, so one counts and they are not added."
                " If they are of different supplies or parts, give each a device of its own."
            )
            return [Finding("two_meters", "warning", message, device)]
    return []


def _check_parts(one: File, other: File) -> None:
    """Parts of different names are added, so both files must name them in one way."""
    for boundary in (*PART_BOUNDARIES, UNSTATED):
        these, those = (
            [t.channel for t in file if t.channel.boundary == boundary and t.channel.meters_energy]
            for file in (one, other)
        )
        if boundary == UNSTATED:
            these, those = ([c for c in channels if c.part] for channels in (these, those))
        if not these or not those:
            continue
        both = these + those
        by_uuid = [bool(channel.label("uuid")) for channel in both]
        by_index = not any(by_uuid) and all(channel.label("index") for channel in both)
        parts = [{channel.part for channel in channels} for channels in (these, those)]
        if not (all(by_uuid) or by_index or (parts[0] == parts[1] and "" not in parts[0])):
            raise InputError(
                f"{one[0].source} and {other[0].source} both meter parts of {both[0].device}"
                f" ({boundary}), and do not tell which are the same; give only one of them"
            )
