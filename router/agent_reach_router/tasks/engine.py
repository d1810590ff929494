"""The way in to tasks: submit, wait and change."""

import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from agent_reach.protocol.errors import Conflict, Unavailable, invalid_field
from agent_reach.protocol.hops import Note
from agent_reach.protocol.tasks import Decision, Resolution, State, TaskRecord
from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.store import AlreadyExists
from agent_reach_router.durable.supervisor import INTERNAL_ERROR, Supervisor
from agent_reach_router.operations.operation import Operation
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.place import Placement, PlacementRequest
from agent_reach_router.tasks import decisions, files, handovers, hops, notes, requests, retries
from agent_reach_router.tasks.hop_run import HopRun
from agent_reach_router.tasks.run import TaskRun
from agent_reach_router.tasks.slot_search import HopServices
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask, TaskRule
from agent_reach_router.tasks.waits import DurableWaits

# Takes a decision, and the means to place it again with no second match of its intent.
DecisionCheck = Callable[[Decision, Callable[[], Decision]], Awaitable[Decision]]


class Driver(NamedTuple):
    """All that differs between a chain of hops and a flow."""

    new_run: Callable[["Engine", StoredTask], TaskRun]
    advance: TaskRule  # follows every change, and does what can be done without waiting
    resolve: Callable[[Resolution, str, StoredTask, Settings, float], None]
    carry_over: Callable[[StoredTask, StoredTask, float], None]  # from an old task to its retry


class Engine(Supervisor[StoredTask]):
    store: TaskStore

    def __init__(self, store: TaskStore, services: HopServices, flows: Driver) -> None:
        super().__init__(store)
        self.slots = services.placer.slots
        self._registry, self._placer = services.registry, services.placer
        self._channels = services.channels
        self.waits = DurableWaits(store)
        self._flows = flows
        self._hops = Driver(
            lambda _, task: HopRun(store, services, self.waits, task),
            hops.advance,
            decisions.resolve,
            retries.carry_over,
        )

    @property
    def may_take_over(self) -> bool:
        return not self.stopping and self._registry.fleet.epoch is not None

    def was_handed_here(self, stored: StoredTask) -> bool:
        return stored.owner == stored.execution.handed_to == self.store.router_id

    def driver_of(self, task: StoredTask) -> Driver:
        return self._flows if task.record.request.flow else self._hops

    def check_ready(self) -> None:
        if self.stopping:
            raise Unavailable("stopping", "the router is stopping")
        self._registry.check_ready()

    async def start(self, task: StoredTask) -> TaskRecord:
        """Commit a new task, or raise AlreadyExists."""
        self.check_ready()
        run = self.new_run(task)
        await run.admit()
        if run.is_ours:
            self.launch(run)
        return run.stored.record

    async def submit(self, task: StoredTask) -> tuple[TaskRecord, bool]:
        """Commit a new task, or join the one that has its id. Also says whether it is new."""
        if named := files.named_by(task):
            await files.admit_to_new(self.store, task, named)
        try:
            return await self.start(task), True
        except (AlreadyExists, Unavailable) as refusal:
            # A repeat adds no work, so it is welcome even when new work is not.
            if known := await self.store.find(task.id):
                requests.check_repeat(known.record, task.record)
                return known.record, False
            if isinstance(refusal, Unavailable):
                raise
            raise Unavailable("just_removed", "that task has just been removed") from None

    async def wait(
        self,
        record: TaskRecord,
        states: Collection[State],
        timeout_sec: float | None,
        *,
        fresh: bool,
    ) -> TaskRecord:
        """The record once it is in one of `states`, or as it stands when the time is up."""
        if record.state in states or timeout_sec == 0:
            return record
        task = await self.store.wait(
            record.task_id, lambda task: task.record.state in states, timeout_sec, fresh=fresh
        )
        return task.record

    async def change(self, stored: StoredTask, rule: TaskRule) -> StoredTask:
        def then_advance(task: StoredTask, settings: Settings, now: float) -> None:
            rule(task, settings, now)
            self.driver_of(task).advance(task, settings, now)

        was_open = not stored.record.finished_at and not stored.execution.attempt
        task = await super().change(stored, then_advance)
        if was_open and task.record.finished_at and task.execution.asked:
            self._channels.abandon(task.execution.asked)
        return task

    async def answer(
        self,
        task: StoredTask,
        held: Operation,
        answer: Any,
        by: str,
        receipt: Operation | None = None,
    ) -> TaskRecord:
        """Answer a question at or below the task, and give the task's record after that."""
        await self.waits.answer(held, answer, by, receipt)
        return (await self.change(await self.store.load(task.id), decisions.touch)).record

    async def decide(
        self, alternatives: list[PlacementRequest], check: DecisionCheck | None = None
    ) -> Decision:
        """Where a hop would go, without committing or reserving anything."""
        chosen = await self._placer.choose(alternatives)
        if isinstance(chosen, list):
            self._registry.check_ready()
            reasons = explain(self._registry.fleet, chosen, time.monotonic())
            return Decision("unrouted", reasons=reasons)
        request, first = chosen

        def routed(placement: Placement) -> Decision:
            offer = placement.offer
            who = offer.agent_id, offer.skill.skill_id, offer.instance_id
            score = request.score_at(offer)
            return Decision("routed", *who, request.matched_by, score, version=offer.version)

        if check is None:
            return routed(first)
        return await check(routed(first), lambda: routed(self.slots.place(request) or first))

    async def check_tags(self, tags: list[str] | None) -> None:
        """A person's slip is refused while they can still mend it."""
        if not tags:
            return
        decision = await self.decide([PlacementRequest(tags, None, None, "tags")])
        for reason in decision.reasons:
            if reason.code == "no_match":
                raise invalid_field("/tags", reason.detail.partition("; one has left")[0])

    async def with_attempt(
        self, task_id: str, hop_token: str, *, lasting: bool = True
    ) -> StoredTask:
        """In outline. Raises Conflict unless the token is that of the task's present attempt.

        Unless it must be `lasting`, this may be the run's own copy, good only until an await.
        """
        if not lasting and (run := self.runs.get(task_id)) and run.stored.has_attempt(hop_token):
            return run.stored
        task = await self.store.outline(task_id)
        if task is None or not task.has_attempt(hop_token):  # alike, so as to reveal no task's id
            raise Conflict("attempt_over", "this attempt is over; stop working on it")
        return task

    async def add_note(self, task: StoredTask, hop_token: str, note: Note) -> None:
        notes.check(note)
        run = self.runs.get(task.id)
        if isinstance(run, HopRun) and run.stored.has_attempt(hop_token):
            run.on_note(note)
        else:
            await self.store.add_agents_notes(task, [task.note(note.type, note.data, time.time())])

    async def close(self) -> None:
        await super().close()
        await self._placer.intents.close()

    def new_run(self, stored: StoredTask) -> TaskRun:
        return self.driver_of(stored).new_run(self, stored)

    async def on_due(self, stored: StoredTask) -> None:
        await self.change(stored, decisions.touch)

    def on_takeover(
        self, lapsed_owner: str, stored: StoredTask, settings: Settings, now: float
    ) -> None:
        handovers.record_takeover(lapsed_owner, stored, now)

    def on_crash(self, stored: StoredTask, settings: Settings, now: float) -> None:
        if stored.record.hold:
            stored.release(now)
        stored.finish("fail", INTERNAL_ERROR, now)
