"""One coroutine sleeps until something happens or its time is up."""

import asyncio


class Wakeup:
    """It stays set until one wait has seen it. Cheaper than an Event under `asyncio.timeout`."""

    __slots__ = ("_is_set", "_sleeper")

    def __init__(self) -> None:
        self._is_set = False
        self._sleeper: asyncio.Future[None] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, timeout_sec: float | None = None) -> None:
        if not self._is_set:
            loop = asyncio.get_running_loop()
            self._sleeper = loop.create_future()
            timer = None if timeout_sec is None else loop.call_later(timeout_sec, self.set)
            try:
                await self._sleeper
            finally:
                self._sleeper = None
                if timer is not None:
                    timer.cancel()
        self._is_set = False
