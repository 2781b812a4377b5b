"""From benchmark logs and power files to recordings, with the user's options applied."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from joulemesh_collector.formats import bundle, log_formats, power_formats, text
from joulemesh_collector.formats.benchmarks.logged import UntimedError
from joulemesh_collector.formats.dates import Order
from joulemesh_collector.formats.power_file import FileOptions, PowerFile, TableOptions
from joulemesh_collector.model import system_names
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import IDLE, PERFORMANCE, Phase, Run, Window, iso_time
from joulemesh_collector.model.system import DeviceSpec, System
from joulemesh_collector.model.trace import Recording, Trace
from joulemesh_collector.model.windows import merged
from joulemesh_collector.pipeline.offline import anchoring, power_files, power_servers, zones
from joulemesh_collector.pipeline.offline.zones import WindowZone
from joulemesh_collector.remote.influxdb_query import Database
from joulemesh_collector.remote.prometheus import Server
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError

EVERY_DEVICE = ""
_PAUSED_SHARE = 0.02


@dataclass(frozen=True)
class FileRequest:
    path: Path | None = None
    power: Sequence[tuple[str, Path]] = ()
    """Power files, each with its device; with no device, the file's stem names it."""
    servers: Sequence[tuple[str, Server | Database]] = ()
    """Prometheus or InfluxDB servers, each with its device or with none."""
    queries: Sequence[str] = ()
    start_ns: int | None = None
    end_ns: int | None = None
    offsets_ns: Mapping[str, int] = field(default_factory=dict)
    zones: Mapping[str, tzinfo] = field(default_factory=dict)
    boundaries: Mapping[str, str] = field(default_factory=dict)
    system: System = field(default_factory=System)
    work: Mapping[str, float] = field(default_factory=dict)
    name: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    column: str | None = None
    date_order: Order = None
    unit: str | None = None
    table: TableOptions = field(default_factory=TableOptions)
    idle_ns: Window | None = None
    window_local: bool = False
    """One of the times above was given with no zone, and was read in this machine's."""

    def offset_ns(self, device: str) -> int:
        """A device's own offset adds to the one for every device."""
        return sum(self.offsets_ns.get(name, 0) for name in {EVERY_DEVICE, device})

    @property
    def options(self) -> FileOptions:
        zone = self.zones.get(EVERY_DEVICE)
        return FileOptions(
            "", zone, self.column, self.date_order, self.unit, self.table, self.zones
        )


def load(request: FileRequest) -> list[Recording]:
    path, power = request.path, list(request.power)
    recordings: list[Recording] = []
    placed = False
    if path is None and not power and not request.servers:
        raise InputError("name a benchmark's log or result folder, or a power file with --power")
    if path is not None:
        if os.path.exists(path) and not (path.is_file() or path.is_dir()):
            # Telling its format would use up its first part.
            raise InputError(f"{path} is no plain file; save it as one, or give it with --power")
        if found := log_formats.recognize(path):
            recordings, unread = _read_log(found, path, request), log_formats.unread(path, found)
            recordings = [replace(each, run=each.run.noted(*unread)) for each in recordings]
            # A bundle's times were placed before it was made, and its findings say how.
            placed = found.NAME == bundle.NAME
        elif path.is_file() and power_formats.recognize(text.read_head(path)):
            power.insert(0, ("", path))
        else:
            known = "; ".join(each.NAME for each in log_formats.FORMATS)
            raise InputError(
                f"{path} is no benchmark's log, and holds none. Name each power file with --power,"
                f" or a log in a known format: {known}"
            )
    logs = power_files.read(power, request.options)
    _check_dated(request, logs, bool(recordings))
    if request.column is not None and not any(log.has_columns for log in logs):
        raise InputError("--column: none of the power files has columns; leave it out")
    recordings = [
        power_files.added(each, [*logs, *_fetched(request, each.run)])
        for each in recordings or [_bare(request, power)]
    ]
    _check_devices(request, recordings)
    several = len(recordings) > 1
    if several and (request.start_ns or request.end_ns or request.work):
        raise InputError(
            f"{path} holds {len(recordings)} runs, but --start, --end and --work are about one;"
            " name one result log"
        )
    return [_finished(recording, request, logs, several, placed) for recording in recordings]


def _read_log(found: log_formats.LogFormat, path: Path, request: FileRequest) -> list[Recording]:
    try:
        return found.read(path, request.zones.get(EVERY_DEVICE))
    except UntimedError as error:
        run, *others = (recording.run for recording in error.recordings)
        if others or (request.start_ns is None and request.end_ns is None):
            raise
        if not anchoring.anchored(run, request.start_ns, request.end_ns):
            raise InputError(
                f"--start to --end is shorter than the {run.performance.duration_s:.2f} s that"
                f" {path} reports; give only one of the two"
            ) from None
        return error.recordings


def _fetched(request: FileRequest, run: Run) -> list[PowerFile]:
    if not request.servers:
        return []
    start, end = request.start_ns, request.end_ns
    if not run.phases and (start is None or end is None):
        raise InputError("--power URL needs a window; give a benchmark's log, or --start and --end")
    windows = [_windowed(run, [], request, []).span, *filter(None, [request.idle_ns])]
    shifts = set(map(request.offset_ns, [EVERY_DEVICE, *request.offsets_ns]))
    moved = [(first - shift, last - shift) for first, last in windows for shift in shifts]
    return [
        power_servers.read(server, request.queries, moved, named, request.unit)
        for named, server in request.servers
    ]


def _bare(request: FileRequest, power: Sequence[tuple[str, Path]]) -> Recording:
    """A run of power files or servers alone, which has no devices or phases yet."""
    if power:
        name = text.stem(power[0][1])
    else:
        name = "influxdb" if isinstance(request.servers[0][1], Database) else "prometheus"
    return Recording(Run(id="", name=name, devices=(), phases=()), [])


def _check_dated(request: FileRequest, logs: Sequence[PowerFile], has_log: bool) -> None:
    undated = [log.undated for log in logs if log.undated]
    windowed = has_log or request.start_ns or request.end_ns or request.idle_ns
    if undated and (windowed or len(undated) < len(logs)):
        raise InputError(
            f"{undated[0]} has times with no date, so they match no window or other file; give the"
            " moment that they count from with --origin (for times of day, that day's midnight)"
        )


def _check_devices(request: FileRequest, recordings: list[Recording]) -> None:
    known = list(dict.fromkeys(name for each in recordings for name in each.run.devices))
    system_names.refuse_slips(request.system, known)
    tables = {
        "--offset": request.offsets_ns,
        "--boundary": request.boundaries,
        "--timezone": request.zones,
    }
    for option, table in tables.items():
        for name in table:
            if name != EVERY_DEVICE and name not in known:
                devices = nodeset.fold(known) or "no device"
                raise InputError(f"{option} names {name!r}, but the files are of {devices}")


def _finished(
    recording: Recording,
    request: FileRequest,
    logs: Sequence[PowerFile],
    several: bool,
    placed: bool,
) -> Recording:
    traces = [
        structs.replace(trace, stamps_ns=trace.stamps_ns + request.offset_ns(trace.channel.device))
        for trace in recording.traces
    ]
    own = [_moved(log, log.windows, request) for log in logs]
    run = _windowed(recording.run, traces, request, merged(chain(*own)) if all(own) else [])
    run = _with_idle(run, traces, request.idle_ns)
    for log in logs:
        _check_pauses(run, log, _moved(log, log.pauses, request))
    boundaries = tuple(
        DeviceSpec(name=name, boundary=boundary)
        for name in run.devices
        if (boundary := request.boundaries.get(name, request.boundaries.get(EVERY_DEVICE)))
    )
    described = request.system.for_run(*run.span).overlaid(System(device=boundaries))
    run = run.amended(described, request.work)
    power_files.check(run, traces)
    name = f"{request.name}/{run.name}" if request.name and several else request.name or run.name
    run = run.noted(*_zone_findings(request, recording.run, logs, placed))
    run = run.noted(*system_names.findings(request.system, run.devices))
    labels = dict(sorted({**run.labels, **request.labels}.items()))
    run = structs.replace(run, name=name, labels=labels)
    run = structs.replace(run, id=_identity(run, traces))
    return replace(recording, run=run, traces=traces)


def _moved(log: PowerFile, windows: Sequence[Window], request: FileRequest) -> list[Window]:
    shifts = {request.offset_ns(spec.name) for spec in log.devices}
    return merged((start + shift, end + shift) for start, end in windows for shift in shifts)


def _check_pauses(run: Run, log: PowerFile, pauses: Sequence[Window]) -> None:
    starts, ends = np.array(pauses, np.int64).reshape(-1, 2).T
    for phase in run.phases if pauses else ():
        inside = (np.minimum(ends, end) - np.maximum(starts, start) for start, end in phase.windows)
        paused_s = sum(each.clip(0).sum() for each in inside) / 1e9
        if paused_s > _PAUSED_SHARE * phase.duration_s:
            raise InputError(
                f"{log.traces[0].source} has no energy for {paused_s:,.1f} s of the window's"
                f" {phase.duration_s:,.1f} s, which lie between the stretches that it measured;"
                " analyze it alone and whole, or give a window within one of them"
            )


def _zone_findings(
    request: FileRequest, run: Run, logs: Sequence[PowerFile], placed: bool
) -> list[Finding]:
    zoneless = {spec.name for log in logs for spec in log.devices if log.zoneless}
    local = {device for device in zoneless if request.options.zone_of(device) is None}
    stated = (request.start_ns, request.end_ns, request.idle_ns)
    windowed = run.phases or any(edge is not None for edge in stated)
    window: WindowZone = "local" if request.window_local else "known" if windowed else "no window"
    unmoved = [name for name in run.devices if name in request.zones and name not in zoneless]
    log = None if placed else run.facts.benchmark
    edges = sum(edge is not None for edge in stated[:2])
    if log and log.zoneless and EVERY_DEVICE not in request.zones and edges < 1 + log.anchored:
        # The log's own power readings share its clock.
        named = list(dict.fromkeys(spec.name for log in logs for spec in log.devices))
        return zones.of_log(named, local) + zones.unused(unmoved)
    return zones.assumed(run.devices, local, window) + zones.unused(unmoved)


def _with_idle(run: Run, traces: list[Trace], idle: Window | None) -> Run:
    if idle is None:
        return run
    # A log that misses a phase stands in with its mean, which is no idle power.
    spans: dict[str, list[bool]] = defaultdict(list)
    for trace in traces:
        if trace.channel.meters_energy and len(stamps := trace.stamps_ns):
            spans[trace.channel.device].append(stamps.min() < idle[1] and stamps.max() > idle[0])
    if missed := [device for device, reached in spans.items() if not any(reached)]:
        raise InputError(
            f"--idle: the readings of {nodeset.fold(missed)} do not reach {iso_time(idle[0])} to"
            f" {iso_time(idle[1])}; check those times and --timezone"
        )
    others = [phase for phase in run.phases if phase.name != IDLE]
    return structs.replace(run, phases=(*others, Phase(IDLE, (idle,))))


def _windowed(run: Run, traces: list[Trace], request: FileRequest, own: list[Window]) -> Run:
    """`own` are the windows that the power files state, which stand where nothing else does."""
    if request.start_ns is None and request.end_ns is None:
        if run.phases:
            return run
        if own:
            return structs.replace(run, phases=(Phase(PERFORMANCE, tuple(own)),))
    if placed := anchoring.anchored(run, request.start_ns, request.end_ns):
        return placed
    stamps = [int(edge(t.stamps_ns)) for t in traces for edge in (np.min, np.max) if len(t.values)]
    edges = list(chain(*run.performance.windows)) if run.phases else stamps
    start = min(edges, default=None) if request.start_ns is None else request.start_ns
    end = max(edges, default=None) if request.end_ns is None else request.end_ns
    if start is None or end is None or end <= start:
        why = [each.message for each in run.facts.findings if each.code == "bad_readings"]
        if why and len(set(stamps)) < 2:
            raise InputError(f"too few readings are left for a window: {why[0]}")
        raise InputError(
            f"the window of {run.name} is empty; it needs two readings, or --start before --end"
        )
    # The benchmark's work and score are of its own window, not of this one.
    facts = run.facts.of_another_window()
    return structs.replace(run, phases=(Phase(PERFORMANCE, ((start, end),)),), facts=facts)


def _identity(run: Run, traces: list[Trace]) -> str:
    """The same for the same files and options, and only for them."""
    # These come from the files' paths, which may differ for the same files.
    facts = structs.replace(run.facts, files=(), submitted=None)
    fields = msgspec.structs.asdict(run) | {"facts": facts}
    # Files that an earlier version imported keep their id.
    stated = {key: value for key, value in fields.items() if value != {}}
    digest = hashlib.sha256(msgspec.json.encode(stated))
    for trace in traces:
        digest.update(msgspec.json.encode(trace.channel))
        digest.update(np.ascontiguousarray(trace.stamps_ns).data)
        digest.update(np.ascontiguousarray(trace.values).data)
    return digest.hexdigest()[:16]
