"""The HTTP operations on runs: finding and marking them, their reports, and usage."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from joulemesh_collector.model import periods, zones
from joulemesh_collector.model.comparison import SideBySide
from joulemesh_collector.model.live import RunTable
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.usage import Usage
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.runs import selection
from joulemesh_collector.pipeline.runs.grouping import MOST_COMPARED, groups
from joulemesh_collector.pipeline.runs.run_registry import Change, RunBook, UnknownRunError
from joulemesh_collector.pipeline.runs.search import Search
from joulemesh_collector.render.runs import runs_json
from joulemesh_collector.service.auth import local_users
from joulemesh_collector.service.grpc.runs import RunService
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.http import documents, shapes
from joulemesh_collector.service.http.operations import ATTACHMENT, Operation
from joulemesh_collector.service.http.run_table import RunTables
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1 import marks_pb2, runs_pb2

_BUNDLE = "application/octet-stream"


class RunRoutes:
    """It finds runs and renders documents where neither holds up a run's edge."""

    def __init__(
        self, runs: RunService, users: local_users.LocalUsers | None, location: Location, line: Line
    ) -> None:
        self._runs, self._users, self._workers = runs, users, Workers(location)
        self._thread = thread = StoreThread(location, "browsing")
        self._book = RunBook(thread.store, line)
        self._search = Search(thread.store, self._book)
        self._tables = RunTables(thread, line, self._search)

    def close(self) -> None:
        self._tables.close()
        self._workers.close()
        self._thread.close()

    @Operation("/api/v1/runs", "Find runs", shapes.RunList)
    async def search(self, query: shapes.ListQuery) -> bytes:
        asked = runs_pb2.ListRunsRequest(
            limit=query.limit, selection=_selection(query), by_energy=query.sort == "energy"
        )
        found = await self._find(query.q, asked)
        return runs_json(selection.ranked(await self._runs.with_totals(found), asked))

    @Operation("/api/v1/live/runs", "Runs with their reports' headlines, sorted", RunTable)
    async def table(self, query: shapes.TableQuery) -> RunTable:
        asked = _selection(query)
        asked.required = True
        return await self._tables.table(query, asked)

    @Operation("/api/v1/compare", "The runs that are selected, side by side", SideBySide)
    async def compare(self, query: shapes.CompareQuery) -> bytes:
        found = await self._select(query, limit=MOST_COMPARED + 1)
        reports = {
            label: await self._runs.report_json(
                runs_pb2.GetReportRequest(runs=ids, wait_s=query.wait_s)
            )
            for label, ids in groups(found, query.by, query.run).items()
        }
        recorded = [run.id for run in found if not run.imported]
        return await self._workers.call(documents.comparison, reports, recorded, query)

    @Operation("/api/v1/runs", "Start a run", shapes.RunList, "mark", 201)
    async def start(self, request: Request, body: shapes.StartRun) -> bytes:
        # A large node set takes a second, which the agents' pings should not wait for.
        devices = await asyncio.to_thread(nodeset.expand, body.nodes)
        opened = marks_pb2.RunOpened(
            name=body.name,
            devices=devices,
            gpus=body.gpus,
            labels=body.labels,
            system_json=body.system.to_json(),
        )
        return await self._change(request, runs_pb2.StartRunRequest(run=opened, work=body.work))

    @Operation("/api/v1/runs/{run}/stop", "Stop a run", shapes.RunList, "mark")
    async def stop(self, request: Request, run: str, body: shapes.StopRun) -> bytes:
        return await self._change(request, runs_pb2.StopRunRequest(run=run, work=body.work))

    @Operation("/api/v1/runs/{run}/edit", "Change a run's name or labels", shapes.RunList, "mark")
    async def edit(self, request: Request, run: str, body: shapes.EditRun) -> bytes:
        asked = runs_pb2.EditRunRequest(run=run, **msgspec.structs.asdict(body))
        return await self._change(request, asked)

    @Operation("/api/v1/runs/report", "The report of the runs that are selected", Report)
    async def selected(self, query: shapes.SetQuery) -> bytes:
        ids = runs_pb2.GetReportRequest(runs=[run.id for run in await self._select(query)])
        return await self._report(ids, shapes.ReportQuery(query.wait_s, format=query.format))

    @Operation("/api/v1/runs/{run}/report", "A run's report", Report)
    async def report(self, run: str, query: shapes.ReportQuery) -> bytes:
        return await self._report(runs_pb2.GetReportRequest(runs=[run]), query)

    @Operation("/api/v1/runs/{run}/bundle", "A run with all its readings", _BUNDLE)
    async def bundle(self, run: str, query: shapes.BundleQuery) -> Response:
        asked = runs_pb2.GetReportRequest(runs=[run], wait_s=query.wait_s)
        return StreamingResponse(await self._runs.bundle(asked), 200, ATTACHMENT, _BUNDLE)

    @Operation("/api/v1/report", "The report of any window. It stores no run", Report)
    async def window(self, query: shapes.WindowQuery) -> bytes:
        if not (query.start or query.nodes):
            raise InputError("the window needs a start, or nodes and last_s")
        devices = await asyncio.to_thread(nodeset.expand, query.nodes) if query.nodes else ()
        return await self._report(runs_pb2.GetReportRequest(devices=devices), query)

    @Operation("/api/v1/usage", "Who used the energy of a window", Usage)
    async def usage(self, query: shapes.UsageQuery) -> bytes:
        zone = zones.named(query.timezone, "timezone")
        if query.start and not query.month:
            window = _unix_ns(query.start), _unix_ns(query.end) if query.end else time.time_ns()
        elif query.month and not (query.start or query.end):
            window = periods.month_ns(query.month, zone)
        else:
            raise InputError("the window needs either a month, or a start and perhaps an end")
        usage_json = await self._runs.usage_json(
            runs_pb2.GetUsageRequest(
                edges_ns=await asyncio.to_thread(periods.edges_ns, *window, query.every, zone),
                by=[key.strip() for keys in query.by for key in keys.split(",")],
                selection=_selection(query),
                spread=query.spread,
                wait_s=query.wait_s,
            )
        )
        if query.format == "json":
            return usage_json
        return await self._workers.call(documents.usage, usage_json, query)

    async def _find(self, words: str, asked: runs_pb2.ListRunsRequest) -> list[runs_pb2.RunInfo]:
        runs = self._search.runs(words, asked.selection)
        return await self._thread.call(selection.infos, self._book, runs, asked)

    async def _select(self, query: shapes.SetQuery, limit: int = 0) -> list[runs_pb2.RunInfo]:
        """The oldest first."""
        if not (query.run or query.where or query.since or query.until):
            raise InputError("select the runs with run, where, since or until")
        asked = runs_pb2.ListRunsRequest(selection=_selection(query), limit=limit)
        asked.selection.repeats, asked.selection.required = 1, True
        if not (found := await self._find("", asked)):
            raise UnknownRunError("no run fits that selection")
        return found[::-1]

    async def _report(self, asked: runs_pb2.GetReportRequest, query: shapes.ReportQuery) -> bytes:
        asked.MergeFrom(
            runs_pb2.GetReportRequest(
                wait_s=query.wait_s,
                start_ns=_unix_ns(query.start) if query.start else None,
                end_ns=_unix_ns(query.end) if query.end else None,
                last_s=query.last_s,
                rules=filter(None, query.rules.split(",")),
                timeline=query.format == "html",
            )
        )
        report_json = await self._runs.report_json(asked)
        if query.format == "json":
            return report_json
        return await self._workers.call(documents.report, report_json, query.format)

    async def _change(self, request: Request, asked: Change) -> bytes:
        if self._users:
            await self._users.admit(local_users.http_caller(request.scope), asked)
        return runs_json([await self._runs.change(asked)])


def _unix_ns(moment: datetime) -> int:
    if not 1971 <= moment.year <= 2100:
        raise InputError(f"{moment.isoformat()} is not between 1971 and 2100")
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000


def _selection(query: shapes.SelectionQuery) -> runs_pb2.RunSelection:
    return runs_pb2.RunSelection(
        runs=query.run,
        where=query.where,
        since_ns=_unix_ns(query.since) if query.since else None,
        until_ns=_unix_ns(query.until) if query.until else None,
    )
