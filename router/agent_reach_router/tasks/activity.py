"""The last hour's work and the present queues, of all routers together, by way of the journal."""

import time
from collections import Counter, defaultdict

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.protocol.overview import MINUTES, Minute, Queue
from agent_reach_router.journal import activity
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.tasks.slots import QueueEntry, Slots
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.tally import Figures, summed

_PUBLISH_EVERY_SEC = 2
_MAX_QUEUES = 100
_NO_QUEUES = b"[]"


class Activity:
    def __init__(self, store: TaskStore, slots: Slots, fleet: Fleet) -> None:
        self._store, self._slots, self._fleet = store, slots, fleet
        self._published: dict[int, bytes] = {}
        self._published_queues = _NO_QUEUES

    async def publish(self) -> float:
        """An idle router writes nothing. No erasure looks here, so errors lose their detail."""
        minutes, first = self._sampled(time.time())
        figures = {minute: codec.to_json(each) for minute, each in minutes.items()}
        changed = {key: each for key, each in figures.items() if each != self._published.get(key)}
        queues = codec.to_json(
            [
                replace(each, last_error=each.last_error and Error(each.last_error.code))
                for each in own_queues(self._slots, self._fleet, with_intents=False)
            ]
        )
        if changed or queues != _NO_QUEUES or self._published_queues != _NO_QUEUES:
            script = activity.publish(self._store.router_id, changed, queues, first)
            await self._store.journal.write(script, "activity")
            self._published, self._published_queues = figures, queues
        return _PUBLISH_EVERY_SEC

    async def read(self) -> tuple[list[Minute], list[Queue]]:
        own, first = self._sampled(time.time())
        script = activity.of_others(self._store.router_id, first)
        minutes, stored_queues = await self._store.journal.read(script)
        figures = defaultdict(list, {minute: [each] for minute, each in own.items()})
        for minute, stored in minutes:
            figures[minute].append(codec.from_json(stored, Figures))
        queues = own_queues(self._slots, self._fleet, with_intents=False)
        queues += (each for it in stored_queues for each in codec.from_json(it, list[Queue]))
        hour = [summed(minute, figures[minute]) for minute in range(first, first + MINUTES)]
        return hour, _merged(queues)

    def _sampled(self, now: float) -> tuple[dict[int, Figures], int]:
        """This router's minutes within the hour, and the first of that hour."""
        minutes, last = self._store.tally.minutes, int(now // 60)
        if waiting := self._slots.waiting:
            minutes[last].queued = max(minutes[last].queued, waiting)
        for minute in [each for each in minutes if not 0 <= last - each < MINUTES]:
            del minutes[minute]
        return minutes, last - MINUTES + 1


def own_queues(slots: Slots, fleet: Fleet, *, with_intents: bool) -> list[Queue]:
    """An intent is a user's own words. Without them, such tasks want the empty name."""
    failing = {each.skill_id: each for each in fleet.health.values() if each.is_failing}
    live = (skill_id for skill_id in failing if fleet.lookup((), skill_id))
    waits = Counter({(skill_id, "skill_failing"): 0 for skill_id in live})
    waits.update(
        (each.wanted if with_intents or not _is_intent(each) else "", each.reason)
        for each in slots.entries
    )
    return _merged(
        [
            Queue(wanted, reason, tasks, failing[wanted].last_error if wanted in failing else None)
            for (wanted, reason), tasks in waits.items()
        ]
    )


def _is_intent(entry: QueueEntry) -> bool:
    return any(each.intent and each.intent.startswith(entry.wanted) for each in entry.alternatives)


def _merged(queues: list[Queue]) -> list[Queue]:
    """The longest first, and those that only wait their turn last."""
    sums: dict[tuple[str, str], Queue] = {}
    for each in queues:
        total = sums.setdefault((each.wanted, each.reason), replace(each, tasks=0))
        total.tasks += each.tasks
        total.last_error = total.last_error or each.last_error
    ranked = sorted(sums.values(), key=lambda each: (each.reason == "agents_busy", -each.tasks))
    return ranked[:_MAX_QUEUES]
