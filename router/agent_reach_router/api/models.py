"""`/models`, which stock clients take for the provider."""

import asyncio
import contextlib
import math

from aiohttp import web

from agent_reach.net.http import TooLarge, read_bounded
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, InvalidRequest
from agent_reach_hosting import header_templates
from agent_reach_hosting.access import bearer_token
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.header_templates import Facts
from agent_reach_hosting.routes import Route, Signature
from agent_reach_hosting.settings import Identity
from agent_reach_hosting.settings.targets import Target
from agent_reach_router import metrics
from agent_reach_router.api import hop_access
from agent_reach_router.gateway import access
from agent_reach_router.models import apis
from agent_reach_router.models.apis import ModelRequest
from agent_reach_router.models.relay import Answer, Relay, Sender
from agent_reach_router.tasks.store import TaskStore

_LASTING = "redirected", "reply_too_large", "switched_off"
_AT_ONCE = contextlib.nullcontext()


class _Client:
    def __init__(self, request: web.Request, patience_sec: float) -> None:
        self.stream: web.StreamResponse | None = None
        self._request = request
        self._patience_sec = patience_sec

    @property
    def has_left(self) -> bool:
        return self._request.transport is None or self._request.transport.is_closing()

    async def begin_stream(self, status: int, headers: dict[str, str]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self.stream = web.StreamResponse(status=status, headers=headers | unbuffered)
        with contextlib.suppress(ConnectionError):
            await self.stream.prepare(self._request)

    async def write(self, data: bytes) -> None:
        """One that has stopped reading is hung up on, so that the reply can be read to its end."""
        if self.stream is None or (transport := self._request.transport) is None:
            return
        is_behind = len(data) + transport.get_write_buffer_size() > 16_384
        try:
            async with asyncio.timeout(self._patience_sec) if is_behind else _AT_ONCE:
                await self.stream.write(data)
        except (ConnectionError, TimeoutError):
            transport.abort()


class ModelApi:
    def __init__(self, relay: Relay, tasks: TaskStore) -> None:
        self._relay = relay
        self._tasks = tasks
        self._hops = hop_access.RecentHops()

    def routes(self) -> list[Route]:
        post = Route(
            "POST",
            "/models/{target_id}/{path:.*}",
            "public",  # its key may be a hop's token, and its refusals have the provider's shape
            self.relay,
            "Ask a model, in its provider's protocol",
            other_media=("text/event-stream",),
            shown=Signature(None, dict, dict),
        )
        get = post._replace(method="GET", summary="List models", shown=Signature(None, None, dict))
        return [post, get]

    async def relay(self, exchange: Exchange) -> web.StreamResponse:
        client = _Client(exchange.request, exchange.settings.limits.client_timeout_sec)
        try:
            answer = await self._send(exchange, client)
        except AgentReachError as error:
            self._hops.take(_key_of(exchange.request))  # its attempt may be over
            metrics.ALL.problems[error.code, str(error.status)].inc()
            answer = _refusal(error, is_mid_stream=client.stream is not None)
        if client.stream is None:
            return web.Response(status=answer.status, headers=answer.headers, body=answer.body)
        await client.write(answer.body)
        return client.stream

    async def _send(self, exchange: Exchange, client: _Client) -> Answer:
        request, settings = exchange.request, exchange.settings
        recent = self._hops if request.method == "POST" else None  # a GET commits nothing
        identity = await hop_access.admit(self._tasks, request, _key_of(request), recent)
        target = access.permit(identity, exchange.path("target_id"), None, settings)
        is_retrying = request.headers.get("x-stainless-retry-count", "0") != "0"
        task, traceparent = request.get(hop_access.HOP), request.headers.get("traceparent")
        sender = Sender(identity, task, traceparent, is_retrying)
        # A variable would hold the prompt for as long as the reply takes.
        return await self._relay.send(
            sender, target, await _read(exchange, identity, target), client
        )


async def _read(exchange: Exchange, identity: Identity, target: Target) -> ModelRequest:
    request, nesting = exchange.request, exchange.settings.limits.max_nesting
    endpoint = apis.endpoint_at(target, request.method, exchange.path("path"))
    try:
        if (request.content_length or 0) > target.max_request_bytes:
            raise TooLarge
        data = await read_bounded(request.content, target.max_request_bytes)
    except TooLarge:
        raise apis.too_large(target) from None
    except (web.RequestPayloadError, ConnectionError):
        raise InvalidRequest("malformed_body", "the body cannot be read", status=400) from None
    asked = apis.read(target, endpoint, request.query, request.headers, data, nesting)
    if templates := target.header_templates:
        asked.headers.update(header_templates.filled(templates, _facts(identity, request)))
    return asked


def _key_of(request: web.Request) -> str:
    return request.headers.get("x-api-key", "").strip() or bearer_token(request)


def _facts(identity: Identity, request: web.Request) -> Facts:
    if (task := request.get(hop_access.HOP)) is None:
        return Facts(None, None, identity.id, None, None)
    asked, root_task_id = task.record.request, task.record.root_task_id
    return Facts(asked.on_behalf_of, asked.session_id, identity.id, task.id, root_task_id)


def _refusal(error: AgentReachError, *, is_mid_stream: bool) -> Answer:
    body, headers = apis.error_body(error), {"Content-Type": codec.JSON}
    if is_mid_stream:  # the stock clients raise on this
        return Answer(200, {}, b"event: error\ndata: %b\n\n" % body)
    if error.status in (429, 503):
        headers["Retry-After"] = str(math.ceil(error.retry_after_sec or 1))
    if (error.status < 500 and error.status != 429) or error.code in _LASTING:
        headers["x-should-retry"] = "false"
    return Answer(400 if error.status == 422 else error.status, headers, body)
