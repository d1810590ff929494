"""Room on instances, and the queue for it.

A freed slot goes straight to the best waiter, so a newcomer cannot jump the queue. Waiters with the
same candidates stand in one line, of which only the head is tried, so freeing a slot costs the same
however long the lines are.
"""

import asyncio
import heapq
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.placement.member import Member, Offer
from agent_reach_router.placement.place import Demand, Placement, place
from agent_reach_router.placement.policies import PolicyFailed

# Busy answers and ejections run out unannounced, so the heads of the lines are tried this often.
_TICK_SEC = 0.05
# Forming the lines again tries every waiter, so the more there are, the more changes it waits for.
_REGROUP_DELAY_SEC_PER_WAITER = 5e-5


@dataclass(slots=True, eq=False)
class Slot:
    offer: Offer
    held: bool = False


@dataclass(slots=True, eq=False)
class Ticket:
    """A place in the queue. It is called with a slot, or without one if the candidates are gone."""

    demand: Demand
    rank: tuple[int, float]  # the lowest goes first
    call: Callable[[], None]
    waiting: bool = True
    slot: Slot | None = None

    def __lt__(self, other: "Ticket") -> bool:
        return self.rank < other.rank


@dataclass(slots=True)
class _Lines:
    """Heaps of tickets by their candidates. A ticket that has left is skipped when it comes up."""

    heaps: dict[frozenset[Member], list[Ticket]] = field(default_factory=dict)
    left: int = 0


class Slots:
    def __init__(self, fleet: Fleet) -> None:
        self.waiting = 0
        self._fleet = fleet
        self._random = Random()
        self._lines = _Lines()
        self._tick: asyncio.TimerHandle | None = None
        self._regrouping: asyncio.TimerHandle | None = None

    def place(self, demand: Demand) -> Placement | None:
        return place(self._fleet, demand, time.monotonic(), self._random)

    def take(self, offer: Offer) -> Slot:
        slot = Slot(offer)
        self.hold(slot)
        return slot

    def hold(self, slot: Slot) -> None:
        """Count the slot, even if that takes its instance past the limit."""
        if not slot.held:
            slot.held = True
            slot.offer.member.dispatched(time.monotonic())

    def free(self, slot: Slot) -> None:
        if slot.held:
            slot.held = False
            member = slot.offer.member
            member.in_flight -= 1
            if self.waiting:
                self._serve([key for key in self._lines.heaps if member in key])

    def join(self, ticket: Ticket, candidates: Sequence[Offer]) -> None:
        """With no candidates, the ticket is called when the fleet next changes."""
        self.waiting += 1
        self._line_up(ticket, candidates)
        if self._tick is None:
            self._tick = asyncio.get_running_loop().call_later(_TICK_SEC, self._on_tick)

    def leave(self, ticket: Ticket) -> None:
        if ticket.waiting:
            ticket.waiting = False
            self.waiting -= 1
            self._lines.left += 1
            if self._lines.left > self.waiting:
                self.regroup_soon()
        elif ticket.slot is not None:
            self.free(ticket.slot)

    def regroup_soon(self) -> None:
        if self._regrouping is None and self._lines.heaps:
            delay = self.waiting * _REGROUP_DELAY_SEC_PER_WAITER
            self._regrouping = asyncio.get_running_loop().call_later(delay, self._regroup)

    def _regroup(self) -> None:
        lines, self._lines, self._regrouping = self._lines, _Lines(), None
        for ticket in sorted(
            each for heap in lines.heaps.values() for each in heap if each.waiting
        ):
            if busy := self._try(ticket):
                self._line_up(ticket, busy)

    def _on_tick(self) -> None:
        self._serve([key for key in self._lines.heaps if key])
        loop = asyncio.get_running_loop()
        self._tick = loop.call_later(_TICK_SEC, self._on_tick) if self.waiting else None

    def _serve(self, keys: list[frozenset[Member]]) -> None:
        heaps = self._lines.heaps
        while keys:
            key = min(keys, key=lambda each: heaps[each][0])
            head = heaps[key][0]
            if head.waiting and (busy := self._try(head)):
                keys.remove(key)
                if _members(busy) != key:  # one was ejected, or has come back
                    self.regroup_soon()
                continue
            heapq.heappop(heaps[key])
            if not heaps[key]:
                del heaps[key]
                keys.remove(key)

    def _try(self, ticket: Ticket) -> Sequence[Offer]:
        """Call the ticket, or return the candidates that it must go on waiting for."""
        try:
            placement = self.place(ticket.demand)
        except PolicyFailed:  # whoever freed the slot is not to blame; the task will meet it again
            placement = None
        if placement and placement.busy:
            return placement.busy
        ticket.waiting = False
        self.waiting -= 1
        ticket.slot = self.take(placement.offer) if placement else None
        ticket.call()
        return ()

    def _line_up(self, ticket: Ticket, candidates: Sequence[Offer]) -> None:
        heapq.heappush(self._lines.heaps.setdefault(_members(candidates), []), ticket)


def _members(offers: Sequence[Offer]) -> frozenset[Member]:
    return frozenset(offer.member for offer in offers)
