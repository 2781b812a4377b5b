"""Tells from a reading's own time stamp whether it is still a reading."""

import math
from time import monotonic

STALE_S = 300.0
"""As long as Prometheus takes a sample for current."""
STALE = f"its time stamp is old, or has stood still, by more than {STALE_S:g} s"


class Freshness:
    """Of one series. The stamping clock may be wrong, so a stamp that moves is fresh at any age."""

    def __init__(self, stale_s: float = STALE_S) -> None:
        self._stale_s = stale_s
        self._stamp: object = None
        self._value: float | None = None
        self._fresh_at = math.inf

    def is_stale(self, stamp: object, age_s: float | None, value: float | None = None) -> bool:
        """`age_s` counts only for the first stamp; without it, stamps count once they have moved.

        A `value` that changes shows a new reading too, where firmware may not keep the stamp up.
        """
        now = monotonic()
        if self._stamp is None:
            self._fresh_at = math.inf if age_s is None else now - max(0.0, age_s)
        elif stamp != self._stamp:
            self._fresh_at = now
        elif value != self._value:
            self._fresh_at = max(self._fresh_at, now)
        self._stamp, self._value = stamp, value
        return now - self._fresh_at > self._stale_s
