"""Submitting, reading and steering tasks."""

import time
from datetime import datetime
from functools import partial
from typing import Annotated

from msgspec import Meta

from agent_reach.protocol import codec
from agent_reach.protocol.hops import Delegation
from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import (
    AT_REST,
    FINAL,
    Resolution,
    Retry,
    State,
    Task,
    TaskRecord,
    Verdict,
)
from agent_reach.server.access import AGENT, CALLER, OPERATOR, check_acts_as
from agent_reach.server.exchange import Exchange, Limit, Query
from agent_reach.server.routes import Reply, Route
from agent_reach_router.api.paging import WaitQuery, cursor_of, position_of
from agent_reach_router.flows import decisions as runs
from agent_reach_router.gateway import decisions
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal import task_reads
from agent_reach_router.journal.task_reads import TaskFilter
from agent_reach_router.tasks import hops, requests
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.entry import Entry, Rule
from agent_reach_router.tasks.store import agent_label, no_such_task, schedule_label, tag_label

_WIND_UP_SEC = 5


class TaskQuery(Query):
    state: State | None = None
    agent_id: str | None = None
    tag: Annotated[list[str], Meta(max_length=64)] = []
    since: Annotated[datetime, Meta(tz=True)] | None = None
    parent_task_id: str | None = None
    schedule_id: str | None = None
    limit: Limit = 50
    cursor: str | None = None


async def visible_task(engine: Engine, exchange: Exchange) -> Entry:
    """The task in the path. To a caller, someone else's task does not exist."""
    entry, identity = await engine.store.load(exchange.path("id")), exchange.identity
    if "operator" not in identity.roles and entry.record.identity_id != identity.id:
        raise no_such_task(exchange.path("id"))
    return entry


async def own_attempt(engine: Engine, exchange: Exchange, hop_token: str) -> Entry:
    """The task in the path, if the sender is the agent that has its present attempt."""
    entry = await engine.attempt_in_flight(exchange.path("id"), hop_token)
    check_acts_as(exchange.identity, entry.record.attempts[-1].agent_id)
    return entry


class TaskApi:
    def __init__(self, engine: Engine, gateway: Gateway) -> None:
        self._engine = engine
        self._gateway = gateway

    def routes(self) -> list[Route]:
        one, waits = "/v1/tasks/{id}", (200, 202)
        return [
            Route("POST", "/v1/tasks", CALLER, self.submit, "Submit a task, and wait", waits),
            Route("GET", "/v1/tasks", CALLER, self.list_tasks, "List tasks, newest first"),
            Route("GET", one, CALLER, self.read, "Read a task, or wait for its end"),
            Route("POST", f"{one}/subtasks", AGENT, self.delegate, "Run a sub-task", waits),
            Route("POST", f"{one}/retry", CALLER, self.retry, "Retry from the failed hop", waits),
            Route("POST", f"{one}/cancel", CALLER, self.cancel, "Cancel a task"),
            Route("POST", f"{one}/pause", CALLER, self.pause, "Pause before the next hop"),
            Route("POST", f"{one}/resume", CALLER, self.resume, "Resume a paused task"),
            Route("POST", f"{one}/approve", OPERATOR, partial(self.decide, True), "Approve a hold"),
            Route("POST", f"{one}/deny", OPERATOR, partial(self.decide, False), "Deny a hold"),
            Route("POST", f"{one}/resolve", OPERATOR, self.resolve, "Answer, route again or fail"),
        ]

    async def submit(self, exchange: Exchange, query: WaitQuery, body: Task) -> Reply[TaskRecord]:
        requests.check_id(body.task_id)
        entry = requests.new_task(
            body, exchange.identity.id, exchange.traceparent(), exchange.settings, time.time()
        )
        return await self._run(entry, query.wait)

    async def delegate(
        self, exchange: Exchange, query: WaitQuery, body: Delegation
    ) -> Reply[TaskRecord]:
        parent, now = await own_attempt(self._engine, exchange, body.hop_token), time.time()
        entry = requests.new_subtask(body, parent, exchange.settings, now)
        record, is_new = await self._engine.submit(entry)
        if is_new:
            event = parent.event("delegated", {"task_id": record.task_id}, now)
            await self._engine.store.add_notes(parent.record.task_id, [event])
            record = (await self._engine.store.load(record.task_id)).record
        elif record.state not in FINAL:
            await self._engine.remind(parent.record.task_id)
        return reply_with(await self._engine.wait(record, FINAL, query.wait, fresh=False))

    async def retry(self, exchange: Exchange, query: WaitQuery, body: Retry) -> Reply[TaskRecord]:
        old = await visible_task(self._engine, exchange)
        new_retry = runs.new_retry if old.progress.flow else requests.new_retry
        entry = new_retry(old, body.task_id, exchange.settings, time.time())
        record, is_new = await self._engine.submit(entry)
        if old.progress.flow:
            runs.check_repeat(record, body.task_id)
        return reply_with(await self._engine.wait(record, AT_REST, query.wait, fresh=is_new))

    async def read(self, exchange: Exchange, query: WaitQuery) -> TaskRecord:
        record = (await visible_task(self._engine, exchange)).record
        return await self._engine.wait(record, FINAL, query.wait or 0, fresh=False)

    async def list_tasks(self, exchange: Exchange, query: TaskQuery) -> Page[TaskRecord]:
        identity = exchange.identity
        labels = [agent_label(query.agent_id)] if query.agent_id else []
        labels += [schedule_label(query.schedule_id)] if query.schedule_id else []
        where = TaskFilter(
            identity_id=None if "operator" in identity.roles else identity.id,
            state=query.state,
            parent_task_id=query.parent_task_id,
            labels=labels + [tag_label(tag) for tag in query.tag],
            since=query.since.timestamp() if query.since else None,
            before=position_of(query.cursor),
        )
        records, last = await self._engine.store.journal.read(task_reads.page(where, query.limit))
        return Page([codec.from_json(record, TaskRecord) for record in records], cursor_of(last))

    async def cancel(self, exchange: Exchange) -> TaskRecord:
        why = f"cancelled by {exchange.identity.id}"
        return await self._wound_up(await self._change(exchange, partial(requests.cancel, why)))

    async def pause(self, exchange: Exchange) -> TaskRecord:
        return await self._change(exchange, partial(requests.pause, exchange.identity.id))

    async def resume(self, exchange: Exchange) -> TaskRecord:
        return await self._change(exchange, partial(requests.resume, exchange.identity.id))

    async def decide(self, approved: bool, exchange: Exchange, body: Verdict) -> TaskRecord:
        """Where a call holds the task, the decision is that call's, and the handler hears it."""
        entry, by = await visible_task(self._engine, exchange), exchange.identity.id
        if entry.is_held_by_call and entry.record.hold:
            on_call = decisions.approve if approved else decisions.deny
            call_id = entry.record.hold.pending["call_id"]
            await self._gateway.change(call_id, partial(on_call, body, by))
            record = await self._change(exchange, partial(hops.carry_on, body.hold_id))
        else:
            approve = runs.approve if entry.progress.flow else requests.approve
            rule = partial(approve if approved else requests.deny, body, by)
            record = await self._engine.change(entry, rule)
        return record if approved else await self._wound_up(record)

    async def resolve(self, exchange: Exchange, body: Resolution) -> TaskRecord:
        entry = await visible_task(self._engine, exchange)
        resolve = runs.resolve if entry.progress.flow else requests.resolve
        return await self._engine.change(entry, partial(resolve, body, exchange.identity.id))

    async def _wound_up(self, record: TaskRecord) -> TaskRecord:
        """A flow is undone before it ends, which is usually quick enough to wait for."""
        wait_sec = _WIND_UP_SEC if record.steps else 0
        return await self._engine.wait(record, FINAL | {"needs_human"}, wait_sec, fresh=False)

    async def _run(self, entry: Entry, wait_sec: float | None) -> Reply[TaskRecord]:
        record, is_new = await self._engine.submit(entry)
        return reply_with(await self._engine.wait(record, AT_REST, wait_sec, fresh=is_new))

    async def _change(self, exchange: Exchange, rule: Rule) -> TaskRecord:
        return await self._engine.change(await visible_task(self._engine, exchange), rule)


def reply_with(record: TaskRecord) -> Reply[TaskRecord]:
    return Reply(record, 200 if record.state in FINAL else 202)
