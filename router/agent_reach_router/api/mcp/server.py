"""Serves tools to MCP clients of both eras, through the SDK's stateless server.

Since 2026-07-28 a client cancels by closing the stream. Before, it sends a notice that names its
request, and that may reach another router. So such a client is given a session id, which nothing
stores: with the request's id it makes the task's id, and any router can work that out again.
"""

import asyncio
import contextlib
import re
from importlib.metadata import version
from itertools import islice
from typing import Any

import anyio
from aiohttp import web
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN
from agent_reach.protocol.errors import AccessDenied, AgentReachError, InvalidRequest, NotFound
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import AT_REST, FINAL, Task, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api import input_schemas, json_rpc
from agent_reach_router.api.arguments import unquoted
from agent_reach_router.api.mcp import asgi, tools
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tasks import visible_task
from agent_reach_router.api.tool_catalog import WAIT, Item, ToolCatalog
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import IncomingCall

Context = ServerRequestContext[Any, Any]

_SESSION_HEADER = "Mcp-Session-Id"
_SESSION_ID = re.compile("[0-9a-f]{28}")
# Large, because many clients read only the first page.
_PAGE_SIZE = 1000


class McpServer:
    def __init__(self, tasks: Submissions, catalog: ToolCatalog, gateway: Gateway) -> None:
        self._tasks = tasks
        self._catalog = catalog
        self._gateway = gateway
        self._server: Server[Any] = Server(
            "agent-reach",
            version=version("agent-reach"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            # No argument is mirrored in a header, so the SDK need not list all tools to find out.
            get_tool_input_schema=lambda name: None,
        )

    async def answer(self, exchange: Exchange) -> web.StreamResponse:
        try:
            message = await exchange.body(object)
        except InvalidRequest as refusal:
            return json_rpc.unreadable(refusal, {"code": refusal.code})
        response, body = web.StreamResponse(), codec.to_json(message)
        may_be_slow = False  # only then a stream, whose events some clients limit in size
        match message:
            case {"method": "tools/call"}:
                may_be_slow = True
            case {"method": "initialize"}:
                response.headers[_SESSION_HEADER] = new_id()
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                if task_id := _task_id(exchange, request_id):
                    self._tasks.cancel_soon(task_id, exchange)
        transport = StreamableHTTPSessionManager(
            self._server,
            stateless=True,
            json_response=not may_be_slow,
            max_request_body_size=len(body),
        )
        async with transport.run():
            state = {"exchange": exchange}
            await asgi.serve(transport.handle_request, exchange.request, body, response, state)
        return response

    async def _list_tools(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        offered = await self._catalog.of(_exchange(context).identity)
        after = (params and params.cursor) or ""
        names = list(islice((name for name in offered if name > after), _PAGE_SIZE + 1))
        page = [tools.tool(name, offered[name]) for name in names[:_PAGE_SIZE]]
        return types.ListToolsResult(
            tools=page if after else [*page, tools.WAIT_TOOL],
            next_cursor=page[-1].name if len(names) > len(page) else None,
        )

    async def _call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        exchange, arguments = _exchange(context), params.arguments or {}
        try:
            if params.name == WAIT:
                return await self._wait(exchange, arguments)
            item = await self._catalog.find(params.name)
            if item and item.is_for(exchange.identity):
                use = self._make_call if item.kind == "target" else self._run_task
                return await use(context, item, arguments)
            if item and item.kind == "target":
                await self._record_refusal(exchange, item, arguments)
        except AgentReachError as refusal:
            return tools.refusal_result(refusal)
        raise MCPError(
            types.INVALID_PARAMS, f"{exchange.identity.id} has no tool {params.name[:128]!r}"
        )

    async def _run_task(
        self, context: Context, item: Item, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        engine, exchange = self._tasks.engine, _exchange(context)
        task = Task(**item.wanted, payload=_payload(context, item, arguments))
        with anyio.CancelScope(shield=True):  # a task that is committed must also be started
            record = await self._submit(context, task)
        try:
            wants_progress = (context.meta or {}).get("progress_token") is not None
            if wants_progress and record.state not in AT_REST:
                record = await self._report_progress(context, record)
            else:
                record = await engine.wait(record, AT_REST, None, fresh=True)
        except asyncio.CancelledError:
            if context.protocol_version in MODERN_PROTOCOL_VERSIONS and not engine.stopping:
                self._tasks.cancel_soon(record.task_id, exchange)
            raise
        return tools.task_result(await self._tasks.shown(record, exchange.identity), item)

    async def _submit(self, context: Context, task: Task) -> TaskRecord:
        exchange, traceparent = _exchange(context), _traceparent(context)
        task_id = _task_id(exchange, context.request_id)
        # A client that uses a request's id twice means a second task, not the first again.
        if task_id and not await self._tasks.engine.store.find(task_id):
            task = replace(task, task_id=task_id)
        return (await self._tasks.submit(task, exchange, traceparent))[0]

    async def _report_progress(self, context: Context, record: TaskRecord) -> TaskRecord:
        """Returns the record once the task is at rest."""
        progress = tools.ProgressReporter()
        async with contextlib.aclosing(self._tasks.follow(record.task_id)) as steps:
            async for step in steps:
                if isinstance(step, TaskRecord):
                    record = step
                else:
                    for report in filter(None, map(progress.report, step)):
                        await context.session.report_progress(*report)
        return record

    async def _make_call(
        self, context: Context, item: Item, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        """A call cannot be taken back, so a cancel ends only the wait for it."""
        exchange, params = _exchange(context), _payload(context, item, arguments)
        body = {"action": item.action, "params": params} if item.action else params
        asked = IncomingCall(exchange.identity, item.id, body, None, _traceparent(context))
        with anyio.CancelScope(shield=True):
            call, _ = await self._gateway.reach(asked, exchange.settings)
        return tools.call_result((await self._gateway.wait(call, ["running"], None)).record)

    async def _record_refusal(
        self, exchange: Exchange, item: Item, arguments: dict[str, Any]
    ) -> None:
        """As parameters, the arguments cannot name an action that the gateway would let through."""
        body = {"action": item.action, "params": arguments}
        asked = IncomingCall(exchange.identity, item.id, body, None, exchange.traceparent())
        with contextlib.suppress(AccessDenied):
            await self._gateway.reach(asked, exchange.settings)

    async def _wait(self, exchange: Exchange, arguments: dict[str, Any]) -> types.CallToolResult:
        schema, limits = tools.WAIT_TOOL.input_schema, exchange.settings.limits
        awaited = codec.convert(unquoted(arguments, schema, limits.max_nesting), tools.WaitArgs)
        with contextlib.suppress(NotFound):
            record = (await visible_task(self._tasks.engine, exchange, awaited.id)).record
            record = await self._tasks.engine.wait(record, FINAL, awaited.wait_sec, fresh=False)
            return tools.task_result(await self._tasks.shown(record, exchange.identity))
        with contextlib.suppress(NotFound):
            call = await self._gateway.store.load(awaited.id)
            if call.record.identity_id == exchange.identity.id:
                call = await self._gateway.wait(call, OPEN, awaited.wait_sec)
                return tools.call_result(call.record)
        raise NotFound("not_found", f"there is no task or call {awaited.id!r}")


def _exchange(context: Context) -> Exchange:
    assert context.request is not None
    exchange: Exchange = context.request.state.exchange
    return exchange


def _payload(context: Context, item: Item, arguments: dict[str, Any]) -> Any:
    payload = input_schemas.payload_of(arguments, item.input_schema)
    return unquoted(payload, item.input_schema, _exchange(context).settings.limits.max_nesting)


def _traceparent(context: Context) -> str:
    given = (context.meta or {}).get("traceparent")
    return tracing.continued(given) if isinstance(given, str) else _exchange(context).traceparent()


def _task_id(exchange: Exchange, request_id: object) -> str | None:
    session_id = exchange.request.headers.get(_SESSION_HEADER, "")
    if not _SESSION_ID.fullmatch(session_id):
        return None
    return f"{session_id}-{codec.digest([exchange.identity.id, request_id])[:12]}"
