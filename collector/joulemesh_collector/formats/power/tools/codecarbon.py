"""CodeCarbon's emissions.csv: for each run its end, its length and its kWh, measured or not."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power.tools import intervals, tokens
from joulemesh_collector.formats.power.tools.intervals import IntervalLog
from joulemesh_collector.formats.power.tools.log import Log
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.trace import Floats
from joulemesh_proto.channels import ENERGY, UNSTATED

NAME = "CodeCarbon's emissions.csv"

_TOTAL = "energy_consumed"
_PARTS = {"cpu_energy": "cpu", "gpu_energy": "gpu", "ram_energy": "dram"}
_RUN_KEYS = ("runid", "experimentid", "projectname")
_LAYOUT = tokens.Layout(
    re.compile(r"energy.consumed", re.IGNORECASE),
    lambda keys: {"timestamp", "duration", "emissions", "energyconsumed"} <= {*keys},
)
_ROW = re.compile(r'"?\d{4}-\d\d-\d\d[T ].*[,;\t].*\d')
_SLACK_NS = 2 * 10**9
"""Its stamps are cut to the second, and taken a moment after the duration."""
_MODELLED = (
    "CodeCarbon models the memory's energy, and the CPU's where it cannot read RAPL, and does not"
    " log which it did. These count as estimated, and the interval does not cover their error."
)

recognizes = _LAYOUT.recognizes


@dataclass(frozen=True)
class _Entry:
    line: int
    run: str
    """Empty for a task, whose row is of itself alone."""
    place: int
    length_ns: int
    joules: Floats
    """The total, and then the parts."""


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = IntervalLog(path, options, NAME, _LAYOUT.sample(content))
    hosts: dict[str, list[_Entry]] = defaultdict(list)

    def between(line: int, said: str) -> None:
        if _ROW.match(said):
            raise log.error(
                f"line {line}: this run does not fit the header, as when another version of"
                " CodeCarbon adds to a file; give it a file of its own, with its own header"
            )

    for row in _LAYOUT.rows(content, between):
        if said := intervals.figures(log, row, ["duration", _TOTAL]):
            hosts[row.host].append(_entry(log, row, *said))
    every = np.array([entry.joules for each in hosts.values() for entry in each]).reshape(-1, 4)
    in_parts = np.allclose(every[:, 1:].sum(axis=1), every[:, 0], rtol=1e-3, atol=0)
    read = log.wanted([_TOTAL, *_PARTS] if in_parts else [_TOTAL])
    if _TOTAL in read:
        read = list(_PARTS) if in_parts and len(read) > 3 else [_TOTAL]
    for host, entries in hosts.items():
        starts_ns, ends_ns, joules = map(
            np.array, zip(*_stretches(log, host, entries), strict=True)
        )
        for column, (name, part) in enumerate({_TOTAL: "", **_PARTS}.items()):
            if name in read and joules[:, column].any():
                place = {"boundary": part or UNSTATED, "part": part, "meter": "codecarbon"}
                labels = () if part == "gpu" else (("modelled", "yes"),)
                channel = log.channel(
                    host, part or "total", labels=labels, **place, quantity=ENERGY
                )
                log.add_stretches(channel, starts_ns, ends_ns, joules[:, column])
    log.findings.append(Finding("energy_modelled", "warning", f"{path}: {_MODELLED}"))
    return log.finish([f"{name} in kWh" for name in read])


def _entry(log: Log, row: tokens.Row, seconds: float, kwh: float) -> _Entry:
    said = dict(zip(row.header.keys, row.cells, strict=True))
    if not row.time or (place := log.place(row.line, row.time)) is None:
        raise log.error(f"line {row.line}: {row.time!r} is no time; mend or remove it")
    amounts = np.array([kwh, *(log.number(said.get(tokens.key(name), "")) for name in _PARTS)])
    # It multiplies each figure by the PUE that it was given.
    pue = log.number(said.get("pue", ""))
    run = "" if "taskname" in said else next((said[key] for key in _RUN_KEYS if key in said), "-")
    length_ns = int(intervals.nanoseconds([seconds])[0])
    return _Entry(row.line, run, place, length_ns, amounts * 3.6e6 / (pue if pue >= 1 else 1))


def _stretches(log: Log, host: str, entries: list[_Entry]) -> list[tuple[int, int, Floats]]:
    """Each row that a run flushes repeats all its energy so far, so only its last one counts."""
    runs: list[tuple[int, _Entry]] = []
    latest: dict[str, int] = {}
    ends_ns = log.clock.unix_ns([entry.place for entry in entries], host or log.options.device)
    ended = zip(ends_ns.tolist(), entries, strict=True)
    for end_ns, entry in sorted(ended, key=lambda pair: (pair[0], pair[1].length_ns)):
        start_ns = end_ns - entry.length_ns
        if entry.run in latest:
            began_ns, before = runs[latest[entry.run]]
            if abs(start_ns - began_ns) < _SLACK_NS and entry.joules[0] >= before.joules[0]:
                runs[latest[entry.run]] = start_ns, entry
                continue
        if entry.run:
            latest[entry.run] = len(runs)
        runs.append((start_ns, entry))
    stretches: list[tuple[int, int, Floats]] = []
    for start_ns, entry in sorted(runs, key=lambda run: run[0]):
        free_ns = stretches[-1][1] if stretches else start_ns
        if free_ns - start_ns > _SLACK_NS:
            raise log.error(
                f"line {entry.line}: this run overlaps another, which may be of the same"
                " machine or of a second one; keep one, or give each machine a file of its own"
            )
        start_ns = max(start_ns, free_ns)
        stretches.append((start_ns, start_ns + entry.length_ns, entry.joules))
    return stretches
