"""The way in to calls: make one, wait for one, change one."""

import asyncio
import contextlib
import math
import time
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.net.jobs import Jobs
from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN, CallRequest, CallResolution, CallRetry, CallState
from agent_reach.protocol.errors import AgentReachError, Conflict, NotFound, Unavailable, reused
from agent_reach.protocol.tasks import FINAL, Error, Verdict
from agent_reach_hosting.access import check_acts_as
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Identity, Settings
from agent_reach_router.gateway import access, audit, claims, decisions, holds, repeats, rules
from agent_reach_router.gateway.call import Call, Origin
from agent_reach_router.gateway.claims import Claim, Found, Rivals
from agent_reach_router.gateway.decisions import CallRule
from agent_reach_router.gateway.delivery import Deliveries
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.gateway.store import CallStore
from agent_reach_router.journal import call_reads
from agent_reach_router.journal.call_writes import known_keys
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.journal.side_effects import Level
from agent_reach_router.redaction import Mask
from agent_reach_router.tasks import hop_tokens
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import Entry

TASK_ENDED = Error("task_ended", "its task ended before anyone had decided")
HOP_ENDED = Error("hop_ended", "its hop ended before anyone had decided")

# A flood of refusals must not fill the journal. Those past this rate are only answered.
_MAX_REFUSALS_PER_SEC = 100
# These only ask for the same request again.
_NOT_REFUSALS = "journal_unavailable", "settings_incomplete", "stopping"
_FIRST_POLL_SEC, _LONGEST_POLL_SEC = 0.02, 0.5
# A retry that asks for several things at once may ask for the outstanding ones a moment later.
_BEFORE_HOLDING_SEC = 0.5
_MAX_JOINED = 16
_PASSING_REFUSALS = {"rate_limited": 429, "target_busy": 429, "switched_off": 503}


class IncomingCall(NamedTuple):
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
    mask: Mask | None = None
    shown_under: str | None = None  # the rules, if a person has seen the call as a flow's step


def origin_in(entry: Entry, own: Level, **more: Any) -> Origin:
    record, levels = entry.record, (*entry.progress.levels, own)
    ids = record.task_id, record.root_task_id
    return Origin(*ids, scope=entry.call_scope, tree=entry.tree, levels=levels, **more)


class Gateway:
    def __init__(self, tasks: Engine, config: Config) -> None:
        self.store = CallStore(tasks)
        self.deliveries = Deliveries(self.store, config)
        self._tasks = tasks
        self._config = config
        self._closed = False
        self._refusals = (0, 0)  # a second, and how many were recorded in it
        self._jobs = Jobs()
        self._to_review: dict[str, bool] = {}  # trees under review, and whether to look again

    async def reach(
        self, asked: IncomingCall, settings: Settings, within: Within | None = None
    ) -> tuple[Call, bool]:
        """Claim a call and set it going, or find the one that it repeats. Also says which.

        A flow says itself what its call is `within`. Anyone else must prove that.
        """
        identity, now, is_flows = asked.identity, time.time(), within is not None
        request, place, traceparent = CallRequest(params=None), Within(), asked.traceparent

        def new_call() -> Call:
            what = identity.id, asked.target_id, asked.body, request
            return audit.new_call(*what, place.origin, traceparent, settings, now, place.mask)

        try:
            request = _read(asked)
            place = within or await self._within(request, identity, now)
            if place.traceparent and tracing.is_made_up(traceparent):
                traceparent = place.traceparent
            if place.origin and place.origin.scope:
                await self._check_settings(asked, request.action, place.origin, now)
            target = access.permit(identity, asked.target_id, request.action, settings)
            call = new_call()
            plan = rules.plan(target, call.progress.body or {})
            call.progress.is_write = not plan.is_read
            call.progress.shown_under = place.shown_under
            keys = repeats.keys(call, plan)
            claim = Claim(place.origin, call.progress.content, keys, may_hold=plan.holds_repeats)
            quotas, waiting = access.quotas(identity, target), call
            while True:
                waiting.run_id = request.task_id if is_flows else None
                send_off = partial(decisions.send_off, identity.id, place.left_sec)
                outcome = await self._claim(waiting, send_off, claim, quotas, plan)
                if outcome == "accepted":
                    return waiting, False
                waiting = call
                if not isinstance(outcome, Found):
                    continue
                first = outcome.first
                if first.record.state == "refused":
                    break
                if outcome.then == "refuse":
                    other = "a call with another action or other parameters"
                    raise reused("request_id", other, audit.without_notes(first.record))
                if outcome.then == "send_again":  # with the parameters that it first had
                    waiting, progress = first, first.progress
                    progress.origin, progress.joined, progress.is_detached = place.origin, [], False
                    progress.shown_under = place.shown_under or progress.shown_under
                elif await self._join(first, call):
                    return first, True
        except AgentReachError as refusal:
            await self.record_refusal(new_call(), refusal, settings)
            raise
        raise _replayed(first)

    async def find(
        self, scope: str, target_id: str, action: str | None, request_id: str
    ) -> Call | None:
        """The call that a task has made under this name, if it has."""
        key = repeats.named_in_task(scope, target_id, action, request_id).text
        call_id = (await self.store.journal.read(known_keys([key]))).get(key)
        return await self.original_of(await self.store.load(call_id)) if call_id else None

    async def original_of(self, call: Call) -> Call:
        """The call itself, unless a person has said that it is another."""
        while call.record.same_as:
            call = await self.store.load(call.record.same_as)
        return call

    async def record_refusal(
        self, call: Call, refusal: AgentReachError, settings: Settings
    ) -> None:
        second = int(time.monotonic())
        count = self._refusals[1] + 1 if self._refusals[0] == second else 1
        self._refusals = second, count
        if count <= _MAX_REFUSALS_PER_SEC and refusal.code not in _NOT_REFUSALS:
            script = None
            if refusal.code in _PASSING_REFUSALS and call.tree and (key := repeats.own_key(call)):
                script = partial(
                    claims.refuse, call, Claim(call.progress.origin, call.progress.content, [key])
                )
            audit.refuse(call, refusal, time.time())
            with contextlib.suppress(Unavailable):
                await self.store.commit(call, settings, script=script)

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
                    call = ended
                    continue
            else:  # it is held, or with another router
                await asyncio.sleep(min(pause_sec, left_sec))
                pause_sec = min(pause_sec * 1.5, _LONGEST_POLL_SEC)
            call = await self.store.load(call_id)
        return call

    async def change(self, call_id: str, rule: CallRule) -> Call:
        while True:
            call, settings = await self._load_to_decide(call_id), self._config.current
            rule(call, settings, time.time())
            if await self.store.commit(call, settings) == "accepted":
                if call.owner and not self._closed:
                    self.deliveries.start(call)
                return call

    async def approve(self, call_id: str, verdict: Verdict, by: str) -> Call:
        """Send a held call. If its like was sent since it was shown, it is held beside that."""
        while True:
            call = await self._load_to_decide(call_id)
            is_plain = call.record.hold is not None and call.record.hold.kind == "approval"
            decisions.approve(verdict, by, call, time.time())
            origin = call.waiters[-1] if call.waiters else None
            may_hold = is_plain and not call.progress.is_not_a_repeat and self._may_hold(call)
            call.progress.is_not_a_repeat |= not is_plain
            claim = Claim(origin, is_asked_for=False, may_hold=may_hold, minds_held=False)
            if await self._claim(call, partial(decisions.release, None), claim) == "accepted":
                return call

    async def retry(self, call_id: str, given: CallRetry, by: str) -> Call:
        """Send a dead letter again, or hold it if later work may have done the same."""
        while True:
            call = await self.store.load(call_id)
            call.progress.is_detached = await self._end_of_hop(call) is not None
            decisions.ask_again(given, by, call, time.time())
            claim = Claim(call.progress.origin, is_asked_for=False, may_hold=self._may_hold(call))
            send_off = partial(decisions.send_off, None, math.inf)
            if await self._claim(call, send_off, claim) == "accepted":
                return call

    async def resolve(self, call_id: str, given: CallResolution, by: str) -> Call:
        decisions.check_resolution(given)
        if given.same_as is None:
            return await self.change(call_id, partial(decisions.settle, given, by))
        while True:
            call = await self._load_to_decide(call_id)
            first = await self.original_of(await self.store.load(given.same_as))
            decisions.merge(given, by, first, call, time.time())
            merge = partial(claims.merge, call, first)
            if await self.store.commit(call, self._config.current, script=merge) == "accepted":
                await self._wait_with(first, call.waiters)
                self.review_holds(call.tree)
                return call

    def review_holds(self, tree: str | None) -> None:
        """An attempt has asked for earlier work again, which may leave a hold with no rival."""
        if tree is not None and not self._closed:
            if tree not in self._to_review:
                self._jobs.spawn(self._review_holds(tree))
            self._to_review[tree] = True

    async def close(self) -> None:
        self._closed = True
        await self._jobs.stop()
        await self.deliveries.close()

    async def is_for_attempt(self, call: Call, hop_token: str, identity: Identity) -> bool:
        """Whether that attempt could have got this call's record by repeating it."""
        request = CallRequest(task_id=hop_tokens.task_id_of(hop_token), hop_token=hop_token)
        origin = (await self._within(request, identity, time.time())).origin
        is_allowed = access.may_call(identity, call.record.target_id, call.record.action)
        return is_allowed and origin is not None and origin.tree == call.tree

    async def _within(self, request: CallRequest, identity: Identity, now: float) -> Within:
        if request.task_id is None:
            return Within()
        try:
            entry = await self._tasks.store.load(request.task_id)
        except NotFound:
            entry = None
        if request.hop_token is None:  # the id may be of the caller's own making
            record = entry and entry.record
            involved = record and {record.identity_id, *(each.agent_id for each in record.attempts)}
            if record and involved and identity.id in involved:
                return Within(Origin(record.task_id, record.root_task_id))
            return Within()
        if entry is None or not entry.is_flying(request.hop_token):
            raise Conflict("attempt_over", "this attempt is over, and may no longer act")
        attempt = entry.record.attempts[-1]
        check_acts_as(identity, attempt.agent_id)
        where = {"hop": attempt.hop, "attempt": attempt.attempt, "skill_id": attempt.skill_id}
        origin = origin_in(entry, entry.level_of(attempt), **where)
        left_sec, mask = entry.time_left_sec(now), entry.progress.mask
        return Within(origin, left_sec, entry.attempt_traceparent, mask)

    async def _check_settings(
        self, asked: IncomingCall, action: str | None, origin: Origin, now: float
    ) -> None:
        """A task's call waits for what a reload has left out, as a queued one does."""
        if cutoff := self._config.omissions.cutoff(asked.target_id, action, asked.identity.id, now):
            task = (await self._tasks.store.load(origin.task_id)).record
            if task.created_at.timestamp() < cutoff:
                detail = f"server.yaml has just lost what a call to {asked.target_id} needs"
                raise Unavailable("settings_incomplete", detail, retry_after_sec=_LONGEST_POLL_SEC)

    async def _claim(
        self,
        call: Call,
        send_off: CallRule,
        claim: Claim,
        quotas: Collection[Quota] = (),
        plan: Plan | None = None,
    ) -> claims.Outcome:
        """Commit the call, held if it may repeat an outstanding one, and start it if it is not."""
        rivals: list[Call] = []
        shown_under, is_approved = call.progress.shown_under, call.progress.is_approved
        may_wait = claim.is_asked_for
        while True:
            settings, now = self._config.current, time.time()
            call.progress.shown_under, call.progress.is_approved = shown_under, is_approved
            send_off(call, settings, now)
            if rivals:
                holds.hold_as_repeat(call, rivals, settings, now)
            outcome = await self._start(call, claim, quotas, None if call.revision else plan)
            if not isinstance(outcome, Rivals):
                return outcome
            if may_wait:
                await asyncio.sleep(_BEFORE_HOLDING_SEC)
            else:
                rivals = [await self.store.load(each) for each in outcome.call_ids]
            may_wait = False

    async def _start(
        self, call: Call, claim: Claim, quotas: Collection[Quota], plan: Plan | None
    ) -> claims.Outcome:
        """Raises if the call may not be made now. With a `plan`, it may leave at once."""
        if self.deliveries.stopping:
            raise Unavailable("stopping", "the router is stopping")
        commit = partial(self.store.claim, call, claim, self._config.current, [*quotas])
        call.progress.sending_since, outcome = None, None
        if plan is None or call.record.hold:
            outcome = await commit()
            if outcome == "accepted" and call.owner and not self._closed:
                self.deliveries.start(call)
        else:
            target = plan.target
            pool = self.deliveries.pools.enter(target)
            has_other_way = target.fallback or target.default_result is not msgspec.UNSET
            if not pool.must_wait:  # then one commit both claims and announces it
                self.deliveries.mark_sending(call, plan)
            try:
                outcome = await commit(only_as_repeat=pool.is_full and not has_other_way)
            finally:
                if outcome == "accepted" and not self._closed:
                    self.deliveries.start(call, (plan, pool))
                else:
                    pool.calls -= 1
                    self.deliveries.sending.pop(call.record.call_id, None)
            if outcome == "no_room":
                detail = f"{target.id} has max_queued ({target.max_queued}) calls waiting already"
                raise Unavailable("target_busy", detail, status=429)
        if isinstance(outcome, OverQuota):
            raise access.over_limit(outcome)
        if outcome == "taken_over":
            raise Unavailable("taken_over", "the flow's run has gone to another router")
        return outcome

    async def _join(self, first: Call, repeat: Call) -> bool:
        """False if the first was held for a task that has ended, so that its keys are free."""
        if await self._discard_if_orphaned(first):
            return False
        await self.store.tell(repeat, replace(first.record, deduplicated=True))
        await self._wait_with(first, repeat.waiters)
        self.review_holds(repeat.tree)
        return True

    async def _wait_with(self, call: Call, origins: list[Origin]) -> None:
        """These attempts now wait for a call that is held, so their tasks are held too."""

        def add(call: Call, settings: Settings, now: float) -> None:
            if call.record.hold is None:
                raise Conflict("hold_over", "this hold has been decided")
            joined = dict.fromkeys([*call.progress.joined, *origins])
            call.progress.joined = list(joined)[-_MAX_JOINED:]

        if call.record.state in OPEN and not {*origins} <= {*call.waiters}:
            with contextlib.suppress(Conflict):
                await self.change(call.record.call_id, add)

    async def _review_holds(self, tree: str) -> None:
        try:
            while self._to_review[tree]:
                self._to_review[tree] = False
                for call_id in await self.store.journal.read(call_reads.possible_repeats(tree)):
                    await self._lift_if_unrivalled(await self.store.load(call_id))
                await asyncio.sleep(_FIRST_POLL_SEC)
        except AgentReachError:
            pass  # the holds stand, and a person can decide them
        finally:
            del self._to_review[tree]

    async def _lift_if_unrivalled(self, call: Call) -> None:
        for origin in reversed(call.waiters):
            if await self.store.journal.read(claims.has_rivals(call, origin)):
                continue
            hold = call.record.hold
            if hold and hold.kind == "possible_repeat" and not await self._end_of_hop(call):
                call.progress.shown_under = None
                decisions.release(call.progress.sender_id, call, self._config.current, time.time())
                if await self._start(call, Claim(origin, is_asked_for=False), (), None) == "stale":
                    self.review_holds(call.tree)
            return

    def _may_hold(self, call: Call) -> bool:
        target = access.enabled_target(call.record.target_id, self._config.current)
        try:
            return rules.plan(target, call.progress.body or {}, checks_schema=False).holds_repeats
        except AgentReachError:  # so it will not be sent there
            return True

    async def _load_to_decide(self, call_id: str) -> Call:
        call = await self.store.load(call_id)
        if why := await self._discard_if_orphaned(call):
            raise Conflict("hold_over", why.detail)
        return call

    async def _discard_if_orphaned(self, call: Call) -> Error | None:
        """The sweep discards such calls too, but a moment later."""
        hold = call.record.hold
        why = await self._end_of_hop(call) if hold and call.waiters else None
        if hold is None or why is None or (why == HOP_ENDED and hold.kind != "possible_repeat"):
            return None
        decisions.drop_hold(why, call, self._config.current, time.time())
        await self.store.commit(call, self._config.current)
        return why

    async def _end_of_hop(self, call: Call) -> Error | None:
        """What has become of the hop that made the call, if it is over."""
        with contextlib.suppress(NotFound):
            if origin := call.progress.origin:
                entry = await self._tasks.store.load(origin.task_id)
                if entry.record.state not in FINAL:
                    return None if origin.hop in (None, entry.progress.hop) else HOP_ENDED
        return TASK_ENDED


def _replayed(refused: Call) -> Unavailable:
    """The long pause keeps a client from waiting it out, as it did not the first time."""
    error = refused.record.error or Error("rate_limited")
    status = _PASSING_REFUSALS[error.code]
    return Unavailable(error.code, error.detail, status=status, retry_after_sec=3600)


def _read(asked: IncomingCall) -> CallRequest:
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
