"""An item of a step, as a call through the gateway."""

import contextlib
import random
import time
from functools import partial

from agent_reach.protocol.calls import DEAD_LETTERS, OPEN
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.tasks import Error
from agent_reach_router.flows import items, rules, state
from agent_reach_router.flows.executor import ItemExecutor, Pending, Poll
from agent_reach_router.flows.items import ItemFailure, ItemResult
from agent_reach_router.flows.state import ItemAnswer
from agent_reach_router.gateway import decisions
from agent_reach_router.gateway.decisions import EXPIRED, TASK_ENDED, CallRule
from agent_reach_router.gateway.incoming import CallContext, IncomingCall, origin_in
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.operations import table as operations

_DISCARD = partial(decisions.discard, "its flow's hold was resolved", "router")
_LONGEST_PAUSE_SEC = 20


class CallExecutor(ItemExecutor):
    _pauses = 0  # since its target first said "not now"
    _resend_at: float | None = None  # monotonic

    async def _poll(self) -> Poll:
        found = await self._find(self._name)
        if found and found.task_id != self._run.id:  # from now on, its changes wake this run
            await self._in_tree(
                operations.adopt(found, self._run.id, self._run.record.root_task_id)
            )
        call = await self._gateway.store.find(found.ref) if found else None
        if found is None or call is None:
            return await self._begin(self._name)
        record, attempt = call.record, items.level_of(self._run, self._item).attempt
        # Unless this run has joined it, and nobody has had to say since what became of it.
        is_earlier = not self._is_own(call) and (found.attempt != attempt or bool(record.findings))
        name, _, number = (record.request_id or "").partition("#")
        number = number if name == self._name else ""
        request_id = f"{self._name}#{number}" if number else self._name
        is_undecided = record.state in OPEN | DEAD_LETTERS or call.is_in_doubt
        if is_earlier and not is_undecided and record.effect != "applied":  # it came to nothing
            return await self._begin(f"{self._name}#{int(number or 1) + 1}")
        if self._is_wanted and record.state == "failed" and not call.is_in_doubt:
            if is_earlier:
                return await self._begin(request_id)
            if record.was_throttled and not self._item.is_undo:
                return self._back_off() or await self._begin(request_id)
        return await self._follow(call)

    def _back_off(self) -> Pending | None:
        if self._resend_at is None:
            pause_sec = self._config.current.router.retry_backoff_sec * 2 ** min(self._pauses, 16)
            pause_sec = min(pause_sec, _LONGEST_PAUSE_SEC) * random.uniform(1, 1.5)
            self._pauses, self._resend_at = self._pauses + 1, time.monotonic() + pause_sec
        if time.monotonic() < self._resend_at:
            return Pending(until=self._resend_at)
        self._resend_at = None
        return None

    async def _follow(self, call: StoredCall) -> Poll:
        """The end of some dead letters is what a person makes of them."""
        record, answer, is_own = call.record, self._answer, self._is_own(call)
        has_expired = record.hold and record.hold.expires_at.timestamp() <= time.time()
        if record.hold and is_own and (has_expired or not self._is_wanted):
            why = EXPIRED if self._is_wanted else TASK_ENDED
            return await self._follow(await self._change(call, partial(decisions.drop_hold, why)))
        if record.state in OPEN:
            self._withdraw()
            return None if record.hold and not self._is_wanted else Pending(call.id)
        if answer and call.can_be_sent_again and answer != state.UNANSWERED:
            return await self._follow(
                await self._change(call, _DISCARD)
            )  # or it could be sent again
        is_doubt = call.is_in_doubt and (call.can_be_sent_again or not is_own)
        if not answer and (is_doubt or (call.can_be_sent_again and self._item.is_undo)):
            return self._ask(record.error or record.failure, call_id=call.id, effect=record.effect)
        if self._item.is_undo and record.error and record.error.code == "discarded":
            self._answer = answer or ItemAnswer(error=record.error)  # a person has given it up
        return None if record.error == TASK_ENDED else self._result_of(call)

    def _is_own(self, call: StoredCall) -> bool:
        return call.delivery.origin is not None and call.delivery.origin.task_id == self._run.id

    async def _begin(self, request_id: str) -> Poll:
        if not self._is_wanted:
            return None
        run, item, settings = self._run, self._item, self._config.current
        assert item.work.call is not None
        body = {
            "action": item.work.call.action,
            "params": self._content(),
            "request_id": request_id,
            "task_id": run.id,
        }
        sender, target_id = rules.submitter(run, settings), item.work.call.target
        approval = None if item.is_undo else run.operations.get(state.approval_key(item.step_id))
        context = CallContext(
            origin_in(run, items.level_of(run, item), step=item.lasting_name),
            run.fence,
            self._left_sec,
            mask=items.mask_for(run, item),
            shown_under=approval.content or None if approval else None,
            key=self._name,
        )
        await self._make_way()
        incoming = IncomingCall(sender, target_id, body, None, run.traceparent)
        call, _ = await self._gateway.reach(incoming, settings, context)
        return Pending(call.id) if call.record.state in OPEN else self._after(0)

    async def _change(self, call: StoredCall, rule: CallRule) -> StoredCall:
        with contextlib.suppress(Conflict):  # a person was first
            await self._gateway.change(call.id, rule)
        return await self._gateway.store.load(call.id)

    def _result_of(self, call: StoredCall) -> ItemResult | ItemFailure:
        record = call.record
        if record.state == "denied" and record.error:
            return ItemFailure("deny", record.error)
        if failure := record.failure or (record.error if self._item.is_undo else None):
            return ItemFailure("fail", Error("call_failed", failure.detail))
        return ItemResult(record.data, record.effect == "applied", tuple(call.delivery.quoted))
