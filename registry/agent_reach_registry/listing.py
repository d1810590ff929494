"""Instances as people see them, for the API and the status page alike."""

import heapq
import time
from collections import Counter, defaultdict
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from agent_reach.protocol.manifest import Report, Skill
from agent_reach.protocol.names import Page, moment
from agent_reach_hosting.exchange import Limit, Query
from agent_reach_hosting.protocol.snapshot import Instance, ProbeReport, Score
from agent_reach_hosting.settings import HealthWeights
from agent_reach_registry.health import Health
from agent_reach_registry.leases import Lease
from agent_reach_registry.registry import Registry
from agent_reach_registry.tag_index import having_all

InstanceState = Literal["alive", "late", "down", "drained"]


class InstanceQuery(Query):
    tag: list[str] = []
    limit: Limit = 100
    cursor: str = ""


class InstanceView(Struct):
    agent_id: str
    instance_id: str
    display_name: str | None
    tags: list[str]
    skills: list[Skill[Any]]
    runtime: dict[str, Any]  # without the auth_token
    state: InstanceState
    region: str
    health_score: float
    history_success_rate: float
    # The rest comes from heartbeats, so it is null for an instance that sends them to a peer.
    health: dict[str, float] | None = None
    load_level: float | None = None
    last_heartbeat_at: datetime | None = None
    last_heartbeat_timestamp: float | None = None
    report: Report | None = None
    version: str | UnsetType = UNSET


class Replica(NamedTuple):
    instance: Instance
    lease: Lease | None  # None if a peer holds it
    state: InstanceState


class FleetView:
    """Every instance at one moment, by agent."""

    def __init__(self, registry: Registry) -> None:
        self._snapshot, now = registry.catalog.snapshot, registry.now()
        # A drained agent is listed even with no instance, or nobody could undrain it.
        self.agents = defaultdict[str, list[Replica]](list)
        self.agents.update((agent_id, []) for agent_id in self._snapshot.drained_agents)
        self.states: Counter[InstanceState] = Counter()
        for instance_id, instance in self._snapshot.instances.items():
            lease = registry.leases.get(instance_id)
            state = _state(instance, lease, now)
            self.agents[instance.manifest.agent_id].append(Replica(instance, lease, state))
            self.states[state] += 1

    def find(self, text: str, tags: list[str], state: InstanceState | None) -> list[str]:
        """In order, the agents with an instance that has every word, every tag and the state."""
        words = text.casefold().split()
        tagged = having_all(self._snapshot.by_tag, tags) if tags else None

        def fits(replica: Replica) -> bool:
            return (
                state in (None, replica.state)
                and (tagged is None or replica.instance.instance_id in tagged)
                and (not words or _has_words(_searchable(replica.instance), words))
            )

        def fits_when_absent(agent_id: str) -> bool:
            return state in (None, "drained") and not tags and _has_words(agent_id, words)

        return sorted(
            agent_id
            for agent_id, replicas in self.agents.items()
            if (any(map(fits, replicas)) if replicas else fits_when_absent(agent_id))
        )


def list_instances(
    registry: Registry, query: InstanceQuery, weights: HealthWeights
) -> Page[InstanceView]:
    """In the order of agent_id, then instance_id."""
    snapshot = registry.catalog.snapshot
    ids = having_all(snapshot.by_tag, query.tag) if query.tag else snapshot.instances
    after = tuple(query.cursor.split("/"))
    keys = ((snapshot.instances[each].manifest.agent_id, each) for each in ids)
    found = heapq.nsmallest(query.limit + 1, (key for key in keys if key > after))
    shown = found[: query.limit]
    return Page(
        [_view(registry, snapshot.instances[each], weights) for _, each in shown],
        "/".join(shown[-1]) if len(found) > query.limit else None,
    )


def health_of(
    registry: Registry, instance: Instance, weights: HealthWeights
) -> tuple[Score, Health | None]:
    """The score and its parts. A peer tells only the score."""
    if (lease := registry.leases.get(instance.instance_id)) is None:
        return registry.catalog.snapshot.scores.get(instance.instance_id, Score()), None
    health = registry.health(lease, registry.now())
    return health.score(weights), health


def _state(instance: Instance, lease: Lease | None, now: float) -> InstanceState:
    if instance.drained:
        return "drained"
    if lease and isinstance(lease.report, ProbeReport) and lease.report.fault:
        return "down"
    return "late" if lease and lease.freshness(now) < 1 else "alive"


def _searchable(instance: Instance) -> str:
    manifest = instance.manifest
    texts = [manifest.agent_id, instance.instance_id, instance.region, *manifest.tags]
    texts += manifest.display_name or "", manifest.version or ""
    for skill in manifest.skills:
        texts += skill.skill_id, skill.description, *skill.tags
    return " ".join(texts)


def _has_words(text: str, words: list[str]) -> bool:
    return all(map(text.casefold().__contains__, words))


def _view(registry: Registry, instance: Instance, weights: HealthWeights) -> InstanceView:
    manifest, schemas, now = instance.manifest, registry.catalog.snapshot.schemas, registry.now()
    lease = registry.leases.get(instance.instance_id)
    score, health = health_of(registry, instance, weights)
    runtime = asdict(manifest.runtime)
    del runtime["auth_token"]
    view = InstanceView(
        agent_id=manifest.agent_id,
        instance_id=instance.instance_id,
        display_name=manifest.display_name,
        tags=manifest.tags,
        skills=[
            replace(
                skill,
                input_schema=msgspec.json.decode(schemas[skill.input_schema]),
                output_schema=msgspec.json.decode(schemas[skill.output_schema]),
            )
            for skill in manifest.skills
        ],
        runtime=runtime,
        state=_state(instance, lease, now),
        region=instance.region,
        health_score=score.health,
        history_success_rate=score.success_rate,
        version=manifest.version,
    )
    if lease and health:
        view.health = {part: round(value, 3) for part, value in health._asdict().items()}
        view.load_level, view.report = lease.load_level, lease.report
        view.last_heartbeat_at = moment(time.time() - (now - lease.renewed_at))
        view.last_heartbeat_timestamp = lease.sent_at
    return view
