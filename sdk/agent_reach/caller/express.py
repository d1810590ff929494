"""Many submissions at once share one WebSocket, because HTTP is over half of a task's cost.

It is only a short cut. Whatever goes wrong on it, the task is sent again by HTTP under the same id,
so refusals, retries and failover are handled in one place.
"""

import asyncio
import contextlib
import itertools
import time
from weakref import WeakSet

from agent_reach.net.http import KEEPALIVE_SEC
from agent_reach.net.jobs import Jobs
from agent_reach.net.link import LinkEnd
from agent_reach.net.remote import Remote, encode
from agent_reach.protocol import codec, frames
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.frames import Kind
from agent_reach.protocol.tasks import Task, TaskRecord

_MAX_TASK_BYTES = 64 * 1024  # a larger one would hold up the others
_COOL_DOWN_SEC = 10  # after a failure, as behind a proxy that passes no WebSocket
_MAX_LINKS = 32  # in a process, which may make any number of clients and close none

_links: "WeakSet[Express]" = WeakSet()  # those that have one


class Express:
    def __init__(self, router: Remote, jobs: Jobs) -> None:
        self._router = router
        self._jobs = jobs
        self._link: LinkEnd | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._numbers = itertools.count()
        self._last_used_at = self._closed_until = 0.0

    async def submit(self, task: Task) -> TaskRecord | None:
        """The record as the router last had it, or None if the task must go by HTTP."""
        loop, body, now = asyncio.get_running_loop(), encode(task), time.monotonic()
        if self._link is None and now >= self._closed_until and len(_links) < _MAX_LINKS:
            self._link, self._loop = LinkEnd(), loop
            _links.add(self)
            self._jobs.spawn(self._carry(self._link)).add_done_callback(self._ended)
        if self._link is None or self._loop is not loop or len(body) > _MAX_TASK_BYTES:
            return None
        number, self._last_used_at = str(next(self._numbers)), now
        reply = self._waiting[number] = loop.create_future()
        self._link.send(Kind.SUBMIT, number, body)
        try:
            record = await reply
        finally:
            del self._waiting[number]
        return codec.from_json(record, TaskRecord) if record else None

    async def _carry(self, link: LinkEnd) -> None:
        with contextlib.suppress(Unavailable):
            async with self._router.socket(frames.EXPRESS_PATH, frames.SUBPROTOCOL) as socket:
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
            self._receive(Kind.RECORD, number, b"")

    def _receive(self, kind: int, number: str, record: bytes) -> None:
        if kind == Kind.RECORD and (reply := self._waiting.get(number)) and not reply.done():
            reply.set_result(record)
