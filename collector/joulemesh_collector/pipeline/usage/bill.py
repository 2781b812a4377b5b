"""Answers a question from pages: the ledger's where they fit it, and else new ones."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.model.run import Window
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.model.usage import DEVICE
from joulemesh_collector.model.windows import common
from joulemesh_collector.pipeline.runs.sharing import Loaded
from joulemesh_collector.pipeline.usage import page
from joulemesh_collector.pipeline.usage.known_runs import KnownRuns
from joulemesh_collector.pipeline.usage.ledger import Ledger, Settled, cut
from joulemesh_collector.pipeline.usage.page import (
    OTHERS,
    UNALLOCATED,
    Array,
    Names,
    Note,
    Page,
    Table,
)
from joulemesh_collector.pipeline.usage.pricing import Pricing
from joulemesh_collector.pipeline.usage.remarks import Remarks
from joulemesh_collector.pipeline.usage.sums import TOKENLESS, Sums
from joulemesh_collector.pipeline.usage.walk import Walk, end_is_unseen
from joulemesh_collector.store.interface import Store
from joulemesh_proto.channels import WORK
from joulemesh_proto.layouts import channels_of
from joulemesh_proto.v1.runs_pb2 import GetUsageRequest

_SAME_TIME_NS = 10**7
"""A run's end as it was printed, to the millisecond, is still its end."""


def _tokenless_j(
    table: Table, work: Sequence[tuple[int, int, str, float | None]]
) -> Iterator[tuple[int, float]]:
    """For each piece in which a run's tokens were counted, the run and its joules if it made none."""
    made: dict[tuple[int, int], bool] = defaultdict(bool)
    for piece, run, unit, amount in work:
        if unit.endswith("tokens"):
            made[piece, run] |= amount != 0
    for (piece, run), any_made in made.items():
        drawn_j = table.joules[page.ENERGY][piece]
        yield run, 0.0 if any_made else float(drawn_j[table.run == run].sum())


class Bill:
    def __init__(
        self, store: Store, request: GetUsageRequest, edges_ns: Sequence[int], now_ns: int
    ) -> None:
        self._store = store
        self._edges_ns, whole = edges_ns, (edges_ns[0], edges_ns[-1])
        self._runs = runs = KnownRuns(store, whole, now_ns, system_from_json(request.system_json))
        self._selected = set(request.runs) if request.selected else None
        self._rest = request.spread or not request.selected
        self._by_device = DEVICE in request.by
        self._walk = Walk(store, runs, whole, self._selected, rest=self._rest)
        self._ledger = Ledger(store, runs, whole)
        site = system_from_json(store.system())
        self._site_has_factors = site != site.without_factors()
        self._credited: set[str] = set()
        self.sums = Sums(edges_ns, list(request.by), runs, spread=request.spread)
        self.remarks, self.pricing, self.metered = Remarks(), Pricing(store), False
        wanted = self._selected is None or [each in self._selected for each in runs.ids]
        # By place in the index. The last is for a run that has been deleted, which holds nothing.
        self._numbers = np.append(np.where(wanted, np.arange(len(runs.ids)), OTHERS), UNALLOCATED)

    def add_up(self) -> None:
        for own, beside, times in self._walk.own_readings():
            span, cuts = (times[0][0], times[-1][1]), list[int]()
            if own.run.system.factor_files() or self._counts_work(own):
                cuts = cut(span, self.pricing.step_ns(own.run.system))
            made = self._walk.own(own, beside, times, [*cuts, *self._periods_in(span)])
            self._add_made(made, self._runs.stated)
        self.remarks.add(Note("read_twice", None, tuple(self._walk.read_twice)))
        at_ns = self._edges_ns[0]
        for span, entry in self._ledger.stretches():
            make = self._rest and self._ledger.is_due(span)
            settled = self._ledger.current(span, entry, make=make)
            since_ns, at_ns = max(at_ns, span[0]), min(self._edges_ns[-1], span[1])
            self._add_stretch((since_ns, at_ns), settled)
            for period in range(self._period_of(since_ns), self._period_of(at_ns)):
                self.sums.close(period)

    def _counts_work(self, of: Loaded) -> bool:
        own = (layout for each in of.placer.own_streams for layout in self._store.layouts(each.key))
        return any(each.quantity == WORK for layout in own for each in channels_of(layout))

    def _periods_in(self, span: Window) -> Sequence[int]:
        """The edges between them."""
        edges = self._edges_ns
        last = bisect_left(edges, span[1], hi=len(edges) - 1)
        return edges[bisect_right(edges, span[0], lo=1) : last]

    def _period_of(self, at_ns: int) -> int:
        return max(0, bisect_right(self._edges_ns, at_ns) - 1)

    def _add_stretch(self, span: Window, settled: Settled | None) -> None:
        """Only the pieces that the page lacks, or that a period cuts, are made from readings."""
        if settled and self._selects_a_part(settled.page):
            settled = None
        table = settled.page.table if settled else None
        if table and not self._rest:
            span = self._widened(span, table)
        own = table.edges_ns if table else cut(span, self._ledger.step_ns)
        edges = sorted(
            {*span, *self._periods_in(span), *(at for at in own if span[0] < at < span[1])}
        )
        plain = edges == own and not self._periods_in(span) and self._rest and not self._by_device
        if settled and not plain:
            table = self._ledger.detail(settled)
        stored = {window: n for n, window in enumerate(pairwise(table.edges_ns))} if table else {}
        for (there, period), group in groupby(
            pairwise(edges), lambda w: (True, self._period_of(w[0])) if w in stored else (False, 0)
        ):
            windows = list(group)
            if there and settled and table:
                pieces = slice(stored[windows[0]], stored[windows[-1]] + 1)
                self._add(
                    period, settled.page, table, pieces, self._stored_numbers, self._runs.site
                )
            else:
                made = self._walk.cluster([*(start for start, _ in windows), windows[-1][1]])
                self._add_made(made, self._runs.site)

    def _widened(self, span: Window, table: Table) -> Window:
        """To whole pieces, where the selected runs held nothing in the time that this adds."""
        edges = table.edges_ns
        first, last = edges[bisect_right(edges, span[0]) - 1], edges[bisect_left(edges, span[1])]
        if (first, last) == span:
            return span
        loaded = (self._runs.load(run) for run in table.runs if self._walk.is_wanted(run))
        held = [
            (start + shift_ns + _SAME_TIME_NS, end + shift_ns - _SAME_TIME_NS)
            for each in loaded
            for start, end in [each.run.span]
            for shift_ns in [each.placer.wall.shift_at(start)]
        ]
        return (
            span[0] if common(held, [(first, span[0])]) else first,
            span[1] if common(held, [(span[1], last)]) else last,
        )

    def _selects_a_part(self, of: Page) -> bool:
        """The ledger has a step's energy only as its job's."""
        if self._selected is None:
            return False
        wanted, logged = self._stored_numbers(of.table.runs) >= 0, self._walk.logged
        in_log = logged and (logged.keys() - self._selected).intersection(of.table.runs)
        return bool(in_log or (wanted & (of.payer >= 0) & ~wanted[of.payer]).any())

    def _stored_numbers(self, run_ids: Names) -> Array:
        return self._numbers[self._runs.places(run_ids)]

    def _made_numbers(self, run_ids: Names) -> Array:
        """Embedded and imported runs are in no index."""
        wanted = list(map(self._walk.is_wanted, run_ids))
        return np.where(wanted, self.sums.runs.of(run_ids), OTHERS)

    def _add_made(self, made: Page, over: System) -> None:
        starts = enumerate(made.table.edges_ns[:-1])
        for period, group in groupby(starts, lambda each: self._period_of(each[1])):
            pieces = [piece for piece, _ in group]
            own = slice(pieces[0], pieces[-1] + 1)
            self._add(period, made, made.table, own, self._made_numbers, over)

    def _add(
        self,
        period: int,
        of: Page,
        table: Table,
        pieces: slice,
        numbers_of: Callable[[Names], Array],
        over: System,
    ) -> None:
        """`over` is the description whose factors go before the runs' own."""
        numbers = np.append(numbers_of(table.runs), (OTHERS, UNALLOCATED))
        runs, energy_j = numbers[table.run], table.joules[page.ENERGY][pieces].sum(axis=0)
        rows = np.flatnonzero((energy_j > 0) & ((runs >= 0) | self._rest))
        named = table.joules.keys() & {page.ENERGY, page.ESTIMATED, page.DECLARED}
        columns = table.doubts | {name: table.joules[name] for name in named}
        columns = {n: (c[pieces].sum(0) if len(c) > 1 else c[0])[rows] for n, c in columns.items()}
        charged = runs[rows] != OTHERS
        # A factor that a site has dropped stays frozen in its runs, and not in the unallocated rows.
        alone = over is self._runs.site and self._site_has_factors
        priced = self.pricing.of(table, pieces, rows[charged], over, alone=alone)
        for key, amounts in priced.items():
            columns[key] = np.zeros(len(rows))
            columns[key][charged] = amounts
        self.sums.add(period, runs[rows], table, rows, columns)
        self.metered |= bool(charged.any())
        drawn = table.drawn(pieces, rows) if len(table.device) else of.drawn
        self.remarks.add_drawn(table.devices, drawn)
        for note in self._notes(of, table, pieces, rows):
            self.remarks.add(note)
        if of.noted or table.work:
            paying = set(runs[rows].tolist()) - {OTHERS, UNALLOCATED}
            stating = self._add_noted(period, of, numbers_of(of.table.runs), paying)
            counted = [each for each in table.work if pieces.start <= each[0] < pieces.stop]
            for _, run, unit, amount in counted:
                if (number := int(numbers[run]), unit) not in stating:
                    self.sums.add_work(period, number, unit, amount)
            for run, joules in _tokenless_j(table, counted):
                self.sums.add_work(period, int(numbers[run]), TOKENLESS, joules)

    def _notes(self, of: Page, table: Table, pieces: slice, rows: Array) -> Iterator[Note]:
        """With a selection, only those on the devices that its runs held."""
        notes = [n for n in of.notes if n.piece is None or pieces.start <= n.piece < pieces.stop]
        if self._selected is not None:
            notes = [
                note if any(map(self._walk.is_wanted, note.runs)) else replace(note, runs=())
                for note in notes
                if self._rest or not note.runs or any(map(self._walk.is_wanted, note.runs))
            ]
        if self._rest or not notes:
            yield from notes
            return
        held = {table.devices[n] for n in np.union1d(table.device[rows], table.counting[rows])}
        held.update(name for note in notes if note.runs for name in note.devices)
        for note in notes:
            if (note.runs or not note.seconds) and (names := held.intersection(note.devices)):
                yield replace(note, devices=tuple(names))

    def _add_noted(
        self, period: int, of: Page, numbers: Array, paying: set[int]
    ) -> set[tuple[int, str]]:
        """Returns the runs and units of stated work. That goes before what was counted, and a
        job's before its steps'."""
        stating = set()
        for noted in of.noted:
            payer = int(of.payer[noted])
            if payer < 0 or numbers[payer] not in paying or numbers[noted] == UNALLOCATED:
                continue
            own, outer = (self._runs.load(of.table.runs[each]) for each in (noted, payer))
            if noted == payer and end_is_unseen(own.run):
                self.remarks.unended[own.run.id] = None
            for unit, amount in self._stated_work(own, period):
                stating.add((int(numbers[payer]), unit))
                if noted == payer or unit not in outer.run.performance.work:
                    self.sums.add_work(period, int(numbers[payer]), unit, amount)
        return stating

    def _stated_work(self, of: Loaded, period: int) -> Iterator[tuple[str, float | None]]:
        """All of it once and then none, or unknown if the run's time is not all in this period."""
        timed = of.run.performance
        if not timed.work:
            return
        first_ns, last_ns = timed.windows[0][0], timed.windows[-1][1]
        shift_ns = of.placer.wall.shift_at(first_ns)
        start_ns, end_ns = (edge - shift_ns for edge in self._edges_ns[period : period + 2])
        if first_ns < end_ns - _SAME_TIME_NS and start_ns + _SAME_TIME_NS < last_ns:
            inside = start_ns - _SAME_TIME_NS <= first_ns and last_ns <= end_ns + _SAME_TIME_NS
            first = of.run.id not in self._credited
            self._credited.add(of.run.id)
            for unit, amount in timed.work.items():
                yield unit, amount * first if inside else None
