"""A hop for an instance that has dialled another router goes there with its task.

The commit that begins the attempt names that router as the owner, which then does what it would
after a takeover. The hop still counts here until it is over, as a dialled agent's would. Otherwise
the other routers' instances would always look idle, and nothing would ever queue.
"""

import time
from typing import NamedTuple

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.tasks import AttemptStatus
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal import attempts
from agent_reach_router.journal.attempts import AttemptHead
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import hops
from agent_reach_router.tasks.slots import Slot, Slots
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask

_LOOK_EVERY_SEC, _SEC_PER_HOP = 0.03, 1e-4


def dispatch(
    router_id: str,
    request: PlacementRequest,
    offer: Offer,
    task: StoredTask,
    settings: Settings,
    now: float,
) -> None:
    hops.dispatch(request, offer, task, settings, now)
    if active := task.execution.attempt:
        active.is_unsent = active.at_most_once
        _give(task, router_id)


def move(router_id: str, task: StoredTask, settings: Settings, now: float) -> None:
    """The instance has connected to that router in mid-attempt."""
    if task.execution.attempt:
        task.add_event("taken_over", {"from_router_id": task.owner}, now)
        _give(task, router_id)


def mark_sent(task: StoredTask, settings: Settings, now: float) -> None:
    if active := task.execution.attempt:
        active.is_unsent, task.is_touched = False, True


def _give(task: StoredTask, router_id: str) -> None:
    task.owner = task.execution.handed_to = router_id
    task.execution.epoch += 1


class _Handed(NamedTuple):
    task_id: str
    head: AttemptHead  # when it was handed over
    at: float  # monotonic


class Handovers:
    def __init__(self, store: TaskStore, slots: Slots) -> None:
        self._store, self._slots = store, slots
        self._open: dict[Slot, _Handed] = {}
        self._wakeup = Wakeup()

    def keep_counting(self, slot: Slot, task: StoredTask) -> None:
        head = AttemptHead(task.record.state, task.attempt_started_at, task.waits.wake_count)
        self._open[slot] = _Handed(task.id, head, time.monotonic())
        self._wakeup.set()

    async def free_slots(self) -> float:
        """A task that has been woken may be waiting for a sub-task, which may need its slot."""
        if not self._open:
            await self._wakeup.wait()
            return _LOOK_EVERY_SEC
        looked_at = dict(self._open)
        task_ids = [each.task_id for each in looked_at.values()]
        heads = await self._store.journal.read(attempts.heads(task_ids))
        for slot, handed in looked_at.items():
            head = heads.get(handed.task_id)
            if head and head.attempt_started_at != handed.head.attempt_started_at:
                await self._learn(slot.offer, handed, head)
            elif head and head.wake_count == handed.head.wake_count:
                continue
            del self._open[slot]
            self._slots.free(slot)
        return _LOOK_EVERY_SEC + _SEC_PER_HOP * len(self._open)

    async def _learn(self, offer: Offer, handed: _Handed, head: AttemptHead) -> None:
        """Enough to stop sending work where there is no room, and to see a skill recover."""
        is_usual = head.state == "succeeded" and not offer.is_doubtful(time.monotonic())
        status = "done" if is_usual else await self._status_of(handed)
        member, now = offer.member, time.monotonic()
        if status in (None, "handed_back"):  # a busy answer leaves no attempt
            member.was_busy(now, None)
        elif status in ("done", "handoff"):
            member.answered()
            offer.health.succeeded(now - handed.at, now)
        elif status in ("failed", "timed_out"):
            member.failed(now, unreachable=False)

    async def _status_of(self, handed: _Handed) -> AttemptStatus | None:
        task, started_at = await self._store.outline(handed.task_id), handed.head.attempt_started_at
        tried = task.record.attempts if task else []
        return next((it.status for it in tried if it.started_at.timestamp() == started_at), None)
