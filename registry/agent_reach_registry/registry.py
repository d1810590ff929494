"""The catalog and the leases together, and when what they hold is published and saved."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from agent_reach.protocol.errors import Conflict, NotFound, Unavailable
from agent_reach.protocol.manifest import Heartbeat, default_heartbeat_sec
from agent_reach.protocol.names import new_id
from agent_reach.protocol.snapshot import Delta, Instance, Outcomes, Score, digests_of
from agent_reach.server import log
from agent_reach.server.config import Config
from agent_reach.server.soft_state import SoftStateFile
from agent_reach_registry.catalog import Catalog
from agent_reach_registry.health import Health, worth_telling
from agent_reach_registry.leases import AwakeClock, Lease, Leases

_CHECKPOINT_FORMAT = 1
# Publishing copies the catalog. Waiting in step with its size gathers more changes into each copy,
# which keeps copying a small share of the work in any fleet.
_PUBLISH_DELAY_SEC_PER_INSTANCE = 1e-6


class Checkpoint(Struct):
    instances: list[Instance]
    schemas: dict[str, str]
    drained_agents: list[str]


class Registry:
    def __init__(self, config: Config) -> None:
        self.epoch = new_id()
        self.catalog = Catalog()
        self.leases = Leases()
        self.checkpoint = SoftStateFile(
            Path(config.current.data_dir, "registry.checkpoint"),
            _CHECKPOINT_FORMAT,
            Checkpoint,
            self._to_checkpoint,
        )
        self._config = config
        self._sweep_sec = min(1.0, config.current.registry.ttl_sec / 10)
        self._clock = AwakeClock(time.monotonic(), max_gap_sec=2 * self._sweep_sec)
        self._publishing: asyncio.TimerHandle | None = None
        self._published = asyncio.Event()  # set, and replaced, by each publication

    def now(self) -> float:
        return self._clock.read(time.monotonic())

    async def register(self, instance: Instance, schemas: Mapping[str, str]) -> None:
        """Returns once the instance is in the snapshot."""
        lease = self.leases.get(instance.instance_id)
        limit = self._config.current.limits.max_instances
        is_extra = lease is None and not self.catalog.occupant(instance.manifest)
        if is_extra and len(self.leases) >= limit:
            detail = f"the registry holds limits.max_instances ({limit}) instances already"
            raise Unavailable("too_many_instances", detail, status=429)
        if lease is not None and lease.agent_id != instance.manifest.agent_id:
            raise Conflict("instance_id_taken", "another agent has registered this instance_id")
        self._admit(instance, schemas)
        log.info(
            "registered", agent_id=instance.manifest.agent_id, instance_id=instance.instance_id
        )
        await self._publish_soon().wait()

    def lease(self, instance_id: str) -> Lease:
        if (lease := self.leases.get(instance_id)) is None:
            raise NotFound("unknown_instance", "there is no such instance; register again")
        return lease

    def beat(self, instance_id: str, heartbeat: Heartbeat) -> None:
        lease = self.lease(instance_id)
        lease.load_level, lease.sent_at = heartbeat.load_level, heartbeat.timestamp
        self.leases.renew(instance_id, self.now())

    async def leave(self, instance_id: str) -> None:
        await self._remove(instance_id, "left").wait()

    async def drain_instance(self, instance_id: str, drained: bool) -> None:
        self.lease(instance_id)
        self.catalog.drain_instance(instance_id, drained)
        await self._publish_and_save()

    async def drain_agent(self, agent_id: str, drained: bool) -> None:
        live = any(lease.agent_id == agent_id for _, lease in self.leases.items())
        if not live and agent_id not in self.catalog.snapshot.drained_agents:
            raise NotFound("unknown_agent", f"there is no agent {agent_id}")
        self.catalog.drain_agent(agent_id, drained)
        await self._publish_and_save()

    def add_outcomes(self, batch: Mapping[str, Outcomes]) -> None:
        now = self.now()
        for instance_id, outcomes in batch.items():
            if lease := self.leases.get(instance_id):
                lease.record.add(outcomes, now)

    def health(self, lease: Lease, now: float) -> Health:
        success, speed = lease.record.success_and_speed(now)
        return Health(success, 1 - lease.load_level, speed, lease.freshness(now))

    async def delta(self, since: int | None, wait_sec: float) -> Delta:
        """What a router at version `since` lacks, waiting for news if there is none."""
        if since == self.catalog.snapshot.version and wait_sec:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), wait_sec)
        snapshot = self.catalog.snapshot
        change = None if since is None else snapshot.change_since(since)
        changed = change.instance_ids if change else snapshot.instances.keys()
        rescored = change.rescored_ids | change.instance_ids if change else snapshot.scores.keys()
        instances = [snapshot.instances[each] for each in changed if each in snapshot.instances]
        return Delta(
            epoch=self.epoch,
            version=snapshot.version,
            full=change is None,
            ttl_sec=self._config.current.registry.ttl_sec,
            instances=instances,
            schemas={key: snapshot.schemas[key] for each in instances for key in digests_of(each)},
            scores={each: snapshot.scores[each] for each in rescored if each in snapshot.scores},
            removed=[each for each in changed if each not in snapshot.instances],
        )

    def restore(self) -> None:
        """Each instance of the checkpoint gets a whole TTL to show that it is still there."""
        if checkpoint := self.checkpoint.load():
            for agent_id in checkpoint.drained_agents:
                self.catalog.drain_agent(agent_id, True)
            for instance in checkpoint.instances:
                self._admit(instance, checkpoint.schemas)
            self.catalog.publish()

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(self._sweep_sec)
            now, settings = self.now(), self._config.current.registry
            for instance_id in self.leases.lapsed(now, settings.ttl_sec):
                self._remove(instance_id, "expired")
            told, moved = self.catalog.snapshot.scores, {}
            for instance_id, lease in self.leases.items():
                score = self.health(lease, now).score(settings.health_weights)
                if worth_telling(told.get(instance_id, Score()), score):
                    moved[instance_id] = score
            if moved:
                self.catalog.rescore(moved)
                self._publish_soon()

    def publish(self) -> None:
        """Publish now, which also ends every long poll."""
        if self._publishing is not None:
            self._publishing.cancel()
            self._publishing = None
        if self.catalog.publish().instance_ids:
            self.checkpoint.touch()
        self._published.set()
        self._published = asyncio.Event()

    def _publish_soon(self) -> asyncio.Event:
        if self._publishing is None:
            delay = len(self.leases) * _PUBLISH_DELAY_SEC_PER_INSTANCE
            self._publishing = asyncio.get_running_loop().call_later(delay, self.publish)
        return self._published

    async def _publish_and_save(self) -> None:
        """Agents cannot rebuild a drain flag, so it is saved before the operator is answered."""
        self.publish()
        self.checkpoint.touch()
        await self.checkpoint.save()

    def _admit(self, instance: Instance, schemas: Mapping[str, str]) -> None:
        manifest = instance.manifest
        if replaced := self.catalog.put(instance, schemas):
            self.leases.revoke(replaced)
        interval_sec = manifest.runtime.heartbeat_interval_sec or default_heartbeat_sec(
            self._config.current.registry.ttl_sec
        )
        self.leases.grant(instance.instance_id, manifest.agent_id, interval_sec, self.now())

    def _remove(self, instance_id: str, event: str) -> asyncio.Event:
        log.info(event, agent_id=self.lease(instance_id).agent_id, instance_id=instance_id)
        self.leases.revoke(instance_id)
        self.catalog.remove(instance_id)
        return self._publish_soon()

    def _to_checkpoint(self) -> Checkpoint:
        snapshot = self.catalog.snapshot
        return Checkpoint(
            list(snapshot.instances.values()), dict(snapshot.schemas), list(snapshot.drained_agents)
        )
