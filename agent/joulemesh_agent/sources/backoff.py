"""Spares a device that is busy, refuses a login, or has been searched in vain."""

import math
import time

from joulemesh_agent.sources.base import SourceError


class Backoff:
    """A wait that doubles each time that it is started."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s = self._next_s = first_s
        self._longest_s = longest_s
        self._until = -math.inf
        self.reason = ""

    def start(self, reason: str, wait_s: float | None = None) -> SourceError:
        wait_s = self._next_s if wait_s is None else wait_s
        self._next_s = min(2 * self._next_s, self._longest_s)
        self._until = time.monotonic() + wait_s
        self.reason = reason
        return SourceError(reason)

    def reset(self) -> None:
        self._next_s, self._until = self._first_s, -math.inf

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def check(self) -> None:
        if self.waiting:
            raise SourceError(self.reason)
