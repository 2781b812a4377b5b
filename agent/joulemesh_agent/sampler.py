"""Reads one source on a fixed grid, on a thread of its own, and keeps the ticks until taken."""

import logging
import threading
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from joulemesh_agent.sources.base import AbsentError, Sample, Source, SourceError, UnreadableError
from joulemesh_agent.sources.local_log import unforeseen
from joulemesh_agent.spool import fits_a_message
from joulemesh_proto.channels import Channel
from joulemesh_proto.clock import Clock
from joulemesh_proto.codec import CodecError, quantize
from joulemesh_proto.layouts import check_layout, make_layout
from joulemesh_proto.v1.readings_pb2 import Layout

log = logging.getLogger(__name__)

_RETRY_FAILED_NS = 10**9
_RETRY_ABSENT_NS = 10 * 10**9
_EDGE_SPACING_NS = 50_000_000
_PROBLEM_LENGTH = 1000

Tap = Callable[["Sampler", tuple[Channel, ...], list[int]], None]
"""Is shown each row of `Ticks` as it is read. It must not block."""


@dataclass
class Ticks:
    """Consecutive reads of the same channels. Each row is a stamp, then a value per channel."""

    channels: tuple[Channel, ...]
    rows: "array[int]" = field(default_factory=lambda: array("q"))

    @property
    def width(self) -> int:
        return len(self.channels) + 1

    def __len__(self) -> int:
        return len(self.rows) // self.width


@dataclass(frozen=True)
class Harvest:
    ticks: list[Ticks]
    """Never empty: the last one has the source's present channels, even with no rows."""
    watermark_ns: int
    problem: str


def explain(source: Source[Any], error: Exception) -> str:
    """A failed read in one line, also where the source did not foresee the failure."""
    return str(error) if isinstance(error, SourceError) else unforeseen(source.identity, error)


def _quantized(sample: Sample) -> list[int]:
    return [quantize(value, channel.resolution) for channel, value in sample.items()]


class Sampler:
    def __init__(
        self, source: Source[Any], clock: Clock, *, optional: bool, on_edge: Callable[[], None]
    ) -> None:
        """An `optional` source may be absent without complaint. `on_edge` follows an edge read."""
        self.source = source
        self._clock = clock
        self.optional: bool = optional or source.config.optional
        self.errors = 0
        self.tap: Tap | None = None
        self._on_edge = on_edge
        self._interval_ns: int = round(source.config.interval_s * 1e9)
        self._timeout_ns = round(source.config.timeout_s * 1e9)
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name=source.identity, daemon=True)
        self._ticks = [Ticks(tuple(source.promised))]
        self._checked: tuple[Channel, ...] = ()
        self._edge_wanted = True
        self._reading_since_ns: int | None = None
        self._watermark_ns = clock.now_ns() - 1
        self._usual_read_ns = 0
        self._healthy = False
        self._problem = ""
        self._problem_since_take = ""
        self._stopping = False

    def start(self) -> None:
        self._thread.start()

    def read_edge(self) -> None:
        """Ask for a full read now, off the grid."""
        with self._lock:
            self._edge_wanted = True
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def join(self, timeout_s: float) -> None:
        if not self._hanging():
            self._thread.join(timeout_s)

    def layout(self, number: int, channels: tuple[Channel, ...]) -> Layout:
        source = self.source
        return make_layout(
            number,
            source.identity,
            source.devices,
            tuple(map(source.as_stated, channels)),
            interval_s=source.config.interval_s,
            simulated=source.simulated,
        )

    def held_values(self) -> int:
        return sum(len(ticks.rows) for ticks in self._ticks)

    def watermark_ns(self) -> int:
        """No later reading has an earlier stamp, and a working source has one at or after it."""
        return self._clock.now_ns() if self._hanging() else self._watermark_ns

    def take(self) -> Harvest:
        with self._lock:
            ticks, self._ticks = self._ticks, [Ticks(self._ticks[-1].channels)]
            problem = self._problem or self._problem_since_take
            if self._hanging():
                problem = f"no answer within {self.source.config.timeout_s:g} s"
            self._problem_since_take = ""
            return Harvest(ticks, self.watermark_ns(), problem)

    def _hanging(self) -> bool:
        since = self._reading_since_ns
        return since is not None and self._clock.now_ns() - since > self._timeout_ns

    def _run(self) -> None:
        origin = due = began = self._clock.now_ns()
        began -= _EDGE_SPACING_NS
        while not self._stopping:
            soonest = min(due, began + _EDGE_SPACING_NS) if self._edge_wanted else due
            if (wait_ns := soonest - self._clock.now_ns()) > 0:
                self._wake.wait(wait_ns / 1e9)
                self._wake.clear()
                continue
            with self._lock:
                edge, self._edge_wanted = self._edge_wanted, False
                began = self._reading_since_ns = self._clock.now_ns()
            pause_ns = self._read(began, edge)
            if edge:
                self._on_edge()
            earliest = max(self._clock.now_ns(), began + pause_ns)
            due = earliest + self._interval_ns - (earliest - origin) % self._interval_ns
        self.source.close()

    def _read(self, began: int, edge: bool) -> int:
        """Read once. Returns the least time from `began` to the next read."""
        try:
            sample = self.source.read(edge=edge)
            returned = self._clock.now_ns()
            channels = self._check(tuple(sample))
            shift_ns = returned - time.monotonic_ns()
            rows = [(at + shift_ns, _quantized(each)) for at, each in self.source.timed]
            values = _quantized(sample)
        except AbsentError as error:
            self._fail("" if self.optional else str(error))
            return _RETRY_ABSENT_NS
        except Exception as error:
            self.optional = self.optional and not isinstance(error, UnreadableError)
            self._fail(explain(self.source, error))
            return _RETRY_FAILED_NS - self._interval_ns // 2
        with self._lock:
            # Under the lock, so that no watermark handed out for a hang has passed this reading.
            if not self._hanging():
                self._record(channels, rows or [(self._stamp(began, returned), values)])
                return 0
        self._fail(f"no answer within {self.source.config.timeout_s:g} s")
        return 0

    def _check(self, channels: tuple[Channel, ...]) -> tuple[Channel, ...]:
        """A layout that the collector refuses would take the other sources' readings with it."""
        if channels != self._checked:
            try:
                layout = make_layout(0, self.source.identity, self.source.devices, channels)
                check_layout(layout)
                if not fits_a_message(layout):
                    raise CodecError("the description of its channels is over the message limit")
            except (CodecError, ValueError) as error:
                raise SourceError(f"its readings cannot be stored: {error}") from None
            self._checked = channels
        return channels

    def _stamp(self, began: int, ended: int) -> int:
        if self._healthy:
            self._usual_read_ns = ended - began
        # A read that had to connect or log in first took its reading at the end.
        return ended - min(self._usual_read_ns, ended - began) // 2

    def _record(self, channels: tuple[Channel, ...], rows: list[tuple[int, list[int]]]) -> None:
        if channels != self._ticks[-1].channels:
            self._ticks = [*filter(len, self._ticks), Ticks(channels)]
        stamp = self._watermark_ns
        for taken, values in rows:
            # A reading that came unasked may be moments older than the watermark of a failed read.
            stamp = max(stamp, taken)
            stamp += -stamp % 1000  # Whole microseconds compress better, and no sensor is finer.
            self._ticks[-1].rows.extend(row := [stamp, *values])
            if self.tap:
                self.tap(self, channels, row)
        self._healthy = True
        self._settle(stamp, self.source.problem)

    def _fail(self, problem: str) -> None:
        with self._lock:
            self._healthy = False
            self._settle(self._clock.now_ns(), problem)

    def _settle(self, watermark_ns: int, problem: str) -> None:
        # It may quote a device or a file name, and the wire takes only valid UTF-8.
        problem = problem[:_PROBLEM_LENGTH].encode(errors="replace").decode()
        if problem and not self._problem:
            log.warning("%s: %s", self.source.identity, problem)
        elif self._problem and not problem:
            log.info("%s: works again", self.source.identity)
        self._problem = problem
        self.errors += bool(problem)
        self._problem_since_take = problem or self._problem_since_take
        self._watermark_ns = watermark_ns
        self._reading_since_ns = None
