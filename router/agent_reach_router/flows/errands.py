"""Carries one piece of work to its end. What is the same for a sub-task and a call is here.

An errand looks for its work before it begins any. So it can be cut off and started again at any
point, and that is how it learns that the run is ending, or that a person has answered.
"""

import asyncio
import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Conflict, Unavailable
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_router.flows import pieces, rules
from agent_reach_router.flows.pieces import Done, Failure, Piece
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal import side_effects, task_reads
from agent_reach_router.journal.script import Script
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.flow_state import Question
from agent_reach_router.tasks.store import RETRY_SEC
from agent_reach_router.tasks.stored_task import Entry, Rule

T = TypeVar("T")

# None: the work was never begun, or has been called off.
Result = Done | Failure | None


class Parts(NamedTuple):
    config: Config
    engine: Engine
    gateway: Gateway


class Errand(ABC):
    def __init__(
        self, parts: Parts, piece: Piece, run: Callable[[], Entry], post: Callable[[Rule], None]
    ) -> None:
        """`run` gives the run as it stands, and `post` has a rule applied to it."""
        self._config, self._engine, self._gateway = parts
        self._piece = piece
        self._run = run
        self._post = post
        self._ending = None if piece.is_undo else run().flow.ending
        # Each time that a person gives other tags, the work gets a new name.
        self._name, answers = piece.name, run().flow.answers
        self._tags: list[str] | None = None
        while (answer := answers.get(self._name)) and answer.tags:
            self._name, self._tags = f"{piece.name}.{codec.digest(self._name)[:8]}", answer.tags
        self._answer = answer

    async def result(self) -> Result:
        """Work that has taken effect after all counts, whatever a person has said of it."""
        result = await self._carry_patiently()
        if (answer := self._answer) and not (isinstance(result, Done) and result.took_effect):
            result = Failure("fail", answer.error) if answer.error else Done(answer.output)
        elif self._piece.is_undo and isinstance(result, Failure):
            self._ask(result.error)
            await asyncio.Future()  # until the answer starts this errand again
        if self._piece.is_undo and isinstance(result, Done):
            await self._forget_what_is_undone()
        self._withdraw()
        return result

    @abstractmethod
    async def _carry(self) -> Result:
        """Find the work, or else begin it if that is still wanted, and wait for its end."""

    async def _carry_patiently(self) -> Result:
        """Whatever goes wrong fails only this piece, so that the others are still undone."""
        while True:
            try:
                return await self._carry()
            except AgentReachError as refusal:
                if not isinstance(refusal, Unavailable) or refusal.code == "switched_off":
                    return Failure("fail", Error(refusal.code, refusal.detail))
                await asyncio.sleep(refusal.retry_after_sec or RETRY_SEC)
            except ValueError as error:
                return pieces.bad_expression(error)
            except Exception as error:
                log.error("task_crashed", error, task_id=self._run().record.task_id)
                return Failure("fail", Error("internal_error", "the router broke; see its log"))

    @property
    def _is_wanted(self) -> bool:
        return not self._ending and not self._answer

    @property
    def _left_sec(self) -> float:
        """A compensation has time of its own, because the run's may be what ran out."""
        return math.inf if self._piece.is_undo else self._run().remaining_sec(time.time())

    async def _begin(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A router that has lost the run, or has yet to hear that it is ending, begins nothing."""
        store, task_id = self._engine.store, self._run().record.task_id
        head, run = await store.journal.read(task_reads.head(task_id)), self._run()
        if head != (run.revision, store.router_id) or (run.flow.ending and not self._piece.is_undo):
            self._engine.poke(task_id)
            raise Unavailable("behind", "the run has changed", retry_after_sec=0.01)
        own = pieces.level_of(run, self._piece)
        if self._piece.is_undo:
            undone = pieces.level_of(run, self._piece, undone=True)
            if not await self._in_tree(side_effects.withdraw(undone.scope, run.progress.levels)):
                raise Conflict("relied_on", "other work in this tree counts on what it did")
        elif run.flow.rounds.get(self._piece.step_id):  # what it did before is to be done anew
            await self._in_tree(side_effects.forget(own.scope, completed_before=own.attempt))
        return await whole(start())

    async def _in_tree(self, script: Script[T]) -> T:
        subjects = [side_effects.subject(self._run().tree)]
        return await self._engine.store.journal.transact(script, subjects)

    async def _forget_what_is_undone(self) -> None:
        for undone in (True, False):
            scope = pieces.level_of(self._run(), self._piece, undone=undone).scope
            while True:
                with contextlib.suppress(Unavailable):
                    await self._in_tree(side_effects.forget(scope))
                    break
                await asyncio.sleep(RETRY_SEC)

    def _content(self) -> Any:
        content, limit = self._piece.content(), self._config.current.limits.max_body_bytes
        if len(codec.to_json(content)) > limit:
            raise ValueError(f"what the step sends is past limits.max_body_bytes ({limit})")
        return content

    def _ask(self, error: Error | None, **more: str | None) -> None:
        piece = self._piece
        pending = pieces.addressee(piece.step_id, piece.work) | more
        with contextlib.suppress(ValueError):  # which may be why it has failed
            pending |= pieces.shown(self._run(), piece, self._config.current)
        what = "could not be undone" if piece.is_undo else "may or may not have taken effect"
        reason = f"the step {piece.step_id} {what}: {error.detail if error else ''}"
        self._post(partial(rules.ask, self._name, Question(reason, pending)))

    def _withdraw(self) -> None:
        self._post(partial(rules.withdraw, self._name))


def stopping() -> Unavailable:
    """The only reason for which a wait without a limit ends early."""
    return Unavailable("stopping", "the router is stopping")


async def whole(work: Coroutine[Any, Any, T]) -> T:
    """Work cut off between its commit and its start would have an owner, and no driver."""
    job = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(job)
    finally:
        if not job.done():
            await asyncio.wait([job])
            job.exception()  # or asyncio logs it; the next errand finds what has happened
