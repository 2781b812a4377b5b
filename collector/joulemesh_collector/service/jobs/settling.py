"""Stores the ledger's pages and closed runs' results before anyone asks, in another process."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import closing
from typing import TypeVar

from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.layouts import STAMP_LIMIT_NS

log = logging.getLogger(__name__)

T = TypeVar("T")

_ALL_AGAIN_S = 86400.0
"""Late readings, and runs beside it, leave no mark on a run."""
_RUNS_PER_CALL = 20
_RECENT_NS = 3 * 86400 * 10**9
"""Older pages are looked at daily, and by whoever asks for them."""
_OLDEST_NS = 400 * 86400 * 10**9
_PAGES_CALL_S = 60.0


async def settle_runs(thread: StoreThread, line: Line, every_s: float = 300.0) -> None:
    """Runs until it is cancelled, and rests at least as long as it works."""
    waiting: list[str] = []
    seen, all_again_s = 0, 0.0
    while True:
        await asyncio.sleep(every_s)
        back_ns = _RECENT_NS
        if time.monotonic() >= all_again_s:
            seen, back_ns, all_again_s = 0, _OLDEST_NS, time.monotonic() + _ALL_AGAIN_S
        with closing(Workers(thread.location, nice=True)) as workers:
            try:
                metered = await thread.call(thread.store.devices)
                since_ns = line.now_ns() - back_ns if metered else None
                while since_ns is not None:
                    since_ns = await _rested(workers.ask(_settle_pages, since_ns, line.now_ns()))
            except JoulemeshError as error:
                log.error("settling the ledger: %s", error)
            try:
                marked, seen = await thread.call(thread.store.runs_marked_since, seen)
                waiting, too_early = list(dict.fromkeys([*marked, *waiting])), []
                for first in range(0, len(waiting), _RUNS_PER_CALL):
                    some = waiting[first : first + _RUNS_PER_CALL]
                    too_early += await _rested(workers.ask(_settle_results, some, line.now_ns()))
                waiting = too_early
            except JoulemeshError as error:
                log.error("storing results: %s", error)


async def _rested(work: Awaitable[T]) -> T:
    began_s = time.monotonic()
    result = await work
    await asyncio.sleep(time.monotonic() - began_s)
    return result


def _settle_pages(store: Store, since_ns: int, now_ns: int) -> int | None:
    from joulemesh_collector.pipeline.usage import ledger

    return ledger.settle(store, (since_ns, STAMP_LIMIT_NS), now_ns, _PAGES_CALL_S)


def _settle_results(store: Store, run_ids: list[str], now_ns: int) -> list[str]:
    """Returns those that it is too early for."""
    from joulemesh_collector.pipeline.query import results

    return [run_id for run_id in run_ids if not results.settle(store, run_id, now_ns)]
