"""Carries claimed calls to their end: execution and the retry policy, attempt after attempt.

A request leaves only after the journal says that it may have. So whatever happens to this router,
the one that takes over knows whether the target can have seen it.
"""

import asyncio
import time
from collections.abc import Sequence
from random import Random

from agent_reach.net import tracing
from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach.protocol.tasks import Error
from agent_reach.server import log
from agent_reach.server.config import Config
from agent_reach.server.settings import Settings
from agent_reach_router.gateway import access, audit, holds, retry_policy, rules
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.execution import Outcome, Pool, Pools, withheld
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.gateway.store import CallStore
from agent_reach_router.journal.call_writes import Verdict
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.tasks.store import RETRY_SEC


class _LetGo(Exception):
    """Another router has the call now, or will have it once this one has stopped."""


def mark_sending(call: Call, plan: Plan, now: float) -> None:
    progress = call.progress
    progress.sending_since, progress.safe_to_repeat = now, plan.safe_to_repeat
    progress.is_read = plan.is_read


class Deliveries:
    def __init__(self, store: CallStore, config: Config) -> None:
        self.pools = Pools()
        # Each gives its call as it ended, or None if that is for another router to say.
        self.running: dict[str, asyncio.Task[Call | None]] = {}
        # No further request is then begun, because one that is cut off becomes `unknown`.
        self.stopping = False
        self._store = store
        self._config = config
        self._jobs = Jobs()
        self._random = Random()

    def start(self, call: Call, first: tuple[Plan, Pool] | None = None) -> None:
        """`first` is the plan of a call that has just been claimed, and the pool it has entered."""
        self.running[call.record.call_id] = self._jobs.spawn(self._deliver(call, first))

    async def close(self) -> None:
        await self._jobs.stop()
        await self.pools.close()

    async def _deliver(self, call: Call, first: tuple[Plan, Pool] | None) -> Call | None:
        try:
            while call.record.state == "running":
                settings = self._config.current
                outcome, first = await self._attempt(call, settings, first), None
                if outcome is None:
                    continue
                outcome = audit.screen(call, outcome)
                retry_policy.settle(call, outcome, settings, time.time(), self._random)
                await self._commit(call, settings)
            return call
        except _LetGo:
            return None
        finally:
            if self.running.get(call.record.call_id) is asyncio.current_task():
                del self.running[call.record.call_id]

    async def _attempt(
        self, call: Call, settings: Settings, first: tuple[Plan, Pool] | None
    ) -> Outcome | None:
        """None if a reload has come between: the call must be planned, or approved, again."""
        if first is None:
            try:
                target = access.enabled_target(call.target_id, settings)
                first = rules.plan(target, call.progress.body or {}), self.pools.enter(target)
            except AgentReachError as refusal:  # by a fallback's rules, or by reloaded ones
                detail = (
                    f"the rules of {call.target_id} refuse this call"
                    if refusal.errors
                    else refusal.detail
                )
                return withheld(refusal.code, detail)
        plan, pool = first
        try:
            if (pause_sec := call.progress.not_before - time.time()) > 0:
                await asyncio.sleep(pause_sec)
            if no_turn := await pool.connect():
                return no_turn
            try:
                current = self._config.current
                if current.targets_by_id.get(plan.target.id) != plan.target:
                    return None
                if holds.hold_unless_approved(call, current, time.time()):
                    await self._commit(call, current)
                    return None
                return await self._send(call, plan, pool, settings)
            finally:
                pool.disconnect()
        finally:
            pool.calls -= 1

    async def _send(self, call: Call, plan: Plan, pool: Pool, settings: Settings) -> Outcome:
        progress = call.progress
        if self.stopping and progress.sending_since is None:
            raise _LetGo
        try:
            access.check_sender(call, self._config.current)
        except AgentReachError as refusal:
            return withheld(refusal.code, refusal.detail)
        if not pool.circuit.lets_through(time.monotonic()):
            detail = f"{plan.target.id} keeps failing, so its breaker is open"
            return withheld("breaker_open", detail)
        announced = progress.safe_to_repeat, progress.is_read
        if progress.sending_since is None or announced != (plan.safe_to_repeat, plan.is_read):
            mark_sending(call, plan, time.time())
            is_new_here = progress.target_id is not None and not progress.tries
            verdict = await self._commit(
                call, settings, access.quotas(plan.target) if is_new_here else ()
            )
            if isinstance(verdict, OverQuota):
                return withheld("rate_limited", access.over_limit(verdict).detail)
        traceparent = tracing.child(progress.traceparent, call.record.call_id)
        headers = {"Idempotency-Key": call.record.call_id, **tracing.outward(traceparent)}
        try:
            outcome = await pool.send(plan, headers, settings.limits.max_nesting)
        except Exception as error:
            log.error("call_crashed", error, call_id=call.record.call_id)
            broke = Error("internal_error", "the router broke; see its log")
            outcome = Outcome("perhaps_applied", broke)
        pool.circuit.record(retry_policy.is_failure(outcome), time.monotonic())
        return outcome

    async def _commit(
        self, call: Call, settings: Settings, quotas: Sequence[Quota] = ()
    ) -> Verdict:
        while True:
            try:
                verdict = await self._store.commit(call, settings, quotas=quotas)
            except Unavailable:
                await asyncio.sleep(RETRY_SEC)
                continue
            if verdict == "stale":
                raise _LetGo
            return verdict
