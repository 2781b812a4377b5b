"""The collector's live state, worked out in another process and only when someone asks."""

import asyncio
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from joulemesh_collector.model.live import AgentState, Live
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.clocks.timebase import Line, LineTime
from joulemesh_collector.pipeline.live import dismissals
from joulemesh_collector.service.grpc.ingest import IngestService
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location, open_store
from joulemesh_proto.errors import InputError, JoulemeshError, cause
from joulemesh_proto.exposition import Page
from joulemesh_proto.v1 import live_pb2, live_pb2_grpc

if TYPE_CHECKING:
    from joulemesh_collector.pipeline.live.watch import Watch

log = logging.getLogger(__name__)

_REUSED_S = 1.0
_WAIT_S = 5.0
"""Half of Prometheus's usual timeout. A look that takes longer serves the next scrape."""
_GLANCE_S = 1.0
"""How long a watcher waits for a newer state, while the last is under `_FRESH_S` old."""
_FRESH_S = 10.0
_WATCHED_S = 60.0
_SMALL_STREAMS = 32
"""Up to this many agents are asked to deliver before a watcher's look."""
_DELIVERY_S = 0.4
_STALE_S = 120.0
_STORE_ANSWERS_S = 2.0
_UNREADY_S = 30.0
"""After a failed write. Not until one succeeds: a collector that is not ready is sent none."""

_watch: "Watch | None" = None
"""In the monitor's process."""


class _Look(NamedTuple):
    began_s: float
    ended_s: float
    state_json: bytes
    metrics: bytes


class _Agents(msgspec.Struct):
    """The part of a `ClusterState`."""

    agents: list[AgentState]


class Monitor(live_pb2_grpc.LiveServiceServicer):
    def __init__(
        self,
        system: System,
        mirror_cursor: Path | None,
        line: Line,
        thread: StoreThread,
        ingest: IngestService,
    ) -> None:
        self.address = ""
        """The collector's, once it is bound."""
        self._setting = thread.location, system, mirror_cursor
        self._line, self._thread, self._ingest = line, thread, ingest
        self._watched_until_s = self._rest_until_s = 0.0
        self._workers = Workers(thread.location, nice=True)
        self._last: _Look | None = None
        self._looking: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[bool] | None = None
        self._errors: list[str] = []

    def close(self) -> None:
        for task in filter(None, (self._looking, self._probing)):
            task.cancel()
        self._workers.close()

    async def live_json(self) -> bytes:
        """A `Live`. However many watch, one look is under way, and a rest as long follows it."""
        now_s = time.monotonic()
        self._watched_until_s = now_s + _WATCHED_S
        if now_s >= self._rest_until_s:
            fresh = self._last is not None and now_s - self._last.ended_s < _FRESH_S
            await self._await_look(_GLANCE_S if fresh else _WAIT_S, hurry=True)
        look = self._usable()
        state: Any = msgspec.Raw(look.state_json) if look else None
        age_s = time.monotonic() - look.began_s if look else None
        problem = "; ".join(self._errors) if self._errors and not look else None
        live = Live(age_s=age_s, cluster=state, problem=problem, collector=self.address)
        return msgspec.json.encode(live)

    async def dismiss(self, names: list[str]) -> None:
        """Leave agents that are down out of the state, until they deliver again."""
        if (look := await self._recent()) is None:
            raise JoulemeshError("the collector is still working its state out; try again")
        agents = msgspec.json.decode(look.state_json, type=_Agents).agents
        states = {agent.name: agent.state for agent in agents}
        for name in names:
            if name not in states:
                raise InputError(f"no agent called {name!r} is shown; `joulemesh top` lists them")
            if states[name] == "live":
                raise InputError(f"the agent {name!r} is live; stop it before you dismiss it")
        await self._thread.call(dismissals.dismiss, self._thread.store, names)
        self._rest_until_s = 0.0

    async def GetLive(
        self, request: live_pb2.GetLiveRequest, _: object
    ) -> live_pb2.GetLiveResponse:
        return live_pb2.GetLiveResponse(live_json=await self.live_json())

    async def metrics(self) -> bytes:
        look, page = await self._recent(), Page()
        streams, failures = len(self._ingest.sessions), self._ingest.writer.failures
        page.gauge("collector_streams", "Streams that are open to this collector.", streams)
        page.counter("collector_failed_writes_total", "Commits that the store refused.", failures)
        page.gauge(
            "collector_state_ok",
            "1 if the cluster's metrics are on this page, and none failed to be worked out.",
            look is not None and not self._errors,
        )
        if look:
            age_s, took_s = time.monotonic() - look.began_s, look.ended_s - look.began_s
            page.gauge("collector_state_age_seconds", "How old the cluster's metrics are.", age_s)
            page.gauge("collector_state_work_seconds", "How long they took to work out.", took_s)
        return page.encode() + (look.metrics if look else b"")

    async def unready(self) -> str | None:
        """Why it should be sent no work, in words that anyone may see."""
        if time.monotonic() - self._ingest.writer.failed_s < _UNREADY_S:
            return "a write to the store failed"
        # One at a time, as anyone may ask, and a store that hangs would gather them.
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._store_answers())
        done, _ = await asyncio.wait([self._probing], timeout=_STORE_ANSWERS_S)
        return None if done and done.pop().result() else "the store does not answer"

    async def _store_answers(self) -> bool:
        try:
            await self._thread.call(self._thread.store.run_ids, 1)
        except JoulemeshError:
            return False
        return True

    async def _recent(self) -> _Look | None:
        if self._last is None or time.monotonic() - self._last.ended_s >= _REUSED_S:
            await self._await_look(_WAIT_S, hurry=False)
        return self._usable()

    async def _await_look(self, limit_s: float, *, hurry: bool) -> None:
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._look(hurry))
        await asyncio.wait([self._looking], timeout=limit_s)

    def _usable(self) -> _Look | None:
        if (last := self._last) is None:
            return None
        # The next look takes about as long as that one did.
        stale_s = last.ended_s + _STALE_S + (last.ended_s - last.began_s)
        return last if time.monotonic() < stale_s else None

    async def _look(self, hurry: bool) -> None:
        if hurry and 0 < len(self._ingest.sessions) <= _SMALL_STREAMS:
            self._ingest.hurry()
            await asyncio.sleep(_DELIVERY_S)
        began_s = time.monotonic()
        try:
            state, page, errors = await self._workers.call(
                _look, *self._setting, self._line.now_ns(), began_s < self._watched_until_s
            )
        except Exception as error:
            self._last = None
            errors = [cause(error)]
        else:
            self._last = _Look(began_s, time.monotonic(), state, page)
        ended_s = time.monotonic()
        self._rest_until_s = ended_s + max(_REUSED_S, min(ended_s - began_s, _STALE_S))
        for message in errors:
            if message not in self._errors:
                log.error("live state: %s", message)
        self._errors = errors


def _look(
    location: Location, system: System, mirror_cursor: Path | None, now_ns: LineTime, history: bool
) -> tuple[bytes, bytes, list[str]]:
    """Bytes, so that the ingest process has nothing to build or to render."""
    from joulemesh_collector.pipeline.live.watch import Watch
    from joulemesh_collector.render.metrics import metrics

    global _watch
    if _watch is None:
        _watch = Watch(open_store(location), system, now_ns, mirror_cursor)
    state = _watch.look(now_ns, history=history)
    return msgspec.json.encode(state), metrics(state), state.errors
