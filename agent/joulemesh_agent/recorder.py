"""Runs the samplers and cuts what they read, with marks and clock data, into numbered batches."""

import logging
import os
import secrets
import threading
import time
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

from joulemesh_agent import zone
from joulemesh_agent.sampler import Sampler, Ticks
from joulemesh_agent.sources.base import Source
from joulemesh_proto import __version__, bursts, codec, limits
from joulemesh_proto.channels import Channel, Role
from joulemesh_proto.clock import Clock, WallWatch
from joulemesh_proto.layouts import make_layout
from joulemesh_proto.v1 import ingest_pb2, marks_pb2, readings_pb2

log = logging.getLogger(__name__)

_PRESENCE_LAYOUT = 0
_WALL_CHECK_S = 1.0
_FLUSH_PATIENCE_S = 0.3
_STALLED_S = 60.0


class Sink(Protocol):
    """Where batches go. A layout is added before the first batch that uses it."""

    def add_layout(self, layout: readings_pb2.Layout) -> None: ...

    def append(self, batch: ingest_pb2.Batch) -> None: ...


def new_origin(node: str, clock: Clock, run_id: str = "") -> ingest_pb2.Origin:
    return ingest_pb2.Origin(
        spool_id=secrets.token_hex(12),
        agent=node,
        timebase=ingest_pb2.TIMEBASE_BOOT,
        boot_id=clock.boot_id(),
        run_id=run_id,
        version=__version__,
        timezone=zone.name(),
        utc_offset_s=zone.utc_offset_s(),
        cpus=os.cpu_count() or 0,
    )


class Recorder:
    """Records while it is entered. Its methods may be called from any thread."""

    def __init__(
        self,
        node: str,
        sources: Sequence[Source[Any]],
        sink: Sink,
        clock: Clock,
        *,
        batch_s: float = 5.0,
        optional: bool = False,
    ) -> None:
        """With `optional`, sources that find no hardware are no problem."""
        self._node = node
        self._sink = sink
        self._clock = clock
        self._batch_s = batch_s
        self._changed = threading.Condition()
        self.samplers = [
            Sampler(source, clock, optional=optional, on_edge=self._notify) for source in sources
        ]
        self._layouts: dict[tuple[Sampler, bool, tuple[Channel, ...]], int] = {}
        self._wall = WallWatch(clock)
        self._extras = ingest_pb2.Batch()
        self._sequence = 0
        self._edge_ns = self._started_ns = clock.now_ns()
        self._flush_wanted = False
        self._stopping = False
        self._turned_s = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)

    def __enter__(self) -> Self:
        # An agent that reads nothing on its own node still says that it is there.
        read_here = any(self._node in sampler.source.devices for sampler in self.samplers)
        devices: dict[str, Role] = {} if read_here else {self._node: "node"}
        presence = make_layout(_PRESENCE_LAYOUT, "agent", devices, ())
        presence.batch_ms = round(self._batch_s * 1000)
        self._sink.add_layout(presence)
        for sampler in self.samplers:
            sampler.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join()
        for sampler in self.samplers:
            sampler.stop()
        self._cut(final=True)
        deadline = time.monotonic() + (2.0 if self._edge_read() else 0.2)
        for sampler in self.samplers:
            sampler.join(max(0.0, deadline - time.monotonic()))

    def alive(self) -> bool:
        """Whether its loop still turns. A sensor that hangs, or an absent collector, is no matter."""
        return self._thread.is_alive() and time.monotonic() - self._turned_s < _STALLED_S

    def read_edge(self) -> None:
        """Have every source read now, as a run begins or ends."""
        self._edge_ns = self._clock.now_ns()
        for sampler in self.samplers:
            sampler.read_edge()

    def await_edge(self, timeout_s: float) -> bool:
        """Wait until every source has read, or failed to, since the start or `read_edge`."""
        with self._changed:
            return self._changed.wait_for(self._edge_read, timeout_s)

    def flush(self) -> None:
        """Cut a batch as soon as the last edge has been read."""
        with self._changed:
            self._flush_wanted = True
            self._changed.notify_all()

    def add_marks(self, marks: Iterable[marks_pb2.Mark]) -> None:
        with self._changed:
            self._extras.marks.extend(marks)

    def add_exchange(self, exchange: ingest_pb2.Exchange) -> None:
        with self._changed:
            self._extras.exchanges.append(exchange)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _edge_read(self) -> bool:
        return all(sampler.watermark_ns() >= self._edge_ns for sampler in self.samplers)

    def _run(self) -> None:
        due = time.monotonic() + bursts.next_batch_s(self._batch_s, time.time())
        owed = False
        while True:
            self._turned_s = time.monotonic()
            self._check_wall()
            wait_s = min(due - time.monotonic(), _FLUSH_PATIENCE_S if owed else _WALL_CHECK_S)
            with self._changed:
                self._changed.wait_for(lambda: self._flush_wanted or self._stopping, wait_s)
                flush, self._flush_wanted = self._flush_wanted, False
                if flush:
                    self._changed.wait_for(self._edge_read, _FLUSH_PATIENCE_S)
            if self._stopping:
                return
            edge_read = self._edge_read()
            if flush or (owed and edge_read) or time.monotonic() >= due or self._half_full():
                # A slow source does not hold the others back: its reading follows in a later batch.
                owed = (flush or owed) and not edge_read
                self._cut()
                due = time.monotonic() + bursts.next_batch_s(self._batch_s, time.time())

    def _half_full(self) -> bool:
        return 2 * sum(each.held_values() for each in self.samplers) > limits.VALUES_PER_BATCH

    def _check_wall(self) -> None:
        for clock_ns, wall_ns in self._wall.check():
            with self._changed:
                self._extras.wall_pairs.add(clock_ns=clock_ns, wall_ns=wall_ns)

    def _cut(self, *, final: bool = False) -> None:
        self._check_wall()
        with self._changed:
            batch, self._extras = self._extras, ingest_pb2.Batch()
        self._sequence += 1
        batch.sequence, batch.final = self._sequence, final
        try:
            self._fill(batch)
            self._sink.append(batch)
        except Exception as error:
            # The hole in the numbers shows in reports. Marks and clocks get another chance.
            log.error("batch %d is lost: %s", batch.sequence, error)
            with self._changed:
                self._extras.marks.extend(batch.marks)
                self._extras.wall_pairs.extend(batch.wall_pairs)

    def _fill(self, batch: ingest_pb2.Batch) -> None:
        columns = array("q")
        stamps = [self._started_ns] if batch.sequence == 1 else []
        for sampler in self.samplers:
            harvest = sampler.take()
            for ticks in harvest.ticks:
                batch.blocks.add(
                    layout_id=self._layout_id(sampler, ticks),
                    ticks=len(ticks),
                    watermark_ns=harvest.watermark_ns,
                )
                for column in range(ticks.width):
                    columns.extend(ticks.rows[column :: ticks.width])
                stamps += ticks.rows[:: ticks.width]
            batch.blocks[-1].problem = harvest.problem
        stamps.append(self._clock.now_ns())
        batch.blocks.add(layout_id=_PRESENCE_LAYOUT, watermark_ns=stamps[-1])
        batch.first_ns, batch.last_ns = min(stamps), max(stamps)
        batch.columns = codec.pack(columns)

    def _layout_id(self, sampler: Sampler, ticks: Ticks) -> int:
        optional = sampler.optional
        key = sampler, optional, ticks.channels
        if key not in self._layouts:
            layout = sampler.layout(len(self._layouts) + 1, ticks.channels)
            layout.optional, layout.own_words = optional, True
            self._sink.add_layout(layout)
            self._layouts[key] = layout.id
        return self._layouts[key]
