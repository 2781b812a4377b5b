"""The energy of a run that this process records, at a cost that does not grow with its length."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from msgspec import structs

from joulemesh_collector.analysis.accounting.totals import system_energy
from joulemesh_collector.analysis.report import devices
from joulemesh_collector.model.report import Energy
from joulemesh_collector.model.run import PERFORMANCE, Phase, Run
from joulemesh_collector.model.trace import Recording
from joulemesh_collector.pipeline.query.reading import joined
from joulemesh_collector.pipeline.storage import columns
from joulemesh_proto import layouts
from joulemesh_proto.v1.readings_pb2 import Layout

_PAGE_NS = 60 * 10**9
_LONGEST_TAIL_NS = 3600 * 10**9
_ADDS_UP = 1e-3


class RunningTotal:
    """A settled sum, and a tail that is worked out anew from its readings."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tables: dict[int, tuple[Layout, columns.Table]] = {}
        self._settled: Energy | None = None
        self._since_ns = run.span[0]
        self._next_try_ns = self._since_ns + 2 * _PAGE_NS

    def add(self, layout: Layout, rows: Iterable[list[int]]) -> None:
        """Each row is a stamp, then the layout's values as a batch has them."""
        table = np.array(rows, np.int64).T
        if known := self._tables.get(layout.id):
            table = np.hstack([known[1], table])
        self._tables[layout.id] = layout, table

    def own(self, gpus: Iterable[str]) -> None:
        """These GPUs are the run's too, for all of its time. What is settled cannot tell theirs."""
        if (united := tuple(dict.fromkeys([*self._run.gpus, *gpus]))) != self._run.gpus:
            self._run = structs.replace(self._run, gpus=united)
            self._settled = self._settled and structs.replace(self._settled, own_gpus_j=None)

    @property
    def simulated(self) -> bool:
        return any(layout.simulated for layout, _ in self._tables.values())

    def until(self, now_ns: int) -> Energy | None:
        """It has the total, the part of the run's own GPUs, and the boundary."""
        about = self._recording()
        tail = _energy(about, self._since_ns, now_ns)
        total = self._with_settled(tail)
        if now_ns >= self._next_try_ns:
            self._next_try_ns = now_ns + _PAGE_NS
            self._settle(about, tail, now_ns)
        return total

    def _settle(self, about: Recording, tail: Energy | None, now_ns: int) -> None:
        """A slow or coarse meter tells too little of half the tail, which then grows on."""
        start_ns, middle_ns = self._since_ns, (self._since_ns + now_ns) // 2
        halves = _energy(about, start_ns, middle_ns), _energy(about, middle_ns, now_ns)
        apart_j = sum(half.total_j for half in halves if half)
        adds_up = math.isclose(apart_j, tail.total_j if tail else 0.0, rel_tol=_ADDS_UP)
        if adds_up or now_ns - start_ns > _LONGEST_TAIL_NS:
            self._settled, self._since_ns = self._with_settled(halves[0]), middle_ns
            # The page before the tail stays, for the tail's first edge.
            self._tables = {
                key: (layout, table[:, min(table[0].searchsorted(start_ns), len(table[0]) - 1) :])
                for key, (layout, table) in self._tables.items()
            }

    def _with_settled(self, later: Energy | None) -> Energy | None:
        earlier = self._settled
        if self._since_ns == self._run.span[0]:
            return later
        if not (earlier and later):
            known = earlier or later
            return known and Energy(total_j=known.total_j, boundary="partial")
        own_j = earlier.own_gpus_j, later.own_gpus_j
        return Energy(
            total_j=earlier.total_j + later.total_j,
            own_gpus_j=None if None in own_j else sum(filter(None, own_j)),
            boundary=later.boundary if earlier.boundary == "system" else "partial",
        )

    def _recording(self) -> Recording:
        known = self._tables.values()
        traces = joined(
            trace
            for layout, table in known
            for trace in columns.traces(layout, layouts.channels_of(layout), table[0], table[1:])
        )
        roles = {
            name: role for layout, _ in known for name, role in layouts.roles_of(layout).items()
        }
        names = tuple(dict.fromkeys([*self._run.devices, *roles]))
        return Recording(structs.replace(self._run, devices=names), list(traces), roles)


def _energy(about: Recording, start_ns: int, end_ns: int) -> Energy | None:
    run = structs.replace(about.run, phases=(Phase(PERFORMANCE, ((start_ns, end_ns),)),))
    families = devices.accounts_by_family(replace(about, run=run), devices.readings_of(about))
    return system_energy([account for family in families for account in family], run.gpus)
