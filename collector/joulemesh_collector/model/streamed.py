"""A recording that is read a few devices at a time, so that a large one is never in memory whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.membership import families
from joulemesh_collector.model.run import Run
from joulemesh_collector.model.trace import Recording, Trace

TracesOf = Callable[[str], Sequence[Trace]]
"""Gives a device's traces, once."""


@dataclass(frozen=True)
class Streamed:
    about: Callable[[], Recording]
    """All but the traces. What was amiss with those is among its findings once they are read."""
    traces_of: TracesOf
    devices: Sequence[str]
    """In the order in which the analysis asks for them."""
    simulated: bool

    @classmethod
    def of(cls, recording: Recording) -> Self:
        held = grouped(recording.traces, lambda trace: trace.channel.device)
        about, devices = replace(recording, traces=[]), in_order(recording.run, list(held))
        simulated = any(trace.simulated for trace in recording.traces)
        return cls(lambda: about, held.__getitem__, devices, simulated)

    def traces(self) -> Iterator[Trace]:
        for device in self.devices:
            yield from self.traces_of(device)

    def whole(self) -> Recording:
        traces = list(self.traces())
        return replace(self.about(), traces=traces)


def in_order(run: Run, read: Sequence[str]) -> list[str]:
    """The run's members, then the other devices that were read."""
    members = (name for family in families(run.members()) for name in family)
    return list(dict.fromkeys([*members, *read]))
