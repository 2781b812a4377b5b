"""The one thread that writes what agents deliver, many streams' batches to a commit."""

import asyncio
import time
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from joulemesh_collector.store.interface import Delivery, Store

T = TypeVar("T")

_REST_PER_STREAM_S = 2.5e-4
_LONGEST_REST_S = 0.5


class Intake(NamedTuple):
    streams: int
    failed_writes: int
    last_failure_s: float | None
    """On the monotonic clock."""


class StoreThread:
    """A store that coroutines can use without holding up the event loop."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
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

    def __init__(self, thread: StoreThread, streams: Sized = ()) -> None:
        self._thread = thread
        self._streams = streams
        self._rested_s = 0.0
        self._failures = 0
        self._failed_s: float | None = None
        self._waiting: list[tuple[list[Delivery], Callable[[Exception | None], None]]] = []
        self._committing: asyncio.Task[None] | None = None

    def intake(self) -> Intake:
        return Intake(len(self._streams), self._failures, self._failed_s)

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

    async def drain(self) -> None:
        if self._committing is not None:
            await self._committing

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
                self._failures, self._failed_s = self._failures + 1, time.monotonic()
            for _, done in group:
                done(failure)
        self._committing = None
