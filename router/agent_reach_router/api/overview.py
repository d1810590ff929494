"""How the targets are doing, and who passes work to whom."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.names import Page
from agent_reach.protocol.overview import Edge, TargetStatus, TrafficMap
from agent_reach.server.access import OPERATOR
from agent_reach.server.exchange import Exchange
from agent_reach.server.routes import Route
from agent_reach.server.target_settings import Target
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal import traffic

_FAILED_CALLS = ("failed", "unknown", "degraded")
_FAILED_ATTEMPTS = ("failed", "timed_out")

# The kind of an edge, its two ends, and whether this passage along it failed.
_Passage = tuple[Any, str, str, bool]


class _Attempt(Struct):
    hop: int
    skill_id: str
    status: str
    started_at: datetime


class _Trail(Struct):
    """What the map needs of a TaskRecord. Payloads and outputs are not decoded."""

    task_id: str
    state: str
    created_at: datetime
    parent_task_id: str | None
    attempts: list[_Attempt]


class OverviewApi:
    def __init__(self, gateway: Gateway) -> None:
        self._pools = gateway.deliveries.pools
        self._journal = gateway.store.journal

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/targets", OPERATOR, self.targets, "How each target is doing"),
            Route("GET", "/v1/map", OPERATOR, self.map, "Who passes work to whom"),
        ]

    async def targets(self, exchange: Exchange) -> Page[TargetStatus]:
        targets = exchange.settings.targets_by_id
        states = await self._journal.read(traffic.latest_states(list(targets)))
        return Page([self._status(each, states[each.id]) for each in targets.values()])

    async def map(self, exchange: Exchange) -> TrafficMap:
        stored = await self._journal.read(traffic.latest_tasks())
        calls = await self._journal.read(traffic.latest_calls())
        records = [codec.from_json(each, _Trail) for each in stored]
        passages = Counter(_between_skills(records))
        passages.update(
            ("call", skill_id, target_id, state in _FAILED_CALLS)
            for skill_id, target_id, state in calls
            if skill_id and state != "refused"
        )
        edges = [
            Edge(*ends, passages[*ends, False] + passages[*ends, True], passages[*ends, True])
            for ends in sorted({each[:3] for each in passages})
        ]
        skills = Counter(attempt.skill_id for each in records for attempt in each.attempts)
        began = (each for each in records if each.attempts and not each.parent_task_id)
        first_skills = sorted({each.attempts[0].skill_id for each in began})
        return TrafficMap(len(records), len(calls), skills, edges, first_skills)

    def _status(self, target: Target, states: list[str]) -> TargetStatus:
        pool, errors = self._pools.of(target.id), sum(each in _FAILED_CALLS for each in states)
        is_open = pool is not None and pool.circuit.is_open(time.monotonic())
        return TargetStatus(
            target_id=target.id,
            enabled=target.enabled,
            actions=list(target.actions or ()),
            fallback=target.fallback,
            rate_limit=target.rate_limit,
            max_connections=target.max_connections,
            max_queued=target.max_queued,
            breaker="open" if is_open else "closed" if target.breaker else "none",
            calls_in_flight=pool.calls if pool else 0,
            recent_calls=states.count("delivered") + errors,
            recent_errors=errors,
        )


def _between_skills(records: Sequence[_Trail]) -> Iterator[_Passage]:
    by_id = {record.task_id: record for record in records}
    for record in records:
        last_of_each_hop = {attempt.hop: attempt for attempt in record.attempts}.values()
        for before, after in pairwise(last_of_each_hop):
            yield "handoff", before.skill_id, after.skill_id, after.status in _FAILED_ATTEMPTS
        if record.attempts and (parent := by_id.get(record.parent_task_id or "")):
            earlier = [each for each in parent.attempts if each.started_at <= record.created_at]
            for delegator in earlier[-1:]:
                has_failed = record.state in _FAILED_ATTEMPTS
                yield "delegation", delegator.skill_id, record.attempts[0].skill_id, has_failed
