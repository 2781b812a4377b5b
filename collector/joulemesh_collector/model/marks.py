"""A run as marks, and marks as a run."""

import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from joulemesh_collector.model import stay
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.marked_work import STATED_ID, net_work
from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.naming import Naming
from joulemesh_collector.model.run import PERFORMANCE, Facts, Phase, Run, Window
from joulemesh_collector.model.system import system_from_json
from joulemesh_collector.model.windows import united
from joulemesh_proto import gpu_lists, limits, mark_checks
from joulemesh_proto.errors import InputError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1.marks_pb2 import LogRead, Mark, PhaseEdge, RunClosed, RunOpened, WorkDone

PlacedMark = tuple[int, Mark]
"""A mark with its time on the run's line."""


def new_run_id() -> str:
    return secrets.token_hex(8)


def key_of(run_id: str) -> str:
    """An id that its caller chose is KEY@SUFFIX, such as slurm-1234@5f3a. Others have no key."""
    return run_id.rpartition("@")[0]


def work_marks(
    run_id: str, at_ns: int, work: Mapping[str, float], *, planned: bool = False
) -> list[Mark]:
    done = WorkDone(amounts=work, planned=planned)
    return [Mark(run_id=run_id, at_ns=at_ns, work=done)] if work else []


def closing_marks(
    run_id: str,
    at_ns: int,
    work: Mapping[str, float],
    closed: RunClosed | None = None,
    *,
    shared: bool = False,
) -> list[Mark]:
    """A job's own end may come by two ways, and counts once. In a `shared` run, each node has one."""
    closed = closed or RunClosed()
    of_job = closed.HasField("exit_status")
    stated = work_marks(run_id, at_ns, work, planned=of_job)
    closing = Mark(run_id=run_id, at_ns=at_ns, closed=closed)
    if closed.seen:
        closing.id = "end" if of_job and not shared else secrets.token_hex(12)
        for mark in stated:
            mark.id = STATED_ID if of_job else ""
    return [*stated, closing]


def once(marks: Sequence[PlacedMark]) -> list[PlacedMark]:
    """Only the first of the marks with one id counts."""
    firsts = {placed[1].id: placed for placed in reversed(marks)}
    return [placed for placed in marks if not placed[1].id or firsts[placed[1].id] is placed]


def check_mark(mark: Mark) -> None:
    check_marks([mark])


def check_marks(marks: Sequence[Mark]) -> None:
    """Refuse marks that would make a run unreadable. The limits hold for all of them together."""
    names = log_length = 0
    for description in {mark.opened.system_json for mark in marks} - {""}:
        system = system_from_json(description)
        if (names := names + system.size()) > limits.NAMES_PER_SYSTEM:
            raise InputError(f"the descriptions have more than {limits.NAMES_PER_SYSTEM:,} names")
        if any(entry.serves for entry in system.device):
            membership((), system)
    for mark in marks:
        mark_checks.check_fields(mark)
        for phase in phases_of(mark.log) if mark.HasField("log") else ():
            mark_checks.check_names(mark.log.node, phase.name)
            mark_checks.check_work(phase.work)
        for event in (mark.opened, mark.log):
            if event.facts_json and (log := facts_of(event).log):
                log_length += len(log.text)
        if log_length > limits.LOG_BYTES:
            raise InputError(f"the logs unpack to more than {limits.LOG_BYTES >> 20} MiB")


def to_marks(run: Run) -> list[Mark]:
    start, end = run.span
    opened = RunOpened(
        name=run.name,
        devices=run.devices,
        gpus=run.gpus,
        cpus=run.cpus,
        labels=run.labels,
        system_json=run.system.to_json(),
    )
    put_facts(opened, run.facts)
    marks = [Mark(run_id=run.id, at_ns=start, opened=opened)]
    for phase in run.phases:
        for window in phase.windows:
            for at_ns, begins in zip(window, (True, False), strict=True):
                edge = PhaseEdge(name=phase.name, begins=begins)
                marks.append(Mark(run_id=run.id, at_ns=at_ns, phase=edge))
        if phase.work:
            done = WorkDone(phase=phase.name, amounts=phase.work)
            marks.append(Mark(run_id=run.id, at_ns=end, work=done))
    return [*marks, *stay.to_marks(run.id, run.stays), *closing_marks(run.id, end, {})]


def from_marks(marks: Sequence[PlacedMark], latest_ns: int) -> Run:
    """The run so far. It ends at `latest_ns` at the latest, which is "now" for an open run.

    Where several marks open the run (one per node, say), it has all their devices. Without a
    performance phase of its own, the whole run is that phase.
    """
    # At one moment a phase begins before it ends, or an empty window would stay open.
    marks = sorted(once(marks), key=lambda placed: (placed[0], not placed[1].phase.begins))
    openings = [(at_ns, mark) for at_ns, mark in marks if mark.HasField("opened")]
    start, first = openings[0]
    closings = [at_ns for at_ns, mark in marks if mark.HasField("closed")]
    end = max(start, min(latest_ns, max(closings, default=latest_ns)))

    edges: dict[str, list[tuple[int, bool]]] = defaultdict(list)
    work: dict[str, list[WorkDone]] = defaultdict(list)
    stated = {mark.phase.name for _, mark in marks if mark.phase.begins and not mark.phase.fallback}
    for at_ns, mark in marks:
        if mark.HasField("phase") and not (mark.phase.fallback and mark.phase.name in stated):
            edges[mark.phase.name].append((min(max(at_ns, start), end), mark.phase.begins))
        elif mark.HasField("work") and not (mark.work.outside and PERFORMANCE in stated):
            work[mark.work.phase or PERFORMANCE].append(mark.work)
    windows = {name: _windows(phase_edges, end) for name, phase_edges in edges.items()}
    stays = stay.from_marks(marks, start, end)
    if not windows.get(PERFORMANCE):
        occupied = united(each.window for each in stays) or [each.window for each in stays]
        windows[PERFORMANCE] = tuple(occupied) or ((start, end),)
    devices = _united(mark.opened.devices for _, mark in openings)
    return Run(
        id=first.run_id,
        name=first.opened.name,
        devices=devices,
        gpus=_gpus([mark for _, mark in marks], devices),
        phases=tuple(
            Phase(name, spans, net_work(work[name])) for name, spans in windows.items() if spans
        ),
        system=system_from_json(first.opened.system_json),
        facts=facts_of(first.opened),
        open=not closings,
        stays=stays,
        labels=Naming().after(Naming.of_opening(mark.opened.labels) for _, mark in openings).labels,
        # Of several fractions of one node, the greatest counts.
        cpus=dict(sorted(item for _, mark in openings for item in mark.opened.cpus.items())),
    )


def _gpus(marks: Sequence[Mark], devices: Sequence[str]) -> tuple[str, ...]:
    """What a node tells of itself, as `2@n01`, replaces what the openings say of that node."""
    named = _united(mark.opened.gpus or mark.more_gpus.gpus for mark in marks)
    told = gpu_lists.by_node(_united(mark.more_gpus.gpus for mark in marks))
    if not told.keys() - {""} or gpu_lists.UNKNOWN in named:
        return named
    stated = gpu_lists.by_node(named)
    names = {n: told.get(n) or [*stated.get("", ()), *stated.get(n, ())] for n in devices}
    return tuple(gpu_lists.of_nodes(names))


def log_read(node: str, phases: Sequence[Phase], facts: Facts, command_run_id: str = "") -> LogRead:
    log = LogRead(node=node, command_run_id=command_run_id)
    log.phases_json = msgspec.json.encode(phases).decode()
    put_facts(log, facts)
    return log


def phases_of(log: LogRead) -> tuple[Phase, ...]:
    """On the wall clock of the log's node. There are none, or one is the performance phase."""
    try:
        phases = msgspec.json.decode(log.phases_json or "[]", type=tuple[Phase, ...])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"the phases of a log are unreadable: {error}") from None
    phases = tuple(phase for phase in phases if phase.windows)
    if phases and all(phase.name != PERFORMANCE for phase in phases):
        raise InputError("the phases of a log must include one called performance")
    if not all(0 <= a <= b < STAMP_LIMIT_NS for phase in phases for a, b in phase.windows):
        raise InputError("a log's phase must end after it starts, and lie between 1970 and 2116")
    return phases


def put_facts(event: RunOpened | LogRead, facts: Facts) -> None:
    """The log's text goes apart from the rest, compressed, if it fits a message."""
    if (log := facts.log) is not None:
        text = log.text.encode(errors="replace")
        packed = zlib.compress(text) if len(text) <= limits.LOG_BYTES else None
        if packed is not None and len(packed) <= limits.PACKED_LOG_BYTES:
            event.log_text = packed
            facts = msgspec.structs.replace(facts, log=msgspec.structs.replace(log, text=""))
        else:
            message = (
                f"{log.name} is not kept with the run, so it cannot be exported: the limit is"
                f" {limits.PACKED_LOG_BYTES >> 20} MiB compressed and {limits.LOG_BYTES >> 20} MiB"
                " whole. Give a copy that has only its :::MLLOG lines."
            )
            findings = (*facts.findings, Finding("log_not_kept", "warning", message))
            facts = msgspec.structs.replace(facts, log=None, findings=findings)
    event.facts_json = msgspec.json.encode(facts).decode()


def facts_of(event: RunOpened | LogRead) -> Facts:
    try:
        facts = msgspec.json.decode(event.facts_json or "{}", type=Facts)
        if facts.log is None:
            return facts
        unpacker = zlib.decompressobj()
        text = unpacker.decompress(event.log_text, limits.LOG_BYTES + 1).decode()
        if not unpacker.eof:
            raise ValueError(f"its log is cut off, or longer than {limits.LOG_BYTES >> 20} MiB")
        return msgspec.structs.replace(facts, log=msgspec.structs.replace(facts.log, text=text))
    except (msgspec.DecodeError, zlib.error, ValueError, RecursionError) as error:
        raise InputError(f"the facts of a run are unreadable: {error}") from None


def _united(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in lists for name in names))


def _windows(edges: list[tuple[int, bool]], end: int) -> tuple[Window, ...]:
    """A phase lasts while anybody is in it, so overlapping windows count once."""
    windows: list[Window] = []
    depth = since = 0
    for at_ns, begins in edges:
        if begins and not depth:
            since = at_ns
        elif not begins and depth == 1:
            windows.append((since, at_ns))
        depth = depth + 1 if begins else max(0, depth - 1)
    return (*windows, (since, end)) if depth else tuple(windows)
