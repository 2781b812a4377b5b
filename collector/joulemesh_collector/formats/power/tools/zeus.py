"""The log of Zeus's measurement windows, each with its start, its length and its GPUs' joules."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power.tools import intervals, tokens
from joulemesh_collector.formats.power.tools.intervals import IntervalLog
from joulemesh_collector.formats.power.tools.log import Series
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_proto.channels import ENERGY

NAME = "Zeus's log of windows"

_ENERGY = re.compile(r"((gpu|cpu|dram)(\d+))energy")
_LAYOUT = tokens.Layout(
    re.compile(r"elapsed.time", re.IGNORECASE),
    lambda keys: {"starttime", "elapsedtime"} <= {*keys} and any(map(_ENERGY.fullmatch, keys)),
)

recognizes = _LAYOUT.recognizes


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    log = IntervalLog(path, options, NAME, _LAYOUT.sample(content))
    found: dict[tuple[str, str], tuple[Series, Series]] = defaultdict(lambda: (Series(), Series()))
    for row in _LAYOUT.rows(content, log.between):
        names = [name for name in row.header.names if _ENERGY.fullmatch(tokens.key(name))]
        if not (said := intervals.figures(log, row, ["start_time", "elapsed_time", *names])):
            continue
        start_s, length_s, *joules = said
        # Windows are stamped by the wall clock, or by one that counts from boot.
        place = log.clock.add(f"{start_s:.0f}" if start_s > 1e11 else f"{start_s:.6f}")
        place = log.clock.add_elapsed(round(min(start_s, 1e9) * 1e9)) if place is None else place
        for name, amount in zip(names, joules, strict=True):
            for series, value in zip(found[row.host, name], (length_s, amount), strict=True):
                series.add(row.line, place, value)
    read = log.wanted(dict.fromkeys(name for _, name in found))
    for (host, name), (lengths, amounts) in found.items():
        if name in read and amounts.has_readings and (part := _ENERGY.fullmatch(tokens.key(name))):
            where = {"boundary": part[2], "part": part[1], "labels": (("index", part[3]),)}
            channel = log.channel(host, part[1], meter="zeus", **where, quantity=ENERGY)
            starts_ns = log.clock.unix_ns(amounts.places, channel.device)
            ends_ns = starts_ns + intervals.nanoseconds(lengths.values)
            log.add_stretches(channel, starts_ns, ends_ns, np.array(amounts.values))
    return log.finish(read)
