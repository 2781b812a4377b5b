"""What the agents whose clocks met two epochs say about the distance between their lines."""

from itertools import product
from typing import NamedTuple

from joulemesh_collector.model.grouping import grouped
from joulemesh_collector.pipeline.clocks.clock_fit import ClockFit
from joulemesh_collector.pipeline.clocks.timebase import WallMap
from joulemesh_collector.store.interface import Meeting, Store, Stream

_WITNESSES = 8
"""The agents that were cut off most briefly give the tightest limits; more add little."""


class Sighting(NamedTuple):
    """The home line minus the other, at one time on the other."""

    at_ns: int
    low_ns: int
    high_ns: int
    shift_ns: int


def same_clock(store: Store, one: Stream, other: Stream) -> bool:
    """Clones of a virtual machine share a boot id, so the wall clocks must agree too."""
    if one.key == other.key:
        return True
    if not one.origin.boot_id or one.origin.boot_id != other.origin.boot_id:
        return False
    return WallMap(store.wall_pairs(one.key)).agrees_with(WallMap(store.wall_pairs(other.key)))


def sightings(store: Store, home_epoch: int, epoch: int) -> list[Sighting]:
    """Each witness places one of its own moments on both lines, which limits their distance."""
    found = []
    for home, other in _pairs(store, home_epoch, epoch):
        if not same_clock(store, store.stream(home.stream), store.stream(other.stream)):
            continue
        home_ns, other_ns = _nearest_stamps(home, other)
        on_home = _fit(store, home.stream, home_epoch, home_ns)
        on_other = _fit(store, other.stream, epoch, other_ns)
        if on_home is None or on_other is None:
            continue
        stamp_ns = (home_ns + other_ns) // 2
        home_low, home_high = on_home.limits(stamp_ns)
        other_low, other_high = on_other.limits(stamp_ns)
        # The earlier epoch has watched the drift for long; the later may have one exchange.
        later_ns = max(home_ns, other_ns)
        shift_ns = on_home.to_line(later_ns) - on_other.to_line(later_ns)
        at_ns = (other_low + other_high) // 2
        found.append(Sighting(at_ns, home_low - other_high, home_high - other_low, shift_ns))
        if len(found) == _WITNESSES:
            break
    return found


def _pairs(store: Store, home_epoch: int, epoch: int) -> list[tuple[Meeting, Meeting]]:
    """Meetings of one agent with both, the closest first. It may have gone there and back."""
    others = grouped(store.meetings(epoch), lambda meeting: meeting.agent)
    pairs = {
        (home, other)
        for agent, homes in grouped(store.meetings(home_epoch), lambda each: each.agent).items()
        for home, other in product((homes[0], homes[-1]), others[agent][:1] + others[agent][-1:])
        # Two lives that overlap are two agents of one name.
        if _apart_ns(home, other) > 0 or home.stream == other.stream
    }
    return sorted(pairs, key=lambda pair: (_apart_ns(*pair), pair))


def _fit(store: Store, stream: int, epoch: int, stamp_ns: int) -> ClockFit | None:
    near = [each for each in store.exchanges(stream, stamp_ns, stamp_ns) if each.epoch == epoch]
    return ClockFit(near) if near else None


def _apart_ns(one: Meeting, other: Meeting) -> int:
    return max(other.first_ns - one.last_ns, one.first_ns - other.last_ns)


def _nearest_stamps(one: Meeting, other: Meeting) -> tuple[int, int]:
    if one.last_ns < other.first_ns:
        return one.last_ns, other.first_ns
    if other.last_ns < one.first_ns:
        return one.first_ns, other.last_ns
    return (max(one.first_ns, other.first_ns),) * 2
