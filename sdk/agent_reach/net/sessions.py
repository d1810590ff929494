"""The connections to the services, which all clients on one event loop share.

Programs make a client for each request and close none. With connections of its own, each would
hold a descriptor until it had been idle for a while.
"""

import asyncio
import os
import ssl
from weakref import WeakSet, WeakValueDictionary

from agent_reach.net import http

# By process too, because a forked child must not speak on its parent's connections. A session is
# kept alive by its loop, so the loop's id cannot have passed to another.
_sessions: "WeakValueDictionary[tuple[object, ...], SharedSession]" = WeakValueDictionary()


class SharedSession:
    def __init__(self, key: tuple[object, ...], keepalive_sec: float, trust: ssl.SSLContext | None):
        self.http = http.open_session(keepalive_sec, ssl=trust or True)
        self.holders: WeakSet[object] = WeakSet()
        self._key = key
        self.requests = 0  # that are open
        self.was_used = True
        self._keeper = asyncio.get_running_loop().create_task(self._close_when_idle())

    async def close(self) -> None:
        if _sessions.get(self._key) is self:
            del _sessions[self._key]
            if self._keeper is not asyncio.current_task():
                self._keeper.cancel()
            await self.http.close()

    async def _close_when_idle(self) -> None:
        """So that a client need not be closed: `asyncio.run` cancels this as it ends."""
        try:
            while self.requests or self.was_used:
                self.was_used = False
                await asyncio.sleep(http.KEEPALIVE_SEC * 2)
        finally:
            await self.close()


def hold(holder: object, keepalive_sec: float, trust: ssl.SSLContext | None) -> SharedSession:
    key = _key(keepalive_sec, trust)
    if (session := _sessions.get(key)) is None:
        session = _sessions[key] = SharedSession(key, keepalive_sec, trust)
    session.holders.add(holder)
    return session


async def release(holder: object, keepalive_sec: float, trust: ssl.SSLContext | None) -> None:
    """The last holder closes the session."""
    if (session := _sessions.get(_key(keepalive_sec, trust))) and holder in session.holders:
        session.holders.remove(holder)
        if not session.holders:
            await session.close()


def _key(keepalive_sec: float, trust: ssl.SSLContext | None) -> tuple[object, ...]:
    return os.getpid(), id(asyncio.get_running_loop()), keepalive_sec, trust
