"""Carries one piece of work to its end, as a sub-task or a call.

Each looks for its work before it begins any. So it can be cut off and started again at any point,
and that is how it learns that the run is ending, or that a person has answered.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS, OPEN
from agent_reach.protocol.errors import AgentReachError, Conflict, NotFound, Unavailable
from agent_reach.protocol.tasks import FINAL, HELD, Error, State, Task, TaskRecord
from agent_reach.server.config import Config
from agent_reach_router.flows import pieces, rules
from agent_reach_router.flows.pieces import Done, Failure, Piece
from agent_reach_router.gateway import decisions
from agent_reach_router.gateway.call import Call, Origin
from agent_reach_router.gateway.decisions import CallRule
from agent_reach_router.gateway.gateway import TASK_ENDED, Asked, Gateway, Within
from agent_reach_router.journal import task_reads
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.entry import Entry, Rule
from agent_reach_router.tasks.flow_state import Question
from agent_reach_router.tasks.lifecycle import Move
from agent_reach_router.tasks.store import RETRY_SEC

T = TypeVar("T")

# None: the run is ending, and the work was never begun or has been cancelled.
Result = Done | Failure | None

_ENDS_THE_RUN_WITH: dict[State, Move] = {
    "unrouted": "find_nobody",
    "denied": "deny",
    "timed_out": "time_out",
}


class Parts(NamedTuple):
    config: Config
    engine: Engine
    gateway: Gateway


class Errand:
    def __init__(
        self, parts: Parts, piece: Piece, run: Callable[[], Entry], post: Callable[[Rule], None]
    ) -> None:
        """`run` gives the run as it stands, and `post` has a rule applied to it."""
        self._config, self._engine, self._gateway = parts
        self._piece = piece
        self._run = run
        self._post = post
        self._has_asked = False
        self._ending = None if piece.is_undo else run().flow.ending

    async def result(self) -> Result:
        name, tags = self._piece.name, None
        while (answer := self._run().flow.answers.get(name)) and answer.tags:
            name, tags = f"{self._piece.name}.{codec.digest(name)[:8]}", answer.tags
        if answer is None:
            return await self._ask_if_needed(name, await self._patiently(self._try, name, tags))
        if self._piece.work.call and (not answer.error or answer.error.code != "hold_expired"):
            await self._patiently(self._discard_dead_letter)
        return Failure("fail", answer.error) if answer.error else Done(answer.output)

    async def _try(self, name: str, tags: list[str] | None) -> Result:
        try:
            return await (self._call() if self._piece.work.call else self._task(name, tags))
        except ValueError as error:
            return pieces.bad_expression(error)
        except AgentReachError as refusal:
            if isinstance(refusal, Unavailable) and refusal.code != "switched_off":
                raise
            return Failure("fail", Error(refusal.code, refusal.detail))

    async def _ask_if_needed(self, name: str, result: Result) -> Result:
        if isinstance(result, Failure) and self._piece.is_undo:
            self._ask(name, result.error)
            await asyncio.Future()  # until the answer starts this errand again
        return result

    async def _task(self, name: str, tags: list[str] | None) -> Result:
        engine, task_id = self._engine, f"{self._run().flow.nonce}:{name}"
        try:
            record = (await engine.store.load(task_id)).record
        except NotFound:
            if self._ending:
                return None
            record = await self._begin(self._submit, task_id, tags)
        if self._ending:
            record = await self._call_off(record)
        record = await engine.wait(record, FINAL, None, fresh=False)
        if record.state not in FINAL:
            raise Unavailable("stopping", "the router is stopping")
        if record.error is None:
            return Done(record.output)
        if self._ending and record.state == "cancelled":
            return None
        move = _ENDS_THE_RUN_WITH.get(record.state, "fail")
        return Failure(move, record.error, tuple(record.reasons))

    async def _submit(self, task_id: str, tags: list[str] | None) -> TaskRecord:
        piece, run, now = self._piece, self._run(), time.time()
        work, asked, settings = piece.work, run.record.request, self._config.current
        task = Task(
            task_id=task_id,
            tags=tags or list(work.tags),
            skill_id=None if tags else work.skill_id,
            intent=work.intent,
            fallback_tags=list(work.fallback_tags),
            on_unrouted=asked.on_unrouted,
            payload=self._content(),
            context=run.record.context | {"approval_required": False},
            timeout_sec=work.timeout_sec,
            policy=asked.policy,
            affinity_key=asked.affinity_key,
        )
        # A compensation has time of its own, because the run's may be what ran out.
        left_sec = math.inf if piece.is_undo else run.remaining_sec(now)
        entry = requests.new_child(task, run, piece.name, None, left_sec, settings, now)
        _, is_new = await self._engine.submit(entry)
        if is_new:
            event = run.event("delegated", {"task_id": task_id, "step_id": piece.step_id}, now)
            await self._engine.store.add_notes(run.record.task_id, [event])
        return (await self._engine.store.load(task_id)).record

    async def _call_off(self, record: TaskRecord) -> TaskRecord:
        """After another step's failure, work that can be undone may finish, so that it will be."""
        step, _ = self._run().step(self._piece.step_id)
        is_urgent = self._ending and self._ending.move in ("cancel", "time_out")
        if step.compensate and record.state == "running" and not is_urgent:
            record = await self._engine.wait(record, FINAL | HELD, None, fresh=False)
        if self._engine.stopping:
            raise Unavailable("stopping", "the router is stopping")
        with contextlib.suppress(Conflict):  # it has ended
            cancel = partial(requests.cancel, "its flow is ending")
            await _whole(self._engine.change(await self._engine.store.load(record.task_id), cancel))
        return record

    async def _call(self) -> Result:
        gateway, piece = self._gateway, self._piece
        request_id, call = await self._find_call()
        is_earlier_runs = call and call.record.task_id != self._run().record.task_id
        if not self._ending and (not call or (is_earlier_runs and call.record.state == "failed")):
            call = await self._begin(self._reach, request_id)
        if call is None:
            return None
        if self._ending and call.record.hold:
            await self._change_call(call, partial(decisions.drop_hold, TASK_ENDED))
        for_a_person = DEAD_LETTERS if piece.is_undo else {"unknown"}
        while (state := call.record.state) in OPEN or state in for_a_person:
            if state in for_a_person:
                self._ask(piece.name, call.record.error, call_id=call.record.call_id)
            else:
                self._withdraw()
            call = await gateway.wait(call, OPEN if state in OPEN else {state}, None)
            if call.record.state == state:
                raise Unavailable("stopping", "the router is stopping")
        if piece.is_undo and call.record.error and call.record.error.code == "discarded":
            self._post(partial(rules.give_up, piece.name, call.record.error))
        self._withdraw()
        return None if call.record.error == TASK_ENDED else _result_of(call, piece)

    async def _find_call(self) -> tuple[str, Call | None]:
        """A retry of the run passes over the calls of earlier runs that came to nothing."""
        piece, run, request_id = self._piece, self._run(), self._piece.name
        assert piece.work.call is not None
        target_id, action = piece.work.call.target, piece.work.call.action
        number = 1
        while call := await self._gateway.find(run.call_scope, target_id, action, request_id):
            record = call.record
            is_settled = record.state not in OPEN | DEAD_LETTERS
            if record.task_id == run.record.task_id or not is_settled:
                break
            if isinstance(result := _result_of(call, piece), Done) and result.took_effect:
                break
            number += 1
            request_id = f"{piece.name}#{number}"
        return request_id, call

    async def _reach(self, request_id: str) -> Call:
        work, run, settings = self._piece.work.call, self._run(), self._config.current
        assert work is not None
        body = {
            "action": work.action,
            "params": self._content(),
            "request_id": request_id,
            "task_id": run.record.task_id,
        }
        left_sec = math.inf if self._piece.is_undo else run.remaining_sec(time.time())
        asked = Asked(rules.submitter(run, settings), work.target, body, None, run.traceparent)
        within = Within(Origin(scope=run.call_scope), left_sec)
        return (await self._gateway.reach(asked, settings, within))[0]

    async def _discard_dead_letter(self) -> None:
        """It has been answered for, so nobody may send it again."""
        if call := (await self._find_call())[1]:
            note = "its flow's hold was resolved"
            await self._change_call(call, partial(decisions.discard, note, "router"))

    async def _change_call(self, call: Call, rule: CallRule) -> None:
        with contextlib.suppress(Conflict):  # a person was first
            await _whole(self._gateway.change(call.record.call_id, rule))

    async def _begin(self, start: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """A router that has lost the run, or has yet to hear that it is ending, begins nothing."""
        store, task_id = self._engine.store, self._run().record.task_id
        head, run = await store.journal.read(task_reads.head(task_id)), self._run()
        if head != (run.revision, store.router_id) or (run.flow.ending and not self._piece.is_undo):
            self._engine.poke(task_id)
            raise Unavailable("behind", "the run has changed", retry_after_sec=0.01)
        return await _whole(start(*args))

    def _content(self) -> Any:
        content, limit = self._piece.content(), self._config.current.limits.max_body_bytes
        if len(codec.to_json(content)) > limit:
            raise ValueError(f"what the step sends is past limits.max_body_bytes ({limit})")
        return content

    def _ask(self, name: str, error: Error | None, **more: str) -> None:
        piece = self._piece
        pending = pieces.addressee(piece.step_id, piece.work) | more
        with contextlib.suppress(ValueError):  # which may be why it has failed
            pending |= pieces.shown(piece, self._config.current)
        what = "could not be undone" if piece.is_undo else "may or may not have taken effect"
        reason = f"the step {piece.step_id} {what}: {error.detail if error else ''}"
        self._post(partial(rules.ask, name, Question(reason, pending)))
        self._has_asked = True

    def _withdraw(self) -> None:
        if self._has_asked or self._piece.name in self._run().flow.questions:
            self._post(partial(rules.withdraw, self._piece.name))

    async def _patiently(self, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        while True:
            try:
                return await work(*args)
            except Unavailable as error:
                await asyncio.sleep(error.retry_after_sec or RETRY_SEC)


def _result_of(call: Call, piece: Piece) -> Done | Failure:
    record = call.record
    if record.state == "degraded" and not piece.is_undo:
        return Done(record.data, took_effect=False)
    status = record.result.status if record.result else None
    if record.state == "delivered" and status and status < 400:
        return Done(record.data)
    why = record.error.detail if record.error else f"it answered {status}"
    error = Error("call_failed", f"the call to {record.target_id} is {record.state}: {why}")
    if record.state == "denied" and record.error:
        return Failure("deny", record.error)
    return Failure("fail", error)


async def _whole(work: Coroutine[Any, Any, T]) -> T:
    """Work cut off between its commit and its start would have an owner, and no driver."""
    job = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(job)
    finally:
        if not job.done():
            await asyncio.wait([job])
