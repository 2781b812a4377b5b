"""An embedded run's energy so far, from readings that have not been stored yet."""

import threading
from collections import deque
from itertools import groupby
from typing import TYPE_CHECKING

from joulemesh.marks.progress import Figures
from joulemesh_agent.sampler import Sampler
from joulemesh_collector.model.marks import from_marks
from joulemesh_proto.channels import Channel
from joulemesh_proto.v1.marks_pb2 import Mark, RunOpened
from joulemesh_proto.v1.readings_pb2 import Layout

if TYPE_CHECKING:
    from joulemesh_collector.pipeline.live.running_total import RunningTotal

_MOST_WAITING = 2000

_Key = tuple[Sampler, tuple[Channel, ...]]


class OwnTotal:
    def __init__(self, opened: RunOpened) -> None:
        self.start_ns = 0
        self.more_gpus: list[str] = []
        """Those of the ranks that came later."""
        self._opened = opened
        self._waiting: deque[tuple[_Key, list[int]]] = deque()
        self._layouts: dict[_Key, Layout] = {}
        self._total: RunningTotal | None = None
        self._lock = threading.Lock()

    def note(self, sampler: Sampler, channels: tuple[Channel, ...], row: list[int]) -> None:
        """From the samplers' threads."""
        if any(channel.meters_energy for channel in channels):
            self._waiting.append(((sampler, channels), row))

    def at_start(self) -> Figures:
        """It needs no NumPy, which a short block then never loads."""
        sources = [sampler.source for (sampler, _), _ in self._waiting.copy()]
        return Figures(
            at_ns=self.start_ns,
            energy_j=0.0 if sources else None,
            simulated=any(source.simulated for source in sources),
        )

    @property
    def crowded(self) -> bool:
        """Where nobody asks, `until` must be called now and then, or readings pile up."""
        return len(self._waiting) > _MOST_WAITING

    def until(self, now_ns: int, work: dict[str, float] | None = None) -> Figures:
        with self._lock:
            total = self._caught_up()
            total.own(self.more_gpus)
            energy = total.until(now_ns)
        return Figures(
            at_ns=now_ns,
            duration_s=(now_ns - self.start_ns) / 1e9,
            energy_j=energy.total_j if energy else None,
            own_gpus_j=energy.own_gpus_j if energy else None,
            boundary=energy.boundary if energy else None,
            simulated=total.simulated,
            work=work,
        )

    def _caught_up(self) -> "RunningTotal":
        from joulemesh_collector.pipeline.live.running_total import RunningTotal

        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if self._total is None:
            opening = self.start_ns, Mark(opened=self._opened)
            self._total = RunningTotal(from_marks([opening], self.start_ns))
        # The sort is stable, so each source's readings stay in order.
        waiting.sort(key=lambda each: id(each[0][0]))
        for key, same in groupby(waiting, key=lambda each: each[0]):
            if key not in self._layouts:
                self._layouts[key] = key[0].layout(len(self._layouts), key[1])
            self._total.add(self._layouts[key], [row for _, row in same])
        return self._total
