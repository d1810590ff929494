"""The catalog: every instance's manifest, apart from its heartbeats.

Writers change a draft under a lock. Readers never take it: they get the last published snapshot,
which no later write can change, so a listing or a checkpoint is consistent however long it takes.
"""

import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from types import MappingProxyType

from msgspec.structs import replace

from agent_reach.protocol.manifest import Manifest
from agent_reach_hosting.protocol.snapshot import DrainFlag, Instance, Score, Split, digests_of
from agent_reach_hosting.protocol.versions import version_of
from agent_reach_registry import drains, traffic
from agent_reach_registry.tag_index import FrozenIndex, TagIndex

# A router that is further behind than this many publications gets a whole snapshot.
_HISTORY = 256


@dataclass(frozen=True)
class CatalogChange:
    instance_ids: frozenset[str]  # added, changed or removed
    rescored_ids: frozenset[str]
    has_new_splits: bool


@dataclass(frozen=True)
class Snapshot:
    version: int = 0
    instances: Mapping[str, Instance] = field(default_factory=dict)
    by_tag: FrozenIndex = field(default_factory=dict)
    schemas: Mapping[str, str] = field(default_factory=dict)  # JSON text by digest
    scores: Mapping[str, Score] = field(default_factory=dict)
    drain_flags: Mapping[str, DrainFlag] = field(default_factory=dict)
    splits: Mapping[str, Split] = field(default_factory=dict)  # by agent_id
    history: tuple[CatalogChange, ...] = ()  # the last one led to `version`

    @property
    def drained_agents(self) -> set[str]:
        flagged = (key.partition(" ") for key, flag in self.drain_flags.items() if flag.drained)
        return {name for kind, _, name in flagged if kind == "agent"}

    def share(self, manifest: Manifest[str]) -> float:
        split = self.splits.get(manifest.agent_id)
        return split.shares.get(version_of(manifest), 0) if split else 0

    def change_since(self, version: int) -> CatalogChange | None:
        """None if the history does not reach back to `version`."""
        behind = self.version - version
        if not 0 <= behind <= len(self.history):
            return None
        changes = list(islice(reversed(self.history), behind))
        return CatalogChange(
            frozenset().union(*(change.instance_ids for change in changes)),
            frozenset().union(*(change.rescored_ids for change in changes)),
            any(change.has_new_splits for change in changes),
        )


class Catalog:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._lock = threading.Lock()
        self._instances: dict[str, Instance] = {}
        self._by_place: dict[tuple[str, str, str], str] = {}
        self._index = TagIndex()
        self._schemas: dict[str, str] = {}
        self._schema_uses: Counter[str] = Counter()
        self._scores: dict[str, Score] = {}
        self._drain_flags: dict[str, DrainFlag] = {}  # replaced, and never changed in place
        self._splits = self.snapshot.splits  # likewise
        self._changed: set[str] = set()
        self._rescored: set[str] = set()
        self._history: deque[CatalogChange] = deque(maxlen=_HISTORY)

    def get(self, instance_id: str) -> Instance | None:
        """From the draft, so also one that is not published yet."""
        return self._instances.get(instance_id)

    def occupant(self, instance: Instance) -> str | None:
        """The id of the same agent's instance at the same endpoint."""
        return self._by_place.get(instance.place)

    def put(self, instance: Instance, schemas: Mapping[str, str]) -> Instance | None:
        """Add or update an instance. Returns another that it replaced at its endpoint."""
        instance_id = instance.instance_id
        with self._lock:
            self._take_out(instance_id)
            replaced = self.get(self.occupant(instance) or "")
            if replaced is not None:
                self._take_out(replaced.instance_id)
            drained = drains.is_drained(instance, self._drain_flags)
            self._instances[instance_id] = replace(instance, drained=drained)
            self._by_place[instance.place] = instance_id
            self._index.add(instance)
            for digest in digests_of(instance):
                self._schemas.setdefault(digest, schemas[digest])
                self._schema_uses[digest] += 1
            self._changed.add(instance_id)
            return replaced

    def remove(self, instance_id: str) -> None:
        with self._lock:
            self._take_out(instance_id)

    def drain(self, *keys: str, drained: bool, now: float) -> None:
        self.merge_flags(dict.fromkeys(keys, drains.newest(drained, self._drain_flags, now)), now)

    def merge_flags(self, flags: Mapping[str, DrainFlag], now: float) -> bool:
        """Says whether any of them was news."""
        with self._lock:
            if flags.items() <= self._drain_flags.items():
                return False
            merged = drains.merged(self._drain_flags, flags, self._instances.values(), now)
            if merged == self._drain_flags:
                return False
            self._drain_flags = merged
            for instance_id, instance in self._instances.items():
                if instance.drained != drains.is_drained(instance, merged):
                    self._instances[instance_id] = replace(instance, drained=not instance.drained)
                    self._changed.add(instance_id)
            return True

    def split(self, agent_id: str, shares: Mapping[str, float], now: float) -> None:
        self.merge_splits({agent_id: traffic.newest(agent_id, shares, self._splits, now)}, now)

    def merge_splits(self, splits: Mapping[str, Split], now: float) -> bool:
        """Says whether any of them was news."""
        with self._lock:
            merged = traffic.merged(self._splits, splits, now)
            if merged == self._splits:
                return False
            self._splits = merged
            return True

    def rescore(self, scores: Mapping[str, Score]) -> None:
        with self._lock:
            for instance_id in scores.keys() & self._instances.keys():
                self._scores[instance_id] = scores[instance_id]
                self._rescored.add(instance_id)

    def publish(self) -> CatalogChange:
        with self._lock:
            has_new_splits = self._splits is not self.snapshot.splits
            change = CatalogChange(
                frozenset(self._changed), frozenset(self._rescored), has_new_splits
            )
            self._changed.clear()
            self._rescored.clear()
            self._history.append(change)
            self.snapshot = Snapshot(
                version=self.snapshot.version + 1,
                instances=MappingProxyType(self._instances.copy()),
                by_tag=self._index.freeze(),
                schemas=MappingProxyType(self._schemas.copy()),
                scores=MappingProxyType(self._scores.copy()),
                drain_flags=self._drain_flags,
                splits=self._splits,
                history=tuple(self._history),
            )
            return change

    def _take_out(self, instance_id: str) -> None:
        instance = self._instances.pop(instance_id, None)
        if instance is None:
            return
        del self._by_place[instance.place]
        self._index.discard(instance)
        for digest in digests_of(instance):
            self._schema_uses[digest] -= 1
            if not self._schema_uses[digest]:
                del self._schema_uses[digest], self._schemas[digest]
        self._scores.pop(instance_id, None)
        self._changed.add(instance_id)
