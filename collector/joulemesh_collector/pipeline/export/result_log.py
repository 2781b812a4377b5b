"""The result log that a run is exported with, and the run cut to that log's window."""

from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from joulemesh_collector.formats import text
from joulemesh_collector.formats.mlperf.training.result_log import ResultLog, parse_result
from joulemesh_collector.model.run import PERFORMANCE, AttachedLog, Phase, Window, iso_time
from joulemesh_collector.model.trace import Recording
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError

_COLLECTOR = "collector"
_SAME_CLOCK_S = 0.05
"""Clocks this close to the collector's need not be told apart."""
_OVERHANG_NS = 10**9


@dataclass(frozen=True)
class Logged:
    recording: Recording
    """Its performance phase is the log's."""
    log: AttachedLog
    result: ResultLog
    window: Window
    """run_start and run_stop, on the log's own clock."""


def logged(recording: Recording, file: Path | None, node: str | None) -> Logged:
    """With the run's own log, or else with `file`, whose times are by the clock of `node`."""
    run = recording.run
    if file is None:
        if (log := run.facts.log) is None:
            raise InputError(
                f"the run {run.name!r} has no MLPerf Training result log; name it with --log"
            )
    elif run.facts.log is not None:
        raise InputError(
            f"the run {run.name!r} has its result log, {run.facts.log.name}; leave out --log"
        )
    else:
        shift_ns = -round(_offset_s(recording, node) * 1e9) - recording.wall_shift_ns
        log = AttachedLog(name=text.plain_name(file), text=text.read_text(file), shift_ns=shift_ns)
    result = parse_result(log.text, file or Path(log.name))
    window = result.phases[0].windows[0]
    placed = window[0] + log.shift_ns, window[1] + log.shift_ns
    (start_ns, _), *more = run.performance.windows
    # A run has its own log's end placed apart from its start, since a node's clock drifts.
    if file is None and not more and abs(start_ns - placed[0]) <= _SAME_CLOCK_S * 1e9:
        return Logged(recording, log, result, window)
    if placed[0] < run.span[0] - _OVERHANG_NS or placed[1] > run.span[1] + _OVERHANG_NS:
        times = [iso_time(at + recording.wall_shift_ns) for at in (*placed, *run.span)]
        raise InputError(
            f"{log.name} lasts from {times[0]} to {times[1]}, but the run {run.name!r} from"
            f" {times[2]} to {times[3]}; check that the log is this run's, and --log-node"
        )
    if run.performance.windows != (placed,):
        others = tuple(phase for phase in run.phases if phase.name != PERFORMANCE)
        run = structs.replace(run, phases=(Phase(PERFORMANCE, (placed,)), *others))
    return Logged(replace(recording, run=run), log, result, window)


def _offset_s(recording: Recording, node: str | None) -> float:
    offsets = {
        name: clock.offset_s
        for name, clock in recording.clocks.items()
        if clock.offset_s is not None
    }
    if node in offsets:
        return offsets[node]
    choices = ", ".join(filter(None, [nodeset.fold(offsets), _COLLECTOR]))
    if node not in (None, _COLLECTOR):
        raise InputError(f"--log-node: the clock of {node!r} is not known; name one of {choices}")
    worst = max(offsets, key=lambda name: abs(offsets[name]), default=None)
    if node is None and worst is not None and abs(offsets[worst]) > _SAME_CLOCK_S:
        raise InputError(
            f"the clock of {worst} was {offsets[worst]:+.2f} s from the collector's, so it matters"
            f" who wrote the log; give --log-node with one of {choices}"
        )
    return 0.0
