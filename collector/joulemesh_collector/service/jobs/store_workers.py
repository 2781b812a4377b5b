"""Worker processes whose jobs each get the store.

A job imports the analysis itself, so that the process that ingests never loads it.
"""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar, TypeVarTuple

from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_collector.store import Location, open_store
from joulemesh_collector.store.interface import Store

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class StoreWorkers(Workers):
    def __init__(self, location: Location, count: int = 1) -> None:
        super().__init__(count)
        self.location = location

    async def ask(self, job: Callable[[Store, *Ts], T], *arguments: *Ts) -> T:
        return await self.call(_on_store, self.location, job, *arguments)


def _on_store(location: Location, job: Callable[..., T], *arguments: object) -> T:
    with closing(open_store(location)) as store:
        return job(store, *arguments)
