"""Background coroutines that are kept alive, logged when they fail, and stopped together.

A loop that dies leaves a process that looks well and does part of its work no more. So loops are
supervised: one that raises is logged and started again, and counts as down until then.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from agent_reach.protocol.errors import Unavailable

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

logger = logging.getLogger("agent_reach")

_RESTART_SEC = 1
_OUTAGE_PAUSE_SEC = 0.5

_down: dict[asyncio.Future[Any], str] = {}  # the pause before each restart, and the loop's name


class Jobs:
    """Unlike in a TaskGroup, one job's failure does not end the others."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        job = asyncio.get_running_loop().create_task(work)
        self._running.add(job)
        job.add_done_callback(self._ended)
        return job

    def supervise(self, loop: Callable[[*Ts], Awaitable[None]], *args: *Ts) -> asyncio.Task[None]:
        """Run `loop` until it returns, from the top again whenever it raises."""
        return self.spawn(_supervise(loop.__qualname__, lambda: loop(*args)))

    def repeat(self, step: Callable[[], Awaitable[float]]) -> None:
        """Supervise a loop of `step`, which returns the seconds to pause for."""
        self.spawn(_supervise(step.__qualname__, lambda: _repeat(step)))

    async def stop(self) -> None:
        """A job that asks for this itself, as a user's callback may, goes on.

        Another event loop's jobs are left alone. In a forked child, they would never end.
        """
        loop, own = asyncio.get_running_loop(), asyncio.current_task()
        while others := [j for j in [*self._running] if j.get_loop() is loop and j is not own]:
            for job in others:
                job.cancel()
            await asyncio.wait(others)

    def _ended(self, job: asyncio.Task[Any]) -> None:
        self._running.discard(job)
        if not job.cancelled() and (error := job.exception()):
            logger.error("a background job failed", exc_info=error)


def check_loops() -> None:
    """Raises Unavailable while a supervised loop on this event loop is down."""
    for pause, name in [*_down.items()]:
        if pause.get_loop() is asyncio.get_running_loop():
            raise Unavailable("loop_failed", f"{name} has failed and will restart; see the log")


def is_cancelled() -> bool:
    """A CancelledError may also come from something awaited, and is then a failure like others."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def _supervise(name: str, loop: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await loop()
        except (Exception, asyncio.CancelledError):
            if is_cancelled():
                raise
            logger.exception("%s has failed and will restart", name, extra={"event": "loop_failed"})
        pause = asyncio.ensure_future(asyncio.sleep(_RESTART_SEC))
        _down[pause] = name
        pause.add_done_callback(_down.pop)
        await pause


async def _repeat(step: Callable[[], Awaitable[float]]) -> None:
    while True:
        try:
            pause_sec = await step()
        except Unavailable:
            pause_sec = _OUTAGE_PAUSE_SEC
        await asyncio.sleep(pause_sec)
