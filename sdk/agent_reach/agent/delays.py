"""Holding back a hop that was delayed on its way, until its router says that it is still wanted.

After a cut or a freeze, hops arrive whose attempts ended long ago, and the cancel is still
behind them. Asking about every hop would cost each a round trip. So the router stamps a hop with
this agent's own time, which it reckons from the last reading that it was sent, and only a hop with
an old stamp waits. The wall clock is used because it also runs while the machine sleeps.
"""

import time
from collections.abc import Callable

from agent_reach.net.wakeup import Wakeup

MAX_DELAY_SEC = 0.5
_GIVE_UP_SEC = 30


def is_recent(moment: float, allowed_sec: float = MAX_DELAY_SEC) -> bool:
    """A moment far in the future means that a clock has jumped, and proves nothing."""
    return abs(time.time() - moment) <= allowed_sec


class Confirmation:
    """What one delayed hop waits for."""

    def __init__(self) -> None:
        self._wakeup = Wakeup()
        self._wanted_at: float | None = None

    async def wait(self, ask: Callable[[float], None], is_over: Callable[[], bool]) -> bool:
        """Whether the hop may start now. `ask` is given the time, which a router gives back."""
        allowed_sec, give_up_at = MAX_DELAY_SEC, time.monotonic() + _GIVE_UP_SEC
        while not is_over() and (left_sec := give_up_at - time.monotonic()) > 0:
            if self._wanted_at is not None:
                if is_recent(self._wanted_at, allowed_sec):
                    return True
                # The answer was delayed too. Allow more, or a path that is slow would never pass.
                self._wanted_at, allowed_sec = None, allowed_sec * 2
            ask(time.time())
            await self._wakeup.wait(left_sec)
        return False

    def give(self, asked_at: float) -> None:
        self._wanted_at = asked_at
        self._wakeup.set()

    def wake(self) -> None:
        """The attempt is over, or a router has come or gone."""
        self._wakeup.set()
