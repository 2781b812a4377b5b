"""What a run's marks tell about themselves: those that are lost, late, or count for nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence

from joulemesh_collector.model.finding import ABANDONED, Finding, some
from joulemesh_collector.model.marked_work import net_work
from joulemesh_collector.model.report import RunReport
from joulemesh_collector.model.run import PERFORMANCE
from joulemesh_proto.v1.marks_pb2 import OUTSIDE_ALL, Mark

PENDING = "marks_pending"
INCOMPLETE = ("marks_lost", PENDING, ABANDONED)


def lost(reason: str) -> Finding:
    message = f"Marks were lost, so phases and work may be wrong: {reason}."
    return Finding("marks_lost", "error", message)


def add_loss(run: RunReport, reason: str) -> None:
    """For a loss that could not be stored."""
    run.findings.insert(0, lost(reason))
    run.complete = False


def findings(marks: Sequence[Mark]) -> tuple[Finding, ...]:
    reasons = dict.fromkeys(mark.lost.reason for mark in marks if mark.HasField("lost"))
    reasons |= dict.fromkeys(_never_begun(marks))
    losses = [lost(some(list(reasons), apart="; "))] if reasons else []
    return (*losses, *_of_relays(marks), *_of_work(marks))


def _never_begun(marks: Sequence[Mark]) -> Iterator[str]:
    """Only the whole run can tell, for a job's mark that came with no others of its node."""
    edges = [mark for mark in marks if mark.HasField("phase") and not mark.phase.fallback]
    begun = Counter(mark.phase.name for mark in edges if mark.phase.begins)
    ended = Counter(mark.phase.name for mark in edges if mark.id and not mark.phase.begins)
    return (f"the phase {name!r:.60} was ended without having begun" for name in ended - begun)


def _of_relays(marks: Sequence[Mark]) -> Iterator[Finding]:
    relays = [mark.relay for mark in marks if mark.HasField("relay")]
    ended = {relay.id for relay in relays if not relay.begins}
    silent = sorted({relay.node for relay in relays if relay.id not in ended})
    if silent and any(mark.HasField("closed") for mark in marks):
        message = (
            f"The last marks have not come from {some(silent, apart='; ')}, so phases and work may"
            " be wrong. If the job still runs there, ask again when it has ended."
        )
        yield Finding(PENDING, "error", message)
    seen = {rank for relay in relays for rank in relay.ranks}
    if len(seen) < (size := max((relay.world_size for relay in relays), default=0)):
        message = (
            f"Only {len(seen)} of the job's {size} ranks took part, so the work is what they added."
            " Check that it was done on just this run's devices; `joulemesh run` around the"
            " launcher gathers every rank."
        )
        yield Finding("ranks_missing", "warning", message)
    if (bound_s := max((relay.bound_s for relay in relays), default=0.0)) > 0.05:
        message = (
            f"The collector answered slowly, so the phases' edges may be {bound_s:.2g} s off."
            " Prefer phases that are much longer than that."
        )
        yield Finding("marks_unaligned", "warning", message)


def _of_work(marks: Sequence[Mark]) -> Iterator[Finding]:
    begun = {mark.phase.name for mark in marks if mark.phase.begins and not mark.phase.fallback}
    left = []
    for work in (mark.work for mark in marks if mark.HasField("work")):
        unknown = work.phase not in {"", PERFORMANCE} and work.phase not in begun
        if unknown or (work.outside == OUTSIDE_ALL and PERFORMANCE in begun):
            left.append(work)
    if amounts := [f"{amount:g} {unit}" for unit, amount in net_work(left).items() if amount]:
        message = (
            f"Work that was added outside every phase, or to one that never began, counts for none:"
            f" {some(amounts, apart='; ')}. Add it inside its phase, or name that phase."
        )
        yield Finding("work_unplaced", "warning", message)
