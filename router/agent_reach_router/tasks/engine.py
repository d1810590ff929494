"""The way in to tasks: submit, wait and change. It keeps a Run for each task that is ours."""

import time
from collections.abc import Callable, Collection
from typing import Protocol

from agent_reach.net.jobs import Jobs
from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.errors import Conflict, NotFound, Unavailable
from agent_reach.protocol.hops import Note
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import FINAL, Decision, Error, State, TaskRecord
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal import task_writes
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.task_writes import Reminder
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks import requests
from agent_reach_router.tasks.chooser import Chooser
from agent_reach_router.tasks.run import Parts, Run
from agent_reach_router.tasks.store import Store, TaskExists
from agent_reach_router.tasks.stored_task import Entry, Rule
from agent_reach_router.transports.channels import Channels


class Driver(Protocol):
    """Takes one task as far as it can go: a Run, or for a flow its like."""

    entry: Entry

    def poke(self) -> None: ...

    async def admit(self) -> None: ...

    async def drive(self) -> None: ...


class Engine:
    flow_driver: Callable[[Entry], Driver]  # set by the service, because flows stand on tasks

    def __init__(
        self,
        config: Config,
        journal: Journal,
        registry: RegistryWatcher,
        chooser: Chooser,
        channels: Channels,
    ) -> None:
        self.store = Store(journal, config, new_id(), self._committed)
        self.slots = chooser.slots
        self.runs: dict[str, Driver] = {}
        self.ended_early = Wakeup()  # rung when a task may have left sub-tasks behind
        self.stopping = False
        self._parts = Parts(config, self.store, registry, self.slots, channels, chooser)
        self._jobs = Jobs()

    def check_ready(self) -> None:
        if self.stopping:
            raise Unavailable("stopping", "the router is stopping")
        self._parts.registry.check_ready()

    async def start(self, entry: Entry) -> TaskRecord:
        """Commit a new task, or raise TaskExists."""
        self.check_ready()
        run = self._driver_for(entry)
        await run.admit()
        if run.entry.owner:
            self._launch(run)
        return run.entry.record

    async def submit(self, entry: Entry) -> tuple[TaskRecord, bool]:
        """Commit a new task, or join the one that has its id. Also says whether it is new."""
        asked = entry.record
        try:
            return await self.start(entry), True
        except (TaskExists, Unavailable) as refusal:
            try:  # a repeat adds no work, so it is welcome even when new work is not
                known = (await self.store.load(asked.task_id)).record
            except NotFound:
                if isinstance(refusal, Unavailable):
                    raise refusal from None
                raise Unavailable("just_removed", "that task has just been removed") from None
            requests.check_repeat(known, asked)
            return known, False

    async def wait(
        self,
        record: TaskRecord,
        states: Collection[State],
        timeout_sec: float | None,
        *,
        fresh: bool,
    ) -> TaskRecord:
        """The record once it is in one of `states`, or as it stands when the time is up.

        A `fresh` record has just been committed here, so no change can have been missed.
        """
        if record.state in states or timeout_sec == 0:
            return record
        watchers, task_id = self.store.watchers, record.task_id
        deadline = None if timeout_sec is None else time.monotonic() + timeout_sec
        with watchers.watch(task_id, every_event=False) as watch:
            if not fresh or watchers.closing:
                watch.wakeup.set()
            while True:
                await watch.wakeup.wait(deadline and deadline - time.monotonic())
                told, watch.record = watch.record, None
                record = told or (await self.store.load(task_id)).record
                out_of_time = deadline is not None and time.monotonic() >= deadline
                if record.state in states or out_of_time or watchers.closing:
                    return record

    async def change(self, entry: Entry, rule: Rule) -> TaskRecord:
        """Apply a rule from outside the task's run, on whichever router that is."""
        has_changed = False  # if not, the entry may be stale, and show a hop that has ended

        def apply(entry: Entry, settings: Settings, now: float) -> None:
            nonlocal has_changed
            rule(entry, settings, now)
            has_changed = bool(entry.events)

        entry = await self.store.change(entry, apply)
        if run := self.runs.get(entry.record.task_id):
            run.poke()
        elif has_changed and entry.owner == self.store.router_id:
            self._launch(self._driver_for(entry))
        return entry.record

    async def decide(self, demands: list[PlacementRequest]) -> Decision:
        """Where a hop would go, without committing or reserving anything."""
        chosen = await self._parts.chooser.choose(demands)
        if not isinstance(chosen, list):
            demand, offer = chosen[0], chosen[1].offer
            who = offer.agent_id, offer.skill.skill_id, offer.instance_id
            return Decision("routed", *who, demand.matched_by, demand.score_at(offer))
        self._parts.registry.check_ready()
        reasons = explain(self._parts.registry.fleet, chosen, time.monotonic())
        return Decision("unrouted", reasons=reasons)

    async def attempt_in_flight(self, task_id: str, hop_token: str) -> Entry:
        """Raises Conflict unless the token is that of the task's present attempt."""
        entry = await self.store.load(task_id)
        if not entry.is_flying(hop_token):
            raise Conflict("attempt_over", "this attempt is over; stop working on it")
        return entry

    async def add_note(self, entry: Entry, note: Note) -> None:
        task_id, flight = entry.record.task_id, entry.progress.flight
        run = self.runs.get(task_id)
        if isinstance(run, Run) and flight and run.entry.is_flying(flight.hop_token):
            run.on_note(note)
        else:
            await self.store.add_notes(task_id, [entry.event(note.type, note.data, time.time())])

    def poke(self, task_id: str) -> None:
        if run := self.runs.get(task_id):
            run.poke()

    async def remind(self, task_id: str) -> None:
        """Its hop now waits for something that an earlier attempt began. Tell its router."""
        await self.store.journal.write_batched(
            task_writes.remind, Reminder(task_id, self.store.router_id)
        )
        self.poke(task_id)

    async def close(self) -> None:
        """Leave the open tasks as they are, for another router."""
        self.store.watchers.close()
        await self._jobs.stop()
        await self._parts.chooser.intents.close()

    def _driver_for(self, entry: Entry) -> Driver:
        return self.flow_driver(entry) if entry.record.request.flow else Run(self._parts, entry)

    def _launch(self, run: Driver) -> None:
        if not self.store.watchers.closing:
            self.runs[run.entry.record.task_id] = run
            self._jobs.spawn(self._drive(run))

    async def _drive(self, run: Driver) -> None:
        task_id = run.entry.record.task_id
        try:
            await run.drive()
        except NotFound:
            pass  # it ended elsewhere, and retention has removed it
        except Exception as error:
            log.error("task_crashed", error, task_id=task_id)
            await self.store.change(await self.store.load(task_id), _crashed, patient=True)
        finally:
            del self.runs[task_id]

    def _committed(self, entry: Entry) -> None:
        record = entry.record
        if record.parent_task_id:
            self.poke(record.parent_task_id)
        if record.state in FINAL and record.state != "succeeded":
            self.ended_early.set()


def _crashed(entry: Entry, settings: Settings, now: float) -> None:
    if entry.owner:
        if entry.record.hold:
            entry.release(now)
        entry.finish("fail", Error("internal_error", "the router broke; see its log"), now)
