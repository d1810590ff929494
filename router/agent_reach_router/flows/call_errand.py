"""A piece of work as a call through the gateway."""

import contextlib
from collections.abc import Collection
from functools import partial

from agent_reach.protocol.calls import DEAD_LETTERS, OPEN, CallRecord, CallState
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.tasks import Error
from agent_reach.server.settings.flows import CallWork
from agent_reach_router.flows import rules
from agent_reach_router.flows.errands import Errand, Result, stopping, whole
from agent_reach_router.flows.pieces import Done, Failure
from agent_reach_router.gateway import decisions
from agent_reach_router.gateway.call import Call, Origin
from agent_reach_router.gateway.decisions import CallRule
from agent_reach_router.gateway.gateway import TASK_ENDED, Asked, Within
from agent_reach_router.tasks.flow_state import Answer

_DISCARD = partial(decisions.discard, "its flow's hold was resolved", "router")


class CallErrand(Errand):
    @property
    def _work(self) -> CallWork:
        assert self._piece.work.call is not None
        return self._piece.work.call

    async def _carry(self) -> Result:
        request_id, call = await self._find()
        failed_earlier = call and call.record.state == "failed" and not self._is_own(call)
        if self._is_wanted and (call is None or failed_earlier):
            call = await self._begin(partial(self._reach, request_id))
        if call is None:
            return None
        if call.record.hold and not self._is_wanted:
            call = await self._change(call, partial(decisions.drop_hold, TASK_ENDED))
        record = (await self._follow(call)).record
        if self._piece.is_undo and record.error and record.error.code == "discarded":
            self._answer = self._answer or Answer(error=record.error)  # a person has given it up
        return None if record.error == TASK_ENDED else self._result_of(record)

    async def _follow(self, call: Call) -> Call:
        """To its end, which for some dead letters is what a person makes of them."""
        answer = self._answer
        has_expired = answer and answer.error and answer.error.code == "hold_expired"
        while True:
            state = call.record.state
            if state in OPEN:
                self._withdraw()
                call = await self._wait(call, OPEN)
            elif state not in DEAD_LETTERS or has_expired:
                return call
            elif answer:  # so nobody may send it again
                call = await self._change(call, _DISCARD)
            elif state == "unknown" or self._piece.is_undo:
                self._ask(call.record.error, call_id=call.record.call_id)
                call = await self._wait(call, {state})
            else:
                return call

    async def _find(self) -> tuple[str, Call | None]:
        """A retry of the run passes over the calls of earlier runs that came to nothing."""
        find = partial(
            self._gateway.find, self._run().call_scope, self._work.target, self._work.action
        )
        request_id, number = self._name, 1
        while (call := await find(request_id)) and self._came_to_nothing_earlier(call):
            number += 1
            request_id = f"{self._name}#{number}"
        return request_id, call

    def _is_own(self, call: Call) -> bool:
        return call.record.task_id == self._run().record.task_id

    def _came_to_nothing_earlier(self, call: Call) -> bool:
        if self._is_own(call) or call.record.state in OPEN | DEAD_LETTERS:
            return False
        result = self._result_of(call.record)
        return isinstance(result, Failure) or not result.took_effect

    async def _reach(self, request_id: str) -> Call:
        work, run, settings = self._work, self._run(), self._config.current
        body = {
            "action": work.action,
            "params": self._content(),
            "request_id": request_id,
            "task_id": run.record.task_id,
        }
        asked = Asked(rules.submitter(run, settings), work.target, body, None, run.traceparent)
        within = Within(Origin(scope=run.call_scope), self._left_sec)
        return (await self._gateway.reach(asked, settings, within))[0]

    async def _wait(self, call: Call, while_in: Collection[CallState]) -> Call:
        call = await self._gateway.wait(call, while_in, None)
        if call.record.state in while_in:
            raise stopping()
        return call

    async def _change(self, call: Call, rule: CallRule) -> Call:
        with contextlib.suppress(Conflict):  # a person was first
            await whole(self._gateway.change(call.record.call_id, rule))
        return await self._gateway.store.load(call.record.call_id)

    def _result_of(self, record: CallRecord) -> Done | Failure:
        status = record.result.status if record.result else None
        if record.state == "delivered" and status and status < 400:
            return Done(record.data)
        if record.state == "degraded" and not self._piece.is_undo:
            return Done(record.data, took_effect=False)
        if record.state == "denied" and record.error:
            return Failure("deny", record.error)
        why = record.error.detail if record.error else f"it answered {status}"
        detail = f"the call to {record.target_id} is {record.state}: {why}"
        return Failure("fail", Error("call_failed", detail))
