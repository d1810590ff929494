"""A hop for an instance that has dialled another router goes there with its task.

The commit that begins the attempt names that router as the owner, which then does what it would
after a takeover. The hop still counts here until it is over, as a dialled agent's would. Otherwise
the other routers' instances would always look idle, and nothing would ever queue.
"""

import time
from typing import NamedTuple, get_args

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.hops import Done, Failed
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.settings import Settings
from agent_reach_router.journal import attempts
from agent_reach_router.journal.attempts import AttemptHead
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import feedback, hops
from agent_reach_router.tasks.slots import Slot, Slots
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.transports.channel import Outcome, TransportCode, TransportError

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
        active.is_unsent = True
        _give(task, router_id)


def move(router_id: str, task: StoredTask, settings: Settings, now: float) -> None:
    """The instance has connected to that router in mid-attempt."""
    if task.execution.attempt:
        record_takeover(task.owner, task, now)
        _give(task, router_id)


def record_takeover(last_owner: str | None, task: StoredTask, now: float) -> None:
    task.add_event("taken_over", {"from_router_id": last_owner}, now)
    if (active := task.execution.attempt) and not active.at_most_once:
        active.is_unsent = False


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
    def __init__(self, store: TaskStore, slots: Slots, fleet: Fleet) -> None:
        self._store, self._slots, self._fleet = store, slots, fleet
        self._open: dict[Slot, _Handed] = {}
        self._wakeup = Wakeup()

    def keep_counting(self, slot: Slot, task: StoredTask) -> None:
        head = AttemptHead(
            task.record.state, task.attempt_started_at, task.waits.wake_count, task.revision
        )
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
        """What the router that ran it has learnt, or this one would go on sending work in vain."""
        outcome: Outcome | None = Done(None)
        if (head.state, head.revision) != ("succeeded", handed.head.revision + 1):
            task = await self._store.outline(handed.task_id)
            outcome = _outcome_of(task.record, handed.head.attempt_started_at) if task else None
        if outcome:
            now = time.monotonic()
            feedback.judge(self._fleet, offer, handed.task_id, outcome, now - handed.at, now)


def _outcome_of(record: TaskRecord, started_at: float | None) -> Outcome | None:
    """As far as a record tells it. None if the attempt was ended from outside."""
    tried = record.attempts
    attempt = next((each for each in tried if each.started_at.timestamp() == started_at), None)
    if attempt is None:  # a busy answer leaves none
        return TransportError("busy", "")
    if attempt.status in ("done", "handoff"):
        return Done(None)
    error, was_last = attempt.error, attempt is tried[-1] and record.finished_at is not None
    if error and error.code in get_args(TransportCode):
        return TransportError(error.code, error.detail)  # type: ignore[arg-type]  # just checked
    if error and attempt.status == "failed" and error.code != "retry_later":
        return Failed(error, retryable=not was_last)
    return None
