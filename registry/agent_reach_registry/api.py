"""The registry's HTTP API. Each handler parses, calls the registry and answers."""

import asyncio
from functools import partial

from aiohttp import web

from agent_reach.protocol.errors import invalid_field
from agent_reach.protocol.manifest import Heartbeat, JsonSchema, Manifest, Registration, Report
from agent_reach.protocol.names import new_id
from agent_reach.protocol.snapshot import Instance, Outcomes
from agent_reach.server import log
from agent_reach.server.access import AGENT, ANY_IDENTITY, OPERATOR, check_acts_as
from agent_reach.server.exchange import Exchange, Query, Wait
from agent_reach.server.hosting import Route
from agent_reach_registry import admission
from agent_reach_registry.leases import Lease
from agent_reach_registry.listing import InstanceQuery, list_instances
from agent_reach_registry.registry import Registry


class SnapshotQuery(Query):
    since: int | None = None
    epoch: str | None = None
    wait: Wait = 0


class RegistryApi:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/agents", AGENT, self.register),
            Route("GET", "/v1/agents", ANY_IDENTITY, self.list_agents),
            Route("POST", "/v1/agents/{id:[^/]+}/drain", OPERATOR, partial(self.drain_agent, True)),
            Route(
                "POST", "/v1/agents/{id:[^/]+}/undrain", OPERATOR, partial(self.drain_agent, False)
            ),
            Route("POST", "/v1/instances/{id}/heartbeat", AGENT, self.heartbeat),
            Route("POST", "/v1/instances/{id}/report", AGENT, self.report),
            Route("DELETE", "/v1/instances/{id}", AGENT, self.leave),
            Route("POST", "/v1/instances/{id}/drain", OPERATOR, partial(self.drain, True)),
            Route("POST", "/v1/instances/{id}/undrain", OPERATOR, partial(self.drain, False)),
            Route("GET", "/v1/snapshot", "service", self.snapshot),
            Route("POST", "/v1/outcomes", "service", self.outcomes),
        ]

    async def register(self, exchange: Exchange) -> web.Response:
        settings = exchange.settings
        given = await exchange.body(Manifest[JsonSchema])
        admission.check_permission(given, exchange.identity)
        admission.check_values(given, settings)
        # A thousand new schemas take seconds to check, and heartbeats must not wait for that.
        known = self._registry.catalog.snapshot.schemas
        manifest, schemas = await asyncio.to_thread(admission.split_schemas, given, known)
        instance_id = manifest.runtime.instance_id or new_id()
        await self._registry.register(
            Instance(instance_id, manifest, settings.registry.region), schemas
        )
        registration = Registration(manifest.agent_id, instance_id, settings.registry.ttl_sec)
        return exchange.reply(registration, 201)

    async def list_agents(self, exchange: Exchange) -> web.Response:
        weights = exchange.settings.registry.health_weights
        return exchange.reply(
            list_instances(self._registry, exchange.query(InstanceQuery), weights)
        )

    async def heartbeat(self, exchange: Exchange) -> web.Response:
        heartbeat = await exchange.body(Heartbeat)
        if self._own_lease(exchange).agent_id != heartbeat.agent_id:
            raise invalid_field("/agent_id", "this instance belongs to another agent")
        self._registry.beat(exchange.path("id"), heartbeat)
        return web.Response(status=204)

    async def report(self, exchange: Exchange) -> web.Response:
        report = await exchange.body(Report)
        self._own_lease(exchange).report = report
        return web.Response(status=204)

    async def leave(self, exchange: Exchange) -> web.Response:
        self._own_lease(exchange)
        await self._registry.leave(exchange.path("id"))
        return web.Response(status=204)

    async def drain(self, drained: bool, exchange: Exchange) -> web.Response:
        await self._registry.drain_instance(exchange.path("id"), drained)
        return _drained(exchange, "instance_id", drained)

    async def drain_agent(self, drained: bool, exchange: Exchange) -> web.Response:
        await self._registry.drain_agent(exchange.path("id"), drained)
        return _drained(exchange, "agent_id", drained)

    async def snapshot(self, exchange: Exchange) -> web.Response:
        query = exchange.query(SnapshotQuery)
        since = query.since if query.epoch in (None, self._registry.epoch) else None
        return exchange.reply(await self._registry.delta(since, query.wait))

    async def outcomes(self, exchange: Exchange) -> web.Response:
        self._registry.add_outcomes(await exchange.body(dict[str, Outcomes]))
        return web.Response(status=204)

    def _own_lease(self, exchange: Exchange) -> Lease:
        lease = self._registry.lease(exchange.path("id"))
        check_acts_as(exchange.identity, lease.agent_id)
        return lease


def _drained(exchange: Exchange, key: str, drained: bool) -> web.Response:
    outcome = {key: exchange.path("id"), "drained": drained}
    log.info("drain_changed", by=exchange.identity.id, **outcome)
    return exchange.reply(outcome)
