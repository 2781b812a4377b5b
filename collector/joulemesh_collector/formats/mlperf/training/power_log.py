"""One node's or switch's MLPerf Training power log, and what MLPerf's arithmetic makes of it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from joulemesh_collector.formats import text
from joulemesh_collector.formats.json_documents import as_float
from joulemesh_collector.formats.mlperf import mllog
from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import OfficialShare, Window
from joulemesh_collector.model.system import DeviceSpec
from joulemesh_collector.model.trace import Floats, Stamps, Trace
from joulemesh_proto.channels import Role
from joulemesh_proto.errors import InputError

NAME = "an MLPerf Training power log (`:::MLLOG` power readings)"

_START = "power_measurement_start"
_STOP = "power_measurement_stop"
_READING = "power_reading"
_EFFICIENCY = "conversion_eff"
_ESTIMATE = "interconnect_power_est"
_MOST_WATTS = 1e10

_Marks = dict[str, list[tuple[int, mllog.Event]]]
"""The other events by key, in the order of the first of each, with the number of readings before."""


@dataclass(frozen=True)
class Measurement:
    """The readings between a log's start and stop lines, in file order, whatever their value."""

    start_ns: int
    end_ns: int
    stamps_ns: Stamps
    watts: Floats
    conversion_eff: float

    def share(self, run: Window) -> OfficialShare:
        """The log's mean power times the run's length; their stamps are never compared."""
        scale = self.conversion_eff * (run[1] - run[0]) / 1e9
        span = self.end_ns - self.start_ns
        steps = np.diff(self.stamps_ns, prepend=self.start_ns)

        usable = (self.watts > 0) & (self.stamps_ns >= self.start_ns)
        order = np.argsort(self.stamps_ns[usable], kind="stable")
        stamps, watts = self.stamps_ns[usable][order], self.watts[usable][order]
        edges = np.concatenate(([self.start_ns], stamps))
        inside = np.diff(np.clip(edges, *run))
        covered = int(inside.sum())
        return OfficialShare(
            energy_j=scale * float(self.watts @ steps) / span,
            start_ns=self.start_ns,
            end_ns=self.end_ns,
            conversion_eff=self.conversion_eff,
            cleaned_j=scale * float(watts @ np.diff(edges)) / span,
            in_run_j=scale * float(watts @ inside) / covered if covered else None,
        )


@dataclass(frozen=True)
class PowerLog:
    trace: Trace | None
    """None if the log has no positive reading."""
    conversion_eff: float | None
    declared_w: float | None
    declared_eff: float
    """The conversion that MLPerf applies to `declared_w`: only one stated before it."""
    measurement: Measurement | str
    """Or why MLPerf's arithmetic for nodes is undefined here."""
    findings: tuple[Finding, ...]

    def spec(self, name: str, role: Role | None) -> DeviceSpec:
        return DeviceSpec(
            name=name, role=role, conversion_eff=self.conversion_eff, declared_w=self.declared_w
        )

    def official(self, role: Role, run: Window) -> OfficialShare | None:
        if role != "switch":
            return None if isinstance(self.measurement, str) else self.measurement.share(run)
        if self.declared_w is None:
            return OfficialShare(energy_j=0.0, readings_ignored=self.trace is not None)
        energy_j = self.declared_eff * self.declared_w * (run[1] - run[0]) / 1e9
        return OfficialShare(energy_j=energy_j, conversion_eff=self.declared_eff)


def recognizes(head: str) -> bool:
    return mllog.mentions(head, _START, _READING, _ESTIMATE)


def parse(path: Path, content: str, options: FileOptions) -> PowerFile:
    """Of one that is given as a power file, outside its result folder."""
    log = parse_power(content, path, options.device, str(path))
    spec = log.spec(options.device, "switch" if log.declared_w else None)
    return PowerFile([log.trace] if log.trace else [], [spec], log.findings, scored=log)


def parse_power(content: str, path: Path, device: str, source: str) -> PowerLog:
    stamps, watts, marks = _read(content, path)
    if not (len(watts) or _START in marks or _ESTIMATE in marks):
        raise InputError(
            f"{path} has no MLLOG line with {_READING} or {_ESTIMATE}; "
            "replace it with the device's power log, or move it away"
        )
    rest = content[content.rfind("\n") + 1 :]
    if _STOP not in marks and rest.strip() and "}" not in rest:
        raise mllog.BrokenLine(content.count("\n") + 1, rest, "is cut off").error(path)

    efficiency = _efficiency(marks, path)
    estimates = [_estimate(event, path) for _, event in marks.get(_ESTIMATE, [])]
    log, boundary = Contents(source, device), "whole" if efficiency is None else "wall"
    advice = "They are left out of the aligned energy; check the meter."
    log.add_positive(
        channel(device, "power", boundary=boundary, meter="mlperf"), stamps, watts, advice
    )
    if _STOP not in marks and (len(watts) or not estimates):
        message = f"has no {_STOP} line, so it may be cut short. Check that it was copied whole."
        log.warn("log_cut", message)
    if len(estimates) > 1:
        message = (
            f"has {len(estimates)} {_ESTIMATE} lines, and only the first ({estimates[0]:,g} W) "
            "counts. Give each switch a file of its own, or state their sum once."
        )
        log.warn("mlperf_estimate", message)
    elif estimates == [0]:
        message = "declares 0 W, which is taken as unknown. Remove it if the run used no switch."
        log.warn("mlperf_estimate", message)
    return PowerLog(
        trace=log.traces[0] if log.traces else None,
        conversion_eff=efficiency,
        declared_w=estimates[0] if estimates and estimates[0] > 0 else None,
        declared_eff=_efficiency_before(_ESTIMATE, marks),
        measurement=_measurement(stamps, watts, marks),
        findings=tuple(log.findings),
    )


def _read(content: str, path: Path) -> tuple[Stamps, Floats, _Marks]:
    """The readings, and the other events that matter. It goes piece by piece, to save memory."""
    columns, count, lines = [], 0, 0
    marks: _Marks = {}
    for piece in text.pieces(content):
        log, readings = mllog.parse(piece + "\n"), []
        if log.broken:
            raise replace(log.broken[0], number=lines + log.broken[0].number).error(path)
        for event in log.events:
            if event.key == _READING:
                readings.append(event)
            elif event.key in (_START, _STOP, _EFFICIENCY, _ESTIMATE):
                marks.setdefault(event.key, []).append((count + len(readings), event))
        columns.append(_columns(readings))
        count, lines = count + len(readings), lines + piece.count("\n") + 1
    stamps, watts = map(np.concatenate, zip(*columns, strict=True))
    return stamps, watts, marks


def _columns(readings: list[mllog.Event]) -> tuple[Stamps, Floats]:
    """Stamps and watts, with NaN for a value that is no usable number."""
    micros = np.rint(np.array([event.time_ms for event in readings], np.float64) * 1000)
    values = [event.value for event in readings]
    try:
        numbers = msgspec.convert(values, list[float])
    except msgspec.ValidationError:
        numbers = [as_float(value) for value in values]
    watts = np.array(numbers, np.float64)
    watts[~(np.abs(watts) <= _MOST_WATTS)] = math.nan
    return micros.astype(np.int64) * 1000, watts


def _efficiency(marks: _Marks, path: Path) -> float | None:
    stated = [event.value for _, event in marks.get(_EFFICIENCY, [])]
    for value in stated:
        if not 0 < as_float(value) <= 1:
            raise InputError(f"{path}: {_EFFICIENCY} is {value!r}; write a fraction, such as 0.96")
        if as_float(value) != as_float(stated[0]):
            raise InputError(f"{path}: {_EFFICIENCY} is both {stated[0]} and {value}; keep one")
    return as_float(stated[0]) if stated else None


def _efficiency_before(key: str, marks: _Marks) -> float:
    """MLPerf stops reading a log at `key`, and so misses a conversion stated after it."""
    first = next((each for each in marks if each in (key, _EFFICIENCY)), key)
    return 1.0 if first == key else as_float(marks[_EFFICIENCY][0][1].value)


def _estimate(event: mllog.Event, path: Path) -> float:
    watts = as_float(event.value)
    if not 0 <= watts <= _MOST_WATTS:
        raise InputError(f"{path}: {_ESTIMATE} is {event.value!r}; write a number of watts")
    return watts


def _measurement(stamps: Stamps, watts: Floats, marks: _Marks) -> Measurement | str:
    if _START not in marks:
        return f"has no {_START}"
    first, start = marks[_START][0]
    last, stop = marks[_STOP][0] if _STOP in marks else (len(stamps), start)
    if any(first < position < last for position, _ in marks[_START]):
        return f"has a second {_START} among its readings"
    stamps, watts = stamps[first:last], watts[first:last]
    if not len(stamps):
        return "has no readings between its start and stop lines"
    if np.isnan(watts).any():
        return "has readings that are not numbers"
    # Many published stop lines carry the start's time.
    end_ns = max(stop.time_ns, int(stamps.max()))
    if end_ns <= start.time_ns:
        return "spans no time"
    efficiency = _efficiency_before(_STOP, marks)
    return Measurement(start.time_ns, end_ns, stamps, watts, efficiency)
