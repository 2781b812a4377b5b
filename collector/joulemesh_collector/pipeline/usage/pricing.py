"""The cost, CO2e and water of a table's rows, by the site's present factors."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.analysis.report.facility import paid_for, rates
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Window
from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline import factors
from joulemesh_collector.pipeline.usage import page
from joulemesh_collector.pipeline.usage.page import Array, Table
from joulemesh_collector.store.interface import Store

PRICED = ("cost", "co2e_kg", "water_l")
QUARTER_NS, _SHORTEST_NS = 900 * 10**9, 300 * 10**9


class Pricing:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._current: dict[System, System] = {}
        self._lacking: dict[System, list[Window]] = defaultdict(list)
        self._per_joule = lru_cache(16)(rates)
        self._pue_exceeded = False
        self.currencies: set[str | None] = set()

    def step_ns(self, system: System) -> int:
        """Energy is priced by the quarter of an hour, unless a factor changes between those."""
        files = self._factors(System(), system).factor_files().values()
        changes = (np.rint(np.array(each.unpacked()[0]) * 1e9 / _SHORTEST_NS) for each in files)
        return _SHORTEST_NS if any((each % 3).any() for each in changes) else QUARTER_NS

    def of(
        self, table: Table, pieces: slice, rows: Array, over: System, *, alone: bool
    ) -> dict[str, Array]:
        """For those rows, the sum of those pieces; NaN is unknown.

        The factors of `over` go before the runs' own, or `alone`, in place of them.
        """
        numbers = np.append(table.system, (0, 0))[table.run[rows]]
        found = np.zeros((len(PRICED), len(rows)))
        for number, system in enumerate(table.systems):
            if len(own := np.flatnonzero(numbers == number)):
                found[:, own] = self._priced(
                    self._factors(System() if alone else system, over), table, pieces, rows[own]
                )
        return dict(zip(PRICED, found, strict=True))

    def _priced(self, system: System, table: Table, pieces: slice, rows: Array) -> list[Array]:
        paid_j, it_j = self._paid_and_it_j(system, table, pieces, rows)
        starts, ends = table.edges_ns[:-1][pieces], table.edges_ns[1:][pieces]
        if system.price_per_kwh is not None:
            self.currencies.add(system.currency)
        times = (tuple(starts), tuple(ends)) if system.factor_files() else ((0,) * len(starts),) * 2
        per_joule = self._per_joule(system, *times)
        if per_joule.findings:
            drawing = zip(starts, ends, np.count_nonzero(paid_j, axis=1), strict=True)
            self._lacking[system] += [(start, end) for start, end, drew in drawing if drew]
        return [
            _charged(getattr(per_joule, key), joules)
            for key, joules in zip(PRICED, (paid_j, paid_j, it_j), strict=True)
        ]

    def _paid_and_it_j(
        self, system: System, table: Table, pieces: slice, rows: Array
    ) -> tuple[Array, Array]:
        def column(name: str) -> Array:
            return table.joules[name][pieces] if name in table.joules else np.zeros((1, 1))

        energy_j = column(page.ENERGY)
        at_wall_j = energy_j + column(page.TO_WALL) if page.TO_WALL in table.joules else energy_j
        if table.joules.keys().isdisjoint((page.OVERHEAD, page.ALL_IN)):
            it_j = at_wall_j.take(rows, axis=1)
            return it_j * (system.pue or 1), it_j
        # A PUE stands for the cooling of a run as a whole, whichever device drew it.
        runs, payers = np.unique(table.run, return_inverse=True)
        columns = energy_j, at_wall_j, *map(column, (page.OVERHEAD, page.ALL_IN, page.MIXED))
        all_j, wall_j, overhead_j, all_in_j, mixed_j = (
            page.summed(payers, each + 0 * energy_j, len(runs)) for each in columns
        )
        paid_j, it_j = paid_for(system, wall_j, overhead_j, all_in_j), wall_j - overhead_j
        if system.pue:
            # What cooling runs pay beyond their PUE is not paid again in that of the idle nodes.
            beyond_j = np.where(all_in_j, 0, paid_j - it_j * system.pue).sum(axis=1, keepdims=True)
            spared_j = np.minimum(beyond_j, (paid_j - wall_j) * (runs == page.UNALLOCATED))
            paid_j -= spared_j
            self._pue_exceeded |= bool(beyond_j.sum() - spared_j.sum() > 1e-3 * paid_j.sum())
        own = payers[rows]
        shares = energy_j[:, rows] / np.where(all_j, all_j, 1)[:, own]
        return shares * paid_j[:, own], shares * np.where(mixed_j, np.nan, it_j)[:, own]

    def findings(self) -> Iterator[Finding]:
        if self._pue_exceeded:
            message = (
                "Cooling took more than the PUE allows, and is paid for in full by those who used it."
                " Check `pue`, and what the cooling `serves`."
            )
            yield Finding("pue_exceeded", "warning", message)
        for system, windows in self._lacking.items():
            if windows:
                starts, ends = zip(*windows, strict=True)
                yield from rates(system, starts, ends).findings

    def _factors(self, own: System, over: System) -> System:
        if (bare := replace(own.overlaid(over), device=(), ssds=None)) not in self._current:
            self._current[bare] = factors.current(self._store, bare)
        return self._current[bare]


def _charged(each: Array, joules: Array) -> Array:
    """A rate that is not known leaves unknown only the rows that drew energy then."""
    if not (unknown := np.isnan(each)).any():
        return np.asarray(each @ joules)
    return np.where(joules[unknown].any(axis=0), np.nan, np.where(unknown, 0, each) @ joules)
