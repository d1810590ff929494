"""Submitting, reading and steering tasks."""

import math
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Meta

from agent_reach.protocol import codec
from agent_reach.protocol.errors import invalid_field
from agent_reach.protocol.hops import Delegation
from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import (
    FINAL,
    HELD,
    Resolution,
    Retry,
    State,
    Task,
    TaskRecord,
    Verdict,
)
from agent_reach.server.access import AGENT, CALLER, OPERATOR, check_acts_as
from agent_reach.server.exchange import Exchange, Limit, Query, Wait
from agent_reach.server.hosting import Route
from agent_reach.server.settings import Settings
from agent_reach_router.journal import task_reads
from agent_reach_router.journal.task_reads import Position, TaskFilter
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.entry import Entry, Rule
from agent_reach_router.tasks.store import agent_label, no_such_task, tag_label

V = TypeVar("V", bound=Verdict)

_AT_REST = FINAL | HELD


class WaitQuery(Query):
    wait: Wait | None = None


class TaskQuery(Query):
    state: State | None = None
    agent_id: str | None = None
    tag: Annotated[list[str], Meta(max_length=64)] = []
    since: Annotated[datetime, Meta(tz=True)] | None = None
    parent_task_id: str | None = None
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
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        one = "/v1/tasks/{id}"
        return [
            Route("POST", "/v1/tasks", CALLER, self.submit),
            Route("GET", "/v1/tasks", CALLER, self.list_tasks),
            Route("GET", one, CALLER, self.read),
            Route("POST", f"{one}/subtasks", AGENT, self.delegate),
            Route("POST", f"{one}/retry", CALLER, self.retry),
            Route("POST", f"{one}/cancel", CALLER, self.cancel),
            Route("POST", f"{one}/pause", CALLER, self.pause),
            Route("POST", f"{one}/resume", CALLER, self.resume),
            Route(
                "POST", f"{one}/approve", OPERATOR, partial(self.decide, requests.approve, Verdict)
            ),
            Route("POST", f"{one}/deny", OPERATOR, partial(self.decide, requests.deny, Verdict)),
            Route(
                "POST",
                f"{one}/resolve",
                OPERATOR,
                partial(self.decide, requests.resolve, Resolution),
            ),
        ]

    async def submit(self, exchange: Exchange) -> web.Response:
        wait_sec = exchange.query(WaitQuery).wait
        task = await exchange.body(Task)
        entry = requests.new_task(
            task, exchange.identity.id, exchange.traceparent(), exchange.settings, time.time()
        )
        record, is_new = await self._engine.submit(entry)
        return _reply(exchange, await self._engine.wait(record, _AT_REST, wait_sec, fresh=is_new))

    async def delegate(self, exchange: Exchange) -> web.Response:
        wait_sec = exchange.query(WaitQuery).wait
        delegation = await exchange.body(Delegation)
        parent, now = await own_attempt(self._engine, exchange, delegation.hop_token), time.time()
        entry = requests.new_subtask(delegation.task, parent, exchange.settings, now)
        record, is_new = await self._engine.submit(entry)
        if is_new:
            event = parent.event("delegated", {"task_id": record.task_id}, now)
            await self._engine.store.add_notes(parent.record.task_id, [event])
            record = (await self._engine.store.load(record.task_id)).record
        return _reply(exchange, await self._engine.wait(record, FINAL, wait_sec, fresh=False))

    async def retry(self, exchange: Exchange) -> web.Response:
        wait_sec = exchange.query(WaitQuery).wait
        task_id = (await exchange.body(Retry)).task_id
        old = await visible_task(self._engine, exchange)
        entry = requests.new_retry(old, task_id, exchange.settings, time.time())
        record, is_new = await self._engine.submit(entry)
        return _reply(exchange, await self._engine.wait(record, _AT_REST, wait_sec, fresh=is_new))

    async def read(self, exchange: Exchange) -> web.Response:
        wait_sec = exchange.query(WaitQuery).wait or 0
        record = (await visible_task(self._engine, exchange)).record
        return exchange.reply(await self._engine.wait(record, FINAL, wait_sec, fresh=False))

    async def list_tasks(self, exchange: Exchange) -> web.Response:
        query, identity = exchange.query(TaskQuery), exchange.identity
        labels = [agent_label(query.agent_id)] if query.agent_id else []
        where = TaskFilter(
            identity_id=None if "operator" in identity.roles else identity.id,
            state=query.state,
            parent_task_id=query.parent_task_id,
            labels=labels + [tag_label(tag) for tag in query.tag],
            since=query.since.timestamp() if query.since else None,
            before=_position(query.cursor) if query.cursor else None,
        )
        records, last = await self._engine.store.journal.read(task_reads.page(where, query.limit))
        items = [codec.from_json(record, TaskRecord) for record in records]
        return exchange.reply(Page(items, last and f"{last.created_at!r}_{last.task_id}"))

    async def cancel(self, exchange: Exchange) -> web.Response:
        why = f"cancelled by {exchange.identity.id}"
        return await self._change(exchange, partial(requests.cancel, why))

    async def pause(self, exchange: Exchange) -> web.Response:
        return await self._change(exchange, partial(requests.pause, exchange.identity.id))

    async def resume(self, exchange: Exchange) -> web.Response:
        return await self._change(exchange, partial(requests.resume, exchange.identity.id))

    async def decide(
        self,
        rule: Callable[[V, str, Entry, Settings, float], None],
        kind: type[V],
        exchange: Exchange,
    ) -> web.Response:
        verdict = await exchange.body(kind)
        return await self._change(exchange, partial(rule, verdict, exchange.identity.id))

    async def _change(self, exchange: Exchange, rule: Rule) -> web.Response:
        entry = await visible_task(self._engine, exchange)
        return exchange.reply(await self._engine.change(entry, rule))


def _reply(exchange: Exchange, record: TaskRecord) -> web.Response:
    return exchange.reply(record, 200 if record.state in FINAL else 202)


def _position(cursor: str) -> Position:
    created_at, _, task_id = cursor.partition("_")
    try:
        if math.isfinite(float(created_at)):
            return Position(float(created_at), task_id)
    except ValueError:
        pass
    raise invalid_field("/cursor", "is not the `next` of an earlier page")
