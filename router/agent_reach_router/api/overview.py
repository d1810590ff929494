"""How the targets are doing, and who passes work to whom."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.names import Page
from agent_reach_hosting.access import OPERATOR
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.protocol.overview import Edge, EdgeKind, Queue, TargetStatus, TrafficMap
from agent_reach_hosting.routes import Route
from agent_reach_hosting.settings.targets import Target
from agent_reach_router.gateway import target_health
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal import traffic
from agent_reach_router.journal.script import Row
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.tasks.slots import Slots

_FAILED_CALLS = ("failed", "unknown", "degraded")
_FAILED_ATTEMPTS = ("failed", "timed_out")
_MAX_QUEUES = 100

# The kind of an edge, its two ends, and whether this passage along it failed.
_Passage = tuple[EdgeKind, str, str, bool]


class _Attempt(Struct):
    hop: int
    skill_id: str
    status: str
    started_at: datetime


class _Request(Struct):
    flow: str | None = None


class _Trail(Struct):
    """What the map needs of a TaskRecord. Payloads and outputs are not decoded."""

    task_id: str
    state: str
    created_at: datetime
    parent_task_id: str | None
    request: _Request
    attempts: list[_Attempt]


class OverviewApi:
    def __init__(self, gateway: Gateway, slots: Slots, fleet: Fleet) -> None:
        self._slots = slots
        self._fleet = fleet
        self._pools = gateway.deliveries.pools
        self._journal = gateway.store.journal

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/targets", OPERATOR, self.targets, "How each target is doing"),
            Route("GET", "/v1/queues", OPERATOR, self.queues, "What waits for an agent, and why"),
            Route("GET", "/v1/map", OPERATOR, self.map, "Who passes work to whom"),
        ]

    async def targets(self, exchange: Exchange) -> Page[TargetStatus]:
        targets = exchange.settings.targets_by_id
        health = await self._journal.read(target_health.read(targets))
        return Page([self._status(each, health[each.id]) for each in targets.values()])

    async def queues(self, exchange: Exchange) -> Page[Queue]:
        failing = {each.skill_id: each for each in self._fleet.health.values() if each.is_failing}
        live = (skill_id for skill_id in failing if self._fleet.lookup((), skill_id))
        waits = Counter({(skill_id, "skill_failing"): 0 for skill_id in live})
        waits.update((each.wanted, each.reason) for each in self._slots.entries)
        queues = [
            Queue(wanted, reason, tasks, failing[wanted].last_error if wanted in failing else None)
            for (wanted, reason), tasks in waits.most_common()
        ]
        queues.sort(key=lambda each: each.reason == "agents_busy")
        return Page(queues[:_MAX_QUEUES])

    async def map(self, exchange: Exchange) -> TrafficMap:
        stored = await self._journal.read(traffic.latest_tasks())
        calls = await self._journal.read(traffic.latest_calls())
        records = [codec.from_json(each, _Trail) for each in stored]
        by_id = {record.task_id: record for record in records}
        passages = Counter([*_handoffs(records), *_subtasks(by_id), *_calls(calls, by_id)])
        edges = [
            Edge(*ends, passages[*ends, False] + passages[*ends, True], passages[*ends, True])
            for ends in sorted({each[:3] for each in passages})
        ]
        skills = Counter(attempt.skill_id for each in records for attempt in each.attempts)
        flows = Counter(each.request.flow for each in records if each.request.flow)
        began = (each for each in records if each.attempts and not each.parent_task_id)
        first_skills = sorted({each.attempts[0].skill_id for each in began})
        return TrafficMap(len(records), len(calls), skills, flows, edges, first_skills)

    def _status(self, target: Target, health: target_health.TargetHealth) -> TargetStatus:
        pool = self._pools.of(target.id)
        breaker = pool.circuit.state(time.monotonic()) if pool else "closed"
        return TargetStatus(
            target_id=target.id,
            enabled=target.enabled,
            actions=list(target.actions or ()),
            fallback=target.fallback,
            rate_limit=target.rate_limit,
            max_connections=target.max_connections,
            max_queued=target.max_queued,
            breaker=breaker if target.breaker else "none",
            calls_in_flight=pool.calls if pool else 0,
            recent_calls=health.calls,
            recent_errors=health.errors,
            recent_refusals=health.refusals,
            is_failing=health.is_failing,
            last_error=health.last_error,
            last_error_at=health.last_error_at,
            api=target.api,
            models=None if target.models is None else list(target.models),
        )


def _handoffs(records: Sequence[_Trail]) -> Iterator[_Passage]:
    for record in records:
        last_of_each_hop = {attempt.hop: attempt for attempt in record.attempts}.values()
        for before, after in pairwise(last_of_each_hop):
            yield "handoff", before.skill_id, after.skill_id, after.status in _FAILED_ATTEMPTS


def _subtasks(by_id: Mapping[str, _Trail]) -> Iterator[_Passage]:
    for child in by_id.values():
        parent, has_failed = by_id.get(child.parent_task_id or ""), child.state in _FAILED_ATTEMPTS
        to = child.attempts[0].skill_id if child.attempts else child.request.flow
        if parent is None or to is None:
            continue
        if parent.request.flow:
            yield "step", parent.request.flow, to, has_failed
        elif earlier := [each for each in parent.attempts if each.started_at <= child.created_at]:
            yield "delegation" if child.attempts else "run", earlier[-1].skill_id, to, has_failed


def _calls(calls: Sequence[Row], by_id: Mapping[str, _Trail]) -> Iterator[_Passage]:
    for task_id, skill_id, target_id, state in calls:
        if state == "refused":
            continue
        if skill_id:
            yield "call", skill_id, target_id, state in _FAILED_CALLS
        elif (task := by_id.get(task_id)) and task.request.flow:
            yield "step_call", task.request.flow, target_id, state in _FAILED_CALLS
