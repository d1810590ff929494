"""Commits calls, and reports each change of state to the log, the webhooks and the task."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord
from agent_reach.protocol.errors import Unavailable, missing_extra
from agent_reach.protocol.names import moment
from agent_reach_hosting import log
from agent_reach_hosting.settings import Settings
from agent_reach_router import metrics, webhooks
from agent_reach_router.durable.store import Store
from agent_reach_router.durable.supervisor import INTERNAL_ERROR
from agent_reach_router.gateway import audit, claims
from agent_reach_router.gateway.claims import Claim
from agent_reach_router.gateway.stored_call import Origin, StoredCall
from agent_reach_router.journal import call_reads, call_writes, erased, files, task_writes, values
from agent_reach_router.journal.call_writes import CallChange, CallRow, Key, WriteResult
from agent_reach_router.journal.outbox import Message
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.journal.records import CALLS, TASKS
from agent_reach_router.journal.script import Script
from agent_reach_router.journal.searchable import call_digests
from agent_reach_router.journal.task_writes import EventRow
from agent_reach_router.journal.values import Values
from agent_reach_router.operations import table as operations
from agent_reach_router.operations.operation import is_replay_shown
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.webhooks import add_held

if TYPE_CHECKING:
    from agent_reach_router.journal.redis_quotas import RedisQuotas

T = TypeVar("T")


class CallStore(Store[StoredCall]):
    table = CALLS

    def __init__(self, tasks: TaskStore) -> None:
        super().__init__(tasks.journal, tasks.config, tasks.router_id)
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

    def read(self, its_id: str) -> Script[StoredCall | None]:
        return claims.load(its_id)

    async def remove_older_than(self, cutoff: float) -> bool:
        if call_ids := await self.journal.read(call_reads.ended_and_older_than(cutoff)):
            await self.journal.write(call_writes.delete(call_ids), "retention", files.SUBJECT)
        return bool(call_ids)

    async def commit(
        self,
        call: StoredCall,
        *,
        quotas: Sequence[Quota] = (),
        script: Callable[[CallChange], Script[WriteResult]] | None = None,
    ) -> WriteResult:
        """`script` stands in for the plain write, where more belongs in the same transaction."""
        change = self._change_of(call, quotas)
        if script:
            result = await self.journal.transact(script(change), change.subjects)
        else:
            result = await self._spend(change) or await self._save(change)
        return await self._finish(call, change, result)

    async def claim(
        self,
        call: StoredCall,
        claim: Claim,
        quotas: Sequence[Quota],
        *,
        only_as_repeat: bool = False,
    ) -> claims.Outcome:
        """Commit the call unless it is, or may be, an earlier one."""
        change = self._change_of(call, quotas)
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
        return await self._finish(call, change, outcome)

    def _prepare(self, stored: StoredCall, now: float) -> Callable[[], Awaitable[bool]]:
        async def write() -> bool:
            return await self.commit(stored) == "accepted"

        return write

    def _change_of(self, call: StoredCall, quotas: Sequence[Quota]) -> CallChange:
        record, origin, encoder = call.record, call.delivery.origin, Values(call.digests)
        call.delivery.asked_for_approval |= bool(record.hold and record.hold.kind == "approval")
        call.owner = self.router_id if record.state == "running" else None
        holder = CALLS.subject(call.id)
        change = CallChange(self.router_id, _row(call, encoder), [holder], quotas=quotas)
        change.new_values, change.digests = encoder.take_unsaved(holder), encoder.used
        if not call.revision or record.failure or record.was_edited:
            change.term_digests = call_digests(record)
        change.fence, then = call.fence, change.consequences
        if call.digests and (unused := call.digests - encoder.used):  # such as a body with secrets
            then.append(partial(values.remove, holder, unused))
        if call.new_file_ids and not call.revision:
            change.own_subjects.append(files.SUBJECT)
            own = files.Holder.call(call.id, record.identity_id)
            then.append(partial(files.add_holder, own, call.new_file_ids))
        # Nothing was sent and nobody said no, so a retry of the task may ask afresh.
        if call.committed_hold_id and record.state == "discarded" and not record.same_as:
            then.append(partial(call_writes.free_keys, call.id))
        if origin and origin.tree:
            change.own_subjects += operations.subject(origin.tree), TASKS.subject(origin.task_id)
            if call.revision and (record.state, call.committed_state) != ("running", "running"):
                then.append(partial(claims.report, call, change))
            if call.decision:
                told = EventRow(
                    time.time(), "call_decided", None, None, codec.to_json(call.decision)
                )
                notes = self._tasks.notes(origin.task_id, [told])
                then.append(partial(_add_notes, notes))
        elif origin and not call.revision and not record.erased:  # no attempt fences it
            change.own_subjects.append(TASKS.subject(origin.task_id))
            change.precondition = partial(erased.is_intact, origin.task_id)
        settings = self.config.current
        if (hold := record.hold) and origin and (task_id := call.waiting_task_id):
            then.append(partial(call_writes.set_due_if_task_ended, call.id, task_id))
            if _is_news(call):  # people hear of it as its task's hold
                tree_id = origin.tree_id or task_id
                then.append(partial(add_held, task_id, tree_id, [hold], settings, time.time()))
        elif settings.webhooks and _is_news(call):
            change.messages = _webhook_messages(call, settings)
        return change

    def _save(self, change: CallChange) -> Awaitable[WriteResult]:
        return self.journal.write_batched(call_writes.save, change)

    async def spend_in_redis(
        self, quotas: Sequence[Quota], keys: Sequence[Key] = ()
    ) -> OverQuota | Sequence[Quota]:
        """Returns those that the journal must count: all, if there is no Redis or it is away."""
        if self._redis is None or not quotas:
            return quotas
        spent = await self._redis.spend(quotas, keys)
        return spent if isinstance(spent, OverQuota) else () if spent == "spent" else quotas

    async def _spend(self, change: CallChange, keys: Sequence[Key] = ()) -> OverQuota | None:
        if isinstance(left := await self.spend_in_redis(change.quotas, keys), OverQuota):
            return left
        change.quotas = left
        return None

    async def _finish(self, call: StoredCall, change: CallChange, outcome: T) -> T:
        for task_id in change.woken:
            self._tasks.wake(task_id)
        if outcome != "accepted":
            return outcome
        record, is_news = call.record, _is_news(call)
        call.committed_state, call.digests, call.fence = record.state, change.digests, None
        call.committed_hold_id = record.hold.hold_id if record.hold else None
        call.decision = None
        if is_news:
            _measure(call, self.config.current)
            await self.announce(call, record)
        self._committed(call, is_news=is_news)
        return outcome

    async def announce(
        self, call: StoredCall, record: CallRecord, first: StoredCall | None = None
    ) -> None:
        """Put `record` in the log, and on the timeline of the task that `call` belongs to.

        `first` is the call that it repeats.
        """
        summary, origin = audit.summary(record), call.delivery.origin
        if record.deduplicated:
            metrics.call_repeats[record.target_id,].inc()
        log.info("call", task_id=call.record.task_id, **summary)
        if origin and not (first and _is_old_replay(first.delivery.origin, origin)):
            event = EventRow(
                time.time(), "call", origin.hop, origin.attempt, codec.to_json(summary)
            )
            with contextlib.suppress(Unavailable):  # the call itself is on record
                await self._tasks.add_notes(origin.task_id, [event])


def _is_old_replay(made: Origin | None, again: Origin) -> bool:
    is_own = made and (made.task_id, made.hop) == (again.task_id, again.hop)
    made_in = made.attempt if made and is_own else None
    return not is_replay_shown(made_in or 0, again.attempt or 0)


def _measure(call: StoredCall, settings: Settings) -> None:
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
            call.delivery.traceparent,
            record.call_id,
            (began, began + took_sec),
            {key: getattr(record, key) for key in keys},
            record.error.code if record.error else None,
        )


def _is_news(call: StoredCall) -> bool:
    record = call.record
    is_new_hold = record.hold is not None and record.hold.hold_id != call.committed_hold_id
    return is_new_hold or record.state not in (call.committed_state, "running")


def _add_notes(notes: task_writes.Notes) -> Script[None]:
    yield from task_writes.add_notes([notes])


def _row(call: StoredCall, encoder: Values) -> CallRow:
    record, hold = call.record, call.record.hold
    document = encoder.encode(record)
    return CallRow(
        record.call_id,
        record.identity_id,
        record.target_id,
        record.task_id,
        call.delivery.origin.skill_id if call.delivery.origin else None,
        record.created_at.timestamp(),
        call.revision + 1,
        record.state,
        call.owner,
        # Else its task times out, and the hold ends with that.
        hold.expires_at.timestamp() if hold and not call.waiting_task_id else None,
        encoder.encode(call.delivery),
        document,
        values.bytes_referred_to(document),
        call.tree,
        call.delivery.origin.tree_id if call.delivery.origin else None,
        None if record.same_as else record.effect,
        hold.kind if hold else None,
        record.name if hold and hold.kind == "approval" else None,
        call.delivery.origin.end_user if call.delivery.origin else None,
        record.erased.at.timestamp() if record.erased else None,
    )


def _webhook_messages(call: StoredCall, settings: Settings) -> list[Message]:
    is_dead_letter = call.record.state in DEAD_LETTERS and not call.is_put_off
    event = "dead_letter" if is_dead_letter else "held" if call.record.hold else None
    if not event or not (urls := webhooks.urls_for(event, settings)):
        return []
    try:
        shown = audit.without_notes(audit.shown(call, settings))
        return webhooks.messages(urls, webhooks.body_of(event, moment(time.time()), shown))
    except Exception:
        if call.record.error == INTERNAL_ERROR:  # this may be what broke, and the call must end
            return []
        raise
