"""Background coroutines that are kept alive, heard when they fail, and stopped together."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("agent_reach")


class Jobs:
    """Unlike in a TaskGroup, one job's failure does not end the others."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        job = asyncio.get_running_loop().create_task(work)
        self._running.add(job)
        job.add_done_callback(self._ended)
        return job

    async def stop(self) -> None:
        """A job that asks for this itself, as a user's callback may, goes on."""
        while others := self._running - {asyncio.current_task()}:
            for job in others:
                job.cancel()
            await asyncio.wait(others)

    def _ended(self, job: asyncio.Task[Any]) -> None:
        self._running.discard(job)
        if not job.cancelled() and (error := job.exception()):
            logger.error("a background job failed", exc_info=error)
