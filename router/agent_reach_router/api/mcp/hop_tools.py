"""Tools as a hop's token uses them: each is a call or a sub-task of that hop.

A framework's tool loop cannot be suspended, so what is held is answered as pending at once. The
task then outlasts it, and to the model's further calls it is outstanding.
"""

import time
from itertools import count

from mcp import types
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN, CallRequest
from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.hops import Delegation
from agent_reach.protocol.tasks import AT_REST, FINAL, Task, TaskRecord
from agent_reach_router.api.mcp import tools
from agent_reach_router.api.tool_catalog import Item
from agent_reach_router.gateway import incoming
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import IncomingCall
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal import task_writes
from agent_reach_router.journal.script import Script
from agent_reach_router.operations import side_effects
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.tasks.subtasks import Subtasks

_LOOK_SEC = 1  # for a hold further down, of which a sub-task's watchers hear nothing


class HopTools:
    def __init__(self, engine: Engine, gateway: Gateway, task: StoredTask, hop_token: str) -> None:
        self._engine, self._store, self._gateway = engine, engine.store, gateway
        self._task, self._hop_token = task, hop_token
        self._level = task.level_of(task.record.attempts[-1])

    async def call(self, asked: IncomingCall) -> StoredCall:
        """The arguments are the model's, so they do not say which hop the call is of."""
        request = CallRequest(task_id=self._task.id, hop_token=self._hop_token)
        within = await incoming.context_of(self._store, request, asked.identity, time.time())
        return (await self._gateway.reach(asked, self._store.config.current, within))[0]

    async def call_result(self, call: StoredCall) -> types.CallToolResult:
        call = await self._gateway.wait(call, ["running"], None)
        if call.record.state in OPEN:
            await self._promise(call.id)
        return tools.call_result(call.record)

    async def delegate(self, task: Task) -> TaskRecord:
        asked = Delegation(self._hop_token, task, await self._key_for(task))
        subtasks = Subtasks(self._engine, self._gateway.review_holds)
        return await subtasks.delegate(self._task, asked, 0)

    async def task_result(self, record: TaskRecord, item: Item) -> types.CallToolResult:
        while True:
            shown = await self._store.shown(record, with_result=True)
            if shown.state in FINAL:
                return tools.task_result(shown, item)
            if shown.holds or self._store.watchers.closing:
                await self._promise(shown.task_id)
                return tools.pending_result(shown)
            record = await self._engine.wait(record, AT_REST, _LOOK_SEC, fresh=False)
            await self._engine.with_attempt(self._task.id, self._hop_token)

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

    async def _promise(self, ref: str) -> None:
        def promise() -> Script[None]:
            for kind, key in (yield from operations.promise(self._task.id, ref)):
                if kind == "call":
                    yield from side_effects.put_in_doubt(ref)
                else:
                    yield from side_effects.end_branch(replace(self._level, branch=key), None)
            yield from task_writes.wake([self._task.id], self._store.router_id)

        await self._store.journal.transact(promise(), self._task.subjects)
        self._store.wake(self._task.id)
