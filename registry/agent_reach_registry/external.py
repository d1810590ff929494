"""External agents, which routers probe and report on.

Every router that has one in its settings reports, and they need not agree: a reload reaches them
one by one, and a network may fail for only some. So the registry keeps each router's view and
lists one instance from them all. There is no leader to elect, and no report undoes another.
"""

import asyncio
from collections.abc import Container
from dataclasses import dataclass

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest, NotFound, invalid_field
from agent_reach.protocol.manifest import JsonSchema, Manifest, Registration, default_heartbeat_sec
from agent_reach_hosting.protocol.snapshot import (
    MAX_MESSAGE,
    MAX_WARNINGS,
    Instance,
    Probe,
    ProbeReport,
)
from agent_reach_hosting.settings import Settings
from agent_reach_registry import admission
from agent_reach_registry.registry import Registry

_STALE_AFTER_INTERVALS = 3
# An agent that is down stays listed, with the reason, but counts as overdue from the first moment.
_INTERVAL_WHEN_DOWN_SEC = 1e-9


@dataclass(slots=True)
class _RouterView:
    """What one router says."""

    manifest: Manifest[str]
    schemas: dict[str, str]
    refusals: list[str]  # of skills that were left out
    report: ProbeReport
    since: float  # when it first sent this manifest, on the awake clock
    heard_at: float


class ExternalAgents:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._views: dict[str, dict[str, _RouterView]] = {}  # by instance_id, then prober_id

    async def take(self, probe: Probe, settings: Settings) -> Registration:
        registry, ttl_sec = self._registry, settings.registry.ttl_sec
        instance_id = admission.EXTERNAL_PREFIX + codec.digest(probe.agent_id)[:16]
        prober_id, report = probe.prober_id, probe.report
        if report and probe.manifest:
            admitted = await self._admit(probe.agent_id, probe.manifest, settings)
            first = _RouterView(*admitted, report, registry.now(), registry.now())
            self._forget_lapsed()
            self._views.setdefault(instance_id, {})[prober_id] = first
        views = self._fresh_views(instance_id, default_heartbeat_sec(ttl_sec))
        if report is None:
            views.pop(prober_id, None)
        elif view := views.get(prober_id):
            view.report, view.heard_at = report, registry.now()
        else:
            raise NotFound("unknown_instance", "send the manifest again")
        if views:
            await self._list(instance_id, list(views.values()), settings)
        elif registry.leases.get(instance_id):
            await registry.leave(instance_id)
        return Registration(probe.agent_id, instance_id, ttl_sec)

    async def _admit(
        self, agent_id: str, manifest: Manifest[JsonSchema], settings: Settings
    ) -> tuple[Manifest[str], dict[str, str], list[str]]:
        if manifest.agent_id != agent_id or not manifest.runtime.is_external:
            raise invalid_field("/manifest", "must be this agent's, with the transport a2a or mcp")
        admission.check_skills(manifest, settings)
        known = self._registry.catalog.snapshot.schemas
        return await asyncio.to_thread(_usable_part, manifest, known)

    async def _list(self, instance_id: str, views: list[_RouterView], settings: Settings) -> None:
        """It is up if any router reaches it, and has the manifest that changed last."""
        registry = self._registry
        view = max(views, key=lambda each: (each.report.fault is None, each.since))
        listed = registry.catalog.snapshot.instances.get(instance_id)
        if not registry.leases.get(instance_id) or not listed or listed.manifest != view.manifest:
            instance = Instance(instance_id, view.manifest, settings.registry.region)
            await registry.register(instance, view.schemas)
        if lease := registry.leases.get(instance_id):
            hops = [each.report.running_hops for each in views]
            warnings = [*view.refusals, *view.report.warnings][:MAX_WARNINGS]
            lease.report = replace(view.report, running_hops=sum(hops), warnings=warnings)
            lease.load_level = min(1.0, max(hops) / view.manifest.runtime.max_concurrency)
            interval_sec = default_heartbeat_sec(settings.registry.ttl_sec)
            lease.interval_sec = _INTERVAL_WHEN_DOWN_SEC if view.report.fault else interval_sec
            registry.leases.renew(instance_id, registry.now())

    def _fresh_views(self, instance_id: str, interval_sec: float) -> dict[str, _RouterView]:
        views = self._views.get(instance_id, {})
        oldest = self._registry.now() - _STALE_AFTER_INTERVALS * interval_sec
        for prober_id in [key for key, view in views.items() if view.heard_at < oldest]:
            del views[prober_id]
        return views

    def _forget_lapsed(self) -> None:
        """When no router is left to report, a lease lapses like any other."""
        leases = self._registry.leases
        self._views = {key: views for key, views in self._views.items() if leases.get(key)}


def _usable_part(
    manifest: Manifest[JsonSchema], known: Container[str]
) -> tuple[Manifest[str], dict[str, str], list[str]]:
    """Nobody here can mend another's tool, so a bad schema costs only its own skill."""
    bare, schemas = admission.split_schemas(replace(manifest, skills=[]), known)
    skills, refusals = [], []
    for skill in manifest.skills:
        try:
            alone, texts = admission.split_schemas(replace(manifest, skills=[skill]), known)
        except InvalidRequest as error:
            why = error.detail.removeprefix("/skills/0/")
            refusals.append(f"{skill.skill_id} is left out: {why}"[:MAX_MESSAGE])
        else:
            skills += alone.skills
            schemas |= texts
    return replace(bare, skills=skills), schemas, refusals
