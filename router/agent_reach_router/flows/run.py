"""Drives one run: polls the items of the steps under way, and commits what the rules decide."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Error, StepRecord
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.flows import Step
from agent_reach_router.durable.store import retry_forever
from agent_reach_router.flows import decisions, items, rules, state
from agent_reach_router.flows.call_executor import CallExecutor
from agent_reach_router.flows.executor import ItemExecutor, Pending
from agent_reach_router.flows.items import ItemFailure, ItemResult, StepItem
from agent_reach_router.flows.subtask_executor import SubtaskExecutor
from agent_reach_router.flows.wait_executor import WaitExecutor
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks.engine import Driver, Engine
from agent_reach_router.tasks.run import TaskRun
from agent_reach_router.tasks.stored_task import StoredTask, TaskRule

# Letting a run go and taking it up again costs two commits, which quick steps are spared.
_LINGER_SEC = 1


def driver(gateway: Gateway) -> Driver:
    return Driver(partial(FlowRun, gateway), rules.advance, decisions.resolve, decisions.carry_over)


class FlowRun(TaskRun):
    def __init__(self, gateway: Gateway, engine: Engine, task: StoredTask) -> None:
        super().__init__(engine.store, task, rules.advance)
        self._services = engine, gateway
        self._posted: list[TaskRule] = []
        self._steps: dict[tuple[str, str], StepExecutor] = {}  # by step and its state
        self._epoch = self._polled_revision = 0

    async def admit(self) -> None:
        await self.commit(rules.begin)

    async def drive(self) -> None:
        while self.is_woken or self.is_ours:
            await self.refresh()
            if self.is_ours:
                await self._take_a_turn()

    async def _take_a_turn(self) -> None:
        revision = self.stored.revision
        await self.commit(rules.advance)
        if not self.is_ours:
            return
        pending = await retry_forever(
            lambda: self._store.journal.read(operations.pending(self.stored.id))
        )
        steps, run = self._steps_under_way(), self.stored
        has_changed, self._polled_revision = run.revision != self._polled_revision, run.revision
        await asyncio.gather(*(each.poll(run, pending, has_changed) for each in steps))
        await self.commit(self._take_posted())
        if self.stored.revision == revision and not any(each.has_room for each in steps):
            await self._wait(steps, pending)

    async def _wait(self, steps: list["StepExecutor"], pending: dict[str, bool]) -> None:
        """Taking a run up again reads all its inputs, so it stays while more items are to begin."""
        run, now = self.stored, time.monotonic()
        waits = [each.pending for step in steps for each in step.active.values()]
        until = min((each.until for each in waits), default=math.inf)
        is_held = all(not each.ref or pending.get(each.ref) for each in waits)
        may_park = until == math.inf and (is_held or not any(each.has_more for each in steps))
        if not run.execution.ending and not run.execution.clock_stopped_at:
            until = min(until, now + run.remaining_sec(time.time()))
        until = min(until, now + _LINGER_SEC) if may_park else until
        while not self.is_woken and (left_sec := until - time.monotonic()) > 0:
            await self._wakeup.wait(None if until == math.inf else left_sec)
        if may_park and not self.is_woken:
            await self.commit(partial(_park, run.revision, [each.bookmark for each in steps]))

    def _steps_under_way(self) -> list["StepExecutor"]:
        run = self.stored
        if run.execution.epoch != self._epoch:  # another router may have had it meanwhile
            self._epoch, self._steps = run.execution.epoch, {}
        self._steps = {
            key: self._steps.get(key)
            or StepExecutor(run, step, shown, self._executor, self._posted.append)
            for step, shown in zip(
                state.plan_of(run).definition.steps, run.record.steps, strict=True
            )
            if (key := (step.id, shown.state))[1] in ("running", "compensating")
        }
        return list(self._steps.values())

    def _executor(self, item: StepItem) -> ItemExecutor:
        work = item.work
        kind = WaitExecutor if work.wait else CallExecutor if work.call else SubtaskExecutor
        return kind(*self._services, item, self._posted.append)

    def _take_posted(self) -> TaskRule:
        posted, self._posted[:] = self._posted[:], []

        def all_of_them(task: StoredTask, settings: Settings, now: float) -> None:
            for rule in posted:
                rule(task, settings, now)

        return all_of_them


class StepExecutor:
    """Works through the items of a step, or those that undo it, a few at a time."""

    def __init__(
        self,
        run: StoredTask,
        step: Step,
        shown: StepRecord,
        new_executor: Callable[[StepItem], ItemExecutor],
        post: Callable[[TaskRule], None],
    ) -> None:
        self.active: dict[int, ItemExecutor] = {}
        self._step, self._new_executor, self._post = step, new_executor, post
        self._is_undo = shown.state == "compensating"
        if self._is_undo:
            self._items = items.to_undo(run, step, shown.output, state.to_undo(run)[-1].result)
        else:
            self._items = items.to_do(run, step)
        self._width = 1 if self._is_undo else step.max_concurrency
        self._results: list[ItemResult | None] = [None] * len(self._items)
        # Items before the bookmark have ended. They are polled last, for their outputs.
        self._key = f"bookmark {step.id} {shown.state}"
        self._first = run.operations[self._key].position if self._key in run.operations else 0
        self._begun = self._output_bytes = 0
        self._error: Error | None = None

    @property
    def has_more(self) -> bool:
        return self._begun < len(self._items)

    @property
    def bookmark(self) -> tuple[str, int]:
        return self._key, min((each for each in self.active if each >= self._first), default=0)

    @property
    def has_room(self) -> bool:
        return self.has_more and len(self.active) < self._width

    async def poll(self, run: StoredTask, pending: dict[str, bool], has_changed: bool) -> None:
        """Items whose work is among the `pending` are left alone, unless the run has changed.

        Of such changes, only the run's ending matters to a wait.
        """
        if has_changed and (self._is_undo or not self._step.wait):
            pending = {}
        while self.has_room:
            index = (self._first + self._begun) % len(self._items)
            self.active[index] = self._new_executor(self._items[index])
            self._begun += 1
        now, is_ending = time.monotonic(), run.execution.ending and not self._is_undo
        due = [
            index
            for index, each in self.active.items()
            if is_ending
            or (each.pending.ref not in pending and not now < each.pending.until < math.inf)
        ]
        results = await asyncio.gather(*(self.active[index].poll(run) for index in due))
        for index, result in zip(due, results, strict=True):
            if not isinstance(result, Pending):
                del self.active[index]
                self._take(index, result)
        if not self.active and not self.has_more:
            step_id = self._step.id
            undone = partial(rules.settle_undo, step_id, self._error)
            self._post(undone if self._is_undo else partial(rules.settle, step_id, self._results))

    def _take(self, index: int, result: ItemResult | ItemFailure | None) -> None:
        if isinstance(result, ItemResult):
            self._results[index] = result
            if self._step.for_each and not self._is_undo:
                self._output_bytes += len(codec.to_json(result.output))
                self._post(partial(rules.check_size, self._step.id, self._output_bytes))
        elif result and self._is_undo:
            self._error = self._error or result.error
        elif result:
            self._post(partial(rules.fail, self._step.id, result))


def _park(
    revision: int,
    bookmarks: list[tuple[str, int]],
    task: StoredTask,
    settings: Settings,
    now: float,
) -> None:
    task.is_parked = task.revision == revision
    for key, index in bookmarks if task.is_parked else ():
        if index:
            task.put(task.operation("step", key, state="cancelled", position=index))
