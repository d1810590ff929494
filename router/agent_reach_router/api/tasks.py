"""Submitting, reading and steering tasks."""

import contextlib
import time
from functools import partial

from msgspec import UNSET

from agent_reach.protocol.calls import CallResolution
from agent_reach.protocol.errors import Conflict, Unavailable, invalid_field
from agent_reach.protocol.hops import Delegation
from agent_reach.protocol.tasks import (
    AT_REST,
    FINAL,
    Denial,
    Resolution,
    Retry,
    Task,
    TaskRecord,
    Verdict,
)
from agent_reach_hosting.access import AGENT, CALLER, OPERATOR, check_acts_as
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.omissions import Omissions
from agent_reach_hosting.routes import Reply, Route
from agent_reach_hosting.settings import Settings
from agent_reach_router.api.paging import WaitQuery
from agent_reach_router.api.retrying import start_retry
from agent_reach_router.api.search import SearchApi
from agent_reach_router.api.task_listing import may_read
from agent_reach_router.durable.store import AlreadyExists
from agent_reach_router.flows import decisions as runs
from agent_reach_router.gateway import decisions as call_decisions
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.operations import table as operations
from agent_reach_router.operations.operation import Operation
from agent_reach_router.tasks import decisions, files, requests
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask, TaskRule
from agent_reach_router.tasks.subtasks import Subtasks

_WIND_UP_SEC = 5


async def visible_task(
    engine: Engine, exchange: Exchange, task_id: str | None = None
) -> StoredTask:
    """By default, the task in the path. To a caller, someone else's task does not exist."""
    task = await engine.store.load(exchange.path("id") if task_id is None else task_id)
    if not may_read(exchange.identity, task.record):
        raise engine.store.not_found(task.id)
    return task


async def own_attempt(engine: Engine, exchange: Exchange, hop_token: str) -> StoredTask:
    """The task in the path, if the sender is the agent that has its present attempt."""
    task = await engine.with_attempt(exchange.path("id"), hop_token)
    check_acts_as(exchange.identity, task.record.attempts[-1].agent_id)
    return task


async def held_operation(engine: Engine, task: StoredTask, hold_id: str) -> Operation:
    """A hold can be decided at any task of its tree, since it is among the root's `holds`."""
    found = await engine.store.journal.read(operations.with_hold(hold_id))
    for each in sorted(found, key=lambda each: each.task_id != task.id):
        if task.id == each.task_id or task.record.root_task_id == each.root_task_id:
            return each
    raise decisions.hold_over()


class TaskApi:
    def __init__(self, engine: Engine, gateway: Gateway, omissions: Omissions) -> None:
        self._engine = engine
        self._omissions = omissions
        self._gateway = gateway
        self._subtasks = Subtasks(engine, gateway.review_holds)

    def routes(self) -> list[Route]:
        one, waits = "/v1/tasks/{id}", (200, 202)
        return [
            Route("POST", "/v1/tasks", CALLER, self.submit, "Submit a task, and wait", waits),
            *SearchApi(self._engine.store).routes(),
            Route("GET", one, CALLER, self.read, "Read a task, or wait for its end"),
            Route("POST", f"{one}/subtasks", AGENT, self.delegate, "Run a sub-task", waits),
            Route("POST", f"{one}/retry", CALLER, self.retry, "Retry from the failed hop", waits),
            Route("POST", f"{one}/cancel", CALLER, self.cancel, "Cancel a task"),
            Route("POST", f"{one}/pause", CALLER, self.pause, "Pause before the next hop"),
            Route("POST", f"{one}/resume", CALLER, self.resume, "Resume a paused task"),
            Route("POST", f"{one}/approve", OPERATOR, self.approve, "Approve a hold"),
            Route("POST", f"{one}/deny", OPERATOR, self.deny, "Deny a hold"),
            Route("POST", f"{one}/resolve", OPERATOR, self.resolve, "Answer, route again or fail"),
        ]

    async def submit(self, exchange: Exchange, query: WaitQuery, body: Task) -> Reply[TaskRecord]:
        requests.check_id(body.task_id)
        task = requests.new_task(
            body, exchange.identity.id, exchange.traceparent(), exchange.settings, time.time()
        )
        record, is_new = await self._engine.submit(task)
        return await self._result(exchange, record, query.wait, fresh=is_new)

    async def delegate(
        self, exchange: Exchange, query: WaitQuery, body: Delegation
    ) -> Reply[TaskRecord]:
        parent = await own_attempt(self._engine, exchange, body.hop_token)
        if self._omissions.has_just_lost("flow", body.task.flow, time.time()):
            detail = f"server.yaml has just lost the flow {body.task.flow}"
            raise Unavailable("settings_incomplete", detail)
        record = await self._subtasks.delegate(parent, body, query.wait)
        return reply_with(await self._engine.store.shown(record, with_result=True))

    async def retry(self, exchange: Exchange, query: WaitQuery, body: Retry) -> Reply[TaskRecord]:
        requests.check_id(body.task_id)
        while True:
            old = await visible_task(self._engine, exchange)
            with contextlib.suppress(AlreadyExists):  # another retry was quicker
                record, is_new = await start_retry(
                    self._engine, old, body, exchange.identity, exchange.actor
                )
                return await self._result(exchange, record, query.wait, fresh=is_new)

    async def read(self, exchange: Exchange, query: WaitQuery) -> TaskRecord:
        record = (await visible_task(self._engine, exchange)).record
        record = await self._engine.wait(record, FINAL, query.wait or 0, fresh=False)
        awaits = query.wait is not None and record.identity_id == exchange.identity.id
        return await self._engine.store.shown(record, with_result=awaits)

    async def cancel(self, exchange: Exchange) -> TaskRecord:
        rule = partial(decisions.cancel_as, exchange.actor)
        return await self._wound_up(await self._change(exchange, rule))

    async def pause(self, exchange: Exchange) -> TaskRecord:
        return await self._change(exchange, partial(decisions.pause, exchange.actor))

    async def resume(self, exchange: Exchange) -> TaskRecord:
        return await self._change(exchange, partial(decisions.resume, exchange.actor))

    async def approve(self, exchange: Exchange, body: Verdict) -> TaskRecord:
        held, by = await self._held(exchange, body), exchange.actor
        if held.kind == "call":
            await self._gateway.approve(held.ref, body, by)
            return await self._decide(exchange, held, decisions.touch)
        return await self._decide(exchange, held, partial(decisions.approve, body, by))

    async def deny(self, exchange: Exchange, body: Denial) -> TaskRecord:
        held, by = await self._held(exchange, body), exchange.actor
        rule: TaskRule = partial(decisions.deny, body, by)
        if held.kind == "call":  # then the decision is that call's, and the handler hears it
            await self._gateway.change(held.ref, partial(call_decisions.deny, body, by))
            rule = decisions.touch
        return await self._wound_up(await self._decide(exchange, held, rule))

    async def resolve(self, exchange: Exchange, body: Resolution) -> TaskRecord:
        held, by = await self._held(exchange, body), exchange.actor
        task = await visible_task(self._engine, exchange)
        await files.admit_from(exchange.identity, body, self._engine.store, task)
        call = await self._gateway.store.find(
            held.hold.pending.get("call_id") if held.hold else None
        )
        if call and (finding := _finding_in(body, call)):
            await runs.check_result(call, finding, self._engine.store)
            await self._gateway.resolve(call.id, finding, by)
            return await self._decide(exchange, held, partial(decisions.call_settled, body, by))
        if held.kind == "call":
            raise Conflict("wrong_state", "this call is waiting for approval; approve or deny it")
        await self._engine.check_tags(None if call else body.tags)

        def resolve(task: StoredTask, settings: Settings, now: float) -> None:
            self._engine.driver_of(task).resolve(body, by, task, settings, now)

        return await self._decide(exchange, held, resolve)

    async def _held(self, exchange: Exchange, verdict: Verdict) -> Operation:
        task = await visible_task(self._engine, exchange)
        if (held := await held_operation(self._engine, task, verdict.hold_id)).kind == "input":
            raise Conflict("wrong_state", "this hold is a question; answer it, or cancel the task")
        return held

    async def _decide(self, exchange: Exchange, held: Operation, rule: TaskRule) -> TaskRecord:
        store = self._engine.store
        task = await self._engine.change(await store.load(held.task_id), rule)
        if task.id != exchange.path("id"):
            task = await store.load(exchange.path("id"))
        return await store.shown(task.record)

    async def _wound_up(self, record: TaskRecord) -> TaskRecord:
        """A flow is undone before it ends, which is usually quick enough to wait for."""
        wait_sec = _WIND_UP_SEC if record.steps else 0
        record = await self._engine.wait(record, FINAL | {"needs_human"}, wait_sec, fresh=False)
        return await self._engine.store.shown(record)

    async def _result(
        self, exchange: Exchange, record: TaskRecord, wait_sec: float | None, *, fresh: bool
    ) -> Reply[TaskRecord]:
        record = await self._engine.wait(record, AT_REST, wait_sec, fresh=fresh)
        if fresh and wait_sec == 0 and not record.hold and not record.steps:  # nothing is below it
            return reply_with(record)
        is_own = record.identity_id == exchange.identity.id
        return reply_with(await self._engine.store.shown(record, with_result=is_own))

    async def _change(self, exchange: Exchange, rule: TaskRule) -> TaskRecord:
        task = await self._engine.change(await visible_task(self._engine, exchange), rule)
        return await self._engine.store.shown(task.record)


def _finding_in(body: Resolution, call: StoredCall) -> CallResolution | None:
    """What the answer says of the call that the hold is about, if that settles the call."""
    if body.applied is not None or body.same_as:
        if body.output is not UNSET or body.tags or body.error is not None:
            raise invalid_field("", "give applied or same_as without output, tags or error")
        hold_id = body.hold_id if body.same_as else None
        return CallResolution(body.note, body.applied, body.result, body.same_as, hold_id)
    decisions.check_resolution(body)
    is_arrival = body.output is not UNSET and call.is_in_doubt
    return CallResolution(body.note, True, body.output) if is_arrival else None


def reply_with(record: TaskRecord) -> Reply[TaskRecord]:
    return Reply(record, 200 if record.state in FINAL else 202)
