"""How fast a store grows, and how long its room will last."""

import math
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from joulemesh_collector.pipeline.storage.horizon import Horizon
from joulemesh_collector.store.interface import Room, Store, StoreError

_DAY_S = 86400.0


class Limits(msgspec.Struct, frozen=True):
    """The collector's settings. None is no limit, and for the reserve its default."""

    days: float | None = None
    gb: float | None = None
    open_days: float | None = None
    reserve_gb: float | None = None

    def reserve_bytes(self, room: Room) -> int:
        """A tenth of the store and at least 1 GB, but less beside a small store or on a small disk."""
        if self.reserve_gb is not None:
            return round(self.reserve_gb * 1e9)
        usual = min(max(room.used_bytes // 10, 10**9), max(room.used_bytes, 64 * 10**6))
        return min(usual, room.total_bytes // 4)

    def spare_bytes(self, room: Room) -> float:
        """What it may grow by until it is thinned. Below 0, what it is over by."""
        below_limit = math.inf if self.gb is None else self.gb * 1e9 - room.used_bytes
        if room.free_bytes is None or self.reserve_gb == 0:
            return below_limit
        return min(below_limit, room.free_bytes - self.reserve_bytes(room))


class Growth(msgspec.Struct, frozen=True):
    """Kept in the store. Its sums fade over about a day, and leave out what retention does."""

    limits: Limits = Limits()
    at_ns: int = 0
    used_bytes: int = 0
    grown_bytes: float = 0.0
    seconds: float = 0.0
    most_bytes: int = 0
    """Its size when it last had room, or more."""

    @classmethod
    def of(cls, store: Store) -> "Growth":
        return msgspec.json.decode(store.note("growth") or "{}", type=cls)


def note_size(store: Store, limits: Limits, now_ns: int, *, counts: bool = True) -> bool:
    """Returns whether the store lacks room. Without `counts`, the change is none of its growth."""
    was, room = Growth.of(store), store.room()
    used_bytes, short = room.used_bytes, limits.spare_bytes(room) < 0
    most_bytes = max(used_bytes, was.most_bytes * short)
    now = replace(
        was, limits=limits, at_ns=int(now_ns), used_bytes=used_bytes, most_bytes=most_bytes
    )
    if counts and was.at_ns and (seconds := (now_ns - was.at_ns) / 1e9) > 0:
        left = math.exp(-seconds / _DAY_S)
        grown_bytes = left * was.grown_bytes + used_bytes - was.used_bytes
        now = replace(now, grown_bytes=grown_bytes, seconds=left * was.seconds + seconds)
    with suppress(StoreError):  # A disk that is full is to be thinned all the same.
        store.set_note("growth", msgspec.json.encode(now).decode())
    return short


class Outlook(NamedTuple):
    room: Room
    reserve_bytes: int | None
    growth_bytes_per_day: int | None
    days_left: float | None
    """Until readings are thinned for room. None if it does not grow, or its room is not known."""
    thinned_ns: int


def outlook(store: Store, stored_s: float = 0.0) -> Outlook:
    """Where no collector has watched it grow, it is taken to have grown evenly over `stored_s`."""
    growth, room = Growth.of(store), store.room()
    grown_bytes, seconds = (
        (growth.grown_bytes, growth.seconds) if growth.seconds else (room.used_bytes, stored_s)
    )
    per_day = max(0, round(grown_bytes / seconds * _DAY_S)) if seconds else None
    spare = max(0.0, growth.limits.spare_bytes(room))
    days = float(f"{spare / per_day:.3g}") if per_day and spare < math.inf else None
    reserve = None if room.free_bytes is None else growth.limits.reserve_bytes(room)
    return Outlook(room, reserve, per_day, days if spare else 0.0, Horizon.of(store).thinned_ns)
