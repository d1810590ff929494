"""The `mcp` transport: a hop is one call of a tool."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as mcp
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from agent_reach.net import tracing
from agent_reach.protocol.hops import Done, Failed, HopRequest, Note
from agent_reach.protocol.manifest import JsonSchema, Skill
from agent_reach.protocol.tasks import Error
from agent_reach.server import log
from agent_reach.server.config import Config
from agent_reach.server.settings.external import Dial
from agent_reach_router.transports import sdk_http
from agent_reach_router.transports.channel import CONNECT_TIMEOUT_SEC, Mishap, Outcome
from agent_reach_router.transports.connector import (
    CONTENT_SCHEMA,
    Call,
    Connector,
    Fault,
    Listing,
    content,
)
from agent_reach_router.transports.mcp_session import Session

_MAX_PAGES = 1000
_MAX_TOOLS = 10_000


class McpConnector(Connector):
    def __init__(self, agent_id: str, dial: Dial, config: Config) -> None:
        super().__init__(agent_id, dial, config)
        self._sessions: list[Session] = []  # all but the last are retired
        self._listed_by: Session | None = None
        self._malformed: list[str] = []  # of the list that is being read
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            was_open = self._listed_by is self._session()
            try:
                await self._list_tools()
            except Fault:
                if not was_open:
                    raise
                await self._list_tools()  # the server may only have restarted

    async def run(self, name: str, request: HopRequest, call: Call) -> Outcome:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            call.note(Note("progress", {"done": progress, "of": total, "message": message}))

        session = await self._ready_session()
        is_structured = any(
            skill.skill_id == name and skill.output_schema is not CONTENT_SCHEMA
            for skill in self.listing.skills
        )
        meta: Any = tracing.outward(request.traceparent) or None
        with session.in_use():
            client = (await session.client()).session
            try:
                result = await client.call_tool(
                    name, request.payload, None, on_progress, meta=meta, allow_input_required=True
                )
            except (MCPError, ValidationError) as error:
                if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                    session.retire()
                return _of_error(error)
        return _of_result(result, is_structured)

    async def close(self) -> None:
        for session in self._sessions:
            session.close()
        if self._sessions:
            await asyncio.wait([session.holder for session in self._sessions])

    def _session(self) -> Session:
        self._sessions = [each for each in self._sessions if not each.holder.done()]
        if not self._sessions or self._sessions[-1].is_retired:
            self._sessions.append(Session(self.dial, self._config, self._sift, self._log_line))
        return self._sessions[-1]

    async def _ready_session(self) -> Session:
        """A call to a dead command cannot be told from one that killed it, so ask first."""
        session = self._session()
        if session is not self._listed_by or session.stderr.has_ended:
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                    await self.refresh()
            except TimeoutError:
                raise Fault(f"no MCP session within {CONNECT_TIMEOUT_SEC} seconds") from None
        return self._session()

    async def _list_tools(self) -> None:
        session = self._session()
        client = await session.client()
        tools: list[mcp.Tool] = []
        cursor, self._malformed = None, []
        try:
            for _ in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                cursor = page.next_cursor
                if not cursor or len(tools) > _MAX_TOOLS:
                    break
        except (MCPError, ValidationError) as error:
            session.retire()
            raise Fault(f"cannot list its tools: {sdk_http.describe(error)}") from None
        except asyncio.CancelledError:
            if not session.users:  # silent with nothing to do, so start afresh
                session.retire()
            raise
        info = client.server_info
        title = (info.title or info.name) if info else None
        self.listing = Listing(title, [*map(_skill, tools)], self._malformed)
        self._listed_by = session

    async def _sift(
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
                self._malformed.append(f"{name or 'a tool'} is left out: {where}: {first['msg']}")
        return result | {"tools": good}

    def _log_line(self, line: str) -> None:
        log.info("external_stderr", agent_id=self.agent_id, line=self.redact.text(line))


def _skill(tool: mcp.Tool) -> Skill[JsonSchema]:
    hints = tool.annotations or mcp.ToolAnnotations()
    return Skill(
        tool.name,
        input_schema=tool.input_schema,
        output_schema=CONTENT_SCHEMA if tool.output_schema is None else tool.output_schema,
        description=tool.description or tool.title or "",
        at_most_once=not (hints.read_only_hint or hints.idempotent_hint),
    )


def _of_error(error: MCPError | ValidationError) -> Outcome:
    if isinstance(error, ValidationError):
        return Mishap("bad_reply", f"the tool's result is unusable: {sdk_http.describe(error)}")
    if isinstance(error, SessionNotFoundError):
        return Mishap("unreachable", "the server has ended the session")
    if isinstance(error, ConnectionClosedError) or error.code == mcp.CONNECTION_CLOSED:
        lost = Mishap("connection_lost", f"the server did not answer: {error}")
        return sdk_http.network_mishap(error) or lost
    return Failed(Error("mcp_error", error.message))


def _of_result(
    result: mcp.CallToolResult | mcp.InputRequiredResult, is_structured: bool
) -> Outcome:
    if isinstance(result, mcp.InputRequiredResult):
        requests = (result.input_requests or {}).values()
        asked = (getattr(each.params, "message", each.method) for each in requests)
        return Mishap("input_required", f"the tool asks for input: {'; '.join(asked)}")
    text = "\n".join(each.text for each in result.content if isinstance(each, mcp.TextContent))
    if result.is_error:
        return Failed(Error("tool_error", text or "the tool gave no reason"))
    if is_structured:
        return Done(result.structured_content)
    data = [] if result.structured_content is None else [result.structured_content]
    return Done(content(text, data, [*filter(None, map(_file, result.content))]))


def _file(block: mcp.ContentBlock) -> dict[str, Any] | None:
    match block:
        case mcp.ImageContent() | mcp.AudioContent():
            return {"name": None, "media_type": block.mime_type, "base64": block.data}
        case mcp.ResourceLink():
            return {"name": block.name, "media_type": block.mime_type, "url": block.uri}
        case mcp.EmbeddedResource(resource=mcp.TextResourceContents() as held):
            return {"name": held.uri, "media_type": held.mime_type, "text": held.text}
        case mcp.EmbeddedResource(resource=mcp.BlobResourceContents() as blob):
            return {"name": blob.uri, "media_type": blob.mime_type, "base64": blob.blob}
    return None
