"""The run service: marks runs on the collector's line and hands out their reports."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import grpc

from joulemesh_collector.model.marks import check_mark
from joulemesh_collector.model.membership import membership
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.query import requested
from joulemesh_collector.pipeline.runs import selection
from joulemesh_collector.pipeline.runs.run_registry import RunBook, UnknownRunError
from joulemesh_collector.pipeline.usage import query as usage
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs import answers
from joulemesh_collector.service.jobs.store_workers import StoreWorkers
from joulemesh_collector.store import Location
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import marks_pb2, runs_pb2, runs_pb2_grpc

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]

_DETAILS_LENGTH = 600
"""Clients drop a status of more than 8 KiB, and a character may take 12 bytes there."""
_POLL_S = 0.1
_ASK_AGAIN_S = 2.0


@asynccontextmanager
async def _as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except JoulemeshError as error:
        code = grpc.StatusCode.INTERNAL
        if isinstance(error, UnknownRunError):
            code = grpc.StatusCode.NOT_FOUND
        elif isinstance(error, InputError):
            code = grpc.StatusCode.INVALID_ARGUMENT
        await context.abort(code, str(error)[:_DETAILS_LENGTH])


def _unary(method: Callable[[Any, Any], Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    async def served(self: object, request: object, context: Context) -> T:
        async with _as_status(context):
            return await method(self, request)

    return served


class RunService(runs_pb2_grpc.RunServiceServicer):
    def __init__(
        self,
        location: Location,
        thread: StoreThread,
        line: Line,
        flush: Callable[[Iterable[str]], None],
        system: System,
    ) -> None:
        self._line, self._flush, self._system = line, flush, system
        self._call, self._store = thread.call, thread.store
        self._book = RunBook(thread.store, line)
        self._workers = StoreWorkers(location, 2)
        self._quick = StoreWorkers(location)
        """For what must not wait for a large report."""
        self._slow = StoreWorkers(location)
        """For what no report must wait for."""

    def close(self) -> None:
        for workers in self._workers, self._quick, self._slow:
            workers.close()

    async def start(self, request: runs_pb2.StartRunRequest) -> runs_pb2.RunInfo:
        now_ns = self._line.now_ns()
        self._flush(await self._call(self._members, request.run))
        return await self._call(self._book.start, request, now_ns)

    async def stop(self, request: runs_pb2.StopRunRequest) -> runs_pb2.RunInfo:
        return await self._edge(self._book.stop, request)

    async def edit(self, request: runs_pb2.EditRunRequest) -> runs_pb2.RunInfo:
        return await self._call(self._book.edit, request)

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

    @_unary
    async def StartRun(self, request: runs_pb2.StartRunRequest) -> runs_pb2.StartRunResponse:
        return runs_pb2.StartRunResponse(run=await self.start(request))

    @_unary
    async def StopRun(self, request: runs_pb2.StopRunRequest) -> runs_pb2.StopRunResponse:
        return runs_pb2.StopRunResponse(run=await self.stop(request))

    @_unary
    async def MarkRun(self, request: runs_pb2.MarkRunRequest) -> runs_pb2.MarkRunResponse:
        info = await self._edge(self._book.mark, request, flush=request.HasField("phase"))
        return runs_pb2.MarkRunResponse(run=info)

    @_unary
    async def AddMarks(self, request: runs_pb2.AddMarksRequest) -> runs_pb2.AddMarksResponse:
        response = runs_pb2.AddMarksResponse(now_ns=self._line.now_ns(), epoch=self._line.epoch.id)
        if request.read:
            devices = await self._call(self._book.participants, request.run_id)
            self._flush(devices)
            response.open = bool(devices)
        if request.marks:
            await self._call(self._book.add_marks, request)
        return response

    @_unary
    async def AddRun(self, request: runs_pb2.AddRunRequest) -> runs_pb2.AddRunResponse:
        return runs_pb2.AddRunResponse(run=await self._call(self._book.add, request))

    @_unary
    async def GetNodeClock(
        self, request: runs_pb2.GetNodeClockRequest
    ) -> runs_pb2.GetNodeClockResponse:
        return await self._call(self._book.node_clock, request)

    @_unary
    async def AddLog(self, request: runs_pb2.AddLogRequest) -> runs_pb2.AddLogResponse:
        return runs_pb2.AddLogResponse(run=await self._call(self._book.add_log, request))

    @_unary
    async def DeleteRun(self, request: runs_pb2.DeleteRunRequest) -> runs_pb2.DeleteRunResponse:
        first = await self._call(self._book.delete, request.run, request.more)
        return runs_pb2.DeleteRunResponse(run=first)

    @_unary
    async def EditRun(self, request: runs_pb2.EditRunRequest) -> runs_pb2.EditRunResponse:
        return runs_pb2.EditRunResponse(run=await self.edit(request))

    @_unary
    async def ListRuns(self, request: runs_pb2.ListRunsRequest) -> runs_pb2.ListRunsResponse:
        runs = await self._call(selection.page, self._store, self._book, request)
        runs = await self.with_totals(runs) if request.energy else runs
        return runs_pb2.ListRunsResponse(runs=selection.ranked(runs, request), selected=True)

    @_unary
    async def GetReport(self, request: runs_pb2.GetReportRequest) -> runs_pb2.GetReportResponse:
        return runs_pb2.GetReportResponse(
            report_json=await self.report_json(request), windowed=requested.has_window(request)
        )

    @_unary
    async def GetUsage(self, request: runs_pb2.GetUsageRequest) -> runs_pb2.GetUsageResponse:
        return runs_pb2.GetUsageResponse(usage_json=await self.usage_json(request))

    async def GetBundles(
        self, request: runs_pb2.GetBundlesRequest, context: Context
    ) -> AsyncIterator[runs_pb2.GetBundlesResponse]:
        windowed = requested.has_window(request.runs)
        async with _as_status(context):
            asked, now_ns = await self._delivered(request.runs)
            # A window of devices has no runs, and is one bundle.
            for one in [[run_id] for run_id in asked.runs] or [[]]:
                asked.runs[:] = one
                async for piece in await answers.bundle(self._workers, asked, now_ns):
                    yield runs_pb2.GetBundlesResponse(piece=piece)
                yield runs_pb2.GetBundlesResponse(last=True, windowed=windowed)

    @_unary
    async def GetStoreInfo(
        self, request: runs_pb2.GetStoreInfoRequest
    ) -> runs_pb2.GetStoreInfoResponse:
        result = await self._quick.call(answers.store_json, self._quick.location)
        return runs_pb2.GetStoreInfoResponse(store_json=result)

    @_unary
    async def Preflight(self, request: runs_pb2.PreflightRequest) -> runs_pb2.PreflightResponse:
        now_ns = self._line.now_ns()
        if not (request.devices and 0 < request.duration_s < 1e9 and 0 <= request.wait_s < 1e9):
            raise InputError("a preflight needs devices, a duration, and a wait of zero or more")
        system = self._system.overlaid(system_from_json(request.system_json))
        self._flush(await self._call(membership, tuple(request.devices), system))
        # A window like any other. Its recording brings the readings before it along.
        last = runs_pb2.GetReportRequest(devices=request.devices, last_s=1, wait_s=request.wait_s)
        last.system_json = request.system_json
        await self._gather(last, now_ns)
        result = await self._workers.ask(answers.preflight_json, last, now_ns, request.duration_s)
        return runs_pb2.PreflightResponse(preflight_json=result)

    @_unary
    async def Calibrate(self, request: runs_pb2.CalibrateRequest) -> runs_pb2.CalibrateResponse:
        now_ns = self._line.now_ns()
        request = await self._call(self._book.resolve_loads, request)
        runs = runs_pb2.GetReportRequest(runs=request.runs, wait_s=request.wait_s)
        await self._gather(runs, now_ns)
        result = await self._workers.ask(answers.calibration_json, request, now_ns)
        return runs_pb2.CalibrateResponse(calibration_json=result)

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

    async def _edge(
        self,
        action: Callable[[Any, int], runs_pb2.RunInfo],
        request: runs_pb2.StopRunRequest | runs_pb2.MarkRunRequest,
        *,
        flush: bool = True,
    ) -> runs_pb2.RunInfo:
        """Mark this moment. The run's agents read first, as a replicated write takes a while."""
        now_ns = self._line.now_ns()
        if flush:
            self._flush(await self._call(self._book.participants, request.run))
        return await self._call(action, request, now_ns)

    def _members(self, opened: marks_pb2.RunOpened) -> list[str]:
        check_mark(marks_pb2.Mark(run_id="any", opened=opened))
        system = self._system.overlaid(system_from_json(opened.system_json))
        return list(membership(tuple(opened.devices), system))
