"""What one peer has said about its own instances. `now` is the registry's awake clock."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from agent_reach_hosting.protocol.snapshot import Condition, Delta, Instance, Score, digests_of

_WELL = Condition()


class PeerInstance(NamedTuple):
    instance: Instance
    schemas: dict[str, str]


class PeerView:
    def __init__(self, now: float) -> None:
        self.epoch: str | None = None
        self.version = 0
        self.region: str | None = None
        self.heard_at = now
        self.in_touch = True  # until a request fails
        self.instances: dict[str, PeerInstance] = {}
        self.scores: dict[str, Score] = {}
        self.conditions: dict[str, Condition] = {}
        # Known before the peer lost its memory, each with the time when it was last vouched for.
        self._carried: dict[str, float] = {}

    def can_apply(self, delta: Delta) -> bool:
        """Not if a later answer came first, or the view expired while this one was on its way."""
        return delta.version >= self.version if delta.epoch == self.epoch else delta.full

    def apply(self, delta: Delta, now: float) -> set[str]:
        """Returns the instances that came, changed or went."""
        arrived, gone = {each.instance_id for each in delta.instances}, set(delta.removed)
        if delta.full and delta.epoch == self.epoch:
            gone |= self.instances.keys() - arrived - self._carried.keys()
        elif delta.full:
            self._carried = dict.fromkeys(self.instances, now) | self._carried
        self.epoch, self.version, self.heard_at = delta.epoch, delta.version, now
        self.region, self.conditions = delta.region, delta.conditions or {}
        for instance in delta.instances:
            schemas = {key: delta.schemas[key] for key in digests_of(instance)}
            self.instances[instance.instance_id] = PeerInstance(instance, schemas)
            self.scores.pop(instance.instance_id, None)
            self._carried.pop(instance.instance_id, None)
        self.scores.update(
            (key, each) for key, each in delta.scores.items() if key in self.instances
        )
        if self._carried:
            places = {each.place for each in delta.instances}
            gone.update(
                key for key in self._carried if self.instances[key].instance.place in places
            )
        return arrived | self._drop(gone)

    def condition(self, instance_id: str) -> Condition:
        """One that nobody vouches for just now is late."""
        told = self.conditions.get(instance_id, _WELL)
        is_vouched_for = self.in_touch and instance_id not in self._carried
        return told if is_vouched_for else replace(told, is_late=True)

    def expire(self, now: float, ttl_sec: float) -> set[str]:
        """Drop, and return, what the peer has not vouched for within a TTL."""
        if now - self.heard_at >= ttl_sec:
            self.epoch = None  # so that it is asked for everything when it is back
            return self._drop(self.instances)
        return self._drop(key for key, at in self._carried.items() if now - at >= ttl_sec)

    def _drop(self, instance_ids: Iterable[str]) -> set[str]:
        dropped = self.instances.keys() & instance_ids
        for instance_id in dropped:
            del self.instances[instance_id]
            self.scores.pop(instance_id, None)
            self._carried.pop(instance_id, None)
        return dropped
