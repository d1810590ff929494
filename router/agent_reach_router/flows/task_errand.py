"""A piece of work as a sub-task."""

import contextlib
import math
import time
from functools import partial

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.tasks import AT_REST, FINAL, State, Task, TaskRecord
from agent_reach_router.flows import pieces
from agent_reach_router.flows.errands import Errand, Result, stopping, whole
from agent_reach_router.flows.pieces import Done, Failure
from agent_reach_router.journal import task_writes
from agent_reach_router.journal.task_writes import Rider
from agent_reach_router.tasks import requests, retries
from agent_reach_router.tasks.lifecycle import Move
from agent_reach_router.tasks.stored_task import Entry

_ENDS_THE_RUN_WITH: dict[State, Move] = {
    "unrouted": "find_nobody",
    "denied": "deny",
    "timed_out": "time_out",
}


class TaskErrand(Errand):
    async def _carry(self) -> Result:
        record, failed = await self._find()
        if record is None and self._is_wanted:
            record = await self._begin(partial(self._submit, failed))
        if record is None:
            return None
        if record.state not in FINAL and not self._is_wanted:
            await self._call_off(record)
        record = await self._engine.wait(record, FINAL, None, fresh=False)
        if record.state not in FINAL:
            raise stopping()
        if record.error is None:
            return Done(record.output)
        if record.state == "cancelled" and not self._is_wanted:
            return None
        move = _ENDS_THE_RUN_WITH.get(record.state, "fail")
        return Failure(move, record.error, tuple(record.reasons))

    async def _find(self) -> tuple[TaskRecord | None, Entry | None]:
        """The sub-task that stands for the piece, or else an earlier run's to go on from."""
        run, failed = self._run(), None
        for nonce in (run.flow.nonce, *run.flow.earlier_nonces):
            if found := await self._engine.store.find(self._task_id(nonce)):
                if nonce == run.flow.nonce or not retries.is_worth_another_try(found, run):
                    return found.record, None
                failed = failed or found
        return None, failed

    def _task_id(self, nonce: str) -> str:
        return f"{codec.digest([nonce, self._name])[:24]}:{self._name}"

    async def _submit(self, failed: Entry | None) -> TaskRecord:
        piece, run, settings, now = self._piece, self._run(), self._config.current, time.time()
        work, asked, task_id = piece.work, run.record.request, self._task_id(run.flow.nonce)
        task = Task(
            task_id=task_id,
            tags=self._tags or list(work.tags),
            skill_id=None if self._tags else work.skill_id,
            intent=work.intent,
            fallback_tags=list(work.fallback_tags),
            on_unrouted=asked.on_unrouted,
            payload=self._content(),
            context=run.record.context | {"approval_required": False},
            timeout_sec=work.timeout_sec,
            policy=asked.policy,
            affinity_key=asked.affinity_key,
        )
        left_sec = self._left_sec if run.is_firm else math.inf
        under, scope = pieces.level_of(run, piece), requests.child_scope(run, piece.name)
        entry = requests.new_child(task, run, under, scope, None, left_sec, settings, now)
        mask = pieces.mask_for(run, piece)
        entry.progress.mask = mask and mask.narrowed_to([task.payload, task.context])
        if failed:
            retries.carry_over(failed, entry, now)
            subjects = [task_writes.subject(failed.record.task_id)]
            entry.precondition = Rider(partial(retries.link, [failed], task_id), subjects)
        _, is_new = await self._engine.submit(entry)
        if is_new:
            event = run.event("delegated", {"task_id": task_id, "step_id": piece.step_id}, now)
            await self._engine.store.add_notes(run.record.task_id, [event])
        return (await self._engine.store.load(task_id)).record

    async def _call_off(self, record: TaskRecord) -> None:
        """After another step's failure, work that can be undone may finish, so that it will be."""
        engine, (step, _) = self._engine, self._run().step(self._piece.step_id)
        can_wait = self._ending and self._ending.move not in ("cancel", "time_out")
        if can_wait and step.compensate and record.state == "running":
            await engine.wait(record, AT_REST, None, fresh=False)
        if engine.stopping:
            raise stopping()
        with contextlib.suppress(Conflict):  # it has ended
            cancel = partial(requests.cancel, "its flow is ending")
            await whole(engine.change(await engine.store.load(record.task_id), cancel))
