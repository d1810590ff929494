"""What no single task does for itself: the lease, takeover, expiry, and news from other routers.

Every router does all of it. Each change is a rule like any other, so when two routers attempt the
same one, the journal accepts the first and the second finds nothing left to do.
"""

import asyncio
import contextlib
import time
from functools import partial

from agent_reach.net.jobs import Jobs
from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, NotFound, Unavailable
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal import routers, task_reads, task_writes
from agent_reach_router.journal.script import MAX_BATCH, Script
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.store import labels_of
from agent_reach_router.tasks.stored_task import Entry, Rule

# Asking after many tasks takes longer, so it is done less often.
_NEWS_SEC_PER_TASK = 1e-4
_SWEEP_SEC = 0.5
_RETENTION_STEP = 200


class Upkeep:
    def __init__(self, engine: Engine, registry: RegistryWatcher, config: Config) -> None:
        self._engine = engine
        self._store = engine.store
        self._journal = engine.store.journal
        self._router_id = engine.store.router_id
        self._registry = registry
        self._config = config
        self._jobs = Jobs()
        self._last_seqs: dict[str, int] = {}
        self._has_lease = False
        self._may_have_missed_signals = False

    async def start(self) -> None:
        await self._renew_lease()
        self._has_lease = True
        self._jobs.supervise(self._journal.database.listen, self._on_news)
        for step in (
            self._renew_lease,
            self._hear_news,
            self._sweep,
            self._cancel_orphans,
            self._remove_old,
            self._forget_dead_routers,
        ):
            self._jobs.repeat(step)

    async def close(self) -> None:
        """Giving up the lease lets another router take over at once."""
        await self._jobs.stop()
        if self._has_lease:
            with contextlib.suppress(Unavailable):
                await self._journal.write(routers.give_up_lease(self._router_id))

    async def _renew_lease(self) -> float:
        lease_sec = self._config.current.router.lease_sec
        await self._journal.write(routers.renew_lease(self._router_id, lease_sec))
        return lease_sec / 4

    async def _forget_dead_routers(self) -> float:
        await self._journal.write(routers.forget_the_dead(), "retention")
        # With room for a router whose lease is longer, and which renews after a quarter of it.
        max_sec = 2 * self._config.current.router.lease_sec
        await self._journal.write(routers.shorten_leases(max_sec), "retention")
        return 60

    def _on_news(self, subjects: list[str]) -> None:
        for subject in subjects:
            task_id = subject.partition(" ")[2]
            self._engine.poke(task_id)
            self._store.watchers.look_again(task_id)

    async def _take_signals(self) -> None:
        if self._may_have_missed_signals:  # they were taken, and the reply was lost
            for task_id in self._engine.runs:
                self._engine.poke(task_id)
            self._may_have_missed_signals = False
        if await self._journal.read(routers.has_signals(self._router_id)):
            self._may_have_missed_signals = True
            for task_id in await self._journal.write(routers.take_signals(self._router_id)):
                self._engine.poke(task_id)
            self._may_have_missed_signals = False

    async def _hear_news(self) -> float:
        """Learn what other routers did to our tasks, and to those that our callers wait for."""
        await self._take_signals()
        watchers, runs = self._store.watchers, self._engine.runs
        watched = [
            each for each in watchers.task_ids if each not in runs or watchers.is_streamed(each)
        ]
        last_seqs = await self._journal.read(task_reads.last_seqs(watched)) if watched else {}
        for task_id in watched:
            if last_seqs.get(task_id) != self._last_seqs.get(task_id, -1):
                watchers.look_again(task_id)
        self._last_seqs = last_seqs
        return self._journal.database.poll_sec + _NEWS_SEC_PER_TASK * len(watched)

    async def _sweep(self) -> float:
        more = await self._apply(task_reads.held_too_long(time.time()), requests.expire_hold)
        is_settled = self._journal.has_been_up_for(self._config.current.router.lease_sec)
        if is_settled and not self._engine.stopping and self._registry.fleet.epoch is not None:
            abandoned = await self._journal.read(task_reads.abandoned(self._router_id))
            await asyncio.gather(
                *(self._change(task_id, partial(_take_over, owner)) for task_id, owner in abandoned)
            )
            more |= len(abandoned) == MAX_BATCH
        return 0 if more else _SWEEP_SEC

    async def _cancel_orphans(self) -> float:
        cancel = partial(requests.cancel, "its parent task has ended")
        if not await self._apply(task_reads.orphans(), cancel):
            await self._engine.ended_early.wait(_SWEEP_SEC)
        return 0.02

    async def _remove_old(self) -> float:
        """In small steps, so that no commit of live work waits long behind one."""
        keep_sec = self._config.current.router.retention_days.tasks * 86400
        script = task_reads.finished_before(time.time() - keep_sec, _RETENTION_STEP)
        if not (rows := await self._journal.read(script)):
            return min(max(keep_sec / 2, _SWEEP_SEC), 60)
        labels = [
            (label, row.created_at, row.task_id)
            for row in rows
            for label in labels_of(codec.from_json(row.record, TaskRecord))
        ]
        task_ids = [row.task_id for row in rows]
        await self._journal.write(task_writes.delete(task_ids, labels), "retention")
        return 0.01

    async def _apply(self, finder: Script[list[str]], rule: Rule) -> bool:
        """Says whether there may be more to do."""
        task_ids = await self._journal.read(finder)
        await asyncio.gather(*(self._change(task_id, rule) for task_id in task_ids))
        return len(task_ids) == MAX_BATCH

    async def _change(self, task_id: str, rule: Rule) -> None:
        with contextlib.suppress(Conflict, NotFound):  # it ended first
            await self._engine.change(await self._store.load(task_id), rule)


def _take_over(lapsed_owner: str, entry: Entry, settings: Settings, now: float) -> None:
    if entry.owner == lapsed_owner:
        entry.owner = None  # a live task without an owner goes to the router that commits it
        entry.tell("taken_over", {"from_router_id": lapsed_owner}, now)
