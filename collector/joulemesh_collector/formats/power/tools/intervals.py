"""Makes running totals of logs that give the energy of each stretch of time."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from joulemesh_collector.formats.power.tools import tokens
from joulemesh_collector.formats.power.tools.log import Log
from joulemesh_collector.formats.power.tools.tokens import Row
from joulemesh_collector.formats.power_file import PowerFile
from joulemesh_collector.model.run import Window
from joulemesh_collector.model.trace import Floats, Stamps
from joulemesh_collector.model.windows import merged
from joulemesh_proto.channels import Channel


class IntervalLog(Log):
    """A run of such a log alone is made of its stretches, without the pauses between them."""

    _windows: Sequence[Window] = ()

    def add_stretches(
        self, channel: Channel, starts_ns: Stamps, ends_ns: Stamps, joules: Floats
    ) -> None:
        """Time that several stretches cover counts once, for the first and longest of them."""
        usable = np.isfinite(joules) & (ends_ns > starts_ns)
        # Slices spare a long log's memory, and as a rule only its first row is of no use.
        rows = slice(1, None) if usable[1:].all() and not usable[:1].all() else usable
        if not usable.all():
            starts_ns, ends_ns, joules = starts_ns[rows], ends_ns[rows], joules[rows]
        if not len(joules):
            return
        if (starts_ns[1:] < ends_ns[:-1]).any():
            starts_ns, ends_ns, joules = _outermost(starts_ns, ends_ns, joules)
        paused = np.flatnonzero(starts_ns[1:] > ends_ns[:-1]) + 1
        firsts, lasts = starts_ns[np.r_[0, paused]], ends_ns[np.r_[paused - 1, -1]]
        self._windows = merged([*self._windows, *zip(firsts.tolist(), lasts.tolist(), strict=True)])
        # A counter that stood still in the pauses would look broken, so it runs on at the mean.
        in_pauses = joules.sum() / (lasts - firsts).sum() * (firsts[1:] - lasts[:-1])
        # It begins high, or after a long stretch it could pass as one that began again from 0.
        totals = np.insert(
            joules, np.r_[0, paused], np.r_[joules.sum() + in_pauses.sum(), in_pauses]
        )
        stamps_ns = np.insert(ends_ns, np.r_[0, paused], firsts)
        np.cumsum(totals, out=totals)
        self.add_trace(channel, stamps_ns, totals)

    def finish(self, read: Collection[str], hint: str = "") -> PowerFile:
        windows = self._windows
        pauses = [(a[1], b[0]) for a, b in pairwise(windows)]
        if pauses:
            message = (
                f"has the energy of {len(windows):,} stretches of time. The"
                f" {sum(end - start for start, end in pauses) / 1e9:,.1f} s between them were not"
                " measured, and are no part of the run."
            )
            self.warn("log_window", message)
        return replace(super().finish(read, hint), windows=windows, pauses=pauses)


def _outermost(starts_ns: Stamps, ends_ns: Stamps, joules: Floats) -> tuple[Stamps, Stamps, Floats]:
    """In order, each cut to the time that no earlier one covers, with that share of its joules."""
    order = np.lexsort((-ends_ns, starts_ns))
    starts_ns, ends_ns, joules = starts_ns[order], ends_ns[order], joules[order]
    free_ns = np.maximum(starts_ns, np.r_[starts_ns[0], np.maximum.accumulate(ends_ns)[:-1]])
    shares = (ends_ns - free_ns) / (ends_ns - starts_ns)
    return free_ns[shares > 0], ends_ns[shares > 0], (joules * shares)[shares > 0]


def figures(log: Log, row: Row, names: list[str]) -> list[float]:
    """The numbers of a row that stands for joules of its own; none for a row of units or sums."""
    cells = [row.cells[row.header.keys.index(tokens.key(name))] for name in names]
    said = [log.number(cell) for cell in cells]
    if np.isnan(said).all() or tokens.key(row.cells[0]) in ("total", "totals", "sum"):
        return []
    for name, cell, value in zip(names, cells, said, strict=True):
        if np.isnan(value):
            raise log.error(
                f"line {row.line}: {cell!r} under {name} is no number; mend the row or remove it"
            )
    return said


def nanoseconds(seconds: Sequence[float]) -> Stamps:
    whole: Stamps = np.rint(np.minimum(seconds, 1e9) * 1e9).astype(np.int64)
    return whole
