"""The run service: marks runs on the collector's line and hands out their reports."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from joulemesh_collector.model.marks import check_mark
from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import requested
from joulemesh_collector.pipeline.runs import selection
from joulemesh_collector.pipeline.runs.run_registry import Change, RunBook
from joulemesh_collector.pipeline.usage import query as usage
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs import answers
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import marks_pb2, runs_pb2, runs_pb2_grpc

_POLL_S = 0.1
_ASK_AGAIN_S = 2.0


def _rpc(handle: Callable[[Any, Any], Awaitable[object]], response: type, field: str) -> Any:
    """A gRPC method whose `response` has one `field`, which `handle` gives."""

    async def method(service: "RunService", request: object, _: object) -> object:
        return response(**{field: await handle(service, request)})

    return method


class RunService(runs_pb2_grpc.RunServiceServicer):
    """gRPC and HTTP share its handlers. Each transport makes statuses of their errors."""

    def __init__(
        self,
        thread: StoreThread,
        line: Line,
        flush: Callable[[Iterable[str]], None],
        system: System,
    ) -> None:
        self._line, self._flush, self._system = line, flush, system
        self._call, self._store = thread.call, thread.store
        self._book = RunBook(thread.store, line)
        self._workers = Workers(thread.location, 2)
        self._quick = Workers(thread.location)
        """For what must not wait for a large report."""
        self._slow = Workers(thread.location)
        """For what no report must wait for."""

    def close(self) -> None:
        for workers in self._workers, self._quick, self._slow:
            workers.close()

    async def change(self, request: Change) -> runs_pb2.RunInfo:
        """At a run's edge its agents read first, as a replicated write takes a while."""
        now_ns = self._line.now_ns()
        if isinstance(request, runs_pb2.StartRunRequest):
            self._flush(await self._call(self._members, request.run))
        elif isinstance(request, runs_pb2.StopRunRequest) or (
            isinstance(request, runs_pb2.MarkRunRequest) and request.HasField("phase")
        ):
            self._flush(await self._call(self._book.participants, request.run))
        return await self._call(self._book.change, request, now_ns)

    async def with_totals(self, runs: list[runs_pb2.RunInfo]) -> list[runs_pb2.RunInfo]:
        if not await self._call(lambda: any(self._store.result(run.id) for run in runs)):
            return runs
        return await self._quick.ask(answers.with_totals, runs, self._line.now_ns())

    async def report_json(self, request: runs_pb2.GetReportRequest) -> bytes:
        return await self._workers.ask(answers.report_json, *await self._delivered(request))

    async def usage_json(self, request: runs_pb2.GetUsageRequest) -> bytes:
        now_ns = self._line.now_ns()
        request = await self._call(usage.resolve, self._store, self._book, request)
        if last := await self._call(usage.last_moment, self._store, request, now_ns):
            await self._gather(last, now_ns)
        return await self._slow.ask(answers.usage_json, request, now_ns)

    async def bundle(self, request: runs_pb2.GetReportRequest) -> AsyncIterator[bytes]:
        """Of the one run that the request names."""
        return await answers.bundle(self._workers, *await self._delivered(request))

    async def _store_json(self, _request: runs_pb2.GetStoreInfoRequest) -> bytes:
        return await self._quick.call(answers.store_json, self._quick.location)

    async def _preflight_json(self, request: runs_pb2.PreflightRequest) -> bytes:
        now_ns = self._line.now_ns()
        if not (request.devices and 0 < request.duration_s < 1e9 and 0 <= request.wait_s < 1e9):
            raise InputError("a preflight needs devices, a duration, and a wait of zero or more")
        system = self._system.overlaid(system_from_json(request.system_json))
        self._flush(await self._call(membership, tuple(request.devices), system))
        # A window like any other. Its recording brings the readings before it along.
        last = runs_pb2.GetReportRequest(devices=request.devices, last_s=1, wait_s=request.wait_s)
        last.system_json = request.system_json
        await self._gather(last, now_ns)
        return await self._workers.ask(answers.preflight_json, last, now_ns, request.duration_s)

    async def _calibration_json(self, request: runs_pb2.CalibrateRequest) -> bytes:
        loads = runs_pb2.GetReportRequest(runs=request.runs, wait_s=request.wait_s)
        loads, now_ns = await self._delivered(loads)
        return await self._workers.ask(answers.calibration_json, request, loads, now_ns)

    StartRun = _rpc(change, runs_pb2.StartRunResponse, "run")
    StopRun = _rpc(change, runs_pb2.StopRunResponse, "run")
    MarkRun = _rpc(change, runs_pb2.MarkRunResponse, "run")
    AddRun = _rpc(change, runs_pb2.AddRunResponse, "run")
    AddLog = _rpc(change, runs_pb2.AddLogResponse, "run")
    EditRun = _rpc(change, runs_pb2.EditRunResponse, "run")
    DeleteRun = _rpc(change, runs_pb2.DeleteRunResponse, "run")
    GetUsage = _rpc(usage_json, runs_pb2.GetUsageResponse, "usage_json")
    GetStoreInfo = _rpc(_store_json, runs_pb2.GetStoreInfoResponse, "store_json")
    Preflight = _rpc(_preflight_json, runs_pb2.PreflightResponse, "preflight_json")
    Calibrate = _rpc(_calibration_json, runs_pb2.CalibrateResponse, "calibration_json")

    async def AddMarks(
        self, request: runs_pb2.AddMarksRequest, _: object
    ) -> runs_pb2.AddMarksResponse:
        response = runs_pb2.AddMarksResponse(now_ns=self._line.now_ns(), epoch=self._line.epoch.id)
        if request.read:
            devices = await self._call(self._book.participants, request.run_id)
            self._flush(devices)
            response.open = bool(devices)
        if request.marks:
            await self._call(self._book.add_marks, request)
        return response

    async def GetNodeClock(
        self, request: runs_pb2.GetNodeClockRequest, _: object
    ) -> runs_pb2.GetNodeClockResponse:
        return await self._call(self._book.node_clock, request)

    async def ListRuns(
        self, request: runs_pb2.ListRunsRequest, _: object
    ) -> runs_pb2.ListRunsResponse:
        runs = await self._call(selection.page, self._store, self._book, request)
        runs = await self.with_totals(runs) if request.energy else runs
        return runs_pb2.ListRunsResponse(runs=selection.ranked(runs, request), selected=True)

    async def GetReport(
        self, request: runs_pb2.GetReportRequest, _: object
    ) -> runs_pb2.GetReportResponse:
        return runs_pb2.GetReportResponse(
            report_json=await self.report_json(request), windowed=requested.has_window(request)
        )

    async def GetBundles(
        self, request: runs_pb2.GetBundlesRequest, _: object
    ) -> AsyncIterator[runs_pb2.GetBundlesResponse]:
        windowed = requested.has_window(request.runs)
        asked, now_ns = await self._delivered(request.runs)
        # A window of devices has no runs, and is one bundle.
        for one in [[run_id] for run_id in asked.runs] or [[]]:
            asked.runs[:] = one
            async for piece in await answers.bundle(self._workers, asked, now_ns):
                yield runs_pb2.GetBundlesResponse(piece=piece)
            yield runs_pb2.GetBundlesResponse(last=True, windowed=windowed)

    async def _delivered(
        self, request: runs_pb2.GetReportRequest
    ) -> tuple[runs_pb2.GetReportRequest, int]:
        """The request resolved, and when it came, once its devices have delivered."""
        now_ns = self._line.now_ns()
        request = await self._call(requested.resolve, self._store, self._book, request)
        await self._gather(request, now_ns)
        return request, now_ns

    async def _gather(self, request: runs_pb2.GetReportRequest, now_ns: int) -> None:
        """Ask late devices to deliver, until they have or the request's wait is over."""
        deadline, next_flush = time.monotonic() + request.wait_s, 0.0
        awaited = partial(self._workers.ask, answers.awaited_devices, request, now_ns)
        while (late := await awaited()) and time.monotonic() < deadline:
            if time.monotonic() >= next_flush:
                self._flush(late)
                next_flush = time.monotonic() + _ASK_AGAIN_S
            await asyncio.sleep(_POLL_S)

    def _members(self, opened: marks_pb2.RunOpened) -> list[str]:
        check_mark(marks_pb2.Mark(run_id="any", opened=opened))
        system = self._system.overlaid(system_from_json(opened.system_json))
        return list(membership(tuple(opened.devices), system))
