"""Many requests share one WebSocket, because HTTP is over half of a task's or a step's cost.

It is only a short cut, for requests that are safe to repeat. Whatever goes wrong on it, the request
is sent again by HTTP, so refusals, retries and failover are handled in one place.
"""

import asyncio
import contextlib
import contextvars
import itertools
import time
from typing import Any
from weakref import WeakSet

from agent_reach.net.http import KEEPALIVE_SEC
from agent_reach.net.jobs import Jobs
from agent_reach.net.link import LinkEnd
from agent_reach.net.remote import Remote, encode
from agent_reach.protocol import frames
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.frames import Kind

_MAX_BODY_BYTES = 64 * 1024  # a larger one would hold up the others
_COOL_DOWN_SEC = 10  # after a failure, as behind a proxy that passes no WebSocket
_MAX_LINKS = 32  # in a process, which may make any number of clients and close none

_links: "WeakSet[Express]" = WeakSet()  # those that have one


class Express:
    def __init__(self, router: Remote, jobs: Jobs, kind: Kind) -> None:
        self._router = router
        self._kind = kind
        self._jobs = jobs
        self._link: LinkEnd | None = None
        self._token = ""  # that the link was opened with
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._numbers = itertools.count()
        self._last_used_at = self._closed_until = 0.0

    async def ask(self, request: Any) -> bytes:
        """The reply's JSON, or nothing if the request must go by HTTP."""
        loop, body, now = asyncio.get_running_loop(), encode(request), time.monotonic()
        try:
            token = await self._router.tokens.get()
        except Unavailable:
            return b""
        if self._link is None and now >= self._closed_until and len(_links) < _MAX_LINKS:
            self._link, self._loop, self._token = LinkEnd(), loop, token
            _links.add(self)
            # The link outlasts the handler that opens it, and must not keep that in memory.
            contextvars.Context().run(self._open, self._link)
        if self._link is None or self._loop is not loop or len(body) > _MAX_BODY_BYTES:
            return b""
        if token != self._token:  # the link ends once it is idle, and the next has the new one
            return b""
        number, self._last_used_at = str(next(self._numbers)), now
        self._waiting[number] = loop.create_future()
        self._link.send(self._kind, number, body)
        try:
            return await self._waiting[number]
        finally:
            del self._waiting[number]

    def _open(self, link: LinkEnd) -> None:
        self._jobs.spawn(self._carry(link)).add_done_callback(self._ended)

    async def _carry(self, link: LinkEnd) -> None:
        target = frames.EXPRESS_PATHS[self._kind]
        with contextlib.suppress(Unavailable):
            async with self._router.socket(target, frames.SUBPROTOCOL, self._token) as socket:
                reader = asyncio.create_task(link.run(socket, self._receive))
                try:
                    while not reader.done():
                        await asyncio.wait([reader], timeout=KEEPALIVE_SEC)
                        idle_sec = time.monotonic() - self._last_used_at
                        if not self._waiting and idle_sec >= KEEPALIVE_SEC:
                            return
                finally:
                    reader.cancel()
        self._closed_until = time.monotonic() + _COOL_DOWN_SEC

    def _ended(self, carrier: object) -> None:
        self._link = None
        _links.discard(self)
        for number in self._waiting:
            self._receive(Kind.REPLY, number, b"")

    def _receive(self, kind: int, number: str, body: bytes) -> None:
        if kind == Kind.REPLY and (reply := self._waiting.get(number)) and not reply.done():
            reply.set_result(body)
