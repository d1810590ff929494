"""A hop's sub-tasks: beginning one, and finding it again in a later attempt."""

import math
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from agent_reach.protocol.errors import Conflict, reused
from agent_reach.protocol.hops import Delegation
from agent_reach.protocol.tasks import FINAL, Task, TaskRecord
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal import operations, side_effects, task_writes
from agent_reach_router.journal.operations import Operation
from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.journal.side_effects import Level
from agent_reach_router.journal.task_writes import Rider
from agent_reach_router.tasks import requests, retries
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.store import TaskExists
from agent_reach_router.tasks.stored_task import Entry

# Makes a new task go on from an old one. Raises Conflict if that cannot be done.
CarryOver = Callable[[Entry, Entry, float], None]


class Delegations:
    def __init__(
        self, engine: Engine, carry_over: CarryOver, on_rejoin: Callable[[str], None]
    ) -> None:
        """`on_rejoin` is given the tree."""
        self._engine = engine
        self._store = engine.store
        self._carry_over = carry_over
        self._on_rejoin = on_rejoin

    async def delegate(
        self, parent: Entry, asked: Delegation, wait_sec: float | None, settings: Settings
    ) -> TaskRecord:
        """The sub-task once it has ended, or as it stands after `wait_sec`."""
        requests.check_id(asked.task.task_id, "/task/task_id")
        while True:
            try:
                record, is_ours = await self._find_or_begin(parent, asked, settings)
            except TaskExists:  # the same request was quicker, on another connection
                continue
            record = await self._engine.wait(record, FINAL, wait_sec, fresh=False)
            if is_ours or record.state not in FINAL:
                return record

    async def _find_or_begin(
        self, parent: Entry, asked: Delegation, settings: Settings
    ) -> tuple[TaskRecord, bool]:
        """False with a sub-task of the parent's earlier run, which must end before it is judged."""
        level, now = parent.level_of(parent.record.attempts[-1]), time.time()

        def new_child(task: Task, scope: str | None) -> Entry:
            agent_id = parent.record.attempts[-1].agent_id
            left_sec = parent.remaining_sec(now) if parent.is_firm else math.inf
            return requests.new_child(task, parent, level, scope, agent_id, left_sec, settings, now)

        child = new_child(asked.task, asked.key and requests.child_scope(parent, asked.key))
        content = requests.content_of(child.record)
        known = await self._store.journal.read(operations.find(level.scope, child.call_scope))
        namesake = await self._store.find(asked.task.task_id)
        if namesake and not known:  # its id is a name for it too
            known = await self._store.journal.read(
                operations.find(level.scope, namesake.call_scope)
            )
            if known is None:
                requests.check_repeat(namesake.record, child.record)
                return namesake.record, True
        who = parent.record.root_task_id, parent.record.task_id, level.attempt, level.attempt
        wanted = Operation(level.scope, child.call_scope, "subtask", "", content, 0, *who)
        if known is None:
            return await self._begin(parent, child, wanted, None, None), True

        first = namesake if known.ref == asked.task.task_id else await self._store.find(known.ref)
        if first and known.attempt == level.attempt:
            if known.content != content:
                shown = await self._store.shown(first.record, with_result=True)
                raise reused("key", "a sub-task with other content", shown)
            return first.record, True
        await self._engine.attempt_in_flight(parent.record.task_id, asked.hop_token)
        child = new_child(replace(asked.task, task_id=None) if namesake else asked.task, known.key)
        wanted = replace(known.asked_again(wanted), content=content)
        if first is None:
            return await self._begin(parent, child, wanted, known, None), True
        if first.record.state not in FINAL:
            if first.record.parent_task_id != parent.record.task_id:
                return first.record, False
        elif _is_tried_again(known, first, parent):
            try:
                self._carry_over(first, child, now)
            except Conflict:
                pass
            else:
                return await self._begin(parent, child, wanted, known, first), True
        return await self._rejoin(parent, wanted, known, first), True

    async def _begin(
        self,
        parent: Entry,
        child: Entry,
        wanted: Operation,
        known: Operation | None,
        old: Entry | None,
    ) -> TaskRecord:
        task_id = child.record.task_id
        operation = replace(wanted, ref=task_id, passed=0)
        subjects = [side_effects.subject(parent.tree)]
        subjects += [task_writes.subject(old.record.task_id)] if old else []
        child.precondition = Rider(partial(_put, operation, known, old), subjects)
        await self._engine.start(child)
        await self._note(parent, {"task_id": task_id})
        return (await self._store.load(task_id)).record

    async def _rejoin(
        self, parent: Entry, wanted: Operation, known: Operation, first: Entry
    ) -> TaskRecord:
        script = _put(wanted, known, None)
        if not await self._store.journal.transact(script, [side_effects.subject(parent.tree)]):
            raise TaskExists
        self._on_rejoin(parent.tree)
        if known.task_id != parent.record.task_id:
            await self._note(parent, {"task_id": first.record.task_id, "kept": True})
        if first.record.state not in FINAL:
            await self._engine.remind(parent.record.task_id)
        return first.record

    async def _note(self, parent: Entry, data: dict[str, object]) -> None:
        event = parent.event("delegated", data, time.time())
        await self._store.add_notes(parent.record.task_id, [event])


def _is_tried_again(known: Operation, first: Entry, parent: Entry) -> bool:
    is_replayed = known.passed and known.root_task_id == parent.record.root_task_id
    return not is_replayed and retries.is_worth_another_try(first, parent)


def _put(operation: Operation, expected: Operation | None, old: Entry | None) -> Script[bool]:
    if (yield from operations.find(operation.scope, operation.key)) != expected:
        return False
    if old and not (yield from retries.link([old], operation.ref)):
        return False
    yield from operations.move_on(operation.scope, operation.attempt)
    if not operation.begun_at:
        [(now,)] = yield Sql("SELECT unix_now()")
        operation = replace(operation, begun_at=now)
    yield from operations.put(operation)
    if expected:
        level = Level(operation.scope, operation.attempt, operation.key)
        yield from side_effects.rejoin(level, runs_again=old is not None)
    return True
