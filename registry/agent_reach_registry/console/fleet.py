"""The fleet, and a page for each agent. These need no router, though one adds to them."""

import asyncio
import bisect
import heapq
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from aiohttp import web

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, NotFound
from agent_reach.protocol.manifest import Skill
from agent_reach.protocol.names import Page
from agent_reach_hosting import log
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol.overview import Queue
from agent_reach_hosting.protocol.snapshot import ProbeReport, Score
from agent_reach_hosting.protocol.versions import version_of
from agent_reach_hosting.settings import HealthWeights
from agent_reach_registry.console import versions
from agent_reach_registry.console.outline import outline
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.health import TREND_SAMPLES, Health, mean_trend, with_sample
from agent_reach_registry.listing import FleetView, InstanceState, Replica, health_of
from agent_reach_registry.registry import Registry

_PAGE = 50
_QUEUES_TIMEOUT_SEC = 1
_POPULAR_TAGS = 12
_MAX_SAMPLE_SEC = 10
_SAMPLES_PER_TTL = 9


class FleetQuery(Query):
    q: str = ""
    tag: list[str] = []
    state: InstanceState | None = None
    cursor: str = ""


class AgentQuery(Query):
    cursor: str = ""
    skills_after: str = ""


class HealthSummary(NamedTuple):
    """The health of one replica, or the mean of several."""

    score: float
    parts: Health | None  # of the replicas that send their heartbeats here
    trend: list[float]  # ends with `score`


class Agent(NamedTuple):
    agent_id: str
    replicas: list[Replica]
    is_drained: bool
    health_summary: HealthSummary | None  # None with no replica

    @property
    def display_name(self) -> str | None:
        return self.replicas[-1].instance.manifest.display_name if self.replicas else None

    @property
    def tags(self) -> list[str]:
        return sorted({tag for each in self.replicas for tag in each.instance.manifest.tags})

    @property
    def regions(self) -> list[str]:
        return sorted({each.instance.region for each in self.replicas})

    @property
    def renewed_at(self) -> float | None:
        return max((each.lease.renewed_at for each in self.replicas if each.lease), default=None)

    @property
    def findings(self) -> ProbeReport:
        """What routers have found amiss, if it is an external agent."""
        reports = (each.lease.report for each in self.replicas if each.lease)
        return next((each for each in reports if isinstance(each, ProbeReport)), ProbeReport())

    @property
    def skills(self) -> list[Skill[str]]:
        """Where replicas differ, as during a rollout, the latest to register speaks for them."""
        manifests = (each.instance.manifest for each in self.replicas)
        by_id = {skill.skill_id: skill for each in manifests for skill in each.skills}
        return [by_id[skill_id] for skill_id in sorted(by_id)]

    def variants(self, skill_id: str) -> list[tuple[Skill[str], list[str]]]:
        """The skill in each form that a version gives it, with the versions that do."""
        manifests = (each.instance.manifest for each in self.replicas)
        by_version = {
            version_of(each): skill
            for each in manifests
            for skill in each.skills
            if skill.skill_id == skill_id
        }
        forms: dict[str, tuple[Skill[str], list[str]]] = {}
        for version, skill in sorted(by_version.items()):
            forms.setdefault(codec.digest(skill), (skill, []))[1].append(version)
        return list(forms.values())

    def number(self, state: InstanceState) -> int:
        return sum(each.state == state for each in self.replicas)


class FleetPages:
    def __init__(self, registry: Registry, ttl_sec: float) -> None:
        self._registry = registry
        self._sample_sec = min(_MAX_SAMPLE_SEC, ttl_sec / _SAMPLES_PER_TTL)
        self._trends: dict[str, bytes] = {}  # by instance_id

    async def keep_trends(self) -> None:
        """Samples the scores that routers have, which costs no scoring of its own."""
        perfect = Score()
        while True:
            await asyncio.sleep(self._sample_sec)
            snapshot = self._registry.catalog.snapshot
            self._trends = {
                each: with_sample(self._trends.get(each, b""), snapshot.scores.get(each, perfect))
                for each in snapshot.instances
            }

    async def list_agents(self, page_request: PageRequest) -> web.Response:
        query, fleet = page_request.query(FleetQuery), FleetView(self._registry)
        found = fleet.find(query.q, query.tag, query.state)
        shown, cursor = _after(found, query.cursor)
        by_tag = self._registry.catalog.snapshot.by_tag
        return page_request.render(
            "fleet.html",
            query=query,
            fleet=fleet,
            queues=await _queues(page_request),
            found=len(found),
            agents=[self._agent(each, fleet, page_request) for each in shown],
            cursor=cursor,
            popular_tags=heapq.nsmallest(
                _POPULAR_TAGS, by_tag, key=lambda tag: (-len(by_tag[tag]), tag)
            ),
            awake_sec=self._registry.now(),
            trend_sec=self._sample_sec * TREND_SAMPLES,
        )

    async def show_agent(self, page_request: PageRequest) -> web.Response:
        query, fleet = page_request.query(AgentQuery), FleetView(self._registry)
        if page_request.subject not in fleet.agents:
            detail = f"no instance of {page_request.subject} is registered now"
            raise NotFound("unknown_agent", detail)
        agent = self._agent(page_request.subject, fleet, page_request)
        weights = page_request.settings.registry.health_weights
        replicas = {each.instance.instance_id: each for each in agent.replicas}
        instance_ids, cursor = _after(sorted(replicas), query.cursor)
        skill_ids, skills_after = _after(
            [each.skill_id for each in agent.skills], query.skills_after
        )
        schemas = self._registry.catalog.snapshot.schemas
        traffic = self._registry.traffic_of(agent.agent_id)
        return page_request.render(
            "agent.html",
            query=query,
            agent=agent,
            versions=await versions.side_by_side(page_request, traffic),
            weights=weights,
            replicas=[
                (replicas[each], self._health_summary([replicas[each]], weights))
                for each in instance_ids
            ],
            cursor=cursor,
            skills=[form for each in skill_ids for form in agent.variants(each)],
            skills_after=skills_after,
            schema_of=lambda digest: codec.from_json(schemas[digest].encode(), object),
            outline=outline,
            awake_sec=self._registry.now(),
            trend_sec=self._sample_sec * TREND_SAMPLES,
        )

    async def drain(self, page_request: PageRequest) -> web.Response:
        action = page_request.request.match_info["action"]
        drained, by = action == "drain", page_request.actor
        if instance_id := page_request.form.get("instance_id"):
            await self._registry.drain_instance(instance_id, drained)
            log.info("drain_changed", by=by, drained=drained, instance_id=instance_id)
        else:
            await self._registry.drain_agent(page_request.subject, drained)
            log.info("drain_changed", by=by, drained=drained, agent_id=page_request.subject)
        if (
            page_request.subject not in FleetView(self._registry).agents
        ):  # only its flag had kept it listed
            return page_request.redirect(f"?done={action}")
        return page_request.go_back(action)

    async def share(self, page_request: PageRequest) -> web.Response:
        return await versions.share(self._registry, page_request)

    def _agent(self, agent_id: str, fleet: FleetView, page_request: PageRequest) -> Agent:
        replicas, weights = fleet.agents[agent_id], page_request.settings.registry.health_weights
        is_drained = agent_id in self._registry.catalog.snapshot.drained_agents
        health_summary = self._health_summary(replicas, weights) if replicas else None
        return Agent(agent_id, replicas, is_drained, health_summary)

    def _health_summary(self, replicas: Sequence[Replica], weights: HealthWeights) -> HealthSummary:
        scores = [health_of(self._registry, each.instance, weights) for each in replicas]
        score = fmean(score.health for score, _ in scores)
        known = [health for _, health in scores if health]
        parts = Health(*map(fmean, zip(*known, strict=True))) if known else None
        trends = [self._trends.get(each.instance.instance_id, b"") for each in replicas]
        return HealthSummary(score, parts, [*mean_trend(trends), score])


async def _queues(page_request: PageRequest) -> list[Queue]:
    """The fleet's page is the registry's own, and needs no router."""
    try:
        async with asyncio.timeout(_QUEUES_TIMEOUT_SEC):
            return (await page_request.get(Page[Queue], "queues")).items
    except (AgentReachError, TimeoutError):
        return []


def _after(names: list[str], cursor: str) -> tuple[list[str], str | None]:
    """A page of sorted names, and the cursor of the next."""
    start = bisect.bisect_right(names, cursor)
    shown = names[start : start + _PAGE]
    return shown, shown[-1] if start + _PAGE < len(names) else None
