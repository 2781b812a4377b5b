"""The log of `nvidia-smi --query-gpu=... --format=csv`, as the channels of each host's GPUs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power.nvidia_smi import gpu_rows, power_draw, query_table
from joulemesh_collector.formats.power.nvidia_smi.gpu_rows import Gpu
from joulemesh_collector.formats.power.nvidia_smi.query_table import POWER_FIELD, Rows, Table
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.trace import Floats
from joulemesh_proto.channels import THROTTLE, Kind
from joulemesh_proto.errors import InputError
from joulemesh_proto.nvidia import CLOCK_EVENTS, REFRESH_LABEL, throttle_bits

NAME = "nvidia-smi's CSV with its header line and a power.draw column"

_DRAW = "power.draw"
_KINDS: dict[str, Kind] = {f"{_DRAW}.instant": "instant", f"{_DRAW}.average": "mean"}
_VIEWS = (*_KINDS, _DRAW)
"""A GPU's columns of power, the most telling first."""
_MODULE = "module."
_LABELS = {"index": "index", "uuid": "uuid", "name": "model"}


def recognizes(head: str) -> bool:
    return any(map(query_table.is_log, head.split("\n")))


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    table = query_table.read(path, content, options)
    return _Log(path, table, options).power_file(zoneless=table.wall.any(), has_columns=True)


class _Log(Contents):
    def __init__(self, path: Path, table: Table, options: FileOptions) -> None:
        super().__init__(path)
        self._table = table
        self._powers = [field for field in table.columns if POWER_FIELD.fullmatch(field)]
        self._fields = self._chosen(options.column)
        first = np.arange(min(len(table.stamps_ns), 50_000), dtype=np.int32)
        fullest = max(self._powers, key=lambda f: int(np.isfinite(table.watts(f, first)).sum()))
        gpus = gpu_rows.split(table, fullest, path, options)
        self._hosts = len({gpu.device for gpu in gpus})
        self.device = gpus[0].device if self._hosts == 1 else None
        modules = self._has_modules(gpus)
        for gpu in gpus:
            self._add(gpu, modules)
        self._check_rows(gpus)

    def _chosen(self, column: str | None) -> list[str]:
        filled = list(filter(self._table.has_watts, self._powers))
        if not filled:
            raise self.error(
                f"has no reading in watts under {', '.join(self._powers)}; check that"
                " nvidia-smi shows this GPU's power"
            )
        if column is None:
            return filled
        if (field := query_table.field_name(column)) not in filled:
            raise InputError(
                f"--column: {self.source} has no power readings under {column!r}; choose one of"
                f" {', '.join(filled)}"
            )
        return [field]

    def _has_modules(self, gpus: list[Gpu]) -> bool:
        """Grace Hopper has one GPU to a module. On later modules, two GPUs report the same one."""
        of_modules = [field.startswith(_MODULE) for field in self._fields]
        if not any(of_modules):
            return False
        if len(gpus) == self._hosts or all("GH200" in gpu.facts.get("name", "") for gpu in gpus):
            return True
        why = "does not tell which GPUs share a module"
        if all(of_modules):
            raise self.error(f"{why}; log one GPU of each module, in a file each")
        self.warn("module_unclear", f"{why}, so only the GPUs' own power counts.")
        return False

    def _add(self, gpu: Gpu, in_module: bool) -> None:
        name, module = f"gpu{gpu.number}", f"module{gpu.number}" if in_module else ""
        labels = tuple(
            (label, gpu.facts[key]) for key, label in _LABELS.items() if key in gpu.facts
        )
        own = {"boundary": "gpu", "part": gpu.facts.get("uuid", name), "within": module}
        self._add_power(gpu, name, "", labels=(*labels, REFRESH_LABEL), **own)
        if module:
            self._add_power(
                gpu, module, _MODULE, boundary="module", part=module, labels=(REFRESH_LABEL,)
            )
        if np.isfinite(bits := _clock_events(self._table, gpu.rows)).any():
            place = own | {"meter": "nvml", "resolution": 1, "labels": labels}
            self.add_trace(
                channel(gpu.device, f"{name}.throttle", THROTTLE, **place), gpu.stamps_ns, bits
            )

    def _add_power(self, gpu: Gpu, name: str, prefix: str, **place: Any) -> None:
        for position, (view, kind, watts) in enumerate(self._views(gpu, prefix)):
            suffix = f".{view.rpartition('.')[2]}" if position else ""
            place |= {"meter": "nvml", "kind": kind, "window_s": 1.0 if kind == "mean" else 0.0}
            self.add_trace(
                channel(gpu.device, f"{name}.power{suffix}", **place), gpu.stamps_ns, watts
            )
            if not position and (missing := int(np.isnan(watts).sum())):
                message = (
                    f"has no {prefix}{view} for {name} in {missing:,} of {len(watts):,} rows."
                    " They are left out; check the GPU."
                )
                self.warn("bad_readings", message)

    def _views(self, gpu: Gpu, prefix: str) -> Iterator[tuple[str, Kind, Floats]]:
        logged = [view for view in _VIEWS if prefix + view in self._powers]
        watts = {view: self._table.watts(prefix + view, gpu.rows) for view in logged}
        counts = {v: int(np.isfinite(watts[v]).sum()) for v in watts if prefix + v in self._fields}
        # A GPU with no reading at all keeps one channel, so that it is missed.
        views = [view for view, count in counts.items() if count] or list(counts)[:1]
        for view in views:
            if view in _KINDS:
                yield view, _KINDS[view], watts[view]
            # Plain power.draw repeats one of the others.
            elif all(counts[other] < counts[view] for other in views if other != view):
                yield view, self._draw_kind(gpu, watts), watts[view]

    def _draw_kind(self, gpu: Gpu, watts: dict[str, Floats]) -> Kind:
        others = {kind: watts[view] for view, kind in _KINDS.items() if view in watts}
        if kind := power_draw.by_columns(watts[_DRAW], others) or power_draw.by_model(gpu.facts):
            return kind
        kind = power_draw.by_readings(gpu.stamps_ns, watts[_DRAW])
        taken = "instantaneous" if kind == "instant" else "a 1 s mean"
        reason = "its readings suggest" if kind else "on GPUs after the A100"
        message = (
            f"does not tell the GPU's generation, so power.draw is taken to be {taken}, as"
            f" {reason}. Add name or power.draw.instant to the query."
        )
        self.note("power_kind_assumed", "info" if kind else "warning", message)
        return kind or "mean"

    def _check_rows(self, gpus: list[Gpu]) -> None:
        table = self._table
        if (count := len(gpus) // self._hosts) > 1 and not gpu_rows.identity(table):
            message = (
                f"has {count} rows for each poll and no column that names the GPU, so they are"
                f" taken as {count} GPUs. Add index to the query."
            )
            self.warn("gpus_by_position", message)
        if table.garbled:
            message = (
                f"has lines that are no row ({len(table.garbled):,}, first line {table.garbled[0]})."
                " They are left out."
            )
            self.warn("log_garbled", message)
        if table.cut:
            self.note("log_cut", "info", "ends in the middle of a row, which is left out.")


def _clock_events(table: Table, rows: Rows) -> Floats:
    """Each row's throttle bits, from the mask or the single reasons; NaN where neither is given."""
    masks = np.full(len(rows), -1)
    for reason in ("active", *CLOCK_EVENTS):
        if column := table.columns.get(f"clocks_event_reasons.{reason}"):
            bits = column.numbers(partial(_bits, reason), rows).astype(int)
            masks = np.where(bits < 0, masks, np.maximum(masks, 0) | bits)
    return np.where(masks < 0, np.nan, masks)


def _bits(reason: str, cell: str) -> int:
    if reason in CLOCK_EVENTS:
        return {"active": CLOCK_EVENTS[reason][1], "not active": 0}.get(cell.lower(), -1)
    try:
        return throttle_bits(int(cell, 0))
    except ValueError:
        return -1
