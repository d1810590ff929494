"""What no record does for itself: the lease, takeover, due times, retention and others' news.

Every router does all of it. Each change is a rule like any other, so when two routers attempt the
same one, the journal accepts the first and the second finds nothing left to do. Each loop reads an
index of what needs doing, so a record that only waits costs none of them anything.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, Generic

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import Conflict, Unavailable
from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.store import Store, T
from agent_reach_router.durable.supervisor import Supervisor
from agent_reach_router.journal import records, routers
from agent_reach_router.journal.script import MAX_BATCH

# Asking after many records takes longer, so it is done less often.
_POLL_SEC_PER_RECORD = 1e-4
_HANDOVER_POLL_SEC = 0.02
_SWEEP_SEC = 0.5
_BUSY_SWEEP_SEC = 0.01


class Maintenance:
    def __init__(
        self, tasks: Supervisor[Any], calls: Supervisor[Any], expects_handovers: Callable[[], bool]
    ) -> None:
        self._adopt, self._expects_handovers = tasks.adopt, expects_handovers
        self._tables = {each.store.table.noun: _Sweeper(each) for each in (tasks, calls)}
        self._tasks = tasks.store
        self._journal, self._router_id = tasks.store.journal, tasks.store.router_id
        self._jobs = Jobs()
        self._has_lease = self._may_have_missed_wakeups = False

    async def start(self) -> None:
        await self._renew_lease()
        self._has_lease = True
        self._jobs.supervise(self._journal.database.listen, self._on_news)
        for step in (self._renew_lease, self._take_wakeups, self._forget_dead_routers):
            self._jobs.repeat(step)
        for each in self._tables.values():
            for step in (each.take_over, each.run_due, each.poll_watched, each.remove_old):
                self._jobs.repeat(step)

    async def close(self) -> None:
        """Giving up the lease lets another router take over at once."""
        await self._jobs.stop()
        if self._has_lease:
            with contextlib.suppress(Unavailable):
                await self._journal.write(routers.give_up_lease(self._router_id))

    async def _renew_lease(self) -> float:
        lease_sec = self._tasks.config.current.router.lease_sec
        await self._journal.write(routers.renew_lease(self._router_id, lease_sec))
        return lease_sec / 4

    async def _forget_dead_routers(self) -> float:
        await self._journal.write(routers.forget_the_dead(), "retention")
        # With room for a router whose lease is longer, and which renews after a quarter of it.
        max_sec = 2 * self._tasks.config.current.router.lease_sec
        await self._journal.write(routers.shorten_leases(max_sec), "retention")
        return 60

    def _on_news(self, subjects: list[str]) -> None:
        for subject in subjects:
            noun, _, its_id = subject.partition(" ")
            store = self._tables[noun].store
            store.watchers.notify(its_id)
            if wake := store.wakers.get(its_id):
                wake()

    async def _take_wakeups(self) -> float:
        """Learn what other routers did to our tasks. Nobody changes a call that has an owner."""
        journal, router_id = self._journal, self._router_id
        if self._may_have_missed_wakeups:  # they were taken, and the reply was lost
            await self._wake(await journal.read(records.owned(self._tasks.table, router_id)))
            for wake in self._tasks.wakers.values():
                wake()
            self._may_have_missed_wakeups = False
        if await journal.read(routers.has_wakeups(router_id)):
            self._may_have_missed_wakeups = True
            await self._wake(await journal.write(routers.take_wakeups(router_id)))
            self._may_have_missed_wakeups = False
        return _HANDOVER_POLL_SEC if self._expects_handovers() else journal.database.poll_sec

    async def _wake(self, task_ids: Collection[str]) -> None:
        for task_id in task_ids:
            self._tasks.wake(task_id)
        await self._adopt(task_ids)


class _Sweeper(Generic[T]):
    """The loops over one table."""

    def __init__(self, supervisor: Supervisor[T]) -> None:
        self.store: Store[T] = supervisor.store
        self._supervisor = supervisor
        self._journal = self.store.journal
        self._versions: dict[str, int] = {}

    async def take_over(self) -> float:
        store, supervisor = self.store, self._supervisor
        is_settled = self._journal.has_been_up_for(store.config.current.router.lease_sec)
        if not is_settled or not supervisor.may_take_over:
            return _SWEEP_SEC
        owners = await self._journal.read(records.abandoned(store.table, store.router_id))

        def rule(stored: T, settings: Settings, now: float) -> None:
            if stored.owner != owners[stored.id]:
                raise Conflict("taken_over", "another router was first")
            stored.owner = None
            supervisor.on_takeover(owners[stored.id], stored, settings, now)

        await self._for_each(list(owners), partial(supervisor.change, rule=rule))
        return 0 if len(owners) == MAX_BATCH else _SWEEP_SEC

    async def run_due(self) -> float:
        ids = await self._journal.read(records.due(self.store.table, time.time()))
        await self._for_each(ids, self._supervisor.on_due)
        if len(ids) < MAX_BATCH:
            await self.store.has_due.wait(_SWEEP_SEC)
        return _BUSY_SWEEP_SEC

    async def poll_watched(self) -> float:
        """Learn what other routers did to the records that our callers wait for."""
        watchers, runs = self.store.watchers, self._supervisor.runs
        ids = [each for each in watchers.ids if each not in runs or watchers.is_streamed(each)]
        versions = await self._journal.read(records.versions(self.store.table, ids)) if ids else {}
        for its_id in ids:
            if versions.get(its_id) != self._versions.get(its_id, -1):
                watchers.notify(its_id)
        self._versions = versions
        return self._journal.database.poll_sec + _POLL_SEC_PER_RECORD * len(ids)

    async def remove_old(self) -> float:
        """In small steps, so that no commit of live work waits long behind one."""
        store = self.store
        keep_sec = (
            getattr(store.config.current.router.retention_days, f"{store.table.noun}s") * 86400
        )
        if await store.remove_older_than(time.time() - keep_sec):
            return _BUSY_SWEEP_SEC
        return float(min(max(keep_sec / 2, _SWEEP_SEC), 60))

    async def _for_each(self, ids: list[str], act: Callable[[T], Awaitable[object]]) -> None:
        async def one(its_id: str) -> None:
            with contextlib.suppress(Conflict):  # something else came first
                if stored := await self.store.find(its_id):
                    await act(stored)

        await asyncio.gather(*map(one, ids))
