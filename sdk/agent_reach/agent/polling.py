"""How handlers wait for sub-tasks and held calls without a connection each.

A long poll hears of the end at once, but a thousand of them would use up the process's descriptors.
Making the rest wait their turn could deadlock, so those ask now and then instead.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_LONG_POLLS, _MAX_SHORT_POLLS = 128, 32
_LONG_POLL_SEC = 20.0
_FIRST_PAUSE_SEC, _LONGEST_PAUSE_SEC = 0.05, 5.0


class Poller:
    """One for all the handlers of an instance."""

    def __init__(self) -> None:
        self._long = asyncio.Semaphore(_MAX_LONG_POLLS)
        self._short = asyncio.Semaphore(_MAX_SHORT_POLLS)

    async def until(self, ask: Callable[[float], Awaitable[T]], is_over: Callable[[T], bool]) -> T:
        """`ask` is given the seconds for which the router may keep it waiting."""
        pause_sec = _FIRST_PAUSE_SEC
        while True:
            is_long = not self._long.locked()
            async with self._long if is_long else self._short:
                answer = await ask(_LONG_POLL_SEC if is_long else 0)
            if is_over(answer):
                return answer
            if not is_long:
                await asyncio.sleep(pause_sec * random.uniform(0.5, 1))
                pause_sec = min(2 * pause_sec, _LONGEST_PAUSE_SEC)
