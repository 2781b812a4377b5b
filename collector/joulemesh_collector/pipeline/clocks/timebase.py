"""The collector's own time line, which does not jump when its wall clock does."""

import math
import secrets
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from joulemesh_collector.store.interface import Epoch, Store
from joulemesh_proto.clock import WALL_STEP_NS, Clock, WallWatch

_RUNNING_EVERY_NS = 60 * 10**9
_NOTABLE_STEP_NS = 10**6


class LineTime(int):
    """A time that knows whose line it is on, as the lines of collectors side by side overlap.

    Arithmetic gives a plain number, so carry it to a run's line first.
    """

    epoch: int

    def __new__(cls, line_ns: int, epoch: int = 0) -> Self:
        time = super().__new__(cls, line_ns)
        time.epoch = epoch
        return time


class WallMap:
    """Between a steady clock and the wall clock beside it, from the pairs around its steps."""

    def __init__(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._starts = [clock for clock, _ in pairs] or [0]
        self._shifts = [wall - clock for clock, wall in pairs] or [0]

    def shift_at(self, clock_ns: int) -> int:
        """The wall clock minus the steady one."""
        return self._shifts[max(0, bisect_right(self._starts, clock_ns) - 1)]

    def to_wall(self, clock_ns: int) -> int:
        return clock_ns + self.shift_at(clock_ns)

    def agrees_with(self, other: "WallMap") -> bool:
        """Slewing moves both clocks alike, so on one machine only a step changes the shift."""
        return any(abs(a - b) < _NOTABLE_STEP_NS for a in {*self._shifts} for b in {*other._shifts})

    def steps(self) -> list[tuple[int, int]]:
        """When each step was seen, on the steady clock, and its size."""
        sizes = (after - before for before, after in pairwise(self._shifts))
        steps = zip(self._starts[1:], sizes, strict=True)
        return [(at_ns, size) for at_ns, size in steps if abs(size) >= _NOTABLE_STEP_NS]

    def to_clock(self, wall_ns: int, until_ns: int | None = None) -> int:
        """A wall time that occurred twice means the later moment; a skipped one, the step.

        A moment after `until_ns` is chosen only where there is no other.
        """
        spans = pairwise([-math.inf, *self._starts[1:], math.inf])
        shown = (wall_ns - shift for shift in self._shifts)
        moments = [at for at, (start, end) in zip(shown, spans, strict=True) if start <= at < end]
        if not moments:
            pairs = zip(self._starts, self._shifts, strict=True)
            return next(start for start, shift in pairs if start + shift > wall_ns)
        return max([m for m in moments if until_ns is None or m <= until_ns] or moments)


class Line:
    """Set to the wall clock once per boot. All processes on one store and boot share it.

    It never begins before another's last known time, so successive boots do not overlap.
    """

    def __init__(self, store: Store, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        steady_ns, wall_ns = self._clock.pair()
        start_ns = max([wall_ns, *(epoch.last_ns + 1 for epoch in store.epochs())])
        self.epoch = store.claim_epoch(
            Epoch(
                id=secrets.randbits(63),
                boot_id=self._clock.boot_id(),
                shift_ns=start_ns - steady_ns,
                start_ns=start_ns,
                last_ns=start_ns,
            )
        )
        self._noted_ns = self.epoch.last_ns
        self._watch = WallWatch(self._clock)
        self._unstored: list[tuple[int, int]] = []
        self.note_wall(store)

    def now_ns(self) -> LineTime:
        return LineTime(self._clock.now_ns() + self.epoch.shift_ns, self.epoch.id)

    def note_running(self, store: Store) -> None:
        """Claim the line up to now for this epoch. Call it before storing a time."""
        now_ns = int(self.now_ns())
        store.extend_epoch(self.epoch.id, now_ns)
        self._noted_ns = now_ns

    def note_wall(self, store: Store) -> None:
        """Record it if the wall clock has stepped. What cannot be stored waits for the next call."""
        self._unstored += [(at + self.epoch.shift_ns, wall) for at, wall in self._watch.check()]
        if self._unstored:
            known = store.epoch_wall_pairs(self.epoch.id)
            shift_at = WallMap(known).shift_at
            moved = max(abs(wall - at - shift_at(at)) for at, wall in self._unstored)
            if not known or moved >= WALL_STEP_NS:
                self.note_running(store)
                store.add_wall_pairs(self._unstored, self.epoch.id)
            self._unstored = []
        if self.now_ns() - self._noted_ns >= _RUNNING_EVERY_NS:
            self.note_running(store)
