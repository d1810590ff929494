"""Tools as a hop's token uses them: each is a call or a sub-task of that hop.

A framework's tool loop cannot be suspended, so what is held is answered as pending at once. The
task then outlasts it, and to the model's further calls it is outstanding. So is what the client may
have given up on, since some clients neither cancel nor hang up when they do.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

import anyio
from mcp import types

from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN, CallRequest
from agent_reach.protocol.errors import AgentReachError, NotFound, Unavailable, invalid_field
from agent_reach.protocol.hops import TOOL_TIMEOUT_HEADER, Delegation
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import AT_REST, FINAL, Task, TaskRecord
from agent_reach_router.api.mcp import tools
from agent_reach_router.api.tool_catalog import Item
from agent_reach_router.gateway import access, incoming, rules
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import IncomingCall
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal.script import Script
from agent_reach_router.operations import reads, side_effects, tool_uses
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.tasks.subtasks import Subtasks

_LOOK_SEC = 1  # for a hold further down, of which a sub-task's watchers hear nothing
_SIDE_BY_SIDE_SEC = 1  # the tools that one reply asks for all begin within this
_SHORTEST_STOCK_TIMEOUT_SEC = 5  # the OpenAI Agents SDK's
_SAFE_SHARE = 0.8  # of a client's timeout, which began before ours

T = TypeVar("T")


class HopTools:
    def __init__(
        self,
        engine: Engine,
        gateway: Gateway,
        task: StoredTask,
        hop_token: str,
        timeout: str | None,
    ) -> None:
        """`timeout` is the client's, if it has stated one."""
        self._engine, self._store, self._gateway = engine, engine.store, gateway
        self._task, self._hop_token = task, hop_token
        self._level = task.level_of(task.record.attempts[-1])
        patience_sec = _SAFE_SHARE * _seconds(timeout)
        self._answer_by = time.monotonic() + patience_sec
        self._unread_after_sec = patience_sec if timeout else _SIDE_BY_SIDE_SEC

    async def call(self, asked: IncomingCall) -> StoredCall:
        """The arguments are the model's, so they do not say which hop the call is of."""
        request = CallRequest(task_id=self._task.id, hop_token=self._hop_token)
        within = await incoming.context_of(self._store, request, asked.identity, time.time())
        body = {key: each for key, each in asked.body.items() if key != "hop_token"}
        if self._is_read(asked):
            body["request_id"] = await self._name_of_read(asked)
        asked = asked._replace(body=body | {"task_id": self._task.id})
        return (await self._gateway.reach(asked, self._store.config.current, within))[0]

    async def call_result(self, call: StoredCall) -> types.CallToolResult:
        async def ended() -> tuple[StoredCall, bool]:
            it = await self._gateway.wait(call, ["running"], None)
            return it, it.record.state not in OPEN and not it.is_in_doubt

        is_harmless = not call.delivery.is_write and call.record.state != "awaiting_approval"
        call = (await ended())[0] if is_harmless else await self._use(call.id, ended)
        return tools.call_result(call.record)

    async def delegate(self, task: Task) -> TaskRecord:
        asked = Delegation(self._hop_token, task, await self._key_for(task))
        subtasks = Subtasks(self._engine, self._gateway.review_holds)
        return await subtasks.delegate(self._task, asked, 0)

    async def task_result(self, record: TaskRecord, item: Item) -> types.CallToolResult:
        async def ended() -> tuple[types.CallToolResult, bool]:
            latest = record
            while True:
                latest = await self._engine.wait(latest, AT_REST, _LOOK_SEC, fresh=False)
                shown = await self._store.shown(latest, with_result=True)
                if shown.state in FINAL:
                    return tools.task_result(shown, item), True
                if shown.holds or self._store.watchers.closing:
                    return tools.pending_result(shown), False
                await self._engine.with_attempt(self._task.id, self._hop_token)

        return await self._use(record.task_id, ended)

    async def give_up(self) -> None:
        await self._commit(tool_uses.give_up_all(self._task.id))

    async def wait(self, its_id: str, wait_sec: float) -> types.CallToolResult:
        """Only for what this hop has begun."""
        below, call = await self._store.find(its_id), await self._gateway.store.find(its_id)
        if below and below.levels and below.levels[-1].scope == self._level.scope:
            record = await self._engine.wait(below.record, FINAL, wait_sec, fresh=False)
            shown = await self._store.shown(record, with_result=True)
            return tools.task_result(shown) if shown.finished_at else tools.pending_result(shown)
        if call and await self._is_asked_for(call):
            call = await self._gateway.wait(call, OPEN, wait_sec)
            return tools.call_result((await self._gateway.original_of(call)).record)
        raise NotFound("not_found", f"this hop has no sub-task or call {its_id!r}")

    def _is_read(self, asked: IncomingCall) -> bool:
        try:
            target = access.enabled_target(asked.target_id, self._store.config.current)
            return rules.plan(target, asked.body, checks_schema=False).is_read
        except AgentReachError:  # the gateway refuses it, and puts that on record
            return False

    async def _name_of_read(self, asked: IncomingCall) -> str:
        task = self._task
        key = reads.prefix_of(
            codec.digest([asked.target_id, asked.body, task.execution.steps_since])
        )
        new = task.operation("read", key, self._level, state="completed", ref=f"read-{new_id()}")
        return await self._store.journal.transact(reads.name(new), task.subjects)

    async def _is_asked_for(self, call: StoredCall) -> bool:
        script = side_effects.last_asked_by(self._level.scope, call.id)
        return await self._store.journal.read(script) is not None

    async def _key_for(self, task: Task) -> str:
        """The same arguments again are a new sub-task, once the model has the first result."""
        content = codec.digest(task)
        for number in count(1):
            key = f"tool-{content}-{number}"
            script = operations.find(self._level.scope, self._task.child_scope(key))
            known = await self._store.journal.read(script)
            if not known or known.attempt != self._level.attempt:
                break
            if known.state == "pending" or known.is_promised:
                break
        return key

    async def _use(self, ref: str, ended: Callable[[], Awaitable[tuple[T, bool]]]) -> T:
        """`ended` gives the answer, and says whether that is the outcome."""
        task_id, is_read = self._task.id, False
        await self._commit(tool_uses.begin(task_id, ref, self._store.router_id))
        self._store.wake(task_id)
        timer = asyncio.create_task(self._mark_unread_soon(ref))
        try:
            answer, is_outcome = await ended()
            is_read = is_outcome and time.monotonic() < self._answer_by
            return answer
        finally:
            timer.cancel()
            if is_read:
                await self._commit(tool_uses.mark_read(task_id, ref, self._task.repeat_scope))
            else:
                await self._commit(tool_uses.mark_unread(task_id, ref))

    async def _mark_unread_soon(self, ref: str) -> None:
        await asyncio.sleep(self._unread_after_sec)
        await self._commit(tool_uses.mark_unread(self._task.id, ref))

    async def _commit(self, script: Script[None]) -> None:
        """A refusal now would tell the model that the tool has failed."""
        with anyio.CancelScope(shield=True), contextlib.suppress(Unavailable):
            await self._store.journal.transact(script, self._task.subjects)


def _seconds(timeout: str | None) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(timeout or _SHORTEST_STOCK_TIMEOUT_SEC)) < math.inf:
            return seconds
    raise invalid_field(f"/{TOOL_TIMEOUT_HEADER}", "must be a number of seconds above 0")
