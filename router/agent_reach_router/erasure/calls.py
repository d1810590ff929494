"""Emptying calls, and the holds that quote them."""

import asyncio
import contextlib
from functools import partial

from agent_reach.protocol.errors import Conflict, NotFound
from agent_reach_router.erasure import table
from agent_reach_router.erasure.table import ErasureRow
from agent_reach_router.gateway import erasing
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import end_user_of
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal import erased, files, full_text
from agent_reach_router.journal.records import CALLS
from agent_reach_router.journal.script import MAX_BATCH, Script, Sql
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks import decisions
from agent_reach_router.tasks.engine import Engine

_AT_ONCE = 32


class CallEraser:
    def __init__(self, engine: Engine, gateway: Gateway) -> None:
        self._engine, self._gateway, self._journal = engine, gateway, engine.store.journal

    async def erase_in(self, erasure: ErasureRow, column: str, ids: list[str]) -> bool:
        """The calls with one of these for a `task_id` or a `tree_id`. False if one is in flight."""
        select = f"SELECT call_id FROM calls WHERE {column} IN ?"
        return await self._erase_all(erasure, await self._journal.read(_ids(select, ids)))

    async def erase_of_end_user(self, erasure: ErasureRow, name: str) -> bool:
        """Those that have outlived their tasks."""
        select = f"""SELECT call_id FROM calls WHERE end_user = ? AND call_id > ? AND NOT EXISTS (
                         SELECT 1 FROM tasks WHERE tasks.task_id = calls.task_id
                         AND tasks.created_at <= calls.created_at AND tasks.erased_at IS NULL)
                     ORDER BY call_id LIMIT {MAX_BATCH}"""
        end_user, after, is_done = end_user_of(erasure.identity_id, name), "", True
        while call_ids := await self._journal.read(_ids(select, end_user, after)):
            is_done &= await self._erase_all(erasure, call_ids)
            after = call_ids[-1]
        return is_done

    async def remove_quotes(self) -> None:
        """Of whatever has been erased, from the holds of other turns' calls."""
        held = "SELECT call_id FROM calls WHERE hold_kind = 'possible_repeat'"
        for call_id in await self._journal.read(_ids(held)):
            with contextlib.suppress(Conflict, NotFound):  # it has been decided
                await self._unquote(await self._gateway.store.load(call_id))

    async def _erase_all(self, erasure: ErasureRow, call_ids: list[str]) -> bool:
        is_done = True
        for start in range(0, len(call_ids), _AT_ONCE):
            some = call_ids[start : start + _AT_ONCE]
            before = await self._journal.read(erased.calls_among(some))
            ends = await asyncio.gather(*(self._erase(erasure, it) for it in {*some} - before))
            is_done &= all(ends)
            gone = await self._journal.read(erased.calls_among(some))
            release = partial(files.release_erased, [*map(CALLS.subject, gone)])
            while await self._journal.write(release(), files.SUBJECT):
                pass
            script = _end_batch(erasure, gone, len(gone - before))
            await self._journal.write(script, table.SUBJECT)
        return is_done

    async def _erase(self, erasure: ErasureRow, call_id: str) -> bool:
        try:
            call = await self._gateway.store.load(call_id)
            if await self._is_of(erasure.identity_id, call):
                await self._gateway.deliveries.change(call, partial(erasing.erase, erasure.mark))
        except Conflict as conflict:
            return conflict.code == "erased"
        except NotFound:
            pass  # retention was quicker
        return True

    async def _is_of(self, identity_id: str, call: StoredCall) -> bool:
        """Anyone may name any `task_id`, and nobody must erase another's calls by choosing one."""
        record, origin = call.record, call.delivery.origin
        if origin and origin.identity_id:
            return origin.identity_id == identity_id
        if record.identity_id == identity_id:
            return True
        task = await self._engine.store.outline(record.task_id)
        if task is None or task.record.created_at > record.created_at:
            return False
        was_late = record.error is not None and record.error.code == "attempt_over"
        agent_ids = {each.agent_id for each in task.record.attempts}
        return origin is not None or was_late or record.identity_id in agent_ids

    async def _unquote(self, call: StoredCall) -> None:
        if call_ids := await self._journal.read(erasing.erased_quotes(call)):
            await self._gateway.deliveries.change(call, partial(erasing.unquote, call_ids))
            for each in await self._journal.read(operations.referring_to(call.id)):
                task = await self._engine.store.load(each.task_id)
                await self._engine.change(task, decisions.touch)


def _end_batch(erasure: ErasureRow, call_ids: set[str], new: int) -> Script[None]:
    yield from full_text.remove(CALLS, call_ids)
    yield from table.count(erasure, calls=new)


def _ids(select: str, *params: object) -> Script[list[str]]:
    return [row[0] for row in (yield Sql(select, params))]
