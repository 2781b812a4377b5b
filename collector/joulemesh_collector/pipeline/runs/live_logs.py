"""Reads a benchmark's log for a run that agents measure, and picks the runs of a command."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, timedelta, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from msgspec import structs

from joulemesh_collector.formats import log_formats
from joulemesh_collector.formats.benchmarks.logged import Saved, UntimedError
from joulemesh_collector.model.finding import Finding, some
from joulemesh_collector.model.run import Run, iso_time
from joulemesh_collector.model.trace import Recording
from joulemesh_collector.pipeline.offline import anchoring
from joulemesh_collector.pipeline.runs import log_phases
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import GetNodeClockResponse

_OF_POWER_LOGS = {
    "mlperf_missing_log",
    "mlperf_extra_log",
    "mlperf_skipped_log",
    "mlperf_undefined",
}


class Zone(NamedTuple):
    """A zone in which to read times that have none."""

    info: tzinfo | None
    """None is this process's own."""
    doubt: str = ""


def zone_of(node: str, clock: GetNodeClockResponse) -> Zone:
    with suppress(KeyError, ValueError, OSError):
        return Zone(ZoneInfo(clock.timezone))
    if clock.HasField("utc_offset_s") and abs(clock.utc_offset_s) < 86_400:
        fixed = timezone(timedelta(seconds=clock.utc_offset_s))
        doubt = f"{fixed}, the offset of {node} when its agent started; its zone has no known name"
        return Zone(fixed, "" if fixed == UTC else doubt)
    return Zone(None, f"local time here, since the agent of {node} tells no zone")


def past_runs(
    path: Path, zone: Zone, clock: GetNodeClockResponse, stated: tuple[int | None, int | None]
) -> list[Run]:
    """All the runs of a log, none of which may end after the present on its node's `clock`.

    `stated` are the user's start and end, for a log that has no exact times of its own.
    """
    if stated == (None, None):
        runs = _read(path, zone)
    else:
        run, *others = _read(path, zone, lambda untimed, _: untimed)
        if others or (anchored := anchoring.anchored(run, *stated)) is None:
            raise InputError(
                f"--start and --end place only a log of one run with no exact times, and must hold"
                f" its duration; with {path}, give one of the two or neither"
            )
        runs = [anchored]
    for run in runs:
        end_ns = log_phases.extent(run.performance)[1]
        if end_ns > clock.end_ns + log_phases.slack_ns(clock.bound_s):
            raise InputError(
                f"{path}: {run.name} ends at {iso_time(end_ns)}, but its node's clock shows only"
                f" {iso_time(clock.end_ns)}; check {_options(runs)}"
            )
    return runs


def command_runs(
    path: Path, zones: Sequence[Zone], clock: GetNodeClockResponse, *, here: bool
) -> list[Run]:
    """The runs inside the command's span, read in the first zone that puts any there."""
    span = clock.start_ns, clock.end_ns
    for zone in zones:
        runs = _read(path, zone, partial(_placed_here, path=path, here=here))
        own = [run for run in runs if log_phases.inside(run.performance, span, clock.bound_s)]
        if own or not _zoneless(runs):
            break
    if not own:
        newest = max(runs, key=lambda run: log_phases.extent(run.performance))
        start, end = map(iso_time, log_phases.extent(newest.performance))
        raise InputError(
            f"{path} holds no run within the command ({iso_time(span[0])} to {iso_time(span[1])} on"
            f" the node's clock): its newest, {newest.name}, is from {start} to {end}. Remove an"
            f" earlier run's log, or check {_options(runs)}"
        )
    if others := some([run.name for run in runs if run not in own]):
        message = f"{path.name} also holds runs outside the command, which are left out: {others}."
        own = [run.noted(Finding("log_other_runs", "info", message)) for run in own]
    return own


def _placed_here(runs: list[Run], saved: Sequence[Saved], path: Path, *, here: bool) -> list[Run]:
    """A result with no times is saved as it ends, after the earlier ones in its file."""
    if not here or any(run.span[0] for run in runs) or not all(s.file.is_file() for s in saved):
        raise InputError(
            f"{path} does not say when its runs were. Name the file itself and write it on this"
            " host, or use `joulemesh runs add --log` with --start or --end"
        )
    earlier = Counter(each.file for each in saved)
    last = {each.file: (run, each) for run, each in zip(runs, saved, strict=True)}
    return [_by_saving(run, each, earlier[file] - 1) for file, (run, each) in last.items()]


def _by_saving(run: Run, saved: Saved, earlier: int) -> Run:
    written_ns = saved.file.stat().st_mtime_ns
    end_ns = (saved.monotonic_ns or 0) + run.span[1] + time.time_ns() - time.monotonic_ns()
    # A later end than that is on the clock of another host, or of an earlier boot.
    if saved.monotonic_ns and end_ns <= written_ns + log_phases.slack_ns(None):
        message = "The window is from the benchmark's events, on this host's monotonic clock."
        finding = Finding("log_window", "info", message)
    else:
        message = (
            "The result has no times, so the window is its duration counted back from when the file"
            " was written, and may be some seconds late. `joulemesh runs add --log` takes its --start."
        )
        message += f" The file's {earlier} earlier results are left out." * bool(earlier)
        end_ns, finding = written_ns, Finding("log_window", "warning", message)
    run = anchoring.anchored(run, None, end_ns) or run
    kept = tuple(each for each in run.facts.findings if each.code != finding.code)
    return run.with_facts(findings=(*kept, finding))


def _read(
    path: Path, zone: Zone, place: Callable[[list[Run], Sequence[Saved]], list[Run]] | None = None
) -> list[Run]:
    """`place` gets the runs of a log that says how long they took, but not when."""
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist; name the log or folder that the benchmark writes")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is no plain file; have the benchmark write its log to one")
    found = log_formats.recognize(path)
    try:
        runs = [_live(each) for each in found.read(path, zone.info)] if found else []
    except UntimedError as error:
        if place is None:
            raise
        runs = place([_live(each) for each in error.recordings], error.saved)
    if not found or not runs:
        known = ", ".join(each.NAME for each in log_formats.FORMATS)
        raise InputError(f"{path} is no benchmark's log, and holds none; name one of: {known}")
    unread = log_formats.unread(path, found)
    runs = [run.noted(*unread) for run in runs]
    if len({run.facts.result_set for run in runs}) == 1:
        runs = [_of_its_folder(run, path) for run in runs]
    if zone.doubt and _zoneless(runs):
        message = (
            f"The log's times have no zone, and are read as {zone.doubt}. If they were written in"
            " another, name it with --timezone."
        )
        runs = [run.noted(Finding("timezone_assumed", "warning", message)) for run in runs]
    return runs


def _live(recording: Recording) -> Run:
    """Without what comes from power logs beside the benchmark's own: agents measure this run."""
    run, facts = recording.run, recording.run.facts
    findings = [
        finding
        for finding in (*recording.findings, *facts.findings)
        if finding.device is None and not (facts.suite and finding.code in _OF_POWER_LOGS)
    ]
    if recording.traces:
        message = "The power logs beside the log are not in the energy; `analyze` counts them."
        findings.append(Finding("log_power_unused", "info", message))
    suite = facts.suite and structs.replace(facts.suite, official={})
    return structs.replace(run, facts=structs.replace(facts, suite=suite, findings=tuple(findings)))


def _of_its_folder(run: Run, path: Path) -> Run:
    """A Training set's logs appear one by one, so their folder stands for it, not their content."""
    if run.facts.suite is None:
        return run
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    result_set = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    return run.with_facts(suite=structs.replace(run.facts.suite, result_set=result_set))


def _zoneless(runs: Sequence[Run]) -> bool:
    return any(run.facts.benchmark and run.facts.benchmark.zoneless for run in runs)


def _options(runs: Sequence[Run]) -> str:
    return "--log-node and --timezone" if _zoneless(runs) else "--log-node"
