"""Instances as people see them, for the API and the status page alike."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from agent_reach.protocol.manifest import Report, Skill
from agent_reach.protocol.names import Page, fold_tag, moment
from agent_reach_hosting.exchange import Limit, Query
from agent_reach_hosting.protocol.snapshot import (
    GoneReason,
    Instance,
    LastError,
    ProbeReport,
    Score,
)
from agent_reach_hosting.settings import HealthWeights
from agent_reach_registry.departures import Departure, last_of
from agent_reach_registry.health import Health
from agent_reach_registry.leases import Lease
from agent_reach_registry.reachability import Unreachable
from agent_reach_registry.registry import Registry
from agent_reach_registry.tag_index import having_all

InstanceState = Literal[
    "alive", "late", "down", "unreachable", "not_connected", "failing", "drained", "gone"
]
# The worst first. An agent is `lost` if it has no instance left, and nobody meant that.
AILMENTS = "lost", "unreachable", "not_connected", "down", "failing", "late"
ORDER = *AILMENTS, "alive", "drained", "gone"


class InstanceQuery(Query):
    tag: list[str] = []
    state: InstanceState | None = None  # without it, all but `gone`
    limit: Limit = 100
    cursor: str = ""


class Gone(Struct):
    at: datetime
    reason: GoneReason
    skill_ids: list[str]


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
    # These five come from heartbeats, so they are null for an instance that sends them to a peer.
    health: dict[str, float] | None = None
    load_level: float | None = None
    last_heartbeat_at: datetime | None = None
    last_heartbeat_timestamp: float | None = None
    report: Report | None = None
    version: str | UnsetType = UNSET
    last_error: LastError | UnsetType = UNSET
    unreachable: Unreachable | UnsetType = UNSET
    gone: Gone | UnsetType = UNSET


class Replica(NamedTuple):
    instance: Instance
    lease: Lease | None  # None if a peer holds it
    state: InstanceState
    unreachable: Unreachable | None
    last_error: LastError | None


class FleetView:
    """Every instance at one moment, by agent."""

    def __init__(self, registry: Registry) -> None:
        self._snapshot, now = registry.catalog.snapshot, registry.now()
        self.drained_agents = self._snapshot.drained_agents
        self.is_reach_known = registry.reachability.is_known
        live, gone = defaultdict[str, list[Replica]](list), defaultdict[str, list[Departure]](list)
        for instance in self._snapshot.instances.values():
            live[instance.manifest.agent_id].append(_replica(registry, instance, now))
        for each in sorted(registry.departures.values(), key=lambda each: -each.heard_at):
            if each.instance_id not in self._snapshot.instances:
                gone[each.manifest.agent_id].append(each)
        # A drained agent is listed even with no instance, or nobody could undrain it.
        self.agents = {key: list[Replica]() for key in (*self.drained_agents, *gone)} | live
        self.departures = dict(gone)  # the latest first
        self.states = Counter(each.state for replicas in live.values() for each in replicas)
        self.states["gone"] = sum(map(len, gone.values()))

    def state_of(self, agent_id: str) -> str:
        """That of its worst replica. With none, it is drained, lost or gone."""
        if replicas := self.agents[agent_id]:
            return min((each.state for each in replicas), key=ORDER.index)
        if agent_id in self.drained_agents:
            return "drained"
        return "lost" if last_of(self.departures[agent_id]).is_loss else "gone"

    def sort_key(self, agent_id: str) -> str:
        return f"{rank_of(self.state_of(agent_id))}.{agent_id}"

    def find(self, text: str, tags: list[str], state: InstanceState | None) -> list[str]:
        """The agents with an instance that has every word, every tag and the state."""
        words = text.casefold().split()
        tagged = having_all(self._snapshot.by_tag, tags) if tags else None

        def fits(replica: Replica) -> bool:
            return (
                state in (None, replica.state)
                and (tagged is None or replica.instance.instance_id in tagged)
                and (not words or _has_words(_searchable(replica.instance), words))
            )

        def fitted(each: Departure) -> bool:
            return _had_tags(each, tags) and _has_words(_searchable(each, *each.skill_ids), words)

        def is_found(agent_id: str, replicas: list[Replica]) -> bool:
            if replicas and state != "gone":
                return any(map(fits, replicas))
            is_drained = not replicas and agent_id in self.drained_agents
            if (
                is_drained
                and state in (None, "drained")
                and not tags
                and _has_words(agent_id, words)
            ):
                return True
            return state in (None, "gone") and any(map(fitted, self.departures.get(agent_id, ())))

        return [key for key, replicas in self.agents.items() if is_found(key, replicas)]


def list_instances(
    registry: Registry, query: InstanceQuery, weights: HealthWeights
) -> Page[InstanceView]:
    """In the order of agent_id, then instance_id."""
    snapshot, now, gone = registry.catalog.snapshot, registry.now(), registry.departures
    if query.state == "gone":
        tagged = (each for each in gone.values() if _had_tags(each, query.tag))
        return _page(tagged, query, lambda instance_id: _gone_view(gone[instance_id]))

    def replica(instance_id: str) -> Replica:
        return _replica(registry, snapshot.instances[instance_id], now)

    ids = having_all(snapshot.by_tag, query.tag) if query.tag else snapshot.instances
    wanted = (each for each in ids if not query.state or replica(each).state == query.state)
    instances = (snapshot.instances[each] for each in wanted)
    return _page(instances, query, lambda each: _view(registry, replica(each), weights))


def rank_of(state: str) -> int:
    """Trouble first, and what has left last. A drain moves no row from under a pointer."""
    return ORDER.index("alive" if state == "drained" else state)


def health_of(
    registry: Registry, instance: Instance, weights: HealthWeights
) -> tuple[Score, Health | None]:
    """The score and its parts. A peer tells only the score."""
    if (lease := registry.leases.get(instance.instance_id)) is None:
        return registry.catalog.snapshot.scores.get(instance.instance_id, Score()), None
    health = registry.health(lease, registry.now())
    return health.score(weights), health


def _page(
    instances: Iterable[Instance | Departure],
    query: InstanceQuery,
    view: Callable[[str], InstanceView],
) -> Page[InstanceView]:
    after = tuple(query.cursor.split("/"))
    keys = ((each.manifest.agent_id, each.instance_id) for each in instances)
    found = heapq.nsmallest(query.limit + 1, (key for key in keys if key > after))
    shown = found[: query.limit]
    cursor = "/".join(shown[-1]) if len(found) > query.limit else None
    return Page([view(instance_id) for _, instance_id in shown], cursor)


def _replica(registry: Registry, instance: Instance, now: float) -> Replica:
    """One that sends no heartbeats has probably died, so that is said before any other fault."""
    lease, unreachable = (
        registry.leases.get(instance.instance_id),
        registry.reachability.of(instance),
    )
    condition = lease.condition(now) if lease else registry.condition_at_peer(instance.instance_id)
    state: InstanceState
    if instance.drained:
        state = "drained"
    elif lease and isinstance(lease.report, ProbeReport) and lease.report.fault:
        state = "down"
    elif condition.is_late:
        state = "late"
    elif unreachable:
        state = "not_connected" if instance.manifest.runtime.dials_in else "unreachable"
    else:
        state = "failing" if condition.is_failing else "alive"
    return Replica(instance, lease, state, unreachable, condition.last_error)


def _searchable(instance: Instance | Departure, *more: str) -> str:
    manifest = instance.manifest
    texts = [manifest.agent_id, instance.instance_id, instance.region, *manifest.tags, *more]
    texts += manifest.display_name or "", manifest.version or ""
    for skill in manifest.skills:
        texts += skill.skill_id, skill.description, *skill.tags
    return " ".join(texts)


def _has_words(text: str, words: list[str]) -> bool:
    return all(map(text.casefold().__contains__, words))


def _had_tags(departure: Departure, tags: list[str]) -> bool:
    had = map(fold_tag, (*departure.manifest.tags, *departure.skill_ids))
    return not tags or set(map(fold_tag, tags)) <= set(had)


def _bare_view(
    instance: Instance | Departure, state: InstanceState, score: Score, error: LastError | None
) -> InstanceView:
    manifest, runtime = instance.manifest, asdict(instance.manifest.runtime)
    del runtime["auth_token"]
    return InstanceView(
        agent_id=manifest.agent_id,
        instance_id=instance.instance_id,
        display_name=manifest.display_name,
        tags=manifest.tags,
        skills=[],
        runtime=runtime,
        state=state,
        region=instance.region,
        health_score=score.health,
        history_success_rate=score.success_rate,
        version=manifest.version,
        last_error=error or UNSET,
    )


def _gone_view(departure: Departure) -> InstanceView:
    view = _bare_view(departure, "gone", Score(0.0, 0.0), departure.last_error)
    view.last_heartbeat_at = moment(departure.heard_at)
    view.gone = Gone(moment(departure.at), departure.reason, departure.skill_ids)
    return view


def _view(registry: Registry, replica: Replica, weights: HealthWeights) -> InstanceView:
    instance, lease, schemas = replica.instance, replica.lease, registry.catalog.snapshot.schemas
    score, health = health_of(registry, instance, weights)
    view = _bare_view(instance, replica.state, score, replica.last_error)
    view.unreachable = replica.unreachable or UNSET
    view.skills = [
        replace(
            skill,
            input_schema=msgspec.json.decode(schemas[skill.input_schema]),
            output_schema=msgspec.json.decode(schemas[skill.output_schema]),
        )
        for skill in instance.manifest.skills
    ]
    if lease and health:
        view.health = {part: round(value, 3) for part, value in health._asdict().items()}
        view.load_level, view.report = lease.load_level, lease.report
        view.last_heartbeat_timestamp = lease.sent_at
        if not lease.is_restored:
            view.last_heartbeat_at = moment(time.time() - (registry.now() - lease.renewed_at))
    return view
