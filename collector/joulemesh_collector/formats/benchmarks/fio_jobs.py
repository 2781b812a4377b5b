"""The jobs of one fio JSON report: what each moved, and for how long."""

import re
from dataclasses import dataclass
from pathlib import Path

from joulemesh_collector.formats.json_documents import Document, number
from joulemesh_collector.model.grouping import grouped
from joulemesh_proto.errors import InputError

_DIRECTIONS = ("read", "write", "trim")
_ONE_WAY = ("write", "randwrite")
_TIME = re.compile(r"(\d+)\s*(us|usec|ms|msec|s|sec|m|h|d|)(?:[-:,].*)?")
_UNIT_MS = {"us": 1e-3, "usec": 1e-3, "ms": 1, "msec": 1, "m": 6e4, "h": 3.6e6, "d": 8.64e7}


@dataclass(frozen=True)
class Job:
    """One job, or with group_reporting one group of them."""

    name: str
    group: int
    host: str
    start_ms: float | None
    """After the ramp, on the clock that job_start_clock_id names."""
    lead_ms: float
    """Its start delay and ramp."""
    runtime_ms: float
    sides: dict[str, tuple[float, float]]
    """Bytes and I/Os, under "read" and "write", or under "mixed" alone. Trims move none."""
    trimmed: float
    error: int
    waits: bool
    """Whether its group waits for the one before, as far as its options tell."""
    copies: int

    @property
    def moved(self) -> float:
        return sum(size for size, _ in self.sides.values())


def jobs(report: Document, path: Path) -> list[Job]:
    entries = report.get("jobs", report.get("client_stats"))
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise InputError(f"{path} has no list of jobs; give fio's JSON output as fio wrote it")
    found = [
        _job(entry, _options(report, entry), path)
        for entry in entries
        if "jobs" in report or entry.get("jobname") != "All clients"
    ]
    return found if "jobs" in report else _latest(found)


def _options(report: Document, entry: Document) -> Document:
    stated = report.get("global options")
    tables = [*(stated if isinstance(stated, list) else [stated]), entry.get("job options")]
    return {
        key: value
        for table in tables
        if isinstance(table, dict) and table.get("hostname") in (None, entry.get("hostname"))
        for key, value in table.items()
    }


def _job(entry: Document, options: Document, path: Path) -> Job:
    name = str(entry.get("jobname", "job"))
    # With unified_rw_reporting=both, "mixed" repeats the directions.
    keys = [key for key in _DIRECTIONS if key in entry] or ["mixed"]
    sides = {key: _side(entry.get(key), f"{path}: {key!r} of the job {name!r}") for key in keys}
    runtimes = [runtime for size, runtime in sides.values() if size]
    # job_runtime adds up the members of a group, so it is only an upper limit.
    runtime_ms = max(runtimes, default=0.0)
    if options.get("rw", options.get("readwrite")) in _ONE_WAY and len(runtimes) > 1:
        # A writing job reads to verify, after it has written.
        runtime_ms = min(sum(runtimes), number(entry.get("job_runtime")) or sum(runtimes))
    as_one = options.get("group_reporting", "0") != "0"
    trimmed, _ = sides.pop("trim", (0.0, 0.0))
    return Job(
        name=name,
        group=int(number(entry.get("groupid")) or 0),
        host=f"{entry['hostname']}:{entry.get('port', '')}" if "hostname" in entry else "",
        start_ms=number(entry.get("job_start")) or None,
        lead_ms=sum(_milliseconds(options.get(key)) for key in ("startdelay", "ramp_time")),
        runtime_ms=runtime_ms,
        trimmed=trimmed,
        sides={key: (sides[key][0], number(entry[key].get("total_ios")) or 0.0) for key in sides},
        error=int(number(entry.get("error")) or 0),
        waits="new_group" not in options or bool({"stonewall", "wait_for_previous"} & {*options}),
        copies=1 if as_one else int(number(options.get("numjobs")) or 1),
    )


def _side(side: object, where: str) -> tuple[float, float]:
    stated = side if isinstance(side, dict) else {}
    size, runtime = number(stated.get("io_bytes")), number(stated.get("runtime"))
    if size is None or runtime is None:
        raise InputError(f"{where} lacks io_bytes or runtime; give fio's output as fio wrote it")
    # Until io_kbytes came, shortly before fio 3, io_bytes counted KiB.
    old = "io_kbytes" not in stated and "bw_bytes" not in stated and "clat" in stated
    return size * 1024 if old else size, runtime


def _milliseconds(value: object) -> float:
    match = _TIME.fullmatch(str(value).strip().lower())
    return int(match[1]) * _UNIT_MS.get(match[2], 1e3) if match else 0.0


def _latest(found: list[Job]) -> list[Job]:
    """A client lists every interim report of --status-interval too, and each is cumulative."""
    kept = []
    for same in grouped(found, lambda job: (job.host, job.group, job.name)).values():
        copies = same[-1].copies
        growing = all(a.moved <= b.moved for a, b in zip(same, same[copies:], strict=False))
        interim = growing and same[0].runtime_ms < 0.9 * same[-1].runtime_ms
        kept += same[-copies:] if interim else same
    return kept
