"""Repeats background jobs, and ties their life to a block."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from joulemesh_proto.errors import JoulemeshError

log = logging.getLogger(__name__)


@asynccontextmanager
async def in_background(*jobs: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Unlike in a task group, a job that fails does not end the block."""
    tasks = [asyncio.create_task(job) for job in jobs]
    for task in tasks:
        task.add_done_callback(_log_failure)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def repeat(
    action: Callable[[], Awaitable[None]], pause_s: float, what: str, level: int = logging.ERROR
) -> None:
    """Until it is cancelled. A failure is logged after `what`, once for as long as it lasts."""
    said = ""
    while True:
        problem = ""
        try:
            await action()
        except Exception as error:
            if (problem := str(error)) != said:
                foreseen = isinstance(error, JoulemeshError)
                log.log(level, "%s: %s", what, problem, exc_info=not foreseen)
        said = problem
        await asyncio.sleep(pause_s)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a background job has stopped; restart the collector", exc_info=error)
