"""The collector's background job that turns labelled pods into runs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing
from functools import partial

from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.pods.ledger import Ledger
from joulemesh_collector.pipeline.pods.plan import PodRun
from joulemesh_collector.pipeline.pods.result import write_back
from joulemesh_collector.pipeline.pods.settings import KubernetesConfig
from joulemesh_collector.pipeline.runs.run_registry import UnknownRunError
from joulemesh_collector.remote.kubernetes_lease import Lease
from joulemesh_collector.service.grpc.runs import RunService
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.background import in_background, repeat
from joulemesh_collector.store import Location
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.kubernetes import RUN_ID_ANNOTATION
from joulemesh_proto.kubernetes.api import Api
from joulemesh_proto.kubernetes.pod import Pod
from joulemesh_proto.kubernetes.watch import PodWatch
from joulemesh_proto.v1.runs_pb2 import GetReportRequest

log = logging.getLogger(__name__)

_ROUND_S = 0.5
_AWAIT_READINGS_S = 20.0
_TRY_AGAIN_S = 60.0

Flush = Callable[[Iterable[str]], None]


def connect(config: KubernetesConfig, *, peers: bool) -> Api:
    """Checks the settings, and calls nobody yet."""
    try:
        if peers and not config.lease:
            raise InputError('with `peers`, give lease = "NAMESPACE/NAME", or each would mark runs')
        return Api(config.api, config.token_file, config.ca_file)
    except InputError as error:
        raise InputError(f"[kubernetes]: {error}") from None


@asynccontextmanager
async def watching(
    api: Api,
    config: KubernetesConfig,
    location: Location,
    line: Line,
    runs: RunService,
    flush: Flush,
) -> AsyncIterator[None]:
    with (
        closing(StoreThread(location, "pods")) as thread,
        closing(PodWatch(api, config.namespaces)) as watch,
    ):
        job = _Job(api, config, watch, thread, line)
        again = partial(repeat, what="kubernetes", level=logging.WARNING)
        loops = [again(lambda: job.mark(flush), _ROUND_S), again(lambda: job.tell(runs), _ROUND_S)]
        if lease := job.lease:
            loops.append(again(lambda: asyncio.to_thread(lease.renew), config.lease_s / 5))
        try:
            async with in_background(*loops):
                yield
        finally:
            if lease:
                # Behind any write that is under way.
                await thread.call(lease.release)


class _Job:
    def __init__(
        self, api: Api, config: KubernetesConfig, watch: PodWatch, thread: StoreThread, line: Line
    ) -> None:
        self._api, self._config, self._watch = api, config, watch
        self._thread, self._ledger = thread, Ledger(thread.store, line, config)
        self.lease = Lease(api, config.lease, config.lease_s) if config.lease else None
        self._changes: int | None = None
        self._leading = False
        self._untold: dict[str, tuple[float, PodRun]] = {}
        """The closed runs whose result is owed, and when to try."""
        self._told: set[str] = set()

    async def mark(self, flush: Flush) -> None:
        if not self._watch.listed:
            await asyncio.to_thread(self._watch.await_list, _ROUND_S)
        if problem := self._watch.problem:
            raise JoulemeshError(problem)
        leading = self.lease is None or self.lease.held
        if leading != self._leading:
            log.info("kubernetes: %s", "marking pods' runs" if leading else "the lease is lost")
            self._leading, self._changes = leading, None
            await self._thread.call(self._ledger.reset)
        changes, planner = self._watch.changes, self._ledger.planner
        if not leading or (changes == self._changes and not planner.waiting):
            return
        steps = await self._thread.call(
            lambda: self._ledger.update(self._watch.pods(), self._api.now_s())
        )
        self._changes = changes
        flush({step.edge.node for step in steps if step.edge})
        if self._config.write_back:
            bare = self._unannotated()
            self._told &= planner.runs.keys()
            owed = [step.run for step in steps if step.edge is None]
            owed += [r for r in planner.runs.values() if r.closed and _pods_of(r, bare)]
            for run in owed:
                if run.id not in self._told:
                    self._untold.setdefault(run.id, (0.0, run))

    async def tell(self, runs: RunService) -> None:
        for due_s, run in list(self._untold.values()):
            if due_s > time.monotonic():
                continue
            self._untold[run.id] = time.monotonic() + _TRY_AGAIN_S, run
            request = GetReportRequest(runs=[run.id], wait_s=_AWAIT_READINGS_S)
            try:
                report = await runs.report_json(request)
            except UnknownRunError:
                log.info("kubernetes: the run %s was deleted before its result was written", run.id)
            else:
                pods = _pods_of(run, self._unannotated())
                await asyncio.to_thread(write_back, self._api, run, pods, report)
            del self._untold[run.id]
            self._told.add(run.id)

    def _unannotated(self) -> dict[str, Pod]:
        return {
            uid: seen.pod
            for uid, seen in self._watch.pods().items()
            if not seen.gone and RUN_ID_ANNOTATION not in seen.pod.metadata.annotations
        }


def _pods_of(run: PodRun, pods: dict[str, Pod]) -> list[Pod]:
    """One that has since been labelled with another run will get that run's result."""
    return [pods[uid] for uid, _ in run.begun if uid in pods and pods[uid].run == run.name]
