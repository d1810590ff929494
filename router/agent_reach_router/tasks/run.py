"""The hop loop: one coroutine that drives one task until it is final, held or taken away.

Each step reads the task, makes one decision or waits for one thing, and commits. It keeps nothing
that a router taking over would miss, so a takeover is just a Run that starts from the journal.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.hops import Note
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error, Waiting
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal import task_reads
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.intent.index import MatcherFailed
from agent_reach_router.placement.member import FOR_A_PERSON, Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.placement.policies import PolicyFailed
from agent_reach_router.placement.skill_health import SkillHealth
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks import feedback, hops, routing, waiting
from agent_reach_router.tasks.chooser import Choice, Chooser
from agent_reach_router.tasks.hops import Excuses
from agent_reach_router.tasks.notes import NoteBuffer
from agent_reach_router.tasks.slots import Slot, Slots, Ticket, reason_to_wait
from agent_reach_router.tasks.store import RETRY_SEC, Store
from agent_reach_router.tasks.stored_task import Entry, Flight, Rule
from agent_reach_router.tasks.waiting import Wait
from agent_reach_router.transports.channel import Outcome, TransportError
from agent_reach_router.transports.channels import Channels

# What takes longer is waited for in the queue. What is quicker is spared that commit.
_QUICK_MATCH_SEC, _QUICK_PAUSE_SEC = 0.5, 0.1
# Stopping the clock for each quick sub-task would cost two commits. Until they add up to this much,
# such waits are only remembered, and are given back together.
_QUICK_WAITS_SEC = 1.0
_LOOK_SEC = 2  # at settings that lack what a task needs


class Parts(NamedTuple):
    """What all runs share."""

    config: Config
    store: Store
    registry: RegistryWatcher
    slots: Slots
    channels: Channels
    chooser: Chooser


class Run:
    def __init__(self, parts: Parts, entry: Entry) -> None:
        self.entry = entry
        self._parts = parts
        self._wakeup = Wakeup()
        # A run that starts from the journal has yet to learn about the task's sub-tasks.
        self._poked = entry.revision > 0
        self._matching: asyncio.Task[Choice] | None = None
        self._ticket: Ticket | None = None
        self._arrivals = 0
        self._wait = Wait("matching")
        self._slot: Slot | None = None
        self._outcome: Outcome | None = None
        self._notes = NoteBuffer()
        self._waited_sec = 0.0  # for sub-tasks, while the clock ran
        self._failed_at: tuple[SkillHealth, ...] = ()

    def poke(self) -> None:
        """Someone else has changed the task, or one of its sub-tasks or held calls."""
        self._poked = True
        self._wakeup.set()

    def on_note(self, note: Note) -> None:
        if self._notes.due_at is None:
            self._wakeup.set()
        self._notes.add(note)

    def on_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._wakeup.set()

    async def admit(self) -> None:
        """Take a new task as far as its first commit, which is usually its first attempt too."""
        try:
            while not self.entry.revision:
                await self._find_slot()
        except BaseException:
            self._let_go()
            raise

    async def drive(self) -> None:
        try:
            while self._poked or self._is_ours:
                flight = self.entry.progress.flight
                if flight and self._is_ours:
                    await self._fly(flight)
                elif self._poked:
                    self._let_go()
                    await self._catch_up(None)
                elif self._ticket:
                    await self._wait_in_queue(self._ticket)
                else:
                    await self._find_slot()
        finally:
            self._let_go()
            for health in self._failed_at:
                health.forget(self.entry.record.task_id)

    @property
    def _is_ours(self) -> bool:
        return self.entry.owner == self._parts.store.router_id

    async def _find_slot(self) -> None:
        parts, entry, settings = self._parts, self.entry, self._parts.config.current
        if entry.remaining_sec(time.time()) <= 0:
            return await self._change(hops.time_out)
        if entry.progress.pause_requested:
            return await self._change(hops.pause_if_requested)
        try:
            if self._matching:
                choice = await self._matched(self._matching)
            else:
                demands = routing.demands(entry, settings)
                self._arrivals = parts.registry.fleet.arrivals
                choice = parts.chooser.at_once(demands) or await self._choose(demands)
        except (PolicyFailed, MatcherFailed) as error:
            return await self._change(partial(hops.cannot_place, Error(error.code, error.detail)))
        if choice is None:
            return None
        if isinstance(choice, list):
            return await self._find_nobody(choice, settings)
        demand, (offer, busy) = choice
        if hops.reason_to_hold(entry, demand, offer):
            return await self._change(partial(hops.dispatch, demand, offer))
        pause_sec = entry.progress.not_before and entry.progress.not_before - time.time()
        if pause_sec > 0 and (why := waiting.for_backoff(entry, demand, offer, time.monotonic())):
            due_at = time.monotonic() + pause_sec
            if pause_sec < _QUICK_PAUSE_SEC:
                return await self._sleep_until(due_at)
            return await self._queue([demand], None, Wait(why, offer, due_at))
        if busy:
            why = reason_to_wait([each.member for each in busy], [each.health for each in busy])
            return await self._queue([demand], busy, Wait(why, offer))
        is_suspect = demand.max_suspects is not None
        slot = parts.slots.take(offer, entry.record.identity_id, is_suspect=is_suspect)
        return await self._dispatch(demand, slot)

    async def _choose(self, demands: list[PlacementRequest]) -> Choice | None:
        """A match goes on beside the run, so that the task can be seen, cancelled and timed out."""
        chooser = self._parts.chooser
        if not any(each.intent for each in demands):
            return await chooser.choose(demands)
        self._matching = matching = asyncio.create_task(chooser.choose(demands))
        await asyncio.wait([matching], timeout=_QUICK_MATCH_SEC)
        if not matching.done():
            self._check_room(chooser.intents.waiting - 1)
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
        placement = self._parts.slots.place(choice[0])  # others may have taken the room since
        return (choice[0], placement) if placement else None

    async def _find_nobody(self, demands: list[PlacementRequest], settings: Settings) -> None:
        entry, fleet, now = self.entry, self._parts.registry.fleet, time.monotonic()
        if fleet.epoch is None and entry.revision:  # it was approved or resumed here
            return await self._sleep_until(now + RETRY_SEC)
        self._parts.registry.check_ready()
        omissions = self._parts.config.omissions
        if omissions.has_just_lost("identity", entry.progress.acting_id, time.time()):
            return await self._queue(
                demands, (), Wait("settings_incomplete", until=now + _LOOK_SEC)
            )
        if (wait := waiting.for_agent(entry, demands, fleet, settings, now)) is None:
            return await self._change(partial(hops.find_nobody, explain(fleet, demands, now)))
        return await self._queue(demands, (), wait)

    async def _queue(
        self, demands: list[PlacementRequest], candidates: Sequence[Offer] | None, wait: Wait
    ) -> None:
        entry = self.entry
        self._check_room(self._parts.chooser.intents.waiting)
        wanted = waiting.wanted_in_words(entry, wait.offer)
        who, rank = entry.record.identity_id, waiting.rank(entry)
        ticket = Ticket(demands, who, rank, self._wakeup.set, wait.reason, wanted, len(entry.round))
        if candidates and entry.wanted.fallback_tags and demands[0].last_resort:
            others = routing.demands(entry, self._parts.config.current)
            if demands[0].matched_by != "fallback_tags":
                ticket.rather = [each for each in others if each.matched_by == "fallback_tags"]
        self._ticket, ticket.arrivals = ticket, self._arrivals
        self._parts.slots.join(ticket, candidates)
        await self._say_why(wait, has_fitted=bool(candidates))
        if not self.entry.progress.clock_stopped_at:
            ticket.expires_at = time.monotonic() + self.entry.remaining_sec(time.time())

    async def _say_why(self, wait: Wait, *, has_fitted: bool = False) -> None:
        self._wait, now = wait, time.time()
        wanted = waiting.wanted_in_words(self.entry, wait.offer)
        is_timed = wait.reason in ("backoff", "retry_later")
        told = Waiting(
            wait.reason,
            waiting.detail(wait.reason, wanted),
            wanted,
            wait.offer.agent_id if wait.offer else None,
            moment(now),
            moment(self.entry.progress.not_before) if is_timed else None,
        )
        await self._change(partial(hops.wait, told, wait.offer if has_fitted else None))

    def _check_room(self, others_matching: int) -> None:
        """Only a new tree is turned away."""
        record, limit = self.entry.record, self._parts.config.current.limits.max_queued_tasks
        if self.entry.revision or record.parent_task_id:
            return
        if not self._parts.slots.has_room_for(record.identity_id, limit - others_matching):
            detail = f"this router's queue holds limits.max_queued_tasks ({limit}) tasks already"
            raise Unavailable("queue_full", detail, status=429)

    async def _wait_in_queue(self, ticket: Ticket) -> None:
        if ticket.waiting and ticket.reason != self._wait.reason:
            return await self._say_why(self._wait._replace(reason=ticket.reason))
        if ticket.waiting:
            if (patience_sec := waiting.patience_sec(self.entry, time.time())) <= 0:
                self._let_go()
                return await self._change(hops.start_clock)
            await self._sleep_until(min(self._wait.until, time.monotonic() + patience_sec))
        in_time = self.entry.remaining_sec(time.time()) > 0
        if ticket.slot and in_time and not self._poked:
            self._ticket = None
            await self._dispatch(ticket.demands[0], ticket.slot)
        elif not in_time and not self._poked:
            seen = self._wait.offer.health.last_error if self._wait.offer else None
            self._let_go()
            await self._change(partial(hops.time_out, seen=seen))
        elif not ticket.waiting or time.monotonic() >= self._wait.until:
            self._let_go()

    async def _dispatch(self, demand: PlacementRequest, slot: Slot) -> None:
        self._slot = slot
        await self._change(partial(hops.dispatch, demand, slot.offer))
        is_begun = self.entry.progress.flight and self._is_ours
        if not is_begun or self.entry.record.attempts[-1].instance_id != slot.offer.instance_id:
            self._let_go()

    async def _fly(self, flight: Flight) -> None:
        """Send the attempt that the journal holds, and commit its outcome."""
        parts, taken_over = self._parts, self._slot is None
        slot = self._slot = self._slot or await self._find_again()
        if slot is None:
            lost = TransportError(
                "connection_lost", "the instance left while the task changed routers"
            )
            return await self._change(partial(hops.settle, lost, excuses=Excuses(was_waiting=True)))
        offer, task_id = slot.offer, self.entry.record.task_id
        channel = parts.channels.to(offer.member.instance, offer.member.set_silent)
        self._outcome, began = None, time.monotonic()
        if taken_over and flight.at_most_once:
            channel.fetch(flight.hop_token, self)
        else:
            request = routing.hop_request(self.entry, flight, time.time())
            channel.run(request, self, may_repeat=not flight.at_most_once)
        try:
            if outcome := await self._await_outcome(flight, slot):
                if (
                    taken_over
                    and isinstance(outcome, TransportError)
                    and outcome.code == "unreachable"
                ):
                    outcome = outcome._replace(code="connection_lost")  # it may have been started
                outcome, now = hops.checked(outcome, offer.output_schema), time.monotonic()
                feedback.learn(parts.registry, offer, task_id, outcome, now - began, now)
                await feedback.recall(parts.store.journal, parts.registry.fleet, offer)
                had_company = taken_over or slot.has_had_company
                excuses = Excuses(offer.health.is_in_outage, had_company, not slot.held)
                if offer.health.last_error and offer.health not in self._failed_at:
                    self._failed_at += (offer.health,)
                parts.slots.free(slot)
                await self._save_notes()
                await self._give_back_waits()
                if self._is_ours and self.entry.is_flying(flight.hop_token):  # as last committed
                    await self._change(partial(hops.settle, outcome, excuses=excuses))
                self._poked |= excuses.was_waiting  # for what may still hold its clock
            elif self.entry.record.state == "timed_out":
                offer.health.was_cut_off(time.monotonic() - began)
        except BaseException:
            channel.detach(flight.hop_token, over=False)
            raise
        channel.detach(flight.hop_token, over=not self.entry.is_flying(flight.hop_token))
        return self._let_go()

    async def _find_again(self) -> Slot | None:
        attempt, registry = self.entry.record.attempts[-1], self._parts.registry
        if attempt.instance_id not in registry.fleet.members:
            await registry.catch_up()
        member = registry.fleet.members.get(attempt.instance_id)
        offer = member.offers.get(attempt.skill_id) if member else None
        if offer is None or not offer.is_in(self.entry.record.request.zone):
            return None  # it has left, or has registered again in another zone
        return self._parts.slots.take(offer, self.entry.record.identity_id)

    async def _await_outcome(self, flight: Flight, slot: Slot) -> Outcome | None:
        """None if the attempt was ended, or the task taken away, by something else."""
        hop_left_sec = flight.timeout_sec or math.inf
        while self._is_ours and self.entry.is_flying(flight.hop_token):
            now, progress = time.monotonic(), self.entry.progress
            is_working = slot.held
            is_owed_time = (
                not is_working and not progress.clock_stopped_at and not self.entry.is_firm
            )
            is_overdue = self.entry.time_left_sec(time.time()) <= 0
            if self._outcome is not None:
                return self._outcome
            if self._poked:
                await self._catch_up(slot)
            elif self._notes.due_at is not None and now >= self._notes.due_at:
                await self._save_notes()
            elif self._waited_sec >= _QUICK_WAITS_SEC or (is_overdue and self._waited_sec):
                await self._give_back_waits(stops_clock=is_owed_time)
            elif is_overdue:
                await self._save_notes()
                await self._change(hops.time_out)
            elif hop_left_sec <= 0 and (hop_left_sec := await self._since_progress(flight)) <= 0:
                return TransportError(
                    "hop_timeout", f"no answer within {flight.timeout_sec:g} seconds"
                )
            else:
                due_at = now + (_QUICK_WAITS_SEC if is_owed_time else math.inf)
                due_at = now + hop_left_sec if is_working else due_at
                await self._sleep_until(min(due_at, self._notes.due_at or math.inf))
            if is_working:
                hop_left_sec -= time.monotonic() - now
            elif is_owed_time and not self.entry.progress.clock_stopped_at:
                self._waited_sec += time.monotonic() - now
        return None

    async def _since_progress(self, flight: Flight) -> float:
        """What is left of an estimated timeout, if it starts again at the last sign of progress."""
        if not flight.is_estimate or flight.timeout_sec is None:
            return 0
        noted_at = self._notes.last_at
        with contextlib.suppress(Unavailable):  # notes and calls may have gone to another router
            script = task_reads.last_progress_at(self.entry.record.task_id)
            noted_at = max(noted_at, await self._parts.store.journal.read(script))
        return min(noted_at - time.time(), 0) + flight.timeout_sec

    async def _give_back_waits(self, *, stops_clock: bool = False) -> None:
        if self._waited_sec >= _QUICK_WAITS_SEC or self.entry.remaining_sec(time.time()) <= 0:
            waited_sec, self._waited_sec = self._waited_sec, 0.0
            if waited_sec:
                await self._change(partial(hops.give_back, waited_sec, stops_clock))

    async def _catch_up(self, slot: Slot | None) -> None:
        """A hop gives up its slot while it waits, so its sub-tasks cannot deadlock a full agent."""
        self._poked, store, task_id = False, self._parts.store, self.entry.record.task_id
        try:
            entry = self.entry = await store.load(task_id)
            if not self._is_ours or not entry.record.attempts:
                return None
            waits = await store.journal.read(task_reads.waits(task_id))
        except Unavailable:
            self._poked = True
            return await asyncio.sleep(RETRY_SEC)
        hold = codec.from_json(waits.held_call, CallRecord).hold if waits.held_call else None
        if slot and (hold or waits.subtasks):
            for_person = hold or waits.is_for_person
            self._parts.slots.park(slot, FOR_A_PERSON if for_person else entry.progress.depth)
        elif slot:
            self._parts.slots.hold(slot)
        if entry.is_firm:
            stops_clock = waits.stopped_subtasks > 0
        else:
            is_long = waits.is_for_person or not slot or entry.progress.clock_stopped_at
            stops_clock = bool(waits.subtasks and is_long)
        await self._change(partial(hops.follow_waits, stops_clock, hold))

    async def _change(self, rule: Rule) -> None:
        """Commit a decision, unless the task has changed hands since it was made."""
        decided = self.entry
        owner, epoch = decided.owner, decided.progress.epoch

        def if_still_ours(entry: Entry, settings: Settings, now: float) -> None:
            if entry is decided or (entry.owner, entry.progress.epoch) == (owner, epoch):
                rule(entry, settings, now)

        store = self._parts.store
        self.entry = await store.change(decided, if_still_ours, patient=decided.revision > 0)

    async def _save_notes(self) -> None:
        if self._notes.due_at is not None:
            events = self._notes.take(self.entry)
            while True:
                with contextlib.suppress(Unavailable):
                    return await self._parts.store.add_notes(self.entry.record.task_id, events)
                await asyncio.sleep(RETRY_SEC)

    async def _sleep_until(self, monotonic: float) -> None:
        """Or until the wakeup rings, or the task's time is up."""
        timeout_sec = monotonic - time.monotonic()
        if not self.entry.progress.clock_stopped_at:
            timeout_sec = min(timeout_sec, self.entry.time_left_sec(time.time()))
        await self._wakeup.wait(None if timeout_sec == math.inf else timeout_sec)

    def _let_go(self) -> None:
        if self._matching is not None:
            self._matching.cancel()
        if self._ticket is not None:
            self._parts.slots.leave(self._ticket)
        if self._slot is not None:
            self._parts.slots.free(self._slot)
        self._matching = self._ticket = self._slot = None
