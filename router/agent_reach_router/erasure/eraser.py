"""Takes each erasure through its stages: list its trees, empty them, and wipe the journal's files.

Every router does. One keeps an erasure to itself only to save the others the work: all of it can be
done twice, or by two at once.
"""

import asyncio
import time
from functools import partial

from agent_reach.net.jobs import Jobs
from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.erasure import Erasure
from agent_reach.protocol.errors import NotFound, Unavailable
from agent_reach.protocol.names import new_id
from agent_reach_hosting import log
from agent_reach_router.erasure import table, usage_rows, webhooks
from agent_reach_router.erasure.calls import CallEraser
from agent_reach_router.erasure.table import SUBJECT, ErasureRow
from agent_reach_router.erasure.trees import TreeEraser
from agent_reach_router.erasure.wiper import Wiper
from agent_reach_router.gateway.erasing import code_of
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal.pages import Position
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.store import request_labels
from agent_reach_router.tasks.stored_task import StoredTask

_AT_ONCE = 4
_TREES_AT_ONCE = 100
_POLL_SEC = 1
_PAUSE_SEC = 0.02, 5  # the shortest and the longest, between two looks at what has yet to end
_KEEP_SEC = 86400


class Eraser:
    def __init__(self, engine: Engine, gateway: Gateway, fleet: Fleet, jobs: Jobs) -> None:
        self._store, self._journal, self._fleet = engine.store, engine.store.journal, fleet
        self._jobs = jobs
        self._calls = CallEraser(engine, gateway)
        self._trees = TreeEraser(engine, self._calls)
        self._wiper = Wiper(engine.store)
        self._running: set[str] = set()
        self._has_work, self._has_wiping = Wakeup(), Wakeup()
        self._last_finished_at: float | None = None

    def start(self) -> None:
        for step in (self._start_due, self._wipe_due, self._follow_others, self._remove_old):
            self._jobs.repeat(step)

    async def erase_tree(self, task: StoredTask, by: str) -> str:
        """Returns the erasure's id once that is committed, like the next."""
        whose = task.record.identity_id
        row = ErasureRow(new_id(), whose, task.id, None, by, time.time(), "emptying")
        return await self._add(row, task.tree_id)

    async def erase_end_user(self, identity_id: str, on_behalf_of: str, by: str) -> str:
        row = ErasureRow(new_id(), identity_id, None, on_behalf_of, by, time.time(), "listing")
        return await self._add(row, None)

    async def wait(self, erasure_id: str, timeout_sec: float) -> Erasure:
        """Once it has finished, or as it stands when the time is up or the router stops."""
        began = time.monotonic()
        while erasure := await self._journal.read(table.shown(erasure_id)):
            waited_sec = time.monotonic() - began
            if erasure.finished_at or waited_sec >= timeout_sec or self._store.watchers.closing:
                return erasure
            await asyncio.sleep(min(_pause_after(waited_sec), 0.25, timeout_sec - waited_sec))
        raise unknown(erasure_id)

    async def _add(self, row: ErasureRow, tree_id: str | None) -> str:
        if not await self._journal.transact(table.add(row, tree_id), [SUBJECT]):
            detail = f"{row.identity_id} has {table.MAX_UNFINISHED} erasures under way already"
            raise Unavailable("too_many_erasures", detail, status=429)
        log.info("erasure_asked", erasure_id=row.erasure_id, task_id=row.task_id, by=row.asked_by)
        self._has_work.set()
        return row.erasure_id

    async def _start_due(self) -> float:
        for erasure in await self._claim(_AT_ONCE - len(self._running)):
            self._running.add(erasure.erasure_id)
            self._jobs.spawn(self._run(erasure))
        await self._has_work.wait(_POLL_SEC)
        return 0

    async def _claim(self, limit: int) -> list[ErasureRow]:
        now = time.time()
        due = await self._journal.read(table.due(now, ["listing", "emptying"]))
        if not (wanted := [each for each in due if each not in self._running][:limit]):
            return []
        return await self._journal.write(table.claim(wanted, now, self._lease_end), SUBJECT)

    async def _run(self, erasure: ErasureRow) -> None:
        try:
            if await self._empty(erasure):
                await self._journal.write(table.end_emptying(erasure), SUBJECT)
            else:
                pause_sec = _pause_after(time.time() - erasure.asked_at)
                await self._journal.write(table.put_off(erasure, time.time() + pause_sec), SUBJECT)
                asyncio.get_running_loop().call_later(pause_sec + 0.002, self._has_work.set)
        except Unavailable:
            pass  # it is due again when its lease ends
        finally:
            self._running.remove(erasure.erasure_id)
            self._has_work.set()
            self._has_wiping.set()

    async def _empty(self, erasure: ErasureRow) -> bool:
        """False if it must wait for a task, a call or the store of files."""
        journal, name, after, is_done = self._journal, erasure.on_behalf_of, "", True
        if erasure.stage == "listing":
            await self._list_trees(erasure)
        while tree_ids := await journal.read(table.trees(erasure, after, _TREES_AT_ONCE)):
            done = await self._trees.erase(erasure, tree_ids)
            await journal.write(table.remove_trees(erasure, done), SUBJECT)
            await journal.write(table.put_off(erasure, self._lease_end), SUBJECT)
            after, is_done = tree_ids[-1], is_done and len(done) == len(tree_ids)
        if not is_done or (name and not await self._calls.erase_of_end_user(erasure, name)):
            return False
        if name:
            forget = partial(usage_rows.forget_end_user, erasure.identity_id, name)
            await self._trees.until_done(forget)
        await self._calls.remove_quotes()
        await webhooks.remove_copies(journal)
        return await self._store.files.remove_released()

    async def _list_trees(self, erasure: ErasureRow) -> None:
        [label] = request_labels({}, erasure.on_behalf_of, None)
        after: Position | None = Position(0, "")
        while after:
            found, after = await self._journal.read(
                table.labelled(label, erasure.identity_id, after)
            )
            await self._journal.write(table.add_trees(erasure, found), SUBJECT)
        await self._journal.write(table.end_listing(erasure), SUBJECT)

    async def _wipe_due(self) -> float:
        if erasure_ids := await self._wiper.serve_waiting():
            self._forget_errors()
            await self._journal.write(table.finish(erasure_ids, time.time()), SUBJECT)
            for erasure_id in erasure_ids:
                log.info("erasure_finished", erasure_id=erasure_id)
        await self._has_wiping.wait(_POLL_SEC)
        return 0

    async def _follow_others(self) -> float:
        finished_at = await self._journal.read(table.last_finished_at())
        if finished_at != self._last_finished_at:
            self._last_finished_at = finished_at
            self._forget_errors()
        return _POLL_SEC

    def _forget_errors(self) -> None:
        """A router remembers each skill's last error, which may quote a payload."""
        for health in self._fleet.health.values():
            health.last_error = code_of(health.last_error)

    async def _remove_old(self) -> float:
        await self._journal.write(table.remove_finished_before(time.time() - _KEEP_SEC), SUBJECT)
        return 3600

    @property
    def _lease_end(self) -> float:
        return time.time() + self._store.config.current.router.lease_sec


def unknown(erasure_id: str) -> NotFound:
    return NotFound("unknown_erasure", f"there is no erasure {erasure_id[:128]!r}")


def _pause_after(waited_sec: float) -> float:
    return min(max(waited_sec / 10, _PAUSE_SEC[0]), _PAUSE_SEC[1])
