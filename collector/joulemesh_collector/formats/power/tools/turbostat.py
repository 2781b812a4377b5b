"""turbostat's table, in watts or joules: each row is of the interval that it ends."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from joulemesh_collector.formats import text
from joulemesh_collector.formats.power.tools import rapl, tokens
from joulemesh_collector.formats.power.tools.intervals import IntervalLog
from joulemesh_collector.formats.power.tools.log import Log, Series, first_rows
from joulemesh_collector.formats.power.tools.tokens import Row
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.trace import Stamps

NAME = "turbostat's output"

_DOMAINS = {"pkg": "pkg", "ram": "ram", "sys": "psys", "cor": "cores", "gfx": "gpu"}
_COLUMNS = {short + unit: domain for short, domain in _DOMAINS.items() for unit in ("watt", "j")}
_TOPOLOGY = ("package", "die", "node", "core", "cpu")
_LAYOUT = tokens.Layout(
    re.compile(r"(?:pkg|ram|cor|gfx|sys)(?: ?watt|[_ ]j)\b", re.IGNORECASE),
    lambda keys: any(each in _COLUMNS for each in keys),
    ragged=True,
    # Its own column Node is of NUMA nodes.
    hosts=tokens.HOST_KEYS,
)
# Printed in place of intervals when turbostat runs a command.
_DURATION = re.compile(r"^ *(\d{1,7}\.\d+) sec[ \t]*$", re.MULTILINE)
_PAUSE_FACTOR = 3.5
_STAMP_IT = "log it again with --enable Time_Of_Day_Seconds"


def recognizes(head: str) -> bool:
    return bool(first_rows(head, _LAYOUT))


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = IntervalLog(path, options, NAME, _LAYOUT.sample(content), _STAMP_IT)
    durations_ns: list[int] = []
    of_commands = _DURATION.search(content, 0, text.HEAD_BYTES) is not None

    def between(line: int, said: str) -> None:
        if duration := _DURATION.fullmatch(said):
            durations_ns.append(round(float(duration[1]) * 1e9))
        elif not of_commands and tokens.time_line(said):
            log.between(line, said)

    found: dict[tuple[str, str, str], Series] = defaultdict(Series)
    for socket, row in _totals(log, content, between):
        # Commands that have no time are laid end to end.
        untimed = of_commands and not row.time
        place = (
            log.clock.add_elapsed(sum(durations_ns)) if untimed else log.place(row.line, row.time)
        )
        for name, heading, cell in zip(row.header.names, row.header.keys, row.cells, strict=True):
            if heading in _COLUMNS and place is not None:
                found[row.host, name, socket].add(row.line, place, log.number(cell))
    found = {where: series for where, series in found.items() if series.has_readings}
    domains = {name: _COLUMNS[tokens.key(name)] for _, name, _ in found}
    read = rapl.counted(log, domains)
    summed = {(host, name) for host, name, socket in found if not socket}
    for host, name, socket in list(found):
        series = found.pop((host, name, socket))
        if name not in read or (socket and (host, name) in summed):
            continue
        channel = rapl.channel(log, host, domains[name], socket)
        ends_ns, values = log.readings(series, channel, first_poll=1)
        stated = len(durations_ns) == len(ends_ns)
        starts_ns = (
            ends_ns - np.array(durations_ns, np.int64) if stated else _starts(ends_ns, options)
        )
        if tokens.key(name).endswith("watt"):
            values *= ends_ns - starts_ns
            values /= 1e9
        log.add_stretches(channel, starts_ns, ends_ns, values)
        del starts_ns
    return log.finish(read, "run it as root, for two intervals or more")


def _starts(ends_ns: Stamps, options: FileOptions) -> Stamps:
    """The first row of a session is of an unknown time, and so gets none, unless it is stated."""
    steps = np.diff(ends_ns, prepend=ends_ns[:1] - (options.table.interval_ns or 0))
    usual = np.median(steps[1:]) if len(steps) > 1 else math.inf
    steps[steps > _PAUSE_FACTOR * usual + 10**9] = 0
    starts_ns: Stamps = np.subtract(ends_ns, steps, out=steps)
    return starts_ns


def _is_detailed(log: Log, content: str) -> bool:
    """Without a column that names the CPU: whether the rows under the first add up to it."""
    rows = list(islice(_LAYOUT.rows(content), 4096))
    block = [row for row in rows if row.header is rows[0].header]
    if len(block) < 2 or (column := block[0].header.find(_COLUMNS)) is None:
        return False
    first, *rest = (log.number(row.cells[column]) for row in block)
    if "timeofdayseconds" in block[0].header.keys:
        # The summary is stamped with the last of its CPUs' times.
        return log.number(block[1].time) < log.number(block[0].time) + 0.001
    return math.isclose(first, np.nansum(rest), rel_tol=0.02)


def _totals(
    log: Log, content: str, between: Callable[[int, str], None]
) -> Iterator[tuple[str, Row]]:
    """The summary rows, and the first row of each package with that package's number."""
    detailed = _is_detailed(log, content)
    for header, block in groupby(_LAYOUT.rows(content, between), lambda row: row.header):
        named, package = header.find(_TOPOLOGY), header.find(["package"])
        # Cores' power is on AMD's rows of each core, so only the summary has it all.
        column = header.find(["pkgwatt", "pkgj", "ramwatt", "ramj"])
        for position, row in enumerate(block):
            if row.cells[named] == "-" if named is not None else not (detailed and position):
                yield "", row
            elif named is not None and column is not None and log.number(row.cells[column]) >= 0:
                yield "0" if package is None else row.cells[package], row
