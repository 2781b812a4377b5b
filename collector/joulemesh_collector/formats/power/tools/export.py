"""The CSV that `joulemesh export` writes, of which the readings that count are read."""

import re
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power.tools.log import Log, Series
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.run import PERFORMANCE, Window
from joulemesh_collector.model.system import DeviceSpec
from joulemesh_proto.channels import BOUNDARIES, ENERGY, POWER, ROLES, Kind

NAME = "the CSV of `joulemesh export`"

_PLACE = ("quantity", "kind", "boundary", "part", "meter", "feed")
_OF_CHANNEL = ("device", "role", "channel", *_PLACE, "share", "counted", "simulated", "runid")
_LAYOUT = tokens.Layout(
    re.compile(r"simulated", re.IGNORECASE),
    lambda keys: {"time", "phase", "value", *_OF_CHANNEL} <= {*keys},
)

recognizes = _LAYOUT.recognizes


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    # Its rows name their meters, whatever their rhythm.
    options = replace(options, table=replace(options.table, series="one"))
    log = Log(path, options, NAME, _LAYOUT.sample(content))
    found: dict[tuple[str, ...], Series] = defaultdict(Series)
    phases: dict[str, Series] = defaultdict(Series)
    names: list[str] = []
    for row in _LAYOUT.rows(content, log.between):
        if row.header.names is not names:
            names, at = row.header.names, row.header.keys.index
            keys = [key for key in (*_OF_CHANNEL, "windows", "wrap") if key in row.header.keys]
            of_channel = itemgetter(*map(at, keys))
            value, phase, counted, device = map(at, ("value", "phase", "counted", "device"))
        if row.cells[counted].lower() != "true":
            continue
        if (place := log.place(row.line, row.time)) is not None:
            found[of_channel(row.cells)].add(row.line, place, log.number(row.cells[value]))
            inside = PERFORMANCE in row.cells[phase].lower().split("+")
            phases[_text(row.cells[device]) or options.device].add(row.line, place, inside)
    channels = [(dict(zip(keys, map(_text, cells), strict=False)), s) for cells, s in found.items()]
    if len({said["runid"] for said, _ in channels}) > 1:
        raise log.error("holds several runs; give each as a file of its own")
    read, specs = log.wanted(dict.fromkeys(said["channel"] for said, _ in channels)), {}
    for said, series in channels:
        if said["channel"] in read:
            specs[said["device"] or options.device] = _add(log, series, said)
    result = log.finish(["the rows that are counted"], "export a run that has energy")
    return replace(result, devices=list(specs.values()), windows=_windows(log, phases))


def _text(cell: str) -> str:
    """Without the mark that keeps a spreadsheet from running it."""
    return re.sub(r"^'(?=\s*[=+@-])", "", cell)


def _add(log: Log, series: Series, said: dict[str, str]) -> DeviceSpec:
    known = {
        "role": ROLES,
        "quantity": (POWER, ENERGY),
        "kind": get_args(Kind),
        "boundary": BOUNDARIES,
    }
    for key, values in known.items():
        if said[key] not in values:
            raise log.error(f"line {series.lines[0]}: {said[key]!r} is no {key}; export it again")
    if not 0 < (share := log.number(said["share"])) <= 1:
        raise log.error(f"line {series.lines[0]}: the share is not within 0 and 1")
    place: dict[str, Any] = {key: said[key] for key in _PLACE}
    for key in ("window_s", "wrap"):
        place[key] = float(np.nan_to_num(log.number(said.get(tokens.key(key), "0"))))
    channel = log.channel(said["device"], said["channel"], **place)
    log.add(series, channel)
    log.traces[-1].simulated = said["simulated"].lower() == "true"
    stated = {"name": channel.device, "role": said["role"], "share": share if share < 1 else None}
    return msgspec.convert(stated, DeviceSpec)


def _windows(log: Log, phases: dict[str, Series]) -> list[Window]:
    """Each stretch of readings in the performance phase, up to the first reading after it."""
    stamps_ns = np.concatenate([log.clock.unix_ns(s.places, d) for d, s in phases.items()])
    inside = np.concatenate([series.values for series in phases.values()]) > 0
    order = np.argsort(stamps_ns, kind="stable")
    turns = np.flatnonzero(np.diff(inside[order], prepend=False, append=False))
    edges = stamps_ns[order][np.minimum(turns, len(order) - 1)].reshape(-1, 2).tolist()
    return [(start, end) for start, end in edges if end > start]
