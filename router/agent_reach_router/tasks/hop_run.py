"""The hop loop: one coroutine that drives one task until it is final, held or taken away.

Each step reads the task, makes one decision or waits for one thing, and commits.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.hops import Note
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error, Waiting
from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.store import RETRY_SEC, AlreadyExists, retry_forever
from agent_reach_router.journal import task_reads
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.intent.index import MatcherFailed
from agent_reach_router.placement.member import AWAITING_HUMAN, Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.placement.policies import PolicyFailed
from agent_reach_router.placement.skill_health import SkillHealth
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks import (
    admission,
    budgets,
    conversations,
    feedback,
    files,
    handovers,
    hops,
    misfits,
    outcomes,
    queueing,
    routing,
)
from agent_reach_router.tasks.connections import Connections
from agent_reach_router.tasks.execution import ActiveAttempt
from agent_reach_router.tasks.handovers import Handovers
from agent_reach_router.tasks.notes import NoteBuffer
from agent_reach_router.tasks.outcomes import FailureContext
from agent_reach_router.tasks.pinning import Pinning, with_pins
from agent_reach_router.tasks.placer import Choice, Placer
from agent_reach_router.tasks.queueing import Wait
from agent_reach_router.tasks.run import TaskRun
from agent_reach_router.tasks.slots import QueueEntry, Slot, reason_to_wait
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.tasks.waits import DurableWaits
from agent_reach_router.transports.accepted_link import NOT_CONNECTED
from agent_reach_router.transports.channel import Asked, Conversation, Outcome, TransportError
from agent_reach_router.transports.channels import Channels

# What takes longer is waited for in the queue. What is quicker is spared that commit.
_QUICK_MATCH_SEC, _QUICK_PAUSE_SEC = 0.5, 0.1
# Stopping the clock for each quick sub-task would cost two commits. Until they add up to this much,
# such waits are only remembered, and are given back together.
_QUICK_WAITS_SEC = 1.0
_LOOK_SEC = 2  # at settings that lack what a task needs
_NO_CONVERSATION = Conversation()


class HopServices(NamedTuple):
    registry: RegistryWatcher
    placer: Placer
    channels: Channels
    connections: Connections
    handovers: Handovers


class HopRun(TaskRun):
    def __init__(
        self, store: TaskStore, services: HopServices, waits: DurableWaits, task: StoredTask
    ) -> None:
        super().__init__(store, task, hops.advance)
        self._registry, self._placer, self._channels, self._connections, self._handovers = services
        self._slots, self._config = services.placer.slots, store.config
        self._waits = waits
        self.conversation = _NO_CONVERSATION
        self._named: Conversation | None = None  # until it is committed
        self._matching: asyncio.Task[Choice] | None = None
        self._entry: QueueEntry | None = None
        self._arrivals = 0
        self._wait = Wait("matching")
        self._slot: Slot | None = None
        self._outcome: Outcome | None = None
        self._moved_to: str | None = None
        self._notes = NoteBuffer()
        self._waited_sec = 0.0  # for sub-tasks, while the clock ran
        self._failed_at: tuple[SkillHealth, ...] = ()

    @cached_property
    def _pinning(self) -> Pinning:
        return Pinning(self._store.journal, self._registry)

    def on_named(self, named: Conversation) -> None:
        self._named = named
        self._wakeup.set()

    def on_note(self, note: Note) -> None:
        if self._notes.due_at is None:
            self._wakeup.set()
        self._notes.add(note)

    def on_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._wakeup.set()

    def on_moved(self, router_id: str) -> None:
        self._moved_to = router_id
        self._wakeup.set()

    async def admit(self) -> None:
        """Take a new task as far as its first commit, which is usually its first attempt too."""
        try:
            while not self.stored.revision:
                await self._find_slot()
        except BaseException:
            self._release()
            raise

    async def drive(self) -> None:
        try:
            while self.is_woken or self.is_ours:
                active = self.stored.execution.attempt
                if active and self.is_ours:
                    await self._run_attempt(active)
                elif self.is_woken:
                    self._release()
                    await self._catch_up(None)
                elif self._entry:
                    await self._wait_in_queue(self._entry)
                else:
                    await self._find_slot()
        finally:
            self._release()
            for health in self._failed_at:
                health.forget(self.stored.id)

    async def _find_slot(self) -> None:
        task, settings = self.stored, self._config.current
        if task.remaining_sec(time.time()) <= 0:
            return await self._time_out()
        if task.execution.gate == "turn" and not task.revision:
            admission.check_room_for_turn(task, self._placer, settings)
        if task.execution.pause_requested or task.execution.gate:
            return await self.commit(hops.advance)
        try:
            if self._matching:
                choice = await self._matched(self._matching)
            else:
                alternatives = routing.placement_requests(task, settings)
                if self._registry.fleet.releases.versioned:
                    alternatives = await self._pinning.attach(task, alternatives)
                self._arrivals = self._registry.fleet.arrivals
                choice = self._placer.at_once(alternatives) or await self._choose(alternatives)
        except (PolicyFailed, MatcherFailed) as error:
            return await self.commit(partial(hops.cannot_place, Error(error.code, error.detail)))
        if choice is None:
            return None
        if isinstance(choice, list):
            return await self._find_nobody(choice, settings)
        request, (offer, busy) = choice
        if hops.reason_to_hold(task, request, offer):
            return await self.commit(partial(hops.dispatch, request, offer))
        pause_sec = task.execution.not_before and task.execution.not_before - time.time()
        if pause_sec > 0 and (why := queueing.for_backoff(task, request, offer, time.monotonic())):
            due_at = time.monotonic() + pause_sec
            if pause_sec < _QUICK_PAUSE_SEC:
                return await self._sleep_until(due_at)
            return await self._queue([request], None, Wait(why, offer, due_at))
        if busy:
            why = reason_to_wait([each.member for each in busy], [each.health for each in busy])
            return await self._queue([request], busy, Wait(why, offer))
        is_suspect = request.max_suspects is not None
        slot = self._slots.take(offer, task.record.identity_id, is_suspect=is_suspect)
        return await self._dispatch(request, slot)

    async def _choose(self, alternatives: list[PlacementRequest]) -> Choice | None:
        """A match goes on beside the run, so that the task can be seen, cancelled and timed out."""
        placer = self._placer
        if not any(each.intent for each in alternatives):
            return await placer.choose(alternatives)
        self._matching = matching = asyncio.create_task(placer.choose(alternatives))
        await asyncio.wait([matching], timeout=_QUICK_MATCH_SEC)
        if not matching.done():
            admission.check_room(self.stored, placer, self._config.current, is_matching=True)
            matching.add_done_callback(lambda _: self._wakeup.set())
            await self._say_why(Wait("matching"))
        return None

    async def _matched(self, matching: asyncio.Task[Choice]) -> Choice | None:
        if not matching.done():
            await self._sleep_until(math.inf)
            return None
        self._matching = None
        if isinstance(choice := matching.result(), list):
            return choice
        placement = self._slots.place(choice[0])  # others may have taken the room since
        return (choice[0], placement) if placement else None

    async def _find_nobody(self, alternatives: list[PlacementRequest], settings: Settings) -> None:
        task, fleet, now = self.stored, self._registry.fleet, time.monotonic()
        if fleet.epoch is None and task.revision:  # it was approved or resumed here
            return await self._sleep_until(now + RETRY_SEC)
        self._registry.check_ready()
        omissions = self._config.omissions
        if omissions.has_just_lost("identity", task.execution.acting_id, time.time()):
            return await self._queue(
                alternatives, (), Wait("settings_incomplete", until=now + _LOOK_SEC)
            )
        refusals = misfits.find(task, fleet, settings, now)
        if wait := queueing.for_agent(task, alternatives, fleet, settings, now):
            cause = misfits.in_words(refusals) if refusals else ""
            return await self._queue(alternatives, (), wait._replace(cause=cause))
        if refusals:
            return await self.commit(partial(misfits.ask_person, refusals))
        return await self.commit(partial(hops.find_nobody, explain(fleet, alternatives, now)))

    async def _time_out(self, seen: Error | None = None) -> None:
        task, why = self.stored, self.stored.record.waiting_for
        if why and why.reason == "agent_away" and not task.is_firm:
            fleet, settings = self._registry.fleet, self._config.current
            if refusals := misfits.find(task, fleet, settings, time.monotonic()):
                return await self.commit(partial(misfits.ask_person, refusals))
        return await self.commit(partial(hops.time_out, seen=seen))

    async def _queue(
        self, alternatives: list[PlacementRequest], candidates: Sequence[Offer] | None, wait: Wait
    ) -> None:
        task = self.stored
        admission.check_room(task, self._placer, self._config.current)
        wanted = queueing.wanted_in_words(task, wait.offer)
        who, rank = task.record.identity_id, queueing.rank(task)
        entry = QueueEntry(
            alternatives, who, rank, self._wakeup.set, wait.reason, wanted, len(task.round)
        )
        if candidates and task.wanted.fallback_tags and alternatives[0].last_resort:
            others = routing.placement_requests(task, self._config.current)
            if alternatives[0].matched_by != "fallback_tags":
                entry.rather = [each for each in others if each.matched_by == "fallback_tags"]
        self._entry, entry.arrivals = entry, self._arrivals
        self._slots.join(entry, candidates)
        await self._say_why(wait, has_fitted=bool(candidates))
        if not self.stored.execution.clock_stopped_at:
            entry.expires_at = time.monotonic() + self.stored.remaining_sec(time.time())

    async def _say_why(self, wait: Wait, *, has_fitted: bool = False) -> None:
        self._wait, now = wait, time.time()
        wanted = queueing.wanted_in_words(self.stored, wait.offer)
        is_timed = wait.reason in ("backoff", "retry_later")
        told = Waiting(
            wait.reason,
            queueing.detail(wait, wanted),
            wanted,
            wait.offer.agent_id if wait.offer else None,
            moment(now),
            moment(self.stored.execution.not_before) if is_timed else None,
        )
        await self.commit(partial(hops.wait, told, wait.offer if has_fitted else None))

    async def _wait_in_queue(self, entry: QueueEntry) -> None:
        if entry.waiting and entry.reason != self._wait.reason:
            return await self._say_why(self._wait._replace(reason=entry.reason))
        if entry.waiting:
            if (patience_sec := queueing.patience_sec(self.stored, time.time())) <= 0:
                self._release()
                return await self.commit(hops.start_clock)
            await self._sleep_until(min(self._wait.until, time.monotonic() + patience_sec))
        in_time = self.stored.remaining_sec(time.time()) > 0
        if entry.slot and in_time and not self.is_woken:
            self._entry = None
            await self._dispatch(entry.alternatives[0], entry.slot)
        elif not in_time and not self.is_woken:
            seen = self._wait.offer.health.last_error if self._wait.offer else None
            self._release()
            await self._time_out(seen)
        elif not entry.waiting or time.monotonic() >= self._wait.until:
            self._release()

    async def _dispatch(self, request: PlacementRequest, slot: Slot) -> None:
        self._slot, pins = slot, None
        if slot.offer.agent_id in self._registry.fleet.releases.versioned:
            pins = await self._pinning.claim(self.stored, request, slot.offer)
            if pins is None:
                return self._release()
        router_id = slot.offer.member.connected_to
        rule = partial(handovers.dispatch, router_id) if router_id else hops.dispatch
        dispatch = partial(rule, request, slot.offer)
        await self.commit(partial(with_pins, pins, dispatch) if pins else dispatch)
        task = self.stored
        is_begun = task.execution.attempt and task.owner == (router_id or self._router_id)
        if not is_begun or task.record.attempts[-1].instance_id != slot.offer.instance_id:
            self._release()
        elif router_id:
            self._slot = None
            self._handovers.keep_counting(slot, task)

    async def _run_attempt(self, active: ActiveAttempt) -> None:
        """Send the attempt that the journal holds, and commit its outcome."""
        taken_over = self._slot is None and not active.is_unsent
        slot = self._slot = self._slot or await self._find_again()
        if not taken_over and (slot is None or self._has_lost_link(slot.offer)):
            await self.commit(partial(outcomes.settle, NOT_CONNECTED))
            return self._release()
        if active.is_unsent and active.at_most_once:
            await self.commit(handovers.mark_sent)
            is_ours = self.is_ours and self.stored.has_attempt(active.hop_token)
            return None if is_ours else self._release()
        active.is_unsent = False
        if slot is None:
            lost = TransportError(
                "connection_lost", "the instance left while the task changed routers"
            )
            return await self.commit(
                partial(outcomes.settle, lost, circumstances=FailureContext(was_waiting=True))
            )
        offer, task_id = slot.offer, self.stored.id
        instance, began = offer.member.instance, time.monotonic()
        self._outcome = self._named = self._moved_to = None
        request = routing.hop_request(self.stored, active, time.time())
        if instance.manifest.runtime.transport == "a2a":
            if not await self._recall_conversation(active):
                return self._release()
        elif self.stored.execution.session:
            request.history = await retry_forever(self._store.history, self.stored)
            await retry_forever(files.admit_history, request.history, self._store, self.stored)
        channel = (
            self._connections.channel_to(instance)
            if instance.manifest.runtime.dials_in
            else self._channels.to(instance, offer.member.set_silent)
        )
        if taken_over and (active.at_most_once or self.conversation.remote_id):
            channel.fetch(request, self)
        else:
            channel.run(request, self, may_repeat=not active.at_most_once)
        try:
            if outcome := await self._await_outcome(active, slot):
                if (
                    taken_over
                    and isinstance(outcome, TransportError)
                    and outcome.code == "unreachable"
                ):
                    outcome = outcome._replace(code="connection_lost")  # it may have been started
                outcome = outcomes.checked(outcome, offer.skill, offer.output_schema)
                outcome = await files.checked(outcome, self._store, self.stored)
                outcome = await budgets.beside_models(self._store.journal, task_id, outcome)
                now = time.monotonic()
                feedback.learn(self._registry, offer, task_id, outcome, now - began, now)
                await feedback.recall(self._store.journal, self._registry.fleet, offer)
                had_company = taken_over or slot.has_had_company
                circumstances = FailureContext(
                    offer.health.is_in_outage, had_company, not slot.held
                )
                if offer.health.last_error and offer.health not in self._failed_at:
                    self._failed_at += (offer.health,)
                self._slots.free(slot)
                await self._save_notes()
                await self._give_back_waits()
                if isinstance(outcome, Asked):
                    with contextlib.suppress(AlreadyExists):  # then the attempt is over
                        asking = outcome, self.stored, active, self._waits
                        outcome = await retry_forever(conversations.ask, *asking)
                # It may have been waiting, or be about to.
                if self.is_woken and isinstance(outcome, Asked | TransportError):
                    await self.refresh()
                    self.is_woken = True
                if self.is_ours and self.stored.has_attempt(active.hop_token):  # as last committed
                    await self.commit(
                        partial(outcomes.settle, outcome, circumstances=circumstances)
                    )
                self.is_woken |= circumstances.was_waiting  # for what may still hold its clock
            elif self.stored.record.state == "timed_out":
                offer.health.was_cut_off(time.monotonic() - began)
        except BaseException:
            channel.detach(active.hop_token, over=False)
            raise
        channel.detach(active.hop_token, over=not self.stored.has_attempt(active.hop_token))
        return self._release()

    def _has_lost_link(self, offer: Offer) -> bool:
        instance = offer.member.instance
        return instance.manifest.runtime.dials_in and not self._connections.is_here(instance)

    async def _recall_conversation(self, active: ActiveAttempt) -> bool:
        """False if the attempt has failed before it was sent."""
        found = await conversations.resume(self._store, self.stored, active)
        if isinstance(found, Conversation):
            self.conversation = found
            return True
        if asked := self.stored.execution.asked:
            self._channels.abandon(asked)
        await self.commit(partial(outcomes.settle, found))
        return False

    async def _find_again(self) -> Slot | None:
        attempt, registry = self.stored.record.attempts[-1], self._registry
        if registry.fleet.find(attempt.instance_id) is None:
            await registry.catch_up()
        member = registry.fleet.find(attempt.instance_id)
        offer = member.offers.get(attempt.skill_id) if member else None
        if offer is None or not offer.is_in(self.stored.record.request.zone):
            return None  # it has left, or has registered again in another zone
        return self._slots.take(offer, self.stored.record.identity_id)

    async def _await_outcome(self, active: ActiveAttempt, slot: Slot) -> Outcome | None:
        """None if the attempt was ended, or the task taken away, by something else."""
        hop_left_sec = active.timeout_sec or math.inf
        while self.is_ours and self.stored.has_attempt(active.hop_token):
            now, execution = time.monotonic(), self.stored.execution
            is_working = slot.held
            is_owed_time = (
                not is_working and not execution.clock_stopped_at and not self.stored.is_firm
            )
            is_overdue = self.stored.time_left_sec(time.time()) <= 0
            if named := self._named:
                self._named = None
                await self.commit(partial(conversations.remember, named))
            elif self._outcome is not None:
                return self._outcome
            elif router_id := self._moved_to:
                await self._save_notes()
                await self.commit(partial(handovers.move, router_id))
                return None
            elif self.is_woken:
                await self._catch_up(slot)
            elif self._notes.due_at is not None and now >= self._notes.due_at:
                await self._save_notes()
            elif self._waited_sec >= _QUICK_WAITS_SEC or (is_overdue and self._waited_sec):
                await self._give_back_waits(stops_clock=is_owed_time)
            elif is_overdue:
                await self._save_notes()
                await self.commit(hops.time_out)
            elif hop_left_sec <= 0 and (hop_left_sec := await self._since_progress(active)) <= 0:
                return TransportError(
                    "hop_timeout", f"no answer within {active.timeout_sec:g} seconds"
                )
            else:
                due_at = now + (_QUICK_WAITS_SEC if is_owed_time else math.inf)
                due_at = now + hop_left_sec if is_working else due_at
                await self._sleep_until(min(due_at, self._notes.due_at or math.inf))
            if is_working:
                hop_left_sec -= time.monotonic() - now
            elif is_owed_time and not self.stored.execution.clock_stopped_at:
                self._waited_sec += time.monotonic() - now
        return None

    async def _since_progress(self, active: ActiveAttempt) -> float:
        """What is left of an estimated timeout, if it starts again at the last sign of progress."""
        if not active.is_estimate or active.timeout_sec is None:
            return 0
        noted_at = self._notes.last_at
        with contextlib.suppress(Unavailable):  # notes and calls may have gone to another router
            script = task_reads.last_progress_at(self.stored.id)
            noted_at = max(noted_at, await self._store.journal.read(script))
        return min(noted_at - time.time(), 0) + active.timeout_sec

    async def _give_back_waits(self, *, stops_clock: bool = False) -> None:
        if self._waited_sec >= _QUICK_WAITS_SEC or self.stored.remaining_sec(time.time()) <= 0:
            waited_sec, self._waited_sec = self._waited_sec, 0.0
            if waited_sec:
                await self.commit(partial(hops.give_back, waited_sec, stops_clock))

    async def _catch_up(self, slot: Slot | None) -> None:
        """A hop gives up its slot while it waits, so its sub-tasks cannot deadlock a full agent."""
        await self.refresh()
        if not self.is_ours:
            return
        waits = self.stored.waits
        if waits.hold:  # streams end at a hold, so what was said before it goes first
            await self._save_notes()
        if slot and (waits.blocked or waits.has_subtasks):
            for_person = bool(waits.blocked)
            self._slots.park(slot, AWAITING_HUMAN if for_person else self.stored.execution.depth)
        elif slot:
            self._slots.hold(slot)
        await self.commit(partial(hops.follow_subtasks, slot is not None))

    async def _save_notes(self) -> None:
        if self._notes.due_at is not None:
            await retry_forever(
                self._store.add_agents_notes, self.stored, self._notes.take(self.stored)
            )

    async def _sleep_until(self, monotonic: float) -> None:
        """Or until it is woken, or the task's time is up."""
        timeout_sec = monotonic - time.monotonic()
        if not self.stored.execution.clock_stopped_at:
            timeout_sec = min(timeout_sec, self.stored.time_left_sec(time.time()))
        await self._wakeup.wait(None if timeout_sec == math.inf else timeout_sec)

    def _release(self) -> None:
        if self._matching is not None:
            self._matching.cancel()
        if self._entry is not None:
            self._slots.leave(self._entry)
        if self._slot is not None:
            self._slots.free(self._slot)
        self._matching = self._entry = self._slot = None
        self.conversation = _NO_CONVERSATION
