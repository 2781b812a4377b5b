"""fio's JSON output: when its jobs ran, and the bytes that they moved."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, log_search
from joulemesh_collector.formats.benchmarks import fio_jobs, logged
from joulemesh_collector.formats.benchmarks.fio_jobs import Job
from joulemesh_collector.formats.json_documents import Document, number
from joulemesh_collector.model.finding import Finding, Severity
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import (
    IDLE,
    PERFORMANCE,
    BenchmarkFacts,
    Direction,
    Phase,
    Run,
    Transfer,
    Window,
)
from joulemesh_collector.model.trace import Recording
from joulemesh_collector.model.windows import merged
from joulemesh_proto.errors import InputError

NAME = "fio JSON"

_MARK = re.compile(r'"fio version"\s*:')
_MS = 10**6
# A job_start further than this from the report's stamp is not of the wall clock.
_YEAR_MS = 365 * 86_400_000
_LATEST_MS = 4.1e12
_SIDES: dict[str, Direction | None] = {"write": "write", "read": "read", "mixed": None}

Timed = Sequence[tuple[Job, Window]]


def recognizes(path: Path) -> bool:
    return any(log_search.matching(path, _MARK.search))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    runs = [_run(*each) for each in log_search.runs(path, _MARK.search, _final)]
    return logged.recordings(runs, path)


def _final(path: Path) -> list[Document]:
    """The last report of each invocation. Those of --status-interval are cumulative."""
    reports: list[Document] = []
    for report in (each for each in json_documents.read(path) if "fio version" in each):
        if reports and _continues(reports[-1], report, path):
            reports.pop()
        reports.append(report)
    if not reports:
        raise InputError(f"{path} has no whole fio report; give fio's JSON as fio wrote it")
    return reports


def _continues(before: Document, after: Document, path: Path) -> bool:
    first_ms, second_ms = _stamp_ms(before, path), _stamp_ms(after, path)
    if not (first_ms and second_ms and "jobs" in before and "jobs" in after):
        return False
    old, new = fio_jobs.jobs(before, path), fio_jobs.jobs(after, path)
    if [job.name for job in old] != [job.name for job in new]:
        return False
    if any(a.moved > b.moved for a, b in zip(old, new, strict=True)):
        return False
    # `elapsed` is rounded up to a second, so the launches that it implies differ by less.
    return abs((second_ms - _elapsed_ms(after)) - (first_ms - _elapsed_ms(before))) < 1050


def _stamp_ms(report: Document, path: Path) -> float | None:
    if "timestamp" not in report and "timestamp_ms" not in report:
        return None  # The JSON of fio 2.1 has no time at all.
    stamp = number(report.get("timestamp_ms")) or 1000 * (number(report.get("timestamp")) or 0)
    if not _YEAR_MS < stamp < _LATEST_MS:
        raise InputError(f"{path} has no usable timestamp; give fio's JSON as fio wrote it")
    return stamp


def _elapsed_ms(report: Document) -> float:
    """0 if it is not stated."""
    stated = (number(job.get("elapsed")) or 0 for job in report.get("jobs", ()))
    return 1000 * max(stated, default=0)


def _run(name: str, report: Document, path: Path) -> Run:
    every = fio_jobs.jobs(report, path)
    jobs = [job for job in every if job.runtime_ms]
    if not jobs:
        raise InputError(f"{path}: no job of fio did any I/O; see fio's errors, and run it again")
    stamp_ms = _stamp_ms(report, path)
    if any(job.runtime_ms + job.lead_ms > _YEAR_MS for job in jobs):
        raise InputError(f"{path} has a job of over a year; give fio's JSON as fio wrote it")
    starts = [job.start_ms or 0.0 for job in jobs]
    if stamp_ms is None:
        starts = _laid_out(jobs, in_turn=True)[0]
        exactness = Finding("log_window", "warning", "The report does not say when fio ran.")
    elif all(abs(start - stamp_ms) < _YEAR_MS for start in starts):
        message = "The window is from each job's job_start and runtime, to the millisecond."
        exactness = Finding("log_window", "info", f"{message} Ramp time is left out.")
    else:
        starts, exactness = _inferred(report, jobs, stamp_ms)
    spans = [
        (round(start) * _MS, round(start + job.runtime_ms) * _MS)
        for start, job in zip(starts, jobs, strict=True)
    ]
    timed = list(zip(jobs, spans, strict=True))
    parts = {PERFORMANCE: timed, **_groups(timed)}
    hosts = len({job.host.rpartition(":")[0] for job in every})
    benchmark = BenchmarkFacts(
        suite="fio",
        result_set=name,
        hosts=hosts,
        anchored=stamp_ms is not None,
        figures={"version": str(report["fio version"])},
        transfers=tuple(each for part in parts.items() for each in _transfers(*part)),
    )
    phases = (_phase(*part) for part in parts.items())
    return logged.run(name, phases, benchmark, [exactness, *_remarks(every)])


def _inferred(
    report: Document, jobs: Sequence[Job], stamp_ms: float
) -> tuple[list[float], Finding]:
    """Each job's start, with the groups laid end to end against the report's own stamp."""
    elapsed_ms = _elapsed_ms(report)
    starts, total_ms = _laid_out(jobs, in_turn=True)
    if elapsed_ms and total_ms > elapsed_ms + 1000:
        # The options don't show new_group where it was given on the command line.
        starts, total_ms = _laid_out(jobs, in_turn=False)
    severity: Severity
    if "jobs" not in report:
        origin_ms, severity = stamp_ms, "warning"
        how = (
            "counted from when fio's client started, to the second. It is early by the time that"
            " the servers took to lay out their files"
        )
    else:
        origin_ms = stamp_ms - total_ms
        spare_s = max(elapsed_ms - total_ms, 0) / 1000
        # fio looks for finished jobs every 100 ms, and then gathers its statistics.
        lag_s = 0.3 if "timestamp_ms" in report else 1.3
        several = len({job.group for job in jobs}) > 1
        doubt_s = lag_s + (spare_s if several else 0)
        severity = "warning" if doubt_s > 0.02 * total_ms / 1000 else "info"
        how = (
            f"counted back from when fio wrote its report. It is off by about {lag_s} s at most,"
            " unless closing the files took longer"
        )
        if several:
            how += f"; earlier groups may lie up to {spare_s:.1f} s earlier still"
    message = (
        f"The report has no job_start on the wall clock, so the window has the jobs' exact runtime"
        f" but is {how}. fio 3.36 and later state the start."
    )
    return [origin_ms + start for start in starts], Finding("log_window", severity, message)


def _laid_out(jobs: Sequence[Job], in_turn: bool) -> tuple[list[float], float]:
    """Each job's start after the launch, and the last end. Every host keeps its own turns."""
    opens: dict[tuple[str, int], float] = {}
    opened: dict[str, float] = defaultdict(float)
    ends: dict[str, float] = defaultdict(float)
    for job in sorted(jobs, key=lambda job: job.group):
        if (job.host, job.group) not in opens and in_turn and job.waits:
            opened[job.host] = ends[job.host]
        begin = opens.setdefault((job.host, job.group), opened[job.host])
        ends[job.host] = max(ends[job.host], begin + job.lead_ms + job.runtime_ms)
    return [opens[job.host, job.group] + job.lead_ms for job in jobs], max(ends.values())


def _phase(name: str, timed: Timed) -> Phase:
    moved = sum(job.moved for job, _ in timed)
    return Phase(name, tuple(merged(span for _, span in timed)), {"bytes": moved} if moved else {})


def _transfers(phase: str, timed: Timed) -> Iterator[Transfer]:
    for side, direction in _SIDES.items():
        counts = [job.sides[side] for job, _ in timed if side in job.sides]
        if moved := sum(size for size, _ in counts):
            yield Transfer(phase, direction, moved, sum(ios for _, ios in counts))


def _groups(timed: Timed) -> dict[str, Timed]:
    """Each group under the name of its first job, if they ran one after another."""
    groups = grouped(timed, lambda each: each[0].group)
    names = [PERFORMANCE, IDLE, *(own[0][0].name for own in groups.values())]
    named: dict[str, Timed] = {
        name if names.count(name) == 1 else f"{name} (group {group})": own
        for name, (group, own) in zip(names[2:], groups.items(), strict=True)
    }
    in_turn_s = sum(_phase(*each).duration_s for each in named.items())
    return named if len(named) > 1 and in_turn_s <= 1.01 * _phase("", timed).duration_s else {}


def _remarks(jobs: Sequence[Job]) -> Iterator[Finding]:
    if failed := {job.name: job.error for job in jobs if job.error}:
        seen = ", ".join(f"{name} (errno {error})" for name, error in failed.items())
        message = f"fio reports an error for {seen}. Run it again before you quote this result."
        yield Finding("benchmark_failed", "error", message)
    if trimmed := sum(job.trimmed for job in jobs):
        message = (
            f"fio trimmed {trimmed:,.0f} bytes. Trims move no data, so their time counts and their"
            " bytes do not."
        )
        yield Finding("log_work", "info", message)
