"""Starts, stops and finds runs in a store. The service and the embedded commands share it."""

import copy
import time
from collections.abc import Sequence

import msgspec

from joulemesh_collector.model import ending, mark_findings, marked_work, marks
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.naming import Naming
from joulemesh_collector.model.run import Facts, Phase, Run
from joulemesh_collector.model.system import system_from_json
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer, node_wall_to_line
from joulemesh_collector.pipeline.clocks.epochs import at_wall_time
from joulemesh_collector.pipeline.clocks.timebase import Line, LineTime
from joulemesh_collector.pipeline.runs import log_phases
from joulemesh_collector.store.interface import Store, StoredMark
from joulemesh_proto import labels
from joulemesh_proto.errors import InputError
from joulemesh_proto.layouts import STAMP_LIMIT_NS
from joulemesh_proto.v1 import ingest_pb2, runs_pb2
from joulemesh_proto.v1.marks_pb2 import Mark, RunOpened

Change = (
    runs_pb2.StartRunRequest
    | runs_pb2.StopRunRequest
    | runs_pb2.MarkRunRequest
    | runs_pb2.AddRunRequest
    | runs_pb2.AddLogRequest
    | runs_pb2.EditRunRequest
    | runs_pb2.DeleteRunRequest
)

_CLOCKS_APART_NS = 60 * 10**9


class UnknownRunError(InputError):
    """No run has that id or name."""


def load_run(store: Store, run_id: str, now_ns: int) -> tuple[Run, Placer]:
    """A stored run on its line. An open one lasts until `now_ns` of the collector's line."""
    stored = store.marks(run_id)
    log = next((mark.log for _, mark in reversed(stored) if mark.HasField("log")), None)
    command_id = log.command_run_id if log else ""
    of_command = store.marks(command_id) if command_id not in ("", run_id) else []
    if any(mark.HasField("opened") for _, mark in of_command):
        # One of several in a command's log: the readings and the idle phase are that command's.
        run, placer, _ = _marked_run(store, command_id, of_command, now_ns)
        name = next(mark.opened.name for _, mark in stored if mark.HasField("opened"))
        phases = tuple(Phase(phase.name, phase.windows) for phase in run.phases)
        run, of_end = msgspec.structs.replace(run, id=run_id, name=name, phases=phases), Facts()
    else:
        run, placer, of_end = _marked_run(store, run_id, stored, now_ns)
    of_opening: tuple[Finding, ...] = ()
    if log is not None:
        of_opening, run = run.facts.findings, log_phases.with_log(run, log, placer)
    facts = msgspec.structs.replace(
        run.facts,
        findings=(*of_opening, *run.facts.findings, *of_end.findings),
        exit_status=run.facts.exit_status if of_end.exit_status is None else of_end.exit_status,
    )
    now = store.naming(run_id)
    run = msgspec.structs.replace(run, name=now.name or run.name, labels=now.labels, facts=facts)
    return run, placer.with_edges(now_ns, log=log)


def _marked_run(
    store: Store, run_id: str, stored: list[StoredMark], now_ns: int
) -> tuple[Run, Placer, Facts]:
    """With the facts of how it ended, and of its marks."""
    placer = Placer(store, run_id)
    for stream, mark in stored:
        if stream is not None and mark.HasField("closed"):
            mark.closed.seen = True  # By the recorder, or the scheduler, that carried it.
    events = (each for each in stored if each.mark.WhichOneof("event") not in ("log", "alive"))
    placed = marks.once([(placer.mark_time(each), each.mark) for each in events])
    sign = _last_sign(store, placer, stored, placed)
    end = ending.of_marks(placed, sign, lambda: placer.from_collector(now_ns))
    counted = marked_work.counted(placed, finished=not end.unfinished)
    # A run with readings of its own has none after the last that is stored.
    latest_ns = placer.own_end() or STAMP_LIMIT_NS
    if end.end_ns is not None:
        latest_ns = min(latest_ns, end.end_ns)
    elif not placer.own_streams:
        latest_ns = placer.from_collector(now_ns)
    run = marks.from_marks(counted, latest_ns)
    system = system_from_json(store.run_system(run_id)).overlaid(run.system)
    found = (
        *ending.findings(end, [mark for _, mark in placed]),
        *mark_findings.findings([mark for _, mark in counted]),
    )
    run = msgspec.structs.replace(run, system=system, open=end.end_ns is None)
    return run, placer, Facts(findings=found, exit_status=end.exit_status)


def _last_sign(
    store: Store, placer: Placer, stored: list[StoredMark], placed: list[marks.PlacedMark]
) -> ending.Sign | None:
    """An embedded run's batches are its signs of life. On a cluster, its job's marks are."""
    if placer.own_streams:
        heard_ns = placer.own_end()
        layouts = (layout for each in placer.own_streams for layout in store.layouts(each.key))
        if heard_ns is None or placer.own_streams[0].origin.timebase != ingest_pb2.TIMEBASE_BOOT:
            return None
        return ending.Sign(heard_ns, max((each.batch_ms for each in layouts), default=0) / 1000)
    last = next((each for each in reversed(stored) if each.mark.HasField("alive")), None)
    if last is None:
        return None
    of_job = (at_ns for at_ns, mark in placed if mark.id)
    return ending.Sign(max([placer.mark_time(last), *of_job]), last.mark.alive.next_s)


def _no_agent(node: str) -> InputError:
    return InputError(
        f"no agent called {node} has delivered here, so the clock of its log is unknown; name the"
        " node that wrote the log with --log-node, and check that its agent runs"
    )


def _on_line_of(at_ns: int, *new: Mark) -> tuple[Mark, ...]:
    for mark in new:
        mark.epoch = at_ns.epoch if isinstance(at_ns, LineTime) else 0
    return new


class RunBook:
    def __init__(self, store: Store, line: Line) -> None:
        self._store = store
        self._line = line

    def find(self, id_or_name: str) -> Run:
        return load_run(self._store, self._id(id_or_name), self._line.now_ns())[0]

    def participants(self, id_or_name: str) -> list[str]:
        """Of a run that is open. It places no mark, so it is quick on a remote store too."""
        run_id = self._id(id_or_name)
        stored = [(0, mark) for _, mark in self._store.marks(run_id)]
        run = marks.from_marks(stored, 0)
        system = system_from_json(self._store.run_system(run_id)).overlaid(run.system)
        return list(membership(run.devices, system)) if run.open else []

    def change(self, request: Change, at_ns: int) -> runs_pb2.RunInfo:
        """Does what was asked at `at_ns`, and returns its run."""
        match request:
            case runs_pb2.StartRunRequest():
                return self.start(request, at_ns)
            case runs_pb2.StopRunRequest():
                return self.stop(request, at_ns)
            case runs_pb2.MarkRunRequest():
                return self.mark(request, at_ns)
            case runs_pb2.AddRunRequest():
                return self.add(request)
            case runs_pb2.AddLogRequest():
                return self.add_log(request)
            case runs_pb2.EditRunRequest():
                return self.edit(request)
            case runs_pb2.DeleteRunRequest():
                return self.delete(request.run, request.more)

    def start(self, request: runs_pb2.StartRunRequest, at_ns: int) -> runs_pb2.RunInfo:
        opening = self._opening(request, at_ns)
        new = [opening, *marks.work_marks(opening.run_id, at_ns, request.work, planned=True)]
        if request.HasField("alive"):
            new.append(Mark(run_id=opening.run_id, at_ns=at_ns, alive=request.alive))
        return self._add(new)

    def stop(self, request: runs_pb2.StopRunRequest, at_ns: int) -> runs_pb2.RunInfo:
        run, closed = self.find(request.run), copy.copy(request.closed)
        closed.seen |= request.HasField("end_ns")
        # The job's own word is taken at any time: it may have waited for the collector.
        if not (request.shared or (closed.seen and closed.HasField("exit_status"))):
            self._check_not_stopped(run)
        if request.HasField("end_ns"):
            at_ns = self._stated_end(run, request.end_ns)
        elif request.ago_ns:
            at_ns = max(0, at_ns - request.ago_ns)
        new = marks.closing_marks(run.id, at_ns, request.work, closed, shared=request.shared)
        if run.abandoned and not closed.seen:
            new.pop()  # It has an end, and its job may yet tell a better one.
        return self._add(_on_line_of(at_ns, *new)) if new else self._info(run.id)

    def add(self, request: runs_pb2.AddRunRequest) -> runs_pb2.RunInfo:
        if not 0 <= request.start_ns < request.end_ns < STAMP_LIMIT_NS:
            raise InputError("a run must end after it starts, and lie between 1970 and 2116")
        self._line.note_wall(self._store)
        start_ns = at_wall_time(self._store, request.start_ns, self._line.epoch.id)
        end_ns = at_wall_time(self._store, request.end_ns, self._line.epoch.id, start_ns.epoch)
        opening = self._opening(request, start_ns)
        closing = marks.closing_marks(opening.run_id, end_ns, request.work, request.closed)
        return self._add([*_on_line_of(start_ns, opening), *_on_line_of(end_ns, *closing)])

    def node_clock(self, request: runs_pb2.GetNodeClockRequest) -> runs_pb2.GetNodeClockResponse:
        now_ns = self._line.now_ns()
        if request.run_id:
            run, placer = load_run(self._store, self._id(request.run_id), now_ns)
            span = log_phases.extent(run.performance)
        else:
            placer = Placer(self._store, now_ns=now_ns)
            span = (placer.from_collector(now_ns),) * 2
        start, end = (placer.to_node(request.node, edge) for edge in span)
        if start is None or end is None:
            raise _no_agent(request.node)
        origin, bounds = end.origin, (start.bound_s, end.bound_s)
        return runs_pb2.GetNodeClockResponse(
            timezone=origin.timezone,
            utc_offset_s=origin.utc_offset_s if origin.HasField("utc_offset_s") else None,
            start_ns=start.wall_ns,
            end_ns=end.wall_ns,
            bound_s=None if None in bounds else max(filter(None, bounds), default=0.0),
        )

    def add_log(self, request: runs_pb2.AddLogRequest) -> runs_pb2.RunInfo:
        log = request.log
        start_ns: int = self._line.now_ns()
        end_ns = start_ns
        if log.command_run_id or not request.HasField("run"):
            if self._store.find_run(log.command_run_id) != log.command_run_id:
                raise UnknownRunError(f"no run has the id {log.command_run_id!r}")
            if not request.HasField("run"):
                return self._add([Mark(run_id=log.command_run_id, at_ns=end_ns, log=log)])
            began_ns = self._info(log.command_run_id).start_ns
            start_ns = min(end_ns, at_wall_time(self._store, began_ns, self._line.epoch.id))
        else:
            # These only say roughly where the run is; the log's own times are placed at each report.
            edges = [at for phase in marks.phases_of(log) for span in phase.windows for at in span]
            if not edges:
                raise InputError(f"the log of the run {request.run.name!r} has no phases")
            start_ns, end_ns = (self._on_line(log.node, at) for at in (min(edges), max(edges)))
        opening = self._opening(request, start_ns)
        closing = marks.closing_marks(opening.run_id, end_ns, request.work)
        closing.insert(0, Mark(run_id=opening.run_id, at_ns=end_ns, log=log))
        return self._add([*_on_line_of(start_ns, opening), *_on_line_of(end_ns, *closing)])

    def mark(self, request: runs_pb2.MarkRunRequest, at_ns: int) -> runs_pb2.RunInfo:
        run, phase = self.find(request.run), request.work.phase
        if request.HasField("phase"):
            self._check_not_stopped(run)
            return self._add([Mark(run_id=run.id, at_ns=at_ns, phase=request.phase)])
        if phase and phase not in (known := [each.name for each in run.phases]):
            raise InputError(f"the run {run.name!r} has no phase {phase!r}, only {known}")
        return self._add([Mark(run_id=run.id, at_ns=at_ns, work=request.work)])

    def add_marks(self, request: runs_pb2.AddMarksRequest) -> None:
        """A closed run takes them too, since they may have waited for the collector."""
        if self._store.find_run(request.run_id) != request.run_id:
            raise UnknownRunError(f"no run has the id {request.run_id[:60]!r}")
        epochs = {epoch.id for epoch in self._store.epochs()}
        for mark in request.marks:
            mark.run_id = request.run_id
            of_job = mark.WhichOneof("event") in ("phase", "work", "relay", "lost", "more_gpus")
            if mark.HasField("alive"):
                mark.at_ns, mark.epoch = self._line.now_ns(), self._line.epoch.id
            elif not (mark.id and (of_job or mark.closed.seen)):
                raise InputError("a job's mark needs an id, and cannot open, stop or log a run")
            if mark.epoch not in epochs or not 0 <= mark.at_ns < STAMP_LIMIT_NS:
                raise InputError("a job's mark must have its time on a line of this store")
        marks.check_marks(request.marks)
        self._line.note_running(self._store)
        self._store.add_marks(request.marks)

    def edit(self, request: runs_pb2.EditRunRequest) -> runs_pb2.RunInfo:
        run = self.find(request.run)
        if not (request.HasField("name") or request.labels or request.unlabel):
            raise InputError("nothing is to be changed; give a name, a label, or a key to remove")
        for key in request.unlabel:
            labels.check_key(key)
            if key in request.labels:
                raise InputError(f"the label {key} is to be both set and removed; leave one out")
        name = request.name if request.HasField("name") else run.name
        change = Naming(request.name or None, dict(request.labels), tuple(request.unlabel))
        after = Naming(labels=run.labels).after([change])
        marks.check_mark(Mark(run_id=run.id, opened=RunOpened(name=name, labels=after.labels)))
        self._store.edit_run(run.id, change)
        return self._info(run.id)

    def delete(self, id_or_name: str, more: Sequence[str] = ()) -> runs_pb2.RunInfo:
        """All of them, or none. It returns the first."""
        runs = {info.id: info for info in map(self.info, [id_or_name, *more])}
        for run in runs.values():
            if not run.HasField("end_ns"):
                raise InputError(
                    f"the run {run.name!r} is open; `joulemesh runs stop {run.id}` closes it first"
                )
        for other in (each for each in self._store.run_ids() if each not in runs):
            for _, mark in self._store.marks(other):
                if whole := runs.get(mark.log.command_run_id):
                    raise InputError(
                        f"the run {other} is part of the command {whole.name!r} ({whole.id}) and"
                        " rests on its readings; delete that run first"
                    )
        for run_id in runs:
            self._store.delete_run(run_id)
        return next(iter(runs.values()))

    def resolve(self, request: runs_pb2.GetReportRequest) -> runs_pb2.GetReportRequest:
        """The same request with its runs named by id, each once. No run means the newest."""
        names = request.runs or self._store.run_ids(1)
        if not names:
            raise UnknownRunError("there are no runs yet; `joulemesh run -- COMMAND` makes one")
        resolved = copy.copy(request)
        resolved.runs[:] = dict.fromkeys(self.find(name).id for name in names)
        return resolved

    def info(self, id_or_name: str) -> runs_pb2.RunInfo:
        return self._info(self._id(id_or_name))

    @staticmethod
    def _opening(
        request: runs_pb2.StartRunRequest | runs_pb2.AddRunRequest | runs_pb2.AddLogRequest,
        at_ns: int,
    ) -> Mark:
        if not request.run.devices:
            raise InputError(f"the run {request.run.name!r} names no devices")
        chosen = "" if isinstance(request, runs_pb2.AddLogRequest) else request.id
        if chosen and not marks.key_of(chosen):
            raise InputError(f"an id of your own must be KEY@SUFFIX, not {chosen[:60]!r}")
        return Mark(run_id=chosen or marks.new_run_id(), at_ns=at_ns, opened=request.run)

    def _id(self, id_or_name: str) -> str:
        run_id = self._store.find_run(id_or_name)
        if run_id is None and id_or_name:
            run_id = next((i for i in self._store.run_ids() if marks.key_of(i) == id_or_name), None)
        if run_id is None:
            raise UnknownRunError(
                f"no run has the id or name {id_or_name!r}; `joulemesh runs list` shows the runs"
            )
        return run_id

    def _on_line(self, node: str, wall_ns: int) -> int:
        if (placed := node_wall_to_line(self._store, node, wall_ns, self._line.epoch.id)) is None:
            raise _no_agent(node)
        return placed

    @staticmethod
    def _check_not_stopped(run: Run) -> None:
        if not (run.open or run.abandoned):
            raise InputError(f"the run {run.name!r} ({run.id}) has already stopped")

    def _stated_end(self, run: Run, wall_ns: int) -> int:
        if not self._info(run.id).start_ns < wall_ns < time.time_ns() + _CLOCKS_APART_NS:
            raise InputError(f"the end must lie between the start of the run {run.name!r} and now")
        self._line.note_wall(self._store)
        return at_wall_time(self._store, wall_ns, self._line.epoch.id)

    def _add(self, new: Sequence[Mark]) -> runs_pb2.RunInfo:
        for mark in new:
            marks.check_mark(mark)
            mark.epoch = mark.epoch or self._line.epoch.id
        self._line.note_running(self._store)
        self._store.add_marks(new)
        return self._info(new[0].run_id)

    def _info(self, run_id: str) -> runs_pb2.RunInfo:
        run, placer = load_run(self._store, run_id, self._line.now_ns())
        start, end = run.span
        shift_ns = placer.wall.shift_at(start)
        events = [mark.WhichOneof("event") for _, mark in self._store.marks(run_id)]
        return runs_pb2.RunInfo(
            imported=run.facts.carried is not None,
            holders=max(0, events.count("opened") - events.count("closed")),
            exit_status=run.facts.exit_status,
            id=run.id,
            name=run.name,
            labels=run.labels,
            devices=run.devices,
            start_ns=start + shift_ns,
            end_ns=None if run.open else end + shift_ns,
        )
