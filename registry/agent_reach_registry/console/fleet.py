"""The fleet, and a page for each agent. These need no router, though one adds to them."""

import asyncio
import bisect
import heapq
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from aiohttp import web

from agent_reach.protocol import codec
from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.manifest import Skill
from agent_reach.protocol.names import moment
from agent_reach_hosting import log
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol.overview import Summary
from agent_reach_hosting.protocol.snapshot import LastError, ProbeReport, Score, address_of
from agent_reach_hosting.protocol.versions import version_of
from agent_reach_hosting.settings import HealthWeights
from agent_reach_registry.console import status, versions
from agent_reach_registry.console.charts import charts
from agent_reach_registry.console.formats import tone
from agent_reach_registry.console.outline import outline
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.departures import Departure
from agent_reach_registry.drains import has_own_drain
from agent_reach_registry.health import TREND_SAMPLES, Health, mean_trend, with_sample
from agent_reach_registry.listing import (
    ORDER,
    FleetView,
    InstanceState,
    Replica,
    health_of,
    rank_of,
)
from agent_reach_registry.registry import Registry
from agent_reach_registry.traffic import view

_PAGE = 50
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
    state: str  # of the worst

    def tone_of(self, value: float) -> str:
        """A score has four parts, so it stays high while one of them says that nothing works."""
        if value < 0.5:
            return "bad"
        if self.state == "alive":
            return "good" if value >= 0.75 else "warn"
        return tone(self.state)


class Paging(NamedTuple):
    shown: list[str]
    previous: str | None  # cursors; that of the first page is empty
    next: str | None


class Agent(NamedTuple):
    agent_id: str
    state: str
    replicas: list[Replica]
    departures: list[Departure]  # the latest first
    is_drained: bool
    health_summary: HealthSummary | None  # None with no replica

    @property
    def display_name(self) -> str | None:
        manifests = [each.instance.manifest for each in self.replicas[-1:]]
        manifests += (each.manifest for each in self.departures)
        return manifests[0].display_name if manifests else None

    @property
    def states(self) -> list[tuple[str, int]]:
        """How many replicas are in each, the worst first."""
        counts = Counter[str](each.state for each in self.replicas)
        return [(state, counts[state]) for state in ORDER if counts[state]]

    @property
    def worst(self) -> Replica | None:
        return min(self.replicas, key=lambda each: ORDER.index(each.state), default=None)

    @property
    def last_error(self) -> LastError | None:
        instances = self.replicas or self.departures
        errors = (each.last_error for each in instances if each.last_error)
        return max(errors, key=lambda each: each.at, default=None)

    @property
    def tags(self) -> list[str]:
        return sorted({tag for each in self.replicas for tag in each.instance.manifest.tags})

    @property
    def regions(self) -> list[str]:
        return sorted({each.instance.region for each in self.replicas})

    @property
    def renewed_at(self) -> float | None:
        leases = (each.lease for each in self.replicas if each.lease)
        return max((each.renewed_at for each in leases if not each.is_restored), default=None)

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
        """A search or a later page leaves the status out, so that its rows are at the top."""
        query = page_request.query(FleetQuery)
        summary = await status.ask_router(page_request) if query == FleetQuery() else None
        fleet, now = FleetView(self._registry), time.time()
        details = (
            await status.error_details(page_request, fleet) if isinstance(summary, Summary) else {}
        )
        verdict = None if summary is None else status.judge(fleet, summary, details, now)
        queues = summary.queues if isinstance(summary, Summary) else []
        found = fleet.find(query.q, query.tag, query.state)
        paging = _after(sorted(map(fleet.sort_key, found)), query.cursor)
        by_tag = self._registry.catalog.snapshot.by_tag
        return page_request.render(
            "fleet.html",
            query=query,
            fleet=fleet,
            verdict=verdict,
            charts=charts(verdict.minutes if verdict else [], sum(each.tasks for each in queues)),
            queues=queues,
            found=len(found),
            agents=[
                self._agent(key.partition(".")[2], fleet, page_request) for key in paging.shown
            ],
            paging=paging,
            moment=moment,
            ailment=partial(status.ailment, now=time.time()),
            popular_tags=heapq.nsmallest(
                _POPULAR_TAGS, by_tag, key=lambda tag: (-len(by_tag[tag]), tag)
            ),
            awake_sec=self._registry.now(),
            trend_sec=self._sample_sec * TREND_SAMPLES,
        )

    async def show_agent(self, page_request: PageRequest) -> web.Response:
        query, fleet = page_request.query(AgentQuery), FleetView(self._registry)
        if page_request.subject not in fleet.agents:
            detail = f"no instance of {page_request.subject} has been registered within a day"
            raise NotFound("unknown_agent", detail)
        agent = self._agent(page_request.subject, fleet, page_request)
        weights = page_request.settings.registry.health_weights
        replicas = {
            f"{rank_of(each.state)}.{each.instance.instance_id}": each for each in agent.replicas
        }
        paging = _after(sorted(replicas), query.cursor)
        skills = _after([each.skill_id for each in agent.skills], query.skills_after)
        # All that is read of the registry is read before the first wait, and so is of one moment.
        snapshot, awake_sec = self._registry.catalog.snapshot, self._registry.now()
        rows = [
            (replicas[it], self._health_summary([replicas[it]], weights)) for it in paging.shown
        ]
        traffic = view(agent.agent_id, snapshot.instances.values(), snapshot.splits)
        compared, error_detail = await asyncio.gather(
            versions.side_by_side(page_request, traffic),
            status.error_detail(page_request, agent.agent_id, agent.last_error),
        )
        return page_request.render(
            "agent.html",
            query=query,
            agent=agent,
            versions=compared,
            error_detail=error_detail,
            weights=weights,
            replicas=rows,
            has_own_drain=lambda instance: has_own_drain(instance, snapshot.drain_flags),
            paging=paging,
            skills=[form for each in skills.shown for form in agent.variants(each)],
            skills_after=skills.next,
            schema_of=lambda digest: codec.from_json(snapshot.schemas[digest].encode(), object),
            outline=outline,
            moment=moment,
            address_of=address_of,
            ailment=partial(status.ailment, now=time.time()),
            awake_sec=awake_sec,
            trend_sec=self._sample_sec * TREND_SAMPLES,
        )

    async def drain(self, page_request: PageRequest) -> web.Response:
        action = page_request.request.match_info["action"]
        drained, by = action == "drain", page_request.actor
        if instance_id := page_request.form.get("instance_id"):
            if await self._registry.drain_instance(instance_id, drained) != drained:
                action = ""  # its agent is drained, so it takes no hops yet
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
        state, gone = fleet.state_of(agent_id), fleet.departures.get(agent_id, [])
        health_summary = self._health_summary(replicas, weights) if replicas else None
        return Agent(
            agent_id, state, replicas, gone, agent_id in fleet.drained_agents, health_summary
        )

    def _health_summary(self, replicas: Sequence[Replica], weights: HealthWeights) -> HealthSummary:
        scores = [health_of(self._registry, each.instance, weights) for each in replicas]
        score = fmean(score.health for score, _ in scores)
        known = [health for _, health in scores if health]
        parts = Health(*map(fmean, zip(*known, strict=True))) if known else None
        trends = [self._trends.get(each.instance.instance_id, b"") for each in replicas]
        worst = min((each.state for each in replicas), key=ORDER.index)
        return HealthSummary(score, parts, [*mean_trend(trends), score], worst)


def _after(names: list[str], cursor: str) -> Paging:
    """A page of sorted names."""
    start = bisect.bisect_right(names, cursor)
    shown = names[start : start + _PAGE]
    previous = names[start - _PAGE - 1] if start > _PAGE else ""
    return Paging(
        shown, previous if cursor else None, shown[-1] if start + _PAGE < len(names) else None
    )
