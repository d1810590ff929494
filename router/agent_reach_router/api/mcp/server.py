"""Serves tools to MCP clients of both eras, through the SDK's stateless server.

Since 2026-07-28 a client cancels by closing the stream. Before, it sends a notice that names its
request, and that may reach another router. So such a client is given a session id, which nothing
stores: with the request's id it makes the task's id, and any router can work that out again. The
session id also says whether the client takes forms.
"""

import asyncio
import contextlib
import re
from collections.abc import Collection
from functools import partial
from importlib.metadata import version
from itertools import islice
from typing import Any

import anyio
from aiohttp import web
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN
from agent_reach.protocol.errors import (
    AccessDenied,
    AgentReachError,
    Conflict,
    InvalidRequest,
    NotFound,
)
from agent_reach.protocol.hops import TOOL_TIMEOUT_HEADER
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import AT_REST, FINAL, Error, State, Task, TaskRecord
from agent_reach_hosting.access import bearer_token
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.settings import Identity
from agent_reach_router.api import input_schemas, json_rpc
from agent_reach_router.api.arguments import unquoted
from agent_reach_router.api.hop_access import HOP
from agent_reach_router.api.mcp import asgi, elicitation, resources, tools
from agent_reach_router.api.mcp.hop_tools import HopTools
from agent_reach_router.api.mcp.task_calls import Context, Result, TaskCall
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tasks import visible_task
from agent_reach_router.api.tool_catalog import ANSWER, WAIT, Item, ToolCatalog, may_submit
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import IncomingCall

_SESSION_HEADER = "Mcp-Session-Id"
_TAKES_FORMS = ".forms"
_SESSION_ID = re.compile(f"[0-9a-f]{{28}}({re.escape(_TAKES_FORMS)})?")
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
            on_list_resources=_list_resources,
            on_list_resource_templates=_list_resource_templates,
            on_read_resource=self._read_resource,
            # No argument is mirrored in a header, so the SDK need not list all tools to find out.
            get_tool_input_schema=lambda name: None,
        )

    async def answer(self, exchange: Exchange) -> web.StreamResponse:
        try:
            message = await exchange.body(object)
        except InvalidRequest as refusal:
            return json_rpc.unreadable(refusal, {"code": refusal.code})
        response, body = asgi.Response(), codec.to_json(message)
        may_be_slow = False  # only then a stream, whose events some clients limit in size
        match message:
            case {"method": "tools/call"}:
                may_be_slow = True
            case {"method": "initialize", "params": {"capabilities": {"elicitation": offered}}}:
                suffix = _TAKES_FORMS if elicitation.takes_forms(offered) else ""
                response.headers[_SESSION_HEADER] = new_id() + suffix
            case {"method": "initialize"}:
                response.headers[_SESSION_HEADER] = new_id()
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                if hop := self._hop_of(exchange):
                    await hop.give_up()
                elif task_id := _task_id(exchange, request_id):
                    self._tasks.cancel_soon(task_id, exchange)
            case {"id": str(request_id), **rest} if "method" not in rest and may_submit(
                exchange.identity
            ):
                await elicitation.take_reply(request_id, rest.get("result"), self._tasks, exchange)
        transport = StreamableHTTPSessionManager(
            self._server,
            stateless=True,
            json_response=not may_be_slow,
            max_request_body_size=len(body),
        )
        async with transport.run():
            takes_forms = exchange.request.headers.get(_SESSION_HEADER, "").endswith(_TAKES_FORMS)
            state = {"exchange": exchange, "response": response, "takes_forms": takes_forms}
            await asgi.serve(transport.handle_request, exchange.request, body, response, state)
        return response

    async def _list_tools(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        exchange = _exchange(context)
        offered = await self._catalog.of(_user_of_tools(exchange))
        own = [tools.ANSWER_TOOL] if may_submit(exchange.identity) else []
        own.append(tools.WAIT_TOOL)
        after = (params and params.cursor) or ""
        names = list(islice((name for name in offered if name > after), _PAGE_SIZE + 1))
        page = [tools.tool(name, offered[name]) for name in names[:_PAGE_SIZE]]
        return types.ListToolsResult(
            tools=page if after else [*page, *own],
            next_cursor=page[-1].name if len(names) > len(page) else None,
        )

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> Result:
        exchange, arguments = _exchange(context), params.arguments or {}
        try:
            if params.name == WAIT:
                return await self._wait(context, params)
            if params.name == ANSWER and may_submit(exchange.identity):
                return await self._answer(context, params)
            item = await self._catalog.find(params.name)
            if item and item.is_for(_user_of_tools(exchange)):
                if item.kind == "target":
                    return await self._make_call(context, item, arguments)
                return await self._run_task(context, item, params)
            if item and item.kind == "target":
                await self._record_refusal(exchange, item, arguments)
        except AgentReachError as refusal:
            return tools.refusal_result(refusal)
        raise MCPError(
            types.INVALID_PARAMS, f"{exchange.identity.id} has no tool {params.name[:128]!r}"
        )

    async def _read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return await resources.read(params.uri, _exchange(context), self._tasks.engine.store.files)

    async def _run_task(
        self, context: Context, item: Item, params: types.CallToolRequestParams
    ) -> Result:
        if hop := self._hop_of(_exchange(context)):
            task = Task(**item.wanted, payload=_payload(context, item, params.arguments or {}))
            with anyio.CancelScope(shield=True):
                submitted = await hop.delegate(task)
            return await hop.task_result(submitted, item)
        call = TaskCall(context, self._tasks)
        if (record := await call.resume(params)) is None:
            task = Task(**item.wanted, payload=_payload(context, item, params.arguments or {}))
            with anyio.CancelScope(shield=True):  # a task that is committed must also be started
                submitted = await self._submit(context, task)
            record = submitted
        try:
            return await call.result(record, call.until_idle, item)
        except asyncio.CancelledError:
            if call.is_modern and not self._tasks.engine.stopping:
                self._tasks.cancel_soon(record.task_id, _exchange(context))
            raise

    async def _submit(self, context: Context, task: Task) -> TaskRecord:
        exchange, traceparent = _exchange(context), _traceparent(context)
        task_id = _task_id(exchange, context.request_id)
        # A client that uses a request's id twice means a second task, not the first again.
        if task_id and not await self._tasks.engine.store.find(task_id):
            task = replace(task, task_id=task_id)
        return (await self._tasks.submit(task, exchange, traceparent))[0]

    async def _make_call(
        self, context: Context, item: Item, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        """A call cannot be taken back, so a cancel ends only the wait for it."""
        exchange, params = _exchange(context), _payload(context, item, arguments)
        body = {"action": item.action, "params": params} if item.action else params
        asked = IncomingCall(exchange.identity, item.id, body, None, _traceparent(context))
        if hop := self._hop_of(exchange):
            with anyio.CancelScope(shield=True):
                call = await hop.call(asked)
            return await hop.call_result(call)
        with anyio.CancelScope(shield=True):
            call, _ = await self._gateway.reach(asked._replace(may_name=False), exchange.settings)
        return tools.call_result((await self._gateway.wait(call, ["running"], None)).record)

    async def _record_refusal(
        self, exchange: Exchange, item: Item, arguments: dict[str, Any]
    ) -> None:
        """As parameters, the arguments cannot name an action that the gateway would let through."""
        body = {"action": item.action, "params": arguments}
        if task := exchange.request.get(HOP):
            body["task_id"] = task.id
        asked = IncomingCall(exchange.identity, item.id, body, None, exchange.traceparent())
        with contextlib.suppress(AccessDenied):
            await self._gateway.reach(asked, exchange.settings)

    async def _answer(self, context: Context, params: types.CallToolRequestParams) -> Result:
        """It names the question, so a repeat cannot answer the next one."""
        exchange, call = _exchange(context), TaskCall(context, self._tasks)
        given = codec.convert(_own_arguments(context, params, tools.ANSWER_TOOL), tools.AnswerArgs)
        if (record := await call.resume(params)) is None:
            task = await visible_task(self._tasks.engine, exchange, given.id)
            try:
                with anyio.CancelScope(shield=True):
                    answered = await self._tasks.answer(task, given.hold_id, given.answer, exchange)
            except InvalidRequest as misfit:
                shown = await self._tasks.shown(task.record, exchange.identity)
                return tools.task_result(shown, None, Error(misfit.code, misfit.detail))
            except Conflict as conflict:
                detail = f"{conflict.detail}. {WAIT} says how the task stands"
                raise Conflict(conflict.code, detail) from None
            record = answered
        return await call.result(record, partial(self._until, AT_REST, given.wait_sec))

    async def _until(
        self, states: Collection[State], wait_sec: float, record: TaskRecord
    ) -> TaskRecord:
        return await self._tasks.engine.wait(record, states, wait_sec, fresh=False)

    async def _wait(self, context: Context, params: types.CallToolRequestParams) -> Result:
        exchange = _exchange(context)
        awaited = codec.convert(_own_arguments(context, params, tools.WAIT_TOOL), tools.WaitArgs)
        if hop := self._hop_of(exchange):
            return await hop.wait(awaited.id, awaited.wait_sec)
        with contextlib.suppress(NotFound):
            task_call = TaskCall(context, self._tasks)
            record = await task_call.resume(params)
            record = record or (await visible_task(self._tasks.engine, exchange, awaited.id)).record
            wait = partial(self._until, FINAL | {"awaiting_input"}, awaited.wait_sec)
            return await task_call.result(record, wait)
        with contextlib.suppress(NotFound):
            call = await self._gateway.store.load(awaited.id)
            if call.record.identity_id == exchange.identity.id:
                call = await self._gateway.wait(call, OPEN, awaited.wait_sec)
                return tools.call_result(call.record)
        raise NotFound("not_found", f"there is no task or call {awaited.id!r}")

    def _hop_of(self, exchange: Exchange) -> HopTools | None:
        request = exchange.request
        if (task := request.get(HOP)) is None:
            return None
        timeout = request.headers.get(TOOL_TIMEOUT_HEADER)
        return HopTools(self._tasks.engine, self._gateway, task, bearer_token(request), timeout)


async def _list_resources(context: Context, params: object) -> types.ListResourcesResult:
    return types.ListResourcesResult(resources=[])


async def _list_resource_templates(
    context: Context, params: object
) -> types.ListResourceTemplatesResult:
    return types.ListResourceTemplatesResult(resource_templates=[resources.TEMPLATE])


def _user_of_tools(exchange: Exchange) -> Identity:
    """A hop may delegate, though its agent may not submit."""
    identity = exchange.identity
    return replace(identity, roles=("caller",)) if HOP in exchange.request else identity


def _exchange(context: Context) -> Exchange:
    assert context.request is not None
    exchange: Exchange = context.request.state.exchange
    return exchange


def _payload(context: Context, item: Item, arguments: dict[str, Any]) -> Any:
    payload = input_schemas.payload_of(arguments, item.input_schema)
    return unquoted(payload, item.input_schema, _exchange(context).settings.limits.max_nesting)


def _own_arguments(context: Context, params: types.CallToolRequestParams, tool: types.Tool) -> Any:
    max_nesting = _exchange(context).settings.limits.max_nesting
    return unquoted(params.arguments or {}, tool.input_schema, max_nesting)


def _traceparent(context: Context) -> str:
    given = (context.meta or {}).get("traceparent")
    return tracing.continued(given) if isinstance(given, str) else _exchange(context).traceparent()


def _task_id(exchange: Exchange, request_id: object) -> str | None:
    session_id = exchange.request.headers.get(_SESSION_HEADER, "")
    if not _SESSION_ID.fullmatch(session_id):
        return None
    return f"{session_id}-{codec.digest([exchange.identity.id, request_id])[:12]}"
