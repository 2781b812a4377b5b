"""When and how a run ended: as its job said, by a stop, or at its last sign of life."""

import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from joulemesh_collector.model.finding import ABANDONED, FAILED, Finding
from joulemesh_proto.v1.marks_pb2 import Mark, RunClosed

_GRACE_S = 8.0


class Sign(NamedTuple):
    """The last sign of life of the process that will close a run, and when the next was due."""

    at_ns: int
    next_s: float

    @property
    def overdue_ns(self) -> int:
        return self.at_ns + round((2 * self.next_s + _GRACE_S) * 1e9)


class Ending(NamedTuple):
    end_ns: int | None
    """None while the run is open."""
    closed: RunClosed | None = None
    """What the job said of its end. Of several nodes', the first failure."""
    abandoned: bool = False
    stopped_early: bool = False

    @property
    def exit_status(self) -> int | None:
        if self.closed is None or not self.closed.HasField("exit_status"):
            return None
        return self.closed.exit_status

    @property
    def unfinished(self) -> bool:
        """The run does not hold all the work that its job was meant to do."""
        return _failed(self.closed) or self.abandoned or self.stopped_early


def of_marks(
    marks: Sequence[tuple[int, Mark]], sign: Sign | None, now_ns: Callable[[], int]
) -> Ending:
    """Nothing of this is stored, so a job that was only cut off mends it with its next mark.

    A run with no `sign` has no process of ours, and is open until somebody closes it.
    """
    closings = [(at_ns, mark.closed) for at_ns, mark in marks if mark.HasField("closed")]
    if closings and all(closed.last_seen for _, closed in closings):
        return Ending(max(at_ns for at_ns, _ in closings), abandoned=True)
    closings = [each for each in closings if not each[1].last_seen]
    closings.sort(key=lambda each: (not _failed(each[1]), not each[1].seen, each[0]))
    told = closings[0][1] if closings else None
    if sign is None:
        return Ending(max((at_ns for at_ns, _ in closings), default=None), told)
    seen = max((at_ns for at_ns, closed in closings if closed.seen), default=None)
    stop = max((at_ns for at_ns, closed in closings if not closed.seen), default=None)
    if stop is not None and stop < (sign.at_ns if seen is None else seen):
        return Ending(stop, told, stopped_early=True)
    # Of a run that nodes share, one may go on after another has ended.
    holders = sum(mark.HasField("opened") - mark.closed.seen for _, mark in marks)
    if seen is not None and not (holders > 0 and sign.at_ns > seen):
        return Ending(seen, told)
    if stop is None and now_ns() <= sign.overdue_ns:
        return Ending(None)
    return Ending(sign.at_ns, told if seen is not None else None, abandoned=True)


def findings(ending: Ending, marks: Sequence[Mark]) -> Iterator[Finding]:
    planned: Counter[str] = Counter()
    for mark in (mark for mark in marks if mark.work.planned):
        planned.update(dict(mark.work.amounts))
    work = ""
    if amounts := ", ".join(f"{amount:g} {unit}" for unit, amount in sorted(planned.items())):
        work = (
            f" The work stated beforehand ({amounts}) is left out;"
            " `joulemesh report --work` takes what was done."
        )
    if ending.abandoned:
        message = (
            "The process that measured the run fell silent, so the run ends at its last sign of"
            " life, and what the job used after that is missing. If it is only suspended or cut"
            " off, ask again when it is back."
        )
        yield Finding(ABANDONED, "error", message + work)
    elif ending.closed is not None and _failed(ending.closed):
        message = f"The job {_failure(ending.closed)}, so this may be only a part of it."
        yield Finding(FAILED, "warning", message + work)
    elif ending.stopped_early and work:
        yield Finding("work_unplaced", "warning", f"The run was stopped before its job.{work}")


def _failed(closed: RunClosed | None) -> bool:
    return closed is not None and bool(closed.exit_status or closed.interrupted_by)


def _failure(closed: RunClosed) -> str:
    if closed.exception:
        return f"ended with {closed.exception}"
    if closed.exit_status < 0:
        return f"was ended by {_signal(-closed.exit_status)}"
    exited = f"exited with status {closed.exit_status}"
    if closed.interrupted_by:
        return f"was interrupted by {_signal(closed.interrupted_by)} and {exited}"
    return exited


def _signal(number: int) -> str:
    if number == signal.SIGINT:
        return "Ctrl-C"
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
