"""Room on instances, and the queue for it.

A freed slot goes straight to the best waiter, so a newcomer cannot jump the queue. Waiters of one
identity with the same candidates stand in one line, of which only the head is tried, so freeing a
slot costs the same however long the lines are. Among lines, the identity with the least work
running goes first, so one caller's backlog does not hold up another's tasks.
"""

import asyncio
import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from agent_reach.protocol.tasks import WaitReason
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.placement.member import Member, Offer
from agent_reach_router.placement.place import Placement, PlacementRequest, place
from agent_reach_router.placement.policies import PolicyFailed
from agent_reach_router.placement.skill_health import SkillHealth

T = TypeVar("T")

# Busy answers and ejections run out unannounced, so the heads of the lines are tried this often.
_TICK_SEC = 0.05
# Forming the lines again tries every waiter, so the more there are, the more changes it waits for.
_REGROUP_DELAY_SEC_PER_WAITER = 5e-5
# Each waiter commits a new reason for its wait, so trouble must have been over for this long.
_CALM_SEC = 5


@dataclass(slots=True, eq=False)
class Slot:
    offer: Offer
    identity_id: str
    is_suspect: bool = False
    held: bool = False
    parked_as: int | None = None  # while its handler waits: see `Member.parked`
    # The instance's count of dispatches, if this hop was alone there when it began.
    alone_at: int | None = None

    @property
    def has_had_company(self) -> bool:
        return self.alone_at != self.offer.member.dispatches


@dataclass(slots=True, eq=False)
class QueueEntry:
    """A place in the queue. It is called with a slot; without one if its candidates have changed;
    and while it still waits, if the reason for that has.
    """

    alternatives: Sequence[PlacementRequest]  # one, unless it has no candidates
    identity_id: str
    rank: tuple[float, ...]  # the lowest goes first
    call: Callable[[], None]
    reason: WaitReason
    wanted: str  # in words
    failures: int = 0
    rather: Sequence[PlacementRequest] = ()  # a fallback that it would take, were there one
    expires_at: float = math.inf  # monotonic
    arrivals: int = 0  # the fleet's count, when its candidates were looked for
    is_late: bool = False  # it would probably run out of time, so it goes only where no other can
    waiting: bool = True
    slot: Slot | None = None

    def __lt__(self, other: "QueueEntry") -> bool:
        return (self.is_late, self.rank) < (other.is_late, other.rank)


class _Key(NamedTuple):
    members: frozenset[Member]
    skills: frozenset[SkillHealth]
    identity_id: str
    depth: int
    max_suspects: int | None
    is_pinned: bool  # it waits for a version that new work would pass over


@dataclass(slots=True)
class _Line:
    """An entry that has left is skipped when it comes up."""

    agent_id: str
    entries: list[QueueEntry] = field(default_factory=list)  # a heap
    reason: WaitReason | None = None
    troubled_at: float = -math.inf


class Slots:
    def __init__(self, fleet: Fleet) -> None:
        self.entries: set[QueueEntry] = set()
        self._fleet = fleet
        self._random = Random()
        self._lines: dict[_Key, _Line] = {}
        self._unlined: set[QueueEntry] = set()  # that wait for an agent to come
        self._left = 0
        self._waiting_by_identity: Counter[str] = Counter()
        self._running: Counter[tuple[str, str]] = Counter()  # by agent and identity
        self._turns, self._last_turn = count(1), dict[str, int]()
        self._tick: asyncio.TimerHandle | None = None
        self._regrouping: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self.entries)

    def has_room_for(self, identity_id: str, limit: int) -> bool:
        """A full queue still takes an identity up to its equal share of the limit."""
        others = len(self._waiting_by_identity) - (identity_id in self._waiting_by_identity)
        return (
            self.waiting < limit
            or (self._waiting_by_identity[identity_id] + 1) * (others + 1) <= limit
        )

    def place(self, request: PlacementRequest) -> Placement | None:
        return place(self._fleet, request, time.monotonic(), self._random)

    def take(self, offer: Offer, identity_id: str, *, is_suspect: bool = False) -> Slot:
        member, slot = offer.member, Slot(offer, identity_id, is_suspect, held=True)
        is_alone = not member.in_flight and not member.parked
        self._running[offer.agent_id, identity_id] += 1
        member.dispatched(time.monotonic())
        slot.alone_at = member.dispatches if is_alone else None
        member.suspects += is_suspect
        return slot

    def hold(self, slot: Slot) -> None:
        """Count the slot, even if that takes its instance past the limit."""
        self._unpark(slot)
        if not slot.held:
            slot.held = True
            slot.offer.member.in_flight += 1
            slot.offer.member.suspects += slot.is_suspect
            self._running[slot.offer.agent_id, slot.identity_id] += 1

    def park(self, slot: Slot, kind: int) -> None:
        """Its handler waits, so another may work meanwhile."""
        if slot.parked_as != kind:
            self._unpark(slot)
            slot.parked_as = kind
            slot.offer.member.parked.update([(kind, None), (kind, slot.identity_id)])
            self._vacate(slot)

    def free(self, slot: Slot) -> None:
        self._unpark(slot)
        self._vacate(slot)

    def join(self, entry: QueueEntry, candidates: Sequence[Offer] | None) -> None:
        """With no candidates, it is called when one comes. With None, it is only counted."""
        self.entries.add(entry)
        self._waiting_by_identity[entry.identity_id] += 1
        if candidates:
            self._line_up(entry, candidates)
        elif candidates is not None:
            self._unlined.add(entry)
            if entry.arrivals < self._fleet.arrivals:
                self.regroup_soon()
        if self._tick is None:
            self._tick = asyncio.get_running_loop().call_later(_TICK_SEC, self._on_tick)

    def leave(self, entry: QueueEntry) -> None:
        if entry.waiting:
            self._remove(entry)
            self._left += 1
            if self._left > self.waiting:
                self.regroup_soon()
        elif entry.slot is not None:
            self.free(entry.slot)

    def regroup_soon(self) -> None:
        if self._regrouping is None and (self._lines or self._unlined):
            delay = self.waiting * _REGROUP_DELAY_SEC_PER_WAITER
            self._regrouping = asyncio.get_running_loop().call_later(delay, self._regroup)

    def _unpark(self, slot: Slot) -> None:
        if slot.parked_as is not None:
            for whose in (None, slot.identity_id):
                _decrease(slot.offer.member.parked, (slot.parked_as, whose))
            slot.parked_as = None

    def _vacate(self, slot: Slot) -> None:
        if slot.held:
            slot.held, member = False, slot.offer.member
            member.in_flight -= 1
            member.suspects -= slot.is_suspect
            _decrease(self._running, (slot.offer.agent_id, slot.identity_id))
            if self._lines:
                self._serve([key for key in self._lines if member in key.members])

    def _remove(self, entry: QueueEntry) -> None:
        entry.waiting = False
        self.entries.remove(entry)
        self._unlined.discard(entry)
        _decrease(self._waiting_by_identity, entry.identity_id)
        if entry.identity_id not in self._waiting_by_identity:
            self._last_turn.pop(entry.identity_id, None)

    def _regroup(self) -> None:
        """No slot is given out until all stand in line again, so that it is done fairly."""
        lines, self._lines, self._left, self._regrouping = self._lines, {}, 0, None
        for entry in [each for line in lines.values() for each in line.entries if each.waiting]:
            is_outdated = any(map(self._place, entry.rather)) or self._lacks_pins(entry)
            if not is_outdated and (placement := self._place(entry.alternatives[0])):
                self._line_up(entry, placement.busy or [placement.offer])
            else:
                self._call(entry, None)
        for entry in [each for each in self._unlined if each.arrivals < self._fleet.arrivals]:
            entry.arrivals = self._fleet.arrivals
            if any(each.intent or self._place(each) for each in entry.alternatives):
                self._call(entry, None)
        self._serve(list(self._lines))

    def _lacks_pins(self, entry: QueueEntry) -> bool:
        """It has waited since before its agent had versions."""
        request, fleet = entry.alternatives[0], self._fleet
        if request.pins or not fleet.releases.versioned:
            return False
        return fleet.has_versions(request.tags, request.skill_id)

    def _on_tick(self) -> None:
        now = time.monotonic()
        self._serve(list(self._lines))
        for health in {each for key in self._lines for each in key.skills}:
            if health.is_failing and now >= health.next_probe_at:
                self._probe(health, now)
        for key, line in self._lines.items():
            _explain(key, line, now)
        loop = asyncio.get_running_loop()
        self._tick = loop.call_later(_TICK_SEC, self._on_tick) if self.entries else None

    def _serve(self, keys: list[_Key]) -> None:
        lines = self._lines
        while keys:
            key = min(keys, key=self._precedence)
            heap = lines[key].entries
            head = heap[0]
            placement = self._place(head.alternatives[0]) if head.waiting else None
            if placement and placement.busy:
                keys.remove(key)
                if _key_of(head, placement.busy) != key:  # one was ejected, or has come back
                    self.regroup_soon()
                continue
            heapq.heappop(heap)
            if placement and not head.is_late and _is_late(head, placement.offer):
                head.is_late, head.rank = True, (head.rank[0], -head.expires_at)
                heapq.heappush(heap, head)
            elif head.waiting:
                self._call(head, placement)
            if not heap:
                del lines[key]
                keys.remove(key)

    def _precedence(self, key: _Key) -> tuple[object, ...]:
        line, who = self._lines[key], key.identity_id
        head = line.entries[0]
        return (
            head.is_late,
            self._running[line.agent_id, who],
            self._last_turn.get(who, 0),
            head.rank,
        )

    def _probe(self, health: SkillHealth, now: float) -> None:
        """For each identity in turn, with a task that has failed least: the newest and any one by
        turns, as a run of bad payloads may stand anywhere in the queue.
        """
        if waiters := list(self._waiting_for(health)):
            identities = sorted({each.identity_id for each in waiters})
            lap, turn = divmod(health.probes, len(identities))
            own = [each for each in waiters if each.identity_id == identities[turn]]
            fewest = min(each.failures for each in own)
            fresh = [each for each in own if each.failures == fewest]
            newest = max(fresh, key=lambda each: each.rank[-1])
            entry = self._random.choice(fresh) if lap % 2 else newest
            placement = self._place(replace(entry.alternatives[0], is_probe=True))
            if placement and not placement.busy:
                health.probed(len(waiters), sum(not each.failures for each in waiters), now)
                self._call(entry, placement)
                self._left += 1
            else:
                health.next_probe_at = (
                    now + _TICK_SEC + len(waiters) * _REGROUP_DELAY_SEC_PER_WAITER
                )

    def _waiting_for(self, health: SkillHealth) -> Iterator[QueueEntry]:
        for key, line in self._lines.items():
            if health in key.skills:
                yield from (each for each in line.entries if each.waiting)

    def _place(self, request: PlacementRequest) -> Placement | None:
        try:
            return self.place(request)
        except PolicyFailed:  # whoever freed the slot is not to blame; the task will meet it again
            return None

    def _call(self, entry: QueueEntry, placement: Placement | None) -> None:
        if placement:
            who, is_suspect = entry.identity_id, entry.alternatives[0].max_suspects is not None
            self._last_turn[who] = next(self._turns)
            entry.slot = self.take(placement.offer, who, is_suspect=is_suspect)
        self._remove(entry)
        entry.call()

    def _line_up(self, entry: QueueEntry, candidates: Sequence[Offer]) -> None:
        key = _key_of(entry, candidates)
        line = self._lines.get(key) or self._lines.setdefault(key, _Line(candidates[0].agent_id))
        heapq.heappush(line.entries, entry)
        if entry.reason != "agents_busy":
            line.reason, line.troubled_at = entry.reason, time.monotonic()


def reason_to_wait(members: Sequence[Member], skills: Sequence[SkillHealth]) -> WaitReason:
    if all(each.is_down or each.is_silent for each in members):
        return "agent_unreachable"
    return "skill_failing" if all(each.is_failing for each in skills) else "agents_busy"


def _explain(key: _Key, line: _Line, now: float) -> None:
    reason = reason_to_wait([*key.members], [*key.skills])
    if reason != "agents_busy":
        line.troubled_at = now
    if reason != line.reason and (reason != "agents_busy" or now > line.troubled_at + _CALM_SEC):
        line.reason = reason
        for entry in line.entries:
            if entry.waiting and entry.reason != reason:
                entry.reason = reason
                entry.call()


def _is_late(entry: QueueEntry, offer: Offer) -> bool:
    """Under lasting overload, the oldest task has no time to finish, and would waste its slot."""
    return entry.expires_at - time.monotonic() < offer.health.time_needed_sec


def _key_of(entry: QueueEntry, offers: Sequence[Offer]) -> _Key:
    members, skills = (
        frozenset(each.member for each in offers),
        frozenset(each.health for each in offers),
    )
    request = entry.alternatives[0]
    is_pinned = request.pins is not None and offers[0].agent_id in request.pins.kept
    return _Key(members, skills, entry.identity_id, request.depth, request.max_suspects, is_pinned)


def _decrease(counts: Counter[T], key: T) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
