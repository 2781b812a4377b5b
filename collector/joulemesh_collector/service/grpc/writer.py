"""The one thread that writes what agents deliver, many streams' batches to a commit."""

import asyncio
import math
import time
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from joulemesh_collector.store import Location, open_store
from joulemesh_collector.store.interface import Delivery

T = TypeVar("T")

_REST_PER_STREAM_S = 2.5e-4
_LONGEST_REST_S = 0.5


class StoreThread:
    """A store that coroutines can use without holding up the event loop."""

    def __init__(self, location: Location, name: str) -> None:
        self.location, self.store = location, open_store(location)
        self._thread = ThreadPoolExecutor(1, name)

    def call(self, function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def close(self) -> None:
        self._thread.shutdown()
        self.store.close()


class GroupWriter:
    """What arrives during a commit, and during a rest after it, gathers for the next.

    A commit costs as much as storing dozens of batches. The rest grows with the number of `streams`,
    so that a few agents or an import do not wait for company that will not come.
    """

    def __init__(self, thread: StoreThread, streams: Sized) -> None:
        self._thread = thread
        self._streams = streams
        self._rested_s = 0.0
        self.failures = 0
        self.failed_s = -math.inf
        """When the last failure was, on the monotonic clock."""
        self._waiting: list[tuple[list[Delivery], Callable[[Exception | None], None]]] = []
        self._committing: asyncio.Task[None] | None = None

    def submit(self, deliveries: list[Delivery], done: Callable[[Exception | None], None]) -> None:
        """`done` gets None once they are durable, or else the error."""
        self._waiting.append((deliveries, done))
        if self._committing is None:
            self._committing = asyncio.create_task(self._commit())

    async def settle(self) -> None:
        """Wait for what has been submitted so far, however much follows."""
        if self._committing is not None:
            settled = asyncio.Event()
            self.submit([], lambda _: settled.set())
            await settled.wait()

    async def _commit(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._rested_s - time.monotonic())
            rest_s = min(_LONGEST_REST_S, _REST_PER_STREAM_S * len(self._streams))
            self._rested_s = time.monotonic() + rest_s
            group, self._waiting = self._waiting, []
            everything = [delivery for deliveries, _ in group for delivery in deliveries]
            failure = None
            try:
                await self._thread.call(self._thread.store.append, everything)
            except Exception as error:
                # What came behind a failed commit must not be stored ahead of its resend.
                failure, group, self._waiting = error, group + self._waiting, []
                self.failures, self.failed_s = self.failures + 1, time.monotonic()
            for _, done in group:
                done(failure)
        self._committing = None
