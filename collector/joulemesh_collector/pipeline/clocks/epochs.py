"""Joins the lines of collectors and of their boots: by their own pings, or through agents."""

from collections.abc import Callable
from functools import cache, partial
from statistics import median_low

from joulemesh_collector.pipeline.clocks.agent_bridges import Sighting, sightings
from joulemesh_collector.pipeline.clocks.peer_exchanges import Bridge, Tie, stored_tie
from joulemesh_collector.pipeline.clocks.timebase import LineTime, WallMap
from joulemesh_collector.store.interface import ClockExchange, Epoch, Store

Route = Callable[[int], Bridge]

_AS_IT_STANDS = Bridge(0, 0.0)


def epoch_at(epochs: list[Epoch], line_ns: int) -> int:
    """The id of the epoch that a time on a collector's line belongs to; 0 if there is none."""
    if isinstance(line_ns, LineTime) and line_ns.epoch:
        return line_ns.epoch
    begun = [epoch for epoch in epochs if epoch.start_ns <= line_ns] or epochs[:1]
    # Of epochs that overlap, the earliest keeps the times that name none.
    return max(begun, key=lambda epoch: min(epoch.last_ns, line_ns)).id if begun else 0


def at_wall_time(store: Store, wall_ns: int, own: int, rather: int = 0) -> LineTime:
    """By the wall clock of an epoch that ran then: `rather`, the caller's `own`, or the nearest."""
    found = []
    for epoch in sorted(store.epochs(), key=lambda e: (e.id != rather, e.id != own, -e.start_ns)):
        time = LineTime(_wall_of(store, epoch).to_clock(wall_ns), epoch.id)
        if epoch.start_ns <= time and (time <= epoch.last_ns or epoch.id == own):
            return time
        begun = time >= epoch.start_ns
        found.append((not begun, time - epoch.last_ns if begun else epoch.start_ns, time))
    return min(found)[2] if found else LineTime(wall_ns, 0)


def farthest_wall_ns(store: Store) -> int:
    """The most by which any collector's line has lain from Unix time."""
    epochs = 0, *(epoch.id for epoch in store.epochs())
    pairs = (pair for epoch in epochs for pair in store.epoch_wall_pairs(epoch))
    return max((abs(wall_ns - line_ns) for line_ns, wall_ns in pairs), default=0)


def _wall_of(store: Store, epoch: Epoch | None) -> WallMap:
    """The line of another store's epoch is taken for wall time."""
    if epoch is None:
        return WallMap([])
    unnamed = store.epoch_wall_pairs(0)
    pairs = [pair for pair in unnamed if epoch.start_ns <= pair[0] <= epoch.last_ns]
    pairs = sorted([*pairs, *store.epoch_wall_pairs(epoch.id)])
    return WallMap(pairs or [(epoch.start_ns, WallMap(unnamed).to_wall(epoch.start_ns))])


class HomeLine:
    """One epoch's line, continued without a jump through the epochs before, beside and after it."""

    def __init__(self, store: Store, epoch: int) -> None:
        self.epoch = epoch
        self._store = store
        self._epochs = store.epochs()
        self._by_id = by_id = {each.id: each for each in self._epochs}
        self._wall = cache(lambda id_: _wall_of(store, by_id.get(id_)))
        self._tie = cache(partial(stored_tie, store))
        # An exchange that names no epoch is taken as it stands.
        self._routes: dict[int, Route] = dict.fromkeys((0, epoch), lambda _: _AS_IT_STANDS)
        self.wall = self._wall(epoch)

    def bridge(self, epoch: int, at_ns: int) -> Bridge:
        """For a time on that epoch's line."""
        if epoch not in self._routes:
            self._routes[epoch] = self._by_pings(epoch) or self._by_agents_or_wall(epoch)
        return self._routes[epoch](at_ns)

    def bridge_at(self, line_ns: int) -> Bridge:
        return self.bridge(epoch_at(self._epochs, line_ns), line_ns)

    def wall_time(self, line_ns: int) -> int:
        """What the wall clock of its own collector showed at a time of any epoch."""
        return self._wall(epoch_at(self._epochs, line_ns)).to_wall(line_ns)

    def spread_ns(self, at_ns: int) -> int:
        """Roughly how far from this line those of the collectors lie that are tied to it."""
        ties = (self._tie(each.id, self.epoch) for each in self._epochs)
        return max((abs(tie.at(at_ns).shift_ns) for tie in ties if tie), default=0)

    def wall_steps(self) -> list[tuple[int, int]]:
        """The steps of the collectors' wall clocks since this epoch began, on this line."""
        ids = list(self._by_id)
        return [
            (at_ns + self.bridge(epoch, at_ns).shift_ns, size_ns)
            for epoch in (ids[ids.index(self.epoch) :] if self.epoch in ids else ids)
            for at_ns, size_ns in self._wall(epoch).steps()
        ]

    def _by_pings(self, epoch: int) -> Route | None:
        if direct := self._tie(epoch, self.epoch):
            return direct.at
        ways = [
            (first, second)
            for between in self._by_id
            if (second := self._tie(between, self.epoch)) and (first := self._tie(epoch, between))
        ]
        return partial(_through, ways) if ways else None

    def _by_agents_or_wall(self, epoch: int) -> Route:
        seen = sightings(self._store, self.epoch, epoch)
        bridge = _seam(seen) if seen else self._by_wall(epoch)
        if seen and self._overlaps(epoch, bridge):
            # Each is as an exchange that took no time, and confines the offset as it does.
            limits = [ClockExchange(at, at + high, at + low, at) for at, low, high, _ in seen]
            return Tie(lambda _: limits).at
        # One line takes over where the other ends, so there is nothing for it to drift against.
        return lambda _: bridge

    def _overlaps(self, epoch: int, bridge: Bridge) -> bool:
        """An epoch is extended before any of its times is stored, so all its marks lie within it."""
        home, other = self._by_id.get(self.epoch), self._by_id.get(epoch)
        if home is None or other is None:
            return False
        start_ns = max(home.start_ns, other.start_ns + bridge.shift_ns)
        end_ns = min(home.last_ns, other.last_ns + bridge.shift_ns)
        return end_ns - start_ns > (bridge.bound_s or 0.0) * 1e9

    def _by_wall(self, epoch: int) -> Bridge:
        known = filter(None, map(self._by_id.get, (epoch, self.epoch)))
        seam_ns = max((each.start_ns for each in known), default=0)
        return Bridge(self._wall(epoch).shift_at(seam_ns) - self.wall.shift_at(seam_ns), None)


def _through(ways: list[tuple[Tie, Tie]], at_ns: int) -> Bridge:
    """By the third collector that gives the least bound."""
    found = []
    for first, second in ways:
        there = first.at(at_ns)
        on = second.at(at_ns + there.shift_ns)
        found.append(((there.bound_s or 0.0) + (on.bound_s or 0.0), there.shift_ns + on.shift_ns))
    bound_s, shift_ns = min(found)
    return Bridge(shift_ns, bound_s)


def _seam(seen: list[Sighting]) -> Bridge:
    lows, highs = [each.low_ns for each in seen], [each.high_ns for each in seen]
    low, high = max(lows), min(highs)
    if low > high:  # One of them is wrong, and nothing tells which.
        low, high = min(lows + highs), max(lows + highs)
    shift_ns = min(max(median_low(each.shift_ns for each in seen), low), high)
    return Bridge(shift_ns, max(shift_ns - low, high - shift_ns) / 1e9)
