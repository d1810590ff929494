"""Erasing trees: cancel, wait, empty, and remove the rest. Each step can be done again."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from agent_reach.protocol.errors import Conflict, NotFound
from agent_reach_router.erasure import table, task_rows
from agent_reach_router.erasure.calls import CallEraser
from agent_reach_router.erasure.table import ErasureRow
from agent_reach_router.erasure.task_rows import Member
from agent_reach_router.journal import files
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.script import MAX_BATCH, Script
from agent_reach_router.tasks import decisions
from agent_reach_router.tasks.engine import Engine


class TreeEraser:
    def __init__(self, engine: Engine, calls: CallEraser) -> None:
        self._engine, self._calls, self._journal = engine, calls, engine.store.journal

    async def erase(self, erasure: ErasureRow, tree_ids: list[str]) -> set[str]:
        """Returns those that are done. The others have something under way still."""
        everyones = await self._empty_ended(erasure, tree_ids)
        own = [each for each in everyones if each.identity_id == erasure.identity_id]
        ended = {*tree_ids} - {each.tree_id for each in own if not each.is_erased}
        task_ids = [each.task_id for each in own if each.tree_id in ended]
        has_no_call_out = await self._calls.erase_in(erasure, "tree_id", [*ended])
        for start in range(0, len(task_ids), MAX_BATCH):
            some = task_ids[start : start + MAX_BATCH]
            has_no_call_out &= await self._calls.erase_in(erasure, "task_id", some)
            await self.until_done(partial(task_rows.remove_operations, some))
        # Format 1 removed a first root before its retries, and another identity may have its id.
        unshared = [*ended - {each.tree_id for each in everyones if not each.is_erased}]
        holders = [*map(TASKS.subject, unshared)]
        await self.until_done(partial(task_rows.remove_signals, unshared))
        await self.until_done(partial(task_rows.remove_values, holders))
        await self.until_done(partial(files.release_erased, holders), files.SUBJECT)
        return ended if has_no_call_out else set()

    async def until_done(self, step: Callable[[], Script[bool]], *subjects: str) -> None:
        while await self._write(step(), *subjects):
            pass

    async def _empty_ended(self, erasure: ErasureRow, tree_ids: list[str]) -> list[Member]:
        """Only roots are cancelled. They see to the rest, and a flow's undoing must go on."""
        cancelled = set[str]()
        while True:
            everyones = await self._journal.read(task_rows.members(tree_ids))
            own = [each for each in everyones if each.identity_id == erasure.identity_id]
            if roots := {each.task_id for each in own if each.is_open and each.is_root} - cancelled:
                await asyncio.gather(*(self._cancel(each, erasure.asked_by) for each in roots))
                cancelled |= roots
                continue
            still_open = {each.tree_id for each in own if each.is_open}
            if not (full := [it for it in own if not (it.is_erased or it.tree_id in still_open)]):
                return everyones
            keep_days = self._engine.store.config.current.router.retention_days.tasks
            for batch in task_rows.in_batches(full):
                script = task_rows.empty(erasure, batch, time.time() - keep_days * 86400)
                subjects = {TASKS.subject(each) for member in batch for each in member[:2]}
                if not await self._write(script, *subjects):
                    break

    async def _cancel(self, task_id: str, by: str) -> None:
        with contextlib.suppress(Conflict, NotFound):  # it has ended
            task = await self._engine.store.load(task_id)
            await self._engine.change(task, partial(decisions.cancel, f"erased by {by}"))

    async def _write(self, script: Script[bool], *subjects: str) -> bool:
        """Then it rests for as long, so that live work has the journal half of the time."""
        began = time.monotonic()
        result = await self._journal.write(script, table.SUBJECT, *subjects)
        await asyncio.sleep(time.monotonic() - began)
        return result
