"""Instances as people see them, for the API and the status page alike."""

import heapq
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from agent_reach.protocol.manifest import Report, Skill
from agent_reach.protocol.names import Page, moment
from agent_reach.protocol.snapshot import Instance
from agent_reach.server.exchange import Limit, Query
from agent_reach.server.settings import HealthWeights
from agent_reach_registry.registry import Registry
from agent_reach_registry.tag_index import having_all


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
    state: Literal["alive", "late", "drained"]
    region: str
    health_score: float
    history_success_rate: float
    health: dict[str, float]
    load_level: float
    last_heartbeat_at: datetime
    last_heartbeat_timestamp: float | None
    report: Report | None


def list_instances(
    registry: Registry, query: InstanceQuery, weights: HealthWeights
) -> Page[InstanceView]:
    """In the order of agent_id, then instance_id."""
    snapshot = registry.catalog.snapshot
    ids = having_all(snapshot.by_tag, query.tag) if query.tag else snapshot.instances
    after = tuple(query.cursor.split("/"))
    keys = (
        (snapshot.instances[each].manifest.agent_id, each)
        for each in ids
        if registry.leases.get(each)  # it may have left since the snapshot
    )
    found = heapq.nsmallest(query.limit + 1, (key for key in keys if key > after))
    shown = found[: query.limit]
    return Page(
        [_view(registry, snapshot.instances[each], snapshot.schemas, weights) for _, each in shown],
        "/".join(shown[-1]) if len(found) > query.limit else None,
    )


def _view(
    registry: Registry, instance: Instance, schemas: Mapping[str, str], weights: HealthWeights
) -> InstanceView:
    manifest, lease, now = instance.manifest, registry.lease(instance.instance_id), registry.now()
    health = registry.health(lease, now)
    score = health.score(weights)
    runtime = asdict(manifest.runtime)
    del runtime["auth_token"]
    return InstanceView(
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
        state="drained" if instance.drained else "alive" if health.freshness == 1 else "late",
        region=instance.region,
        health_score=score.health,
        history_success_rate=score.success_rate,
        health={part: round(value, 3) for part, value in health._asdict().items()},
        load_level=lease.load_level,
        last_heartbeat_at=moment(time.time() - (now - lease.renewed_at)),
        last_heartbeat_timestamp=lease.sent_at,
        report=lease.report,
    )
