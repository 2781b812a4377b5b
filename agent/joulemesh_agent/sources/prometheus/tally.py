"""One rising total over counters that appear, vanish and restart."""

from collections.abc import Hashable, Mapping

_REMEMBERED = 10_000


class Tally:
    """It starts at 0, so that no restart of the agent can count old work again."""

    def __init__(self) -> None:
        self._total = 0.0
        self._started = self._forgot = False
        self._last: dict[Hashable, float] = {}

    def fell(self, key: Hashable, value: float) -> bool:
        return value < self._last.get(key, 0.0)

    def restart(self, key: Hashable) -> None:
        if key in self._last:
            self._last[key] = 0.0

    def add(self, counts: Mapping[Hashable, float]) -> float:
        """The total so far."""
        self._total += sum(self.rises(counts).values())
        return self._total

    def rises(self, counts: Mapping[Hashable, float]) -> dict[Hashable, float]:
        """Of each counter, since it was last seen. They are not added to the total."""
        rises = {}
        # A counter is made by its first event, so a new one's value is all new.
        from_zero = self._started and not self._forgot
        for key, now in counts.items():
            # A vanished counter is remembered, or its whole value would be new on its return.
            before = self._last.pop(key, 0.0 if from_zero else now)
            self._last[key] = now
            rises[key] = now - before if before <= now else now
        self._started = True
        while len(self._last) > max(_REMEMBERED, len(counts)):
            del self._last[next(iter(self._last))]
            # From here on, a new counter cannot be told from one that was forgotten.
            self._forgot = True
        return rises
