"""Takes one item of a step towards its end. What is the same for all kinds of step is here.

An executor never waits. Each time that it is polled, it looks for its work among the run's
operations, and does what is due. So a run that only waits needs no router.
"""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Conflict, Unavailable
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_router.durable.store import RETRY_SEC
from agent_reach_router.durable.supervisor import INTERNAL_ERROR
from agent_reach_router.flows import items, rules, state
from agent_reach_router.flows.items import ItemFailure, ItemResult, StepItem
from agent_reach_router.flows.state import ItemAnswer
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import run_changed
from agent_reach_router.journal import task_writes
from agent_reach_router.journal.script import Script
from agent_reach_router.operations import side_effects
from agent_reach_router.operations import table as operations
from agent_reach_router.operations.operation import Operation
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask, TaskRule

T = TypeVar("T")


class Pending(NamedTuple):
    """Poll it again once this sub-task, call or wait has ended, or this time has come."""

    ref: str | None = None
    until: float = math.inf  # monotonic


# None: the work was never begun, or has been called off.
Poll = ItemResult | ItemFailure | Pending | None


class ItemExecutor(ABC):
    _run: StoredTask  # this and the rest: as of the present poll
    _name: str
    _tags: list[str] | None
    _answer: ItemAnswer | None

    def __init__(
        self, engine: Engine, gateway: Gateway, item: StepItem, post: Callable[[TaskRule], None]
    ) -> None:
        """`post` has a rule applied to the run."""
        self.pending = Pending(until=0)
        self._engine, self._gateway, self._config = engine, gateway, engine.store.config
        self._item = item
        self._post = post

    async def poll(self, run: StoredTask) -> Poll:
        """Whatever goes wrong fails only this item, so that the others are still undone."""
        self._run, self._name, self._tags = run, self._item.name, None
        # Each time that a person gives other tags, the work gets a new name.
        while (answer := state.answer_to(run, self._name)) and answer.tags:
            self._name = f"{self._item.name}.{codec.digest(self._name)[:8]}"
            self._tags = answer.tags
        self._answer = answer
        try:
            result = await self._conclude(await self._poll_safely())
        except Unavailable as error:
            result = self._after(error.retry_after_sec or RETRY_SEC)
        if isinstance(result, Pending):
            self.pending = result
        return result

    @abstractmethod
    async def _poll(self) -> Poll:
        """Find the work, or else begin it if that is still wanted."""

    async def _poll_safely(self) -> Poll:
        try:
            return await self._poll()
        except AgentReachError as refusal:
            if isinstance(refusal, Unavailable) and refusal.code != "switched_off":
                raise
            return ItemFailure("fail", Error(refusal.code, refusal.detail))
        except ValueError as error:
            return items.bad_expression(error)
        except Exception as error:
            log.error("task_crashed", error, task_id=self._run.id)
            return ItemFailure("fail", INTERNAL_ERROR)

    async def _conclude(self, result: Poll) -> Poll:
        """Work that has taken effect after all counts, whatever a person has said of it."""
        if isinstance(result, Pending):
            return result
        if (answer := self._answer) and not (isinstance(result, ItemResult) and result.took_effect):
            result = (
                ItemFailure("fail", answer.error) if answer.error else ItemResult(answer.output)
            )
        elif self._item.is_undo and isinstance(result, ItemFailure):
            return self._ask(result.error)
        if self._item.is_undo and isinstance(result, ItemResult):
            for undone in (True, False):
                scope = items.level_of(self._run, self._item, undone=undone).scope
                await self._in_tree(side_effects.forget(scope))
        self._withdraw()
        return result

    @property
    def _is_wanted(self) -> bool:
        return not self._answer and (self._item.is_undo or not self._run.execution.ending)

    @property
    def _is_asking(self) -> bool:
        asked = self._run.operations.get(state.question_key(self._name))
        return asked is not None and asked.hold is not None

    @property
    def _left_sec(self) -> float:
        """A compensation has time of its own, because the run's may be what ran out."""
        return math.inf if self._item.is_undo else self._run.remaining_sec(time.time())

    async def _find(self, key: str) -> Operation | None:
        """What last stood for the item, in this run or in one that it retries."""
        scope = items.level_of(self._run, self._item).scope
        return await self._engine.store.journal.read(operations.find(scope, key))

    async def _make_way(self) -> None:
        """Before work begins: what it undoes, or does anew, must not be taken for its repeat."""
        run, own = self._run, items.level_of(self._run, self._item)
        if self._item.is_undo:
            undone = items.level_of(run, self._item, undone=True)
            if not await self._in_tree(side_effects.withdraw(undone.scope, run.levels)):
                raise Conflict("relied_on", "other work in this tree counts on what it did")
        if state.plan_of(run).rounds.get(self._item.step_id):
            await self._in_tree(side_effects.forget(own.scope, completed_before=own.attempt))

    async def _in_tree(self, script: Script[T]) -> T:
        """A router that has lost the run, or has yet to hear of a change, does nothing."""

        def fenced() -> Script[list[T]]:
            return [(yield from script)] if (yield from task_writes.passes(run.fence)) else []

        run = self._run
        for result in await self._engine.store.journal.transact(fenced(), run.subjects):
            return result
        raise run_changed()

    def _content(self) -> Any:
        content, limit = self._item.content(), self._config.current.limits.max_body_bytes
        if len(codec.to_json(content)) > limit:
            raise ValueError(f"what the step sends is past limits.max_body_bytes ({limit})")
        return content

    def _ask(self, error: Error | None, **more: str | None) -> Pending:
        item = self._item
        pending = items.addressee(item.step_id, item.work) | more
        with contextlib.suppress(ValueError):  # which may be why it has failed
            pending |= items.shown(self._run, item, self._config.current)
        what = "could not be undone" if item.is_undo else "may or may not have taken effect"
        reason = f"the step {item.step_id} {what}: {error.detail if error else ''}"
        self._post(partial(rules.ask, self._name, reason, pending, more.get("call_id") or ""))
        return Pending()

    def _withdraw(self) -> None:
        if self._is_asking:
            self._post(partial(rules.withdraw, self._name))

    def _after(self, pause_sec: float) -> Pending:
        return Pending(until=time.monotonic() + pause_sec)
