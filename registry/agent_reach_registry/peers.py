"""Following other registries, as a router would. This gives both a standby and regions.

Each registry vouches only for those who send it heartbeats. There is no leader and nothing to agree
on: when an agent moves, two registries list it for a moment, and the one that hears nothing yields.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping
from functools import partial

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.fleets import read_fleet
from agent_reach_hosting.protocol.snapshot import (
    Condition,
    Delta,
    GoneReason,
    Outcomes,
    ReachReport,
    check_schemas,
)
from agent_reach_registry import metrics
from agent_reach_registry.peer_view import PeerView
from agent_reach_registry.registry import Registry

_LONG_POLL_SEC = 10
_RETRY_SEC = 0.25
_CATCH_UP_SEC = 0.5  # a router waits for one second


class Peers:
    def __init__(self, registry: Registry, config: Config) -> None:
        settings = config.current
        self._registry = registry
        self._ttl_sec, self._region = settings.registry.ttl_sec, settings.registry.region
        self._views = {
            Remote("registry", url, config.service_token or "", settings.tls.trust): PeerView(0)
            for url in settings.registry.peers
        }
        # A peer has them, but their id or their endpoint is taken here.
        self._waiting: set[str] = set()
        self._jobs = Jobs()
        registry.condition_at_peer = self._condition

    def start(self) -> None:
        for peer, view in self._views.items():
            self._jobs.supervise(self._keep_following, peer, view)
            self._registry.catch_ups.append(partial(self._catch_up, peer, view))
        if self._views:
            self._jobs.supervise(self._keep_sweeping)

    async def close(self) -> None:
        await self._jobs.stop()
        for peer in self._views:
            await peer.close()

    def measure(self) -> None:
        for peer, view in self._views.items():
            metrics.peer_silence[peer.url,].set(self._registry.now() - view.heard_at)

    async def forward_outcomes(self, batch: Mapping[str, Outcomes]) -> None:
        """An instance's score is kept where its lease is."""

        async def forward(peer: Remote, view: PeerView) -> None:
            if theirs := {key: each for key, each in batch.items() if key in view.instances}:
                with contextlib.suppress(AgentReachError):
                    await peer.call("POST", path("outcomes", peer="true"), theirs, timeout_sec=1)

        await asyncio.gather(*(forward(*each) for each in self._views.items()))

    async def forward_reach_report(self, report: ReachReport) -> None:
        """A router tells only the registry that it follows."""

        async def forward(peer: Remote) -> None:
            with contextlib.suppress(AgentReachError):
                await peer.call("POST", path("reachability", peer="true"), report, timeout_sec=1)

        await asyncio.gather(*(forward(peer) for peer, it in self._views.items() if it.in_touch))

    def _condition(self, instance_id: str) -> Condition:
        holders = (each for each in self._views.values() if instance_id in each.instances)
        view = max(holders, key=lambda each: each.heard_at, default=None)
        return view.condition(instance_id) if view else Condition()

    async def _keep_following(self, peer: Remote, view: PeerView) -> None:
        while peer in self._views:
            await self._fetch(peer, view, min(_LONG_POLL_SEC, self._ttl_sec / 4))
            if not view.in_touch:
                await asyncio.sleep(_RETRY_SEC)
        await peer.close()

    async def _catch_up(self, peer: Remote, view: PeerView) -> None:
        """Within a region, an agent is routable at once, whichever registry it has chosen."""
        if peer in self._views and view.in_touch and view.region in (None, self._region):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CATCH_UP_SEC):
                    await self._fetch(peer, view, wait_sec=0)

    async def _fetch(self, peer: Remote, view: PeerView, wait_sec: float) -> None:
        since = view.version if view.epoch else None
        target = path("snapshot", epoch=view.epoch, since=since, wait=wait_sec, peer="true")
        try:
            body = await peer.call(
                "GET", target, timeout_sec=2 * wait_sec + 1, accept=codec.MSGPACK
            )
            delta = read_fleet(Delta, check_schemas, codec.from_msgpack(body, object))
        except (AgentReachError, ValueError) as error:
            if view.in_touch:
                log.warning("peer_lost", url=peer.url, detail=str(error))
            view.in_touch = False
            return
        if not view.in_touch:
            log.info("peer_found", url=peer.url)
        view.in_touch = True
        if delta.epoch == self._registry.epoch:  # so all can share one list of peers
            self._views.pop(peer, None)
            if (peer.url,) in metrics.peer_silence:  # scraped before it knew itself
                metrics.peer_silence[peer.url,].set(0)
        elif view.can_apply(delta):
            self._merge(delta, view)

    def _merge(self, delta: Delta, view: PeerView) -> None:
        registry = self._registry
        self._reconcile(view.apply(delta, registry.now()), delta.gone or {})
        scores = {
            key: score
            for key, score in delta.scores.items()
            if key in view.instances and key not in self._waiting and not registry.leases.get(key)
        }
        registry.catalog.rescore(scores)
        registry.merge_sign_outs(delta.sign_outs)
        has_new_flags = registry.catalog.merge_flags(delta.drain_flags, time.time())
        has_new_splits = delta.splits and registry.catalog.merge_splits(delta.splits, time.time())
        if scores or has_new_flags or has_new_splits:
            registry.publish_soon()

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._ttl_sec / 10))
            now = self._registry.now()
            expired = (each.expire(now, self._ttl_sec) for each in self._views.values())
            self._reconcile(self._waiting.union(*expired), {})

    def _reconcile(self, instance_ids: Iterable[str], gone: Mapping[str, GoneReason]) -> None:
        registry, has_changed = self._registry, False
        views = sorted(self._views.values(), key=lambda each: -each.heard_at)
        for instance_id in instance_ids:
            self._waiting.discard(instance_id)
            view = next((each for each in views if instance_id in each.instances), None)
            if view is None:
                instance = registry.catalog.get(instance_id)
                if instance and not registry.leases.get(instance_id):
                    registry.note_departure(instance, gone.get(instance_id, "peer_lost"))
                    registry.catalog.remove(instance_id)
                    has_changed = True
            elif self._adopt(instance_id, view):
                has_changed = True
            else:
                self._waiting.add(instance_id)
        if has_changed:
            registry.publish_soon()

    def _adopt(self, instance_id: str, view: PeerView) -> bool:
        """An instance of our own stands in the way only while its heartbeats come on time."""
        registry, now = self._registry, self._registry.now()
        instance, schemas = view.instances[instance_id]
        occupant = registry.catalog.occupant(instance) or instance_id
        own = {key: lease for key in (instance_id, occupant) if (lease := registry.leases.get(key))}
        if any(lease.freshness(now) == 1 for lease in own.values()):
            return False
        if occupant != instance_id and not own:
            holders = (each for each in self._views.values() if occupant in each.instances)
            if any(now - each.heard_at < self._ttl_sec / 2 for each in holders):
                return False  # two peers disagree, and one of them will yield to the other
        for key in own:
            registry.leases.revoke(key)
        registry.put(instance, schemas)
        if score := view.scores.get(instance_id):
            registry.catalog.rescore({instance_id: score})
        return True
