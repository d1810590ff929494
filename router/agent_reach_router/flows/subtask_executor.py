"""An item of a step, as a sub-task."""

import contextlib
import math
import time
from functools import partial

from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import FINAL, State, Task
from agent_reach_router.durable.store import RETRY_SEC, AlreadyExists
from agent_reach_router.flows import items, state
from agent_reach_router.flows.executor import ItemExecutor, Pending, Poll
from agent_reach_router.flows.items import ItemFailure, ItemResult
from agent_reach_router.gateway.incoming import run_changed
from agent_reach_router.tasks import decisions, requests, retries
from agent_reach_router.tasks.lifecycle import Move
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.tasks.subtasks import Subtasks

_ENDS_THE_RUN_WITH: dict[State, Move] = {
    "unrouted": "find_nobody",
    "denied": "deny",
    "timed_out": "time_out",
}


class SubtaskExecutor(ItemExecutor):
    _is_finishing = False

    async def _poll(self) -> Poll:
        run, key = self._run, self._run.child_scope(self._name)
        found = await self._find(key)
        child = await self._engine.store.find(found.ref) if found else None
        is_earlier = child and child.record.parent_task_id != run.id
        if child is None or (is_earlier and retries.is_worth_another_try(child, run)):
            return await self._begin(key) if self._is_wanted else None
        record = child.record
        if record.state not in FINAL:
            if not self._is_wanted and not self._may_finish(child):
                with contextlib.suppress(Conflict):  # it has ended
                    await self._engine.change(
                        child, partial(decisions.cancel, "its flow is ending")
                    )
            return Pending(child.id)
        if record.error is None:
            return ItemResult(record.output)
        if record.state == "cancelled" and not self._is_wanted:
            return None
        move = _ENDS_THE_RUN_WITH.get(record.state, "fail")
        return ItemFailure(move, record.error, tuple(record.reasons))

    async def _begin(self, key: str) -> Pending:
        item, run, level = self._item, self._run, items.level_of(self._run, self._item)
        work, asked = item.work, run.record.request
        request = Task(
            task_id=f"{new_id()}:{self._name}",
            tags=self._tags or list(work.tags),
            skill_id=None if self._tags else work.skill_id,
            intent=work.intent,
            fallback_tags=list(work.fallback_tags),
            on_unrouted="needs_human" if self._tags else asked.on_unrouted,
            payload=self._content(),
            context=run.record.context | {"approval_required": False},
            timeout_sec=work.timeout_sec,
            policy=asked.policy,
            affinity_key=asked.affinity_key,
        )

        def new_child(request: Task, scope: str | None) -> StoredTask:
            left_sec, now = self._left_sec if run.is_firm else math.inf, time.time()
            child = requests.new_child(
                request, run, level, scope, None, left_sec, self._config.current, now
            )
            child.execution.is_undoing |= item.is_undo
            mask = items.mask_for(run, item)
            child.execution.mask = mask and mask.narrowed_to([request.payload, request.context])
            return child

        await self._make_way()
        try:
            task_id, is_ours = await Subtasks(
                self._engine, self._gateway.review_holds
            ).find_or_begin(run, level, request, key, new_child, step_id=item.step_id)
        except AlreadyExists:
            raise run_changed() from None
        return Pending(task_id) if is_ours else self._after(RETRY_SEC)

    def _may_finish(self, child: StoredTask) -> bool:
        """After another step's failure, work that can be undone may finish, so that it will be."""
        ending, (step, _) = self._run.execution.ending, state.step_of(self._run, self._item.step_id)
        can_wait = ending is not None and ending.move not in ("cancel", "time_out")
        has_started = child.record.state == "running" or self._is_finishing
        self._is_finishing = bool(
            can_wait and step.compensate and has_started and not child.at_rest
        )
        return self._is_finishing
