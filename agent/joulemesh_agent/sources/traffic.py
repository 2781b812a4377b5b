"""Adds up byte counts that come, go and restart into counters that only rise."""

import time
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from joulemesh_agent.sources.base import Sample
from joulemesh_proto.channels import BYTES, Channel

Counts = tuple[int | None, int | None]
"""Bytes in and out. None could not be read."""
UNREAD: Counts = (None, None)
Labels = tuple[tuple[str, str], ...]

_DIRECTIONS = {"filesystem": ("read", "write"), "network": ("rx", "tx")}
_PART_LENGTH = 100
# An unmounted file system moves nothing, which is a reading. An automounter leaves many behind.
_LINGER_S = {"filesystem": 3600.0, "network": 0.0}


class Stream(NamedTuple):
    """One pair of the system's own counters. Those of one part add up."""

    part: str
    counts: Counts
    labels: Labels
    fresh: bool = True
    """If it was not there at the last read, all that it has counted came after that read."""


@dataclass
class _Part:
    seen: float = 0.0
    totals: list[int | None] = field(default_factory=lambda: [None, None])
    labels: Labels | None = None
    channels: tuple[Channel, ...] = ()


def part_name(name: str) -> str:
    """Valid UTF-8, and short enough for a channel."""
    name = name.encode(errors="replace").decode()
    if len(name) > _PART_LENGTH:
        return f"{name[: _PART_LENGTH - 9]}~{zlib.crc32(name.encode()):08x}"
    return name


def byte_counter(
    device: str, prefix: str, boundary: str, part: str, direction: str, labels: Labels = ()
) -> Channel:
    return Channel(
        device=device,
        name=f"{prefix}{part}.{direction}",
        quantity=BYTES,
        kind="counter",
        boundary=boundary,
        part=part,
        resolution=1,
        labels=(("direction", direction), *labels),
    )


class Tally:
    def __init__(self, device: str, source: str, boundary: str) -> None:
        self._device, self._source, self._boundary = device, source, boundary
        self._parts: dict[str, _Part] = {}
        self._last: dict[Hashable, list[int | None]] = {}

    def update(self, streams: Mapping[Hashable, Stream]) -> Sample:
        """Take in one read of all streams, each under a key that lasts as long as it does."""
        now = time.monotonic()
        self._last = {key: self._last.get(key, [None, None]) for key in streams}
        members: dict[str, dict[Hashable, Stream]] = {}
        for key, stream in streams.items():
            members.setdefault(stream.part, {})[key] = stream
            self._parts.setdefault(stream.part, _Part()).seen = now
        sample: dict[Channel, float | None] = {}
        for name, part in sorted(self._parts.items()):
            own = members.get(name, {})
            if not own and now - part.seen >= _LINGER_S[self._boundary]:
                del self._parts[name]
                continue
            if own and (labels := next(iter(own.values())).labels) != part.labels:
                part.labels, part.channels = labels, self._channels(name, labels)
            for side, channel in enumerate(part.channels):
                sample[channel] = self._advance(part, own, side)
        return sample

    def _advance(self, part: _Part, streams: Mapping[Hashable, Stream], side: int) -> int | None:
        counts = {key: n for key, s in streams.items() if (n := s.counts[side]) is not None}
        if len(counts) < len(streams):
            return None
        total = part.totals[side]
        first = total is None
        for key, now in counts.items():
            before = self._last[key][side]
            if before is None:
                before = 0 if first or streams[key].fresh else now
            # A fall means that the counter was cleared, and has counted from 0 since.
            total = (total or 0) + (now - before if now >= before else now)
            self._last[key][side] = now
        part.totals[side] = total
        return total

    def _channels(self, part: str, labels: Labels) -> tuple[Channel, ...]:
        place = self._device, f"{self._source}/", self._boundary, part_name(part)
        return tuple(byte_counter(*place, way, labels) for way in _DIRECTIONS[self._boundary])
