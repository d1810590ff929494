"""How the targets are doing, and who passes work to whom."""

import time

from agent_reach.protocol.names import Page
from agent_reach_hosting.access import OPERATOR
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.protocol.overview import Queue, TargetStatus, TrafficMap
from agent_reach_hosting.routes import Route
from agent_reach_hosting.settings.targets import Target
from agent_reach_router.api import traffic_map
from agent_reach_router.gateway import target_health
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.journal import traffic
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.tasks.activity import own_queues
from agent_reach_router.tasks.slots import Slots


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
        return Page(own_queues(self._slots, self._fleet, with_intents=True))

    async def map(self, exchange: Exchange) -> TrafficMap:
        tasks = await self._journal.read(traffic.latest_tasks())
        calls = await self._journal.read(traffic.latest_calls())
        return traffic_map.draw(tasks, calls, self._fleet)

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
