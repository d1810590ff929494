"""One connection to an MCP server: over HTTP, or to a command that it starts and stops.

The SDK's client must be entered and left by one coroutine, so each session has its own.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, TextIO

import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client import ClientMiddleware
from mcp.client.streamable_http import streamable_http_client

from agent_reach.protocol.names import new_id
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.external import Connection
from agent_reach_router.transports import sdk_http
from agent_reach_router.transports.channel import CONNECT_TIMEOUT_SEC
from agent_reach_router.transports.connector import AgentUnavailable

# A command may have to download its server first.
_OPEN_TIMEOUT_SEC = 120
# For the request that ends a session. The SDK itself bounds the stopping of a command.
_CLOSE_TIMEOUT_SEC = 2
_MAX_LINE_BYTES = 4096
_PIPE_BYTES = 65536
_OF_SESSION = "Accept", "Mcp-Session-Id", "Mcp-Protocol-Version"
_IS_PING = "agent_reach.is_ping"


def _without_traceback(record: logging.LogRecord) -> bool:
    """For a stray line on a command's standard output it quotes the line, secrets and all."""
    record.exc_info = None
    return True


logging.getLogger(stdio_client.__module__).addFilter(_without_traceback)


class McpSession:
    def __init__(
        self,
        connection: Connection,
        config: Config,
        middleware: ClientMiddleware,
        on_line: Callable[[str], None],
    ) -> None:
        self.users = 0
        self.is_retired = False  # it gets no new work, and ends with its last user
        self.stderr = _StderrReader(on_line)
        self._connection = connection
        self._config = config
        self._middleware = middleware
        self._client: Client | None = None
        self._fault = "the connection was closed"
        self._opened = asyncio.Event()  # or failed to
        self._closing = asyncio.Event()
        self.holder = asyncio.create_task(self._hold())

    @property
    def is_opening(self) -> bool:
        return not self._opened.is_set()

    async def client(self) -> Client:
        await self._opened.wait()
        if self._client is None:
            raise AgentUnavailable(self._fault)
        return self._client

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if self.is_retired:
                self.retire()

    def retire(self) -> None:
        self.is_retired = True
        if not self.users:
            self.close()

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            if self.is_opening:
                self.holder.cancel()

    async def _hold(self) -> None:
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_SEC) as deadline, self._connect() as client:
                deadline.reschedule(None)
                self._client = client
                self._opened.set()
                await self._closing.wait()
                if self._connection.url:
                    deadline.reschedule(asyncio.get_running_loop().time() + _CLOSE_TIMEOUT_SEC)
        except Exception as error:
            self._fault = self._describe(error)
        finally:
            self._client, self.is_retired = None, True
            self._opened.set()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"the server was not ready within {_OPEN_TIMEOUT_SEC} seconds"
        if self._connection.url:
            return f"no MCP session: {sdk_http.describe(error)}"
        if isinstance(error, OSError):
            is_one_line = len(self._connection.command) == 1 and " " in self._connection.command[0]
            hint = "; give the program and its arguments as a list" if is_one_line else ""
            return f"cannot run {self._connection.shown}: {error.strerror}{hint}"
        said = f"; it last wrote: {self.stderr.last}" if self.stderr.last else ""
        return f"the command gave no MCP session: {sdk_http.describe(error)}{said}"

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        connection = self._connection
        async with contextlib.AsyncExitStack() as stack:
            transport: Any
            if connection.url:
                http = await stack.enter_async_context(
                    sdk_http.open_client(connection.headers, self._config)
                )
                http.event_hooks["response"].append(partial(_notice_lost_session, http))
                transport = streamable_http_client(
                    connection.url,
                    http_client=http,
                    max_sse_event_size=self._config.current.limits.max_body_bytes,
                    keep_open_on_network_error=True,
                )
            else:
                program, *args = connection.command
                server = StdioServerParameters(
                    command=program, args=args, env=connection.env, cwd=connection.cwd
                )
                transport = self._started(server)
            # The router checks outputs itself, with a validator whose patterns cannot run away.
            options: dict[str, Any] = {"cache": None, "validate_tool_results": False}
            yield await stack.enter_async_context(
                Client(transport, middleware=[self._middleware], **options)
            )

    @contextlib.asynccontextmanager
    async def _started(self, server: StdioServerParameters) -> AsyncIterator[Any]:
        with self.stderr.piped() as pipe:
            async with stdio_client(server, pipe) as streams:
                pipe.close()  # so that it ends when the command does
                yield streams


async def _notice_lost_session(http: httpx2.AsyncClient, response: httpx2.Response) -> None:
    """Many servers say with 400, in words of their own, what the SDK expects a 404 to say.

    It is the session that they refuse, and not the request, if they refuse a ping too.
    """
    request = response.request
    is_refused = (request.method, response.status_code) == ("POST", 400)
    if not is_refused or "Mcp-Session-Id" not in request.headers or _IS_PING in request.extensions:
        return
    asking = http.stream(
        "POST",
        request.url,
        json={"jsonrpc": "2.0", "id": new_id(), "method": "ping"},
        headers={name: request.headers[name] for name in _OF_SESSION if name in request.headers},
        timeout=CONNECT_TIMEOUT_SEC,
        extensions={_IS_PING: True},
    )
    with contextlib.suppress(httpx2.RequestError):
        async with asking as answer:
            if answer.status_code in (400, 404):
                response.status_code = 404


class _StderrReader:
    """A command's standard error. Left alone, it would break the log's lines and skip redaction."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self.last = ""
        self.has_ended = False
        self._on_line = on_line
        self._rest = b""

    @contextlib.contextmanager
    def piped(self) -> Iterator[TextIO]:
        """Not `connect_read_pipe`: uvloop's closes the descriptor twice, and may hit another's."""
        loop, (read_fd, write_fd) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(read_fd, False)
        loop.add_reader(read_fd, self._read, read_fd)
        try:
            with open(write_fd, "w") as pipe:
                yield pipe
        finally:
            self._read(read_fd)
            loop.remove_reader(read_fd)
            os.close(read_fd)

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self.has_ended = True
            asyncio.get_running_loop().remove_reader(fd)
        *lines, rest = (self._rest + (data or b"\n")).split(b"\n")
        self._rest = rest[:_MAX_LINE_BYTES]
        for line in filter(bytes.strip, lines):
            self.last = line[:_MAX_LINE_BYTES].decode(errors="replace").strip()
            self._on_line(self.last)
