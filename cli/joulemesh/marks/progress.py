"""Keeps a run's figures so far in its journal's folder, where the job reads them without waiting."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from joulemesh.marks.journal import Journal

_EVERY_S = 0.5
_MOST_CPU = 0.05
"""Of a core. It is asked less often where an answer costs more."""


@dataclass(frozen=True, kw_only=True)
class SoFar:
    """Of all the time since the run began, whatever its phases. Unknown is None."""

    energy_j: float | None = None
    own_gpus_j: float | None = None
    duration_s: float = 0.0
    """The time that they span."""
    age_s: float | None = None
    """How long ago that time ended."""
    work: dict[str, float] | None = None
    """What had been added for the headline by then."""
    boundary: Literal["system", "partial"] | None = None
    simulated: bool = False


@dataclass(frozen=True, kw_only=True)
class Figures(SoFar):
    at_ns: int
    """When that time ended, on this machine's clock. Its reader works the age out."""


class Progress:
    """It has a thread of its own, so that no mark waits for a slow answer."""

    def __init__(self, journal: Journal, ask: Callable[[], Figures | None]) -> None:
        self._journal, self._ask = journal, ask
        self._stopping = threading.Event()
        threading.Thread(target=self._run, name="progress", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        wait_s, cost_s = _EVERY_S / 2, 0.0
        while not self._stopping.wait(wait_s):
            began_s, before_s = time.thread_time(), cost_s
            # The job then sees the last figures grow old, and the report names what is wrong.
            with suppress(Exception):
                if figures := self._ask():
                    self._journal.publish(vars(figures))
            cost_s = time.thread_time() - began_s
            # One costly answer, such as the first with its imports, slows nothing down.
            wait_s = max(_EVERY_S, min(cost_s, before_s) / _MOST_CPU)
