"""Placement without running anything, and what there is to place on."""

import heapq
import random
import time
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import Candidate, Decision, Task
from agent_reach_hosting.access import CALLER, OPERATOR
from agent_reach_hosting.exchange import Exchange, Limit, Query
from agent_reach_hosting.protocol.versions import Comparison
from agent_reach_hosting.routes import Route
from agent_reach_router.api.versions import VersionQuery, compare
from agent_reach_router.flows import rules
from agent_reach_router.placement.member import Offer
from agent_reach_router.placement.place import PlacementRequest, ruled_out
from agent_reach_router.placement.versions import Pins
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks import requests, routing
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.pinning import Pinning
from agent_reach_router.tasks.reachability import Reachability


class CandidateQuery(Query):
    tag: Annotated[list[str], Meta(max_length=64)] = []
    limit: Limit = 100
    cursor: str = ""


class DiscoveryApi:
    def __init__(
        self, engine: Engine, registry: RegistryWatcher, reachability: Reachability
    ) -> None:
        self._reachability = reachability
        self._engine = engine
        self._registry = registry

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/route", CALLER, self.route, "Place a task without running it"),
            Route("GET", "/v1/candidates", CALLER, self.candidates, "List usable skills by tag"),
            Route(
                "GET",
                "/v1/versions/{id:[^/]+}",
                OPERATOR,
                self.versions,
                "Compare an agent's versions",
            ),
        ]

    async def route(self, exchange: Exchange, body: Task) -> Decision:
        requests.check_task(body, exchange.settings)
        if body.flow:
            reasons = rules.unfit(body.flow, body.payload, exchange.identity, exchange.settings)
            return Decision("unrouted" if reasons else "routed", reasons=reasons)
        wanted = routing.for_new(body, exchange.identity.may_use, exchange.settings)
        if body.session_id and self._registry.fleet.releases.versioned:
            turn = requests.new_task(body, exchange.identity.id, "", exchange.settings, time.time())
            kept = await Pinning(self._engine.store.journal, self._registry).kept_by(turn)
            wanted = [replace(each, pins=Pins(kept, lambda _: random.random())) for each in wanted]
        return await self._engine.decide(wanted, self._reachability.checked)

    async def versions(self, exchange: Exchange, query: VersionQuery) -> Comparison:
        agent_id = exchange.path("id")
        live = set(self._registry.fleet.releases.versions(agent_id))
        return await self._engine.store.journal.read(compare(agent_id, query, live))

    async def candidates(self, exchange: Exchange, query: CandidateQuery) -> Page[Candidate]:
        """The offers with all the tags that the caller's tasks could go to."""
        await self._registry.catch_up()
        self._registry.check_ready()
        fleet, now = self._registry.fleet, time.monotonic()
        request = PlacementRequest(query.tag, None, None, "tags", may_use=exchange.identity.may_use)
        offers = (
            (offer for group in fleet.lookup(query.tag) for offer in group.offers)
            if query.tag
            else (offer for member in fleet.members.values() for offer in member.offers.values())
        )
        later = (
            each
            for each in offers
            if _key(each) > query.cursor and not ruled_out(each, request, now)
        )
        found = heapq.nsmallest(query.limit + 1, later, key=_key)
        shown = found[: query.limit]
        cursor = _key(shown[-1]) if len(found) > query.limit else None
        return Page([offer.candidate for offer in shown], cursor)


def _key(offer: Offer) -> str:
    return f"{offer.instance_id}/{offer.skill.skill_id}"
