"""Watches the store's size, and has another process make room when that is due."""

import asyncio
import logging
import time
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.storage.outlook import Limits, note_size
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.mirroring import days_to_keep
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import JoulemeshError

log = logging.getLogger(__name__)

_ROUNDS_PER_LOOK = 12
_REST_PER_WORK = 10
"""A pass places every kept run anew, so one that finds nothing to do is followed by a long rest."""
_PASS_S = 600.0
_WARN_AGAIN_S = 3600.0


async def retain(config: CollectorConfig, thread: StoreThread, line: Line) -> None:
    """Runs until it is cancelled."""
    limits = Limits(
        config.retain_days, config.retain_gb, config.retain_open_days, config.reserve_gb
    )
    note, due_s, quiet_until_s = partial(note_size, thread.store, limits), 0.0, 0.0
    await asyncio.sleep(config.upkeep_s)
    with closing(Workers(thread.location)) as workers:
        while True:
            try:
                short, began_s = await thread.call(note, line.now_ns()), time.monotonic()
                if (short or limits.days) and began_s >= due_s:
                    done, warning = await workers.ask(_prune, limits, config, thread.location)
                    await thread.call(partial(note, counts=not done), line.now_ns())
                    if done:
                        log.info("retention: %s", done)
                    else:
                        due_s = began_s + _REST_PER_WORK * (time.monotonic() - began_s)
                    if warning and began_s >= quiet_until_s:
                        log.warning("%s", warning)
                        quiet_until_s = began_s + _WARN_AGAIN_S
            except JoulemeshError as error:
                log.error("retention: %s", error)
            await asyncio.sleep(_ROUNDS_PER_LOOK * config.upkeep_s)


def _prune(
    store: Store, limits: Limits, config: CollectorConfig, location: Location
) -> tuple[str, str]:
    """Returns what it did, and a warning. Either may be empty."""
    from joulemesh_collector.pipeline.storage.retention import prune

    now_ns = Line(store).now_ns()
    days = days_to_keep(store, now_ns, limits.days, config.influxdb, location)
    outcome = prune(store, now_ns, replace(limits, days=days), _PASS_S)
    done = f"thinned {outcome.thinned:,} chunks, and removed {outcome.removed:,}"
    return done * any(outcome[:2]), outcome.warning() * bool(outcome.excess_bytes)
