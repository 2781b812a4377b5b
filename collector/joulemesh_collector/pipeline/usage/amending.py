"""Carries a change into a page whose readings are thinned, and leaves the rest of it as settled."""

from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from joulemesh_collector.pipeline.usage.page import (
    ENERGY,
    OTHERS,
    UNALLOCATED,
    Array,
    Names,
    Page,
    Table,
    summed,
)

_EDGES = "edges None"
_SAME = 0.002
"""Of a meter's energy in a page. Thinning changes it by less, unless its edges are in doubt."""


def amended(made: Page, detail: Table, runs: Collection[str], devices: Collection[str]) -> Page:
    """The new page, with the old rows of each meter that has none of those runs and devices, and
    to which no readings came."""
    new = made.table
    if detail.edges_ns != new.edges_ns:
        return made
    run, device = _numbers(detail.runs, new.runs), _numbers(detail.devices, new.devices)
    run = np.append(run, (OTHERS, UNALLOCATED))
    was = np.array([run[detail.run], device[detail.device], device[detail.counting]])
    # The last stands for the meters that the new page lacks.
    touched = np.arange(len(new.devices) + 1) == len(new.devices)
    remarked = np.zeros_like(touched)
    for table, counting in (new, new.counting), (detail, was[2]):
        remarked[counting[_of_runs(table, runs)]] = True
        named = np.array([each in devices for each in table.devices], bool)[table.device]
        touched[counting[named]] = True
    touched[was[2][was[1] < 0]] = True
    remarked[was[2][(was[0] < 0) & (detail.run >= 0)]] = True

    def by_meter(counting: Array, column: Array) -> Array:
        return np.bincount(counting % len(touched), column.sum(axis=0), len(touched))

    then_j = by_meter(was[2], detail.joules[ENERGY])
    now_j = by_meter(new.counting, new.joules[ENERGY])
    edges_j = by_meter(new.counting, new.doubts.get(_EDGES, 0 * new.joules[ENERGY]))
    touched |= np.abs(now_j - then_j) > _SAME * then_j + edges_j / len(new.edges_ns)
    bystanders = (new.run >= 0) & ~_of_runs(new, runs) & (remarked & ~touched)[new.counting]
    new = _as_settled(new, np.flatnonzero(bystanders), was, detail.joules[ENERGY])
    touched |= remarked
    kept, taken = ~touched[was[2]], touched[new.counting]

    def joined(then: dict[str, Array], now: dict[str, Array]) -> dict[str, Array]:
        none = 0 * detail.joules[ENERGY], 0 * new.joules[ENERGY]
        return {
            name: np.c_[then.get(name, none[0])[:, kept], now.get(name, none[1])[:, taken]]
            for name in then | now
        }

    run, device, counting = np.c_[
        was[:, kept], np.array([new.run, new.device, new.counting])[:, taken]
    ]
    table = replace(
        new,
        run=run,
        device=device,
        counting=counting,
        joules=joined(detail.joules, new.joules),
        doubts=joined(detail.doubts, new.doubts),
    )
    return replace(made, table=table, drawn=table.drawn())


def _of_runs(table: Table, runs: Collection[str]) -> Array:
    return np.array([*(each in runs for each in table.runs), False, False])[table.run]


def _as_settled(new: Table, rows: Array, was: Array, settled_j: Array) -> Table:
    """Means by the minute misjudge a short run. So those rows keep their settled joules, unless the
    change is beyond that doubt, and the other rows of their meter make up the difference."""
    old_rows = {tuple(key): row for row, key in enumerate(was.T.tolist())}
    energy_j = new.joules[ENERGY]
    then_j, stays = np.zeros_like(energy_j), np.zeros(energy_j.shape, bool)
    for row in rows:
        if (old := old_rows.get((new.run[row], new.device[row], new.counting[row]))) is not None:
            then_j[:, row], stays[:, row] = settled_j[:, old], energy_j[:, row] > 0
    doubt_j = _SAME * energy_j + new.doubts.get(_EDGES, 0)
    stays &= np.abs(energy_j - then_j) <= doubt_j
    all_j, free_j, kept_j = (
        summed(new.counting, each, len(new.devices))[:, new.counting]
        for each in (energy_j, energy_j * ~stays, then_j * stays)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        # With no other row, they make it up themselves.
        own = then_j / energy_j * np.where(free_j > 0, 1, all_j / kept_j)
        factors = np.where(stays, own, (all_j - kept_j) / free_j)
    factors = np.where(np.isfinite(factors) & ((free_j == 0) | (kept_j <= all_j)), factors, 1)
    return replace(new, joules={name: each * factors for name, each in new.joules.items()})


def _numbers(names: Names, among: Names) -> Array:
    """-1 for one that is not there."""
    numbers = {name: number for number, name in enumerate(among)}
    return np.array([numbers.get(name, -1) for name in names], np.int32)
