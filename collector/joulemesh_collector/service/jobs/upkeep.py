"""The collector's background care of its store, done in another process."""

import asyncio
import logging
import random
import time
from contextlib import closing

from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store.interface import Store, Stretch
from joulemesh_proto.errors import JoulemeshError

log = logging.getLogger(__name__)

_ROUNDS_PER_RETRY = 12
_REBUILDING_SHARE = 0.2
"""Of the time between two rounds."""
_CHECK_AGAIN_S = 86400.0


async def keep_up(config: CollectorConfig, thread: StoreThread) -> None:
    """Compacts, and between two compactions checks some rollups: all after the start, then daily.

    Runs until it is cancelled. The process is started only when there is work for it.
    """
    unchecked: list[Stretch] = []
    rebuilt, due_s, slice_s = 0, 0.0, _REBUILDING_SHARE * config.upkeep_s
    with closing(Workers(thread.location)) as workers:
        while True:
            await asyncio.sleep(config.upkeep_s)
            try:
                while await thread.call(thread.store.compactable, config.chunk_ticks):
                    if not await workers.ask(_compact, config.chunk_ticks):
                        break
            except JoulemeshError as error:
                log.error("compaction: %s", error)
            if time.monotonic() < due_s:
                continue
            try:
                unchecked = unchecked or Stretch.of_each(
                    await thread.call(thread.store.all_streams)
                )
                if unchecked:
                    made, unchecked = await workers.ask(_rebuild, unchecked, slice_s)
                    rebuilt += made
            except JoulemeshError as error:
                log.error("rebuilding rollups: %s", error)
                # So that one stream, or one shard, does not keep the others waiting.
                random.shuffle(unchecked)
                due_s = time.monotonic() + _ROUNDS_PER_RETRY * config.upkeep_s
                continue
            if not unchecked:
                if rebuilt:
                    log.info("rebuilt %d rollups from their readings", rebuilt)
                rebuilt, due_s = 0, time.monotonic() + _CHECK_AGAIN_S


def _rebuild(store: Store, stretches: list[Stretch], seconds: float) -> tuple[int, list[Stretch]]:
    from joulemesh_collector.pipeline.storage.rebuilding import rebuild

    return rebuild(store, stretches, seconds)


def _compact(store: Store, ticks: int) -> int:
    from joulemesh_collector.pipeline.storage.compaction import compact

    return compact(store, ticks)
