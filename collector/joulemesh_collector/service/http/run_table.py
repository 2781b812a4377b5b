"""The live view's table of runs, each with the headline of its own report."""

import asyncio
import logging
import time
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from joulemesh_collector.model.live import Headline, RunRow, RunTable
from joulemesh_collector.model.run import iso_time
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.runs import selection
from joulemesh_collector.pipeline.runs.run_registry import RunBook, load_run
from joulemesh_collector.pipeline.runs.search import Search
from joulemesh_collector.render.runs import duration_s
from joulemesh_collector.service.grpc.writer import StoreThread
from joulemesh_collector.service.http.shapes import TableQuery
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store.interface import RunEntry, Store
from joulemesh_proto import nodeset
from joulemesh_proto.errors import JoulemeshError
from joulemesh_proto.v1.runs_pb2 import GetReportRequest, RunSelection

log = logging.getLogger(__name__)

_WAIT_S = 1.0
"""Headlines that take longer serve the next request."""
_WORK_S = 2.0
_MOST_AT_ONCE = 500
_REUSED_S, _REUSED_COSTS = 4.0, 200
"""A headline is made again after so long, or after so many times what it cost."""

_folded = lru_cache(256)(nodeset.fold)


class _Kept(NamedTuple):
    headline: Headline | None
    end_ns: int | None
    totals_j: tuple[float | None, ...]
    """What the store's index may say of the run while this holds."""
    due_s: float


class RunTables:
    def __init__(self, thread: StoreThread, line: Line, search: Search) -> None:
        self._thread, self._line, self._search = thread, line, search
        self._book, self._workers = RunBook(thread.store, line), Workers(thread.location, nice=True)
        self._kept: dict[str, _Kept] = {}
        self._making: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._making:
            self._making.cancel()
        self._workers.close()

    async def table(self, query: TableQuery, asked: RunSelection) -> RunTable:
        runs = await self._thread.call(self._find, query, asked)
        table, wanted = await self._thread.call(self._table, runs, query)
        if not wanted:
            return table
        if self._making is None or self._making.done():
            self._making = asyncio.create_task(self._make(wanted[:_MOST_AT_ONCE]))
        await asyncio.wait([self._making], timeout=_WAIT_S)
        return (await self._thread.call(self._table, runs, query))[0]

    def _find(self, query: TableQuery, asked: RunSelection) -> list[RunEntry]:
        in_order = query.sort == "start" and not query.reverse
        found = self._search.runs(query.q, asked)
        return list(islice(found, query.limit + 1) if in_order else found)

    def _table(self, runs: list[RunEntry], query: TableQuery) -> tuple[RunTable, list[RunEntry]]:
        """With the runs whose headlines are to be made, the most urgent first."""
        shown = self._sorted(runs, query)[: query.limit]
        needed = list(shown)
        if query.sort not in ("start", "name"):
            # The store's index has the energy of each stored result.
            rest = (run for run in runs if query.sort != "energy" or run.attributed_j is None)
            needed = list({run.id: run for run in (*shown, *rest)}.values())
        lacking, now_s = [run for run in needed if not self._current(run)], time.monotonic()
        due = [run for run in shown if (kept := self._current(run)) and kept.due_s < now_s]
        rows = list(filter(None, map(self._row, shown)))
        return RunTable(rows, more=len(runs) > query.limit, adding_up=len(lacking)), lacking + due

    def _sorted(self, runs: list[RunEntry], query: TableQuery) -> list[RunEntry]:
        """Runs that lack the figure come last, whichever way it goes."""
        if query.sort == "start":
            return runs[::-1] if query.reverse else runs
        keyed = [(self._key(run, query.sort), run) for run in runs]
        known = [each for each in keyed if each[0] is not None]
        known.sort(key=lambda each: each[0], reverse=query.reverse)
        return [run for _, run in known] + [run for key, run in keyed if key is None]

    def _key(self, run: RunEntry, column: str) -> Any:
        """The first letter, or the largest figure, is the least."""
        kept = self._current(run)
        headline = kept.headline if kept else None
        if column == "name":
            return run.name.casefold()
        if column == "efficiency":
            if headline is None or headline.efficiency is None:
                return None
            return headline.efficiency_key, -headline.efficiency
        if column == "energy":
            figure = headline.attributed_j if headline else run.attributed_j
        else:
            figure = headline.duration_s if headline else None
        return None if figure is None else -figure

    def _current(self, run: RunEntry) -> _Kept | None:
        kept = self._kept.get(run.id)
        holds = kept and kept.end_ns == run.end_ns and run.attributed_j in kept.totals_j
        return kept if holds else None

    def _row(self, run: RunEntry) -> RunRow | None:
        if (info := selection.info(self._book, run)) is None:
            return None
        kept, seconds = self._current(run), duration_s(info)
        return RunRow(
            id=info.id,
            name=info.name,
            labels=dict(sorted(info.labels.items())),
            devices=_folded(tuple(info.devices)),
            start=iso_time(info.start_ns),
            duration_s=seconds,
            headline=kept.headline if kept and seconds is not None else None,
        )

    async def _make(self, runs: list[RunEntry]) -> None:
        ids = [run.id for run in runs]
        try:
            made = await self._workers.ask(_headlines, ids, self._line.now_ns())
        except JoulemeshError as error:
            log.error("adding up listed runs: %s", error)
            return
        for run, (headline, cost_s) in zip(runs, made, strict=False):
            # A report that is complete has just been stored.
            totals_j = run.attributed_j, headline.attributed_j if headline else None
            lasts_s = max(_REUSED_S, _REUSED_COSTS * cost_s * bool(headline and headline.complete))
            due_s = time.monotonic() + max(lasts_s, 10 * cost_s)
            self._kept[run.id] = _Kept(headline, run.end_ns, totals_j, due_s)


def _headlines(
    store: Store, run_ids: list[str], now_ns: int
) -> list[tuple[Headline | None, float]]:
    """Of as many as there is time for, each with the CPU time that it took."""
    made, deadline_s = [], time.monotonic() + _WORK_S
    for run_id in run_ids:
        made.append(_headline(store, run_id, now_ns))
        if time.monotonic() > deadline_s:
            break
    return made


def _headline(store: Store, run_id: str, now_ns: int) -> tuple[Headline | None, float]:
    from joulemesh_collector.analysis.compare.metric import natural_key
    from joulemesh_collector.model.comparison import Repeat
    from joulemesh_collector.pipeline.query import results
    from joulemesh_collector.render import efficiency

    began_s = time.process_time()
    try:
        if load_run(store, run_id, now_ns)[0].open:
            return None, 0.0
        (run,) = results.report(store, GetReportRequest(runs=[run_id]), now_ns).runs
    except JoulemeshError:
        return None, 0.0  # Its own page says why it has no report.
    energy, key, words = run.energy, natural_key([Repeat(run)]), None
    if key in run.efficiency:
        alone = msgspec.structs.replace(run, efficiency={key: run.efficiency[key]})
        words = efficiency.brief(alone, [run]) + " (own GPUs)" * key.startswith("own_gpus_")
    headline = Headline(
        duration_s=run.duration_s,
        energy_j=energy.total_j if energy else None,
        estimated_j=energy.estimated_j if energy else None,
        attributed_j=energy.attributed_j if energy else None,
        boundary=energy.boundary if energy else None,
        complete=run.complete,
        simulated=run.simulated,
        efficiency_key=key if key in run.efficiency else None,
        efficiency=run.efficiency.get(key),
        efficiency_text=words,
    )
    return headline, time.process_time() - began_s
