"""The `mcp` transport: a hop is one call of a tool."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeGuard

import mcp_types as mcp
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from agent_reach.net import tracing
from agent_reach.protocol.hops import Failed, HopRequest, Note
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.external import Connection
from agent_reach_router.transports import mcp_results, sdk_http
from agent_reach_router.transports.channel import CONNECT_TIMEOUT_SEC, Outcome, TransportError
from agent_reach_router.transports.connector import (
    CONTENT_SCHEMA,
    AgentUnavailable,
    Connector,
    RemoteAttempt,
    SkillListing,
)
from agent_reach_router.transports.mcp_session import McpSession

_MAX_PAGES = 1000
_MAX_TOOLS = 10_000
_FIRST_PAUSE_SEC = 0.05
_LONGEST_PAUSE_SEC = 1.0
_SESSION_LOST = TransportError("unreachable", "the server has ended the session")
# The SDK gives these a code that many servers use for any error of their own.
_CUT_OFF = "Connection closed", "SSE stream failed"


class McpConnector(Connector):
    def __init__(self, agent_id: str, connection: Connection, config: Config) -> None:
        super().__init__(agent_id, connection, config)
        self._sessions: list[McpSession] = []  # all but the last are retired
        self._listed_by: McpSession | None = None
        self._warnings: list[str] = []  # of the list that is being read
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            was_open = self._listed_by is self._session()
            try:
                await self._list_tools()
            except AgentUnavailable:
                if not was_open:
                    raise
                await self._list_tools()  # the server may only have restarted

    async def run(self, name: str, request: HopRequest, attempt: RemoteAttempt) -> Outcome:
        outcome = await self._call_tool(name, request, attempt)
        if outcome is _SESSION_LOST:  # so nothing ran
            outcome = await self._call_tool(name, request, attempt)
        return outcome

    async def close(self) -> None:
        for session in self._sessions:
            session.close()
        if self._sessions:
            await asyncio.wait([session.holder for session in self._sessions])

    async def _call_tool(self, name: str, request: HopRequest, attempt: RemoteAttempt) -> Outcome:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            attempt.note(Note("progress", {"done": progress, "of": total, "message": message}))

        session = await self._ready_session()
        schemas = (each.output_schema for each in self.listing.skills if each.skill_id == name)
        schema = next(schemas, CONTENT_SCHEMA)
        meta: Any = tracing.outward(request.traceparent) or None
        with session.in_use():
            client = (await session.client()).session
            ask = partial(client.call_tool, name, request.payload, None, on_progress, meta=meta)
            result, pause_sec = None, _FIRST_PAUSE_SEC
            try:
                result = await ask(allow_input_required=True)
                while _wants_only_time(result):  # until the hop's or the task's timeout
                    await asyncio.sleep(pause_sec)
                    pause_sec = min(2 * pause_sec, _LONGEST_PAUSE_SEC)
                    state = result.request_state
                    result = await ask(request_state=state, allow_input_required=True)
            except (MCPError, ValidationError) as error:
                if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                    session.retire()
                failure = _of_error(error)
                if result and isinstance(failure, TransportError):
                    return failure.after_start()
                return failure
        return mcp_results.outcome_of(result, schema, attempt)

    def _session(self) -> McpSession:
        self._sessions = [each for each in self._sessions if not each.holder.done()]
        if not self._sessions or self._sessions[-1].is_retired:
            session = McpSession(self.connection, self._config, self._filter_tools, self._log_line)
            self._sessions.append(session)
        return self._sessions[-1]

    async def _ready_session(self) -> McpSession:
        """A call to a dead command cannot be told from one that killed it, so ask first."""
        session = self._session()
        if session is not self._listed_by or session.stderr.has_ended:
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                    await self.refresh()
            except TimeoutError:
                raise AgentUnavailable(
                    f"no MCP session within {CONNECT_TIMEOUT_SEC} seconds"
                ) from None
        return self._session()

    async def _list_tools(self) -> None:
        session = self._session()
        client = await session.client()
        self._warnings = []
        try:
            tools = await _all_tools(client, self._warnings)
        except (MCPError, ValidationError) as error:
            session.retire()
            raise AgentUnavailable(f"cannot list its tools: {sdk_http.describe(error)}") from None
        except asyncio.CancelledError:
            if not session.users:  # silent with nothing to do, so start afresh
                session.retire()
            raise
        info = client.server_info
        title = (info.title or info.name) if info else None
        skills = [*map(mcp_results.skill_of, tools)]
        self.listing = SkillListing(title, skills, list(dict.fromkeys(self._warnings)))
        self._listed_by = session

    async def _filter_tools(
        self, message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """The SDK refuses a whole list for one malformed tool, so take such tools out first."""
        result = await send(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        version, good = message.context.protocol_version, []
        validate_server_result("tools/list", version, result | {"tools": []})
        for tool in result["tools"]:
            try:
                validate_server_result("tools/list", version, result | {"tools": [tool]})
                good.append(tool)
            except ValidationError as error:
                first = error.errors()[0]
                name = tool.get("name") if isinstance(tool, dict) else None
                where = "/".join(map(str, first["loc"][2:]))
                self._warnings.append(f"{name or 'a tool'} is left out: {where}: {first['msg']}")
        return result | {"tools": good}

    def _log_line(self, line: str) -> None:
        log.info("external_stderr", agent_id=self.agent_id, line=self.redact.text(line))


async def _all_tools(client: Client, warnings: list[str]) -> list[mcp.Tool]:
    """An empty cursor is a cursor, though some servers end their list with one.

    Those refuse it or start again, as do servers whose cursors run in a circle.
    """
    tools: list[mcp.Tool] = []
    names: set[str] = set()
    cursors: set[str | None] = set()
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor != "" or isinstance(error, ConnectionClosedError | SessionNotFoundError):
                raise
            return tools
        is_known = all(tool.name in names for tool in page.tools)
        if is_known and (cursor in cursors or (cursor == "" and page.tools)):
            return tools
        tools += page.tools
        names.update(tool.name for tool in page.tools)
        cursors.add(cursor)
        if (cursor := page.next_cursor) is None:
            return tools
        if len(tools) > _MAX_TOOLS:
            break
    warnings.append(f"its list of tools goes on, but only the first {len(tools)} were read")
    return tools


def _wants_only_time(result: object) -> TypeGuard[mcp.InputRequiredResult]:
    return isinstance(result, mcp.InputRequiredResult) and not result.input_requests


def _of_error(error: MCPError | ValidationError) -> Outcome:
    if isinstance(error, ValidationError):
        return TransportError(
            "bad_reply", f"the tool's result is unusable: {sdk_http.describe(error)}"
        )
    if isinstance(error, SessionNotFoundError):
        return _SESSION_LOST
    is_cut_off = error.code == mcp.CONNECTION_CLOSED and error.message.startswith(_CUT_OFF)
    if is_cut_off or isinstance(error, ConnectionClosedError):
        lost = TransportError("connection_lost", f"the server did not answer: {error}")
        return sdk_http.network_error(error) or lost
    return Failed(Error("mcp_error", error.message))
