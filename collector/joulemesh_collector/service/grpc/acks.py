"""Paces the acknowledgements to a recording agent, since gRPC's cost is in the number of messages.

An agent keeps its batches after an ack too, so it needs one soon only for credit, or to stop. One
that is lost with its stream does no harm: the next Welcome gives the cursor.
"""

import asyncio
import time
from collections.abc import Callable, Sized

_PAUSE_PER_STREAM_S = 0.0075
_LONGEST_PAUSE_S = 15.0
"""Less than the keepalive's, whose pings would cost as much as the acks that were saved."""
_TOGETHER_S = 1.0
"""Acks go out on this grid, since many at once cost a fraction of as many one by one."""
_BACKLOG_GAP_S = 1.0
"""Batches that come closer together are taken for a backlog."""


class PacedAcks:
    def __init__(self, send: Callable[[int], None], streams: Sized, most_held: int) -> None:
        self._send = send
        self._streams = streams
        self._most_held = most_held
        self._held = self._sequence = 0
        self._stored_s = self._sent_s = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def stored(self, sequence: int, *, final: bool) -> None:
        """Even an urgent ack waits for the loop's next turn, and so covers its whole commit."""
        now_s, before_s = time.monotonic(), self._stored_s
        self._stored_s, self._sequence = now_s, sequence
        self._held += 1
        urgent = final or self._held >= self._most_held or now_s - before_s < _BACKLOG_GAP_S
        if self._timer and not urgent:
            return
        self._cancel()
        pause_s = min(_LONGEST_PAUSE_S, _PAUSE_PER_STREAM_S * len(self._streams))
        due_s = self._sent_s + pause_s
        wait_s = 0.0 if urgent else due_s - due_s % _TOGETHER_S - now_s
        self._timer = asyncio.get_running_loop().call_later(wait_s, self.flush)

    def flush(self) -> None:
        self._cancel()
        if self._held:
            self._held, self._sent_s = 0, time.monotonic()
            self._send(self._sequence)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
