"""A service's connections: no client can hold one for nothing, or take the last descriptors.

aiohttp closes a connection that brings no whole request in time. It waits for ever for a body, for
a reply to be read, and on behalf of a client that has left. One sweep looks for those three, which
costs a request less than timers would.
"""

import asyncio
import contextlib
import math
import socket
import sys
from collections.abc import AsyncIterator
from typing import cast

from aiohttp import web

from agent_reach.net.http import REQUEST_HEADER_LIMITS
from agent_reach.net.jobs import Jobs
from agent_reach.net.stalls import in_steps
from agent_reach.protocol.errors import Unavailable
from agent_reach_hosting import log, problems
from agent_reach_hosting.config import Config

BACKLOG = 4096
# Of the process's descriptors. The rest are for what accepted work needs: the journal and agents.
_CLIENTS_SHARE = 0.75
_SWEEPS_PER_TIMEOUT = 4
_SWEEPS = web.RequestKey("sweeps", int)  # that have seen a request
_IS_HELD_UP = web.RequestKey("is_held_up", bool)


class BodyStalled(TimeoutError):
    """A TimeoutError, so that aiohttp stops waiting for the rest too."""


async def long_body(request: web.Request) -> AsyncIterator[bytes]:
    """It has time for as long as it moves. A wait for its reader is not the client's fault."""
    on_progress = in_steps(lambda: request.__setitem__(_SWEEPS, 0))
    async for chunk in request.content.iter_any():
        on_progress(len(chunk))
        request[_IS_HELD_UP] = True
        yield chunk
        request[_IS_HELD_UP] = False


class Connections:
    def __init__(self, config: Config) -> None:
        self.requests: dict[int, web.Request] = {}  # those that are with their handler, by `id`
        self._tls = config.current.tls.serving
        self._timeout_sec = config.current.limits.client_timeout_sec
        self._max_descriptor = _descriptor_limit() * _CLIENTS_SHARE
        self._turned_away = 0
        # A count that falls as a client reads, and for how many sweeps it has not.
        self._unread: dict[asyncio.Transport, tuple[int, int]] = {}

    @contextlib.asynccontextmanager
    async def serving(self, app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
        app.on_response_prepare.append(_leave_body_unread)
        runner = web.AppRunner(
            app,
            access_log=None,
            shutdown_timeout=1,
            keepalive_timeout=self._timeout_sec,
            **REQUEST_HEADER_LIMITS,
        )
        await runner.setup()
        server = cast(web.Server, runner.server)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            accepting = await asyncio.get_running_loop().create_server(
                lambda: _Acceptor(self, server), sock=listener, backlog=BACKLOG, ssl=self._tls
            )
            stack.callback(accepting.close)
            stack.callback(Jobs().supervise(self._keep_sweeping, server).cancel)
            yield

    def admits(self, transport: asyncio.BaseTransport) -> bool:
        """A new descriptor is the lowest that is free, so its number says how many are in use."""
        is_full: bool = transport.get_extra_info("socket").fileno() >= self._max_descriptor
        self._turned_away += is_full
        return not is_full

    async def _keep_sweeping(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(self._timeout_sec / _SWEEPS_PER_TIMEOUT)
            self._end_stalled_requests()
            self._end_stalled_replies(server)
            if self._turned_away:
                log.warning("too_many_connections", turned_away=self._turned_away)
                self._turned_away = 0

    def _end_stalled_requests(self) -> None:
        for request in self.requests.values():
            sweeps = request[_SWEEPS] = request.get(_SWEEPS, 0) + (not request.get(_IS_HELD_UP))
            if request.transport is None and request.method == "GET":
                request.task.cancel()  # a long poll; what other methods began must go on
            elif sweeps > _SWEEPS_PER_TIMEOUT and not request.content.is_eof():
                request.content.set_exception(BodyStalled())

    def _end_stalled_replies(self, server: web.Server) -> None:
        """aiohttp lets go of a transport as it closes it, which then waits to be read."""
        before, self._unread = self._unread, {}
        written = {each.transport: each.writer.output_size for each in self.requests.values()}
        for transport in {*before, *(each.transport for each in server.connections)}:
            if transport and (size := transport.get_write_buffer_size()):
                size -= written.get(transport, 0)  # a download fills the buffer as it empties
                last_size, sweeps = before.get(transport, (math.inf, 0))
                sweeps = 0 if size < last_size else sweeps + 1
                if sweeps < _SWEEPS_PER_TIMEOUT:
                    self._unread[transport] = size, sweeps
                else:
                    transport.abort()


class _Acceptor(asyncio.Protocol):
    """Hands a new connection to aiohttp, or turns it away without waiting for its request."""

    def __init__(self, connections: Connections, server: web.Server) -> None:
        self._connections = connections
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self._connections.admits(transport):
            transport.set_protocol(handler := self._server())
            handler.connection_made(transport)
        else:
            detail = "the service has as many connections as its limit on open files allows"
            refusal = problems.on_the_wire(Unavailable("too_many_connections", detail))
            cast(asyncio.Transport, transport).write(refusal)
            transport.close()


async def _leave_body_unread(request: web.Request, response: web.StreamResponse) -> None:
    """aiohttp reads the rest of a refused body, and would inflate a bomb without a pause."""
    body = request.content
    if not body.is_eof() and (body.exception() or "Content-Encoding" in request.headers):
        response.headers["Connection"] = "close"
        request.protocol.close()  # it still takes the bytes, so that the client gets to read


def _descriptor_limit() -> float:
    if sys.platform == "win32":  # where only `testing.Cluster` runs
        return math.inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if limit == resource.RLIM_INFINITY else limit
