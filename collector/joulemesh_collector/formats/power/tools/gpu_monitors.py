"""GPU vendors' monitors, which all print a row for each GPU at each poll."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power.tools.log import Log, Series, first_rows
from joulemesh_collector.formats.power.tools.tokens import Header
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.grouping import grouped
from joulemesh_proto.channels import ENERGY

_GPU = re.compile(r"(?:gpu|card)?[ _]?\[?(\d{1,4})(?:[.,]0+)?(?:e\+0+)?\]?", re.IGNORECASE)
_NO_GPU = re.compile(r"gpu-c?i|switch|cpu|core|system", re.IGNORECASE)
_ENTITY = re.compile(r"\b(GPU(?:-C?I)?|Switch|CPU|Core) +(?=\d)")
_UUID = re.compile(r"(?:GPU-)?[0-9a-f]{8}-[0-9a-f-]{27}", re.IGNORECASE)
_UUID_KEYS = ("uuid", "gpuuuid")
_HIGHEST_W = 10_000
"""Above it are the values that mean "unknown", such as 65535."""


@dataclass(frozen=True)
class _Columns:
    """Of one GPU. Some scripts put all GPUs of a poll side by side."""

    gpu: int
    meters: list[tuple[str, int]]
    limit: int | None
    uuid: int | None
    tile: int | None
    partition: int | None


@dataclass(frozen=True)
class Monitor:
    """Columns are named by `tokens.key`."""

    NAME: str
    hint: str
    gpu: tuple[str, ...]
    power: tuple[str, ...]
    counters: Mapping[str, float] = field(default_factory=dict)
    """Each with its unit, in joules."""
    limits: tuple[str, ...] = ()
    stamp_it: str = ""

    @cached_property
    def _layout(self) -> tokens.Layout:
        return tokens.Layout(re.compile(self.hint, re.IGNORECASE), self._is_header, _joined_entity)

    def _is_header(self, keys: Collection[str]) -> bool:
        needed = (self.gpu, (*self.power, *self.counters))
        return all(any(key in keys for key in either) for either in needed)

    def recognizes(self, head: str) -> bool:
        """Only if its GPUs are polled alike. In other tables, `gpu` may be a model or a utilization."""
        rows = first_rows(head, self._layout)
        cells = (row.cells[row.header.find(self.gpu) or 0] for row in rows)
        gpus = [gpu[1] for cell in cells if (gpu := _GPU.fullmatch(cell))]
        counts = Counter(gpus).values()
        return bool(gpus) and max(counts) * len(counts) <= 1.5 * len(gpus)

    def parse(self, path: Path, content: str, options: FileOptions) -> PowerFile:
        log = Log(path, options, self.NAME, self._layout.sample(content), self.stamp_it)
        found: dict[tuple[str, str, str], Series] = defaultdict(Series)
        labels: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        names: list[str] = []
        spellings: dict[str, str] = {}
        for row in self._layout.rows(content, log.between):
            if row.header.names is not names:
                names, groups = row.header.names, self._columns(row.header, spellings)
            for columns in groups:
                if not (gpu := _gpu(row.cells, columns)):
                    _note_unnamed(log, row, columns)
                    continue
                if (place := log.place(row.line, row.time)) is None:
                    break
                for name, column in columns.meters:
                    value = log.number(row.cells[column])
                    found[row.host, gpu, name].add(row.line, place, value or math.nan)
                _note_labels(log, labels[row.host, gpu], row.cells, columns)
        read = log.wanted(dict.fromkeys(name for (*_, name), s in found.items() if s.has_readings))
        metered = {(host, gpu) for (host, gpu, _), series in found.items() if series.has_readings}
        for (host, gpu, name), series in found.items():
            # A tile lies in its GPU, where that has rows of its own.
            whole = gpu.partition(".")[0]
            in_whole = whole != gpu and (host, whole) in metered
            if name in read and series.has_readings and not in_whole:
                self._add(log, series, host, gpu, name, labels[host, gpu])
        if silent := sorted({gpu for host, gpu, _ in found if (host, gpu) not in metered}):
            message = (
                f"has no power for GPU {', '.join(silent)}. That is as it should be for the"
                " second die or a partition of a card; any other GPU is missing from the total."
            )
            log.warn("bad_readings", message)
        _check_together(log)
        return log.finish(read)

    def _columns(self, header: Header, spellings: dict[str, str]) -> list[_Columns]:
        """A column keeps its first spelling, or the pieces of a log would be several meters."""
        name = next(key for key in self.gpu if key in header.keys)
        starts = [column for column, key in enumerate(header.keys) if key == name]
        groups = []
        for gpu, first, end in zip(starts, [0, *starts[1:]], [*starts[1:], None], strict=True):
            at = {key: first + offset for offset, key in enumerate(header.keys[first:end])}
            read = [key for key in (*self.power, *self.counters) if key in at]
            meters = [(spellings.setdefault(key, header.names[at[key]]), at[key]) for key in read]
            limit, uuid, tile, partition = (
                next((at[key] for key in keys if key in at), None)
                for keys in (self.limits, _UUID_KEYS, ["tileid"], ["xcp"])
            )
            groups.append(_Columns(gpu, meters, limit, uuid, tile, partition))
        return groups

    def _add(
        self, log: Log, series: Series, host: str, gpu: str, column: str, said: dict[str, str]
    ) -> None:
        name, factor = f"gpu{gpu}", self.counters.get(tokens.key(column))
        place = {"boundary": "gpu", "part": said.get("uuid", name), "meter": "smi"}
        labels = (("index", gpu), *said.items())
        if factor:
            counter = log.channel(host, name, labels=labels, **place, quantity=ENERGY)
            log.add(series, counter, factor)
            return
        watts = np.frombuffer(series.values)
        if (unknown := watts >= _HIGHEST_W).sum() > (watts < _HIGHEST_W).sum():
            raise log.error(
                f"has {watts[unknown][0]:,.0f} under {column}, which is no GPU's watts;"
                " if that is in another unit, put the unit in the heading, such as `Power (mW)`"
            )
        watts[unknown] = math.nan
        # Its first column of power is the GPU's own; others are further views of it.
        own = host or log.options.device, f"{name}.power"
        seen = any((trace.channel.device, trace.channel.name) == own for trace in log.traces)
        name += f".power.{tokens.key(column)}" if seen else ".power"
        log.add(series, log.channel(host, name, labels=labels, **place))


def _note_unnamed(log: Log, row: tokens.Row, columns: _Columns) -> None:
    said = row.cells[columns.gpu]
    has_reading = any(log.number(row.cells[column]) > 0 for _, column in columns.meters)
    if has_reading and not (_GPU.fullmatch(said) or _NO_GPU.match(said)):
        log.garbled.append(row.line)


def _check_together(log: Log) -> None:
    """Each GPU would be taken to have drawn power all the time."""
    read = (trace for trace in log.traces if len(trace.values))
    for traces in grouped(read, lambda trace: trace.channel.device).values():
        firsts, lasts = zip(*(trace.stamps_ns[[0, -1]] for trace in traces), strict=True)
        if len(firsts) > 1 and max(firsts) > min(lasts) and max(lasts) - min(firsts) > 10**9:
            raise log.error(
                "has GPUs that were never logged at the same time; give each job's"
                " rows as a file of its own"
            )


def _note_labels(log: Log, said: dict[str, str], cells: list[str], columns: _Columns) -> None:
    """The GPU's UUID, and the highest limit that it had."""
    if columns.limit is not None:
        watts = log.number(cells[columns.limit])
        if float(said.get("limit_w", 0)) < watts < _HIGHEST_W:
            said["limit_w"] = f"{watts:g}"
    if columns.uuid is not None and _UUID.fullmatch(cells[columns.uuid]):
        said["uuid"] = cells[columns.uuid]


def _joined_entity(line: str) -> str:
    """dcgmi's `GPU 0` is one cell."""
    return _ENTITY.sub(r"\1_", line)


def _gpu(cells: list[str], columns: _Columns) -> str:
    """Empty for a row of units, or of a MIG slice or a partition, which repeat their GPU's power."""
    if not (gpu := _GPU.fullmatch(cells[columns.gpu])):
        return ""
    if columns.partition is not None and re.match("0*[1-9]", cells[columns.partition]):
        return ""
    tile = "" if columns.tile is None else cells[columns.tile]
    return f"{gpu[1]}.tile{tile}" if tile.isdecimal() else gpu[1]


NVIDIA_DMON = Monitor(
    "the output of `nvidia-smi dmon`",
    hint=r"\bpwr\b",
    gpu=("gpu",),
    power=("pwr",),
    stamp_it="log it again with `-o DT`",
)
DCGMI_DMON = Monitor(
    "the output of `dcgmi dmon`",
    hint=r"(?:#\s*GPU|Entity)\b.*(?-i:POWER|POWINST|TOTEC)|\b(?:totec|powinst)\b",
    gpu=("entity", "gpuentity", "gpu"),
    power=("powinst", "power"),
    counters={"totec": 1e-3},
    limits=("eplmt", "pmlmt"),
)
AMD_SMI = Monitor(
    "the CSV of amd-smi",
    hint=r"socket[_ ]power|power[_ ]usage|total[_ ]energy[_ ]consumption",
    gpu=("gpu",),
    power=("socketpower", "currentsocketpower", "averagesocketpower", "powerusage"),
    counters={"totalenergyconsumption": 1.0},
    limits=("maxpower", "powercap", "powerlimit"),
    stamp_it="log it again with --watch",
)
ROCM_SMI = Monitor(
    "the CSV of rocm-smi",
    hint=r"graphics.package.power|accumulated.energy",
    gpu=("device", "card", "gpu"),
    power=("currentsocketgraphicspackagepowerw", "averagegraphicspackagepowerw"),
    counters={"accumulatedenergyuj": 1e-6},
    limits=("maxgraphicspackagepowerw",),
    stamp_it="run `date +%s.%N` before each poll",
)
XPU_SMI = Monitor(
    "the output of `xpu-smi dump`",
    hint=r"gpu.(?:power|energy)",
    gpu=("deviceid",),
    power=("gpupowerw",),
    counters={"gpuenergyconsumedj": 1.0},
)
