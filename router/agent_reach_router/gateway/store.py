"""Commits calls, and tells the log, the webhooks and the task of what was committed."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord
from agent_reach.protocol.errors import NotFound, Unavailable, missing_extra
from agent_reach_hosting import log
from agent_reach_hosting.settings import Settings
from agent_reach_router import metrics, webhooks
from agent_reach_router.gateway import audit, claims
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.claims import Claim
from agent_reach_router.journal import call_reads, call_writes
from agent_reach_router.journal.call_writes import CallChange, CallRow, Key, Verdict
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.journal.script import Script
from agent_reach_router.journal.task_writes import EventRow
from agent_reach_router.tasks.engine import Engine

if TYPE_CHECKING:
    from agent_reach_router.journal.redis_quotas import RedisQuotas

# A call that holds a task expires a little after it, so that the task is the one to time out.
_AFTER_THE_TASK_SEC = 30


def no_such_call(call_id: str) -> NotFound:
    return NotFound("unknown_call", f"there is no call {call_id!r}")


class CallStore:
    def __init__(self, tasks: Engine) -> None:
        self.journal = tasks.store.journal
        self.router_id = tasks.store.router_id
        self._tasks = tasks
        self._redis: RedisQuotas | None = None

    def open(self, settings: Settings) -> None:
        if (url := settings.router.rate_limit_store) != "journal":
            try:
                from agent_reach_router.journal.redis_quotas import RedisQuotas
            except ImportError:
                raise missing_extra("redis") from None
            self._redis = RedisQuotas(url)

    async def close(self) -> None:
        if self._redis is not None:
            await self._redis.close()

    async def load(self, call_id: str) -> Call:
        stored = await self.journal.read(call_reads.one(call_id))
        if stored is None:
            raise no_such_call(call_id)
        return Call.of(stored)

    async def commit(
        self,
        call: Call,
        settings: Settings,
        *,
        quotas: Sequence[Quota] = (),
        script: Callable[[CallChange], Script[Verdict]] | None = None,
    ) -> Verdict:
        """`script` stands in for the plain write, where more belongs in the same transaction."""
        change = self._change_of(call, settings, quotas)
        if script:
            verdict = await self.journal.transact(script(change), change.subjects)
        else:
            verdict = await self._spend(change) or await self._save(change)
        if verdict == "accepted":
            await self._committed(call, change, settings)
        return verdict

    async def claim(
        self,
        call: Call,
        claim: Claim,
        settings: Settings,
        quotas: Sequence[Quota],
        *,
        only_as_repeat: bool = False,
    ) -> claims.Outcome:
        """Commit the call unless it is, or may be, an earlier one."""
        change = self._change_of(call, settings, quotas)
        change.keys, change.only_as_repeat = () if call.revision else claim.keys, only_as_repeat

        async def in_full(change: CallChange) -> claims.Outcome:
            script = claims.claim(call, claim, replace(change, takes_keys_over=True))
            return await self.journal.transact(script, change.subjects)

        if self._redis is not None and change.quotas and not only_as_repeat:
            texts = [key.text for key in change.keys]
            is_known = bool(texts) and bool(await self.journal.read(call_writes.known_keys(texts)))
            if (
                is_known
                and (found := await in_full(replace(change, only_as_repeat=True))) != "no_room"
            ):
                return found
            if over := await self._spend(change, () if is_known else change.keys):
                return over
        # Outside a tree only a key can make a call a repeat, and most calls have a new one.
        outcome: claims.Outcome = "known" if call.tree else await self._save(change)
        if outcome == "known":
            outcome = await in_full(change)
        if outcome == "accepted":
            await self._committed(call, change, settings)
        return outcome

    def _change_of(self, call: Call, settings: Settings, quotas: Sequence[Quota]) -> CallChange:
        record, was = call.record, call.committed_state
        call.owner = self.router_id if record.state == "running" else None
        change = CallChange(self.router_id, _row(call), quotas=quotas)
        change.only_while_driving = call.run_id
        if "awaiting_approval" in (was, record.state):
            change.signalled_tasks = {each.task_id for each in call.waiters}
        change.has_failed = bool(call.tree and record.failure)
        # Nothing was sent and nobody said no, so a retry of the task may ask afresh.
        is_dropped = was == "awaiting_approval" and record.state == "discarded"
        change.frees_keys = is_dropped and not record.same_as
        if _is_news(call) and (event := _webhook_event(call)):
            shown = audit.without_notes(audit.shown(call, settings))
            change.messages = webhooks.messages(settings, event, shown, time.time())
        return change

    def _save(self, change: CallChange) -> Awaitable[Verdict]:
        return self.journal.write_batched(call_writes.save, change)

    async def _spend(self, change: CallChange, keys: Sequence[Key] = ()) -> OverQuota | None:
        """In Redis, if that is where quotas are. While it is away, the journal counts instead."""
        if self._redis is not None and change.quotas:
            spent = await self._redis.spend(change.quotas, keys)
            if isinstance(spent, OverQuota):
                return spent
            if spent == "spent":
                change.quotas = ()
        return None

    async def _committed(self, call: Call, change: CallChange, settings: Settings) -> None:
        record, is_news = call.record, _is_news(call)
        call.revision, call.committed_state, call.run_id = call.revision + 1, record.state, None
        call.committed_hold_id = record.hold.hold_id if record.hold else None
        if is_news:
            _measure(call, settings)
            await self.tell(call, record)
        for task_id in change.signalled_tasks:
            self._tasks.poke(task_id)

    async def tell(self, call: Call, record: CallRecord) -> None:
        """Put `record` in the log, and on the timeline of the task that `call` belongs to."""
        summary, origin = audit.summary(record), call.progress.origin
        if record.deduplicated:
            metrics.call_repeats[record.target_id,].inc()
        log.info("call", task_id=call.record.task_id, **summary)
        if origin:
            event = EventRow(
                time.time(), "call", origin.hop, origin.attempt, codec.to_json(summary)
            )
            with contextlib.suppress(Unavailable):  # the call itself is on record
                await self._tasks.store.add_notes(origin.task_id, [event])


def _measure(call: Call, settings: Settings) -> None:
    """A dead letter that is sent again ends more than once, but has only one span."""
    record = call.record
    if record.duration_ms is None:
        return
    took_sec, began = record.duration_ms / 1000, record.created_at.timestamp()
    target_id = record.target_id if record.target_id in settings.targets_by_id else "other"
    metrics.call_seconds[target_id, record.state].observe(took_sec)
    was_dead_letter = any(each.action in ("retry", "discard") for each in record.interventions)
    if tracing.is_on() and not was_dead_letter and not record.findings:
        keys = "call_id", "identity_id", "action", "state", "attempt_count", "served_by"
        tracing.record(
            f"call {target_id}",
            "client",
            call.progress.traceparent,
            record.call_id,
            (began, began + took_sec),
            {key: getattr(record, key) for key in keys},
            record.error.code if record.error else None,
        )


def _is_news(call: Call) -> bool:
    record = call.record
    is_new_hold = record.hold is not None and record.hold.hold_id != call.committed_hold_id
    return is_new_hold or record.state not in (call.committed_state, "running")


def _row(call: Call) -> CallRow:
    record, hold = call.record, call.record.hold
    held_task_id = call.waiters[0].task_id if hold and call.waiters else None
    return CallRow(
        record.call_id,
        record.identity_id,
        record.target_id,
        record.task_id,
        call.progress.origin.skill_id if call.progress.origin else None,
        record.created_at.timestamp(),
        call.revision + 1,
        record.state,
        call.owner,
        hold.expires_at.timestamp() + _AFTER_THE_TASK_SEC * bool(held_task_id) if hold else None,
        held_task_id,
        codec.to_json(call.progress),
        codec.to_json(record),
        call.tree,
        None if record.same_as else record.effect,
        hold.kind if hold else None,
    )


def _webhook_event(call: Call) -> str | None:
    if call.record.state in DEAD_LETTERS:
        return "dead_letter"
    return "held" if call.record.hold and not call.waiters else None  # else its task tells
