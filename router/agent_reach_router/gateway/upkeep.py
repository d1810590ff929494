"""What no single call does for itself: takeover, the end of stale holds, and retention."""

import asyncio
import contextlib
import time
from functools import partial

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import Conflict, NotFound
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.config import Config
from agent_reach_router.gateway import decisions
from agent_reach_router.gateway.decisions import CallRule
from agent_reach_router.gateway.gateway import TASK_ENDED, Gateway
from agent_reach_router.journal import call_reads, call_writes, quotas

_SWEEP_SEC = 0.5
_EXPIRED = Error("hold_expired", "nobody acted within router.hold_timeout_sec")


class CallUpkeep:
    def __init__(self, gateway: Gateway, config: Config) -> None:
        self._gateway = gateway
        self._journal = gateway.store.journal
        self._config = config

    def start(self, jobs: Jobs) -> None:
        for step in (self._sweep, self._remove_old, self._remove_stale_marks):
            jobs.repeat(step)

    async def _sweep(self) -> float:
        gateway, read = self._gateway, self._journal.read
        work: dict[str, CallRule] = {}
        for call_id in await read(call_reads.held_too_long(time.time())):
            work[call_id] = partial(decisions.drop_hold, _EXPIRED)
        for call_id in await read(call_reads.held_for_ended_tasks()):
            work[call_id] = partial(decisions.drop_hold, TASK_ENDED)
        is_settled = self._journal.has_been_up_for(self._config.current.router.lease_sec)
        if is_settled and not gateway.deliveries.stopping:
            for call_id, owner in await read(call_reads.abandoned(gateway.store.router_id)):
                work[call_id] = partial(decisions.take_over, owner)
        await asyncio.gather(*(self._change(call_id, rule) for call_id, rule in work.items()))
        await gateway.deliveries.pools.tidy(self._config.current.targets_by_id)
        return 0.01 if work else _SWEEP_SEC

    async def _remove_old(self) -> float:
        keep_sec = self._config.current.router.retention_days.calls * 86400
        call_ids = await self._journal.read(call_reads.ended_and_older_than(time.time() - keep_sec))
        if not call_ids:
            return min(max(keep_sec / 2, _SWEEP_SEC), 60)
        await self._journal.write(call_writes.delete(call_ids), "retention")
        return 0.01

    async def _remove_stale_marks(self) -> float:
        await self._journal.write(quotas.remove_stale(), "retention")
        return 3600

    async def _change(self, call_id: str, rule: CallRule) -> None:
        with contextlib.suppress(Conflict, NotFound):  # something else came first
            await self._gateway.change(call_id, rule)
