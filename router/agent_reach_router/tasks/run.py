"""The hop loop: one coroutine that drives one task until it is final, held or taken away.

Each step reads the task, makes one decision or waits for one thing, and commits. It keeps nothing
that a router taking over would miss, so a takeover is just a Run that starts from the journal.
"""

import asyncio
import contextlib
import math
import time
from functools import partial
from typing import NamedTuple

from agent_reach.net.bell import Bell
from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.hops import Done, Failed, HandedOff, Note, Rejected
from agent_reach.protocol.tasks import Error
from agent_reach.server import log
from agent_reach.server.config import Config
from agent_reach.server.settings import Settings
from agent_reach_router.follower import Follower
from agent_reach_router.journal import task_reads
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.intent.index import MatcherFailed
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import Demand, Placement, last_seen_at
from agent_reach_router.placement.policies import PolicyFailed
from agent_reach_router.tasks import hops, routing
from agent_reach_router.tasks.chooser import Choice, Chooser
from agent_reach_router.tasks.entry import Entry, Flight, Rule
from agent_reach_router.tasks.notes import NoteBuffer
from agent_reach_router.tasks.slots import Slot, Slots, Ticket
from agent_reach_router.tasks.store import RETRY_SEC, Store
from agent_reach_router.transports.channel import Mishap, Outcome
from agent_reach_router.transports.channels import Channels

# A match that takes longer is waited for in the queue. A quicker one is spared that commit.
_QUICK_MATCH_SEC = 0.5


class Parts(NamedTuple):
    """What all runs share."""

    config: Config
    store: Store
    follower: Follower
    slots: Slots
    channels: Channels
    chooser: Chooser


class Run:
    def __init__(self, parts: Parts, entry: Entry) -> None:
        self.entry = entry
        self._parts = parts
        self._bell = Bell()
        # A run that starts from the journal has yet to learn about the task's sub-tasks.
        self._poked = entry.revision > 0
        self._matching: asyncio.Task[Choice] | None = None
        self._ticket: Ticket | None = None
        self._give_up_waiting_at = math.inf
        self._slot: Slot | None = None
        self._landed_at = -math.inf
        self._outcome: Outcome | None = None
        self._notes = NoteBuffer()

    def poke(self) -> None:
        """Someone else has changed the task, or one of its sub-tasks or held calls."""
        self._poked = True
        self._bell.ring()

    def on_note(self, note: Note) -> None:
        if self._notes.due_at is None:
            self._bell.ring()
        self._notes.add(note)

    def on_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._bell.ring()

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
                    await self._reload()
                elif self._ticket:
                    await self._wait_in_queue(self._ticket)
                else:
                    await self._find_slot()
        finally:
            self._let_go()

    @property
    def _is_ours(self) -> bool:
        return self.entry.owner == self._parts.store.router_id

    async def _find_slot(self) -> None:
        parts, entry, settings = self._parts, self.entry, self._parts.config.current
        if entry.remaining_sec(time.time()) <= 0:
            return await self._change(hops.time_out)
        try:
            if self._matching:
                choice = await self._matched(self._matching)
            else:
                demands = routing.demands(entry, settings)
                choice = parts.chooser.at_once(demands) or await self._choose(demands)
        except (PolicyFailed, MatcherFailed) as error:
            return await self._change(partial(hops.cannot_place, Error(error.code, error.detail)))
        if choice is None:
            return None
        if isinstance(choice, list):
            return await self._find_nobody(choice, settings)
        demand, placement = choice
        offer = placement.offer
        if hops.reason_to_hold(entry, demand, offer):
            return await self._change(partial(hops.dispatch, demand, offer))
        if demand.tried:
            retry_at = self._landed_at + routing.retry_pause_sec(entry, offer, settings)
            if time.monotonic() < retry_at:
                return await self._sleep_until(retry_at)
        if placement.busy:
            return await self._queue(demand, placement, math.inf)
        return await self._dispatch(demand, parts.slots.take(offer))

    async def _choose(self, demands: list[Demand]) -> Choice | None:
        """A match goes on beside the run, so that the task can be seen, cancelled and timed out."""
        chooser = self._parts.chooser
        if not any(each.intent for each in demands):
            return await chooser.choose(demands)
        self._matching = matching = asyncio.create_task(chooser.choose(demands))
        await asyncio.wait([matching], timeout=_QUICK_MATCH_SEC)
        if not matching.done():
            self._check_room(chooser.intents.waiting - 1)
            matching.add_done_callback(lambda _: self._bell.ring())
            await self._change(partial(hops.wait, "its intent is being matched"))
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

    async def _find_nobody(self, demands: list[Demand], settings: Settings) -> None:
        fleet, now = self._parts.follower.fleet, time.monotonic()
        grace_sec = settings.router.route_timeout_grace
        if fleet.epoch is None and self.entry.revision:  # it was approved or resumed here
            return await self._sleep_until(now + RETRY_SEC)
        self._parts.follower.check_ready()
        for demand in demands:
            if (left_at := last_seen_at(fleet, demand, since=now - grace_sec)) is not None:
                return await self._queue(demand, None, left_at + grace_sec)
        return await self._change(partial(hops.find_nobody, explain(fleet, demands, now)))

    async def _queue(self, demand: Demand, placement: Placement | None, until: float) -> None:
        record, slots = self.entry.record, self._parts.slots
        self._check_room(self._parts.chooser.intents.waiting)
        rank = -record.request.priority, record.created_at.timestamp()
        self._ticket, self._give_up_waiting_at = Ticket(demand, rank, self._bell.ring), until
        slots.join(self._ticket, placement.busy if placement else ())
        why = "every fitting agent is busy" if placement else "the last fitting agent has just left"
        await self._change(partial(hops.wait, why))

    def _check_room(self, others_matching: int) -> None:
        """Only a new task is turned away."""
        limit = self._parts.config.current.limits.max_queued_tasks
        if not self.entry.revision and self._parts.slots.waiting + others_matching >= limit:
            detail = f"this router's queue holds limits.max_queued_tasks ({limit}) tasks already"
            raise Unavailable("queue_full", detail, status=429)

    async def _wait_in_queue(self, ticket: Ticket) -> None:
        if ticket.waiting:
            await self._sleep_until(self._give_up_waiting_at)
        in_time = self.entry.remaining_sec(time.time()) > 0
        if ticket.slot and in_time and not self._poked:
            self._ticket = None
            await self._dispatch(ticket.demand, ticket.slot)
        elif not ticket.waiting or not in_time or time.monotonic() >= self._give_up_waiting_at:
            self._let_go()

    async def _dispatch(self, demand: Demand, slot: Slot) -> None:
        self._slot = slot
        await self._change(partial(hops.dispatch, demand, slot.offer))
        if not self.entry.progress.flight or not self._is_ours:
            self._let_go()

    async def _fly(self, flight: Flight) -> None:
        """Send the attempt that the journal holds, and commit its outcome."""
        parts, taken_over = self._parts, self._slot is None
        slot = self._slot = self._slot or await self._find_again()
        if slot is None:
            lost = Mishap("connection_lost", "the instance left while the task changed routers")
            return await self._change(partial(hops.settle, lost))
        channel = parts.channels.to(slot.offer.member.instance)
        self._outcome, began = None, time.monotonic()
        if taken_over and flight.at_most_once:
            channel.fetch(flight.hop_token, self)
        else:
            channel.run(routing.hop_request(self.entry, flight, time.time()), self)
        try:
            if outcome := await self._await_outcome(flight, slot):
                if taken_over and isinstance(outcome, Mishap) and outcome.code == "unreachable":
                    outcome = outcome._replace(code="connection_lost")  # it may have been started
                outcome = hops.checked(outcome, slot.offer.output_schema)
                self._learn(slot.offer, outcome, time.monotonic() - began)
                parts.slots.free(slot)
                await self._save_notes()
                await self._change(partial(hops.settle, outcome))
        except BaseException:
            channel.detach(flight.hop_token, over=False)
            raise
        channel.detach(flight.hop_token, over=not self.entry.is_flying(flight.hop_token))
        self._landed_at = time.monotonic()
        return self._let_go()

    async def _find_again(self) -> Slot | None:
        attempt, follower = self.entry.record.attempts[-1], self._parts.follower
        if attempt.instance_id not in follower.fleet.members:
            await follower.catch_up()
        member = follower.fleet.members.get(attempt.instance_id)
        offer = member.offers.get(attempt.skill_id) if member else None
        if offer is None or not offer.is_in(self.entry.record.request.zone):
            return None  # it has left, or has registered again in another zone
        return self._parts.slots.take(offer)

    async def _await_outcome(self, flight: Flight, slot: Slot) -> Outcome | None:
        """None if the attempt was ended, or the task taken away, by something else."""
        hop_left_sec = flight.timeout_sec or math.inf
        while self._is_ours and self.entry.is_flying(flight.hop_token):
            now = time.monotonic()
            if self._outcome is not None:
                return self._outcome
            if self._poked:
                await self._reload()
                await self._follow_waits(slot)
            elif self._notes.due_at is not None and now >= self._notes.due_at:
                await self._save_notes()
            elif self.entry.remaining_sec(time.time()) <= 0:
                await self._save_notes()
                await self._change(hops.time_out)
            elif hop_left_sec <= 0:
                return Mishap("hop_timeout", f"no answer within {flight.timeout_sec:g} seconds")
            else:
                hop_due_at = now + hop_left_sec if slot.held else math.inf
                await self._sleep_until(min(hop_due_at, self._notes.due_at or math.inf))
            if slot.held:
                hop_left_sec -= time.monotonic() - now
        return None

    async def _follow_waits(self, slot: Slot) -> None:
        """A hop gives up its slot while it waits, so its sub-tasks cannot deadlock a full agent."""
        if not self._is_ours:
            return None
        try:
            script = task_reads.waits(self.entry.record.task_id)
            subtasks, held_subtasks, held_call = await self._parts.store.journal.read(script)
        except Unavailable:
            return await self._try_later()
        hold = codec.from_json(held_call, CallRecord).hold if held_call else None
        (self._parts.slots.free if subtasks or hold else self._parts.slots.hold)(slot)
        await self._change(partial(hops.follow_waits, held_subtasks > 0, hold))

    def _learn(self, offer: Offer, outcome: Outcome, took_sec: float) -> None:
        """A rejection, a busy answer, a hand-back or a target's fault is no failure."""
        member, now = offer.member, time.monotonic()
        match outcome:
            case Done() | HandedOff():
                member.answered()
                tally = self._parts.follower.outcomes[offer.instance_id]
                tally.succeeded += 1
                if (declared_sec := offer.skill.avg_duration_sec) and took_sec > declared_sec:
                    tally.slowness += 1 - declared_sec / took_sec
            case Rejected() | Failed(error=Error(code="call_failed")):
                member.answered()
            case Mishap(code="busy" | "handed_back"):
                member.was_busy(now, outcome.retry_after_sec)
            case Failed() | Mishap():
                is_down = isinstance(outcome, Mishap) and outcome.code == "unreachable"
                member.failed(now, unreachable=is_down)
                self._parts.follower.outcomes[offer.instance_id].failed += 1
                log.warning(
                    "attempt_failed",
                    task_id=self.entry.record.task_id,
                    agent_id=offer.agent_id,
                    instance_id=offer.instance_id,
                    error=outcome.error.code if isinstance(outcome, Failed) else outcome.code,
                )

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

    async def _reload(self) -> None:
        self._poked = False
        try:
            self.entry = await self._parts.store.load(self.entry.record.task_id)
        except Unavailable:
            await self._try_later()

    async def _try_later(self) -> None:
        self._poked = True
        await asyncio.sleep(RETRY_SEC)

    async def _sleep_until(self, monotonic: float) -> None:
        """Or until the bell rings, or the task's time is up."""
        timeout_sec = monotonic - time.monotonic()
        if not self.entry.progress.clock_stopped_at:
            timeout_sec = min(timeout_sec, self.entry.remaining_sec(time.time()))
        await self._bell.wait(None if timeout_sec == math.inf else timeout_sec)

    def _let_go(self) -> None:
        if self._matching is not None:
            self._matching.cancel()
        if self._ticket is not None:
            self._parts.slots.leave(self._ticket)
        if self._slot is not None:
            self._parts.slots.free(self._slot)
        self._matching = self._ticket = self._slot = None
