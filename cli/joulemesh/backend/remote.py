"""Runs kept by a collector, or by any of several on one store, over gRPC."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar, cast

import grpc
import msgspec

from joulemesh_collector.model.calibration import Comparison
from joulemesh_collector.model.live import Live
from joulemesh_collector.model.preflight import Preflight
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.usage import Usage
from joulemesh_proto import collectors, transport
from joulemesh_proto.clock import Clock
from joulemesh_proto.credentials import NO_CREDENTIALS, Credentials, Secrets
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import live_pb2, live_pb2_grpc, runs_pb2, runs_pb2_grpc

if TYPE_CHECKING:
    from joulemesh_collector.model.streamed import Streamed
    from joulemesh_collector.pipeline.runs.importing import ImportBacklog
    from joulemesh_collector.pipeline.runs.run_registry import Change

T = TypeVar("T")

_HEALTH_S = 10.0
_CALL_S = 60.0
"""Of a collector that has just answered. Its store may be passing over a dead replica."""
_REPORT_S = 3600.0
_USAGE_S = 24 * 3600.0
_HEAD_START_S = 0.25
"""A collector that hangs delays a run's edge by this much."""


class _CollectorError(JoulemeshError):
    """The fault is of one collector, and another may do better."""


def _check_window(request: runs_pb2.GetReportRequest, windowed: bool) -> None:
    if not windowed and (request.devices or request.start_ns or request.end_ns):
        raise JoulemeshError(
            "the collector is too old to report on a window; upgrade it, or use `joulemesh runs add`"
        )


class _Collector:
    def __init__(self, address: str, secrets: Secrets) -> None:
        self.address = address
        self.channel = transport.connect(address, secrets)
        self.runs = runs_pb2_grpc.RunServiceStub(self.channel)
        self.live = live_pb2_grpc.LiveServiceStub(self.channel)
        self._secrets = secrets

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            cause = transport.explain(error, self.address, self._secrets)
            if transport.refused(error):
                raise JoulemeshError(
                    f"the collector at {self.address} refused: {cause}; check --credentials"
                ) from None
            if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT):
                raise InputError(cause) from None
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise _CollectorError(
                    f"cannot reach the collector at {self.address}: {cause}"
                ) from None
            raise _CollectorError(f"the collector at {self.address} failed: {cause}") from None


class RemoteBackend:
    def __init__(self, addresses: str, credentials: Credentials = NO_CREDENTIALS) -> None:
        secrets = credentials.read()
        self._collectors = [_Collector(each, secrets) for each in collectors.split(addresses)]
        random.shuffle(self._collectors)

    def change(self, request: "Change") -> runs_pb2.RunInfo:
        if isinstance(request, runs_pb2.StopRunRequest):
            return self.stop(request)
        method = request.DESCRIPTOR.name.removesuffix("Request")
        limit_s = _REPORT_S if method == "DeleteRun" else _CALL_S
        response = self._once(lambda to: getattr(to.runs, method)(request, timeout=limit_s))
        return cast(runs_pb2.RunInfo, response.run)

    def stop(
        self, request: runs_pb2.StopRunRequest, ended_ns: int | None = None
    ) -> runs_pb2.RunInfo:
        """With `ended_ns`, on this machine's clock, waiting for a collector stretches no run."""

        def call(to: _Collector) -> runs_pb2.StopRunResponse:
            request.ago_ns = 0 if ended_ns is None else Clock().now_ns() - ended_ns
            return to.runs.StopRun(request, timeout=_CALL_S)

        # A run that is closed twice is closed, but its work would be added twice.
        return (self._once if request.work else self._any)(call).run

    def add_marks(self, request: runs_pb2.AddMarksRequest) -> runs_pb2.AddMarksResponse:
        return self._any(lambda to: to.runs.AddMarks(request, timeout=_HEALTH_S))

    def line_offset(self) -> tuple[int, int, int]:
        """A collector's epoch, its line less this machine's clock, and the bound of that."""
        clock = Clock()

        def exchange(to: _Collector) -> tuple[int, int, int]:
            sent_ns = clock.now_ns()
            answer = to.runs.AddMarks(runs_pb2.AddMarksRequest(), timeout=_HEALTH_S)
            half_ns = (clock.now_ns() - sent_ns) // 2
            return answer.epoch, answer.now_ns - sent_ns - half_ns, half_ns

        return self._any(lambda to: min((exchange(to) for _ in range(4)), key=lambda x: x[2]))

    def node_clock(self, request: runs_pb2.GetNodeClockRequest) -> runs_pb2.GetNodeClockResponse:
        return self._any(lambda to: to.runs.GetNodeClock(request, timeout=_CALL_S))

    def runs(self, request: runs_pb2.ListRunsRequest) -> list[runs_pb2.RunInfo]:
        limit_s = _CALL_S if request.limit else _REPORT_S
        response = self._any(lambda to: to.runs.ListRuns(request, timeout=limit_s))
        if not response.selected and (request.selection.ByteSize() or request.by_energy):
            raise JoulemeshError("the collector is too old to select or sort runs; upgrade it")
        return list(response.runs)

    def report(self, request: runs_pb2.GetReportRequest) -> Report:
        limit_s = request.wait_s + _REPORT_S
        response = self._any(lambda to: to.runs.GetReport(request, timeout=limit_s))
        _check_window(request, response.windowed)
        return Report.from_json(response.report_json)

    def usage(self, request: runs_pb2.GetUsageRequest) -> Usage:
        response = self._any(lambda to: to.runs.GetUsage(request, timeout=_USAGE_S))
        return msgspec.json.decode(response.usage_json, type=Usage)

    def recordings(self, request: runs_pb2.GetReportRequest) -> Iterator["Streamed"]:
        from joulemesh_collector.formats import bundle

        asked = runs_pb2.GetBundlesRequest(runs=request)
        limit_s = request.wait_s + _REPORT_S * max(1, len(request.runs))
        chosen = self._answering(self._collectors)
        with chosen.explained(), tempfile.TemporaryFile() as file:
            for response in chosen.runs.GetBundles(asked, timeout=limit_s):
                file.write(response.piece)
                if response.last:
                    _check_window(request, response.windowed)
                    yield bundle.streamed(file, f"what {chosen.address} sent")
                    file.truncate(file.seek(0))

    def store_info(self) -> dict[str, object]:
        request = runs_pb2.GetStoreInfoRequest()
        response = self._any(lambda to: to.runs.GetStoreInfo(request, timeout=_CALL_S))
        return msgspec.json.decode(response.store_json, type=dict[str, object])

    def preflight(self, request: runs_pb2.PreflightRequest) -> Preflight:
        limit_s = request.wait_s + _REPORT_S
        response = self._any(lambda to: to.runs.Preflight(request, timeout=limit_s))
        return msgspec.json.decode(response.preflight_json, type=Preflight)

    def calibrate(self, request: runs_pb2.CalibrateRequest) -> Comparison:
        limit_s = request.wait_s + _REPORT_S
        response = self._any(lambda to: to.runs.Calibrate(request, timeout=limit_s))
        return msgspec.json.decode(response.calibration_json, type=Comparison)

    def live(self) -> Live:
        response = self._any(lambda to: to.live.GetLive(live_pb2.GetLiveRequest(), timeout=_CALL_S))
        return msgspec.json.decode(response.live_json, type=Live)

    def deliver(self, backlog: "ImportBacklog") -> None:
        from joulemesh_agent.link import Link

        def send(to: _Collector) -> None:
            link = Link(backlog)
            link.run(to.channel)
            if not link.done:
                raise _CollectorError(
                    f"the collector at {to.address} ended the import early; repeat it"
                )

        self._any(send)

    def close(self) -> None:
        for each in self._collectors:
            each.channel.close()

    def _once(self, call: Callable[[_Collector], T]) -> T:
        """For a mark: one that got no answer may be stored, and sent again it would count twice."""
        chosen = self._answering(self._collectors)
        try:
            with chosen.explained():
                return call(chosen)
        except _CollectorError as error:
            self._collectors.sort(key=lambda each: each is chosen)
            raise JoulemeshError(
                f"{error}; it may have stored this first, so see `joulemesh runs list` before you"
                " repeat it"
            ) from None

    def _any(self, call: Callable[[_Collector], T]) -> T:
        """For what can be repeated."""
        untried, faults = list(self._collectors), []
        while untried:
            try:
                chosen = self._answering(untried)
            except _CollectorError as error:
                faults.append(str(error))
                break
            untried.remove(chosen)
            try:
                with chosen.explained():
                    return call(chosen)
            except _CollectorError as error:
                faults.append(str(error))
        raise JoulemeshError("; ".join(faults))

    def _answering(self, among: list[_Collector]) -> _Collector:
        """The first to say that it serves. It is asked first from now on."""
        answers: SimpleQueue[tuple[_Collector, grpc.Future[bytes]]] = SimpleQueue()
        faults: list[str] = []
        unasked, asked = list(among), []  # gRPC cancels a call that nothing refers to.
        while len(faults) < len(among):
            if unasked:
                each = unasked.pop(0)
                asked.append(collectors.ask_health(each.channel, _HEALTH_S))
                asked[-1].add_done_callback(lambda done, of=each: answers.put((of, done)))  # type: ignore[misc]
            with suppress(Empty):
                chosen, answer = answers.get(timeout=_HEAD_START_S if unasked else None)
                try:
                    with chosen.explained():
                        if answer.result() == collectors.SERVING:
                            self._collectors.sort(key=lambda other: other is not chosen)
                            return chosen
                    faults.append(f"the collector at {chosen.address} is stopping")
                except JoulemeshError as error:
                    faults.append(str(error))
        raise _CollectorError("; ".join(faults))
