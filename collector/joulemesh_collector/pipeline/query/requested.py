"""What a request for a report is about: a run, a part of one, or a window of some devices."""

from collections.abc import Iterator
from copy import copy
from typing import Final

from msgspec import structs

from joulemesh_collector.model import system_names
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.marks import check_mark
from joulemesh_collector.model.run import PERFORMANCE, Phase, Run, Window, iso_time
from joulemesh_collector.model.system import system_from_json
from joulemesh_collector.pipeline import factors
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.clocks.epochs import at_wall_time
from joulemesh_collector.pipeline.clocks.timebase import LineTime
from joulemesh_collector.pipeline.runs.run_registry import RunBook, load_run
from joulemesh_collector.store.interface import Store
from joulemesh_proto import limits, nodeset
from joulemesh_proto.errors import InputError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1.marks_pb2 import Mark, RunOpened, WorkDone
from joulemesh_proto.v1.runs_pb2 import GetReportRequest

WINDOW: Final = "window"
"""The id in the report of a window. No run can have it."""


def has_window(request: GetReportRequest) -> bool:
    return bool(request.devices) or request.HasField("start_ns") or request.HasField("end_ns")


def resolve(store: Store, book: RunBook, request: GetReportRequest) -> GetReportRequest:
    """The same request, checked, with either its runs by id or its devices."""
    since = request.HasField("start_ns")
    if not (0 <= request.start_ns < STAMP_LIMIT_NS and 0 <= request.end_ns < STAMP_LIMIT_NS):
        raise InputError("the window must lie between 1970 and 2116")
    if request.HasField("end_ns") and request.end_ns <= request.start_ns:
        raise InputError("the window is empty; put its start before its end")
    if since and request.last_s:
        raise InputError("the window has both a start and a last span; give one of them")
    if request.runs and request.devices:
        raise InputError("a run has its own nodes; name either runs or nodes")
    if not (0 <= request.wait_s < 1e9 and 0 <= request.last_s < 1e9):
        raise InputError("the time to wait and the span to report must be zero or more")
    check_mark(Mark(run_id=WINDOW, work=WorkDone(amounts=request.work)))
    devices = list(dict.fromkeys(request.devices))
    if since and not (request.runs or devices):
        devices = sorted(store.devices())
    if not devices:
        return book.resolve(request)
    if not (since or request.last_s):
        raise InputError("a window of nodes needs a start, or a last span such as 1h")
    check_mark(Mark(run_id=WINDOW, opened=RunOpened(name=WINDOW, devices=devices)))
    resolved = copy(request)
    resolved.devices[:] = devices
    return resolved


def runs(store: Store, request: GetReportRequest, now_ns: int) -> Iterator[tuple[Run, Placer]]:
    """Those of a resolved request, with what it states. Open ones last until `now_ns`."""
    if request.devices:
        yield _stated(store, *window(store, request, now_ns), request)
    for run_id in request.runs:
        run, placer = load_run(store, run_id, now_ns)
        if request.last_s or has_window(request):
            run, placer = _part(store, run, placer, request, now_ns)
        yield _stated(store, run, placer, request)


def _stated(
    store: Store, run: Run, placer: Placer, request: GetReportRequest
) -> tuple[Run, Placer]:
    system = system_from_json(request.system_json)
    system_names.refuse_slips(system, run.devices)
    run = _noting(run, *system_names.findings(system, run.devices))
    run = run.with_present_pods().amended(system, request.work)
    if run.system.factor_files():
        start_ns, end_ns = (at + placer.wall.shift_at(run.span[0]) for at in run.span)
        priced = factors.current(store, run.system).for_run(start_ns, end_ns)
        run = structs.replace(run, system=priced)
    return run, placer


def _noting(run: Run, *findings: Finding) -> Run:
    return run.with_facts(findings=tuple(dict.fromkeys([*run.facts.findings, *findings])))


def _at(store: Store, unix_ns: int, now_ns: int, rather: int = 0) -> LineTime:
    return at_wall_time(store, unix_ns, now_ns.epoch if isinstance(now_ns, LineTime) else 0, rather)


def window(store: Store, request: GetReportRequest, now_ns: int) -> tuple[Run, Placer]:
    """As `runs add` would have stored it, but never past the present."""
    present_ns = Placer(store, now_ns=now_ns).home.wall_time(now_ns)
    until_ns = min(request.end_ns, present_ns) if request.HasField("end_ns") else present_ns
    last_ns = round(request.last_s * 1e9)
    since_ns = max(0, until_ns - last_ns) if request.last_s else request.start_ns
    if since_ns >= until_ns:
        raise InputError(
            f"the window starts at {iso_time(since_ns)}, and it is only {iso_time(present_ns)};"
            " check the start and its time zone"
        )
    start = _at(store, since_ns, now_ns)
    end = _at(store, until_ns, now_ns, start.epoch)
    placer = Placer(store, now_ns=start).with_edges(end)
    start_ns, end_ns = map(placer.from_collector, (start, end))
    run = Run(
        id=WINDOW,
        name=nodeset.fold(request.devices)[: limits.NAME_LENGTH],
        devices=tuple(request.devices),
        phases=(Phase(PERFORMANCE, ((start_ns, max(start_ns, end_ns)),)),),
        system=system_from_json(store.system()),
        open=request.end_ns > present_ns,
    )
    return run, placer


def _part(
    store: Store, run: Run, placer: Placer, request: GetReportRequest, now_ns: int
) -> tuple[Run, Placer]:
    def placed(unix_ns: int) -> int:
        if placer.own_streams:
            return unix_ns
        edges.append(_at(store, unix_ns, now_ns, placer.home.epoch))
        return placer.from_collector(edges[-1])

    timed, edges = run.performance.windows, list[LineTime]()
    since_ns = placed(request.start_ns) if request.HasField("start_ns") else run.span[0]
    until_ns = placed(request.end_ns) if request.HasField("end_ns") else run.span[1]
    if request.last_s:
        since_ns = min(timed[-1][1], until_ns) - round(request.last_s * 1e9)
    if not _inside(timed, since_ns, until_ns):
        start, end = (iso_time(placer.wall.to_wall(at)) for at in (timed[0][0], timed[-1][1]))
        raise InputError(
            f"the window has no time of the run {run.name!r}, which is timed from {start} to {end};"
            " check the times and their zone, or name its nodes in place of the run"
        )
    return _cut(run, since_ns, until_ns, request), placer.with_edges(*edges)


def _cut(run: Run, since_ns: int, until_ns: int, request: GetReportRequest) -> Run:
    """Work marked on a phase that is cut cannot be split."""
    phases = tuple(
        phase if windows == phase.windows else Phase(phase.name, windows)
        for phase in run.phases
        if (windows := _inside(phase.windows, since_ns, until_ns))
    )
    part = structs.replace(run, phases=phases, open=run.open and until_ns >= run.span[1])
    if part.performance is run.performance:
        return part
    part = structs.replace(part, facts=run.facts.of_another_window())
    if units := sorted(run.performance.work.keys() - request.work.keys()):
        message = (
            f"The run's {', '.join(units)} were stated for all of it, and cannot be split. State"
            " this part's with --work."
        )
        return _noting(part, Finding("work_not_split", "info", message))
    return part


def _inside(windows: tuple[Window, ...], since_ns: int, until_ns: int) -> tuple[Window, ...]:
    """A window that only touches that span is not in it, unless it has no length itself."""
    cut = ((max(a, since_ns), min(b, until_ns), a == b) for a, b in windows)
    return tuple((a, b) for a, b, instant in cut if a < b or (a == b and instant))
