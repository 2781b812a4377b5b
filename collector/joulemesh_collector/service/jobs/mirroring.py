"""Keeps the InfluxDB mirror going, in a process of its own so that ingest never waits for it."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing

from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.mirror.cursor import CursorFile
from joulemesh_collector.pipeline.mirror.settings import MirrorConfig
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location, open_store
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import cause

log = logging.getLogger(__name__)

_LONGEST_RETRY_S = 60.0
_WARN_AGAIN_S = 600.0
_LEAD_S = 600

_Outcome = tuple[bool, list[str], str | None, float | None]
"""A plain tuple, so that the ingest process need not import the analysis."""
_running: Iterator[_Outcome] | None = None
"""In the mirror's process."""


def check(config: MirrorConfig, location: Location) -> None:
    """Raises for what waiting would not mend."""
    config.endpoint()
    CursorFile(config.cursor_file(location)).save()


async def keep_mirroring(config: MirrorConfig, system: System, location: Location) -> None:
    logged: dict[str, float] = {}

    def warn(message: str) -> None:
        kind, now_s = "".join(filter(str.isalpha, message))[:40], time.monotonic()
        if now_s >= logged.get(kind, 0):
            log.warning("InfluxDB mirror: %s", message)
            logged[kind] = now_s + _WARN_AGAIN_S

    retry_s = 0.0
    with closing(Workers(location, nice=True)) as workers:
        while True:
            try:
                behind, warnings, failure, asked_s = await workers.call(
                    _advance, config, system, location
                )
            except Exception as error:
                behind, warnings, failure, asked_s = True, [], cause(error), None
            for warning in warnings:
                warn(warning)
            if failure:
                warn(f"{failure}. The points wait in the store.")
                retry_s = min(2 * retry_s or min(1.0, config.interval_s), _LONGEST_RETRY_S)
            elif retry_s:
                log.info("InfluxDB mirror: sending again")
                retry_s = 0.0
            await asyncio.sleep(asked_s or retry_s or (0 if behind else config.interval_s))


def days_to_keep(
    store: Store, now_ns: int, days: float | None, config: MirrorConfig | None, location: Location
) -> float | None:
    """`retain_days`, or as many more as it takes to keep what is not yet sent."""
    if days is None or config is None:
        return days
    from joulemesh_collector.pipeline.mirror.pages import oldest_unsent_ns

    oldest_ns = oldest_unsent_ns(store, CursorFile(config.cursor_file(location)).cursor.sent)
    if oldest_ns is None:
        return days
    # The step that is open, and the readings that lead into it, lie before the cursor.
    return max(days, ((now_ns - oldest_ns) / 1e9 + config.step_s + _LEAD_S) / 86400)


def _advance(config: MirrorConfig, system: System, location: Location) -> _Outcome:
    global _running
    # After an exception it begins anew.
    rounds, _running = _running or _rounds(config, system, location), None
    outcome, _running = next(rounds), rounds
    return outcome


def _rounds(config: MirrorConfig, system: System, location: Location) -> Iterator[_Outcome]:
    from joulemesh_collector.pipeline.mirror.rounds import Mirror

    with (
        closing(open_store(location)) as store,
        closing(Mirror(store, config, system, config.cursor_file(location))) as mirror,
    ):
        line = Line(store)
        while True:
            outcome = mirror.advance(line.now_ns())
            yield outcome.behind, outcome.warnings, outcome.failure, outcome.wait_s
