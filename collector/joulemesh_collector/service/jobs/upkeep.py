"""The collector's background care of its store, done in another process."""

import asyncio
import logging
import random
import time
from contextlib import closing

from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location
from joulemesh_collector.store.interface import Store, Stretch
from joulemesh_proto.errors import JoulemeshError

log = logging.getLogger(__name__)

_ROUNDS_PER_RETRY = 12
_REBUILDING_SHARE = 0.2
"""Of the time between two rounds."""
_CHECK_AGAIN_S = 86400.0


async def keep_up(config: CollectorConfig, location: Location, thread: StoreThread) -> None:
    """Runs until it is cancelled. The process is started only when there is work for it."""
    with closing(Workers(location)) as workers:
        rebuilding = _Rebuilding(config, workers)
        while True:
            await asyncio.sleep(config.upkeep_s)
            try:
                while await thread.call(thread.store.compactable, config.chunk_ticks):
                    if not await workers.ask(_compact, config.chunk_ticks):
                        break
            except JoulemeshError as error:
                log.error("compaction: %s", error)
            await rebuilding.go_on(thread)


class _Rebuilding:
    """Checks every rollup after the start and then daily, a little between two compactions."""

    def __init__(self, config: CollectorConfig, workers: Workers) -> None:
        self._round_s = config.upkeep_s
        self._workers = workers
        self._left: list[Stretch] = []
        self._made = 0
        self._due_s = 0.0

    async def go_on(self, thread: StoreThread) -> None:
        if time.monotonic() < self._due_s:
            return
        try:
            if not self._left:
                streams = await thread.call(thread.store.all_streams)
                self._left, self._made = Stretch.of_each(streams), 0
            if self._left:
                work = self._left, _REBUILDING_SHARE * self._round_s
                made, self._left = await self._workers.ask(_rebuild, *work)
                self._made += made
        except JoulemeshError as error:
            log.error("rebuilding rollups: %s", error)
            # So that one stream, or one shard, does not keep the others waiting.
            random.shuffle(self._left)
            self._due_s = time.monotonic() + _ROUNDS_PER_RETRY * self._round_s
            return
        if not self._left:
            if self._made:
                log.info("rebuilt %d rollups from their readings", self._made)
            self._due_s = time.monotonic() + _CHECK_AGAIN_S


def _rebuild(store: Store, stretches: list[Stretch], seconds: float) -> tuple[int, list[Stretch]]:
    from joulemesh_collector.pipeline.storage.rebuilding import rebuild

    return rebuild(store, stretches, seconds)


def _compact(store: Store, ticks: int) -> int:
    from joulemesh_collector.pipeline.storage.compaction import compact

    return compact(store, ticks)
