"""The catalog: every instance's manifest, apart from its heartbeats.

Writers change a draft under a lock. Readers never take it: they get the last published snapshot,
which no later write can change, so a listing or a checkpoint is consistent however long it takes.
"""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from types import MappingProxyType

from msgspec.structs import replace

from agent_reach.protocol.manifest import Manifest
from agent_reach.protocol.snapshot import Instance, Score, digests_of
from agent_reach_registry.tag_index import FrozenIndex, TagIndex

# A router that is further behind than this many publications gets a whole snapshot.
_HISTORY = 256


@dataclass(frozen=True)
class Change:
    instance_ids: frozenset[str]  # added, changed or removed
    rescored_ids: frozenset[str]


@dataclass(frozen=True)
class Snapshot:
    version: int = 0
    instances: Mapping[str, Instance] = field(default_factory=dict)
    by_tag: FrozenIndex = field(default_factory=dict)
    schemas: Mapping[str, str] = field(default_factory=dict)  # JSON text by digest
    scores: Mapping[str, Score] = field(default_factory=dict)
    drained_agents: frozenset[str] = frozenset()
    history: tuple[Change, ...] = ()  # the last one led to `version`

    def change_since(self, version: int) -> Change | None:
        """None if the history does not reach back to `version`."""
        behind = self.version - version
        if not 0 <= behind <= len(self.history):
            return None
        changes = list(islice(reversed(self.history), behind))
        return Change(
            frozenset().union(*(change.instance_ids for change in changes)),
            frozenset().union(*(change.rescored_ids for change in changes)),
        )


class Catalog:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._lock = threading.Lock()
        self._instances: dict[str, Instance] = {}
        self._by_agent: dict[str, dict[str, str]] = {}  # agent_id, endpoint, instance_id
        self._index = TagIndex()
        self._schemas: dict[str, str] = {}
        self._schema_uses: Counter[str] = Counter()
        self._scores: dict[str, Score] = {}
        self._drained_agents: set[str] = set()
        self._changed: set[str] = set()
        self._rescored: set[str] = set()
        self._history: deque[Change] = deque(maxlen=_HISTORY)

    def occupant(self, manifest: Manifest[str]) -> str | None:
        """The id of the agent's instance at the manifest's endpoint."""
        return self._by_agent.get(manifest.agent_id, {}).get(manifest.runtime.endpoint)

    def put(self, instance: Instance, schemas: Mapping[str, str]) -> str | None:
        """Add or update an instance. Returns the id of another that it replaced at its endpoint."""
        manifest, instance_id = instance.manifest, instance.instance_id
        with self._lock:
            before = self._take_out(instance_id)
            replaced = self.occupant(manifest)
            if replaced is not None:
                self._take_out(replaced)
            if manifest.agent_id in self._drained_agents or (before and before.drained):
                instance = replace(instance, drained=True)
            self._instances[instance_id] = instance
            self._by_agent.setdefault(manifest.agent_id, {})[manifest.runtime.endpoint] = (
                instance_id
            )
            self._index.add(instance)
            for digest in digests_of(instance):
                self._schemas.setdefault(digest, schemas[digest])
                self._schema_uses[digest] += 1
            self._changed.add(instance_id)
            return replaced

    def remove(self, instance_id: str) -> None:
        with self._lock:
            self._take_out(instance_id)

    def drain_instance(self, instance_id: str, drained: bool) -> None:
        with self._lock:
            self._mark([instance_id], drained)

    def drain_agent(self, agent_id: str, drained: bool) -> None:
        """The flag outlives the agent's instances, so a restart does not undo it."""
        with self._lock:
            (self._drained_agents.add if drained else self._drained_agents.discard)(agent_id)
            self._mark(self._by_agent.get(agent_id, {}).values(), drained)

    def rescore(self, scores: Mapping[str, Score]) -> None:
        with self._lock:
            self._scores.update(scores)
            self._rescored.update(scores)

    def publish(self) -> Change:
        with self._lock:
            change = Change(frozenset(self._changed), frozenset(self._rescored))
            self._changed.clear()
            self._rescored.clear()
            self._history.append(change)
            self.snapshot = Snapshot(
                version=self.snapshot.version + 1,
                instances=MappingProxyType(self._instances.copy()),
                by_tag=self._index.freeze(),
                schemas=MappingProxyType(self._schemas.copy()),
                scores=MappingProxyType(self._scores.copy()),
                drained_agents=frozenset(self._drained_agents),
                history=tuple(self._history),
            )
            return change

    def _mark(self, instance_ids: Iterable[str], drained: bool) -> None:
        for instance_id in instance_ids:
            self._instances[instance_id] = replace(self._instances[instance_id], drained=drained)
            self._changed.add(instance_id)

    def _take_out(self, instance_id: str) -> Instance | None:
        instance = self._instances.pop(instance_id, None)
        if instance is None:
            return None
        replicas = self._by_agent[instance.manifest.agent_id]
        del replicas[instance.manifest.runtime.endpoint]
        if not replicas:
            del self._by_agent[instance.manifest.agent_id]
        self._index.discard(instance)
        for digest in digests_of(instance):
            self._schema_uses[digest] -= 1
            if not self._schema_uses[digest]:
                del self._schema_uses[digest], self._schemas[digest]
        self._scores.pop(instance_id, None)
        self._changed.add(instance_id)
        return instance
