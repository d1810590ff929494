"""Carries claimed calls to their end: execution and the retry policy, attempt after attempt.

A request leaves only after the journal says that it may have. So whatever happens to this router,
the one that takes over knows whether the target can have seen it.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.net.jobs import Jobs, is_cancelled
from agent_reach.protocol.effects import Effect
from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_router.gateway import access, audit, holds, retry_policy, rules
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.execution import Outcome, Pool, Pools, withheld
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.gateway.store import CallStore
from agent_reach_router.journal.call_writes import Verdict
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.tasks.store import RETRY_SEC

_BROKE = Error("internal_error", "the router broke; see its log")
_LAST_COMMIT_SEC = 5
_LOOK_AGAIN_SEC = 0.25


class _LetGo(Exception):
    """Another router has the call now, or will have it once this one has stopped."""


class Deliveries:
    def __init__(self, store: CallStore, config: Config) -> None:
        self.pools = Pools(config.current.tls.trust)
        # Each gives its call as it ended, or None if that is for another router to say.
        self.running: dict[str, asyncio.Task[Call | None]] = {}
        # No further request is then begun, because one that is cut off becomes `unknown`.
        self.stopping = False
        # The calls that the journal shows as sending, each with what its request has done so far.
        self.sending: dict[str, Effect] = {}
        self._store = store
        self._config = config
        self._jobs = Jobs()
        self._random = Random()

    def start(self, call: Call, first: tuple[Plan, Pool] | None = None) -> None:
        """`first` is the plan of a call that has just been claimed, and the pool it has entered."""
        self.running[call.record.call_id] = self._jobs.spawn(self._deliver(call, first))

    def mark_sending(self, call: Call, plan: Plan) -> None:
        progress = call.progress
        progress.sending_since, progress.safe_to_repeat = time.time(), plan.safe_to_repeat
        progress.is_read = plan.is_read
        self.sending[call.record.call_id] = "not_applied"

    async def finish_requests(self) -> None:
        """Begin no more, and give those under way all the time that their targets allow them."""
        self.stopping = True
        deadline = time.monotonic() + self.pools.longest_request_sec + _LAST_COMMIT_SEC
        while self.sending and time.monotonic() < deadline:  # noqa: ASYNC110 (only when stopping)
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        self.stopping = True
        await self._jobs.stop()
        await self.pools.close()

    async def _deliver(self, call: Call, first: tuple[Plan, Pool] | None) -> Call | None:
        call_id = call.record.call_id
        try:
            while call.record.state == "running":
                if first is None:
                    await self._wait_for_settings(call)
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
        except (Exception, asyncio.CancelledError) as error:
            if is_cancelled():
                raise
            log.error("call_crashed", error, call_id=call_id)
            with contextlib.suppress(_LetGo):
                await self._end_after_crash(call_id)
            return None
        finally:
            if self.running.get(call_id) is asyncio.current_task():
                del self.running[call_id]
                self.sending.pop(call_id, None)

    async def _end_after_crash(self, call_id: str) -> None:
        """From the journal's copy, because ours may be half changed."""
        while True:
            try:
                call = await self._store.load(call_id)
                break
            except Unavailable:
                await asyncio.sleep(RETRY_SEC)
        if call.owner != self._store.router_id:
            return
        effect = self.sending.get(call_id, "not_applied")
        retry_policy.give_up(call, effect, _BROKE, time.time())
        try:
            await self._commit(call, self._config.current)
        except _LetGo:
            raise
        except Exception:  # what broke may be the making of its webhook
            await self._commit(call, replace(self._config.current, webhooks=()))

    async def _wait_for_settings(self, call: Call) -> None:
        if self._lacks_settings(call) and call.progress.sending_since is not None:
            call.progress.sending_since = None
            await self._commit(call, self._config.current)
        while self._lacks_settings(call):
            await asyncio.sleep(_LOOK_AGAIN_SEC)
            call.progress.retry_until += _LOOK_AGAIN_SEC

    def _lacks_settings(self, call: Call) -> bool:
        record, omissions, now = call.record, self._config.omissions, time.time()
        sent_off_at = record.interventions[-1].at if record.interventions else record.created_at
        return any(
            sent_off_at.timestamp()
            < omissions.cutoff(target_id, record.action, call.progress.sender_id, now)
            for target_id in {record.target_id, call.target_id}
        )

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
                if self.stopping:
                    raise _LetGo
                return no_turn
            try:
                current = self._config.current
                is_outdated = current.targets_by_id.get(plan.target.id) != plan.target
                if is_outdated or self._lacks_settings(call):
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
            self.mark_sending(call, plan)
            is_new_here = progress.target_id is not None and not progress.tries
            verdict = await self._commit(
                call, settings, access.quotas(plan.target) if is_new_here else ()
            )
            if isinstance(verdict, OverQuota):
                return withheld("rate_limited", access.over_limit(verdict).detail)
        traceparent = tracing.child(progress.traceparent, call.record.call_id)
        key = (
            f'"{call.record.call_id}"' if plan.target.quote_idempotency_key else call.record.call_id
        )
        headers = {"Idempotency-Key": key, **tracing.outward(traceparent)}
        self.sending[call.record.call_id] = "perhaps_applied"
        outcome = await pool.send(plan, headers, settings.limits.max_nesting)
        self.sending[call.record.call_id] = outcome.effect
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
            if call.progress.sending_since is None:
                self.sending.pop(call.record.call_id, None)
            return verdict
