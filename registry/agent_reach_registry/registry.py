"""The catalog and the leases together, and when what they hold is published and saved."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from agent_reach.protocol.errors import Conflict, NotFound, Unavailable
from agent_reach.protocol.manifest import Heartbeat, default_heartbeat_sec
from agent_reach.protocol.names import new_id
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.fleets import read_fleet
from agent_reach_hosting.protocol.snapshot import (
    Condition,
    Delta,
    DrainFlag,
    GoneReason,
    Instance,
    Outcomes,
    ReachReport,
    Score,
    Split,
    check_schemas,
    digests_of,
)
from agent_reach_hosting.protocol.versions import Traffic
from agent_reach_hosting.soft_state import SoftStateFile
from agent_reach_registry import departures, drains, metrics, sign_outs, traffic
from agent_reach_registry.admission import EXTERNAL_PREFIX
from agent_reach_registry.catalog import Catalog
from agent_reach_registry.departures import Departure
from agent_reach_registry.health import Health, is_worth_publishing
from agent_reach_registry.leases import AwakeClock, Lease, Leases, may_keep
from agent_reach_registry.reachability import Reachability

_CHECKPOINT_FORMAT = 1
# Publishing copies the catalog. Waiting in step with its size gathers more changes into each copy,
# which keeps copying a small share of the work in any fleet.
_PUBLISH_DELAY_SEC_PER_INSTANCE = 1e-6
_SCORED_PER_SEC = 2000
_WELL = Condition()


class Checkpoint(Struct):
    instances: list[Instance]
    schemas: dict[str, str]
    drain_flags: dict[str, DrainFlag]
    sign_outs: dict[str, int] = {}
    splits: dict[str, Split] = {}
    departures: list[Departure] | UnsetType = UNSET  # the first release wrote none


class Registry:
    def __init__(self, config: Config) -> None:
        self.epoch = new_id()
        self.catalog = Catalog()
        self.leases = Leases()
        self.reachability = Reachability()
        self.departures: dict[str, Departure] = {}  # by instance_id
        self.condition_at_peer: Callable[[str], Condition] = lambda _: _WELL
        self._unwell: dict[str, Condition] = {}  # of its own instances, as peers are told
        self.sign_outs: dict[str, int] = {}  # replaced, and never changed in place
        self.checkpoint = SoftStateFile(
            Path(config.current.data_dir, "registry.checkpoint"),
            _CHECKPOINT_FORMAT,
            partial(read_fleet, Checkpoint, check_schemas),
            self._to_checkpoint,
        )
        # Each brings into the catalog what another registry knows by now.
        self.catch_ups: list[Callable[[], Awaitable[None]]] = []
        self._config = config
        self._sweep_sec = min(1.0, config.current.registry.ttl_sec / 10)
        self._clock = AwakeClock(time.monotonic(), max_gap_sec=2 * self._sweep_sec)
        self._publishing: asyncio.TimerHandle | None = None
        self._published = asyncio.Event()  # set, and replaced, by each publication
        config.on_change.append(self._remove_revoked)

    def now(self) -> float:
        return self._clock.read(time.monotonic())

    async def register(
        self, instance: Instance, schemas: Mapping[str, str], token_hash: str | None = None
    ) -> None:
        """Returns once the instance is in the snapshot."""
        lease = self.leases.get(instance.instance_id)
        listed = self.catalog.snapshot.instances.get(instance.instance_id)  # perhaps a peer's
        holder = lease or (listed.manifest if listed else None)
        limit = self._config.current.limits.max_instances
        is_extra = lease is None and not self.leases.get(self.catalog.occupant(instance) or "")
        if is_extra and len(self.leases) >= limit:
            detail = f"the registry holds limits.max_instances ({limit}) instances already"
            raise Unavailable("too_many_instances", detail, status=429)
        if holder is not None and holder.agent_id != instance.manifest.agent_id:
            raise Conflict("instance_id_taken", "another agent has registered this instance_id")
        self._admit(instance, schemas)
        self.lease(instance.instance_id).token_hash = token_hash
        self._record_event("registered", instance.instance_id)
        await self.publish_soon().wait()

    def lease(self, instance_id: str) -> Lease:
        if (lease := self.leases.get(instance_id)) is None:
            raise NotFound("unknown_instance", "there is no such instance; register again")
        return lease

    def beat(self, instance_id: str, heartbeat: Heartbeat, token_hash: str | None) -> None:
        lease = self.lease(instance_id)
        lease.token_hash = token_hash
        lease.load_level, lease.sent_at = heartbeat.load_level, heartbeat.timestamp
        self.leases.renew(instance_id, self.now())
        metrics.heartbeats.inc()

    async def leave(self, instance_id: str) -> None:
        await self._remove(instance_id, "left").wait()

    async def drain_instance(self, instance_id: str, drained: bool) -> bool:
        """Says whether it is drained now, as its agent's drain may keep it."""
        if (instance := self.catalog.get(instance_id)) is None:
            raise NotFound("unknown_instance", f"there is no instance {instance_id}")
        await self._drain(*drains.own_keys(instance), drained=drained)
        return drains.is_drained(instance, self.catalog.snapshot.drain_flags)

    async def drain_agent(self, agent_id: str, drained: bool) -> None:
        snapshot = self.catalog.snapshot
        known = chain[Instance | Departure](snapshot.instances.values(), self.departures.values())
        is_known = any(each.manifest.agent_id == agent_id for each in known)
        if not is_known and agent_id not in snapshot.drained_agents:
            raise NotFound("unknown_agent", f"there is no agent {agent_id}")
        await self._drain(drains.agent_key(agent_id), drained=drained)

    def traffic_of(self, agent_id: str) -> Traffic:
        snapshot = self.catalog.snapshot
        found = traffic.view(agent_id, snapshot.instances.values(), snapshot.splits)
        if not found.versions and agent_id not in (*snapshot.drained_agents, *snapshot.splits):
            raise NotFound("unknown_agent", f"there is no agent {agent_id}")
        return found

    async def share(self, agent_id: str, shares: Mapping[str, float] | None, by: str) -> None:
        """None clears them. They are saved before the operator is answered, as a drain flag is."""
        self.traffic_of(agent_id)
        if shares is not None:
            traffic.check(shares)
        self.catalog.split(agent_id, shares or {}, time.time())
        self.publish()
        await self.checkpoint.save()
        log.info("traffic_changed", by=by, agent_id=agent_id, shares=shares)

    async def sign_out(self, session_id: str, began_at: int) -> None:
        """Saved before the operator is answered, as a drain flag is."""
        self.merge_sign_outs({session_id: began_at})
        await self.checkpoint.save()

    def merge_sign_outs(self, incoming: Mapping[str, int]) -> None:
        merged = sign_outs.merged(self.sign_outs, incoming, time.time())
        if merged != self.sign_outs:
            self.sign_outs = merged
            self.checkpoint.touch()
            self.publish_soon()

    def add_outcomes(self, batch: Mapping[str, Outcomes]) -> None:
        now = self.now()
        for instance_id, outcomes in batch.items():
            if lease := self.leases.get(instance_id):
                lease.record.add(outcomes, now)
                lease.failures.add(outcomes, now)

    def add_reach_report(self, report: ReachReport) -> None:
        """Hops that failed while an instance was out of reach say nothing of it once it is back."""
        for instance_id in self.reachability.take(report, self.now()):
            if lease := self.leases.get(instance_id):
                lease.failures.forgive()

    def put(self, instance: Instance, schemas: Mapping[str, str]) -> None:
        """Into the catalog, whoever holds its lease."""
        if replaced := self.catalog.put(instance, schemas):
            self.note_departure(replaced, "replaced")
            if self.leases.get(replaced.instance_id):
                self.leases.revoke(replaced.instance_id)

    def note_departure(self, instance: Instance, reason: GoneReason) -> None:
        """While its lease, if it has one here, still stands."""
        lease = self.leases.get(instance.instance_id)
        silent_sec = self.now() - lease.renewed_at if lease else 0
        if not lease and reason == "expired":
            silent_sec = self._config.current.registry.ttl_sec
        error = lease.failures.last_error if lease else None
        departure = departures.departure(instance, reason, time.time(), silent_sec, error)
        self.departures[instance.instance_id] = departure

    def health(self, lease: Lease, now: float) -> Health:
        success, speed = lease.record.success_and_speed(now)
        return Health(success, 1 - lease.load_level, speed, lease.freshness(now))

    def measure(self) -> None:
        now, counts = self.now(), dict.fromkeys(("alive", "late", "drained", "at_a_peer"), 0)
        for instance_id, instance in self.catalog.snapshot.instances.items():
            if (lease := self.leases.get(instance_id)) is None:
                counts["at_a_peer"] += 1
            elif instance.drained:
                counts["drained"] += 1
            else:
                counts["alive" if lease.freshness(now) == 1 else "late"] += 1
        for state, count in counts.items():
            metrics.instances[state,].set(count)

    async def delta(self, since: int | None, wait_sec: float, *, for_peer: bool) -> Delta:
        """What a registry at version `since` lacks, waiting for news if there is none.

        A peer is told only of this registry's own instances, so that none goes round in a circle.
        A router that will not wait is about to say `unrouted`, so it needs the peers' latest too.
        """
        if not wait_sec and not for_peer:
            await asyncio.gather(*(catch_up() for catch_up in self.catch_ups))
            if self._publishing is not None:
                await self._published.wait()
        if since == self.catalog.snapshot.version and wait_sec:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), wait_sec)
        snapshot = self.catalog.snapshot
        change = None if since is None else snapshot.change_since(since)
        changed = change.instance_ids if change else snapshot.instances.keys()
        rescored = change.rescored_ids | change.instance_ids if change else snapshot.scores.keys()

        def is_told(key: str) -> bool:
            return key in snapshot.instances and not (for_peer and self.leases.get(key) is None)

        instances = [snapshot.instances[each] for each in changed if is_told(each)]
        settings = self._config.current.registry
        has_splits = change.has_new_splits if change else bool(snapshot.splits)
        return Delta(
            epoch=self.epoch,
            version=snapshot.version,
            full=change is None,
            ttl_sec=settings.ttl_sec,
            instances=instances,
            schemas={key: snapshot.schemas[key] for each in instances for key in digests_of(each)},
            scores={
                key: snapshot.scores[key]
                for key in rescored
                if key in snapshot.scores and is_told(key)
            },
            removed=[each for each in changed if not is_told(each)] if change else [],
            region=settings.region,
            drain_flags=dict(snapshot.drain_flags) if for_peer else {},
            sign_outs=self.sign_outs if for_peer else {},
            splits=dict(snapshot.splits) if has_splits else UNSET,
            conditions=self._unwell if for_peer and self._unwell else UNSET,
            gone={
                key: each.reason
                for key, each in self.departures.items()
                if not change or key in changed
            }
            if for_peer
            else UNSET,
        )

    def restore(self) -> None:
        """Each instance of the checkpoint gets a whole TTL to show that it is still there."""
        if checkpoint := self.checkpoint.load():
            region = self._config.current.registry.region
            for instance in checkpoint.instances:
                self._admit(replace(instance, region=region), checkpoint.schemas)
                self.lease(instance.instance_id).is_restored = True
            flags = checkpoint.drain_flags
            if checkpoint.departures is UNSET:
                flags = drains.from_first_release(flags, checkpoint.instances)
            self.departures = {each.instance_id: each for each in checkpoint.departures or ()}
            self.catalog.merge_flags(flags, time.time())
            self.catalog.merge_splits(checkpoint.splits, time.time())
            self.sign_outs = checkpoint.sign_outs
            self._remove_revoked()
            self.catalog.publish()

    async def keep_sweeping(self) -> None:
        """A large fleet is scored less often, so that scoring takes the same share of a core."""
        scored_at = self.now()
        while True:
            await asyncio.sleep(self._sweep_sec)
            now = self.now()
            for instance_id in self.leases.lapsed(now, self._config.current.registry.ttl_sec):
                self._remove(instance_id, "expired")
            self.reachability.expire(now)
            kept = departures.kept(self.departures.values(), time.time())
            self.departures = {each.instance_id: each for each in kept}
            if now - scored_at >= len(self.leases) / _SCORED_PER_SEC:
                scored_at = now
                self._rescore(now)

    def _rescore(self, now: float) -> None:
        weights = self._config.current.registry.health_weights
        published, moved, unwell = self.catalog.snapshot.scores, {}, {}
        for instance_id, lease in self.leases.items():
            score = self.health(lease, now).score(weights)
            if is_worth_publishing(published.get(instance_id, Score()), score):
                moved[instance_id] = score
            if (condition := lease.condition(now)).is_late or condition.is_failing:
                unwell[instance_id] = condition
        has_news = bool(self.catch_ups) and unwell != self._unwell
        self._unwell = unwell
        if moved or has_news:
            self.catalog.rescore(moved)
            self.publish_soon()

    def publish(self) -> None:
        """Publish now, which also ends every long poll."""
        if self._publishing is not None:
            self._publishing.cancel()
            self._publishing = None
        flags, change = self.catalog.snapshot.drain_flags, self.catalog.publish()
        for instance_id in change.instance_ids:  # not sooner, or it would be listed nowhere
            if instance_id in self.catalog.snapshot.instances:
                self.departures.pop(instance_id, None)
        has_new_flags = flags is not self.catalog.snapshot.drain_flags
        if change.instance_ids or change.has_new_splits or has_new_flags:
            self.checkpoint.touch()
        self._published.set()
        self._published = asyncio.Event()

    def publish_soon(self) -> asyncio.Event:
        if self._publishing is None:
            delay = (
                max(len(self.leases), len(self.catalog.snapshot.instances))
                * _PUBLISH_DELAY_SEC_PER_INSTANCE
            )
            self._publishing = asyncio.get_running_loop().call_later(delay, self.publish)
        return self._published

    async def _drain(self, *keys: str, drained: bool) -> None:
        """Agents cannot rebuild a drain flag, so it is saved before the operator is answered."""
        self.catalog.drain(*keys, drained=drained, now=time.time())
        self.publish()
        await self.checkpoint.save()

    def _admit(self, instance: Instance, schemas: Mapping[str, str]) -> None:
        manifest = instance.manifest
        self.put(instance, schemas)
        interval_sec = manifest.runtime.heartbeat_interval_sec or default_heartbeat_sec(
            self._config.current.registry.ttl_sec
        )
        self.leases.grant(instance.instance_id, manifest.agent_id, interval_sec, self.now())

    def _remove_revoked(self) -> None:
        """Or routers would send such an instance hops until its lease lapsed."""
        for instance_id, lease in list(self.leases.items()):
            is_external = instance_id.startswith(EXTERNAL_PREFIX)  # it has no identity
            if not is_external and not may_keep(lease, self._config.current):
                self._remove(instance_id, "revoked")

    def _remove(self, instance_id: str, reason: GoneReason) -> asyncio.Event:
        self._record_event(reason, instance_id)
        if instance := self.catalog.get(instance_id):
            self.note_departure(instance, reason)
        self.leases.revoke(instance_id)
        self.catalog.remove(instance_id)
        return self.publish_soon()

    def _record_event(self, event: str, instance_id: str) -> None:
        log.info(event, agent_id=self.lease(instance_id).agent_id, instance_id=instance_id)
        metrics.instance_events[event,].inc()

    def _to_checkpoint(self) -> Checkpoint:
        snapshot = self.catalog.snapshot
        own = [each for key, each in snapshot.instances.items() if self.leases.get(key)]
        flags, splits = dict(snapshot.drain_flags), dict(snapshot.splits)
        gone = departures.kept(self.departures.values(), time.time())
        return Checkpoint(own, dict(snapshot.schemas), flags, self.sign_outs, splits, gone)
