"""A2A's methods over the journal. Each gives its results one by one, and None while it waits."""

import contextlib
import copy
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from datetime import UTC
from typing import Any

from a2a import types
from a2a.utils import errors
from a2a.utils.error_handlers import build_error_details
from aiohttp import web

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Conflict, InvalidRequest, Unavailable
from agent_reach.protocol.tasks import AT_REST, FINAL, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api import json_rpc
from agent_reach_router.api.a2a import card, files, messages, replies, sending, validation, views
from agent_reach_router.api.a2a.versions import Result, Rpc, id_of, version_of
from agent_reach_router.api.paging import cursor_of, position_of
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tasks import visible_task
from agent_reach_router.api.timeline import KEEPALIVE_SEC, STREAM_HEADERS
from agent_reach_router.api.tool_catalog import ToolCatalog
from agent_reach_router.journal import task_families
from agent_reach_router.tasks import masking

Results = AsyncGenerator[Result | None, None]

_DEFAULT_PAGE_SIZE = 50
_CONTENT_TYPE_NOT_SUPPORTED = -32005


class A2aServer:
    def __init__(self, tasks: Submissions, catalog: ToolCatalog) -> None:
        self._tasks = tasks
        self._catalog = catalog

    async def card(self, exchange: Exchange, *, is_signed_in: bool) -> web.Response:
        offered = await self._catalog.of(exchange.identity) if is_signed_in else {}
        with_old = version_of(exchange.request) != "1.0"
        return card.response(exchange.request, card.document(exchange, offered, with_old=with_old))

    async def answer(self, exchange: Exchange) -> web.StreamResponse:
        try:
            body = await exchange.body(object)
        except InvalidRequest as refusal:
            return _unreadable(refusal, exchange.request.headers.get("Content-Type"))
        rpc, reply = Rpc(id_of(body), "", {}), _Reply(exchange.request)
        with contextlib.suppress(ConnectionError):  # the task goes on without its client
            try:
                rpc = Rpc.of(body)
                # A client of 0.3 reads nothing but a stream, not even an error.
                reply.is_stream = rpc.is_streamed and rpc.is_old
                method, request = rpc.read(version_of(exchange.request))
                handler = _RpcHandler(self._tasks, self._catalog, exchange, rpc)
                async with contextlib.aclosing(_HANDLERS[method](handler, request)) as results:
                    async for result in results:
                        reply.is_stream = rpc.is_streamed
                        files.complete(result, card.own_url(exchange.request))
                        await reply.send(None if result is None else rpc.answer(result))
            except errors.A2AError as error:
                await reply.send(rpc.refusal(error))
            except AgentReachError as error:
                if error.status in (403, 429, 503) and not reply.response.prepared:
                    raise  # A2A leaves these to HTTP
                await reply.send(rpc.refusal(_in_a2a_terms(error)))
        return reply.response


class _Reply:
    """Clients give up on silence, so a wait sends comments in a stream, and spaces before JSON."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=STREAM_HEADERS)
        self.is_stream = False
        self._request = request

    async def send(self, message: bytes | None) -> None:
        if not self.response.prepared:
            if not self.is_stream:
                self.response.content_type = codec.JSON
            await self.response.prepare(self._request)
        if self.is_stream:
            await self.response.write(b"data: %b\n\n" % message if message else b":\n\n")
        else:
            await self.response.write(message or b" ")


@dataclass
class _RpcHandler:
    _tasks: Submissions
    _catalog: ToolCatalog
    _exchange: Exchange
    _rpc: Rpc

    async def send_message(self, request: types.SendMessageRequest) -> Results:
        _refuse_push(request)
        if request.message.task_id:
            (record, _, misfit), fresh = await self._reply(request), False
        else:
            (record, fresh), misfit = await self._submit(request), None
        while not request.configuration.return_immediately:
            record = await self._tasks.engine.wait(record, AT_REST, KEEPALIVE_SEC, fresh=fresh)
            if record.state in AT_REST or self._tasks.is_closing:
                break
            fresh = False
            yield None
        record, changed_at = await self._shown(record), await self._tasks.changed_at(record)
        yield types.StreamResponse(task=views.task(record, changed_at, misfit=misfit))

    async def stream_message(self, request: types.SendMessageRequest) -> Results:
        _refuse_push(request)
        if request.message.task_id:
            updates, seen = await self._caught_up(await self._load(request.message.task_id))
            record, has_moved_on, misfit = await self._reply(request)
            yield updates.as_answered(time.time())
        else:
            record, _ = await self._submit(request)
            updates, seen, has_moved_on, misfit = views.Updates(record), 0, False, None
            yield updates.as_submitted()
        if record.state in AT_REST and not has_moved_on:
            record, changed_at = await self._shown(record), await self._tasks.changed_at(record)
            for update in updates.at_rest(record, changed_at, misfit):
                yield update
            return
        async with contextlib.aclosing(self._follow(record.task_id, updates, seen)) as results:
            async for result in results:
                yield result

    async def subscribe(self, request: types.SubscribeToTaskRequest) -> Results:
        """On a task that is held, it waits for the decision and what follows."""
        updates, seen = await self._caught_up(await self._load_open(request.id))
        record = await self._load_open(request.id)  # so that it is no older than those events
        yield updates.as_it_stands(record, await self._tasks.changed_at(record))
        async with contextlib.aclosing(self._follow(record.task_id, updates, seen)) as results:
            async for result in results:
                yield result

    async def get_task(self, request: types.GetTaskRequest) -> Results:
        yield await self._task(await self._load(request.id))

    async def extended_card(self, request: types.GetExtendedAgentCardRequest) -> Results:
        if not self._exchange.settings.agents:
            raise errors.UnsupportedOperationError("with no identities, the public card has it all")
        offered = await self._catalog.of(self._exchange.identity)
        yield card.document(self._exchange, offered, with_old=self._rpc.is_old)

    async def cancel_task(self, request: types.CancelTaskRequest) -> Results:
        try:
            record = await self._tasks.cancel(request.id, self._exchange)
        except Conflict as conflict:
            raise errors.TaskNotCancelableError(conflict.detail) from None
        yield await self._task(await self._shown(record))

    async def list_tasks(self, request: types.ListTasksRequest) -> Results:
        identity = self._exchange.identity
        size = request.page_size or _DEFAULT_PAGE_SIZE
        states = [ours for ours, theirs in views.STATES.items() if theirs == request.status]
        if request.status and not states:
            yield types.ListTasksResponse(page_size=size)
            return
        family = task_families.Family(
            identity_id=None if "operator" in identity.roles else identity.id,
            states=states,
            id_ranges=messages.id_ranges(request.context_id) if request.context_id else (),
            changed_since=request.status_timestamp_after.ToDatetime(UTC).timestamp() or None,
        )
        listing = await self._tasks.page(family, position_of(request.page_token), size)
        settings, with_output = self._exchange.settings, request.include_artifacts
        yield types.ListTasksResponse(
            tasks=[
                views.task(masking.listed(row, settings), changed_at, with_output=with_output)
                for row, changed_at in listing.records
            ],
            next_page_token=cursor_of(listing.next),
            page_size=size,
            total_size=listing.total,
        )

    async def _reply(self, request: types.SendMessageRequest) -> replies.Replied:
        replied = await replies.deliver(request, self._rpc.params, self._tasks, self._exchange)
        return replied._replace(record=copy.copy(replied.record))

    async def _submit(self, request: types.SendMessageRequest) -> tuple[TaskRecord, bool]:
        task = messages.task_of(request, self._rpc.params, self._exchange)
        record, is_new = await sending.submit(
            task, request.message, self._tasks, self._catalog, self._exchange
        )
        return await self._shown(copy.copy(record)), is_new  # its driver goes on changing it

    async def _caught_up(self, record: TaskRecord) -> tuple[views.Updates, int]:
        """For a stream that starts now. Also gives the last event's `seq`."""
        updates, seen = views.Updates(record), 0
        async with contextlib.aclosing(self._tasks.history(record.task_id)) as pages:
            async for events in pages:
                updates.catch_up(events)
                seen = events[-1].seq if events else seen
        return updates, seen

    async def _follow(self, task_id: str, updates: views.Updates, seen: int) -> Results:
        async with contextlib.aclosing(self._tasks.follow(task_id, seen)) as steps:
            async for step in steps:
                if isinstance(step, list):
                    batch = [update for event in step for update in updates.of_event(event)]
                elif step.state in AT_REST:
                    changed_at = await self._tasks.changed_at(step)
                    batch = list(updates.at_rest(await self._shown(step), changed_at))
                else:
                    detail = "the router is stopping; subscribe to the task again"
                    raise Unavailable("stopping", detail)
                for update in batch:
                    yield update
                if not batch:
                    yield None

    async def _task(self, record: TaskRecord) -> types.Task:
        return views.task(record, await self._tasks.changed_at(record))

    async def _load_open(self, task_id: str) -> TaskRecord:
        record = await self._load(task_id)
        if record.state in FINAL:
            raise errors.UnsupportedOperationError("the task has ended; get it instead")
        return record

    async def _load(self, task_id: str) -> TaskRecord:
        task = await visible_task(self._tasks.engine, self._exchange, task_id)
        return await self._shown(task.record)

    async def _shown(self, record: TaskRecord) -> TaskRecord:
        return await self._tasks.shown(record, self._exchange.identity)


_HANDLERS: dict[str, Callable[[_RpcHandler, Any], Results]] = {
    "SendMessage": _RpcHandler.send_message,
    "SendStreamingMessage": _RpcHandler.stream_message,
    "SubscribeToTask": _RpcHandler.subscribe,
    "GetTask": _RpcHandler.get_task,
    "CancelTask": _RpcHandler.cancel_task,
    "ListTasks": _RpcHandler.list_tasks,
    "GetExtendedAgentCard": _RpcHandler.extended_card,
}


def _refuse_push(request: types.SendMessageRequest) -> None:
    if request.configuration.HasField("task_push_notification_config"):
        raise errors.PushNotificationNotSupportedError


def _unreadable(refusal: InvalidRequest, media_type: str | None) -> web.Response:
    """A body that is JSON is read whatever its type, so that `curl -d` works."""
    about = {"code": refusal.code}
    if refusal.code == "malformed_body" and media_type and not validation.is_json(media_type):
        details = build_error_details(errors.ContentTypeNotSupportedError(data=about))
        return json_rpc.unreadable(refusal, details, _CONTENT_TYPE_NOT_SUPPORTED)
    return json_rpc.unreadable(refusal, build_error_details(errors.InvalidRequestError(data=about)))


def _in_a2a_terms(error: AgentReachError) -> errors.A2AError:
    if error.code == "unknown_task":
        return errors.TaskNotFoundError(error.detail)
    is_callers_fault = error.status < 500 and not isinstance(error, Unavailable)
    kind = errors.InvalidParamsError if is_callers_fault else errors.InternalError
    return kind(error.detail, {"code": error.code})
