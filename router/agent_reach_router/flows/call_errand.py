"""A piece of work as a call through the gateway."""

import asyncio
import contextlib
import random
from collections.abc import Collection
from functools import partial

from agent_reach.protocol.calls import DEAD_LETTERS, OPEN, CallState
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings.flows import CallWork
from agent_reach_router.flows import pieces, rules
from agent_reach_router.flows.errands import Errand, Result, stopping, whole
from agent_reach_router.flows.pieces import Done, Failure
from agent_reach_router.gateway import decisions
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.decisions import CallRule
from agent_reach_router.gateway.gateway import TASK_ENDED, IncomingCall, Within, origin_in
from agent_reach_router.tasks.flow_state import Answer

_DISCARD = partial(decisions.discard, "its flow's hold was resolved", "router")
_LOOK_AGAIN_SEC = 1
_LONGEST_PAUSE_SEC = 20


class CallErrand(Errand):
    @property
    def _work(self) -> CallWork:
        assert self._piece.work.call is not None
        return self._piece.work.call

    async def _carry(self) -> Result:
        request_id, call = await self._find()
        if self._is_wanted and (call is None or self._has_failed_earlier(call)):
            call = await self._begin(partial(self._reach, request_id))
        if call is None:
            return None
        if call.record.hold and not self._is_wanted and self._is_own(call):
            call = await self._change(call, partial(decisions.drop_hold, TASK_ENDED))
        was_in_doubt, call = call.is_in_doubt, await self._follow(call)
        pause_sec = self._config.current.router.retry_backoff_sec
        while call.record.was_throttled and self._is_wanted and not self._piece.is_undo:
            await asyncio.sleep(pause_sec * random.uniform(1, 1.5))
            pause_sec = min(2 * pause_sec, _LONGEST_PAUSE_SEC)
            call = await self._follow(await self._begin(partial(self._reach, request_id)))
        did_not_arrive = was_in_doubt and call.record.effect == "not_applied"
        if did_not_arrive and self._is_wanted and not self._is_own(call):
            return await self._carry()
        record = call.record
        if self._piece.is_undo and record.error and record.error.code == "discarded":
            self._answer = self._answer or Answer(error=record.error)  # a person has given it up
        return None if record.error == TASK_ENDED or record.hold else self._result_of(call)

    async def _follow(self, call: Call) -> Call:
        """To its end, which for some dead letters is what a person makes of them."""
        answer = self._answer
        has_expired = answer and answer.error and answer.error.code == "hold_expired"
        while True:
            state, is_own = call.record.state, self._is_own(call)
            is_dead_letter = call.can_be_sent_again
            if state in OPEN and (is_own or self._is_wanted or not call.record.hold):
                self._withdraw()
                call = await self._gateway.original_of(await self._wait(call, OPEN))
            elif state in OPEN or has_expired:
                return call
            elif answer and is_dead_letter:  # so nobody may send it again
                call = await self._change(call, _DISCARD)
            elif not answer and (
                (call.is_in_doubt and (is_dead_letter or not is_own))
                or (is_dead_letter and self._piece.is_undo)
            ):
                self._ask(
                    call.record.error or call.record.failure,
                    call_id=call.record.call_id,
                    effect=call.record.effect,
                )
                call = await self._next_revision(call)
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
        origin = call.progress.origin
        return origin is not None and origin.task_id == self._run().record.task_id

    def _has_failed_earlier(self, call: Call) -> bool:
        return call.record.state == "failed" and not call.is_in_doubt and not self._is_own(call)

    def _came_to_nothing_earlier(self, call: Call) -> bool:
        is_undecided = call.record.state in OPEN | DEAD_LETTERS or call.is_in_doubt
        return not self._is_own(call) and not is_undecided and call.record.effect != "applied"

    async def _reach(self, request_id: str) -> Call:
        work, run, piece, settings = self._work, self._run(), self._piece, self._config.current
        body = {
            "action": work.action,
            "params": self._content(),
            "request_id": request_id,
            "task_id": run.record.task_id,
        }
        asked = IncomingCall(
            rules.submitter(run, settings), work.target, body, None, run.traceparent
        )
        within = Within(
            origin_in(run, pieces.level_of(run, piece), step=piece.lasting_name),
            self._left_sec,
            mask=pieces.mask_for(run, piece),
            shown_under=None if piece.is_undo else run.flow.shown_under.get(piece.step_id),
        )
        return (await self._gateway.reach(asked, settings, within))[0]

    async def _next_revision(self, call: Call) -> Call:
        """Settling a discarded call may leave it in the same state."""
        while True:
            later = await self._gateway.wait(call, {call.record.state}, _LOOK_AGAIN_SEC)
            if later.revision != call.revision:
                return later
            if self._engine.stopping:
                raise stopping()

    async def _wait(self, call: Call, while_in: Collection[CallState]) -> Call:
        call = await self._gateway.wait(call, while_in, None)
        if call.record.state in while_in:
            raise stopping()
        return call

    async def _change(self, call: Call, rule: CallRule) -> Call:
        with contextlib.suppress(Conflict):  # a person was first
            await whole(self._gateway.change(call.record.call_id, rule))
        return await self._gateway.store.load(call.record.call_id)

    def _result_of(self, call: Call) -> Done | Failure:
        record = call.record
        if record.state == "denied" and record.error:
            return Failure("deny", record.error)
        if failure := record.failure or (record.error if self._piece.is_undo else None):
            return Failure("fail", Error("call_failed", failure.detail))
        return Done(record.data, record.effect == "applied", tuple(call.progress.quoted))
