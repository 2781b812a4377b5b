"""Reads the power files that the user names, and adds them to a recording."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from joulemesh_collector.formats import power_formats, text
from joulemesh_collector.formats.power import description
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model import progress
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import Run, TrainingFacts, iso_time
from joulemesh_collector.model.trace import Recording, Trace
from joulemesh_collector.pipeline.offline import combining, same_gpus
from joulemesh_proto import nodeset
from joulemesh_proto.channels import PART_BOUNDARIES, UNSTATED
from joulemesh_proto.errors import InputError

_CLOCK_UNSET_NS = 10**18
"""In 2001. No run is older, so a stamp before it is from a clock that was never set."""


def read(files: Sequence[tuple[str, Path]], options: FileOptions) -> list[PowerFile]:
    """Each file comes with its device, or with ""."""
    logs: list[PowerFile] = []
    seen: dict[str, list[tuple[Path, bool]]] = defaultdict(list)
    for named, path in progress.steps("Reading power files", files):
        used = replace(options, device=text.stem(path))
        if named:
            # Only that device is kept, whatever the file calls it.
            used = replace(options, device=named, zone=options.zone_of(named), zones={})
        log = of_device(power_formats.read(path, used), named, str(path))
        for spec in log.devices:
            by_stem = not named and spec.name == used.device
            for other, other_by_stem in seen[spec.name]:
                # a/power.csv and b/power.csv are more likely two machines than one.
                here, there = path.resolve(), other.resolve()
                if here == there or (by_stem and other_by_stem and here.parent != there.parent):
                    raise InputError(
                        f"two power files are of {spec.name} ({other} and {path}); give each once,"
                        " named with --power DEVICE=FILE"
                    )
            seen[spec.name].append((path, by_stem))
        logs.append(replace(log, description=description.line(str(path), log, used)))
    return logs


def of_device(log: PowerFile, named: str, source: str) -> PowerFile:
    """A device that the user names renames a log's only one, or picks one of its several."""
    devices = [spec.name for spec in log.devices]
    for device in [named] if named else devices:
        if not device or device != device.strip() or set(device) & set(",[]"):
            raise InputError(
                f"{device!r} is not one device's name; name {source} with --power DEVICE=FILE"
            )
    if not named:
        return log
    if named in devices:
        return replace(
            log,
            traces=[trace for trace in log.traces if trace.channel.device == named],
            devices=[spec for spec in log.devices if spec.name == named],
            findings=[finding for finding in log.findings if finding.device in (None, named)],
        )
    if len(devices) > 1:
        raise InputError(
            f"{source} is of {nodeset.fold(devices)}, not of {named}; name one of those, or leave"
            f" out `{named}=` to count them all"
        )
    change = msgspec.structs.replace
    return replace(
        log,
        traces=[change(t, channel=change(t.channel, device=named)) for t in log.traces],
        devices=[change(spec, name=named) for spec in log.devices],
        findings=[change(f, device=named) if f.device else f for f in log.findings],
    )


def check(run: Run, traces: Sequence[Trace]) -> None:
    """Refuses what shows only once the window, the offsets and the boundaries are applied."""
    specs = run.system.by_name()
    open_ended: dict[str, set[str]] = defaultdict(set)
    for trace in (each for each in traces if each.channel.meters_energy and len(each.values)):
        channel, start_ns = trace.channel, run.span[0]
        if trace.stamps_ns.max() < _CLOCK_UNSET_NS < run.span[1]:
            raise InputError(
                f"{trace.source} is stamped by a clock that was never set, from"
                f" {iso_time(int(trace.stamps_ns.min()))}; analyze it alone and whole, or place it:"
                f" --offset {channel.device}=+{(start_ns - trace.stamps_ns.min()) // 10**9}s puts its"
                " first reading at the run's start"
            )
        if channel.boundary in (UNSTATED, "whole") and not channel.part:
            open_ended[channel.device].add(trace.source)
    for device, meters in open_ended.items():
        # As parts they would be added, though both may be around the same one.
        if len(meters) > 1 and device in specs and specs[device].boundary in PART_BOUNDARIES:
            raise InputError(
                f"the boundary {specs[device].boundary} would apply to each of"
                f" {' and '.join(sorted(meters))}; give only one of them as {device}"
            )


def added(recording: Recording, logs: Sequence[PowerFile]) -> Recording:
    """A power file named by the user replaces the run's own log of that device, and all it said."""
    if not logs:
        return recording
    logs = same_gpus.united(logs)
    run, named = recording.run, defaultdict[str, list[PowerFile]](list)
    for log in logs:
        own = grouped(log.traces, lambda trace: trace.channel.device)
        for spec in log.devices:
            named[spec.name].append(replace(log, traces=own[spec.name]))
    specs = [spec for spec in run.system.device if spec.name not in named]
    specs += [
        msgspec.structs.replace(spec, role="switch")
        if recording.roles.get(spec.name) == "switch"
        else spec
        for log in logs
        for spec in log.devices
    ]
    findings = [finding for finding in run.facts.findings if finding.device not in named]
    traces = [trace for trace in recording.traces if trace.channel.device not in named]
    findings += dict.fromkeys(finding for log in logs for finding in log.findings)
    for files in named.values():
        combined, found = combining.combined([file.traces for file in files])
        findings += [*found, *_duplicates(combined, traces)]
        traces += combined
    read = (*run.facts.files, *(log.description for log in logs if log.description))
    run = run.with_facts(suite=_rescored(recording, named), findings=tuple(findings), files=read)
    devices = tuple(dict.fromkeys([*run.devices, *named]))
    system = msgspec.structs.replace(run.system, device=tuple(specs))
    run = msgspec.structs.replace(run, devices=devices, system=system)
    return replace(recording, run=run, traces=traces)


def _rescored(recording: Recording, logs: Mapping[str, list[PowerFile]]) -> TrainingFacts | None:
    suite = recording.run.facts.suite
    if suite is None:
        return None
    shares, window = dict(suite.official), recording.run.performance.windows[0]
    for device in shares.keys() & logs.keys():
        scored = [log.scored for log in logs[device] if log.scored]
        share = scored[0].official(recording.roles[device], window) if len(scored) == 1 else None
        if share is None:
            return msgspec.structs.replace(suite, official={})
        shares[device] = share
    return msgspec.structs.replace(suite, official=shares)


def _duplicates(traces: Sequence[Trace], others: Sequence[Trace]) -> list[Finding]:
    for trace in (each for each in traces if each.channel.meters_energy and len(each.values)):
        for other in others:
            same_times = np.array_equal(trace.stamps_ns, other.stamps_ns)
            if same_times and np.array_equal(trace.values, other.values):
                device, twin = trace.channel.device, other.channel.device
                message = (
                    f"{device} and {twin} have the very same readings, and both were counted. If"
                    f" they are one device, leave out {trace.source}."
                )
                return [Finding("duplicate_log", "warning", message, device)]
    return []
