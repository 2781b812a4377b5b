"""Puts the cluster's state together, and remembers how far it has counted."""

from pathlib import Path

from joulemesh_collector.model.live import ClusterState
from joulemesh_collector.model.membership import Tree
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.clocks.timebase import LineTime
from joulemesh_collector.pipeline.live.agents import Agents
from joulemesh_collector.pipeline.live.devices import Devices
from joulemesh_collector.pipeline.live.history import STEP_S
from joulemesh_collector.pipeline.live.runs import Runs
from joulemesh_collector.pipeline.live.terms import Query
from joulemesh_collector.pipeline.live.total import total
from joulemesh_collector.pipeline.mirror.cursor import CursorFile
from joulemesh_collector.pipeline.mirror.pages import oldest_unsent_ns
from joulemesh_collector.pipeline.storage.outlook import outlook
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import JoulemeshError


class Watch:
    """It writes nothing. After a look that failed, the next goes on where that one stopped."""

    def __init__(
        self, store: Store, system: System, now_ns: LineTime, mirror_cursor: Path | None = None
    ) -> None:
        self._store, self._mirror_cursor = store, mirror_cursor
        # Its times are seconds since then, on the grid of the history's steps.
        self._zero_ns = now_ns // (STEP_S * 10**9) * STEP_S * 10**9
        self._agents = Agents(store, self._zero_ns)
        self._tree = Tree(system)
        self._devices = Devices(self._agents, self._tree)
        self._runs = Runs(self._agents, (now_ns - self._zero_ns) / 1e9)

    def look(self, now_ns: LineTime, *, history: bool = False) -> ClusterState:
        placer, errors = Placer(self._store, now_ns=now_ns), list[str]()
        query = Query(self._store, placer, self._zero_ns)
        now_s = query.seconds(now_ns)
        agents, fronts = self._agents.look(placer, now_s)
        power, energy = self._devices.advance(query, fronts, now_s)
        ahead = outlook(self._store)
        return ClusterState(
            unix_s=placer.wall.to_wall(now_ns) / 1e9,
            total=total(power, agents, self._tree, fronts),
            history=self._devices.history(query, now_s) if history else None,
            power=power,
            energy=energy,
            agents=agents,
            runs=self._runs.advance(query, fronts, now_ns, errors),
            store_bytes=ahead.room.used_bytes,
            store_free_bytes=ahead.room.free_bytes,
            store_reserve_bytes=ahead.reserve_bytes,
            store_growth_bytes_per_day=ahead.growth_bytes_per_day,
            store_days_left=ahead.days_left,
            store_thinned=bool(ahead.thinned_ns),
            mirror_behind_s=self._mirror_behind_s(now_ns, errors),
            errors=errors,
        )

    def _mirror_behind_s(self, now_ns: int, errors: list[str]) -> float | None:
        if self._mirror_cursor is None:
            return None
        try:
            sent = CursorFile(self._mirror_cursor).cursor.sent
        except JoulemeshError as error:
            errors.append(str(error))
            return None
        oldest_ns = oldest_unsent_ns(self._store, sent)
        return 0.0 if oldest_ns is None else max(0.0, (now_ns - oldest_ns) / 1e9)
