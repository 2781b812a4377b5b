"""Holds readings with the moments at which they came, in bounded memory, until they are taken."""

from collections import deque
from collections.abc import Mapping, Sequence

from joulemesh_agent.sources.base import Timed
from joulemesh_proto.channels import POWER, Channel

_MAX_ROWS = 1000
# So many readings of one channel at once, after so long a silence, were waiting in a buffer.
_BURST = 8
_SILENCE_NS = 10**9


class Inbox:
    """What comes within `row_ns` becomes one row: the mean of a power, the last of a counter."""

    def __init__(self, channels: Sequence[Channel], row_ns: int) -> None:
        self._channels = channels
        self._row_ns = row_ns
        self._rows: deque[Timed] = deque(maxlen=_MAX_ROWS)
        self._sums: dict[Channel, tuple[float, int]] = {}
        self._opened_ns = self._latest_ns = self._delays_ns = self._lines = 0
        self._after_silence = False

    def __bool__(self) -> bool:
        return bool(self._rows or self._sums)

    def add(self, at_ns: int, values: Mapping[Channel, float]) -> bool:
        """Whether they came as they were printed, as far as can be told."""
        if self._sums and at_ns - self._opened_ns >= self._row_ns:
            self.close_row()
        if not self._sums:
            self._after_silence = self._latest_ns > 0 and at_ns - self._latest_ns >= _SILENCE_NS
            self._opened_ns, self._delays_ns, self._lines = at_ns, 0, 0
        self._latest_ns = at_ns
        self._delays_ns += at_ns - self._opened_ns
        self._lines += 1
        for channel, value in values.items():
            total, count = self._sums.get(channel, (0.0, 0))
            self._sums[channel] = (total + value if channel.quantity == POWER else value), count + 1
        return not self._after_silence or all(self._sums[c][1] < _BURST for c in values)

    def forget_pace(self) -> None:
        self._latest_ns = 0

    def close_row(self) -> None:
        if self._sums:
            sample: dict[Channel, float | None] = dict.fromkeys(self._channels)
            for channel, (total, count) in self._sums.items():
                sample[channel] = total / count if channel.quantity == POWER else total
            self._rows.append(Timed(self._opened_ns + self._delays_ns // self._lines, sample))
            self._sums = {}

    def take(self) -> list[Timed]:
        self.close_row()
        rows = list(self._rows)
        self._rows.clear()
        return rows
