"""What a bulk job does to one record, by the same rules as a request for that record alone.

A job notes its progress only now and then, so whoever takes it over meets some items again. Each
action can therefore tell its own work, and does nothing to a record that has moved on.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord, CallRetry
from agent_reach.protocol.errors import Conflict, InvalidRequest
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import FINAL, Resolution, Retry, State, TaskRecord
from agent_reach_hosting.settings import Identity, Settings
from agent_reach_router.api.bulk import task_fates
from agent_reach_router.api.retrying import start_retry
from agent_reach_router.durable.store import AlreadyExists
from agent_reach_router.flows import decisions as runs
from agent_reach_router.gateway import decisions as call_decisions
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal import task_reads
from agent_reach_router.journal.bulk_jobs import Item
from agent_reach_router.journal.journal import Journal
from agent_reach_router.tasks import decisions
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask

R = TypeVar("R", TaskRecord, CallRecord)

# Of the tasks that one job has set going.
MAX_UNDER_WAY = 100
MAX_QUEUED = 4
_LOOK_AGAIN_SEC = 0.01


class Order(NamedTuple):
    """What a job was told, and by whom."""

    job_id: str
    actor: str
    note: str
    tags: list[str]

    @property
    def signature(self) -> str:
        return f"bulk job {self.job_id}"

    @property
    def signed_note(self) -> str:
        return f"{self.note} ({self.signature})" if self.note else f"({self.signature})"

    def has_signed(self, note: str) -> bool:
        return note.endswith(f"({self.signature})")


class Action(ABC, Generic[R]):
    usual_states: ClassVar[list[str]]  # for a filter that names neither states nor ids

    def __init__(self, engine: Engine, gateway: Gateway, order: Order) -> None:
        self._engine, self._gateway, self._order = engine, gateway, order

    @staticmethod
    @abstractmethod
    def obstacle(record: R) -> str | None:
        """Why it will be skipped, as far as its record shows."""

    @staticmethod
    async def objections(journal: Journal, records: Sequence[R]) -> dict[str, str]:
        """Why some will be skipped, as other records show. By their ids."""
        return {}

    @staticmethod
    def mark(record: R) -> str:
        return ""

    @abstractmethod
    async def was_done(self, item: Item) -> bool: ...

    @abstractmethod
    async def do(self, item: Item, identity: Identity) -> None:
        """Raises an error whose code says why the item is skipped."""

    async def has_room(self) -> bool:
        """Whether the next item may be done. If not, this has waited for a moment."""
        return True

    async def result(self, item: Item) -> str | None:
        """Of an item that is done. If it is `running`, this has waited for a moment."""
        return None


class _StartsTasks(Action[TaskRecord]):
    """It keeps agents busy, but leaves the queue to others, and to tasks whose time is running."""

    def __init__(self, engine: Engine, gateway: Gateway, order: Order) -> None:
        super().__init__(engine, gateway, order)
        self._under_way: set[str] = set()

    async def has_room(self) -> bool:
        engine = self._engine
        self._under_way = {each for each in self._under_way if each in engine.runs}
        waits = (engine.runs[each].stored.record.waiting_for for each in self._under_way)
        queued = sum(each is not None and each.reason == "agents_busy" for each in waits)
        is_crowded = 2 * engine.slots.waiting >= engine.store.config.current.limits.max_queued_tasks
        if is_crowded or queued >= MAX_QUEUED or len(self._under_way) >= MAX_UNDER_WAY:
            await asyncio.sleep(_LOOK_AGAIN_SEC)
            return False
        return True


class RetryTasks(_StartsTasks):
    """An item's mark is the id that its retry will have."""

    usual_states = ["failed", "timed_out", "unrouted"]

    @staticmethod
    def obstacle(record: TaskRecord) -> str | None:
        if record.state not in FINAL or record.state == "succeeded":
            return "wrong_state"
        if record.erased:
            return "erased"
        if record.parent_task_id:
            return "is_subtask"
        return "already_retried" if record.retried_as else None

    @staticmethod
    def mark(record: TaskRecord) -> str:
        return new_id()

    async def was_done(self, item: Item) -> bool:
        return await self._engine.store.journal.read(task_reads.head(item.mark)) is not None

    async def do(self, item: Item, identity: Identity) -> None:
        while (old := await self._engine.store.load(item.id)).record.retried_as is None:
            with contextlib.suppress(AlreadyExists):
                await start_retry(self._engine, old, Retry(item.mark), identity, self._order.actor)
                return self._under_way.add(item.mark)
        raise Conflict("already_retried", f"it has been retried as {old.record.retried_as}")


class CancelTasks(Action[TaskRecord]):
    usual_states = [each for each in get_args(State) if each not in FINAL]

    @staticmethod
    def obstacle(record: TaskRecord) -> str | None:
        return "wrong_state" if record.state in FINAL else None

    async def was_done(self, item: Item) -> bool:
        task = await self._engine.store.outline(item.id)
        return task is not None and task.record.state == "cancelled"

    async def do(self, item: Item, identity: Identity) -> None:
        task = await self._engine.store.load(item.id)
        if task.execution.is_undoing:  # it has its flow's labels, so a filter finds it by the way
            raise Conflict("undoing", "it undoes a step of a flow; cancel it by itself if you must")
        rule = partial(decisions.cancel_as, self._order.actor, why=self._order.signature)
        await self._engine.change(task, rule)


class RouteAgain(_StartsTasks):
    """An item's mark is the hold that it had."""

    usual_states = ["needs_human"]

    @staticmethod
    def obstacle(record: TaskRecord) -> str | None:
        if record.hold is None or record.hold.kind != "human":
            return "wrong_state"
        if record.hold.task_id not in (None, record.task_id):
            return "held_below"
        return "is_call" if record.hold.pending.keys() & {"call_id", "target_id"} else None

    @staticmethod
    def mark(record: TaskRecord) -> str:
        return record.hold.hold_id if record.hold else ""

    async def was_done(self, item: Item) -> bool:
        script = task_reads.timeline(item.id, 0, 1000, ["resolved"])
        events = (await self._engine.store.journal.read(script)).events
        notes = (codec.from_json(each.data, dict[str, object]).get("note") for _, each in events)
        return any(self._order.has_signed(str(each)) for each in notes)

    async def do(self, item: Item, identity: Identity) -> None:
        engine, order = self._engine, self._order
        task = await engine.store.load(item.id)
        if (held := task.operation_held_by(item.mark)) is None or held.hold is None:
            raise decisions.hold_over()
        if not (tags := order.tags or held.hold.pending.get("tags")):
            raise Conflict("no_tags", "it asked for no tags; give some")
        try:
            await engine.check_tags(tags)
        except InvalidRequest as error:
            raise Conflict("no_match", error.detail) from None
        answer = Resolution(item.mark, order.signed_note, tags=tags)

        def resolve(task: StoredTask, settings: Settings, now: float) -> None:
            engine.driver_of(task).resolve(answer, order.actor, task, settings, now)

        await engine.change(task, resolve)
        self._under_way.add(item.id)


class _OnDeadLetters(Action[CallRecord]):
    """An item's mark changes when the call is sent, or someone decides on it."""

    usual_states = sorted(DEAD_LETTERS)

    @staticmethod
    def obstacle(record: CallRecord) -> str | None:
        return None if record.state in DEAD_LETTERS else "wrong_state"

    @staticmethod
    def mark(record: CallRecord) -> str:
        last_acts = [each.at for each in record.interventions[-1:]]
        return codec.digest([record.state, record.attempt_count, last_acts])

    async def was_done(self, item: Item) -> bool:
        call = await self._gateway.store.find(item.id)
        acts = call.record.interventions if call else []
        return any(self._order.has_signed(each.note) for each in acts)

    def _check_unchanged(self, item: Item, call: StoredCall) -> None:
        if self.mark(call.record) != item.mark:
            raise Conflict("changed", "someone has acted on it since the job began")


class RetryCalls(_OnDeadLetters):
    """Each waits for the one before it to end, so that a target gets them in order."""

    @staticmethod
    def obstacle(record: CallRecord) -> str | None:
        return "outcome_unknown" if record.state == "unknown" else _OnDeadLetters.obstacle(record)

    @staticmethod
    async def objections(journal: Journal, records: Sequence[CallRecord]) -> dict[str, str]:
        return await task_fates.unwanted(journal, records)

    async def result(self, item: Item) -> str | None:
        if (call := await self._gateway.store.find(item.id)) is None:
            return None
        record = (await self._gateway.wait(call, ["running"], 10 * _LOOK_AGAIN_SEC)).record
        return "refused" if record.state == "delivered" and record.failure else record.state

    async def do(self, item: Item, identity: Identity) -> None:
        call = await self._gateway.store.load(item.id)
        self._check_unchanged(item, call)
        await runs.check_dead_letter(call, self._engine.store)
        if why := (await self.objections(self._engine.store.journal, [call.record])).get(item.id):
            raise Conflict(why, "its task may no longer want it; retry it by itself if it does")
        # The count is checked in the commit, and a call becomes `unknown` only by an attempt.
        given = CallRetry(self._order.signed_note, call.record.attempt_count)
        await self._gateway.retry(item.id, given, self._order.actor)


class DiscardCalls(_OnDeadLetters):
    async def do(self, item: Item, identity: Identity) -> None:
        def discard(call: StoredCall, settings: Settings, now: float) -> None:
            self._check_unchanged(item, call)
            call_decisions.discard(self._order.signed_note, self._order.actor, call, settings, now)

        await self._gateway.change(item.id, discard)


ACTIONS: dict[tuple[str, str], type[Action[Any]]] = {
    ("tasks", "retry"): RetryTasks,
    ("tasks", "cancel"): CancelTasks,
    ("tasks", "route_again"): RouteAgain,
    ("calls", "retry"): RetryCalls,
    ("calls", "discard"): DiscardCalls,
}
