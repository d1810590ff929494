"""When a handler that waits is taken out of memory, to be run from the top once the wait is over.

It is suspended only while nothing of it is known to be at work: no step, no request, and no note
for `after_sec`. The router is answered first, so whatever the handler makes of being interrupted,
it can neither act nor answer.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

DEFAULT_AFTER_SEC = 60.0


class Suspension(BaseException):
    """Raised in a `def` handler that is suspended. `except Exception` lets it through."""


class Activity:
    """What one attempt is doing. Only for the event loop's thread."""

    def __init__(self, after_sec: float | None, suspend: Callable[[list[str]], None]) -> None:
        """With no `after_sec`, it is never suspended."""
        self.is_suspended = self.is_over = False
        self.waits = 0  # meanwhile it does not count against `max_concurrency`
        self._after_sec = after_sec
        self._suspend = suspend
        self._busy = 0
        self._awaited: list[str] = []
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.begin_work()
        try:
            yield
        finally:
            self.end_work()

    @contextlib.contextmanager
    def waiting(self, its_id: str, *, may_suspend: bool) -> Iterator[None]:
        self.waits += 1
        self._awaited.append(its_id)
        self._busy += not may_suspend
        self.restart_timer()
        try:
            yield
        finally:
            self.waits -= 1
            self._awaited.remove(its_id)
            self._busy -= not may_suspend
            self.restart_timer()

    async def let_suspend(self) -> None:
        """If that is due at once. A long poll would only be cut off, at the cost of its socket."""
        if self._timer and self._after_sec == 0:
            await asyncio.sleep(0.001)

    def begin_work(self) -> None:
        self._busy += 1
        self.restart_timer()

    def end_work(self) -> None:
        self._busy -= 1
        self.restart_timer()

    def hurry(self) -> None:
        """The agent is stopping, which a handler that only waits must not hold up."""
        self._after_sec = None if self._after_sec is None else 0
        self.restart_timer()

    def end(self) -> None:
        self.is_over, self._after_sec = True, None
        self.restart_timer()

    def restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._awaited and not self._busy and self._after_sec is not None:
            self._timer = asyncio.get_running_loop().call_later(self._after_sec, self._on_timer)

    def _on_timer(self) -> None:
        self.is_suspended = True
        self.end()
        self._suspend([*dict.fromkeys(self._awaited)])
