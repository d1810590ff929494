"""The sub-tasks of a hop or a flow: beginning one, and finding it again in a later attempt."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from agent_reach.protocol.errors import Conflict, reused
from agent_reach.protocol.hops import Delegation
from agent_reach.protocol.tasks import FINAL, Task, TaskRecord
from agent_reach_router.durable.store import AlreadyExists
from agent_reach_router.journal import task_writes, usage
from agent_reach_router.journal.records import TASKS, Precondition
from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.journal.task_writes import Fence
from agent_reach_router.operations import side_effects
from agent_reach_router.operations import table as operations
from agent_reach_router.operations.operation import Operation
from agent_reach_router.operations.side_effects import Level
from agent_reach_router.tasks import budgets, files, requests, retries
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask


class Subtasks:
    def __init__(self, engine: Engine, on_rejoin: Callable[[str], None]) -> None:
        """`on_rejoin` is given the `repeat_scope`."""
        self._engine = engine
        self._store = engine.store
        self._on_rejoin = on_rejoin

    async def delegate(
        self, parent: StoredTask, asked: Delegation, wait_sec: float | None
    ) -> TaskRecord:
        """The sub-task once it has ended, or as it stands after `wait_sec`."""
        requests.check_id(asked.task.task_id, "/task/task_id")
        await files.admit_from_hop(asked.task, self._store, parent)
        attempt = parent.record.attempts[-1]
        if parent.has_large_values:  # such as constraints that its sub-task inherits
            parent.record.request = (await self._store.load(parent.id)).record.request
        level, key = parent.level_of(attempt), asked.key and parent.child_scope(asked.key)

        def new_child(request: Task, scope: str | None) -> StoredTask:
            settings, now = self._store.config.current, time.time()
            left_sec = parent.remaining_sec(now) if parent.is_firm else math.inf
            return requests.new_child(
                request, parent, level, scope, attempt.agent_id, left_sec, settings, now
            )

        while True:
            try:
                task_id, is_ours = await self.find_or_begin(
                    parent, level, asked.task, key, new_child
                )
            except AlreadyExists:  # the same request was quicker, or the attempt is over
                await self._engine.with_attempt(parent.id, asked.hop_token)
                continue
            task = await self._store.wait(
                task_id, lambda task: task.record.state in FINAL, wait_sec, fresh=False
            )
            if is_ours or task.record.state not in FINAL:
                return task.record

    async def find_or_begin(
        self,
        parent: StoredTask,
        level: Level,
        request: Task,
        key: str | None,
        new_child: Callable[[Task, str | None], StoredTask],
        **for_timeline: Any,
    ) -> tuple[str, bool]:
        """The sub-task's id. With False, it is an earlier run's, and must end before it is judged.

        Raises AlreadyExists if the parent or the operation has changed meanwhile.
        """
        store, child = self._store, new_child(request, key)
        content = requests.content_of(child.record)
        known = await store.journal.read(operations.find(level.scope, child.call_scope))
        namesake = await store.find(request.task_id)
        if namesake and not known:  # its id is a name for it too
            known = await store.journal.read(operations.find(level.scope, namesake.call_scope))
            if known is None:
                requests.check_repeat(namesake.record, child.record)
                return namesake.id, True
        wanted = parent.operation("subtask", child.call_scope, level, content=content)
        first = None
        if known:
            first = namesake if known.ref == request.task_id else await store.find(known.ref)
            if first and known.attempt == level.attempt:
                if known.content != content:
                    shown = await store.shown(first.record, with_result=True)
                    raise reused("key", "a sub-task with other content", shown)
                return first.id, True
            child = new_child(replace(request, task_id=None) if namesake else request, known.key)
            wanted = replace(known.asked_again(wanted), content=content)
        if first and first.record.state not in FINAL and first.record.parent_task_id != parent.id:
            return first.id, False
        if first and known and not self._goes_on_as(child, first, known, parent):
            await self._rejoin(parent, wanted, known)
            if known.task_id != parent.id:
                await self._note(parent, {"task_id": first.id, "kept": True})
            return first.id, True
        wanted = replace(wanted, ref=child.id, state="pending", passed=0)
        subjects = [TASKS.subject(first.id)] if first else []
        overrun = partial(budgets.overrun_by, child, store.config.current, is_new=not known)

        def admit() -> Script[bool]:
            if (yield from overrun()) or not (yield from _put(parent.fence, wanted, known, first)):
                return False
            yield from budgets.count(child, is_new=not known)
            return True

        child.precondition = Precondition(admit, subjects)
        try:
            await self._engine.start(child)
        except AlreadyExists:
            if detail := await store.journal.read(overrun()):
                await store.journal.transact(
                    usage.mark_overrun(parent.lineage, detail), parent.subjects
                )
                raise budgets.refusal(detail) from None
            raise
        await self._note(parent, {"task_id": child.id, **for_timeline})
        return child.id, True

    def _goes_on_as(
        self, child: StoredTask, first: StoredTask, known: Operation, parent: StoredTask
    ) -> bool:
        """Makes `child` the retry of `first`, if that has failed and is to be tried again."""
        is_replayed = known.passed and known.root_task_id == parent.record.root_task_id
        if first.record.state in FINAL and retries.is_worth_another_try(first, parent):
            with contextlib.suppress(Conflict):
                if not is_replayed:
                    self._engine.driver_of(first).carry_over(first, child, time.time())
                    return True
        return False

    async def _rejoin(self, parent: StoredTask, wanted: Operation, known: Operation) -> None:
        def put_and_wake() -> Script[bool]:
            is_put = yield from _put(parent.fence, wanted, known, None)
            if is_put and known.state == "pending":  # so that the new attempt gives up its slot
                yield from task_writes.wake([parent.id], self._store.router_id)
            return is_put

        subjects = parent.subjects
        if not await self._store.journal.transact(put_and_wake(), subjects):
            raise AlreadyExists
        self._on_rejoin(parent.repeat_scope)
        self._store.wake(parent.id)

    async def _note(self, parent: StoredTask, data: dict[str, object]) -> None:
        await self._store.add_notes(parent.id, [parent.note("delegated", data, time.time())])


def _put(
    fence: Fence, operation: Operation, expected: Operation | None, old: StoredTask | None
) -> Script[bool]:
    if not (yield from task_writes.passes(fence)):
        return False
    if (yield from operations.find(operation.scope, operation.key)) != expected:
        return False
    if old and not (yield from retries.link([old], operation.ref)):
        return False
    yield from operations.move_on(operation.scope, operation.attempt)
    if not operation.begun_at:
        [(now,)] = yield Sql("SELECT unix_now()")
        operation = replace(operation, begun_at=now)
    yield from operations.put([operations.row_of(operation)])
    if expected:
        level = Level(operation.scope, operation.attempt, operation.key)
        yield from side_effects.rejoin(level, runs_again=old is not None)
    return True
