"""Processes for the collector's heavy work, which end with it even if it is killed.

A job imports the analysis itself, so that the process that ingests never loads it.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import TypeVar, TypeVarTuple

from joulemesh_collector.store import Location, open_store
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import JoulemeshError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_NICENESS = 10
_REUSED_BYTES = 16 << 20


class Workers:
    def __init__(self, location: Location, count: int = 1, *, nice: bool = False) -> None:
        """Those that are `nice` give way to ingest."""
        self.location, self._count, self._nice = location, count, nice
        _start_quiet_tracker()
        self._lifeline, self._held_end = multiprocessing.Pipe(duplex=False)
        self._pool: ProcessPoolExecutor | None = None

    async def ask(self, job: Callable[[Store, *Ts], T], *arguments: *Ts) -> T:
        """Like `call`, for a job that takes the store first."""
        return await self.call(_on_store, self.location, job, *arguments)

    async def call(self, job: Callable[..., T], *arguments: object) -> T:
        for _ in range(2):
            try:
                pool = self._pool = self._pool or self._new_pool()
                done = asyncio.get_running_loop().run_in_executor(pool, job, *arguments)
            except BrokenProcessPool:
                self._pool = None
                continue
            except OSError as error:
                # Such as a full disk or no memory. The next call tries again.
                self._pool = None
                raise JoulemeshError(f"cannot start a process for this work: {error}") from None
            try:
                return await done
            except BrokenProcessPool:
                if self._pool is pool:
                    self._pool = None
        raise JoulemeshError("the process that does this work died, perhaps for lack of memory")

    def close(self) -> None:
        """Work under way is abandoned."""
        self._held_end.close()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._lifeline.close()

    def _new_pool(self) -> ProcessPoolExecutor:
        # A fork would inherit gRPC's threads and sockets.
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(self._count, context, _follow, (self._lifeline, self._nice))


def _on_store(location: Location, job: Callable[..., T], *arguments: object) -> T:
    with closing(open_store(location)) as store:
        return job(store, *arguments)


def _start_quiet_tracker() -> None:
    """It removes a killed collector's semaphores, and would call them leaked while doing so."""
    sys.warnoptions.append("ignore:resource_tracker:UserWarning")
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _follow(lifeline: Connection, nice: bool) -> None:
    """Leave Ctrl-C to the collector, and end when it lets go of the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if nice:
        os.nice(max(0, _NICENESS - os.nice(0)))
    # Once glibc has seen such a block freed, it keeps the memory of smaller ones for reuse. Else
    # a third of compaction's time goes to the kernel, which hands out every array's pages anew.
    bytes(_REUSED_BYTES)

    def wait() -> None:
        lifeline.poll(None)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
