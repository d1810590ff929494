"""The inverted index from a tag to the instances that have it."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from agent_reach.protocol.names import fold_tag
from agent_reach_hosting.protocol.snapshot import Instance

FrozenIndex = Mapping[str, frozenset[str]]


class TagIndex:
    def __init__(self) -> None:
        self._ids: dict[str, set[str]] = {}
        self._frozen: dict[str, frozenset[str]] = {}
        self._changed: set[str] = set()

    def add(self, instance: Instance) -> None:
        for tag in _tags(instance):
            self._ids.setdefault(tag, set()).add(instance.instance_id)
            self._changed.add(tag)

    def discard(self, instance: Instance) -> None:
        for tag in _tags(instance):
            self._ids[tag].discard(instance.instance_id)
            self._changed.add(tag)

    def freeze(self) -> FrozenIndex:
        """An immutable copy, which shares the sets of unchanged tags with the copy before it."""
        for tag in self._changed:
            if self._ids[tag]:
                self._frozen[tag] = frozenset(self._ids[tag])
            else:
                del self._ids[tag]
                self._frozen.pop(tag, None)
        self._changed.clear()
        return MappingProxyType(dict(self._frozen))


def having_all(index: FrozenIndex, tags: Iterable[str]) -> frozenset[str]:
    smallest, *others = sorted((index.get(fold_tag(tag), frozenset()) for tag in tags), key=len)
    return smallest.intersection(*others)


def _tags(instance: Instance) -> set[str]:
    manifest = instance.manifest
    return set(map(fold_tag, manifest.tags)).union(*map(manifest.tags_of, manifest.skills))
