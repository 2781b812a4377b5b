"""How each agent stands, and up to when each device's readings have come."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.live import AgentState, SourceState
from joulemesh_collector.model.source_problems import problem_of
from joulemesh_collector.pipeline.clocks.clock_mapping import Placer
from joulemesh_collector.pipeline.live import dismissals
from joulemesh_collector.pipeline.live.trails import Rows, Trail, Trails
from joulemesh_collector.store.interface import Store, Stream
from joulemesh_proto import layouts
from joulemesh_proto.channels import BYTES, WORK, Channel
from joulemesh_proto.v1 import ingest_pb2, readings_pb2

REACH_S = 3600.0
"""A counter that has fallen further behind than this skips to the present."""
FORGOTTEN_S = 86400.0
_PATIENCE_S = 120.0
_SILENT_S = 30.0
_FOLLOWED_S = 300.0
"""More new readings than these are read from rollups, by the query."""
_BATCH_S = 10.0
_FITS_PER_LOOK = 32
"""Clocks drift slowly and a fit is costly, so the agents take turns."""

Place = tuple[int, int, int]
"""A stream, one of its layouts, and a row of that."""


class Front(NamedTuple):
    """Of one or more devices, in the watch's seconds."""

    ready_s: float
    """Up to here, the agents that are waited for have delivered."""
    final_s: float
    """No more readings will come of the time before this. Infinite if all agents have stopped."""
    live: bool
    shape: tuple[object, ...]
    """It changes when an agent or a source comes, goes, fails or recovers."""


class Fronts:
    def __init__(self) -> None:
        self.by_device: dict[str, list[Front]] = defaultdict(list)
        self.named: dict[str, bool] = {}
        """Every device of an agent, metered or not, and whether one of its agents is live."""

    def of(self, devices: Iterable[str]) -> Front | None:
        """The slowest agent's, unless it has stopped or the others have long gone on without it."""
        each = [front for name in devices for front in self.by_device.get(name, ())]
        if len(each) < 2:
            return each[0] if each else None
        newest_s = max(front.ready_s for front in each)
        awaited = (
            front.ready_s
            for front in each
            if front.live or newest_s - _PATIENCE_S <= front.final_s <= newest_s
        )
        return Front(
            min(awaited, default=newest_s),
            min(front.final_s for front in each),
            any(front.live for front in each),
            tuple(front.shape for front in each),
        )


class _Source(NamedTuple):
    """What is needed of a layout at every look."""

    layout: readings_pb2.Layout
    devices: list[str]
    lags_s: dict[str, float]
    """For each device: a reading may speak of a time so long before its stamp."""

    @classmethod
    def of(cls, layout: readings_pb2.Layout) -> "_Source":
        lags_s: dict[str, float] = {}
        for channel in layouts.channels_of(layout):
            if channel.meters_energy or channel.quantity in (WORK, BYTES):
                lag_s = 2 * layout.interval_s + channel.window_s
                lags_s[channel.device] = max(lag_s, lags_s.get(channel.device, 0.0))
        # The host of a poller is no part of the cluster.
        takes_part = layout.source != "agent" and (layout.channels or not layout.optional)
        return cls(layout, [each.name for each in layout.devices if takes_part], lags_s)


class _Life:
    """One start of an agent, as of its newest batch."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.cursor, self.stamp_ns = stream, -1, 0
        self.sources: dict[int, _Source] = {}
        self.widths: dict[int, int] = {}
        self.trails = Trails()
        self.zero_ns = 0
        """Its stamp at the watch's second 0."""
        self.fitted_s = self.heard_s = self.last_s = -float("inf")
        self.offset_s: float | None = None
        self.bound_s: float | None = None
        self.lost_batches, self.silent_after_s = 0, _SILENT_S
        self.ready_s: dict[str, float] = {}
        self.devices: set[str] = set()
        self.states: list[SourceState] = []
        self.blocks: tuple[tuple[int, bool], ...] = ()
        """The layouts in use, and whether each told of a problem."""

    def stamp_at(self, seconds: float) -> int:
        return self.zero_ns + round(seconds * 1e9)

    def note(self, batch: ingest_pb2.Batch | None) -> None:
        blocks = [(each, self.sources[each.layout_id]) for each in (batch.blocks if batch else ())]
        self.blocks = tuple((block.layout_id, bool(block.problem)) for block, _ in blocks)
        self.devices = {name for _, source in blocks for name in source.devices}
        self.ready_s, states = {}, {}
        for block, (layout, _, lags_s) in blocks:
            if layout.channels or (block.problem and not layout.optional):
                problem = problem_of(block, layout) if block.problem else None
                states[layout.source] = SourceState(layout.source, problem or None)
            read_s = (block.watermark_ns - self.zero_ns) / 1e9
            for name, lag_s in lags_s.items():
                # Whole seconds let devices that are about equally far share one query.
                at_s = (read_s + 1e-6 - (0 if self.stream.final else lag_s)) // 1
                self.ready_s[name] = min(at_s, self.ready_s.get(name, at_s))
        self.states = list(states.values())
        # A flush cuts a batch short, so its length may understate the wait for the next.
        stated_s = max((each.layout.batch_ms for _, each in blocks), default=0) / 1000
        batch_s = (batch.last_ns - batch.first_ns) / 1e9 if batch else 0
        self.silent_after_s = max(_SILENT_S, 3 * batch_s, 3 * stated_s)


class Agents:
    def __init__(self, store: Store, zero_ns: int) -> None:
        """`zero_ns` of the line is the watch's second 0."""
        self._store, self._zero_ns = store, zero_ns
        self._lives: dict[int, _Life] = {}
        self._readers: dict[str, list[_Life]] = {}
        self._looked_s = 0.0

    def look(self, placer: Placer, now_s: float) -> tuple[list[AgentState], Fronts]:
        """Takes in what has been delivered since the last look."""
        streams = self._store.all_streams()
        if self._store.shared:
            # A store that is far away reads ahead for the streams that were listed so.
            listed = self._store.device_streams(list(self._store.devices()))
            streams = list({each.key: each for each in (*listed, *streams, *listed)}.values())
        lives: dict[int, _Life] = {}
        for stream in streams:
            if not stream.origin.run_id and stream.last_ns is not None:
                life = lives[stream.key] = self._lives.get(stream.key) or _Life(stream)
                life.stream = stream
        self._lives = lives
        moved = [life for life in lives.values() if life.cursor != life.stream.cursor]
        for turn, life in enumerate(sorted(moved, key=lambda life: life.fitted_s)):
            if turn < _FITS_PER_LOOK or life.cursor < 0:
                self._fit(life, placer, now_s)
        for life in moved:
            self._read(life, now_s)
        self._looked_s = now_s
        return self._states(now_s, self._refused(placer, now_s))

    def rows_of(self, channel: Channel) -> Place | None:
        """Where a channel is being read."""
        for life in self._readers.get(channel.device, ()):
            for key, _ in life.blocks:
                for row, each in enumerate(life.sources[key].layout.channels):
                    if each.name == channel.name and each.device == channel.device:
                        return life.stream.key, key, row
        return None

    def trail(self, rows: Rows, like: Channel, step_s: float, since_s: float) -> Trail | None:
        """One that holds all that has come since then. None if that is not plain."""
        if (life := self._lives.get(rows.stream)) is None:
            return None
        trail = life.trails.by_rows.get(rows)
        if trail is None or trail.since_s > since_s:
            start_ns = life.stamp_at(since_s - 2 * step_s)
            batches = list(self._store.batches(rows.stream, start_ns, life.stamp_ns))
            self._know_layouts(life, batches)
            trail = life.trails.by_rows[rows] = Trail(rows, like, step_s, since_s, start_ns)
            life.trails.extend(batches, life.widths, life.zero_ns, trail)
        trail.keep(since_s)
        return life.trails.by_rows.get(rows)

    def _fit(self, life: _Life, placer: Placer, now_s: float) -> None:
        now_ns, stamp_ns = self._zero_ns + round(now_s * 1e9), life.stream.last_ns or 0
        clock = placer.clock(life.stream, (now_ns, now_ns))
        last_ns = clock.to_line(stamp_ns)
        walls_ns = clock.wall.shift_at(stamp_ns) - placer.wall.shift_at(last_ns)
        life.lost_batches = sum(loss.batches for loss in self._store.losses(life.stream.key))
        life.zero_ns, life.fitted_s = stamp_ns - (last_ns - self._zero_ns), now_s
        life.offset_s = (stamp_ns - last_ns + walls_ns) / 1e9 if clock.fit else None
        life.bound_s = clock.bound_s(stamp_ns)

    def _read(self, life: _Life, now_s: float) -> None:
        stream, stamp_ns = life.stream, life.stream.last_ns or 0
        last_s, batches = (stamp_ns - life.zero_ns) / 1e9, []
        if last_s - life.last_s > _FOLLOWED_S:
            life.trails.by_rows.clear()
        elif life.trails.by_rows:
            start_ns = life.stamp_ns + 1
            if self._store.shared:
                # The same time of every stream, so that they are fetched together.
                start_ns = min(start_ns, life.stamp_at(self._looked_s - _BATCH_S))
            found = self._store.batches(stream.key, start_ns, max(stamp_ns, life.stamp_at(now_s)))
            batches = [
                each
                for each in found
                if (each.last_ns > life.stamp_ns if each.chunk else each.sequence > life.cursor)
            ]
        newest = next((each for each in batches if each.sequence == stream.cursor), None)
        newest = newest or self._store.last_batch(stream.key)
        self._know_layouts(life, [*batches, newest] if newest else batches)
        life.trails.extend(batches, life.widths, life.zero_ns)
        life.note(newest)
        life.heard_s = last_s if life.cursor < 0 else now_s
        life.cursor, life.stamp_ns, life.last_s = stream.cursor, stamp_ns, last_s

    def _know_layouts(self, life: _Life, batches: list[ingest_pb2.Batch]) -> None:
        if any(block.layout_id not in life.sources for each in batches for block in each.blocks):
            for layout in self._store.layouts(life.stream.key):
                if layout.id not in life.sources:
                    life.sources[layout.id] = _Source.of(layout)
                    life.widths[layout.id] = len(layout.channels)

    def _refused(self, placer: Placer, now_s: float) -> set[str]:
        """A refused agent tries again every few seconds, for as long as it runs."""
        since_ns = self._zero_ns + round((now_s - _SILENT_S) * 1e9)
        return {
            name
            for name, (_, last_ns) in self._store.refusals()
            if last_ns + placer.home.bridge_at(last_ns).shift_ns >= since_ns
        }

    def _states(self, now_s: float, refused: set[str]) -> tuple[list[AgentState], Fronts]:
        dismissed = dismissals.load(self._store)
        by_agent = grouped(self._lives.values(), lambda life: life.stream.origin.agent)
        states, fronts, self._readers = [], Fronts(), defaultdict(list)
        for name, lives in sorted(by_agent.items()):
            life = max(lives, key=lambda life: life.last_s)
            if (behind_s := max(0.0, now_s - life.last_s)) > FORGOTTEN_S:
                continue
            stopped = life.stream.final
            live = not stopped and behind_s <= life.silent_after_s
            # The spool of a start that was killed is delivered by the next.
            earlier = [
                each
                for each in lives
                if each is not life and not each.stream.final and now_s - each.heard_s < _PATIENCE_S
            ]
            shape = life.stream.key, life.blocks, live, [each.cursor for each in earlier]
            for device, ready_s in life.ready_s.items():
                final_s = min([float("inf") if stopped else ready_s, *(e.last_s for e in earlier)])
                fronts.by_device[device].append(Front(ready_s, final_s, live, shape))
                self._readers[device].append(life)
            if not live and dismissed.get(name) == dismissals.delivered(e.stream for e in lives):
                continue
            states.append(
                AgentState(
                    name=name,
                    version=life.stream.origin.version,
                    state="stopped" if stopped else "live" if live else "silent",
                    behind_s=behind_s,
                    clock_offset_s=life.offset_s,
                    clock_bound_s=life.bound_s,
                    lost_batches=sum(each.lost_batches for each in lives),
                    sources=life.states,
                    second_refused=name in refused,
                )
            )
            for device in life.devices or [name]:
                fronts.named[device] = fronts.named.get(device, False) or live
        return states, fronts
