"""The way in to calls: make one, wait for one, change one."""

import asyncio
import contextlib
import math
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRequest, CallState
from agent_reach.protocol.errors import (
    AgentReachError,
    Conflict,
    NotFound,
    Unavailable,
)
from agent_reach.protocol.tasks import FINAL, Error
from agent_reach.server.access import check_acts_as
from agent_reach.server.config import Config
from agent_reach.server.settings import Identity, Settings
from agent_reach_router.gateway import access, audit, decisions, repeats, rules
from agent_reach_router.gateway.call import Call, Origin
from agent_reach_router.gateway.decisions import CallRule
from agent_reach_router.gateway.delivery import Deliveries, mark_sending
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.gateway.store import CallStore
from agent_reach_router.journal.call_writes import Key, Repeat, Verdict, known_keys
from agent_reach_router.journal.quotas import OverQuota
from agent_reach_router.tasks import hop_tokens
from agent_reach_router.tasks.engine import Engine

TASK_ENDED = Error("task_ended", "its task ended before anyone had decided")

# A flood of refusals must not fill the journal. Those past this rate are only answered.
_MAX_REFUSALS_PER_SEC = 100
_FIRST_POLL_SEC, _LONGEST_POLL_SEC = 0.02, 0.5


class Asked(NamedTuple):
    """A request to `/reach`, as it came."""

    identity: Identity
    target_id: str
    body: dict[str, Any]
    idempotency_key: str | None
    traceparent: str


class Within(NamedTuple):
    """The task that a call belongs to, if that can be shown."""

    origin: Origin | None = None
    left_sec: float = math.inf
    traceparent: str | None = None


class Gateway:
    def __init__(self, tasks: Engine, config: Config) -> None:
        self.store = CallStore(tasks)
        self.deliveries = Deliveries(self.store, config)
        self._tasks = tasks
        self._config = config
        self._closed = False
        self._refusals = (0, 0)  # a second, and how many were recorded in it

    async def reach(
        self, asked: Asked, settings: Settings, within: Within | None = None
    ) -> tuple[Call, bool]:
        """Claim a call and set it going, or find the one that it repeats. Also says which.

        A flow says itself what its call is `within`. Anyone else must prove that.
        """
        identity, now = asked.identity, time.time()
        request, origin, traceparent = CallRequest(params=None), None, asked.traceparent

        def new_call() -> Call:
            who, body = (identity.id, asked.target_id), asked.body
            return audit.new_call(*who, body, request, origin, traceparent, settings, now)

        try:
            request = _read(asked)
            origin, left_sec, task_trace = within or await self._origin(request, identity, now)
            if task_trace and tracing.is_made_up(traceparent):
                traceparent = task_trace
            target = access.permit(identity, asked.target_id, request.action, settings)
            call = new_call()
            call.run_id = request.task_id if within else None
            plan = rules.plan(target, call.progress.body or {})
            _begin(call, plan, identity, left_sec, settings, now)
            keys = repeats.keys(call, plan)
            while isinstance(
                same := await self._claim(call, plan, identity, keys, settings), Repeat
            ):
                if found := await self._repeat(same.call_id, call, identity, left_sec, settings):
                    return found
            return call, False
        except AgentReachError as refusal:
            await self.record_refusal(new_call(), refusal, settings)
            raise

    async def find(
        self, scope: str, target_id: str, action: str | None, request_id: str
    ) -> Call | None:
        """The call that a task has made under this name, if it has."""
        key = repeats.named_in_task(scope, target_id, action, request_id).text
        call_id = (await self.store.journal.read(known_keys([key]))).get(key)
        return await self.store.load(call_id) if call_id else None

    async def record_refusal(
        self, call: Call, refusal: AgentReachError, settings: Settings
    ) -> None:
        second = int(time.monotonic())
        count = self._refusals[1] + 1 if self._refusals[0] == second else 1
        self._refusals = second, count
        if count <= _MAX_REFUSALS_PER_SEC and refusal.code != "journal_unavailable":
            audit.refuse(call, refusal, time.time())
            with contextlib.suppress(Unavailable):
                await self.store.commit(call, settings)

    async def wait(
        self, call: Call, while_in: Collection[CallState], timeout_sec: float | None
    ) -> Call:
        """The call once it has left those states, or as it stands when the time is up."""
        call_id, pause_sec = call.record.call_id, _FIRST_POLL_SEC
        deadline = math.inf if timeout_sec is None else time.monotonic() + timeout_sec
        while call.record.state in while_in and not self._closed:
            if (left_sec := deadline - time.monotonic()) <= 0:
                break
            if delivery := self.deliveries.running.get(call_id):
                await asyncio.wait([delivery], timeout=timeout_sec and left_sec)
                if delivery.done() and not delivery.cancelled() and (ended := delivery.result()):
                    return ended
            else:  # it is held, or with another router
                await asyncio.sleep(min(pause_sec, left_sec))
                pause_sec = min(pause_sec * 1.5, _LONGEST_POLL_SEC)
            call = await self.store.load(call_id)
        return call

    async def change(self, call_id: str, rule: CallRule) -> Call:
        while True:
            call, settings = await self.store.load(call_id), self._config.current
            if await self._discard_if_orphaned(call, settings):
                raise Conflict("hold_over", TASK_ENDED.detail)
            rule(call, settings, time.time())
            if await self.store.commit(call, settings) == "accepted":
                if call.owner and not self._closed:
                    self.deliveries.start(call)
                return call

    async def drain(self, timeout_sec: float) -> None:
        """A request that is cut off becomes `unknown`, so those under way get time to finish."""
        self.deliveries.stopping = True
        if self.deliveries.running:
            await asyncio.wait(self.deliveries.running.values(), timeout=timeout_sec)
        self._closed = True
        await self.deliveries.close()

    async def is_for_attempt(self, call: Call, hop_token: str, identity: Identity) -> bool:
        """Whether that attempt could have got this call's record by repeating it."""
        request = CallRequest(task_id=hop_tokens.task_id_of(hop_token), hop_token=hop_token)
        origin = (await self._origin(request, identity, time.time())).origin
        is_allowed = access.may_call(identity, call.record.target_id, call.record.action)
        return is_allowed and origin is not None and origin.scope == call.scope

    async def _origin(self, request: CallRequest, identity: Identity, now: float) -> Within:
        if request.task_id is None:
            return Within()
        try:
            entry = await self._tasks.store.load(request.task_id)
        except NotFound:
            entry = None
        if request.hop_token is None:  # the id may be of the caller's own making
            record = entry and entry.record
            involved = record and {record.identity_id, *(each.agent_id for each in record.attempts)}
            return Within(Origin() if involved and identity.id in involved else None)
        if entry is None or not entry.is_flying(request.hop_token):
            raise Conflict("attempt_over", "this attempt is over, and may no longer act")
        attempt = entry.record.attempts[-1]
        check_acts_as(identity, attempt.agent_id)
        origin = Origin(attempt.hop, attempt.attempt, attempt.skill_id, entry.call_scope)
        return Within(origin, entry.remaining_sec(now), entry.attempt_traceparent)

    async def _claim(
        self, call: Call, plan: Plan, identity: Identity, keys: list[Key], settings: Settings
    ) -> Verdict:
        """Commit the call, and start it unless it is held. Raises if it may not be made now."""
        if self.deliveries.stopping:
            raise Unavailable("stopping", "the router is stopping")
        target, verdict = plan.target, None
        pool, is_held = self.deliveries.pools.enter(target), call.record.hold is not None
        has_no_way = (
            not is_held
            and pool.is_full
            and not target.fallback
            and target.default_result is msgspec.UNSET
        )
        call.progress.sending_since = None
        if not is_held and not pool.must_wait:  # then one commit both claims and announces it
            mark_sending(call, plan, time.time())
        try:
            quotas = access.quotas(identity, target)
            verdict = await self.store.commit(
                call, settings, keys=keys, quotas=quotas, only_as_repeat=has_no_way
            )
        finally:
            if verdict == "accepted" and not is_held and not self._closed:
                self.deliveries.start(call, (plan, pool))
            else:
                pool.calls -= 1
        if isinstance(verdict, OverQuota):
            raise access.over_limit(verdict)
        if verdict == "taken_over":
            raise Unavailable("taken_over", "the flow's run has gone to another router")
        if verdict == "no_room":
            detail = f"{target.id} has max_queued ({target.max_queued}) calls waiting already"
            raise Unavailable("target_busy", detail, status=429)
        return verdict

    async def _repeat(
        self, call_id: str, repeat: Call, identity: Identity, left_sec: float, settings: Settings
    ) -> tuple[Call, bool] | None:
        """Only a call that failed is sent again, and with the parameters that it first had.

        None if the first was held for a task that has ended, so that its keys are free again.
        """
        while True:
            first = await self.store.load(call_id)
            repeats.check_same(first, repeat)
            if await self._discard_if_orphaned(first, settings) or first.record.error == TASK_ENDED:
                return None
            if first.record.state != "failed":
                await self.store.tell(repeat, replace(first.record, deduplicated=True))
                if first.record.hold and first.scope and first.record.task_id:
                    await self._tasks.remind(first.record.task_id)
                return first, True
            target = access.enabled_target(first.record.target_id, settings)
            plan = rules.plan(target, first.progress.body or {})
            first.run_id = repeat.run_id
            _begin(first, plan, identity, left_sec, settings, time.time())
            if await self._claim(first, plan, identity, [], settings) == "accepted":
                return first, False

    async def _discard_if_orphaned(self, call: Call, settings: Settings) -> bool:
        """The sweep discards the held calls of ended tasks too, but a moment later."""
        if not call.record.hold or not call.scope or not call.record.task_id:
            return False
        with contextlib.suppress(NotFound):
            if (await self._tasks.store.load(call.record.task_id)).record.state not in FINAL:
                return False
        decisions.drop_hold(TASK_ENDED, call, settings, time.time())
        await self.store.commit(call, settings)
        return True


def _begin(
    call: Call, plan: Plan, sender: Identity, left_sec: float, settings: Settings, now: float
) -> None:
    """Send the call off, or hold it. One that a person has sent off before needs no approval."""
    call.send_off(sender.id, min(plan.target.retry.max_elapsed_ms / 1000, left_sec), now)
    if plan.approval_required and not call.record.interventions:
        audit.hold(call, plan, settings, now)


def _read(asked: Asked) -> CallRequest:
    body = asked.body
    if asked.idempotency_key and body.get("request_id") is None:
        body = body | {"request_id": asked.idempotency_key.encode(errors="replace").decode()}
    request = codec.convert(body, CallRequest)
    if request.hop_token is not None:
        task_id = hop_tokens.task_id_of(request.hop_token)
        if request.task_id not in (None, task_id):
            raise Conflict("attempt_over", "this hop_token is not for this task_id")
        request.task_id = task_id
    return request
