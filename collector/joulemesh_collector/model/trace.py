"""Readings on one time line, and all that is known about one run."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Run
from joulemesh_proto.channels import Channel, Role

Stamps = NDArray[np.int64]
Floats = NDArray[np.float64]


class Means(NamedTuple):
    """What is left of a channel over a stretch whose readings were thinned."""

    knots_ns: Stamps
    rates: Floats
    """The mean between each two knots."""
    strays: Floats
    """For each, the most by which the running total left its straight line."""
    flags: NDArray[np.uint8]
    """For each, 1 if any part of it is measured, plus 2 if its whole is."""
    first: float
    last: float
    """These two are readings."""
    readings: int
    variance: float
    """Of its integral, from the time between the readings."""
    lag_s: float
    stalls: list[tuple[float, float, float, float]]
    """In seconds since its first knot."""


class Trace(msgspec.Struct, gc=False):
    """One channel's readings. They may be out of order, repeat a stamp, or be none at all."""

    channel: Channel
    stamps_ns: Stamps
    values: Floats
    """In SI units and finite: a missing reading has no entry."""
    source: str = ""
    """The agent's source or the file that they came from."""
    interval_s: float = 0.0
    """How often a live source was asked; 0 for a file."""
    simulated: bool = False
    thinned: tuple[Means, ...] = ()
    """For the times of which it no longer has the readings."""


@dataclass(frozen=True)
class DeviceClock:
    """How the clock of a device's agent stood during a run."""

    offset_s: float | None
    """Its wall clock minus the collector's."""
    bound_s: float | None
    """How far its readings may be misplaced at the run's edges."""


@dataclass(frozen=True)
class Recording:
    """The input of the analysis, whether it came from files or from a store."""

    run: Run
    traces: list[Trace]
    roles: dict[str, Role] = field(default_factory=dict)
    """As the sources gave them. The system description overrides them."""
    clocks: dict[str, DeviceClock] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    complete: bool = True
    wall_shift_ns: int = 0
    """Added to a stamp, it gives Unix time."""
