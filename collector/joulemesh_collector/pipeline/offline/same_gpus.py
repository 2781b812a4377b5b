"""Brings all readings of a GPU to one device, whatever files and hosts they were logged under."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from joulemesh_collector.formats.power_file import PowerFile
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.system import DeviceSpec
from joulemesh_collector.model.trace import Trace
from joulemesh_proto import nodeset
from joulemesh_proto.channels import Channel

_FILLERS = ("", "none", "null", "unknown", "na")


def united(logs: Sequence[PowerFile]) -> list[PowerFile]:
    """There they are pieces or rivals of one meter, and so are joined or counted once."""
    channels = [trace.channel for log in logs for trace in log.traces]
    whole = {channel.device for channel in channels if channel.encloses_device}
    first: dict[str, Channel] = {}
    # Beside a meter of its whole node, a GPU is a part of that. Elsewhere it would be added.
    for channel in sorted(channels, key=lambda channel: channel.device not in whole):
        if uuid := _uuid(channel):
            first.setdefault(uuid, channel)
    return [piece for log in logs for piece in _moved(log, first)]


def _uuid(channel: Channel) -> str:
    """Without its letter case and prefix. Empty for none, or for a filler such as N/A or zeros."""
    uuid = (channel.label("uuid") or "").lower().removeprefix("gpu-")
    return uuid if re.fullmatch(r"[\w-]+", uuid) and uuid.strip("0-") not in _FILLERS else ""


def _moved(log: PowerFile, first: dict[str, Channel]) -> list[PowerFile]:
    """What it has under other devices becomes a log of its own, as it may repeat the rest."""
    homes: dict[tuple[str, str], Channel] = {}
    modules: dict[tuple[str, str], str] = {}
    for channel in (trace.channel for trace in log.traces):
        home = first.get(_uuid(channel), channel)
        if (home.device, home.part) != (channel.device, channel.part):
            homes[channel.device, channel.part] = home
            if channel.within:
                modules[channel.device, channel.within] = home.device
    if not homes:
        return [log]
    pieces: dict[tuple[str, str], list[Trace]] = defaultdict(list)
    for trace in log.traces:
        channel = trace.channel
        if (place := (channel.device, channel.part)) in homes:
            channel = structs.replace(channel, device=homes[place].device, part=homes[place].part)
        elif place in modules:
            channel = structs.replace(channel, device=modules[place])
        pieces[trace.channel.device, channel.device].append(structs.replace(trace, channel=channel))
    gone = {was for was, _ in pieces} - {now for _, now in pieces}
    findings = [structs.replace(f, device=None) if f.device in gone else f for f in log.findings]
    if left := sorted({device for (device, _), home in homes.items() if home.device != device}):
        message = (
            f"{log.traces[0].source} has GPUs under {nodeset.fold(left)} whose UUIDs are also under"
            f" {nodeset.fold(sorted({home.device for home in homes.values()}))}. Each counts once,"
            " there."
        )
        findings.append(Finding("same_gpu", "info", message))
    rest = replace(
        log,
        traces=[trace for (was, now), each in pieces.items() if was == now for trace in each],
        devices=[spec for spec in log.devices if spec.name not in gone],
        findings=findings,
    )
    return [rest] + [
        PowerFile(traces, [DeviceSpec(name=now)], zoneless=log.zoneless)
        for (was, now), traces in pieces.items()
        if was != now
    ]
