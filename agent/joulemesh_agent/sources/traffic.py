"""Adds up byte counts that come, go and restart into counters that only rise."""

import time
import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from joulemesh_agent.sources.base import Sample
from joulemesh_proto.channels import BYTES, Channel

Counts = Mapping[str, float | None]
"""Bytes by direction. None could not be read."""
UNREAD: Counts = {"read": None, "write": None}
Labels = tuple[tuple[str, str], ...]

_PART_LENGTH = 100
# An automounter leaves many file systems behind.
_REMEMBERED_S = 3600.0


class Stream(NamedTuple):
    """One set of the system's own counters. Those of one part add up."""

    part: str
    counts: Counts
    labels: Labels = ()
    fresh: bool = False
    """If it was not there at the last read, all that it has counted came after that read."""


Streams = dict[Hashable, Stream]
"""Each under a key that lasts as long as it does."""


def byte_counter(
    device: str, prefix: str, boundary: str, part: str, direction: str, labels: Labels = ()
) -> Channel:
    """The part's name is made valid UTF-8, and short enough for a channel."""
    part = part.encode(errors="replace").decode()
    if len(part) > _PART_LENGTH:
        part = f"{part[: _PART_LENGTH - 9]}~{zlib.crc32(part.encode()):08x}"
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


def unread(sample: Sample, origin: object) -> str:
    """The problem, if there is one, of the parts that have no reading."""
    parts = ", ".join(dict.fromkeys(c.part for c, value in sample.items() if value is None))
    return parts and f"{origin} has no byte counts for {parts}"


@dataclass
class _Total:
    """Of one part in one direction."""

    channel: Channel
    seen_s: float = 0.0
    value: float | None = None
    last: dict[Hashable, float] = field(default_factory=dict)
    earlier: dict[Hashable, float] = field(default_factory=dict)
    """The last counts of streams that may come back with them."""

    def add(self, streams: Streams, direction: str) -> float | None:
        for key, stream in streams.items():
            if stream.fresh or self.value is None:
                self.last.setdefault(key, self.earlier.get(key, 0))
        counts = {key: n for key, s in streams.items() if (n := s.counts[direction]) is not None}
        if len(counts) < len(streams):
            return None
        for key, now in counts.items():
            before = self.last.get(key, now)
            # A fall means a count that began again: it was cleared, or wrapped at 32 bits.
            self.value = (self.value or 0) + (now - before if now >= before else now)
        self.last = counts
        return self.value


class Traffic:
    """The channels of all parts with one boundary."""

    def __init__(self, device: str, prefix: str, boundary: str) -> None:
        self._place = device, prefix, boundary
        self._of_file_systems = boundary == "filesystem"
        self._totals: dict[tuple[str, str], _Total] = {}

    def update(self, streams: Streams) -> Sample:
        """Take in one read of all streams."""
        now_s = time.monotonic()
        members: dict[tuple[str, str], Streams] = defaultdict(dict)
        for key, stream in streams.items():
            for direction in stream.counts:
                members[stream.part, direction][key] = stream
                self._total(stream, direction).seen_s = now_s
        sample = {}
        for (part, direction), total in sorted(self._totals.items()):
            own = members[part, direction]
            if now_s - total.seen_s >= _REMEMBERED_S:
                del self._totals[part, direction]
            elif self._of_file_systems:
                # An unmounted one moves nothing, which is a reading.
                sample[total.channel] = total.add(own, direction)
            elif own:
                # The kernel's list can skip a drive's path while another device is removed.
                total.earlier |= total.last
                sample[total.channel] = total.add(own, direction)
            else:
                # What a stream counts for another part meanwhile must not be added again.
                total.last = {key: n for key, n in total.last.items() if key not in streams}
        return sample

    def _total(self, stream: Stream, direction: str) -> _Total:
        total = self._totals.get((stream.part, direction))
        if total is None or total.channel.labels[1:] != stream.labels:
            channel = byte_counter(*self._place, stream.part, direction, stream.labels)
            total = self._totals.setdefault((stream.part, direction), _Total(channel))
            total.channel = channel
        return total
