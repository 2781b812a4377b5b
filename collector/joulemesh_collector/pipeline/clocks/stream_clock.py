"""Converts between one stream's stamps and the line."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from joulemesh_collector.model.run import Window
from joulemesh_collector.model.trace import Stamps
from joulemesh_collector.pipeline.clocks.clock_fit import ClockFit
from joulemesh_collector.pipeline.clocks.timebase import WallMap
from joulemesh_proto.layouts import STAMP_LIMIT_NS


class Basis(NamedTuple):
    """The stored exchanges that a clock was fitted to."""

    streams: tuple[int, ...] = ()
    asked: tuple[Window, ...] = ()
    """The stamps for which `Store.exchanges` gives them."""
    reach: tuple[int, ...] = ()
    """When the first and the last came, on the line."""
    carried: tuple[tuple[int, int], ...] = ()
    """The epochs and times of those that came on another line."""


_FEW = 8
"""Up to this many stamps are quicker one by one than as an array."""


@dataclass(eq=False)
class StreamClock:
    """One stream's clock around a window: by a fit of exchanges, or else by a fixed shift."""

    wall: WallMap
    shift_ns: int
    fit: ClockFit | None = None
    """None where no exchange tells, and wall clocks place the stamps."""
    basis: Basis = field(default_factory=Basis)
    bounded: bool = False
    _stamps: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shift_ns = _in_range(self.shift_ns)

    def place(self, stamps_ns: Stamps) -> Stamps:
        return self.fit.place(stamps_ns) if self.fit else stamps_ns + self.shift_ns

    def to_line(self, stamp_ns: int) -> int:
        return _in_range(self._placed(_in_range(stamp_ns)))

    def to_stamp(self, line_ns: int) -> int:
        if (line_ns := _in_range(line_ns)) not in self._stamps:
            stamp_ns = line_ns - self.shift_ns
            for _ in range(2):
                stamp_ns += line_ns - self._placed(stamp_ns)
            self._stamps[line_ns] = _in_range(stamp_ns)
        return self._stamps[line_ns]

    def to_stamps(self, line_ns: Sequence[int]) -> list[int]:
        if len(line_ns) <= _FEW:
            return [self.to_stamp(each) for each in line_ns]
        stamps_ns = (wanted_ns := np.array(line_ns)) - self.shift_ns
        for _ in range(2):
            stamps_ns += wanted_ns - self.place(stamps_ns)
        return list(stamps_ns.tolist())

    def bounds_s(self, stamps_ns: Sequence[int]) -> list[float] | None:
        if not (self.fit and self.bounded):
            return None
        if len(stamps_ns) <= _FEW:
            return [self.fit.bound_s(each) for each in stamps_ns]
        return list(self.fit.bounds_s(np.array(stamps_ns)).tolist())

    def bound_s(self, stamp_ns: int) -> float | None:
        return self.fit.bound_s(stamp_ns) if self.fit and self.bounded else None

    def _placed(self, stamp_ns: int) -> int:
        return self.fit.to_line(stamp_ns) if self.fit else stamp_ns + self.shift_ns


def _in_range(at_ns: int) -> int:
    """A clock that is wrong by centuries must not overflow the report of a run near it."""
    if -STAMP_LIMIT_NS < at_ns < STAMP_LIMIT_NS:
        return at_ns
    return max(1 - STAMP_LIMIT_NS, min(at_ns, STAMP_LIMIT_NS - 1))
