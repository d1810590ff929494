"""Commits calls, and tells the log, the webhooks and the task of what was committed."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord
from agent_reach.protocol.errors import NotFound, Unavailable, missing_extra
from agent_reach.server import log
from agent_reach.server.settings import Settings
from agent_reach_router import metrics, webhooks
from agent_reach_router.gateway import audit
from agent_reach_router.gateway.call import Call, Progress
from agent_reach_router.journal import call_reads, call_writes
from agent_reach_router.journal.call_reads import StoredCall
from agent_reach_router.journal.call_writes import CallChange, CallRow, Key, Verdict
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.journal.task_writes import EventRow
from agent_reach_router.tasks.engine import Engine

if TYPE_CHECKING:
    from agent_reach_router.journal.redis_quotas import RedisQuotas

# A call that holds a task expires a little after it, so that the task is the one to time out.
_AFTER_THE_TASK_SEC = 30


def no_such_call(call_id: str) -> NotFound:
    return NotFound("unknown_call", f"there is no call {call_id!r}")


def from_stored(stored: StoredCall) -> Call:
    row = stored.row
    record = codec.from_json(row.record, CallRecord)
    record.repeat_count = stored.repeats
    return Call(
        record, codec.from_json(row.progress, Progress), row.revision, row.owner, record.state
    )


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
        return from_stored(stored)

    async def commit(
        self,
        call: Call,
        settings: Settings,
        *,
        keys: Sequence[Key] = (),
        quotas: Sequence[Quota] = (),
        only_as_repeat: bool = False,
    ) -> Verdict:
        record, was = call.record, call.committed_state
        is_news = record.state not in (was, "running")
        call.owner = self.router_id if record.state == "running" else None
        change = CallChange(self.router_id, _row(call), keys, quotas, (), only_as_repeat)
        change.only_while_driving = call.run_id
        change.signals_task = bool(call.scope) and "awaiting_approval" in (was, record.state)
        # Nothing was sent and nobody said no, so a retry of the task may ask afresh.
        change.frees_keys = was == "awaiting_approval" and record.state == "discarded"
        if is_news and (event := _webhook_event(call)):
            change.messages = webhooks.messages(
                settings, event, audit.shown(call, settings), time.time()
            )
        verdict = await self._save(change)
        if verdict == "accepted":
            call.revision, call.committed_state = call.revision + 1, record.state
            call.run_id = None
            if is_news:
                _measure(call, settings)
                await self.tell(call, record)
            if change.signals_task and record.task_id:
                self._tasks.poke(record.task_id)
        return verdict

    async def _save(self, change: CallChange) -> Verdict:
        """While Redis is away, the journal counts in its place."""
        if self._redis is not None and change.quotas and not change.only_as_repeat:
            texts = [key.text for key in change.keys]
            if not texts or not await self.journal.read(call_writes.known_keys(texts)):
                spent = await self._redis.spend(change.quotas, change.keys)
                if isinstance(spent, OverQuota):
                    return spent
                if spent == "spent":
                    change.quotas = ()
        return await self.journal.write_batched(call_writes.save, change)

    async def tell(self, call: Call, record: CallRecord) -> None:
        """Put `record` in the log, and on the timeline of the task that `call` belongs to."""
        summary, task_id, origin = audit.summary(record), call.record.task_id, call.progress.origin
        if record.deduplicated:
            metrics.call_repeats[record.target_id,].inc()
        log.info("call", task_id=task_id, **summary)
        if task_id and origin:
            event = EventRow(
                time.time(), "call", origin.hop, origin.attempt, codec.to_json(summary)
            )
            with contextlib.suppress(Unavailable):  # the call itself is on record
                await self._tasks.store.add_notes(task_id, [event])


def _measure(call: Call, settings: Settings) -> None:
    """A dead letter that is sent again ends more than once, but has only one span."""
    record = call.record
    if record.duration_ms is None:
        return
    took_sec, began = record.duration_ms / 1000, record.created_at.timestamp()
    target_id = record.target_id if record.target_id in settings.targets_by_id else "other"
    metrics.call_seconds[target_id, record.state].observe(took_sec)
    if tracing.is_on() and not any(
        each.action in ("retry", "discard") for each in record.interventions
    ):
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


def _row(call: Call) -> CallRow:
    record = call.record
    holds_task = bool(record.hold and call.scope)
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
        record.hold.expires_at.timestamp() + _AFTER_THE_TASK_SEC * holds_task
        if record.hold
        else None,
        record.task_id if holds_task else None,
        codec.to_json(call.progress),
        codec.to_json(record),
    )


def _webhook_event(call: Call) -> str | None:
    if call.record.state in DEAD_LETTERS:
        return "dead_letter"
    return "held" if call.record.hold and not call.scope else None  # else its task tells
