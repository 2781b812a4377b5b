"""The energy events of `perf stat`, plain or with -x, for each interval or for a whole command."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power.tools import rapl, tokens
from joulemesh_collector.formats.power.tools.intervals import IntervalLog
from joulemesh_collector.formats.power.tools.log import Log
from joulemesh_collector.formats.power_file import FileOptions, PowerFile

NAME = "the output of `perf stat`"

_EVENT = re.compile(
    r'([,;|\t ]) *"?joules"?[,;|\t ]+"?(?:power\w*/)?energy-([a-z]+)', re.IGNORECASE
)
_DAMAGED = re.compile(r"\s*\d+\.\d{9}\b(?!.*<not ).*(?:Joules|energy-)")
_STARTED = re.compile(r"started on ([^,;\"\t]*)")
_ELAPSED = re.compile(r"\s*([\d.,]+) (?:\+- \S+ )?seconds time elapsed")
# With --per-socket and the like, a number of CPUs follows the name. With -A, none does.
_SOCKET = re.compile(r"(?:[SN]|(CPU))(\d+)((?:-\w+)*)")
_LONGEST_S = 1e9


def recognizes(head: str) -> bool:
    return _EVENT.search(head) is not None


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    sample = (cell for _, _, cells, _ in islice(_lines(content), 500) for cell in cells)
    log = IntervalLog(path, options, NAME, sample)
    found, timed = _counts(log, content)
    if not found:
        raise log.error(f"is {NAME} with no times; run it with -I 1000, or without -x")
    if not len(log.clock):
        log.clock.add_elapsed(0)
    read = rapl.counted(log, {f"power/energy-{domain}/": domain for domain, _ in found})
    for (domain, socket), rows in found.items():
        sessions, seconds_in, counts = np.frombuffer(rows).reshape(-1, 3).T
        if f"power/energy-{domain}/" not in read or not (counts > 0).any():
            continue
        origins_ns = log.clock.unix_ns(np.maximum(sessions, 0).astype(np.intc), options.device)
        ends_ns = origins_ns + np.rint(seconds_in * 1e9).astype(np.int64)
        goes_on = np.diff(sessions, prepend=math.nan) == 0
        starts_ns = np.where(goes_on, np.roll(ends_ns, 1), origins_ns)
        if (ends_ns < starts_ns).any() or (goes_on.any() and not timed):
            raise log.error("holds several runs of perf; give each as a file of its own")
        log.add_stretches(rapl.channel(log, "", domain, socket), starts_ns, ends_ns, counts)
    return log.finish(read, "run it with -a, as root")


def _counts(log: Log, content: str) -> tuple[dict[tuple[str, str], "array[float]"], bool]:
    """Session, seconds into it and joules of each row, by domain and socket; and whether -I was on."""
    found: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
    totals: dict[tuple[str, str], float] = {}
    session, timed = -1, False
    for line, said, cells, domain in _lines(content):
        if domain:
            time, socket, count = _fields(cells)
            if time is None or time == "summary":
                totals[domain, socket] = log.number(count)
            elif (seconds := log.number(time)) < _LONGEST_S:
                found[domain, socket].extend((session, seconds, log.number(count)))
                timed = True
            else:
                raise log.error(f"line {line}: {time!r} is no time of perf's; mend it")
        elif _DAMAGED.match(said):
            log.garbled.append(line)
        elif started := _STARTED.search(said):
            if log.options.table.origin_ns is None or session >= 0:
                place = log.clock.add(started[1].strip())
                session = -1 if place is None else place
        elif not timed and (took := _ELAPSED.match(said)) and log.number(took[1]) < _LONGEST_S:
            for where, joules in totals.items():
                found[where].extend((session, log.number(took[1]), joules))
            totals = {}
    return found, timed


def _lines(content: str) -> Iterator[tuple[int, str, list[str], str]]:
    """Each with its number; and of an energy event, the cells before the unit and the domain."""
    for number, line in tokens.lines(content):
        if event := _EVENT.search(line):
            before = re.sub(r"<not \w+>", "-", line[: event.start()])
            if event[1] == "," and not re.search(r'[."]', before.partition(",")[2]):
                # In a locale with a decimal comma, -x, splits the count in two.
                before = re.sub(r"(\d),(\d\d)$", r"\1.\2", before)
            elif event[1] == " ":
                before = re.sub(r"(?<=\s)(\d{1,3}) (?=\d{3}[,.]\d\d$)", r"\1", before)
            yield number, line, tokens.cells(before, event[1]), event[2].lower()
        else:
            yield number, line, [], ""


def _fields(cells: list[str]) -> tuple[str | None, str, str]:
    """The time if there is one, the socket or "", and the count."""
    *before, count = cells or [""]
    for position, cell in enumerate(before):
        if socket := _SOCKET.fullmatch(cell):
            return before[position - 1] if position else None, socket[2] + socket[3].lower(), count
    return before[-1] if before else None, "", count
