"""Puts the stamps of stored streams and marks on one line."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import repeat
from typing import NamedTuple, Self

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.model.marks import phases_of
from joulemesh_collector.model.run import Window
from joulemesh_collector.pipeline.clocks.agent_bridges import same_clock
from joulemesh_collector.pipeline.clocks.clock_fit import ClockFit
from joulemesh_collector.pipeline.clocks.epochs import HomeLine, at_wall_time, epoch_at
from joulemesh_collector.pipeline.clocks.stream_clock import Basis, StreamClock
from joulemesh_collector.pipeline.clocks.timebase import LineTime, WallMap
from joulemesh_collector.store.interface import ClockExchange, Store, StoredMark, Stream
from joulemesh_proto.v1.ingest_pb2 import Origin
from joulemesh_proto.v1.marks_pb2 import LogRead

_ROUGH_NS = 30 * 10**9
"""Exchanges are fetched with a few on each side, which makes up for a guess that is this far off."""
_AT_ONCE, _MOST_FITS = 128, 3


class Edge(NamedTuple):
    """Where a run or a phase may begin or end, and how that is known."""

    line_ns: int
    bound_s: float | None
    stream: int | None = None
    """Whose own readings it is exact for, as they were stamped by the same clock."""
    basis: Basis = Basis()


class NodeTime(NamedTuple):
    wall_ns: int
    bound_s: float | None
    origin: Origin
    """Of the agent's life at that time, or the nearest."""


class Placer:
    """The line of one run. No answer depends on what it was asked before.

    A run with streams of its own (an import, an embedded run) has one clock throughout and takes
    that clock's wall time as its line. Any other run is on the line of the epoch in which it opened.
    """

    def __init__(self, store: Store, run_id: str = "", now_ns: int | None = None) -> None:
        """With no run, or no marks to go by, it takes the line that `now_ns` is on."""
        self._store = store
        self.run_id = run_id
        """Of a run that is part of a measured command, that command's."""
        self.own_streams = store.run_streams(run_id) if run_id else []
        self.log: LogRead | None = None
        self._marks = store.marks(run_id) if run_id else []
        self._marked: dict[int | None, list[int]] = {}
        self._opened_ns = now_ns
        self._unmarked: tuple[int, ...] = ()
        for stream, mark in self._marks:
            if stream is None and mark.HasField("opened"):
                self._opened_ns = LineTime(mark.at_ns, mark.epoch)
            if not mark.HasField("log"):
                self._marked.setdefault(stream, []).append(
                    LineTime(mark.at_ns, mark.epoch) if stream is None else mark.at_ns
                )
        self._mark_clocks: dict[int, StreamClock] = {}
        self.home = HomeLine(store, self._home_epoch())
        self.wall = WallMap([]) if self.own_streams else self.home.wall

    def with_edges(self, *times_ns: int, log: LogRead | None = None) -> Self:
        """The same line, with edges that no mark gives: times of collectors' lines, or a log's."""
        other = copy(self)
        other._unmarked, other.log = self._unmarked + times_ns, self.log if log is None else log
        vars(other).pop("edges", None)
        return other

    @cached_property
    def edges(self) -> dict[int, list[Edge]]:
        """Whatever may be an edge of the run, by its time. A run with one clock has no doubt."""
        return dict(grouped(() if self.own_streams else self._edges(), lambda edge: edge.line_ns))

    def clock(self, stream: Stream, window: Window) -> StreamClock:
        return self._corrected(stream, window, self._guessed(stream, window))

    def clocks(self, streams: Sequence[Stream], window: Window) -> Iterator[StreamClock]:
        for first in range(0, len(streams), _AT_ONCE):
            some = streams[first : first + _AT_ONCE]
            guessed = [self._guessed(stream, window) for stream in some]
            ClockFit.together(each.fit for each in guessed if each.fit)
            yield from map(self._corrected, some, repeat(window), guessed)

    def around(self, stream: Stream, stamps: Sequence[int]) -> StreamClock:
        """Its clock near these stamps of its own, whose times on the line are not known yet."""
        store, first_ns = self._store, min(stamps)
        if not self.own_streams and (sources := _exchangers(store, stream)):
            return _fitted(store, self.home, stream, sources, (first_ns, max(stamps)))
        wall_ns = WallMap(store.wall_pairs(stream.key)).to_wall(first_ns)
        return self._by_wall(stream, self.wall.to_clock(wall_ns))

    def to_line(self, stream: Stream, stamp_ns: int) -> int:
        return self.around(stream, [stamp_ns]).to_line(stamp_ns)

    def _guessed(self, stream: Stream, window: Window) -> StreamClock:
        store, (start_ns, end_ns), sources = self._store, window, [stream.key]
        guess_ns = None if stream.origin.run_id else store.stamp_near(stream.key, start_ns)
        if guess_ns is None:
            if not (sources := _exchangers(store, stream)):
                return self._by_wall(stream, start_ns)
            guess_ns = store.stamp_near(sources[0], start_ns) or 0
        return _fitted(store, self.home, stream, sources, (guess_ns, guess_ns + end_ns - start_ns))

    def _corrected(self, stream: Stream, window: Window, clock: StreamClock) -> StreamClock:
        """The guess ignores epochs, whose lines may lie hours apart."""
        sources, asked, *_ = clock.basis
        while 0 < len(asked) < _MOST_FITS:
            if abs((since := clock.to_stamp(window[0])) - asked[-1][0]) < _ROUGH_NS:
                break
            asked += ((since, since + window[1] - window[0]),)
            clock = _fitted(self._store, self.home, stream, sources, *asked)
        return clock

    def from_collector(self, line_ns: int) -> int:
        if self.own_streams:
            return self.home.wall_time(line_ns)
        return line_ns + self.home.bridge_at(line_ns).shift_ns

    def mark_time(self, stored: StoredMark) -> int:
        if stored.stream is None:
            return self.from_collector(LineTime(stored.mark.at_ns, stored.mark.epoch))
        return self._mark_clock(stored.stream, stored.mark.at_ns).to_line(stored.mark.at_ns)

    def from_node(self, agent: str, walls_ns: Collection[int]) -> dict[int, Edge] | None:
        """Places edges that a node's wall clock gave. None if that agent has delivered nothing."""
        if not (lives := _lives(self.own_streams or self._store.agent_streams(agent), self._store)):
            return None
        moments = {wall_ns: _moment(lives, wall_ns) for wall_ns in walls_ns}
        placed = {}
        for key, stream in {each.stream.key: each.stream for each in moments.values()}.items():
            own = {wall_ns: each for wall_ns, each in moments.items() if each.stream.key == key}
            clock = self.around(stream, [each.stamp_ns for each in own.values()])
            for wall_ns, (_, stamp_ns, watched) in own.items():
                bound_s = 0.0 if self.own_streams else clock.bound_s(stamp_ns) if watched else None
                exact_for = key if watched else None
                placed[wall_ns] = Edge(clock.to_line(stamp_ns), bound_s, exact_for, clock.basis)
        return placed

    def to_node(self, agent: str, line_ns: int) -> NodeTime | None:
        """What a node's wall clock showed then. None if that agent has delivered nothing."""
        lives = _lives(self.own_streams or self._store.agent_streams(agent), self._store)
        found = []
        for stream, wall, first_ns, last_ns in reversed(lives):
            clock = self.clock(stream, (line_ns, line_ns))
            stamp_ns = clock.to_stamp(line_ns)
            bound_s = 0.0 if self.own_streams else clock.bound_s(stamp_ns)
            time = NodeTime(wall.to_wall(stamp_ns), bound_s, stream.origin)
            found.append((max(0, first_ns - stamp_ns, stamp_ns - last_ns), time))
        return min(found, key=lambda each: each[0])[1] if found else None

    def edge_bound_s(self, edge_ns: int, stream: int) -> float | None:
        """How far the marks placed at an edge may be off, but for those of `stream` itself."""
        bounds = [each.bound_s for each in self.edges.get(edge_ns, ()) if each.stream != stream]
        return None if None in bounds else max(filter(None, bounds), default=0.0)

    def own_end(self) -> int | None:
        """When the last of the run's own streams was last heard of."""
        ends = [self.to_line(s, s.last_ns) for s in self.own_streams if s.last_ns is not None]
        return max(ends, default=None)

    def _edges(self) -> Iterator[Edge]:
        events = [each for each in self._marks if not each.mark.HasField("log")]
        signs_of_life = [each for each in events if each.mark.HasField("alive")]
        events = [each for each in events if not each.mark.HasField("alive")] + signs_of_life[-1:]
        for key, mark in events:
            if key is None:
                yield self._bridged(LineTime(mark.at_ns, mark.epoch))
            else:
                clock = self._mark_clock(key, mark.at_ns)
                line_ns = clock.to_line(mark.at_ns)
                if mark.by_wall:
                    yield Edge(line_ns, None, None, clock.basis)
                else:
                    yield Edge(line_ns, clock.bound_s(mark.at_ns), key, clock.basis)
        yield from map(self._bridged, self._unmarked)
        if self.log is not None:
            logged = {at for phase in phases_of(self.log) for each in phase.windows for at in each}
            yield from (self.from_node(self.log.node, logged) or {}).values()

    def _bridged(self, line_ns: int) -> Edge:
        shift_ns, bound_s = self.home.bridge_at(line_ns)
        return Edge(line_ns + shift_ns, bound_s)

    def _mark_clock(self, key: int, at_ns: int) -> StreamClock:
        if key not in self._mark_clocks:
            stream, stamps = self._store.stream(key), self._marked.get(key) or [at_ns]
            self._mark_clocks[key] = self.around(stream, stamps)
        return self._mark_clocks[key]

    def _home_epoch(self) -> int:
        epochs = self._store.epochs()
        if self._opened_ns is not None:
            return epoch_at(epochs, self._opened_ns)
        if None in self._marked:
            return epoch_at(epochs, min(self._marked[None]))
        for key, stamps in self._marked.items():
            stream = self._store.stream(key or 0)
            if epoch := _nearest_epoch(self._store, _exchangers(self._store, stream), min(stamps)):
                return epoch
        return epochs[-1].id if epochs else 0

    def _by_wall(self, stream: Stream, start_ns: int) -> StreamClock:
        """By both wall clocks as they stood when the run began, so that no step stretches it."""
        wall = WallMap(self._store.wall_pairs(stream.key))
        if stream.origin.run_id or self._marked.get(stream.key):
            stamp_ns = min(self._marked.get(stream.key) or [stream.first_ns or 0])
            start_ns = self.wall.to_clock(wall.to_wall(stamp_ns))
        else:
            stamp_ns = wall.to_clock(self.wall.to_wall(start_ns), stream.last_ns)
        return StreamClock(wall, wall.shift_at(stamp_ns) - self.wall.shift_at(start_ns))


def node_wall_to_line(store: Store, agent: str, wall_ns: int, own: int = 0) -> LineTime | None:
    """Where a time of a node's own wall clock, as in a log written there, lies on the line.

    The result can be stored as a mark of its epoch, which is `own` where no agent's clock tells.
    None if that agent has delivered nothing.
    """
    if not (lives := _lives(store.agent_streams(agent), store)):
        return None
    stream, stamp_ns, _ = _moment(lives, wall_ns)
    if not (sources := _exchangers(store, stream)):
        return at_wall_time(store, wall_ns, own)
    epoch = _nearest_epoch(store, sources, stamp_ns)
    clock = _fitted(store, HomeLine(store, epoch), stream, sources, (stamp_ns, stamp_ns))
    return LineTime(clock.to_line(stamp_ns), epoch)


class _Life(NamedTuple):
    stream: Stream
    wall: WallMap
    first_ns: int
    last_ns: int


class _Moment(NamedTuple):
    """A time of a node's wall clock, on the steady clock of its agent's nearest life."""

    stream: Stream
    stamp_ns: int
    watched: bool
    """While no agent ran, the node's wall clock may have stepped unseen."""


def _lives(streams: list[Stream], store: Store) -> list[_Life]:
    return [
        _Life(stream, WallMap(store.wall_pairs(stream.key)), stream.first_ns, stream.last_ns)
        for stream in streams
        if stream.first_ns is not None and stream.last_ns is not None
    ]


def _moment(lives: list[_Life], wall_ns: int) -> _Moment:
    found = []
    for stream, wall, first_ns, last_ns in reversed(lives):
        stamp_ns = wall.to_clock(wall_ns, last_ns)
        found.append((max(0, first_ns - stamp_ns, stamp_ns - last_ns), stamp_ns, stream))
    outside_ns, stamp_ns, stream = min(found, key=lambda each: each[0])
    return _Moment(stream, stamp_ns, outside_ns <= _ROUGH_NS)


def _exchangers(store: Store, stream: Stream) -> list[int]:
    """The stream, or if it has no exchange, its agent's nearest lives on that clock that have."""
    if stream.origin.run_id:
        return []
    if store.stamp_near(stream.key, 0) is not None:
        return [stream.key]
    own_ns = stream.first_ns or 0
    lives = sorted(store.agent_streams(stream.origin.agent), key=lambda life: life.first_ns or 0)
    earlier = [life for life in reversed(lives) if (life.first_ns or 0) < own_ns]
    later = [life for life in lives if (life.first_ns or 0) >= own_ns]
    found = []
    for side in (earlier, later):
        for life in side:
            if same_clock(store, stream, life) and store.stamp_near(life.key, 0) is not None:
                found.append(life.key)
                break
    return found


def _nearest_epoch(store: Store, sources: list[int], stamp_ns: int) -> int:
    near = [exchange for key in sources for exchange in store.exchanges(key, stamp_ns, stamp_ns)]
    return min(near, key=lambda exchange: abs(exchange.sent_ns - stamp_ns)).epoch if near else 0


def _fitted(
    store: Store, home: HomeLine, stream: Stream, sources: Sequence[int], *asked: Window
) -> StreamClock:
    """To the exchanges around the last of these stamps. Those before it led to that one."""
    exchanges = [exchange for key in sources for exchange in store.exchanges(key, *asked[-1])]
    doubts_s: list[float] | None = []
    own = 0, home.epoch
    if carried := [(each.epoch, each.received_ns) for each in exchanges if each.epoch not in own]:
        exchanges, doubts_s = _carried(home, exchanges)
    first, wall = exchanges[0], WallMap(store.wall_pairs(stream.key))
    reach = first.received_ns, exchanges[-1].received_ns
    basis = Basis(tuple(sources), asked, reach, tuple(carried))
    fit, shift_ns = ClockFit(exchanges, doubts_s or ()), first.received_ns - first.sent_ns
    return StreamClock(wall, shift_ns, fit, basis, bounded=doubts_s is not None)


def _carried(
    home: HomeLine, exchanges: list[ClockExchange]
) -> tuple[list[ClockExchange], list[float] | None]:
    """To the home line. Those that only the wall clock carries count if there are no others."""
    near = [(each, home.bridge(each.epoch, each.received_ns)) for each in exchanges]
    bounded = [(exchange, bridge) for exchange, bridge in near if bridge.bound_s is not None]
    moved = [
        ClockExchange(sent_ns, received_ns + shift_ns, answered_ns + shift_ns, returned_ns)
        for (sent_ns, received_ns, answered_ns, returned_ns, _), (shift_ns, _) in bounded or near
    ]
    return moved, [bridge.bound_s or 0.0 for _, bridge in bounded] or None
