"""One MLPerf Training result log: its timed window, its outcome and the work done."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from joulemesh_collector.formats.json_documents import as_float
from joulemesh_collector.formats.mlperf import mllog
from joulemesh_collector.formats.mlperf.mllog import Event
from joulemesh_collector.formats.mlperf.training import training_phases
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import PERFORMANCE, Phase
from joulemesh_proto.errors import InputError

# NVIDIA's launch scripts, which most submitters use, print the system's description.
_SYSJSON_NODES = re.compile(r':::SYSJSON .*?"number_of_nodes"\s*:\s*"?(\d{1,9})\b')
_UNIT_OF_EPOCH_NUM = {"bert": "samples", "gpt3": "tokens"}

_Events = dict[str, list[Event]]


class UnfinishedRunError(InputError):
    """The log ends at a line's end with no run_stop, as that of a crashed or killed job does."""


@dataclass(frozen=True)
class ResultLog:
    benchmark: str | None
    phases: tuple[Phase, ...]
    """The performance phase comes first."""
    converged: bool
    nodes: int | None
    findings: tuple[Finding, ...]


def recognizes(head: str) -> bool:
    return mllog.mentions(head, "submission_benchmark", "init_start", "run_start", "run_stop")


def parse_result(content: str, path: Path) -> ResultLog:
    log = mllog.parse(content)
    events = grouped(log.events, lambda event: event.key)
    start, stop = _window(log, content, path)
    benchmark = next((str(e.value) for e in events["submission_benchmark"] if e.value), None)
    status = stop.details().get("status")
    converged = status is None or str(status).lower() == "success"

    findings = list(_damage(log, events, path))
    if not converged:
        message = f"{path.name} ends with the status {status!r}, so it counts as the slowest run."
        findings.append(Finding("mlperf_not_converged", "warning", message))
    work = _work(benchmark, events, stop)
    timed = start.time_ns, stop.time_ns
    phases = Phase(PERFORMANCE, (timed,), work), *training_phases.phases(log.events, timed)
    return ResultLog(benchmark, phases, converged, _nodes(events, content), tuple(findings))


def _window(log: mllog.Log, content: str, path: Path) -> tuple[Event, Event]:
    """The first run_stop and the last run_start before it, as MLPerf's summarizer takes them."""
    start = None
    for event in log.events:
        if event.key == "run_start":
            start = event
        elif event.key == "run_stop" and start is not None:
            if event.time_ns <= start.time_ns:
                raise InputError(
                    f"{path}: run_stop ({event.time_ms:.0f}) is not later than run_start "
                    f"({start.time_ms:.0f}); check the clock of the node that wrote it"
                )
            return start, event

    lacking = "run_stop" if start else "run_start"
    last_line = content.rstrip().count("\n") + 1
    for line in log.broken:
        if lacking in line.text or line.number == last_line:
            raise line.error(path)
    if start is None and any(event.key == "run_stop" for event in log.events):
        raise InputError(f"{path} has a run_stop but no run_start before it; copy the whole log")
    if not content.endswith("\n"):
        raise InputError(
            f"{path}, line {last_line}: the log is cut off before its {lacking}; copy it again"
        )
    raise UnfinishedRunError(
        f"{path} ends at line {last_line} with no {lacking}: the run did not finish, "
        "or the log is cut short; use the whole log of a finished run"
    )


def _damage(log: mllog.Log, events: _Events, path: Path) -> Iterator[Finding]:
    if log.broken:
        numbers = list(dict.fromkeys(line.number for line in log.broken))
        shown = ", ".join(map(str, numbers[:5])) + (" and more" if len(numbers) > 5 else "")
        message = (
            f"{path.name} has MLLOG events that are cut off or garbled (line {shown}), and they "
            "were skipped. run_start and run_stop are whole, but MLPerf's checker may refuse it."
        )
        yield Finding("log_garbled", "warning", message)
    starts, stops = len(events["run_start"]), len(events["run_stop"])
    if starts > 1 or stops > 1:
        message = (
            f"{path.name} has {starts} run_start and {stops} run_stop events. The first run_stop "
            "and the last run_start before it were taken; give each run a log of its own."
        )
        yield Finding("mlperf_several_runs", "warning", message)


def _nodes(events: _Events, content: str) -> int | None:
    described = _SYSJSON_NODES.search(content)
    count = _value(events, "number_of_nodes") or mllog.positive(described and described[1])
    return int(count) if count else None


def _work(benchmark: str | None, events: _Events, stop: Event) -> dict[str, float]:
    """No one key holds the work. Where the log leaves it in doubt, there is none."""
    if unit := _UNIT_OF_EPOCH_NUM.get(benchmark or ""):
        count = max(_epoch_nums(events, stop, "epoch_stop", "eval_accuracy", "run_stop"), default=0)
        # Early rounds numbered BERT's evaluations here, and those numbers stay below one batch.
        if (batch := _value(events, "global_batch_size")) and count >= batch:
            return {unit: count}
    if benchmark == "gpt3":
        return {}
    if benchmark == "resnet":
        epochs, size = _epochs(events, stop), _value(events, "train_samples")
        return {"samples": epochs * size} if epochs and size else {}
    samples = _samples(events, stop)
    return {"samples": samples} if samples else {}


def _samples(events: _Events, stop: Event) -> float | None:
    # Stable Diffusion trains on, and dates run_stop back to the checkpoint that met the target.
    ends = events["block_stop"]
    whole = len(ends) >= sum(e.time_ms < stop.time_ms for e in events["block_start"])
    nearest = sorted(ends, key=lambda e: abs(e.time_ms - stop.time_ms))[:1] if whole else []
    batch = _value(events, "global_batch_size")
    for details in (event.details() for event in (stop, *nearest)):
        if samples := mllog.positive(details.get("samples_count")):
            return samples
        if batch and (steps := mllog.positive(details.get("step_num"))):
            return steps * batch
    return None


def _epochs(events: _Events, stop: Event) -> int | None:
    """How many epochs ended, whether they are numbered from 0 or from 1."""
    begun = _epoch_nums(events, stop, "epoch_start")
    # The last epoch may lack its epoch_stop when its evaluation ends the run.
    ended = _epoch_nums(events, stop, "epoch_stop")
    ended |= begun & _epoch_nums(events, stop, "eval_accuracy")
    seen = sorted(begun | ended)
    if not ended or seen not in ([*range(len(seen))], [*range(1, len(seen) + 1)]):
        return None
    return int(max(ended) - seen[0]) + 1


def _epoch_nums(events: _Events, stop: Event, *keys: str) -> set[float]:
    timed = (e for key in keys for e in events[key] if e.time_ms <= stop.time_ms)
    numbers = (as_float(event.details().get("epoch_num")) for event in timed)
    return {number for number in numbers if 0 <= number < 1e18}


def _value(events: _Events, key: str) -> float | None:
    return mllog.positive(events[key][0].value) if events[key] else None
