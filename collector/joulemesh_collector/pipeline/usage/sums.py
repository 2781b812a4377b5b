"""Adds pages' rows up to those of a bill. A period's sums are dropped as soon as it is over."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from joulemesh_collector.analysis.report import efficiency
from joulemesh_collector.analysis.uncertainty.budget import Budget
from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.run import iso_time
from joulemesh_collector.model.usage import DEVICE, RUN, Row
from joulemesh_collector.pipeline.usage import page
from joulemesh_collector.pipeline.usage.known_runs import KnownRuns
from joulemesh_collector.pipeline.usage.page import ENERGY, OTHERS, UNALLOCATED, Array, Numbers
from joulemesh_collector.pipeline.usage.pricing import PRICED
from joulemesh_proto.errors import InputError

MOST_ROWS = 200_000
TOKENLESS = ""
"""In place of a unit of work: the joules that made no token."""
_SPREAD = "spread"
_ROWS_WAITING = 100_000
_DEVICE_BITS = 24

Columns = Mapping[str, Array]
Work = dict[str, float]
"""By unit. Here, as in a column of prices, NaN is unknown."""


class _Period:
    """Sums by code, which stands for a run and a device."""

    def __init__(self) -> None:
        self.work: dict[int, Work] = defaultdict(dict)
        self._parts: list[tuple[Array, Columns]] = []
        self._waiting = 0

    def add(self, codes: Array, columns: Columns) -> None:
        self._parts.append((codes, columns))
        self._waiting += len(codes)
        if self._waiting > _ROWS_WAITING + len(self._parts[0][0]):
            self._parts, self._waiting = [self.sums()], 0

    def sums(self) -> tuple[Array, Columns]:
        every = np.concatenate([np.empty(0, np.int64), *(codes for codes, _ in self._parts)])
        codes, places = np.unique(every, return_inverse=True)
        found = {}
        for name in dict.fromkeys(name for _, columns in self._parts for name in columns):
            each = [own[name] if name in own else np.zeros(len(c)) for c, own in self._parts]
            found[name] = np.bincount(places, np.concatenate(each, dtype=float), len(codes))
        return codes, found


class Sums:
    def __init__(
        self, edges_ns: Sequence[int], by: Sequence[str], known: KnownRuns, *, spread: bool
    ) -> None:
        self._edges_ns, self._by, self._named, self._spread = edges_ns, by, known.named, spread
        self._open: dict[int, _Period] = defaultdict(_Period)
        self._by_labels = RUN not in by and DEVICE not in by
        # The numbers of runs are their places in the index.
        self.runs, self._devices = Numbers(known.ids), Numbers()
        self.rows: list[Row] = []
        self.unallocated: list[Row] = []
        self.unknown_units: set[str] = set()

    def add(
        self, period: int, runs: Array, table: page.Table, rows: Array, columns: Columns
    ) -> None:
        """Of those rows of a table. `runs` are their numbers here, or `UNALLOCATED` or `OTHERS`."""
        codes = runs << _DEVICE_BITS
        if DEVICE in self._by:
            codes += self._devices.of(table.devices)[table.device[rows]]
        self._open[period].add(codes, columns)

    def add_work(self, period: int, run: int, unit: str, amount: float | None) -> None:
        """None for work of which this period's part is not known. No work is a device's."""
        if run >= 0 and DEVICE not in self._by:
            done = self._open[period].work[run]
            done[unit] = done.get(unit, 0.0) + (math.nan if amount is None else amount)

    def close(self, period: int) -> None:
        of = self._open.pop(period, _Period())
        codes, columns = of.sums()
        if not len(codes):
            return
        runs, devices = np.divmod(codes, 1 << _DEVICE_BITS)
        shown = runs != OTHERS
        if self._spread:
            columns = _spread_over(runs, devices, columns)
            # Where nobody held anything, it stays unallocated.
            shown &= (runs >= 0) | ~np.isin(devices, devices[runs >= 0])
        runs, devices, joules = runs.tolist(), devices.tolist(), columns[ENERGY].tolist()
        key_of = list(map(self._key, runs, devices))
        groups = grouped(np.flatnonzero(shown).tolist(), key_of.__getitem__)
        if len(self.rows) + len(self.unallocated) + len(groups) > MOST_ROWS:
            raise InputError(
                f"that makes over {MOST_ROWS:,} rows; take fewer keys or longer periods"
            )
        table, rows = np.transpose(list(columns.values())), list[Row]()
        times = iso_time(self._edges_ns[period]), iso_time(self._edges_ns[period + 1])
        for (held, values), own in groups.items():
            keys = {k: value for k, value in zip(self._by, values, strict=True) if held or value}
            sums = dict(zip(columns, table[own].sum(axis=0).tolist(), strict=True))
            working = [(joules[n], of.work[runs[n]]) for n in own if runs[n] in of.work]
            row = self._row(times, keys, len(own) if held else 0, sums, working)
            (rows if held else self.unallocated).append(row)
        self.rows += sorted(rows, key=lambda row: -row.energy_j)

    def _key(self, run: int, device: int) -> tuple[bool, tuple[str | None, ...]]:
        """Whether a run held it, and the values of its row's keys."""
        run_id = self.runs.names[run] if run >= 0 else None
        values: Mapping[str, str | None] = self._named(run_id).labels if run_id else {}
        if not self._by_labels:
            name = self._devices.names[device] if DEVICE in self._by else None
            values = {**values, RUN: run_id, DEVICE: name}
        return run >= 0, tuple([values.get(key) or None for key in self._by])

    def _row(
        self,
        times: tuple[str, str],
        keys: dict[str, str | None],
        runs: int,
        sums: dict[str, float],
        working: list[tuple[float, Work]],
    ) -> Row:
        """`working` has the joules and the work of each run that did any."""
        energy_j, spread_j = sums.pop(ENERGY), sums.pop(_SPREAD, 0.0)
        measured_j = energy_j - sums.pop(page.ESTIMATED, 0.0) - sums.pop(page.DECLARED, 0.0)
        cost, co2e_kg, water_l = (None if math.isnan(n) else n for n in map(sums.pop, PRICED))
        budget = Budget({name.partition(" ")[::2]: each for name, each in sums.items()})
        low_j, high_j = budget.interval(energy_j)
        work, work_j = self._known_work(working)
        tokenless_j = work.pop(TOKENLESS, None)
        return Row(
            start=times[0],
            end=times[1],
            keys=keys,
            name=self._named(run_id).name if (run_id := keys.get(RUN)) else None,
            runs=runs,
            energy_j=energy_j,
            low_j=low_j,
            high_j=high_j,
            measured_j=min(max(0.0, measured_j), energy_j),
            spread_j=spread_j,
            tokenless_j=tokenless_j and tokenless_j * energy_j / (energy_j - spread_j),
            work=work,
            efficiency=efficiency.of_sums(work, work_j),
            cost=cost,
            co2e_kg=co2e_kg,
            water_l=water_l,
        )

    def _known_work(self, working: list[tuple[float, Work]]) -> tuple[Work, Work]:
        """Each unit's sum, and the joules of the runs that did it."""
        work, work_j = Counter[str](), Counter[str]()
        for joules, done in working:
            work.update(amounts := efficiency.with_token_total(done))
            work_j.update(dict.fromkeys(amounts, joules))
        unknown = {unit for _, done in working for unit, each in done.items() if math.isnan(each)}
        self.unknown_units |= unknown
        unknown |= {"tokens"} if unknown & {"input_tokens", "output_tokens"} else set()
        return {unit: each for unit, each in work.items() if unit not in unknown}, dict(work_j)


def _spread_over(runs: Array, devices: Array, columns: Columns) -> Columns:
    """Adds what is unallocated of each device to those who held it, in proportion to energy."""
    idle = runs == UNALLOCATED
    held_j = columns[ENERGY] * ~idle
    shares = held_j / np.bincount(devices, held_j)[devices].clip(min=1e-300)
    spread = {
        name: shares * np.bincount(devices, np.where(idle, each, 0))[devices]
        for name, each in columns.items()
    }
    return {name: each + spread[name] for name, each in columns.items()} | {_SPREAD: spread[ENERGY]}
