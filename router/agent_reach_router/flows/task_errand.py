"""A piece of work as a sub-task."""

import contextlib
import time
from functools import partial

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, NotFound
from agent_reach.protocol.tasks import AT_REST, FINAL, State, Task, TaskRecord
from agent_reach_router.flows.errands import Errand, Result, stopping, whole
from agent_reach_router.flows.pieces import Done, Failure
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.lifecycle import Move

_ENDS_THE_RUN_WITH: dict[State, Move] = {
    "unrouted": "find_nobody",
    "denied": "deny",
    "timed_out": "time_out",
}


class TaskErrand(Errand):
    async def _carry(self) -> Result:
        record = await self._find()
        if record is None and self._is_wanted:
            record = await self._begin(self._submit)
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

    async def _find(self) -> TaskRecord | None:
        """This run's own sub-task, or one that succeeded in a run that this one retries."""
        run = self._run().flow
        for nonce in (run.nonce, *run.earlier_nonces):
            with contextlib.suppress(NotFound):
                record = (await self._engine.store.load(self._task_id(nonce))).record
                if nonce == run.nonce or record.state == "succeeded":
                    return record
        return None

    def _task_id(self, nonce: str) -> str:
        return f"{codec.digest([nonce, self._name])[:24]}:{self._name}"

    async def _submit(self) -> TaskRecord:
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
        entry = requests.new_child(task, run, piece.name, None, self._left_sec, settings, now)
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
