"""The first half of the hop loop: placing a hop, and queueing it until its attempt can begin."""

import asyncio
import math
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error, Waiting
from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.store import RETRY_SEC
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.intent.index import MatcherFailed
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.placement.policies import PolicyFailed
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks import (
    admission,
    handovers,
    hops,
    misfits,
    queueing,
    routing,
)
from agent_reach_router.tasks.connections import Connections
from agent_reach_router.tasks.handovers import Handovers
from agent_reach_router.tasks.pinning import Pinning, with_pins
from agent_reach_router.tasks.placer import Choice, Placer
from agent_reach_router.tasks.queueing import Wait
from agent_reach_router.tasks.run import TaskRun
from agent_reach_router.tasks.slots import QueueEntry, Slot, reason_to_wait
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.transports.channels import Channels

# What takes longer is waited for in the queue. What is quicker is spared that commit.
_QUICK_MATCH_SEC, _QUICK_PAUSE_SEC = 0.5, 0.1
_LOOK_SEC = 2  # at settings that lack what a task needs


class HopServices(NamedTuple):
    registry: RegistryWatcher
    placer: Placer
    channels: Channels
    connections: Connections
    handovers: Handovers


class SlotSearch(TaskRun):
    def __init__(self, store: TaskStore, services: HopServices, task: StoredTask) -> None:
        super().__init__(store, task, hops.advance)
        self._registry, self._placer = services.registry, services.placer
        self._slots, self._handovers = services.placer.slots, services.handovers
        self._config = store.config
        self._matching: asyncio.Task[Choice] | None = None
        self._entry: QueueEntry | None = None
        self._arrivals = 0
        self._wait = Wait("matching")
        self._slot: Slot | None = None

    @cached_property
    def _pinning(self) -> Pinning:
        return Pinning(self._store.journal, self._registry)

    async def admit(self) -> None:
        """Take a new task as far as its first commit, which is usually its first attempt too."""
        try:
            while not self.stored.revision:
                await self._find_slot()
        except BaseException:
            self._release()
            raise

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
