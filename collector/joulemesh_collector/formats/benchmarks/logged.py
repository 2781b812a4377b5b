"""The runs of a benchmark that logs no power, and the refusal of those that have no times."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import BenchmarkFacts, Facts, Phase, Run
from joulemesh_collector.model.trace import Recording
from joulemesh_proto.errors import InputError

_YEAR_NS = 365 * 86_400 * 10**9


class Saved(NamedTuple):
    """What can place a run on the host that wrote it."""

    file: Path
    """Written as the run ended."""
    monotonic_ns: int | None = None
    """Its start on that host's monotonic clock."""


class UntimedError(InputError):
    """Carries the runs, begun at time 0, for a caller that knows their start or end."""

    def __init__(self, path: Path, recordings: list[Recording], saved: Sequence[Saved]) -> None:
        if len(recordings) == 1:
            seen = f"{path} says that its run took {recordings[0].run.performance.duration_s:.2f} s"
            message = f"{seen}, but not when; give its --start or its --end"
        else:
            message = (
                f"{path} holds {len(recordings)} runs, and does not say when each was; name one,"
                " in a file of its own, and give its --start or its --end"
            )
        super().__init__(message)
        self.recordings = recordings
        self.saved = list(saved) or [Saved(path)] * len(recordings)


def run(
    name: str, phases: Iterable[Phase], about: BenchmarkFacts, findings: Iterable[Finding]
) -> Run:
    """It gets its id and its devices from whatever measured it."""
    facts = Facts(benchmark=about, findings=tuple(findings))
    return Run(id="", name=name, devices=(), phases=tuple(phases), facts=facts, labels=about.params)


def recordings(runs: Iterable[Run], path: Path, saved: Sequence[Saved] = ()) -> list[Recording]:
    """In the order of their starts, which is also that of `saved`."""
    runs = sorted(runs, key=lambda run: run.span[0])
    # A run with no times begins at 0, or once its ramp is over.
    if runs[0].span[0] < _YEAR_NS and (stated := runs[0].facts.benchmark) and not stated.anchored:
        raise UntimedError(path, [Recording(run, []) for run in runs], saved)
    # The same work at the same times is one run, in a log and its copy, whose name is the longer.
    copies = grouped(runs, lambda run: repr((run.phases, run.facts.findings)))
    return [Recording(min(same, key=lambda run: len(run.name)), []) for same in copies.values()]
