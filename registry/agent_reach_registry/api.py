"""The registry's HTTP API. Each handler parses, calls the registry and answers."""

import asyncio
from functools import partial

import msgspec
from msgspec.structs import replace

from agent_reach.protocol.errors import invalid_field
from agent_reach.protocol.manifest import Heartbeat, JsonSchema, Manifest, Registration, Report
from agent_reach.protocol.names import Page, new_id
from agent_reach_hosting import log
from agent_reach_hosting.access import AGENT, ANY_IDENTITY, OPERATOR, check_acts_as
from agent_reach_hosting.exchange import Exchange, Query, Wait
from agent_reach_hosting.grants import GRANT
from agent_reach_hosting.protocol.snapshot import Delta, Instance, Outcomes, Probe, ReachReport
from agent_reach_hosting.protocol.versions import Shares, Traffic
from agent_reach_hosting.routes import Route
from agent_reach_registry import admission
from agent_reach_registry.external import ExternalAgents
from agent_reach_registry.leases import Lease
from agent_reach_registry.listing import InstanceQuery, InstanceView, list_instances
from agent_reach_registry.peers import Peers
from agent_reach_registry.registry import Registry


class PeerQuery(Query):
    peer: bool = False  # another registry is asking, and not a router


class SnapshotQuery(PeerQuery):
    since: int | None = None
    epoch: str | None = None
    wait: Wait = 0


class Drain(msgspec.Struct, omit_defaults=True):
    drained: bool
    agent_id: str | None = None
    instance_id: str | None = None


class RegistryApi:
    def __init__(self, registry: Registry, peers: Peers) -> None:
        self._registry = registry
        self._peers = peers
        self._external = ExternalAgents(registry)

    def routes(self) -> list[Route]:
        agent, instance = "/v1/agents/{id:[^/]+}", "/v1/instances/{id}"
        return [
            Route("POST", "/v1/agents", AGENT, self.register, "Register an instance", (201,)),
            Route("GET", "/v1/agents", ANY_IDENTITY, self.list_agents, "List the instances"),
            Route(
                "POST",
                f"{agent}/drain",
                OPERATOR,
                partial(self.drain_agent, True),
                "Send an agent no new hops",
            ),
            Route(
                "POST",
                f"{agent}/undrain",
                OPERATOR,
                partial(self.drain_agent, False),
                "Send an agent hops again",
            ),
            Route("GET", f"{agent}/traffic", OPERATOR, self.traffic, "Read its versions' shares"),
            Route("PUT", f"{agent}/traffic", OPERATOR, self.share, "Share work among versions"),
            Route("DELETE", f"{agent}/traffic", OPERATOR, self.unshare, "Clear the shares"),
            Route("POST", f"{instance}/heartbeat", AGENT, self.heartbeat, "Renew a lease"),
            Route("POST", f"{instance}/report", AGENT, self.report, "Report on recent work"),
            Route("DELETE", instance, AGENT, self.leave, "Leave the registry"),
            Route(
                "POST",
                f"{instance}/drain",
                OPERATOR,
                partial(self.drain, True),
                "Send an instance no new hops",
            ),
            Route(
                "POST",
                f"{instance}/undrain",
                OPERATOR,
                partial(self.drain, False),
                "Send an instance hops again",
            ),
            Route("GET", "/v1/snapshot", "service", self.snapshot, "The catalog, or its changes"),
            Route("POST", "/v1/outcomes", "service", self.outcomes, "Count a router's outcomes"),
            Route(
                "POST", "/v1/reachability", "service", self.reach, "Say whom a router cannot reach"
            ),
            Route("POST", "/v1/probes", "service", self.probe, "Report on an external agent"),
        ]

    async def register(self, exchange: Exchange, body: Manifest[JsonSchema]) -> Registration:
        settings = exchange.settings
        admission.check_permission(body, exchange.identity)
        admission.check_skills(body, settings)
        admission.check_runtime(body.runtime, settings)
        # A thousand new schemas take seconds to check, and heartbeats must not wait for that.
        known = self._registry.catalog.snapshot.schemas
        manifest, schemas = await asyncio.to_thread(admission.split_schemas, body, known)
        instance_id = manifest.runtime.instance_id or new_id()
        instance = Instance(instance_id, manifest, settings.registry.region)
        await self._registry.register(instance, schemas, exchange.request[GRANT].token_hash)
        return Registration(manifest.agent_id, instance_id, settings.registry.ttl_sec)

    async def list_agents(self, exchange: Exchange, query: InstanceQuery) -> Page[InstanceView]:
        page = list_instances(self._registry, query, exchange.settings.registry.health_weights)
        for view in () if "operator" in exchange.identity.roles else page.items:
            if view.last_error:  # another identity's task does not exist for them
                view.last_error = replace(view.last_error, task_id=None)
        return page

    async def heartbeat(self, exchange: Exchange, body: Heartbeat) -> None:
        if self._own_lease(exchange).agent_id != body.agent_id:
            raise invalid_field("/agent_id", "this instance belongs to another agent")
        self._registry.beat(exchange.path("id"), body, exchange.request[GRANT].token_hash)

    async def report(self, exchange: Exchange, body: Report) -> None:
        self._own_lease(exchange).report = body

    async def leave(self, exchange: Exchange) -> None:
        self._own_lease(exchange)
        await self._registry.leave(exchange.path("id"))

    async def drain(self, drained: bool, exchange: Exchange) -> Drain:
        is_drained = await self._registry.drain_instance(exchange.path("id"), drained)
        asked = _logged(Drain(drained, instance_id=exchange.path("id")), exchange)
        return replace(asked, drained=is_drained)

    async def drain_agent(self, drained: bool, exchange: Exchange) -> Drain:
        await self._registry.drain_agent(exchange.path("id"), drained)
        return _logged(Drain(drained, agent_id=exchange.path("id")), exchange)

    async def traffic(self, exchange: Exchange) -> Traffic:
        return self._registry.traffic_of(exchange.path("id"))

    async def share(self, exchange: Exchange, body: Shares) -> Traffic:
        await self._registry.share(exchange.path("id"), body, exchange.actor)
        return await self.traffic(exchange)

    async def unshare(self, exchange: Exchange) -> Traffic:
        await self._registry.share(exchange.path("id"), None, exchange.actor)
        return await self.traffic(exchange)

    async def snapshot(self, exchange: Exchange, query: SnapshotQuery) -> Delta:
        since = query.since if query.epoch in (None, self._registry.epoch) else None
        delta = await self._registry.delta(since, query.wait, for_peer=query.peer)
        if query.peer:  # its routers may lack the settings, and those that have them will tell it
            delta.instances = [e for e in delta.instances if not e.manifest.runtime.is_external]
        return delta

    async def probe(self, exchange: Exchange, body: Probe) -> Registration:
        return await self._external.take(body, exchange.settings)

    async def outcomes(
        self, exchange: Exchange, query: PeerQuery, body: dict[str, Outcomes]
    ) -> None:
        self._registry.add_outcomes(body)
        if not query.peer:
            await self._peers.forward_outcomes(body)

    async def reach(self, exchange: Exchange, query: PeerQuery, body: ReachReport) -> None:
        self._registry.add_reach_report(body)
        if not query.peer:
            await self._peers.forward_reach_report(body)

    def _own_lease(self, exchange: Exchange) -> Lease:
        lease = self._registry.lease(exchange.path("id"))
        check_acts_as(exchange.identity, lease.agent_id)
        return lease


def _logged(drain: Drain, exchange: Exchange) -> Drain:
    log.info("drain_changed", by=exchange.actor, **msgspec.to_builtins(drain))
    return drain
