"""Runs in a store that is opened here, which collectors may be writing to as well."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from joulemesh_collector.model.calibration import Comparison
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.model.usage import Usage
from joulemesh_collector.pipeline.clocks.epochs import at_wall_time
from joulemesh_collector.pipeline.clocks.timebase import Line, LineTime
from joulemesh_collector.pipeline.query import requested, results, stored
from joulemesh_collector.pipeline.runs import selection
from joulemesh_collector.pipeline.runs.importing import ImportBacklog
from joulemesh_collector.pipeline.runs.run_registry import Change, RunBook
from joulemesh_collector.pipeline.storage.sink import StoreSink
from joulemesh_collector.pipeline.usage import query as usage
from joulemesh_collector.store import Location, open_store
from joulemesh_collector.store.interface import Store, StoreError
from joulemesh_collector.store.ownership import is_served
from joulemesh_proto.v1 import runs_pb2

_POLL_S = 0.2


class _Onlooker(Line):
    """Tells the time on the line of the store's own collectors, and writes nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def now_ns(self) -> LineTime:
        return at_wall_time(self._store, time.time_ns(), 0)


class LocalBackend:
    def __init__(self, location: Location, store: Store | None = None) -> None:
        """A `store` stands in for the one there."""
        self._location = location
        self._store = store or open_store(location, create=False)

    @cached_property
    def _line(self) -> Line:
        return Line(self._store)

    @cached_property
    def _reading_line(self) -> Line:
        """Reading needs no room in the store, and adds no clock to those of a cluster's collectors."""
        with suppress(StoreError):
            if not self._store.shared:
                return self._line
        return _Onlooker(self._store)

    @cached_property
    def _book(self) -> RunBook:
        return RunBook(self._store, self._reading_line)

    def change(self, request: Change) -> runs_pb2.RunInfo:
        line = self._reading_line if isinstance(request, runs_pb2.EditRunRequest) else self._line
        return RunBook(self._store, line).change(request, line.now_ns())

    def node_clock(self, request: runs_pb2.GetNodeClockRequest) -> runs_pb2.GetNodeClockResponse:
        return RunBook(self._store, self._line).node_clock(request)

    def runs(self, request: runs_pb2.ListRunsRequest) -> list[runs_pb2.RunInfo]:
        runs = selection.page(self._store, self._book, request)
        now_ns = self._reading_line.now_ns()
        runs = results.with_totals(self._store, runs, now_ns) if request.energy else runs
        return selection.ranked(runs, request)

    def report(self, request: runs_pb2.GetReportRequest) -> Report:
        return results.report(self._store, *self._delivered(request))

    def usage(self, request: runs_pb2.GetUsageRequest) -> Usage:
        store, now_ns = self._store, self._reading_line.now_ns()
        request = usage.resolve(store, self._book, request)
        if last := usage.last_moment(store, request, now_ns):
            self._delivered(last)
        return usage.usage(store, request, now_ns)

    def recordings(self, request: runs_pb2.GetReportRequest) -> Iterator[Streamed]:
        """Each can be read until the next is asked for."""
        return stored.recordings(self._store, *self._delivered(request))

    def calibrate(self, request: runs_pb2.CalibrateRequest) -> Comparison:
        from joulemesh_collector.pipeline.runs import calibration

        loads = runs_pb2.GetReportRequest(runs=request.runs, wait_s=request.wait_s)
        return calibration.of_runs(self._store, request, *self._delivered(loads))

    def deliver(self, backlog: ImportBacklog) -> None:
        sink = StoreSink(self._store, backlog.origin)
        for layout in backlog.layouts:
            sink.add_layout(layout)
        for batch in backlog.batches(0):
            sink.append(batch)
            if sink.trouble:
                raise sink.trouble

    def close(self) -> None:
        self._store.close()

    def _delivered(
        self, request: runs_pb2.GetReportRequest
    ) -> tuple[runs_pb2.GetReportRequest, int]:
        """The request resolved, and when it came, once its devices have delivered."""
        store, line = self._store, self._reading_line
        request, now_ns = requested.resolve(store, self._book, request), line.now_ns()
        served = not isinstance(self._location, Path) or is_served(self._location)
        deadline = time.monotonic() + (request.wait_s if served else 0)
        while time.monotonic() < deadline and results.awaited_devices(store, request, now_ns):
            time.sleep(_POLL_S)
        return request, now_ns
